"""Policies that choose how many ranks are active. Each first closes any gap that is still open."""

from nvres.inprocess.arguments import count, optional_count
from nvres.inprocess.rank_assignment.base import RankAssignmentCtx, RankFilter, activate, close_gaps


class ActivateAllRanks(RankFilter):
    """Keeps no spare."""

    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
        ctx = close_gaps(ctx)
        return activate(ctx, ctx.state.world_size)


class MaxActiveWorldSize(RankFilter):
    """Keeps the ranks from `max_active_world_size` up as spares."""

    def __init__(self, max_active_world_size: int | None = None) -> None:
        self.max_active_world_size = optional_count(
            "max_active_world_size", max_active_world_size, least=1
        )

    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
        ctx = close_gaps(ctx)
        size = _candidates(ctx)
        return activate(ctx, min(size, self.max_active_world_size or size))


class ActiveWorldSizeDivisibleBy(RankFilter):
    """Rounds the active world size down to a multiple of `divisor`."""

    def __init__(self, divisor: int = 1) -> None:
        self.divisor = count("divisor", divisor, least=1)

    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
        ctx = close_gaps(ctx)
        size = _candidates(ctx)
        return activate(ctx, size - size % self.divisor)


def _candidates(ctx: RankAssignmentCtx) -> int:
    """How many ranks the filters before this one have left active."""
    chosen, size = ctx.state.active_world_size, ctx.state.world_size
    return size if chosen is None else min(chosen, size)
