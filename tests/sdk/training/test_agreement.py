"""The decisions that ranks must reach alike."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvres.training.choice import Offer, Route, choices, plan
from nvres.training.mirror import keepers
from nvres.training.progress import Age
from nvres.training.requests import steps_between_votes


def age(step, update=0, generation=0):
    return Age(generation, 1, step, update)


def at(step, rank, size=2, generation=0, **kept):
    """`kept` has, under names like rank0, the ages of the snapshots that this process keeps."""
    snapshots = {int(name.removeprefix("rank")): ages for name, ages in kept.items()}
    return Offer(None if step is None else age(step, 0, generation), rank, size, snapshots)


def best(*offers, sharded=False):
    return next(iter(choices(offers, sharded=sharded)), None)


def test_a_replacement_gets_its_own_snapshot_and_the_weights():
    choice = best(Offer(), at(5, 1, rank0=[age(4), age(5), age(5, 1)]))
    assert (choice.age, choice.donor, choice.needy) == (age(5), 1, {0})
    assert choice.snapshots == {0: (1, age(5))} and choice.is_exact


def test_a_step_that_some_rank_did_not_finish_is_taken_back_if_its_weights_are_there():
    ahead = at(6, 1, rank0=[age(5), age(5, 1)], rank1=[age(5), age(6)])
    assert best(at(5, 0), ahead).age == age(5)
    choice = best(Offer(), ahead)
    assert (choice.age, choice.snapshots, choice.is_exact) == (age(6), {0: (1, age(5, 1))}, False)


def test_a_later_generation_wins_with_fewer_steps():
    went_back = at(4, 1, generation=1, rank0=[age(4, generation=1)])
    assert best(at(9, 0, rank1=[age(9)]), went_back).age == age(4, generation=1)


def test_without_a_rank_s_own_state_memory_serves_only_a_world_of_another_size():
    assert best(Offer(), at(5, 1, rank0=[age(3)])) is None
    assert best(Offer(), at(5, 1, size=3)).needy == {0}


@pytest.mark.parametrize("other", [Offer(), at(4, 1), at(5, 0), at(None, 1, rank1=[age(5)])])
def test_shards_are_of_use_only_all_together(other):
    assert best(at(5, 0), at(5, 1), sharded=True)
    assert best(at(5, 0), other, sharded=True) is None


@given(st.integers(1, 5), st.integers(1, 8), st.randoms())
def test_a_rank_s_snapshots_outlive_its_host(host_count, each, chance):
    hosts = [f"node{n}" for n in range(host_count)] * each
    chance.shuffle(hosts)
    for rank, ranks in enumerate(keepers(hosts)):
        assert rank not in ranks and min(1, len(hosts) - 1) <= len(ranks) <= 2
        assert host_count == 1 or {hosts[keeper] for keeper in ranks} - {hosts[rank]}


def test_one_rank_that_lacks_the_state_costs_one_transfer():
    assert plan([0, 1, 3], {2}) == {0: Route(None, (2,)), 2: Route(0)}


@given(st.lists(st.booleans(), min_size=1, max_size=70).filter(any))
def test_the_state_reaches_each_rank_that_lacks_it_once_and_in_the_fewest_rounds(has):
    holders = [rank for rank, flag in enumerate(has) if flag]
    needy = set(range(len(has))) - set(holders)
    routes, got_in_round = plan(holders, needy), dict.fromkeys(holders, 0)
    senders = [rank for rank in holders if rank in routes]
    assert all(routes[rank].source is None for rank in senders)
    for sender in senders:
        for turn, target in enumerate(routes[sender].targets, 1):
            assert target not in got_in_round and routes[target].source == sender
            got_in_round[target] = got_in_round[sender] + turn
            senders.append(target)
    assert len(got_in_round) == len(has)
    assert max(got_in_round.values()) == math.ceil(math.log2(len(has) / len(holders)))


def test_no_memory_is_no_choice():
    assert best(Offer(), Offer()) is None


@pytest.mark.parametrize(
    ("step", "vote", "steps"),
    [(2, 0.5, 1), (0.1, 0.0002, 1), (0.01, 0.00052, 10), (0.24, 0.1, 4), (0, 0.001, 32)],
)
def test_votes_are_as_frequent_as_is_cheap_and_at_most_a_second_apart(step, vote, steps):
    assert steps_between_votes(step, vote) == steps
