"""Rank assignment that follows the cluster's topology."""

import enum
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nvres.inprocess.arguments import count, optional_count
from nvres.inprocess.exception import RestartError
from nvres.inprocess.rank_assignment.base import RankAssignmentCtx, activate, renumber, survivors
from nvres.inprocess.rank_assignment.gaps import filled
from nvres.inprocess.rank_assignment.keyed import KeyedAssignment, KeyOrFn, evaluate
from nvres.inprocess.state import State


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

    `layers` go from the root, which all ranks share, down. `world_size_filter` is given the number
    of active ranks and may return a smaller one; the ranks beyond that become spares.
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
        healthy = survivors(ctx)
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
        return activate(renumber(ctx, active + spares), len(active))

    def _filtered(self, size: int) -> int:
        wanted = self.world_size_filter(size) if self.world_size_filter else size
        if not 0 <= wanted <= size:
            raise RestartError(f"world_size_filter({size}) must be from 0 to {size}, not {wanted}")
        return wanted

    def _keys(self, state: State) -> list[str]:
        # A rank never changes branch, even if its key is computed from `state.rank`.
        assert state.initial_rank is not None and state.initial_world_size is not None
        at_launch = State(rank=state.initial_rank, world_size=state.initial_world_size)
        return [evaluate(layer.key_or_fn, at_launch) for layer in self.layers]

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
            ranks = iter(filled([slots[slot] for slot in own]))
            for slot in own:
                slots[slot] = next(ranks, None)
