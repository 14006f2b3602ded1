"""Asks the CUDA driver which devices this process uses, if the process has loaded it.

These calls create no context, release the GIL, and answer the same on every thread. torch's
current device would not do: it is per thread, and 0 on ours.
"""

import ctypes
import functools
import os
import uuid
from dataclasses import dataclass

_NAME = "libcuda.so.1"
_dlopen = ctypes.CDLL(None).dlopen
_dlopen.restype = ctypes.c_void_p


@dataclass(frozen=True)
class CudaDevice:
    index: int
    uuid: str
    """Without the `GPU-` or `MIG-` that NVML puts in front."""
    in_use: bool


def is_loaded() -> bool:
    try:
        _library()
    except OSError:
        return False
    return True


def devices() -> list[CudaDevice] | None:
    """In CUDA's order. None until the process has initialised CUDA, or if the driver can't say."""
    count = ctypes.c_int()
    try:
        _call("cuDeviceGetCount", ctypes.byref(count))
        return [_describe(index) for index in range(count.value)]
    except (OSError, AttributeError):
        return None


def _describe(index: int) -> CudaDevice:
    device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    raw = ctypes.create_string_buffer(16)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDeviceGetUuid_v2", raw, device)  # Of a MIG slice, the first version names the card.
    _call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
    return CudaDevice(index, str(uuid.UUID(bytes=raw.raw)), bool(active.value))


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_library(), name)(*arguments):
        raise OSError(f"{name} gave CUDA error {code}")


@functools.cache
def _library() -> ctypes.CDLL:
    # CDLL's own dlopen would hold the GIL while it searches, perhaps a network file system.
    if not (handle := _dlopen(_NAME.encode(), os.RTLD_NOLOAD | os.RTLD_NOW)):
        raise OSError(f"{_NAME} is not loaded")
    return ctypes.CDLL(_NAME, handle=handle)
