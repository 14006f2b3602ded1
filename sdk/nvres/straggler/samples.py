"""A `Detector` section is an ordinary one that also keeps each run's whole time for the report."""

from collections import deque
from threading import get_ident
from time import perf_counter
from typing import ClassVar

from nvres.rank.timing.cuda import GpuClock
from nvres.rank.timing.recorder import Recorder
from nvres.rank.timing.sections import Section
from nvres.straggler.statistics import Summary, summarize
from nvres.torch_private.dynamo import never_compiled

SAMPLES_KEPT = 8192
NOT_INITIALIZED = "Detector is not initialized; call Detector.initialize() first"


class Series:
    """One section's samples since the last report."""

    def __init__(self, section: Section) -> None:
        self.section = section
        self.entries = 0
        self.cpu: deque[float] = deque(maxlen=SAMPLES_KEPT)
        self.gpu: deque[float] = deque(maxlen=SAMPLES_KEPT)


class GpuRun:
    """One run on the GPU's clock, less its waits. It is known once the GPU has got through it."""

    def __init__(self, series: Series, clock: GpuClock) -> None:
        self._series = series
        self._clock = clock
        self._worked, self._gaps = 0.0, -1
        clock.then(self._began)

    def end(self) -> None:
        self._clock.then(self._ended)

    def _began(self, clock: GpuClock) -> None:
        self._worked, self._gaps = clock.worked, clock.gaps

    def _ended(self, clock: GpuClock) -> None:
        if clock.gaps == self._gaps:
            self._series.gpu.append(clock.worked - self._worked)


class Run:
    """One entry of a section, as a context manager."""

    __slots__ = ("_began", "_gpu_run", "_series", "name", "on_gpu")
    samples: ClassVar["Samples | None"] = None
    """Those of the initialized `Detector`."""

    def __init__(self, name: str, on_gpu: bool) -> None:
        self.name = name
        self.on_gpu = on_gpu

    def __reduce__(self) -> tuple[type, tuple[str, bool]]:
        return type(self), (self.name, self.on_gpu)

    @never_compiled(nor_callees=True)
    def __enter__(self) -> None:
        if (samples := self.samples) is None:
            raise RuntimeError(NOT_INITIALIZED)
        self._series: Series | None = None
        if series := samples.series.get(self.name) or samples.add(self.name):
            entries = series.entries
            series.entries = entries + 1
            if entries % samples.every == 0:
                series.section.__enter__()
                self._gpu_run, gpu = None, samples.ledger.gpu
                if gpu and self.on_gpu and samples.ledger.thread == get_ident():
                    self._gpu_run = GpuRun(series, gpu)
                self._series, self._began = series, perf_counter()

    @never_compiled(nor_callees=True)
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        now = perf_counter()
        if series := self._series:
            series.section.__exit__(kind, error, traceback)
            if kind is None:
                series.cpu.append(now - self._began)
                if self._gpu_run:
                    self._gpu_run.end()


class Samples:
    def __init__(self, recorder: Recorder, every: int) -> None:
        self.ledger = recorder.ledger
        self.every = every
        self.series: dict[str, Series] = {}
        self._recorder = recorder

    def add(self, name: str) -> Series | None:
        """None for a name beyond the cap."""
        self._recorder.look_for_gpu()
        section = self._recorder.section(name, "work")
        if section.name not in self._recorder.sections:
            return None
        return self.series.get(section.name) or self.series.setdefault(
            section.name, Series(section)
        )

    def take(self) -> tuple[dict[str, Summary], dict[str, Summary]]:
        """By the CPU's clock and by the GPU's. Runs that the GPU has yet to finish are left."""
        self._recorder.look_for_gpu()
        if (clock := self.ledger.gpu) and self.ledger.thread == get_ident():
            clock.read()
        known = list(self.series.items())
        return (
            {name: _take(series.cpu) for name, series in known if series.cpu},
            {name: _take(series.gpu) for name, series in known if series.gpu},
        )


def _take(samples: deque[float]) -> Summary:
    return summarize([samples.popleft() for _ in range(len(samples))])
