"""Gathers the ranks' summaries for `straggler.Detector`, whose reports run no collective."""

from collections import deque
from collections.abc import Iterable, Mapping

from msgspec import Struct

from nvres.wire import limits
from nvres.wire.straggler import (
    FINDINGS,
    GATHER_SECONDS,
    DetectorScores,
    DetectorSummary,
    Meeting,
)
from nvres.wire.views import Finding

Answers = list[tuple[list[int], DetectorScores]]
"""Active ranks, and what to send them."""
_ROUNDS_KEPT = 16
"""For each rank: how far it may run ahead of rank 0, which alone waits for an answer."""


class _Round(Struct):
    summaries: dict[int, DetectorSummary]
    waiting: list[int]
    deadline: float = 0


class StragglerReports:
    """Gathers the reports of one generation. Round n holds each rank's nth report."""

    def __init__(self) -> None:
        self._rounds: dict[int, _Round] = {}
        self._reports: dict[int, list[int]] = {}
        self._meetings: deque[Meeting] = deque(maxlen=_ROUNDS_KEPT)
        self._findings: tuple[Finding, ...] = ()

    def add(self, rank: int, message: DetectorSummary, world_size: int, now: float) -> Answers:
        if message.proposal:
            meeting = self._agree(message.report, message.proposal)
            return [([rank], DetectorScores(message.report, message.generation, meeting=meeting))]
        current = self._rounds.setdefault(message.report, _Round({}, []))
        if rank in current.summaries:
            return []
        current.summaries[rank] = message
        if rank == 0 or not message.gather:
            if not current.waiting:
                current.deadline = now + GATHER_SECONDS
            current.waiting.append(rank)
        self._forget_oldest(rank, message.report)
        return self._answer(current) if len(current.summaries) >= world_size else []

    def tick(self, findings: tuple[Finding, ...], now: float) -> Answers:
        self._findings = findings[:FINDINGS]
        overdue = [each for each in self._rounds.values() if each.waiting and now >= each.deadline]
        return [answer for each in overdue for answer in self._answer(each)]

    def _agree(self, call: int, proposal: Meeting) -> Meeting:
        """The first proposal binds all, and a rank that once missed an answer falls back in."""
        for meeting in self._meetings:
            if meeting.call > call and meeting.interval == proposal.interval:
                return meeting
        self._meetings.append(proposal)
        return proposal

    def _forget_oldest(self, rank: int, newest: int) -> None:
        reports = self._reports.setdefault(rank, [])
        reports.append(newest)
        if len(reports) > _ROUNDS_KEPT:
            number = reports.pop(0)
            old = self._rounds[number]
            del old.summaries[rank]
            if rank in old.waiting:
                old.waiting.remove(rank)
            if not old.summaries:
                del self._rounds[number]

    def _answer(self, current: _Round) -> Answers:
        waiting, current.waiting = current.waiting, []
        if not waiting:
            return []
        asked = current.summaries[waiting[0]]
        ranks = {rank: each.summary for rank, each in current.summaries.items() if each.summary}
        scores = DetectorScores(
            report=asked.report,
            generation=asked.generation,
            best=_lowest(summary.medians for summary in ranks.values()),
            gpu_best=_lowest(summary.gpu_medians for summary in ranks.values()),
            ranks=ranks if asked.gather else {},
            findings=self._findings,
        )
        return [(waiting, scores)]


def _lowest(of_ranks: Iterable[Mapping[str, float]]) -> dict[str, float]:
    lowest: dict[str, float] = {}
    for medians in of_ranks:
        for name, median in medians.items():
            if name in lowest or len(lowest) < limits.SECTIONS:
                lowest[name] = min(median, lowest.get(name, median))
    return lowest
