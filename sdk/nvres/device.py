"""All that nvres asks of a GPU: events, waiting, and the abort and progress of its collectives.

It works through the module that torch has for its accelerator, such as `torch.cuda`, and imports
no torch: a process that has not begun to use a GPU is never made to.
"""

import gc
import sys
from collections.abc import Iterable
from typing import Any

from nvres.health import cuda_driver
from nvres.torch_private.nccl import abort_all as abort_collectives
from nvres.torch_private.nccl import accelerator_type
from nvres.torch_private.nccl import counts as collective_counts
from nvres.torch_private.nccl import progress as collective_progress

__all__ = [
    "abort_collectives",
    "accelerator_type",
    "collective_counts",
    "collective_progress",
    "has_graphs",
    "index_for",
    "initialized",
    "own_index",
    "wait",
    "wait_for_all_streams",
]


def initialized() -> Any:
    """The accelerator's module, if the script has begun to use it. None in a forked child."""
    module: Any = sys.modules.get(f"torch.{accelerator_type()}")
    like_cuda = hasattr(module, "is_current_stream_capturing") and hasattr(module, "is_initialized")
    return module if like_cuda and module.is_initialized() else None


def own_index(module: Any) -> int | None:
    """The device with most of this rank's memory. The current one may be another rank's."""
    held = _memory_held(module)
    return max(held, key=held.__getitem__, default=None)


def index_for(tensors: Iterable[Any]) -> int | None:
    """The device of the first that is on one, else the rank's own. None if it uses none."""
    kind, module = accelerator_type(), initialized()
    for tensor in tensors:
        if tensor.device.type == kind:
            return int(tensor.device.index)
    return own_index(module) if module else None


def wait() -> None:
    """Until the device has done what this thread queued. An abort of its collectives ends it."""
    if (module := initialized()) is None:
        return
    for index in _memory_held(module):
        with module.device(index):
            if not module.is_current_stream_capturing():
                module.current_stream(index).synchronize()


def wait_for_all_streams() -> None:
    if module := initialized():
        for index in _memory_held(module):
            module.synchronize(index)


def has_graphs() -> bool:
    """Whether a CUDA graph that was made since the heap was frozen is still alive."""
    kind = getattr(initialized(), "CUDAGraph", None)
    return kind is not None and any(issubclass(type(thing), kind) for thing in gc.get_objects())


def _memory_held(module: Any) -> dict[int, int]:
    """To touch any other device would make a context there."""
    try:
        held = {index: module.memory_reserved(index) for index in range(module.device_count())}
    except RuntimeError:
        held = {}
    # Not every allocator keeps count. The driver knows where there is a context.
    return {index: size for index, size in held.items() if size} or {
        each.index: 1 for each in cuda_driver.devices() or () if each.in_use
    }
