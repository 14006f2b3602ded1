"""A generator's state is read afresh after any kind of draw."""

import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvres.generators import Generators

DRAWS = {
    "random": random.random,
    "gauss": lambda: random.gauss(0, 1),
    "bits": lambda: random.getrandbits(624 * 32),
    "rand": np.random.rand,
    "randn": np.random.randn,
    "torch": lambda: torch.randn(()).item(),
}


@given(st.lists(st.sampled_from(sorted(DRAWS)), max_size=12))
def test_any_state_that_was_read_gives_the_same_numbers_again(kinds):
    generators, states, drawn = Generators(), [], []
    for kind in kinds:
        states.append(generators.states())
        drawn.append(DRAWS[kind]())
    for start, state in enumerate(states):
        generators.restore(state)
        assert [DRAWS[kind]() for kind in kinds[start:]] == drawn[start:]
