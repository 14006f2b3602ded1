import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from nvres.inprocess import Compose, Mode, State
from nvres.inprocess.exception import RestartError
from nvres.inprocess.placement import is_builtin, keys_of, limits_of, place
from nvres.inprocess.rank_assignment import (
    ActivateAllRanks,
    ActiveWorldSizeDivisibleBy,
    FillGaps,
    FilterCountGroupedByKey,
    Layer,
    LayerFlag,
    MaxActiveWorldSize,
    RankAssignment,
    RankDiscarded,
    ShiftRanks,
    Tree,
)
from nvres.wire import limits
from nvres.wire.restarts import Numbering, Placement, Roster
from tests.support.zygote import ROOT

RESERVE, BACKFILL = LayerFlag.RESERVE, LayerFlag.BACKFILL


class World:
    """Plays the collector, and checks that all ranks agree. Lists hold initial ranks."""

    def __init__(self, policy, size):
        self.policy, self.size = policy, size
        self.active, self.spares = [], list(range(size))

    def assign(self, *lost):
        members, lost = self.active + self.spares, set(lost)
        states = [
            State(rank, len(members), initial_rank=initial, initial_world_size=self.size)
            for rank, initial in enumerate(members)
        ]
        columns = zip(*(keys_of(self.policy, state) for state in states), strict=True)
        groups = tuple(tuple(map(column.index, column)) for column in columns)
        while True:
            gaps = tuple(rank for rank, initial in enumerate(members) if initial in lost)
            roster, placed = Roster(1, len(members), len(self.active), gaps, groups), {}
            for state in (state for state in states if state.rank not in gaps):
                try:
                    placed[state.initial_rank] = place(self.policy, state, roster, state.rank)
                except RankDiscarded:
                    lost.add(state.initial_rank)
            self._compare_with_numbering(roster, states, placed)
            if len(placed) + len(gaps) == len(members):
                break
        order = sorted(placed, key=lambda initial: placed[initial].rank)
        active = sum(placement.active_rank is not None for placement in placed.values())
        assert [placed[initial] for initial in order] == [
            Placement(rank, len(order), rank if rank < active else None, active)
            for rank in range(len(order))
        ]
        self.active, self.spares = order[:active], order[active:]
        return self.active, self.spares

    def _compare_with_numbering(self, roster, states, placed):
        """What one rank works out for all is what each works out for itself."""
        numbering = place(self.policy, State(0, 1), structs.replace(roster, for_all=True), 0)
        if not is_builtin(self.policy):
            assert numbering == Numbering(roster.number)
            return
        own = [placed.get(state.initial_rank) for state in states]
        assert list(numbering.ranks) == [placement and placement.rank for placement in own]
        assert {p.active_world_size for p in placed.values()} <= {numbering.active_world_size}


def after(policy, size, *lost):
    world = World(policy, size)
    world.assign()
    return world.assign(*lost)


def by(size):
    return lambda state: state.initial_rank // size


def whole(size):
    return FilterCountGroupedByKey(by(size), lambda count: count == size)


@pytest.mark.parametrize(
    ("policy", "active", "spares"),
    [
        (ShiftRanks(), [0, 2, 3, 6, 7], []),
        (FillGaps(), [0, 6, 2, 3, 7], []),
        (Compose(ActivateAllRanks(), FillGaps()), [0, 6, 2, 3, 7], []),
        (Compose(MaxActiveWorldSize(4), FillGaps()), [0, 6, 2, 3], [7]),
        (Compose(MaxActiveWorldSize(), ShiftRanks()), [0, 2, 3, 6, 7], []),
        (Compose(ActiveWorldSizeDivisibleBy(2), MaxActiveWorldSize(3)), [0, 2], [3, 6, 7]),
        (ActiveWorldSizeDivisibleBy(6), [], [0, 2, 3, 6, 7]),
        (Compose(ShiftRanks(), whole(2)), [2, 3, 6, 7], []),
        (whole(2), [2, 3, 6, 7], []),
        (Compose(ShiftRanks(), whole(2), ActivateAllRanks()), [2, 3, 6, 7], []),
    ],
)
def test_eight_ranks_that_lose_1_4_and_5(policy, active, spares):
    assert after(policy, 8, 1, 4, 5) == (active, spares)


def test_fill_gaps_when_a_top_rank_is_lost_too():
    assert after(FillGaps(), 6, 1, 4) == ([0, 5, 2, 3], [])


def test_each_keyed_policy_gets_its_own_column_in_the_current_numbering():
    two_of_four = FilterCountGroupedByKey(by(4), lambda count: count > 2)
    policy = Compose(ShiftRanks(), two_of_four, FillGaps(), whole(2))
    assert keys_of(policy, State(7, 12)) == ("3", "1")
    active, _ = after(policy, 12, 5)
    assert sorted(active) == [0, 1, 2, 3, 8, 9, 10, 11]


def test_a_tree_activates_each_branch_up_to_its_limit_in_topology_order():
    tree = Tree([Layer(max_ranks=5), Layer(max_ranks=2, key_or_fn=lambda s: s.rank % 3)])
    assert World(tree, 9).assign() == ([0, 3, 1, 4, 2], [6, 7, 5, 8])


def test_a_tree_swaps_a_broken_host_for_a_spare_one_and_stops_under_its_minimum():
    world = World(Tree([Layer(4, 4, "root", RESERVE), Layer(2, 2, by(2), RESERVE)]), 6)
    assert world.assign() == ([0, 1, 2, 3], [4, 5])
    assert world.assign(1) == ([4, 5, 2, 3], [])
    assert world.assign(2) == ([], [])


@pytest.mark.parametrize(
    ("root", "host", "lost", "active"),
    [
        (None, RESERVE, [0], [3, 1, 2, 4, 5, 6]),
        (None, RESERVE, [0, 3], [1, 2, 4, 5, 6]),
        (RESERVE, None, [0], [1, 2, 4, 5, 6]),
        (None, BACKFILL, [0], [2, 1, 4, 5, 6]),
        (BACKFILL, BACKFILL, [0], [6, 1, 2, 4, 5]),
        (BACKFILL, BACKFILL, [6], [0, 1, 2, 4, 5]),
        (None, RESERVE | BACKFILL, [0, 1], [3, 2, 4, 5, 6]),
        # Host 1 has its three, and its own gap comes before another host's.
        (RESERVE, RESERVE, [0, 3], [1, 2, 4, 5, 6]),
        (RESERVE, RESERVE, [0, 3, 5], [1, 2, 4, 7, 6]),
    ],
)
def test_a_trees_flags_say_where_a_replacement_may_come_from(root, host, lost, active):
    tree = Tree([Layer(flag=root), Layer(max_ranks=3, key_or_fn=by(4), flag=host)])
    assert after(tree, 8, *lost)[0] == active


def test_ranks_that_the_world_size_filter_leaves_over_become_the_reserve():
    world = World(Tree([Layer(flag=RESERVE)], lambda size: size - size % 2), 6)
    world.assign()
    assert world.assign(1) == ([0, 2, 3, 4], [5])
    assert world.assign(0) == ([5, 2, 3, 4], [])


def test_a_rank_keeps_its_branch_when_it_is_renumbered():
    tree = Tree([Layer(), Layer(key_or_fn=lambda state: state.rank // 4)])
    assert keys_of(tree, State(rank=0, world_size=4, initial_rank=5)) == ("", "1")


flags = st.sampled_from([None, RESERVE, BACKFILL, RESERVE | BACKFILL])
losses = st.lists(st.sets(st.integers(0, 11), max_size=3), max_size=3)


@given(st.data(), losses)
def test_a_tree_keeps_every_limit_through_any_losses(data, rounds):
    widths = [12, 6, 3][: data.draw(st.integers(1, 3))]
    layers = [
        Layer(
            data.draw(st.integers(1, width // 2 + 1)),
            data.draw(st.none() | st.integers(1, width)),
            by(width),
            data.draw(flags),
        )
        for width in widths
    ]
    world = World(Tree(layers), 12)
    world.assign()
    for lost in rounds:
        before = list(world.active)
        active, spares = world.assign(*lost)
        assert not lost & {*active, *spares}
        assert len(active) <= len(before) or not before
        assert {*before} & {*spares} == set(), "an active rank was benched"
        for layer, width in zip(layers, widths, strict=True):
            for branch in {rank // width for rank in active + spares}:
                assert sum(rank // width == branch for rank in active + spares) >= layer.min_ranks
                assert sum(rank // width == branch for rank in active) <= (layer.max_ranks or 12)
        if active:
            assert world.assign() == (active, spares), "it changed with no fault"


@given(st.sets(st.integers(0, 11), max_size=11))
def test_shift_keeps_the_order_and_fill_moves_only_ranks_beyond_the_end(lost):
    left = [rank for rank in range(12) if rank not in lost]
    assert after(ShiftRanks(), 12, *lost)[0] == left
    filled = after(FillGaps(), 12, *lost)[0]
    assert sorted(filled) == left
    assert all(rank == place or rank >= len(left) for place, rank in enumerate(filled))
    assert after(Tree([Layer(flag=BACKFILL)]), 12, *lost)[0] == filled


parts = st.sampled_from([ShiftRanks(), FillGaps(), ActivateAllRanks(), whole(2), whole(3)])
parts |= st.sampled_from(
    [
        FilterCountGroupedByKey(lambda state: state.rank % 5, lambda count: count > 1),
        Tree([Layer(max_ranks=6, flag=RESERVE), Layer(2, 3, by(4), RESERVE | BACKFILL)]),
        Tree([Layer(), Layer(key_or_fn=lambda state: state.rank % 3)], lambda size: size // 2 * 2),
    ]
)
parts |= st.builds(MaxActiveWorldSize, st.integers(1, 12))
parts |= st.builds(ActiveWorldSizeDivisibleBy, st.integers(1, 4))


@given(st.lists(parts, max_size=4), losses)
def test_all_ranks_agree_however_policies_are_composed(policies, rounds):
    world = World(Compose(*policies), 12)
    for lost in [set(), *rounds]:
        active, spares = world.assign(*lost)
        assert not lost & {*active, *spares}


def test_the_largest_world_is_placed():
    size = limits.RANKS
    roster = Roster(1, size, size - 8, (3,), ((0,) * size, tuple(r // 8 for r in range(size))))
    tree = Tree([Layer(max_ranks=size - 8, flag=RESERVE), Layer(8, 8, flag=RESERVE)])
    assert place(tree, State(0, size), roster, size - 1) == Placement(7, size - 8, 7, size - 8)


class Reverse(RankAssignment):
    """Written as for NVRx, and careless: it leaves `terminated_ranks` set."""

    def __call__(self, ctx):
        left = sorted(set(range(ctx.state.world_size)) - ctx.terminated_ranks, reverse=True)
        ctx.state = replace(ctx.state, rank=left.index(ctx.state.rank), world_size=len(left))
        return ctx


def test_a_custom_policy_composes_with_ours():
    policy = Compose(MaxActiveWorldSize(2), Reverse())
    assert World(policy, 4).assign(1) == ([3, 2], [0])
    assert not is_builtin(policy)
    assert not is_builtin(type("Mine", (ShiftRanks,), {})())
    assert is_builtin(Compose(ActivateAllRanks(), Compose(ShiftRanks(), whole(2))))


def setting(**fields):
    return lambda ctx: replace(ctx, state=replace(ctx.state, **fields))


@pytest.mark.parametrize(
    ("policy", "error", "words"),
    [
        (lambda ctx: None, RestartError, "must return its RankAssignmentCtx"),
        (lambda ctx: ctx.store, AttributeError, "no store"),
        (setting(rank=4), RestartError, "rank 4 of 4"),
        (setting(world_size=5), RestartError, "with 4 ranks in the job"),
        (setting(active_world_size=5), RestartError, "active_world_size 5"),
        (setting(active_world_size=2, active_rank=2), RestartError, "active_rank 2 of 2"),
        (setting(mode=Mode.INACTIVE), RestartError, "set active_world_size"),
        (setting(mode=Mode.TERMINATED), RankDiscarded, "terminated"),
        (lambda ctx: whole(2)(replace(ctx, groups=())), RestartError, "lacks the ranks' keys"),
        (Tree([Layer()], lambda size: size + 1), RestartError, "from 0 to 4, not 5"),
        (Compose(Tree([Layer()]), whole(4)), RestartError, "first Layer differs"),
    ],
)
def test_a_senseless_policy_is_explained(policy, error, words):
    roster = Roster(1, 4, 0, (), ((0, 0, 0, 0), (0, 0, 1, 1)))
    with pytest.raises(error, match=words):
        place(policy, State(0, 4), roster, 0)
    assert place(policy, State(0, 4), structs.replace(roster, for_all=True), 0) == Numbering(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: MaxActiveWorldSize(0),
        lambda: ActiveWorldSizeDivisibleBy(1.5),
        lambda: FilterCountGroupedByKey("host", 8),
        lambda: Layer(max_ranks=0),
        lambda: Tree([]),
        lambda: limits_of(Tree([Layer()] * 17)),
    ],
)
def test_bad_arguments_fail_before_the_job_starts(make):
    with pytest.raises((TypeError, ValueError), match=r"must|needs|at most"):
        make()


def test_limits_for_refusing_an_order():
    tree = Tree([Layer(min_ranks=16), Layer(min_ranks=8)])
    assert limits_of(Compose(ActiveWorldSizeDivisibleBy(4), tree, whole(2))) == (4, (2, 16, 8))
    assert limits_of(ShiftRanks()) == (1, ())


def test_long_keys_fit_the_wire_and_stay_distinct():
    policy = Tree([Layer(key_or_fn="x" * 500 + end) for end in "ab"])
    first, second = keys_of(policy, State(0, 1))
    assert first != second and len(first) <= limits.NAME_CHARS


def test_the_manuals_examples_work():
    page, names = (ROOT / "docs" / "moving-from-nvrx.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(code, names)
    assert after(Compose(names["PowerOfTwo"](), ShiftRanks()), 6, 1) == ([0, 2, 3, 4], [5])
    assert len(after(names["whole_hosts"], 8)[0]) == 8
    assert limits_of(names["policy"]).group_sizes == (32, 8)
