"""The decisions that ranks must reach alike."""

import pytest

from nvres.training.choice import Age, Choice, Offer, choose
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


def test_no_memory_is_no_choice():
    assert choose([Offer(), Offer()], sharded=False) is None


@pytest.mark.parametrize(
    ("step", "vote", "steps"),
    [(2, 0.5, 1), (0.1, 0.0002, 1), (0.01, 0.00052, 10), (0.24, 0.1, 4), (0, 0.001, 32)],
)
def test_votes_are_as_frequent_as_is_cheap_and_at_most_a_second_apart(step, vote, steps):
    assert steps_between_votes(step, vote) == steps
