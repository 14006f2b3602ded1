"""What operators are shown of one live job: control's status joined with the last analysis."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple, replace

from nvres.wire import operator
from nvres.wire.fault_cost import FaultCost
from nvres.wire.operator import Frame, Wanted
from nvres.wire.telemetry import GpuReading
from nvres.wire.views import (
    ENDED_STATES,
    FaultCostView,
    Finding,
    RankState,
    RankView,
    SectionView,
    Snapshot,
    StackGroup,
)
from nvres_collector.analysis.last_timings import LastTimings
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.analysis.scorer import RankScore, Scores, SectionTime
from nvres_collector.control.status import JobStatus, ProcessStatus, ViewRequest
from nvres_collector.views.columns import RankColumns
from nvres_collector.views.frames import Composer
from nvres_collector.views.history import History, finite
from nvres_collector.views.selection import worst_places

Answer = operator.SnapshotAnswer | operator.FrameAnswer | operator.Stacks

_DETAILED_RANKS = 32
_MOST_STACKS = 32
_RANKS_AT_ONCE = 4096
_LEAST_SECONDS_BETWEEN_SAMPLES = 0.5
_UNSCORED = RankScore()


class _Moment(NamedTuple):
    """Control gives all viewers the same status for a while, so they share this work."""

    status: JobStatus
    job: Snapshot
    """It has no ranks."""
    ranks: RankColumns
    composer: Composer


class JobView:
    """`breakdown` says where an active rank's typical step goes."""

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
        self._moment: _Moment | None = None

    def update(self, status: JobStatus, scores: Scores, findings: tuple[Finding, ...]) -> None:
        """Take an analysis of `status`, and book the time since the last one."""
        self._scores, self.findings, self._moment = scores, findings, None
        _, job, ranks, _ = self._at(status)
        self._last_step = job.step
        blamed = np.flatnonzero(ranks.findings.where(bool)).tolist()
        self._ledger.add(job, {status.ranks[n].rank: status.ranks[n].host for n in blamed})
        self._ledger.follow_steps(status, job.step_seconds, self.last_timings.of)
        job = self._with_goodput(job)
        self._moment = _Moment(status, job, ranks, Composer(job, ranks))
        is_due = status.time - self._sampled_at >= _LEAST_SECONDS_BETWEEN_SAMPLES
        if is_due and status.state not in ENDED_STATES:
            self._sampled_at = status.time
            self._history.add(job, ranks)

    def answer(self, asked: ViewRequest) -> Answer:
        request, status = asked.request, asked.status
        if isinstance(request, operator.GetFrame):
            frame = self._frame(status, request.wanted)
            return operator.FrameAnswer(replace(frame, refusals=asked.refusals))
        if isinstance(request, operator.GetStacks):
            return operator.Stacks(_group_stacks(status, request.initial_rank))
        snapshot = self.snapshot(status, request.worst)
        return operator.SnapshotAnswer(snapshot, len(status.ranks) - len(snapshot.ranks))

    def snapshot(self, status: JobStatus, worst: int | None = None) -> Snapshot:
        """With all ranks, or so many of the worst."""
        _, job, ranks, _ = self._at(status)
        places = worst_places(ranks)[:worst].tolist()
        detailed = {n: self._with_sections(ranks.view(n)) for n in places[:_DETAILED_RANKS]}
        views: list[RankView] = []
        places.sort()
        for start in range(0, len(places), _RANKS_AT_ONCE):
            if start:
                self._pause()
            views += [
                detailed.get(n) or ranks.view(n) for n in places[start : start + _RANKS_AT_ONCE]
            ]
        return replace(job, ranks=tuple(views))

    def _frame(self, status: JobStatus, wanted: Wanted) -> Frame:
        moment = self._at(status)
        frame = moment.composer.frame(self._history, status.events, wanted)
        if detail := frame.rank:
            stack = status.ranks[moment.ranks.place_of(detail.rank.initial_rank) or 0].stack
            detail = replace(detail, rank=self._with_sections(detail.rank), stack=stack)
        stacks = frame.stacks
        if wanted.stacks and not status.hang:
            stacks = _group_stacks(status)[:_MOST_STACKS]
        return replace(frame, rank=detail, stacks=stacks)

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

    def _at(self, status: JobStatus) -> _Moment:
        if self._moment and self._moment.status is status:
            return self._moment
        ranks = self._columns(status)
        states = ranks.states.counts()
        heard = [rank.heard_at for rank in status.ranks if not rank.out]
        job = replace(
            self._with_goodput(self._headline(status)),
            scored=int(np.isfinite(ranks.scores).sum()),
            alive=states["active"] + states["waiting"] + states["hung"],
            spares=states["spare"],
            starting=states["starting"],
            silent_seconds=_tenths(status.time - max(heard)) if heard else None,
            stacks=_group_stacks(status)[:_MOST_STACKS] if status.hang else (),
            fault_cost=_fault_cost(status),
        )
        self._moment = _Moment(status, job, ranks, Composer(job, ranks))
        return self._moment

    def _columns(self, status: JobStatus) -> RankColumns:
        processes, states, score_of = status.ranks, _rank_states(status), self._scores.ranks.get
        blamed: dict[int | None, str] = {
            rank: each.kind for each in reversed(self.findings) for rank in each.ranks
        }
        numbers = [process.rank for process in processes]
        scores = [_UNSCORED if rank is None else score_of(rank, _UNSCORED) for rank in numbers]
        findings = list(map(blamed.get, numbers))

        def view(place: int) -> RankView:
            return _rank_view(
                processes[place], states[place], scores[place], findings[place], status.time
            )

        return RankColumns(processes, scores, states, findings, view)

    def _with_goodput(self, job: Snapshot) -> Snapshot:
        goodput = self._ledger.goodput()
        is_bound = bool(goodput) and not self._ledger.knows_repeats
        return replace(job, goodput=goodput, goodput_is_upper_bound=is_bound)

    def _headline(self, status: JobStatus) -> Snapshot:
        scores = self._scores
        steps = {rank.pulse.step for rank in status.ranks if rank.pulse}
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
            step=max((step for step in steps if step is not None), default=self._last_step),
            step_seconds=finite(scores.step_seconds),
            loss=finite(scores.loss),
            notes=scores.notes,
            cannot_restart=status.cannot_restart,
            pending_restart=status.pending_restart,
            outcome=status.outcome,
            steps_lost=status.steps_lost,
            steps_lost_is_pending=status.steps_lost_is_pending,
        )


def _fault_cost(status: JobStatus) -> FaultCostView | None:
    cost = next((rank.symptom(FaultCost) for rank in status.ranks if rank.rank == 0), None)
    if cost is None or cost.generation != status.generation or status.state in ENDED_STATES:
        return None
    return FaultCostView(
        rank=cost.rank,
        all_ranks=cost.all_ranks,
        host=cost.host,
        snapshot_every=cost.snapshot_every,
        why=cost.why,
    )


def _rank_states(status: JobStatus) -> list[RankState]:
    hung = frozenset(status.hang.culprits if status.hang else ())
    waiting = status.hang.waiting if status.hang else frozenset()
    has_ended = status.state in ENDED_STATES

    def state_of(rank: ProcessStatus) -> RankState:
        if rank.out:
            return rank.out
        if has_ended:
            return "done"
        if rank.initial_rank in hung:
            return "hung"
        if not rank.reachable:
            return "starting" if rank.pid is None else "unreachable"
        if rank.rank is None:
            return "spare"
        return "waiting" if rank.initial_rank in waiting else "active"

    return [state_of(rank) for rank in status.ranks]


def _rank_view(
    rank: ProcessStatus, state: RankState, scored: RankScore, finding: str | None, now: float
) -> RankView:
    return RankView(
        rank=rank.rank,
        initial_rank=rank.initial_rank,
        host=rank.host,
        pid=rank.pid,
        state=state,
        step=rank.pulse.step if rank.pulse else None,
        score=finite(scored.score),
        gpu=rank.gpu and GpuReading(*astuple(rank.gpu)),  # In JSON its fields have names.
        health=rank.health,
        finding=finding,
        why=(rank.why_out if rank.rank is None else None) or scored.why_unscored,
        clock=scored.clock,
        group=scored.group,
        slowest_section=scored.slowest_section,
        wait_share=finite(scored.wait_share),
        section=rank.pulse.section if rank.pulse else None,
        silent_seconds=None if rank.out else _tenths(now - rank.heard_at),
    )


def _tenths(seconds: float) -> float:
    return int(seconds * 10) / 10


def _group_stacks(status: JobStatus, initial_rank: int | None = None) -> tuple[StackGroup, ...]:
    """A hang's culprits come first, then the smallest groups, then ranks that gave no answer."""
    culprits = frozenset(status.hang.culprits if status.hang else ())
    ranks: dict[str | None, list[int]] = defaultdict(list)
    guilty: set[str | None] = set()
    for rank in status.ranks:
        if rank.rank is not None and not rank.out and initial_rank in (None, rank.initial_rank):
            ranks[rank.stack].append(rank.rank)
            if rank.initial_rank in culprits:
                guilty.add(rank.stack)
    order = sorted(
        ranks, key=lambda text: (text not in guilty, text is None, len(ranks[text]), ranks[text])
    )
    return tuple(StackGroup(ranks=tuple(sorted(ranks[text])), text=text) for text in order)
