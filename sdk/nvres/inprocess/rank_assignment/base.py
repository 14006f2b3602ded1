"""What a policy is given, and the two changes it can make: renumber, and activate."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from nvres.inprocess.state import Mode, State
from nvres.rank.errors import RankDiscarded as RankDiscarded


@dataclass
class RankAssignmentCtx:
    state: State
    """`rank` and `world_size` are of the current numbering, spares and gaps included."""
    terminated_ranks: set[int] = field(default_factory=set)
    """The gaps in that numbering."""
    groups: Sequence[Sequence[int]] = ()
    """A column for each key that is yet to be used, with a number for every rank."""
    previous_active_world_size: int = 0
    """The ranks below this were active in the last run. 0 before the first."""

    @property
    def store(self) -> NoReturn:
        raise AttributeError(
            "nvres gives rank assignment policies no store; to group ranks by what only they "
            "know, use FilterCountGroupedByKey or Tree"
        )


class RankAssignment(abc.ABC):
    """May run several times for one restart, so it must depend on its input alone."""

    @abc.abstractmethod
    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx: ...


class RankFilter(RankAssignment):
    """A policy that chooses the active ranks. Compose it to run after the renumbering."""


def survivors(ctx: RankAssignmentCtx) -> list[int]:
    return [rank for rank in range(ctx.state.world_size) if rank not in ctx.terminated_ranks]


def renumber(ctx: RankAssignmentCtx, order: Sequence[int]) -> RankAssignmentCtx:
    """Keep the ranks in `order`, numbered by their position there."""
    state = ctx.state
    if state.rank not in order:
        raise RankDiscarded(f"the rank assignment policy has no place for rank {state.rank}")
    ctx.state = replace(state, rank=order.index(state.rank), world_size=len(order))
    ctx.terminated_ranks = set()
    ctx.groups = [[column[rank] for rank in order] for column in ctx.groups]
    ctx.previous_active_world_size = sum(rank < ctx.previous_active_world_size for rank in order)
    if state.active_world_size is None:
        return ctx
    return activate(ctx, min(state.active_world_size, len(order)))


def activate(ctx: RankAssignmentCtx, size: int) -> RankAssignmentCtx:
    """Make the first `size` ranks active, and the rest spares."""
    active = ctx.state.rank < size
    ctx.state = replace(
        ctx.state,
        mode=Mode.ACTIVE if active else Mode.INACTIVE,
        active_rank=ctx.state.rank if active else None,
        active_world_size=size,
    )
    return ctx


def close_gaps(ctx: RankAssignmentCtx) -> RankAssignmentCtx:
    return renumber(ctx, survivors(ctx)) if ctx.terminated_ranks else ctx
