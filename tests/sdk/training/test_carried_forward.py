"""What a rank that did not finish a step is taken to have done in the rest of it."""

import pytest

from nvres.training.memory.own_state import OwnState, carried_forward
from nvres.training.memory.rollback import StateLost
from nvres.training.state.values import StateVersion

RANDOM, QUEUE = ("loop", "generator/torch"), ("tensor", "nvres/buffers", "model.queue")


def forward(key, own, peers_then, peers_now, *, has_changed_late=False):
    before, after = StateVersion(0, 1, 5, 1), StateVersion(0, 1, 6)
    late = frozenset([key] * has_changed_late)
    mine = OwnState(before, {key: (own, b"")}, late)
    theirs = (
        OwnState(before, {key: (peers_then, b"")}),
        OwnState(after, {key: (peers_now, b"")}),
    )
    return carried_forward(mine, *theirs).pieces[key][0]


def test_what_nobody_changes_there_stays_and_what_is_alike_follows_the_peer():
    assert forward(RANDOM, 1, 2, 2) == 1
    assert forward(RANDOM, 2, 2, 3, has_changed_late=True) == 3
    assert forward(QUEUE, 2, 2, 2) == 2
    assert forward(QUEUE, 2, 2, 3, has_changed_late=True) == 3


@pytest.mark.parametrize(
    ("key", "values", "has_changed_late", "what"),
    [
        (RANDOM, (1, 2, 3), False, "random numbers"),
        (RANDOM, (1, 2, 2), True, "random numbers"),
        (RANDOM, (2, 2, 3), False, "random numbers"),
        (QUEUE, (2, 2, 3), False, "model.queue"),
    ],
    ids=[
        "each draws its own",
        "it alone draws",
        "the peer may alone draw",
        "not yet seen to stay alike",
    ],
)
def test_what_is_its_own_and_may_have_changed_is_not_guessed(key, values, has_changed_late, what):
    with pytest.raises(StateLost, match=f"the rest of step 5 changes its {what}"):
        forward(key, *values, has_changed_late=has_changed_late)


def test_gradients_that_count_are_never_a_peer_s():
    with pytest.raises(StateLost, match="its gradients at the end of step 5 are unknown"):
        forward(("tensor", "nvres/gradients", "values.0"), 2, 2, 2)
