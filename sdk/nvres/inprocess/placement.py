"""`Wrapper`'s side of a policy: what to tell the collector, and how to answer its roster."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from nvres.inprocess import rank_assignment as policies
from nvres.inprocess.compose import Hook, leaves
from nvres.inprocess.rank_assignment import RankAssignmentCtx
from nvres.inprocess.state import Mode, State
from nvres.rank.errors import RankDiscarded, RestartError
from nvres.wire import limits
from nvres.wire.restarts import Numbering, Placement, Roster

_BUILTIN = (
    policies.ActivateAllRanks,
    policies.ActiveWorldSizeDivisibleBy,
    policies.FillGaps,
    policies.FilterCountGroupedByKey,
    policies.MaxActiveWorldSize,
    policies.ShiftRanks,
    policies.Tree,
)


class Limits(NamedTuple):
    """The fields of the same names in the wire's `Policy`."""

    divisible_by: int
    group_sizes: tuple[int, ...]


def is_builtin(policy: Hook | None) -> bool:
    """Whether the result depends on the roster alone, and so holds until that changes."""
    return all(type(part) in _BUILTIN for part in leaves(policy))


def keys_of(policy: Hook | None, state: State) -> tuple[str, ...]:
    """This rank's keys, in the order of the roster's columns."""
    return tuple(_fit(key) for part in _keyed(policy) for key in part._keys(state))


def limits_of(policy: Hook | None) -> Limits:
    divisors = [
        p.divisor for p in leaves(policy) if isinstance(p, policies.ActiveWorldSizeDivisibleBy)
    ]
    sizes = tuple(size for part in _keyed(policy) for size in part._group_sizes())
    if len(sizes) > limits.ASSIGNMENT_KEYS:
        raise ValueError(
            f"rank_assignment has {len(sizes)} keys; use at most {limits.ASSIGNMENT_KEYS}"
        )
    return Limits(min(max(divisors, default=1), limits.RANKS), sizes)


def place(policy: Hook | None, state: State, roster: Roster, rank: int) -> Placement | Numbering:
    """Run the policy for the process that is `rank` in the roster. `state` is left as it is."""
    if roster.for_all:
        return _number_all(policy, state, roster)
    ctx = _run_all(policy, state, roster, rank, roster.groups)
    return _checked(ctx.state, available=roster.world_size - len(roster.terminated))


def _number_all(policy: Hook | None, state: State, roster: Roster) -> Numbering:
    """A custom policy speaks only for the rank that runs it, and an error is for each to raise."""
    if is_builtin(policy):
        with suppress(Exception):
            # Columns are reordered with the ranks, so one more shows where each has gone.
            columns = (*roster.groups, range(roster.world_size))
            ctx = _run_all(policy, state, roster, policies.NO_RANK, columns)
            new_ranks = {old: new for new, old in enumerate(ctx.groups[-1])}
            ranks = tuple(map(new_ranks.get, range(roster.world_size)))
            return Numbering(roster.number, ranks, ctx.state.active_world_size or 0)
    return Numbering(roster.number)


def _run_all(
    policy: Hook | None, state: State, roster: Roster, rank: int, columns: Sequence[Sequence[int]]
) -> RankAssignmentCtx:
    ctx = RankAssignmentCtx(
        replace(
            state,
            rank=rank,
            world_size=roster.world_size,
            active_rank=None,
            active_world_size=None,
            mode=Mode.INITIALIZED,
        ),
        set(roster.terminated),
        columns,
        roster.active_world_size,
    )
    for part in leaves(policy):
        ctx = _run(part, ctx)
    ctx = policies.close_gaps(ctx)
    if ctx.state.active_world_size is None:
        if ctx.state.mode is Mode.INACTIVE:
            raise RestartError("rank_assignment made this rank a spare; set active_world_size too")
        ctx = policies.activate(ctx, ctx.state.world_size)
    return ctx


def _run(part: Hook, ctx: RankAssignmentCtx) -> RankAssignmentCtx:
    size, gaps = ctx.state.world_size, set(ctx.terminated_ranks)
    result = part(ctx)
    if not isinstance(result, RankAssignmentCtx):
        name = getattr(part, "__name__", type(part).__name__)
        raise RestartError(f"the policy {name} must return its RankAssignmentCtx, not {result!r}")
    if result.state.mode is Mode.TERMINATED:
        raise RankDiscarded("the rank assignment policy terminated this rank")
    if result.state.world_size < size and result.terminated_ranks == gaps:
        # A custom policy closed the gaps without saying so.
        result.terminated_ranks = set()
    return result


def _checked(state: State, available: int) -> Placement:
    rank, size, active_size = state.rank, state.world_size, state.active_world_size
    active_rank = None if state.mode is Mode.INACTIVE else state.active_rank
    if not (_is_below(size, available + 1) and _is_below(rank, size)):
        problem = f"rank {rank!r} of {size!r}, with {available} ranks in the job"
    elif active_size is None or not _is_below(active_size, size + 1):
        problem = f"active_world_size {active_size!r} in a world of {size}"
    elif (active_rank is not None or state.mode is Mode.ACTIVE) and not _is_below(
        active_rank, active_size
    ):
        problem = f"active_rank {active_rank!r} of {active_size}"
    else:
        return Placement(rank, size, active_rank, active_size)
    raise RestartError(f"rank_assignment's result is impossible: {problem}")


def _is_below(number: object, limit: int) -> bool:
    return isinstance(number, int) and 0 <= number < limit


def _keyed(policy: Hook | None) -> list[policies.KeyedAssignment]:
    return [part for part in leaves(policy) if isinstance(part, policies.KeyedAssignment)]


def _fit(key: str) -> str:
    """Clipping a key that the wire can't carry could make it equal to another."""
    if len(key) <= limits.NAME_CHARS and key.isprintable():
        return key
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
