"""Policies that close the gaps which terminated ranks leave."""

from collections.abc import Sequence

from nvres.inprocess.rank_assignment.base import (
    RankAssignment,
    RankAssignmentCtx,
    close_gaps,
    renumber,
)


class ShiftRanks(RankAssignment):
    """Keeps the order: 0 x 2 3 x x 6 7 becomes 0 2 3 6 7."""

    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
        return close_gaps(ctx)


class FillGaps(RankAssignment):
    """Moves as few ranks as possible: 0 x 2 3 x x 6 7 becomes 0 6 2 3 7."""

    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
        ranks = range(ctx.state.world_size)
        return renumber(ctx, filled([None if r in ctx.terminated_ranks else r for r in ranks]))


def filled(slots: Sequence[int | None]) -> list[int]:
    """Closes the empty slots by moving ranks from the far end into them."""
    size = sum(rank is not None for rank in slots)
    movers = (rank for rank in slots[size:] if rank is not None)
    return [next(movers) if rank is None else rank for rank in slots[:size]]
