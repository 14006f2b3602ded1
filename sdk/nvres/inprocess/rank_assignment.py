"""Policies that number the ranks after a fault, and choose which of them are spares.

Every rank runs the policy on the same input, so they agree without talking to each other. Where
that input is large and the policy is built in, one rank runs it for all.
"""

import abc
import enum
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from nvres.inprocess.arguments import Duration, count, optional_count
from nvres.inprocess.exception import RestartError
from nvres.inprocess.state import Mode, State
from nvres.rank.errors import RankDiscarded
from nvres.wire import limits
from nvres.wire.restarts import no_place_for

__all__ = [
    "ActivateAllRanks",
    "ActiveWorldSizeDivisibleBy",
    "FillGaps",
    "FilterCountGroupedByKey",
    "Layer",
    "LayerFlag",
    "MaxActiveWorldSize",
    "RankAssignment",
    "RankAssignmentCtx",
    "RankDiscarded",
    "RankFilter",
    "ShiftRanks",
    "Tree",
]
NO_RANK = -1
"""The `state.rank` with which a policy is run for all ranks."""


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
    """Chooses the active ranks. It first closes any gap that no policy before it has closed."""


def _survivors(ctx: RankAssignmentCtx) -> list[int]:
    return [rank for rank in range(ctx.state.world_size) if rank not in ctx.terminated_ranks]


def _renumber(ctx: RankAssignmentCtx, order: Sequence[int]) -> RankAssignmentCtx:
    """Keep the ranks in `order`, numbered by their position there."""
    state = ctx.state
    if state.rank != NO_RANK and state.rank not in order:
        raise RankDiscarded(no_place_for(state.rank))
    own = NO_RANK if state.rank == NO_RANK else order.index(state.rank)
    ctx.state = replace(state, rank=own, world_size=len(order))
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
    return _renumber(ctx, _survivors(ctx)) if ctx.terminated_ranks else ctx


class ShiftRanks(RankAssignment):
    """Keeps the order: 0 x 2 3 x x 6 7 becomes 0 2 3 6 7."""

    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
        return close_gaps(ctx)


class FillGaps(RankAssignment):
    """Moves as few ranks as possible: 0 x 2 3 x x 6 7 becomes 0 6 2 3 7."""

    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
        ranks = range(ctx.state.world_size)
        return _renumber(ctx, _filled([None if r in ctx.terminated_ranks else r for r in ranks]))


def _filled(slots: Sequence[int | None]) -> list[int]:
    """Closes the empty slots by moving ranks from the far end into them."""
    size = sum(rank is not None for rank in slots)
    movers = (rank for rank in slots[size:] if rank is not None)
    return [next(movers) if rank is None else rank for rank in slots[:size]]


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


KeyOrFn = str | Callable[[State], object]


class KeyedAssignment(RankAssignment):
    """Groups ranks by a key, such as the host's name.

    Each rank tells the collector its own keys. The policy gets everyone's as columns of numbers.
    """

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

    `key_or_fn` is a string, or a function of the `State` that returns one.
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
        healthy = _survivors(ctx)
        sizes = Counter(group_of[rank] for rank in healthy)
        dropped = {group for group, size in sizes.items() if not self.condition(size)}
        ctx.terminated_ranks = {
            *ctx.terminated_ranks,
            *(rank for rank in healthy if group_of[rank] in dropped),
        }
        return ctx

    def _keys(self, state: State) -> list[str]:
        return [_evaluate(self.key_or_fn, state)]

    def _group_sizes(self) -> list[int]:
        return [next((size for size in range(1, limits.RANKS + 1) if self.condition(size)), 0)]


def _evaluate(key_or_fn: KeyOrFn, state: State) -> str:
    return str(key_or_fn(state) if callable(key_or_fn) else key_or_fn)


class LayerFlag(enum.Flag):
    """How far to look for a rank to fill a gap: up from the last layer, while the flag is set."""

    RESERVE = enum.auto()
    """A spare anywhere in the branch may fill it."""
    BACKFILL = enum.auto()
    """The branch's highest active rank may fill it."""


@dataclass
class Layer:
    """The rules for every branch at one depth. Ranks with equal keys share a branch."""

    min_ranks: int = 1
    """With fewer healthy ranks, the whole branch is terminated."""
    max_ranks: int | None = None
    """Ranks beyond this many are spares."""
    key_or_fn: KeyOrFn = ""
    flag: LayerFlag | None = None

    def __post_init__(self) -> None:
        count("min_ranks", self.min_ranks)
        optional_count("max_ranks", self.max_ranks, least=1)


class Tree(KeyedAssignment):
    """Drops branches that are too small, then fills gaps from spares, by backfill and by shifting.

    `layers` go from the root, which all ranks share, down. At the start, ranks are activated branch
    by branch, up to each layer's `max_ranks`. After a loss:

    1. A branch with fewer than `min_ranks` healthy ranks is dropped whole.
    2. A spare fills each gap. The search starts in the gap's own branch, and goes up through the
       layers for as long as they have `LayerFlag.RESERVE`.
    3. The highest active ranks fill the gaps that remain, within the branch that
       `LayerFlag.BACKFILL` reaches in the same way.
    4. Ranks shift down to close the rest.
    5. `world_size_filter` is given the number of active ranks and may return a smaller one. The
       ranks beyond that become spares.
    """

    def __init__(
        self, layers: Sequence[Layer], world_size_filter: Callable[[int], int] | None = None
    ) -> None:
        self.layers = list(layers)
        if not self.layers or not all(isinstance(layer, Layer) for layer in self.layers):
            raise ValueError("Tree needs a list of at least one Layer, with the root first")
        self.world_size_filter = world_size_filter

    def __call__(self, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
        columns = self._take_columns(ctx, len(self.layers))
        healthy = _survivors(ctx)
        if len({columns[0][rank] for rank in healthy}) > 1:
            raise RestartError(
                "the key of a Tree's first Layer differs between ranks; put a Layer() before it"
            )
        branches = _Branches(self.layers, columns)
        healthy = branches.prune(healthy)
        if ctx.previous_active_world_size:
            active = branches.repair(healthy, ctx.previous_active_world_size)
        else:
            healthy = branches.depth_first(healthy)
            active = [rank for rank in healthy if branches.admit(rank)]
        active = active[: self._filtered(len(active))]
        chosen = set(active)
        spares = [rank for rank in healthy if rank not in chosen]
        return activate(_renumber(ctx, active + spares), len(active))

    def _filtered(self, size: int) -> int:
        wanted = self.world_size_filter(size) if self.world_size_filter else size
        if not 0 <= wanted <= size:
            raise RestartError(f"world_size_filter({size}) must be from 0 to {size}, not {wanted}")
        return wanted

    def _keys(self, state: State) -> list[str]:
        # A rank never changes branch, even if its key is computed from `state.rank`.
        assert state.initial_rank is not None and state.initial_world_size is not None
        at_launch = State(rank=state.initial_rank, world_size=state.initial_world_size)
        return [_evaluate(layer.key_or_fn, at_launch) for layer in self.layers]

    def _group_sizes(self) -> list[int]:
        return [layer.min_ranks for layer in self.layers]


class _Branches:
    """One assignment's working state. A slot is a place in the active numbering."""

    def __init__(self, layers: Sequence[Layer], columns: Sequence[Sequence[int]]) -> None:
        self._layers = layers
        self._active: Counter[int] = Counter()
        self._paths = [[0] for _ in columns[0]]
        """For each rank, its branch at each depth. Branches are numbered as they first appear."""
        numbers: dict[tuple[int, int], int] = {}
        for column in columns[1:]:
            for path, key in zip(self._paths, column, strict=True):
                path.append(numbers.setdefault((path[-1], key), len(numbers) + 1))

    def depth_first(self, ranks: Iterable[int]) -> list[int]:
        return sorted(ranks, key=lambda rank: (self._paths[rank], rank))

    def prune(self, ranks: list[int]) -> list[int]:
        for depth, layer in reversed(list(enumerate(self._layers))):
            sizes = Counter(self._paths[rank][depth] for rank in ranks)
            ranks = [rank for rank in ranks if sizes[self._paths[rank][depth]] >= layer.min_ranks]
        return ranks

    def admit(self, rank: int) -> bool:
        """Count the rank as active, unless one of its branches is full."""
        for layer, branch in zip(self._layers, self._paths[rank], strict=True):
            if layer.max_ranks is not None and self._active[branch] >= layer.max_ranks:
                return False
        self._active.update(self._paths[rank])
        return True

    def repair(self, healthy: list[int], active_before: int) -> list[int]:
        """The active ranks in their new order."""
        staying = {rank for rank in healthy if rank < active_before and self.admit(rank)}
        slots = [rank if rank in staying else None for rank in range(active_before)]
        spares = self.depth_first(rank for rank in healthy if rank not in staying)
        for depth in self._reach(LayerFlag.RESERVE):
            spares = self._fill_from_spares(slots, spares, depth)
        if depths := self._reach(LayerFlag.BACKFILL):
            self._backfill(slots, depths[-1])
        return [rank for rank in slots if rank is not None]

    def _reach(self, flag: LayerFlag) -> list[int]:
        """The depths to search, nearest first."""
        depths = []
        for depth, layer in reversed(list(enumerate(self._layers))):
            if not (layer.flag and flag in layer.flag):
                break
            depths.append(depth)
        return depths

    def _fill_from_spares(
        self, slots: list[int | None], spares: list[int], depth: int
    ) -> list[int]:
        """Fill empty slots from the same branch at this depth. Returns the spares left over."""
        waiting: defaultdict[int, deque[int]] = defaultdict(deque)
        for spare in spares:
            waiting[self._paths[spare][depth]].append(spare)
        for slot in range(len(slots)):
            queue = waiting[self._paths[slot][depth]]
            while slots[slot] is None and queue:
                # Branches only get fuller, so a spare that is refused once is out.
                if self.admit(spare := queue.popleft()):
                    slots[slot] = spare
        return [spare for queue in waiting.values() for spare in queue]

    def _backfill(self, slots: list[int | None], depth: int) -> None:
        by_branch = defaultdict(list)
        for slot, rank in enumerate(slots):
            by_branch[self._paths[slot if rank is None else rank][depth]].append(slot)
        for own in by_branch.values():
            ranks = iter(_filled([slots[slot] for slot in own]))
            for slot in own:
                slots[slot] = next(ranks, None)
