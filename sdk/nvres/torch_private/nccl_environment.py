"""The NCCL version and the settings that a process needs to outlive an abort."""

import ctypes
import importlib
import os
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist

from nvres.log import warn_once
from nvres.torch_private.fallback import Feature, patched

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
"""These are left alone where the user has set them."""

Version = tuple[int, ...]

TRITON_LAUNCHER = Feature(
    "avoiding Inductor's static launcher",
    instead="On a GPU, a rank in compiled code may have to be replaced to restart",
)
STATIC_LAUNCHER_VARIABLE = "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"
_STATIC_LAUNCHER_SETTING = "use_static_cuda_launcher"


def prepare_environment() -> Callable[[], None]:
    """Call before any group is created. Returns what undoes the changes."""
    with ExitStack() as stack:
        _avoid_static_launcher(stack)
        if dist.is_nccl_available():
            is_first_on_host = os.environ.get("LOCAL_RANK", "0") == "0"
            if is_first_on_host and (found := version()) and (problem := version_problem(found)):
                warn_once("nccl", f"{problem}.")
            preferred = {name: os.environ.get(name, value) for name, value in PREFERRED.items()}
            for name, value in (preferred | REQUIRED).items():
                stack.callback(_restore_variable, name, os.environ.get(name))
                os.environ[name] = value
        return stack.pop_all().close


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def version() -> Version | None:
    """The version of the NCCL that torch calls, if it has NVIDIA's. Initialises nothing."""
    if not dist.is_nccl_available() or torch.version.hip:
        return None
    return loaded_version() or tuple(torch.cuda.nccl.version()[:3])


def loaded_version() -> Version | None:
    """Asks the loaded library. None if NCCL is linked into torch, whose own answer then holds."""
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


def _avoid_static_launcher(stack: ExitStack) -> None:
    """Has Inductor launch kernels through Triton, unless the user has chosen with the variable.

    Inductor's own launcher holds the GIL. Behind a collective that never ends, the launch queue
    fills and a launch blocks, so no Python thread could abort that collective.
    """
    with TRITON_LAUNCHER.guard():
        # Torch reads the variable only on this import, so setting it could not be undone.
        config = importlib.import_module("torch._inductor.config")
        if STATIC_LAUNCHER_VARIABLE not in os.environ:
            stack.enter_context(config.patch(_STATIC_LAUNCHER_SETTING, False))
            # That may hold for one thread, and autograd's threads compile the backward pass.
            stack.enter_context(patched(config._config[_STATIC_LAUNCHER_SETTING], "default", False))
