"""Policies that group ranks by a key, such as the host's name.

Each rank tells the collector its own keys, and gets back everyone's as columns of numbers.
"""

import abc
from collections import Counter
from collections.abc import Callable, Sequence

from nvres.inprocess.arguments import Duration
from nvres.inprocess.exception import RestartError
from nvres.inprocess.rank_assignment.base import RankAssignment, RankAssignmentCtx, survivors
from nvres.inprocess.state import State
from nvres.wire import limits

KeyOrFn = str | Callable[[State], object]


class KeyedAssignment(RankAssignment):
    @abc.abstractmethod
    def _keys(self, state: State) -> list[str]:
        """This rank's keys."""

    @abc.abstractmethod
    def _group_sizes(self) -> list[int]:
        """For each key, the fewest ranks with which a group is kept."""

    def _take_columns(self, ctx: RankAssignmentCtx, number: int) -> Sequence[Sequence[int]]:
        """Columns come in running order, so each policy takes its own from the front."""
        columns, ctx.groups = ctx.groups[:number], ctx.groups[number:]
        if [len(column) for column in columns] != [ctx.state.world_size] * number:
            raise RestartError(
                f"{type(self).__name__} lacks the ranks' keys: pass it to Wrapper directly or in "
                "a Compose, to run before any custom policy that renumbers"
            )
        return columns


class FilterCountGroupedByKey(KeyedAssignment):
    """Terminates every group whose number of healthy ranks fails `condition`.

    `timeout` is accepted and needless, since no rank waits for another here.
    """

    def __init__(
        self,
        key_or_fn: KeyOrFn,
        condition: Callable[[int], bool],
        timeout: Duration | None = None,
    ) -> None:
        if not callable(condition):
            raise TypeError(f"condition must be a function of a group's size, not {condition!r}")
        self.key_or_fn = key_or_fn
        self.condition = condition

    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
        (group_of,) = self._take_columns(ctx, 1)
        healthy = survivors(ctx)
        sizes = Counter(group_of[rank] for rank in healthy)
        dropped = {group for group, size in sizes.items() if not self.condition(size)}
        ctx.terminated_ranks = {
            *ctx.terminated_ranks,
            *(rank for rank in healthy if group_of[rank] in dropped),
        }
        return ctx

    def _keys(self, state: State) -> list[str]:
        return [evaluate(self.key_or_fn, state)]

    def _group_sizes(self) -> list[int]:
        return [next((size for size in range(1, limits.RANKS + 1) if self.condition(size)), 0)]


def evaluate(key_or_fn: KeyOrFn, state: State) -> str:
    return str(key_or_fn(state) if callable(key_or_fn) else key_or_fn)
