"""A live job's ranks at one moment: what control has heard of each, joined with its score."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import astuple

from nvres.wire.fault_cost import FaultCost
from nvres.wire.telemetry import GpuReading
from nvres.wire.views import ENDED_STATES, FaultCostView, Finding, RankState, RankView, StackGroup
from nvres_collector.analysis.scorer import RankScore, Scores
from nvres_collector.control.status import JobStatus, ProcessStatus
from nvres_collector.views.columns import RankColumns
from nvres_collector.views.frames import Composer
from nvres_collector.views.history import finite

_MOST_STACKS = 32
_UNSCORED = RankScore()


class LiveRanks:
    """All viewers share this work until the next status. `pause` is called between its stages."""

    def __init__(
        self,
        status: JobStatus,
        scores: Scores,
        findings: Sequence[Finding],
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        self.status = status
        processes, states = status.ranks, _rank_states(status)
        pause()
        kinds: dict[int | None, str] = {
            rank: each.kind for each in reversed(findings) for rank in each.ranks
        }
        numbers, score_of = [process.rank for process in processes], scores.ranks.get
        rated = [_UNSCORED if rank is None else score_of(rank, _UNSCORED) for rank in numbers]
        pause()
        blamed = list(map(kinds.get, numbers))
        pause()

        def view(n: int) -> RankView:
            return _rank_view(processes[n], states[n], rated[n], blamed[n], status.time)

        self.columns = RankColumns(processes, rated, states, blamed, view)
        self.composer = Composer(self.columns)
        self.states = self.columns.states.counts()
        pause()
        self.scored = int(np.isfinite(self.columns.scores).sum())
        pause()
        steps = {each.pulse.step for each in processes if each.pulse}
        self.step = max((step for step in steps if step is not None), default=None)
        pause()
        heard = [each.heard_at for each in processes if not each.out]
        self.silent_seconds = _tenths(status.time - max(heard)) if heard else None
        self.fault_cost = _fault_cost(status)

    @cached_property
    def stacks(self) -> tuple[StackGroup, ...]:
        return group_stacks(self.status)[:_MOST_STACKS]

    def stack_of(self, initial_rank: int) -> str | None:
        place = self.columns.place_of(initial_rank)
        return None if place is None else self.status.ranks[place].stack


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


def group_stacks(status: JobStatus, initial_rank: int | None = None) -> tuple[StackGroup, ...]:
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
