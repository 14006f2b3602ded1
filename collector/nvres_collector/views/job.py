"""What operators are shown of one live job: control's status joined with the last analysis."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from nvres.wire import operator
from nvres.wire.operator import Frame, Wanted
from nvres.wire.views import ENDED_STATES, Finding, RankView, SectionView, Snapshot
from nvres_collector.analysis.last_timings import LastTimings
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.analysis.scorer import Scores, SectionTime
from nvres_collector.control.status import JobStatus, ViewRequest
from nvres_collector.views.history import History, finite
from nvres_collector.views.live_ranks import LiveRanks, group_stacks
from nvres_collector.views.selection import worst_places

Answer = operator.SnapshotAnswer | operator.FrameAnswer | operator.Stacks

_DETAILED_RANKS = 32
_RANKS_AT_ONCE = 4096
_LEAST_SECONDS_BETWEEN_SAMPLES = 0.5


class JobView:
    """`breakdown` says where an active rank's typical step goes.

    `pause` is called between the stages of long work, and may ask for a frame.
    """

    def __init__(
        self,
        ledger: Ledger,
        breakdown: Callable[[int], tuple[SectionTime, ...]],
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        self.findings: tuple[Finding, ...] = ()
        self.last_timings = LastTimings()
        self._ledger, self._breakdown, self._pause = ledger, breakdown, pause
        self._scores = Scores()
        self._history = History()
        self._sampled_at = float("-inf")
        self._last_step: int | None = None
        """Shown while no rank has a step, as during a restart."""
        self._ranks: LiveRanks | None = None

    def update(self, status: JobStatus, scores: Scores, findings: tuple[Finding, ...]) -> None:
        """Take an analysis of `status`, and book the time since the last one."""
        ranks = LiveRanks(status, scores, findings, self._pause)
        ranks.columns.prepare(self._pause)
        self._scores, self.findings, self._ranks = scores, findings, ranks
        job = self._headline(status, ranks)
        self._last_step = job.step
        blamed = np.flatnonzero(ranks.columns.findings.where(bool)).tolist()
        self._ledger.add(job, {status.ranks[n].rank: status.ranks[n].host for n in blamed})
        self._ledger.follow_steps(status, job.step_seconds, self.last_timings.of)
        is_due = status.time - self._sampled_at >= _LEAST_SECONDS_BETWEEN_SAMPLES
        if is_due and status.state not in ENDED_STATES:
            self._sampled_at = status.time
            self._history.add(job, ranks.columns)

    def answer(self, asked: ViewRequest) -> Answer:
        request, status = asked.request, asked.status
        if isinstance(request, operator.GetStacks):
            return operator.Stacks(group_stacks(status, request.initial_rank))
        ranks = self._ranks if asked.lacks_ranks and self._ranks else self._ranks_of(status)
        if isinstance(request, operator.GetFrame):
            frame = self._frame(status, ranks, request.wanted)
            return operator.FrameAnswer(replace(frame, refusals=asked.refusals))
        snapshot = self._snapshot(status, ranks, request.worst)
        return operator.SnapshotAnswer(snapshot, len(ranks.columns) - len(snapshot.ranks))

    def snapshot(self, status: JobStatus) -> Snapshot:
        return self._snapshot(status, self._ranks_of(status), None)

    def _ranks_of(self, status: JobStatus) -> LiveRanks:
        if self._ranks is None or self._ranks.status is not status:
            self._ranks = LiveRanks(status, self._scores, self.findings)
        return self._ranks

    def _snapshot(self, status: JobStatus, ranks: LiveRanks, worst: int | None) -> Snapshot:
        job, view = self._headline(status, ranks), ranks.columns.view
        places = worst_places(ranks.columns)[:worst].tolist()
        detailed = {n: self._with_sections(view(n)) for n in places[:_DETAILED_RANKS]}
        places.sort()
        views: list[RankView] = []
        for start in range(0, len(places), _RANKS_AT_ONCE):
            self._pause()
            views += [detailed.get(n) or view(n) for n in places[start : start + _RANKS_AT_ONCE]]
        return replace(job, ranks=tuple(views))

    def _frame(self, status: JobStatus, ranks: LiveRanks, wanted: Wanted) -> Frame:
        job = self._headline(status, ranks)
        frame = ranks.composer.frame(job, self._history, status.events, wanted)
        if detail := frame.rank:
            stack = ranks.stack_of(detail.rank.initial_rank)
            detail = replace(detail, rank=self._with_sections(detail.rank), stack=stack)
        return replace(frame, rank=detail, stacks=ranks.stacks if wanted.stacks else None)

    def _with_sections(self, view: RankView) -> RankView:
        sections = tuple(
            SectionView(
                name=part.name,
                kind=part.kind,
                seconds=finite(part.seconds),
                peer_seconds=finite(part.peer_seconds),
            )
            for part in (() if view.rank is None else self._breakdown(view.rank))
        )
        return replace(view, sections=sections)

    def _headline(self, status: JobStatus, ranks: LiveRanks) -> Snapshot:
        """All but the ranks themselves."""
        scores, states, goodput = self._scores, ranks.states, self._ledger.goodput()
        return Snapshot(
            job=status.job,
            run=status.run,
            time=status.time,
            started=status.started,
            state=status.state,
            generation=status.generation,
            world_size=status.world_size,
            simulated=status.simulated,
            findings=self.findings,
            restarts=status.restarts,
            restart_count=status.restart_count,
            step=self._last_step if ranks.step is None else ranks.step,
            step_seconds=finite(scores.step_seconds),
            loss=finite(scores.loss),
            notes=scores.notes,
            cannot_restart=status.cannot_restart,
            pending_restart=status.pending_restart,
            outcome=status.outcome,
            last_lines=status.last_lines,
            steps_lost=status.steps_lost,
            steps_lost_is_pending=status.steps_lost_is_pending,
            scored=ranks.scored,
            alive=states["active"] + states["waiting"] + states["hung"],
            spares=states["spare"],
            starting=states["starting"],
            silent_seconds=ranks.silent_seconds,
            stacks=ranks.stacks if status.hang else (),
            fault_cost=ranks.fault_cost,
            goodput=goodput,
            goodput_is_upper_bound=bool(goodput) and not self._ledger.knows_repeats,
        )
