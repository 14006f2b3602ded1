"""The tests that --preflight runs on a host. Each may hang or crash, so it gets a process."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from nvres.health import doctor, matmul, nvml
from nvres.health.doctor import Result
from nvres.health.hardware import HARDWARE
from nvres.wire.errors import NvresError
from nvres.wire.preflight import Pair
from nvres.wire.telemetry import GpuReading
from nvres.wire.text import counted

_MATRIX_SIZE, _MATRIX_SECONDS = 4096, 0.3
_FIRST_BYTES = 2**17
_MOST_BYTES = {"cpu": 2**22, "cuda": 2**27}
_LONG_ENOUGH_SECONDS = 0.05
"""A collective that takes this long shows the link's bandwidth and not its latency."""
_MEASURING_SECONDS, _MOST_SECONDS = 0.4, 1.0
_LEAST_COLLECTIVES = 3


@dataclass(frozen=True)
class HostReport:
    results: list[Result]
    gpus: list[GpuReading]
    """Those that the workers will use. Empty unless torch can run NCCL on them."""


def check_host(workers: int | None) -> HostReport:
    """The doctor's checks of this host, without starting CUDA. None stands for all of its GPUs."""
    driver, cards = doctor.check_driver()
    visible = nvml.visible_devices(cards, os.environ)
    used = visible[:workers] if nvml.order_is_known(cards, os.environ) else visible
    reports = [HARDWARE.gpu(selector) for selector in used]
    gpus = [report.reading for report in reports if report.reading]
    results = [each for each in doctor.check_torch(has_gpus=False) if each.status == "fail"]
    results += [driver, *doctor.check_infiniband()]
    for selector, report in zip(used, reports, strict=True):
        results += doctor.check_gpu(selector, report, gpus)
    if workers and 0 < len(used) < workers:
        text = f"it has {counted(len(used), 'GPU')} for {workers} workers"
        results.append(Result("unknown", "GPUs", text))
    has_nccl = dist.is_available() and dist.is_nccl_available()
    return HostReport(results, gpus if has_nccl else [])


class DeviceProbe:
    """One GPU of the host, or else its CPU. It takes over the process that it is made in."""

    def __init__(self, slot: int, gpu: GpuReading | None, port: int) -> None:
        self._slot, self._gpu = slot, gpu
        self._device = torch.device("cuda", 0) if gpu else torch.device("cpu")
        torch.set_num_threads(1)
        if gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
        if slot == 0:  # The pairs that this host leads meet here.
            self._store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)

    def speed(self) -> float | None:
        """Operations a second, for an idle GPU. Raises NvresError if the GPU is at fault."""
        if self._gpu is None or not doctor.is_idle(self._gpu):
            return None
        try:
            runs = [matmul.measure(self._device, _MATRIX_SIZE, _MATRIX_SECONDS) for _ in range(2)]
        except torch.OutOfMemoryError:
            return None
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise NvresError(f"could not run a matrix product: {cause}") from None
        if not all(is_right for _, is_right in runs):
            raise NvresError("got a matrix product wrong")
        return max(rate for rate, _ in runs)

    def warm_up(self) -> None:
        """NCCL's first communicator takes seconds, which are not to count against a link."""
        if self._gpu:
            self._join(dist.HashStore(), rank=0, size=1, device=self._device)
            dist.destroy_process_group()

    def test_link(self, pair: Pair) -> float:
        """The bytes a second that all-reduce moves in each direction."""
        device = self._device if pair.gpus else torch.device("cpu")
        store = dist.TCPStore("127.0.0.1" if pair.leads else pair.address, pair.port)
        own_keys = dist.PrefixStore(f"{pair.number}/{self._slot}", store)
        self._join(own_keys, rank=0 if pair.leads else 1, size=2, device=device)
        # Other work on a host only ever slows a collective, so the best one is the link's own.
        rate = max(_all_reduce_rates(device))
        dist.destroy_process_group()
        return rate

    @staticmethod
    def _join(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=gpu)


def _all_reduce_rates(device: torch.device) -> Iterator[float]:
    """Begins small, so that a very slow link gets a figure too."""
    whole = torch.empty(_MOST_BYTES[device.type] // 4, dtype=torch.int32, device=device)
    _longer_of_both(0, device)  # NCCL connects in its first collective.
    size, count, spent, first = _FIRST_BYTES, 0, 0.0, time.perf_counter()
    while spent < _MEASURING_SECONDS or (count < _LEAST_COLLECTIVES and spent < _MOST_SECONDS):
        data = whole[: size // 4].fill_(dist.get_rank() + 1)
        spent = _longer_of_both(time.perf_counter() - first, device)
        began = time.perf_counter()
        dist.all_reduce(data)
        data[0].item()  # Waits for the device.
        seconds = _longer_of_both(time.perf_counter() - began, device)
        if not data.eq(1 + 2).all():
            raise NvresError("an all-reduce gave a wrong sum")
        yield size / seconds
        spent, count = spent + seconds, count + 1
        if seconds < _LONG_ENOUGH_SECONDS:
            size = min(2 * size, _MOST_BYTES[device.type])


def _longer_of_both(seconds: float, device: torch.device) -> float:
    """Both hosts go by the same times, and so agree on the next size and on when to stop."""
    both = torch.tensor(seconds, dtype=torch.float64, device=device)
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return float(both.item())
