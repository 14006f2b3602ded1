"""The tests that --preflight runs on a host. Each may hang or crash, so it gets a process."""

import os
import time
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
_LEAST_REPEATS = 3


class WrongResultError(NvresError):
    """A computation ran to its end, and its result is false."""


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
    if busy := [doctor.label(gpu) for gpu in gpus if gpu.utilization and not doctor.is_idle(gpu)]:
        results.append(Result("warn", ", ".join(busy), "in use already, so not timed"))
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
        """Operations a second, for an idle GPU. Raises NvresError if the product fails."""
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
            raise WrongResultError("got a matrix product wrong")
        return max(rate for rate, _ in runs)

    def warm_up(self) -> None:
        """NCCL's first communicator takes seconds, which are not to count against a link."""
        if self._gpu:
            self._join(dist.HashStore(), rank=0, size=1)
            dist.destroy_process_group()

    def test_link(self, pair: Pair) -> float:
        """The bytes a second that all-reduce moves in each direction."""
        store = dist.TCPStore("127.0.0.1" if pair.leads else pair.address, pair.port)
        own_keys = dist.PrefixStore(f"{pair.number}/{self._slot}", store)
        self._join(own_keys, rank=0 if pair.leads else 1, size=2)
        rate = _all_reduce_rate(self._device)
        dist.destroy_process_group()
        return rate

    def _join(self, store: dist.Store, rank: int, size: int) -> None:
        backend, gpu = ("nccl", self._device) if self._gpu else ("gloo", None)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=gpu)


def _all_reduce_rate(device: torch.device) -> float:
    """Begins small, so that a very slow link gets a figure too.

    Only the largest size counts, since a throttled link lets a short burst through. And only its
    best time, since other work on a host can slow a collective but never speed it up.
    """
    most = _MOST_BYTES[device.type]
    whole = torch.empty(most // 4, dtype=torch.int32, device=device)
    _longer_of_both(0, device)  # NCCL connects in its first collective.
    size, began = _FIRST_BYTES, time.perf_counter()
    times: list[float] = []
    while True:
        times.append(_time_all_reduce(whole[: size // 4]))
        spent = _longer_of_both(time.perf_counter() - began, device)
        if spent >= (_MEASURING_SECONDS if len(times) >= _LEAST_REPEATS else _MOST_SECONDS):
            return size / min(times)
        if times[-1] < _LONG_ENOUGH_SECONDS and size < most:
            size, times = 2 * size, []


def _time_all_reduce(data: torch.Tensor) -> float:
    data.fill_(dist.get_rank() + 1)
    _longer_of_both(0, data.device)  # So that both begin together.
    began = time.perf_counter()
    dist.all_reduce(data)
    data[0].item()  # Waits for the device.
    seconds = _longer_of_both(time.perf_counter() - began, data.device)
    if not data.eq(1 + 2).all():
        raise WrongResultError("an all-reduce gave a wrong sum")
    return seconds


def _longer_of_both(seconds: float, device: torch.device) -> float:
    """Both hosts go by the same times, and so agree on the next size and on when to stop."""
    both = torch.tensor(seconds, dtype=torch.float64, device=device)
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return float(both.item())
