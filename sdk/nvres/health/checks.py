"""The health checks, which run on request, at every restart, and in the background.

Each is bounded in time, creates no CUDA context, and gives a `Health`. `device_index` is CUDA's
index, and None means the rank's own device.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nvres.device import initialized
from nvres.health.hardware import HARDWARE
from nvres.log import log, warn_once
from nvres.wire import limits
from nvres.wire.background import BackgroundCall
from nvres.wire.telemetry import GpuReading, Health
from nvres.wire.text import clip

GPU_SECONDS = 2.0
NIC_SECONDS = 10.0
_LAST_CHECK_SECONDS = 0.15


def check_cuda(timeout: float = 30.0) -> Health:
    """Whether this process can still use its GPU. It waits for the GPU, so never in a step."""
    if (cuda := initialized()) is None:
        return Health("cuda", "pass")
    try:
        index = _index_to_probe(cuda)
        if index is not None:
            BackgroundCall(lambda: _synchronize(cuda, index), "CUDA").result(timeout)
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
    """Fails only for a port that has carried traffic since this process first checked it."""
    gpu = HARDWARE.own_gpu() if device_index is None else HARDWARE.gpu_at(device_index)
    return HARDWARE.nic(gpu) or Health("nic", "unknown", "no InfiniBand port is up")


def _index_to_probe(cuda: Any) -> int | None:
    if device := HARDWARE.own_device():
        return device.index
    # Synchronising with an unused device would create a context there.
    return None if HARDWARE.cuda_devices() else int(cuda.current_device())


def _synchronize(cuda: Any, index: int) -> None:
    """Tries twice, because only an error that persists needs a new process."""
    with suppress(RuntimeError):
        cuda.synchronize(index)
    cuda.synchronize(index)


def check_all() -> list[Health]:
    """Runs at every restart, on the training thread. It is instant where there is no hardware.

    Bad hardware comes first in the list, since it also explains a broken process.
    """
    # CUDA is checked first, because waiting for the GPU may be what reveals a hardware fault.
    cuda = check_cuda() if initialized() else None
    gpu = HARDWARE.own_gpu()
    results = [*(gpu.results if gpu else ()), cuda, HARDWARE.nic(gpu)]
    return [result for result in results if result]


class HealthMonitor:
    """Reads the GPU and the network ports again and again, off the training thread."""

    def __init__(
        self, on_health: Callable[[Health], None], on_gpu: Callable[[GpuReading | None], None]
    ) -> None:
        self._on_health, self._on_gpu = on_health, on_gpu
        self._stopping = threading.Event()
        self._nic_due = 0.0
        self._watching: BackgroundCall[None] | None = None

    def start(self) -> None:
        """Never blocks or raises."""
        with suppress(RuntimeError):  # The process is exiting, or may have no more threads.
            self._watching = BackgroundCall(self._run, "health")

    def stop(self) -> None:
        """Returns within 0.2 s."""
        self._stopping.set()
        if self._watching:
            self._watching.wait(_LAST_CHECK_SECONDS)

    def _run(self) -> None:
        try:
            self._check()
            while not self._stopping.wait(GPU_SECONDS):
                self._check()
            self._check()  # The process may be ending because of its GPU.
        except Exception as error:
            log.debug("the health monitor failed", exc_info=True)
            self._on_gpu(None)
            if not self._stopping.is_set():
                warn_once("health", f"GPU and network checks are off: {error!r}. Training goes on.")

    def _check(self) -> None:
        if gpu := HARDWARE.own_gpu():
            self._on_gpu(gpu.reading)
            for result in gpu.results:
                self._on_health(result)
        if time.monotonic() >= self._nic_due:
            self._nic_due = time.monotonic() + NIC_SECONDS
            if nic := HARDWARE.nic(gpu):
                self._on_health(nic)
