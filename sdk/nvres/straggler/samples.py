"""A `Detector` section is an ordinary one that also keeps each run's whole time for the report."""

from collections import deque
from threading import get_ident
from time import perf_counter

from nvres.rank.timing.gpu_clock import GpuClock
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


class Samples:
    """The series of all sections, by name."""

    def __init__(self, recorder: Recorder) -> None:
        self.stack = recorder.stack
        self.series: dict[str, Series] = {}
        self.is_started = False
        self._recorder = recorder

    def start(self, every: int) -> None:
        """Time one run of each section in `every`."""
        self.series, self.every, self.is_started = {}, every, True

    def stop(self) -> None:
        self.series, self.is_started = {}, False

    def add(self, name: str) -> Series | None:
        """None if there are too many section names already."""
        self._recorder.look_for_gpu()
        section = self._recorder.section(name, "work")
        if section.name not in self._recorder.sections:
            return None
        return self.series.get(section.name) or self.series.setdefault(
            section.name, Series(section)
        )

    def take(self) -> tuple[dict[str, Summary], dict[str, Summary]]:
        """Summaries by the CPU's clock and the GPU's. Runs still on the GPU go in the next ones."""
        self._recorder.look_for_gpu()
        if (clock := self.stack.gpu) and self.stack.thread == get_ident():
            clock.read()
        known = list(self.series.items())
        return (
            {name: _take(series.cpu) for name, series in known if series.cpu},
            {name: _take(series.gpu) for name, series in known if series.gpu},
        )


def _take(samples: deque[float]) -> Summary:
    return summarize([samples.popleft() for _ in range(len(samples))])


class Timer:
    """A context manager that adds one sample to a section's series."""

    __slots__ = ("_began", "_gpu_timer", "_samples", "_series", "name", "on_gpu")

    def __init__(self, samples: Samples, name: str, on_gpu: bool) -> None:
        self._samples = samples
        self.name = name
        self.on_gpu = on_gpu

    @never_compiled(nor_callees=True)
    def __enter__(self) -> None:
        samples = self._samples
        if not samples.is_started:
            raise RuntimeError(NOT_INITIALIZED)
        self._series: Series | None = None
        if series := samples.series.get(self.name) or samples.add(self.name):
            entries = series.entries
            series.entries = entries + 1
            if entries % samples.every == 0:
                series.section.__enter__()
                self._gpu_timer, gpu = None, samples.stack.gpu
                if gpu and self.on_gpu and samples.stack.thread == get_ident():
                    self._gpu_timer = GpuTimer(series, gpu)
                self._series, self._began = series, perf_counter()

    @never_compiled(nor_callees=True)
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        now = perf_counter()
        if series := self._series:
            series.section.__exit__(kind, error, traceback)
            if kind is None:
                series.cpu.append(now - self._began)
                if self._gpu_timer:
                    self._gpu_timer.end()


class GpuTimer:
    """Times one run on the GPU, less its waits. The sample is added once the GPU has finished."""

    def __init__(self, series: Series, clock: GpuClock) -> None:
        self._series = series
        self._clock = clock
        self._work_before, self._gaps = 0.0, -1
        clock.when_read(self._began)

    def end(self) -> None:
        self._clock.when_read(self._ended)

    def _began(self, clock: GpuClock) -> None:
        self._work_before, self._gaps = clock.work_seconds, clock.gaps

    def _ended(self, clock: GpuClock) -> None:
        if clock.gaps == self._gaps:
            self._series.gpu.append(clock.work_seconds - self._work_before)
