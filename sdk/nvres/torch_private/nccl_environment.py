"""What NCCL must be, and how it must be set, for a process to outlive an abort."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from nvres.log import warn_once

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
    """Call before any group is created. Returns what restores the variables."""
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
    """Of NVIDIA's NCCL, if torch has it. Initialises nothing."""
    if not dist.is_nccl_available() or torch.version.hip:
        return None
    return tuple(torch.cuda.nccl.version()[:3])


def version_problem(found: Version) -> str | None:
    name = "NCCL " + ".".join(map(str, found))
    if found < (2, 26, 2):
        return f"{name} can hang when a restart aborts it; install a torch with 2.26.2 or newer"
    if (2, 28, 3) <= found <= (2, 28, 8):
        return f"{name} can crash when a restart aborts it; install a torch with 2.28.9 or newer"
    return None
