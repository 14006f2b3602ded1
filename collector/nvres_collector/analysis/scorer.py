"""The scorer of one job."""

from collections.abc import Iterable, Mapping

import numpy as np
from msgspec.structs import replace

from nvres.wire.telemetry import GpuReading, Timings
from nvres.wire.views import Finding
from nvres_collector.analysis import job_findings, rank_findings, ratings
from nvres_collector.analysis.alignment import Aligner
from nvres_collector.analysis.arrays import known
from nvres_collector.analysis.inbox import Inbox
from nvres_collector.analysis.judge import Judge
from nvres_collector.analysis.results import Scores, SectionTime
from nvres_collector.analysis.roster import Roster
from nvres_collector.control.status import RankStatus


class Scorer:
    def __init__(self) -> None:
        self._roster = Roster()
        self._inbox = Inbox(self._roster)
        self._aligner = Aligner()
        self._judge = Judge(self._roster)
        self._scores = Scores()

    @property
    def samples(self) -> int:
        """How many this generation has given."""
        return self._judge.window.samples

    def begin_generation(self) -> None:
        """Step indices start again, and every rank is enrolled anew."""
        self._roster.vacate()
        self._inbox.clear()
        self._aligner = Aligner()
        self._judge.begin_generation()

    def enroll(self, rank: int, initial_rank: int, host: str) -> None:
        """Give an active rank its place. Its own history follows `initial_rank` and `host`."""
        self._roster.seat(rank, initial_rank, host)

    def enroll_all(self, ranks: Iterable[RankStatus]) -> None:
        """Enroll the active ranks that are new, or that another process has taken over."""
        for each in ranks:
            if each.rank is None:
                continue
            seat = self._roster.by_rank.get(each.rank)
            is_new = seat is None or (seat.initial_rank, seat.host) != (
                each.initial_rank,
                each.host,
            )
            # One that has left counts only if it sent timings before it could be enrolled.
            if is_new and (each.out is None or (seat and not seat.host)):
                self.enroll(each.rank, each.initial_rank, each.host)

    def add(self, rank: int, timings: Timings) -> None:
        """Take a batch, whatever its numbers. This is the collector's hottest path."""
        seat = self._roster.by_rank.get(rank) or self._roster.seat(rank, rank, "")
        self._inbox.add(seat, timings)

    def evaluate(self, gpus: Mapping[int, GpuReading], final: bool = False) -> Scores:
        """Judge what has arrived. Called about once a second; `gpus` is by active rank.

        `final` does not wait for ranks that are behind.
        """
        roster, inbox, judge = self._roster, self._inbox, self._judge
        if not roster.seats:
            return self._scores
        with np.errstate(all="ignore"):  # Unknown is NaN throughout.
            block = self._aligner.release(inbox, roster.seats, final)
            if reseated := roster.changed:
                judge.reseat()
            if block:
                judge.observe(block)
            if block or reseated:
                ranks = ratings.rate(judge)
                notes = tuple(ratings.notes(judge, roster, ranks))
                self._scores = replace(self._scores, ranks=ranks, notes=notes)
            loss = inbox.take_loss()
            self._scores = replace(
                self._scores,
                findings=findings(judge, gpus),
                step_seconds=judge.window.step_seconds() if judge.knows_steps else None,
                loss=self._scores.loss if loss is None else known(loss),
                bad_samples=inbox.bad_samples,
                dropped_steps=inbox.dropped_steps,
            )
        return self._scores

    def breakdown(self, rank: int) -> tuple[SectionTime, ...]:
        """Where a rank's typical step goes, beside a typical peer's."""
        standing, seat = self._judge.standing, self._roster.by_rank.get(rank)
        if seat is None or seat not in standing.seats[seat.column : seat.column + 1]:
            return ()
        own, theirs = standing.own[:, seat.column], standing.theirs[:, seat.column]
        parts = map(
            SectionTime, standing.names, standing.kinds, map(known, own), map(known, theirs)
        )
        return tuple(part for part in parts if (part.seconds, part.peer_seconds) != (None, None))


def findings(judge: Judge, gpus: Mapping[int, GpuReading]) -> tuple[Finding, ...]:
    found = rank_findings.findings(judge, gpus) + job_findings.findings(judge, gpus)
    return tuple(sorted(found, key=lambda finding: -(finding.cost or 0)))
