"""Runs the passive checks and reads the GPU, off the training thread."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from nvres.health.hardware import HARDWARE
from nvres.log import log, warn_once
from nvres.wire.background import BackgroundCall
from nvres.wire.telemetry import GpuReading, Health

GPU_SECONDS = 2.0
NIC_SECONDS = 10.0
_LAST_LOOK_SECONDS = 0.15


class HealthMonitor:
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
            self._watching.wait(_LAST_LOOK_SECONDS)

    def _run(self) -> None:
        try:
            self._look()
            while not self._stopping.wait(GPU_SECONDS):
                self._look()
            self._look()  # The process may be ending because of its GPU.
        except Exception as error:
            log.debug("the health monitor failed", exc_info=True)
            self._on_gpu(None)
            if not self._stopping.is_set():
                warn_once("health", f"GPU and network checks are off: {error!r}. Training goes on.")

    def _look(self) -> None:
        if gpu := HARDWARE.own_gpu():
            self._on_gpu(gpu.reading)
            for result in gpu.results:
                self._on_health(result)
        if time.monotonic() >= self._nic_due:
            self._nic_due = time.monotonic() + NIC_SECONDS
            if nic := HARDWARE.nic(gpu):
                self._on_health(nic)
