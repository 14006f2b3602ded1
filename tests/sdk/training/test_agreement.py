"""The decisions that ranks must reach alike."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvres.training.checkpoints.requests import steps_between_polls
from nvres.training.memory.backups import backup_ranks
from nvres.training.recovery_plans import (
    Inventory,
    Route,
    recovery_plans,
    relay_routes,
    striped_routes,
)
from nvres.training.state.values import StateVersion


def version(step, update=0, generation=0):
    return StateVersion(generation, 1, step, update)


def at(step, rank, size=2, generation=0, **kept):
    """`kept` has, under names like rank0, the versions of own state that this process keeps."""
    own_states = {int(name.removeprefix("rank")): versions for name, versions in kept.items()}
    return Inventory(None if step is None else version(step, 0, generation), rank, size, own_states)


def best(*inventories, sharded=False):
    return next(iter(recovery_plans(inventories, sharded=sharded)), None)


def test_a_replacement_gets_its_own_state_and_the_weights():
    plan = best(Inventory(), at(5, 1, rank0=[version(4), version(5), version(5, 1)]))
    assert (plan.version, plan.donor, plan.receivers) == (version(5), 1, {0})
    assert plan.own_states == {0: (1, version(5))} and plan.is_exact


def test_a_step_that_some_rank_did_not_finish_is_taken_back_if_its_weights_are_there():
    ahead = at(6, 1, rank0=[version(5), version(5, 1)], rank1=[version(5), version(6)])
    assert best(at(5, 0), ahead).version == version(5)
    plan = best(Inventory(), ahead)
    assert (plan.version, plan.own_states, plan.is_exact) == (
        version(6),
        {0: (1, version(5, 1))},
        False,
    )


def test_a_later_generation_wins_with_fewer_steps():
    went_back = at(4, 1, generation=1, rank0=[version(4, generation=1)])
    assert best(at(9, 0, rank1=[version(9)]), went_back).version == version(4, generation=1)


def test_without_a_rank_s_own_state_memory_serves_only_a_world_of_another_size():
    assert best(Inventory(), at(5, 1, rank0=[version(3)])) is None
    assert best(Inventory(), at(5, 1, size=3)).receivers == {0}


@pytest.mark.parametrize(
    "other", [Inventory(), at(4, 1), at(5, 0), at(None, 1, rank1=[version(5)])]
)
def test_shards_are_of_use_only_all_together(other):
    assert best(at(5, 0), at(5, 1), sharded=True)
    assert best(at(5, 0), other, sharded=True) is None


@given(st.integers(1, 5), st.integers(1, 8), st.randoms())
def test_a_rank_s_own_states_outlive_its_host(host_count, each, chance):
    hosts = [f"node{n}" for n in range(host_count)] * each
    chance.shuffle(hosts)
    for rank, ranks in enumerate(backup_ranks(hosts)):
        assert rank not in ranks and min(1, len(hosts) - 1) <= len(ranks) <= 2
        assert host_count == 1 or {hosts[backup] for backup in ranks} - {hosts[rank]}


def test_one_rank_that_lacks_the_state_costs_one_transfer():
    assert relay_routes([0, 1, 3], {2}) == {0: Route(None, (2,)), 2: Route(0)}


@given(st.lists(st.booleans(), min_size=1, max_size=70).filter(any))
def test_the_state_reaches_each_rank_that_lacks_it_once_and_in_the_fewest_rounds(has):
    holders = [rank for rank, flag in enumerate(has) if flag]
    receivers = set(range(len(has))) - set(holders)
    routes, got_in_round = relay_routes(holders, receivers), dict.fromkeys(holders, 0)
    senders = [rank for rank in holders if rank in routes]
    assert all(routes[rank].source is None for rank in senders)
    for sender in senders:
        for turn, target in enumerate(routes[sender].targets, 1):
            assert target not in got_in_round and routes[target].source == sender
            got_in_round[target] = got_in_round[sender] + turn
            senders.append(target)
    assert len(got_in_round) == len(has)
    assert max(got_in_round.values()) == math.ceil(math.log2(len(has) / len(holders)))


@pytest.mark.parametrize(
    ("holders", "receivers", "stripes"), [(1, 1, 1), (3, 1, 3), (63, 1, 4), (7, 3, 2), (2, 6, 1)]
)
def test_a_receiver_draws_on_as_many_holders_as_are_free(holders, receivers, stripes):
    lacking = range(holders, holders + receivers)
    routes = striped_routes(range(holders), lacking)
    assert {len({each[rank].source for each in routes}) for rank in lacking} == {stripes}
    assert all(sum(rank in each for each in routes) <= 1 for rank in range(holders))


def test_no_memory_is_no_plan():
    assert best(Inventory(), Inventory()) is None


@pytest.mark.parametrize(
    ("step", "poll", "steps"),
    [(2, 0.5, 1), (0.1, 0.0002, 1), (0.01, 0.00052, 10), (0.24, 0.1, 4), (0, 0.001, 32)],
)
def test_polls_are_as_frequent_as_is_cheap_and_at_most_a_second_apart(step, poll, steps):
    assert steps_between_polls(step, poll) == steps
