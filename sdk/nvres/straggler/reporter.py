"""Takes a `Detector`'s samples, and makes its reports from them.

The collector gathers the ranks' parts of a report, so that no collective is needed.
"""

import math
import queue
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from threading import get_ident
from time import monotonic, perf_counter, sleep

from nvres.rank import identity
from nvres.rank.runtime import Runtime
from nvres.rank.timing.gpu_clock import GpuClock
from nvres.rank.timing.recorder import Recorder
from nvres.rank.timing.sections import Section
from nvres.straggler.reporting import BestMedians, Report, score
from nvres.straggler.statistics import Summary, summarize
from nvres.torch_private.dynamo import never_compiled
from nvres.wire.straggler import GATHER_SECONDS, DetectorScores, DetectorSummary, Meeting

SAMPLES_KEPT = 8192
NOT_INITIALIZED = "Detector is not initialized; call Detector.initialize() first"
START_SECONDS = 10.0
"""How long after `initialize` a report waits for the collector to start."""
ANSWER_SECONDS = 2 * GATHER_SECONDS
_EXTRAPOLATION = 4
"""The pace of the steps is trusted for this many times the calls that it was measured over."""


@dataclass(frozen=True)
class ReportOptions:
    scores: Collection[str]
    gather: bool
    interval: float
    node: str
    profiling_interval: int


class Reporter:
    """All the state behind `Detector`. It reports between `start` and `stop`."""

    def __init__(self, runtime: Runtime) -> None:
        self.samples = Samples(runtime.recorder)
        self._runtime = runtime
        # The counts give a report the same number on all ranks. They outlive `stop`, because the
        # collector remembers the numbers of a generation.
        self._recorder_resets = self._reports = self._calls = 0

    def start(self, options: ReportOptions) -> None:
        self.stop()
        self.interval_elapsed = False
        self._options = options
        self._exchange = Exchange(self._runtime)
        self._best = BestMedians()
        self._schedule = Schedule(options.interval, self._agree, monotonic)
        self.samples.start(options.profiling_interval)

    def stop(self) -> None:
        if self.samples.is_started:
            self.samples.stop()
            self._exchange.close()

    def report_now(self) -> Report | None:
        self._reset_counts_after_restart()
        self._reports += 1
        return self._report(2 * self._reports)  # The odd numbers are for scheduled reports.

    def report_if_due(self) -> Report | None:
        self._reset_counts_after_restart()
        self._calls += 1
        self.interval_elapsed = self._schedule.is_due(self._calls)
        return self._report(2 * self._calls + 1) if self.interval_elapsed else None

    def _reset_counts_after_restart(self) -> None:
        if self._recorder_resets != (resets := self._runtime.recorder.resets):
            self._recorder_resets, self._reports, self._calls = resets, 0, 0
            self._schedule = Schedule(self._options.interval, self._agree, monotonic)

    def _agree(self, call: int, proposal: Meeting) -> Meeting:
        if _rank_and_size()[1] == 1 or not self._exchange.is_connected(wait=True):
            return proposal
        question = DetectorSummary(call, self._runtime.progress.generation, proposal=proposal)
        answer = self._exchange.ask(question)
        return answer.meeting if answer and answer.meeting else proposal

    def _report(self, number: int) -> Report | None:
        began, gather = monotonic(), self._options.gather
        rank, size = _rank_and_size()
        cpu, gpu = self.samples.take()
        own = self._best.summarize(self._options.node, cpu, gpu)
        answer, gets_report = None, rank == 0 or not gather
        if self._exchange.is_connected(wait=size > 1):
            part = DetectorSummary(number, self._runtime.progress.generation, own, gather=gather)
            if gets_report:
                answer = self._exchange.ask(part)
            else:
                self._runtime.offer(part)
        if not gets_report:
            return None
        # Without an answer, this rank is the fastest that is known.
        answer = answer or DetectorScores(number, 0, best=own.medians, gpu_best=own.gpu_medians)
        covered = range(size) if gather else [rank]
        return Report(
            **score(answer.ranks | {rank: own}, covered, answer, self._options.scores),
            local_section_summaries=cpu,
            local_kernel_summaries=gpu,
            generate_report_elapsed_time=1000 * (monotonic() - began),
            gather_on_rank0=gather,
            rank=rank,
            findings=answer.findings,
        )


def _rank_and_size() -> tuple[int, int]:
    who = identity.identify(last_resort=True)
    return (who.rank, who.world_size) if who else (0, 1)


class Schedule:
    """Decides when a report is due by counting calls, so that all ranks report in the same step.

    Each rank proposes the next call at which to compare clocks, and `agree` picks one for all.
    """

    def __init__(
        self,
        interval: float,
        agree: Callable[[int, Meeting], Meeting],
        clock: Callable[[], float],
    ) -> None:
        self._clock = clock
        self._interval = interval
        self._agree = agree
        self._meeting: Meeting | None = None

    def is_due(self, call: int) -> bool:
        now = self._clock()
        if self._interval == 0:
            return True
        if self._meeting is None:
            self._first_call, self._reported_at, self._last_agreed = call, now, (call, now)
            self._meeting = Meeting(call + 1, False, self._interval)
        if call < self._meeting.call:
            return False
        due = self._meeting.reports
        if due:
            self._reported_at = now
        self._meeting = self._agree(call, self._propose(call, now))
        # The wait for an agreement says nothing of the pace of the steps.
        self._last_agreed = call, self._clock()
        return due

    def _propose(self, call: int, now: float) -> Meeting:
        pace = max((now - self._last_agreed[1]) / (call - self._last_agreed[0]), 1e-9)
        needed = max(1, math.ceil((self._reported_at + self._interval - now) / pace))
        trusted = _EXTRAPOLATION * (call - self._first_call)
        return Meeting(call + min(needed, trusted), needed <= trusted, self._interval)


class Exchange:
    """Asks the collector what the other ranks have measured, and never waits long."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._answers: queue.SimpleQueue[DetectorScores] = queue.SimpleQueue()
        self._started_by = monotonic() + START_SECONDS
        self._answering = True
        self.close = runtime.subscribe(DetectorScores, self._receive)

    def is_connected(self, *, wait: bool) -> bool:
        """With `wait`, this waits for a collector that may still be starting, but no other."""
        while (link := self._runtime.link) and not link.connected:
            if not wait or link.welcome or link.hopeless or monotonic() > self._started_by:
                return False
            sleep(0.01)
        return link is not None

    def ask(self, question: DetectorSummary) -> DetectorScores | None:
        """After one question goes unanswered, later ones do not wait until an answer comes."""
        while not self._answers.empty():
            self._answers.get()
        deadline = monotonic() + (ANSWER_SECONDS if self._answering else 0)
        self._runtime.offer(question)
        asked = question.report, question.generation, question.proposal is None
        try:
            while True:
                answer = self._answers.get(timeout=max(0, deadline - monotonic()))
                if (answer.report, answer.generation, answer.meeting is None) == asked:
                    return answer
        except queue.Empty:
            self._answering = False
            return None

    def _receive(self, answer: DetectorScores) -> None:
        self._answering = True
        self._answers.put(answer)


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
    """An ordinary section, which also adds the whole time of each run to its series."""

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
