"""All that a `Detector` holds between `initialize` and `shutdown`."""

from collections.abc import Collection
from dataclasses import dataclass
from time import monotonic

from nvres.rank import identity
from nvres.rank.runtime import get_runtime
from nvres.straggler.exchange import Exchange
from nvres.straggler.reporting import OwnBest, Report, score
from nvres.straggler.samples import Samples
from nvres.straggler.schedule import Schedule
from nvres.wire.straggler import DetectorScores, DetectorSummary, Meeting


@dataclass
class Counts:
    """What names a report alike on all ranks. It outlives `shutdown`, as the collector's does."""

    generation: int = 0
    reports: int = 0
    calls: int = 0


class Reporter:
    def __init__(
        self,
        samples: Samples,
        counts: Counts,
        *,
        wanted: Collection[str],
        gather: bool,
        interval: float,
        node: str,
    ) -> None:
        self.samples = samples
        self.interval_elapsed = False
        self.exchange = Exchange()
        self._counts = counts
        self._wanted = wanted
        self._gather = gather
        self._interval = interval
        self._node = node
        self._best = OwnBest()
        self._schedule = Schedule(interval, self._agree, monotonic)

    def report_now(self) -> Report | None:
        counts = self._current_counts()
        counts.reports += 1
        return self._report(2 * counts.reports)

    def report_if_due(self) -> Report | None:
        counts = self._current_counts()
        counts.calls += 1
        self.interval_elapsed = self._schedule.is_due(counts.calls)
        return self._report(2 * counts.calls + 1) if self.interval_elapsed else None

    def _current_counts(self) -> Counts:
        counts, generation = self._counts, get_runtime().recorder.generations
        if counts.generation != generation:
            counts.generation, counts.reports, counts.calls = generation, 0, 0
            self._schedule = Schedule(self._interval, self._agree, monotonic)
        return counts

    def _agree(self, call: int, proposal: Meeting) -> Meeting:
        if _place()[1] == 1 or not self.exchange.connected(patient=True):
            return proposal
        question = DetectorSummary(call, get_runtime().progress.generation, proposal=proposal)
        answer = self.exchange.ask(question)
        return answer.meeting if answer and answer.meeting else proposal

    def _report(self, number: int) -> Report | None:
        began = monotonic()
        rank, size = _place()
        cpu, gpu = self.samples.take()
        own = self._best.summarize(self._node, cpu, gpu)
        answer, gets_report = None, rank == 0 or not self._gather
        if self.exchange.connected(patient=size > 1):
            part = DetectorSummary(
                number, get_runtime().progress.generation, own, gather=self._gather
            )
            if gets_report:
                answer = self.exchange.ask(part)
            else:
                get_runtime().offer(part)
        if not gets_report:
            return None
        # With nobody else heard from, this rank is the fastest that is known.
        answer = answer or DetectorScores(number, 0, best=own.medians, gpu_best=own.gpu_medians)
        covered = range(size) if self._gather else [rank]
        return Report(
            **score(answer.ranks | {rank: own}, covered, answer, self._wanted),
            local_section_summaries=cpu,
            local_kernel_summaries=gpu,
            generate_report_elapsed_time=1000 * (monotonic() - began),
            gather_on_rank0=self._gather,
            rank=rank,
            findings=answer.findings,
        )


def _place() -> tuple[int, int]:
    who = identity.identify(last_resort=True)
    return (who.rank, who.world_size) if who else (0, 1)
