"""This process's view of its GPUs and network ports, shared by the monitor and the checks."""

import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from nvres.device import CudaDevice, cuda_devices, cuda_is_loaded
from nvres.health import infiniband
from nvres.health.gpu_record import GpuRecord
from nvres.health.infiniband import NicRecord, is_allowed
from nvres.wire import limits
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError
from nvres.wire.telemetry import GpuReading, Health
from nvres.wire.text import clip

if TYPE_CHECKING:
    from nvres.health.nvml import Gpu

DEADLINE_SECONDS = 5.0
_T = TypeVar("_T")


@dataclass(frozen=True)
class GpuReport:
    gpu: Health
    nvlink: Health | None = None
    reading: GpuReading | None = None
    pci_address: str | None = None

    @property
    def results(self) -> list[Health]:
        return [self.gpu, self.nvlink] if self.nvlink else [self.gpu]


@dataclass
class _TrackedGpu:
    record: GpuRecord = field(default_factory=GpuRecord)
    device: "Gpu | None" = None


class _DriverCalls:
    """Runs one call at a time. While one is stuck the next fails at once, so none pile up."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._overdue: BackgroundCall[Any] | None = None

    def call(self, function: Callable[[], _T]) -> _T:
        def locked() -> _T:
            with self._lock:
                return function()

        if self._overdue is None or self._overdue.is_done:
            call = BackgroundCall(locked, self._name)
            if call.wait(DEADLINE_SECONDS):
                return call.result()
            self._overdue = call
        raise TimeoutError(f"{self._name} does not answer")


class Hardware:
    """No method hangs with a driver, and each reports faults instead of raising."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._cuda, self._nvml, self._sysfs = map(_DriverCalls, ("CUDA", "NVML", "sysfs"))
        self._devices: list[CudaDevice] | None = None
        self._gpus: dict[str | int, _TrackedGpu] = {}
        self._nics = NicRecord()

    def cuda_devices(self) -> list[CudaDevice] | None:
        """Falls back on the last list, since a driver that lost a GPU may refuse to list any."""
        if cuda_is_loaded():
            with suppress(TimeoutError):
                found = self._cuda.call(cuda_devices)
                self._devices = found or self._devices
        return self._devices

    def own_device(self) -> CudaDevice | None:
        """None for a process with no CUDA context, which must not be blamed for any GPU."""
        in_use = {device.index: device for device in self.cuda_devices() or () if device.in_use}
        index = choose_own_index(in_use, _local_rank())
        return None if index is None else in_use[index]

    def own_gpu(self) -> GpuReport | None:
        device = self.own_device()
        return self.gpu(device.uuid) if device else None

    def gpu_at(self, index: int | None) -> GpuReport:
        """Reads a GPU by CUDA's index, else the one that the rank uses or is going to use."""
        if index is None and (report := self.own_gpu()):
            return report
        try:
            selectors: list[str | int] = [device.uuid for device in self.cuda_devices() or ()]
            selectors = selectors or self._nvml.call(_expected_devices)
        except Exception as error:
            return GpuReport(Health("gpu", "unknown", _why_unknown(error)))
        if index is None:
            index = 0 if len(selectors) == 1 else _local_rank() or 0
        if not 0 <= index < len(selectors):
            return GpuReport(Health("gpu", "unknown", f"there is no CUDA device {index}"))
        return self.gpu(selectors[index])

    def gpu(self, selector: str | int) -> GpuReport:
        """Reads a GPU by its UUID or NVML's index."""
        key = selector
        if isinstance(key, str):
            key = key.removeprefix("GPU-").removeprefix("MIG-")
        tracked = self._gpus.setdefault(key, _TrackedGpu())
        try:
            self._nvml.call(lambda: _read(tracked, selector))
        except Exception as error:
            tracked.record.mark_unreadable(_why_unknown(error))
        record, address = tracked.record, tracked.device.pci_address if tracked.device else None
        return GpuReport(record.gpu, record.nvlink, record.reading, address)

    def nic(self, gpu: GpuReport | None) -> Health | None:
        """None where no port has ever been up."""
        if not (self._nics.has_ports or infiniband.is_present()):
            return None
        try:
            return self._sysfs.call(lambda: self._read_ports(gpu.pci_address if gpu else None))
        except TimeoutError:
            return Health("nic", "unknown", "the InfiniBand driver does not answer")

    def _read_ports(self, gpu_address: str | None) -> Health | None:
        now = time.monotonic()
        self._nics.add([port for port in infiniband.ports() if is_allowed(port, os.environ)], now)
        return self._nics.judge(infiniband.pci_path(gpu_address), now)


def _local_rank() -> int | None:
    text = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "")
    return int(text) if text.isdecimal() else None


def choose_own_index(in_use: Collection[int], local: int | None) -> int | None:
    """Chooses the rank's own among the CUDA devices on which the process has a context."""
    if local in in_use:
        return local
    # A context on device 0 beside another is usually an accident.
    return min(in_use, key=lambda index: (index == 0, index), default=None)


def _why_unknown(error: Exception) -> str:
    """Turns any error into words, since a check that raised would end a healthy rank."""
    if isinstance(error, NvresError | TimeoutError):
        return str(error)
    text = f"NVML's bindings failed with {error!r}; install nvidia-ml-py, and no package `pynvml`"
    return clip(text, limits.LINE_CHARS)


def _expected_devices() -> list[str | int]:
    from nvres.health import nvml

    cards = nvml.cards()
    if not nvml.order_is_known(cards, os.environ):
        raise NvresError(
            "CUDA may number these unlike GPUs differently; set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return nvml.visible_devices(cards, os.environ)


def _read(tracked: _TrackedGpu, selector: str | int) -> None:
    from nvres.health import nvml  # Its bindings are slow to import, and most hosts have no GPU.

    try:
        tracked.device = tracked.device or nvml.Gpu(selector)
        tracked.record.add(tracked.device.sample())
    except nvml.LostError as error:
        tracked.record.mark_lost(str(error))


HARDWARE = Hardware()
os.register_at_fork(after_in_child=HARDWARE.forget)
