"""The health checks. Each is bounded in time, creates no CUDA context, and gives a `Health`.

`device_index` is CUDA's index. None means the rank's own device.
"""

from contextlib import suppress
from typing import Any

from nvres.device import initialized
from nvres.health.hardware import HARDWARE
from nvres.wire import limits
from nvres.wire.background import BackgroundCall
from nvres.wire.telemetry import Health
from nvres.wire.text import clip


def check_cuda(timeout: float = 30.0) -> Health:
    """Whether this process can still use its GPU. It waits for the GPU, so never in a step."""
    if (cuda := initialized()) is None:
        return Health("cuda", "pass")
    try:
        index = _index_to_probe(cuda)
        if index is not None:
            BackgroundCall(lambda: _synchronise(cuda, index), "CUDA").result(timeout)
    except TimeoutError:
        return Health("cuda", "fail", f"the GPU's work did not end in {timeout:g} s", "process")
    except RuntimeError as error:
        first_line = str(error).strip().partition("\n")[0]
        return Health("cuda", "fail", clip(first_line, limits.LINE_CHARS), "process")
    return Health("cuda", "pass")


def check_gpu(device_index: int | None = None) -> Health:
    return HARDWARE.gpu_at(device_index).gpu


def check_nvlink(device_index: int | None = None) -> Health:
    report = HARDWARE.gpu_at(device_index)
    reason = "this GPU has no NVLink up" if report.gpu.status == "pass" else report.gpu.detail
    return report.nvlink or Health("nvlink", "unknown", reason)


def check_nic(device_index: int | None = None) -> Health:
    """Fails only for a port that has carried traffic since this process began to look."""
    gpu = HARDWARE.own_gpu() if device_index is None else HARDWARE.gpu_at(device_index)
    return HARDWARE.nic(gpu) or Health("nic", "unknown", "no InfiniBand port is up")


def _index_to_probe(cuda: Any) -> int | None:
    if device := HARDWARE.own_device():
        return device.index
    # Synchronising with an unused device would create a context there.
    return None if HARDWARE.cuda_devices() else int(cuda.current_device())


def _synchronise(cuda: Any, index: int) -> None:
    """An error that passes shows once. Only one that sticks needs a new process."""
    with suppress(RuntimeError):
        cuda.synchronize(index)
    cuda.synchronize(index)
