"""All that nvres asks of a GPU: events, waiting, and the abort and progress of its collectives.

It works through the module that torch has for its accelerator, such as `torch.cuda`, and imports
no torch: a process that has not begun to use a GPU is never made to.
"""

import ctypes
import functools
import gc
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from nvres.torch_private import nccl

accelerator_type = nccl.accelerator_type
abort_collectives = nccl.abort_all
collective_counts = nccl.counts
collective_progress = nccl.progress

_LIBCUDA = "libcuda.so.1"
_PORTABLE, _RELAXED = 1, 2
"""cudaHostRegisterPortable and CU_STREAM_CAPTURE_MODE_RELAXED."""
_dlopen = ctypes.CDLL(None).dlopen
_dlopen.restype = ctypes.c_void_p


def initialized() -> Any:
    """The accelerator's module, if the script has begun to use it. None in a forked child."""
    module: Any = sys.modules.get(f"torch.{accelerator_type()}")
    like_cuda = hasattr(module, "is_current_stream_capturing") and hasattr(module, "is_initialized")
    return module if like_cuda and module.is_initialized() else None


def own_index(module: Any) -> int | None:
    """The device with most of this rank's memory. The current one may be another rank's."""
    held = _memory_held(module)
    return max(held, key=held.__getitem__, default=None)


def own_context() -> AbstractContextManager[object]:
    """For a thread of ours, whose first CUDA call would else create a context on GPU 0.

    It asks the driver, since the allocator's lock may be held in a hang.
    """
    module = initialized()
    used = [each.index for each in (module and cuda_devices()) or () if each.in_use]
    return module.device(used[0]) if used else nullcontext()


def record_event() -> Any:
    """An event after all that this thread has queued. None without a GPU."""
    if (module := initialized()) is None:
        return None
    (event := module.Event()).record()
    return event


@contextmanager
def on_side_stream(event: Any) -> Iterator[None]:
    """For reading tensors as they were at `event`, though a collective may block their stream."""
    if event is None:
        yield
        return
    with own_context():
        event.synchronize()
        with (module := initialized()).stream(module.Stream()):
            yield


@contextmanager
def beside_captures(index: int) -> Iterator[None]:
    """For a thread of ours, whose waits would else break the script's capture of a CUDA graph."""
    with initialized().device(index):
        with suppress(OSError, AttributeError):
            _call_cuda("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED)))
        yield


def pin(index: int, address: int, size: int) -> Callable[[], None] | None:
    """Lets the GPU write to this memory directly. Returns the undo, or None if it is refused."""
    module = initialized()
    with module.device(index):
        if int(module.cudart().cudaHostRegister(address, size, _PORTABLE)):
            # The runtime remembers the error, and would raise it at the script's next launch.
            with suppress(RuntimeError):
                sys.modules["torch"].zeros(1, device=f"{accelerator_type()}:{index}")
            return None

    def unpin() -> None:
        with beside_captures(index):
            module.cudart().cudaHostUnregister(address)

    return unpin


def index_for(tensors: Iterable[Any]) -> int | None:
    """The GPU of the first tensor that is on one, else the rank's own. None if it uses none."""
    kind, module = accelerator_type(), initialized()
    for tensor in tensors:
        if tensor.device.type == kind:
            return int(tensor.device.index)
    return own_index(module) if module else None


def wait() -> None:
    """Waits until the device has done what this thread queued, or its collectives are aborted."""
    if (module := initialized()) is None:
        return
    for index in _memory_held(module):
        with module.device(index):
            if not module.is_current_stream_capturing():
                module.current_stream(index).synchronize()


def wait_unless(gives_up: Callable[[], bool]) -> bool:
    """Like `wait`, but it can stop waiting, and then returns False."""
    module, events = initialized(), []
    for index in _memory_held(module) if module else ():
        with module.device(index):
            events.append(record_event())
    while not all(event.query() for event in events):
        if gives_up():
            return False
        time.sleep(0.001)
    return True


def wait_for_all_streams() -> None:
    if module := initialized():
        for index in _memory_held(module):
            module.synchronize(index)


def has_graphs() -> bool:
    """Whether a CUDA graph that was made since the heap was frozen is still alive."""
    kind = getattr(initialized(), "CUDAGraph", None)
    return kind is not None and any(issubclass(type(thing), kind) for thing in gc.get_objects())


def _memory_held(module: Any) -> dict[int, int]:
    """The bytes on each device in use. Touching any other would create a context there."""
    try:
        held = {index: module.memory_reserved(index) for index in range(module.device_count())}
    except RuntimeError:
        held = {}
    # Not every allocator keeps count. The driver knows where there is a context.
    return {index: size for index, size in held.items() if size} or {
        each.index: 1 for each in cuda_devices() or () if each.in_use
    }


@dataclass(frozen=True)
class CudaDevice:
    index: int
    uuid: str
    """Without the `GPU-` or `MIG-` that NVML puts in front."""
    in_use: bool


def cuda_is_loaded() -> bool:
    try:
        _libcuda()
    except OSError:
        return False
    return True


def cuda_devices() -> list[CudaDevice] | None:
    """Asks the driver, in CUDA's order. None until CUDA is initialised, or if it cannot say.

    These calls create no context, release the GIL, and answer the same on every thread. torch's
    current device would not do: it is per thread, and 0 on ours.
    """
    count = ctypes.c_int()
    try:
        _call_cuda("cuDeviceGetCount", ctypes.byref(count))
        return [_describe_device(index) for index in range(count.value)]
    except (OSError, AttributeError):
        return None


def _describe_device(index: int) -> CudaDevice:
    device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    raw = ctypes.create_string_buffer(16)
    _call_cuda("cuDeviceGet", ctypes.byref(device), index)
    # For a MIG slice, the first version of this call gives the UUID of the whole card.
    _call_cuda("cuDeviceGetUuid_v2", raw, device)
    _call_cuda("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
    return CudaDevice(index, str(uuid.UUID(bytes=raw.raw)), bool(active.value))


def _call_cuda(name: str, *arguments: object) -> None:
    if code := getattr(_libcuda(), name)(*arguments):
        raise OSError(f"{name} gave CUDA error {code}")


@functools.cache
def _libcuda() -> ctypes.CDLL:
    # CDLL's own dlopen would hold the GIL while it searches, perhaps a network file system.
    if not (handle := _dlopen(_LIBCUDA.encode(), os.RTLD_NOLOAD | os.RTLD_NOW)):
        raise OSError(f"{_LIBCUDA} is not loaded")
    return ctypes.CDLL(_LIBCUDA, handle=handle)
