"""Notices memory that keeps growing from step to step, on the host and on the GPU."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import psutil
from msgspec.structs import replace

from nvres.rank.symptoms.holders import Holder, HolderSearch
from nvres.wire import cgroups
from nvres.wire.memory import MemoryGrowth
from nvres.wire.telemetry import GpuReading

_WARM_UP_STEPS = 3
_SHORTEST_SPAN = 2.0
_SLICES = 5
_FEWEST_STEPS = 10
_LEAST_BYTES, _LEAST_SHARE = 24e6, 0.01
_POINTS_KEPT = 256
_READINGS_TO_CLEAR = 4
"""One is too few: a script frees its memory just after its last step."""


class Growth(NamedTuple):
    grown: int
    seconds: float
    steps: int


class Trend:
    """Readings of one kind of memory. The older they are, the fewer are kept."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._steps: list[int] = []
        self._used: list[int] = []

    def add(self, at: float, step: int, used: int) -> None:
        self._times.append(at)
        self._steps.append(step)
        self._used.append(used)
        if len(self._times) > _POINTS_KEPT:
            times = self._times
            crowded = min(
                range(1, _POINTS_KEPT - 1),
                key=lambda n: (times[n + 1] - times[n - 1]) / (at - times[n]),
            )
            del self._times[crowded], self._steps[crowded], self._used[crowded]

    def growth(self) -> Growth | None:
        """Over the longest time in which it has been steady, up to now."""
        if self._used[-1] - min(self._used) < _LEAST_BYTES:
            return None
        spans, span = [], self._times[-1] - self._times[0]
        while span >= _SHORTEST_SPAN:
            spans.append(span)
            span *= 0.7
        return next(filter(None, map(self._steady_over, spans)), None)

    def _steady_over(self, span: float) -> Growth | None:
        times, used = self._times, self._used
        first = bisect_left(times, times[-1] - span)
        if used[-1] - used[first] < max(_LEAST_BYTES, _LEAST_SHARE * used[-1]):
            return None
        # Memory that is freed now and then, as by the garbage collector, reaches no new height.
        if used[-1] < max(used[:first], default=0) + _LEAST_BYTES / 2:
            return None
        # The slices hold equally many steps, since a job's pace varies more than its leak does.
        start, steps = self._steps[first], self._steps[-1] - self._steps[first]
        edges = [bisect_left(self._steps, start + steps * n / _SLICES) for n in range(_SLICES)]
        slices = [used[a:b] for a, b in pairwise([*edges, len(used)])]
        if steps < _FEWEST_STEPS or not all(slices):
            return None
        # The lowest reading of each slice leaves out what a step needs only for a moment.
        floors = list(map(min, slices))
        rises = [later - earlier for earlier, later in pairwise(floors)]
        mean = sum(rises) / len(rises)
        lately = used[-1] - floors[-1]
        if mean * _SLICES < _LEAST_BYTES or min(rises) < 0.4 * mean or lately < 0.3 * mean:
            return None
        return Growth(used[-1] - used[first], times[-1] - times[first], steps)


class MemoryWatch:
    """For one generation. `at_step_end` has the training thread call back with its step count."""

    def __init__(self, at_step_end: Callable[[Callable[[int], object]], None]) -> None:
        self._trends = {"host": Trend(), "gpu": Trend()}
        self._search = HolderSearch()
        self._at_step_end = at_step_end
        self._process = psutil.Process()
        self._step, self._misses = _WARM_UP_STEPS, 0
        self._growth: MemoryGrowth | None = None

    def sample(self, now: float, step: int, gpu: GpuReading | None) -> MemoryGrowth | None:
        """The growth that ends soonest. Only steps change that, and not what follows the last."""
        if step > self._step:
            self._step = step
            growth = min(self._growing(now, step, gpu), key=_seconds_left, default=None)
            self._misses = 0 if growth else self._misses + 1
            if self._misses >= _READINGS_TO_CLEAR:
                self._growth = None
            elif growth:
                rate, on_gpu = growth.grown / growth.steps, growth.of == "gpu"
                self._at_step_end(lambda ended: self._search.advance(now, ended, rate, on_gpu))
                holder = self._search.holder or Holder()
                self._growth = replace(growth, holder=holder.name, location=holder.location)
        return self._growth

    def _growing(self, now: float, step: int, gpu: GpuReading | None) -> Iterator[MemoryGrowth]:
        # The shared pages are those of files, such as a data set's, which the kernel can drop.
        host = self._process.memory_info()
        if growth := self._follow("host", now, step, max(host.rss - host.shared, 0)):
            yield replace(growth, free=cgroups.free_memory())
        # torch's own count is behind its allocator's lock, which a hung collective can hold.
        if gpu and gpu.memory_used and (growth := self._follow("gpu", now, step, gpu.memory_used)):
            total = gpu.memory_total
            yield replace(growth, free=max(total - gpu.memory_used, 0) if total else None)

    def _follow(
        self, of: Literal["host", "gpu"], now: float, step: int, used: int
    ) -> MemoryGrowth | None:
        self._trends[of].add(now, step, used)
        if (growth := self._trends[of].growth()) is None:
            return None
        grown, seconds, steps = growth
        return MemoryGrowth(0, used=used, grown=grown, seconds=seconds, steps=steps, of=of)


def _seconds_left(growth: MemoryGrowth) -> float:
    return float("inf") if growth.free is None else growth.free * growth.seconds / growth.grown
