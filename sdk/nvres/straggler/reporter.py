"""Makes a `Detector`'s reports. The collector gathers the ranks' parts, with no collective."""

import math
import queue
from collections.abc import Callable, Collection
from dataclasses import dataclass
from time import monotonic, sleep

from nvres.rank import identity
from nvres.rank.runtime import Runtime
from nvres.straggler.reporting import BestMedians, Report, score
from nvres.straggler.samples import Samples
from nvres.wire.straggler import GATHER_SECONDS, DetectorScores, DetectorSummary, Meeting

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
