"""Checks torch, its NCCL and its gloo."""

import os
import re
import sys
from collections.abc import Iterator

from nvres.doctor.result import Result
from nvres.torch_private import gloo
from nvres.wire.background import BackgroundCall

_OLDEST_TORCH = (2, 8)
_CUDA_SECONDS = 60.0


def check(*, has_gpus: bool) -> Iterator[Result]:
    try:
        import torch
    except Exception as error:
        yield Result("fail", "torch", f"cannot be imported: {error}", "install torch 2.8 or newer")
        return
    name = f"{torch.__version__}, " + (
        f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    )
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        yield Result("fail", "torch", f"{name}, is too old", "install torch 2.8 or newer")
    elif not torch.distributed.is_available():
        fix = "install an official build of torch"
        yield Result("fail", "torch", f"{name}, has no torch.distributed", fix)
    else:
        yield _check_cuda(name) if has_gpus else Result("ok", "torch", name)
        yield _check_nccl()
        yield _check_gloo(has_gpus)
        if not gloo.waits_are_shown():
            fix = "run under nvres-run with --max-restarts, which replaces such a rank"
            yield Result("warn", "restarts", gloo.UNSEEN, fix)


def has_cuda() -> bool:
    """Whether `check` has found a torch built for CUDA."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.version.cuda)


def _check_cuda(name: str) -> Result:
    import torch

    if not torch.version.cuda:
        fix = "install a CUDA build of torch"
        return Result("warn", "torch", f"{name}, so it cannot use this machine's GPUs", fix)
    try:
        if BackgroundCall(torch.cuda.is_available, "CUDA").result(_CUDA_SECONDS):
            return Result("ok", "torch", name)
    except TimeoutError:
        return Result("fail", "torch", f"{name}, hangs in starting CUDA", "reboot this host")
    fix = (
        "check CUDA_VISIBLE_DEVICES; if the driver's CUDA is older than torch's, "
        "update the driver or install a torch built for it"
    )
    return Result("fail", "torch", f"{name}, finds no usable GPU", fix)


def _check_nccl() -> Result:
    from nvres.torch_private.nccl_environment import version, version_problem

    if (found := version()) is None:
        return Result("skip", "NCCL", "not in this build of torch")
    if problem := version_problem(found):
        cause, _, fix = problem.partition("; ")
        return Result("warn", "NCCL", cause, fix)
    return Result("ok", "NCCL", ".".join(map(str, found)))


def _check_gloo(has_gpus: bool) -> Result:
    import torch

    from nvres.torch_private import gloo_setup

    if not torch.distributed.is_gloo_available():
        text = "not in this build of torch, and Resume needs it"
        return Result("warn", "gloo", text, "install an official build of torch")
    if problem := gloo_setup.interface_problem():
        return Result("fail", "gloo", problem, gloo_setup.FIX)
    address, is_loopback = gloo_setup.own_address()
    if not is_loopback:
        return Result("ok", "gloo", address)
    # Most laptops are set up so, and whoever names the loopback interface means it.
    if not has_gpus or os.environ.get(gloo_setup.VARIABLE):
        return Result("ok", "gloo", f"{address}, which is enough for one host")
    text = f"{address}, so Resume would fail in a job on several hosts"
    return Result("warn", "gloo", text, gloo_setup.FIX)
