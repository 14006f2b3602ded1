"""Decides whose memory the ranks go on from, and who sends it to whom.

Every rank works this out by itself from the same inventories, so nothing here communicates.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from nvres.training.state.values import StateVersion

_MAX_DONORS_TRIED = 2
_MAX_STRIPES = 4


@dataclass(frozen=True)
class Inventory:
    """What one process has kept in memory."""

    version: StateVersion | None = None
    """The version of the consistent state that it holds, if any."""
    rank: int | None = None
    world_size: int | None = None
    """Its rank and world size before the restart. Both are None for a new process."""
    own_states: dict[int, list[StateVersion]] = field(default_factory=dict)
    """The versions that it holds of each rank's own states."""


@dataclass(frozen=True)
class RecoveryPlan:
    """A version of the state to go on from, and where each rank gets it."""

    version: StateVersion
    donor: int
    receivers: frozenset[int]
    """The ranks that get the weights from another rank."""
    own_states: dict[int, tuple[int, StateVersion]]
    """For each rank that lacks its own state: the rank that has a copy, and the version."""
    world_size: int
    """The world size when that state was taken."""

    @property
    def is_exact(self) -> bool:
        """False if a rank was stopped after its update, in a step that the others finished."""
        return all(version == self.version for _, version in self.own_states.values())


def recovery_plans(inventories: Sequence[Inventory], *, sharded: bool) -> list[RecoveryPlan]:
    """The ways in which memory may supply the whole state, the best first."""
    found = [
        plan
        for version in {held.version for held in inventories if held.version}
        for plan in _plans_at(version, inventories, sharded)
    ]
    found.sort(key=lambda plan: (plan.version.generation, plan.is_exact, plan.version, -plan.donor))
    return found[::-1]


def ranks_without_own_state(inventories: Sequence[Inventory]) -> list[int]:
    """The ranks of which no process has kept anything."""
    kept = {rank for held in inventories for rank in (held.rank, *held.own_states)}
    return [rank for rank in range(len(inventories)) if rank not in kept]


def _plans_at(
    version: StateVersion, inventories: Sequence[Inventory], sharded: bool
) -> Iterator[RecoveryPlan]:
    holders = [rank for rank, held in enumerate(inventories) if held.version == version]
    size = inventories[holders[0]].world_size or 0
    away = [r for r, held in enumerate(inventories) if (held.version, held.rank) != (version, r)]
    if sharded and (away or size != len(inventories)):
        return
    usable = sorted(
        # Of equal versions, the one that the rank itself took is the best.
        (each, held.rank == rank, backup, rank)
        for backup, held in enumerate(inventories)
        if held.world_size == size
        for rank, versions in held.own_states.items()
        for each in versions
        if each == version or _is_in_step_before(each, version)
    )
    best = {rank: (backup, each) for each, _, backup, rank in usable}
    own_states = {rank: best[rank] for rank in away if rank in best}
    # In a world of another size no run is undisturbed, so a peer's own state will do.
    if len(own_states) == len(away) or size != len(inventories):
        receivers = frozenset(range(len(inventories))) - set(holders)
        for donor in holders[: _MAX_DONORS_TRIED if receivers else 1]:
            yield RecoveryPlan(version, donor, receivers, own_states, size)


def _is_in_step_before(earlier: StateVersion, version: StateVersion) -> bool:
    return (earlier.generation, earlier.loop, earlier.step + 1) == version[:3]


@dataclass(frozen=True)
class Route:
    """A rank's part in passing the state on."""

    source: int | None
    """None if the rank has the state already."""
    targets: tuple[int, ...] = ()
    """In the order of sending."""


def relay_routes(holders: Iterable[int], receivers: Iterable[int]) -> dict[int, Route]:
    """The route of each rank that takes part. The first holders are the first to be used.

    In each round, every rank that has the state by then sends it to one that lacks it.
    """
    have, waiting = list(holders), sorted(receivers)
    assert have
    sources: dict[int, int] = {}
    targets: dict[int, list[int]] = {}
    while waiting:
        served, waiting = waiting[: len(have)], waiting[len(have) :]
        for sender, receiver in zip(have, served, strict=False):
            sources[receiver] = sender
            targets.setdefault(sender, []).append(receiver)
        have += served
    return {
        rank: Route(sources.get(rank), tuple(targets.get(rank, ())))
        for rank in sources.keys() | targets.keys()
    }


def striped_routes(holders: Sequence[int], receivers: Collection[int]) -> list[dict[int, Route]]:
    """The routes of each stripe of a tensor, so that a receiver draws on several holders at once.

    There are several stripes only if each has holders of its own for all receivers. So a holder
    sends one stripe at most, and a rank that passes something on has just one.
    """
    count = max(1, min(_MAX_STRIPES, len(holders) // len(receivers)))
    return [relay_routes(holders[stripe::count], receivers) for stripe in range(count)]
