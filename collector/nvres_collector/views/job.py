"""What operators are shown of one live job: control's status joined with the last analysis."""

from collections import defaultdict
from collections.abc import Callable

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
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.analysis.scorer import RankScore, Scores, SectionTime
from nvres_collector.control.status import JobStatus, ProcessStatus, ViewRequest
from nvres_collector.views.frames import compose
from nvres_collector.views.history import History, finite
from nvres_collector.views.selection import worst_first

Answer = operator.SnapshotAnswer | operator.FrameAnswer | operator.Stacks

_DETAILED_RANKS = 32
_MOST_STACKS = 32
_LEAST_SECONDS_BETWEEN_SAMPLES = 0.5
_UNSCORED = RankScore()


class JobView:
    """`breakdown` says where an active rank's typical step goes."""

    def __init__(self, ledger: Ledger, breakdown: Callable[[int], tuple[SectionTime, ...]]) -> None:
        self.findings: tuple[Finding, ...] = ()
        self._ledger, self._breakdown = ledger, breakdown
        self._scores = Scores()
        self._history = History()
        self._sampled_at = float("-inf")
        self._last_step: int | None = None
        """Shown while no rank has a step, as during a restart."""
        self._cached: tuple[JobStatus, Snapshot] | None = None
        """Control gives all viewers the same status for a while, so they share this work."""

    def update(self, status: JobStatus, scores: Scores, findings: tuple[Finding, ...]) -> None:
        """Take an analysis of `status`, and book the time since the last one."""
        self._scores, self.findings, self._cached = scores, findings, None
        active = [rank for rank in status.ranks if rank.rank is not None]
        scored = list(map(self._score_of, active))
        headline = self._without_ranks(status, scored)
        self._last_step = headline.step
        self._ledger.add(headline, {rank.rank: rank.host for rank in active} if findings else {})
        self._ledger.follow_steps(status, headline.step_seconds)
        is_due = status.time - self._sampled_at >= _LEAST_SECONDS_BETWEEN_SAMPLES
        if is_due and status.state not in ENDED_STATES:
            self._sampled_at = status.time
            self._history.sample(
                headline,
                [rank.initial_rank for rank in active],
                [each.score for each in scored],
                [each.wait_share for each in scored],
                [rank.gpu for rank in active],
            )

    def answer(self, asked: ViewRequest) -> Answer:
        request, status = asked.request, asked.status
        if isinstance(request, operator.GetFrame):
            frame = self._frame(status, request.wanted)
            return operator.FrameAnswer(replace(frame, refusals=asked.refusals))
        if isinstance(request, operator.GetStacks):
            return operator.Stacks(_group_stacks(status, request.initial_rank))
        return operator.SnapshotAnswer(self.snapshot(status))

    def snapshot(self, status: JobStatus) -> Snapshot:
        snapshot = self._without_sections(status)
        worst = {view.initial_rank for view in worst_first(snapshot.ranks)[:_DETAILED_RANKS]}
        ranks = (self._with_sections(v) if v.initial_rank in worst else v for v in snapshot.ranks)
        return replace(snapshot, ranks=tuple(ranks))

    def _frame(self, status: JobStatus, wanted: Wanted) -> Frame:
        frame = compose(self._without_sections(status), self._history, status.events, wanted)
        if detail := frame.rank:
            stack = next(rank.stack for rank in status.ranks if rank.initial_rank == wanted.rank)
            detail = replace(detail, rank=self._with_sections(detail.rank), stack=stack)
        stacks = _group_stacks(status)[:_MOST_STACKS] if wanted.stacks else None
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

    def _without_sections(self, status: JobStatus) -> Snapshot:
        if self._cached and self._cached[0] is status:
            return self._cached[1]
        blamed = {rank: each.kind for each in reversed(self.findings) for rank in each.ranks}
        states, scored = _rank_states(status), list(map(self._score_of, status.ranks))
        ranks = tuple(
            _rank_view(rank, state, score, blamed, status.time)
            for rank, state, score in zip(status.ranks, states, scored, strict=True)
        )
        silences = [view.silent_seconds for view in ranks if view.silent_seconds is not None]
        snapshot = replace(
            self._without_ranks(status, scored),
            ranks=ranks,
            alive=sum(state in ("active", "waiting", "hung") for state in states),
            spares=states.count("spare"),
            starting=states.count("starting"),
            silent_seconds=min(silences, default=None),
            stacks=_group_stacks(status)[:_MOST_STACKS] if status.hang else (),
            fault_cost=_fault_cost(status),
        )
        self._cached = status, snapshot
        return snapshot

    def _without_ranks(self, status: JobStatus, scored: list[RankScore]) -> Snapshot:
        scores, goodput = self._scores, self._ledger.goodput()
        steps = (rank.pulse.step for rank in status.ranks if rank.pulse)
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
            scored=sum(finite(each.score) is not None for each in scored),
            step=max((step for step in steps if step is not None), default=self._last_step),
            step_seconds=finite(scores.step_seconds),
            loss=finite(scores.loss),
            goodput=goodput,
            goodput_is_upper_bound=bool(goodput) and not self._ledger.knows_repeats,
            notes=scores.notes,
            cannot_restart=status.cannot_restart,
            pending_restart=status.pending_restart,
            outcome=status.outcome,
            steps_lost=status.steps_lost,
            steps_lost_is_pending=status.steps_lost_is_pending,
        )

    def _score_of(self, rank: ProcessStatus) -> RankScore:
        return _UNSCORED if rank.rank is None else self._scores.ranks.get(rank.rank, _UNSCORED)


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

    def state_of(rank: ProcessStatus) -> RankState:
        if rank.out:
            return rank.out
        if status.state in ENDED_STATES:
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
    rank: ProcessStatus, state: RankState, scored: RankScore, blamed: dict[int, str], now: float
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
        finding=None if rank.rank is None else blamed.get(rank.rank),
        why=(rank.why_out if rank.rank is None else None) or scored.why_unscored,
        clock=scored.clock,
        group=scored.group,
        slowest_section=scored.slowest_section,
        wait_share=finite(scored.wait_share),
        section=rank.pulse.section if rank.pulse else None,
        silent_seconds=None if rank.out else int((now - rank.heard_at) * 10) / 10,
    )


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
