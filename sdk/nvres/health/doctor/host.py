"""Checks what nvres needs of the host: torch, the network, its folder, its key and a collector."""

import os
import re
import resource
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import zmq

from nvres.health import hardware, infiniband
from nvres.health.doctor import Result, Status
from nvres.torch_private import gloo
from nvres.wire import codec, discovery
from nvres.wire.address import Address, until_resolved
from nvres.wire.background import BackgroundCall
from nvres.wire.discovery import home, private_folder
from nvres.wire.errors import NvresError
from nvres.wire.keys import Keys, load_keys
from nvres.wire.operator import Jobs, ListJobs
from nvres.wire.session import Refused
from nvres.wire.sockets import Dial
from nvres.wire.text import counted

_OLDEST_TORCH = (2, 8)
_CUDA_SECONDS = 60.0
_ENOUGH_DESCRIPTORS = 4096
ANSWER_SECONDS = 10.0


def check_torch(*, has_gpus: bool) -> Iterator[Result]:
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
    """Whether `check_torch` has found a torch built for CUDA."""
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


def check_home() -> Result:
    try:
        with tempfile.TemporaryFile(dir=private_folder(), buffering=0) as probe:
            probe.write(bytes(4096))
    except NvresError as error:
        return Result.of_error("fail", "home", error)
    except OSError as error:
        text = f"cannot write to {home()} ({error.strerror}), so jobs leave no journal"
        return Result("fail", "home", text, "set NVRES_HOME to a writable folder")
    return Result("ok", "home", str(home()))


def check_key() -> tuple[Result, Keys | None]:
    try:
        keys = load_keys()
    except NvresError as error:
        return Result.of_error("fail", "key", error), None
    path = None if os.environ.get("NVRES_KEY") else home() / "secret"
    if path and path.stat().st_mode & 0o077:
        text = f"{path} is open to other users, who could restart your jobs"
        return Result("fail", "key", text, f"chmod 600 {shlex.quote(str(path))}"), keys
    if keys.control is None:
        text = "view-only: it can watch jobs, but neither run nor restart them"
        return Result("warn", "key", text, "for those, use what `nvres key` prints"), keys
    return Result("ok", "key", str(path or "from NVRES_KEY")), keys


def check_descriptors() -> Result:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"{soft:,} a process" + (f", which can be raised to {hard:,}" if hard > soft else "")
    if hard >= _ENOUGH_DESCRIPTORS:
        return Result("ok", "descriptors", text)
    fix = "raise the hard limit (`ulimit -Hn`) in limits.conf, Slurm or the container's settings"
    return Result("warn", "descriptors", f"{text}; a collector needs one for each rank", fix)


def check_infiniband() -> Iterator[Result]:
    topic = "InfiniBand"
    try:
        found = BackgroundCall(infiniband.ports, "its driver").result(hardware.DEADLINE_SECONDS)
    except TimeoutError as error:
        yield Result("unknown", topic, str(error), "see `ibstat` and `dmesg`")
        return
    ports = [port for port in found if infiniband.is_allowed(port, os.environ)]
    if not ports:
        yield Result("skip", topic, "NCCL is set to use no port" if found else "no adapter")
    if up := [port.name for port in ports if port.active]:
        yield Result("ok", topic, f"up: {', '.join(up)}")
    if down := [port.name for port in ports if port.active is False]:
        fix = "check the cable and the subnet manager, or leave unused ports out of NCCL_IB_HCA"
        yield Result("warn", topic, f"down: {', '.join(down)}", fix)
    if unread := [port.name for port in ports if port.active is None]:
        yield Result("unknown", topic, f"cannot be read: {', '.join(unread)}", "see `ibstat`")


def check_collectors(keys: Keys | None) -> Iterator[Result]:
    """Asks them with the key, as a rank or the dashboard would."""
    try:
        yield from _find_and_reach(keys)
    except NvresError as error:
        yield Result.of_error("fail", "collector", error)


def _find_and_reach(keys: Keys | None) -> Iterator[Result]:
    if keys is None:
        yield Result("skip", "collector", "cannot be asked without a key")
    elif chosen := os.environ.get("NVRES_COLLECTOR"):
        yield _reach(Address.parse(chosen, "NVRES_COLLECTOR"), keys, "fail")
    elif addresses := list(dict.fromkeys(file.address for file in discovery.announced())):
        # A connection file may have outlived its collector on another host.
        with ThreadPoolExecutor(32) as pool:
            yield from pool.map(lambda address: _reach(address, keys, "warn"), addresses)
    else:
        yield _check_loopback()


def _check_loopback() -> Result:
    try:
        Address("127.0.0.1", 0).listen().close()
    except OSError as error:
        text = f"none could listen on 127.0.0.1 ({error.strerror})"
        return Result("fail", "collector", text, "bring the loopback interface up")
    return Result("ok", "collector", "none is running; each job starts its own")


def _reach(address: Address, keys: Keys, otherwise: Status) -> Result:
    try:
        numeric = until_resolved(address.resolved, ANSWER_SECONDS)
        with closing(Dial(zmq.Context.instance(), address, keys, numeric)) as dial:
            answer = _list_jobs(dial)
    except NvresError as error:
        return Result.of_error(otherwise, "collector", error)
    if isinstance(answer, Jobs):
        return Result(
            "ok", "collector", f"{address} answers, with {counted(len(answer.jobs), 'job')}"
        )
    reason = answer.reason if isinstance(answer, Refused) else type(answer).__name__
    return Result(otherwise, "collector", f"{address} refuses: {reason}")


def _list_jobs(dial: Dial) -> codec.FromCollector:
    deadline = time.monotonic() + ANSWER_SECONDS
    sent = accepted = False
    while not dial.socket.poll(20):
        news = dial.news()
        accepted |= "connected" in news
        if dial.key_is_wrong:
            raise NvresError(dial.wrong_key_advice())
        if "absent" in news and not accepted:
            raise NvresError(
                f"nothing listens at {dial.address}; correct the address, or start "
                f"`nvres collector --bind {dial.address}` there (a job's rank 0 there starts one)"
            )
        if time.monotonic() > deadline:
            raise NvresError(
                f"{dial.address} gave no answer in {ANSWER_SECONDS:g} s; "
                "check that it is a running nvres collector, and that no firewall is in the way"
            )
        sent = sent or dial.send(codec.encode(codec.Packet(ListJobs())))
    return codec.decode_answer(dial.socket.recv())
