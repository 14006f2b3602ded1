"""What NCCL must be, and how it must be set, for a process to outlive an abort."""

import ctypes
import os
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist

from nvres.log import warn_once
from nvres.torch_private import static_launcher

REQUIRED = {
    # Any other value lets torch's watchdog end the process, and torchrun sets it to 1.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After a dump torch's monitor thread sleeps for 8 minutes, and freeing the group joins it.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
PREFERRED = {
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # The watchdog sleeps four times this after a failure, and destroying the group joins it.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "50",
    "NCCL_NVLS_ENABLE": "0",
}
"""Left alone where the user has set them."""

Version = tuple[int, ...]


def prepare_environment() -> Callable[[], None]:
    """Call before any group is created. Returns what undoes the changes."""
    with ExitStack() as stack:
        stack.enter_context(static_launcher.turned_off())
        stack.callback(_set_variables())
        return stack.pop_all().close


def _set_variables() -> Callable[[], None]:
    if not dist.is_nccl_available():
        return lambda: None
    speaks_for_host = os.environ.get("LOCAL_RANK", "0") == "0"
    if speaks_for_host and (found := version()) and (problem := version_problem(found)):
        warn_once("nccl", f"{problem}.")
    wanted = {name: os.environ.get(name, value) for name, value in PREFERRED.items()} | REQUIRED
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)

    def restore() -> None:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    return restore


def version() -> Version | None:
    """Of the NCCL that torch calls, if it has NVIDIA's. Initialises nothing."""
    if not dist.is_nccl_available() or torch.version.hip:
        return None
    return loaded_version() or tuple(torch.cuda.nccl.version()[:3])


def loaded_version() -> Version | None:
    """None where NCCL is linked into torch and hidden, and so is the one it was compiled with."""
    try:
        # Searches only that library and those it needs, so another package's NCCL is not found.
        get_version = ctypes.CDLL("libtorch_cuda.so", mode=os.RTLD_NOLOAD).ncclGetVersion
    except (OSError, AttributeError):
        return None
    # As for torch's own calls, a library in LD_PRELOAD comes first.
    get_version = getattr(ctypes.CDLL(None), "ncclGetVersion", get_version)
    code = ctypes.c_int()
    if get_version(ctypes.byref(code)) != 0:
        return None
    major, rest = divmod(code.value, 10_000 if code.value >= 10_000 else 1000)  # Since 2.9.
    return (major, *divmod(rest, 100))


def version_problem(found: Version) -> str | None:
    name = "NCCL " + ".".join(map(str, found))
    if found < (2, 26, 2):
        return f"{name} can hang when a restart aborts it; install a torch with 2.26.2 or newer"
    if (2, 28, 3) <= found <= (2, 28, 8):
        return f"{name} can crash when a restart aborts it; install a torch with 2.28.9 or newer"
    return None
