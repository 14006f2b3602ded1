"""The decisions that ranks must reach alike."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvres.training.choice import Age, Choice, Offer, Route, choose, plan
from nvres.training.requests import steps_between_votes


def at(step, generation=0, epoch=0, in_place=True):
    return Offer(Age(generation, step, epoch), in_place)


@pytest.mark.parametrize(
    ("offers", "donor", "needy"),
    [
        ([at(5), at(5)], 0, set()),
        ([Offer(), at(4), at(5), at(5)], 2, {0, 1}),
        ([at(5), at(5, epoch=1)], 1, {0}),
        # A spare's memory of steps that the job has since gone back on.
        ([at(9), at(4, generation=1)], 1, {0}),
    ],
)
def test_the_newest_state_wins(offers, donor, needy):
    assert choose(offers, sharded=False) == Choice(offers[donor].age, donor, frozenset(needy))


@pytest.mark.parametrize("other", [Offer(), at(4), at(5, in_place=False)])
def test_shards_are_of_use_only_all_together(other):
    assert choose([at(5), at(5)], sharded=True)
    assert choose([at(5), other], sharded=True) is None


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
    assert choose([Offer(), Offer()], sharded=False) is None


@pytest.mark.parametrize(
    ("step", "vote", "steps"),
    [(2, 0.5, 1), (0.1, 0.0002, 1), (0.01, 0.00052, 10), (0.24, 0.1, 4), (0, 0.001, 32)],
)
def test_votes_are_as_frequent_as_is_cheap_and_at_most_a_second_apart(step, vote, steps):
    assert steps_between_votes(step, vote) == steps
