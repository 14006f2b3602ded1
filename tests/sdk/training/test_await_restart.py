"""Whether a rank that has saved waits for the restart, in each order that the news may come in."""

from types import SimpleNamespace

import pytest

from nvres.rank.protocol import RankProtocol
from nvres.training.checkpoints.requests import await_restart
from nvres.wire.restarts import Order

BEFORE, ASKED = Order(1, 0, "run"), Order(2, 0, "run", save=True)
WITHDRAWN, SUCCESSORS = Order(3, 0, "run"), Order(1, 0, "run", term=1)


class Rank:
    """It gets its next order each time that it looks, and finds that one at the next look."""

    def __init__(self, first, *later):
        self.protocol, self.progress = RankProtocol(), SimpleNamespace(protections=0)
        self.protocol.receive(first)
        self.later, self.looks_left = list(later), len(later) + 1

    @property
    def save_wanted(self):
        return self.protocol.is_save_wanted(0)

    def report_saved(self):
        pass

    def is_ending(self):
        self.looks_left -= 1
        assert self.looks_left >= 0, "it waits although the request is withdrawn"
        if self.later:
            self.protocol.receive(self.later.pop(0))
        return False


def number_given_by(order):
    given, rank = [], Rank(order)
    peers = SimpleNamespace(maximum=lambda number: given.append(number) or [number])
    await_restart(rank, peers, lambda: True)
    return given[0]


@pytest.mark.parametrize(
    ("own", "peers_order"),
    [
        ([WITHDRAWN], WITHDRAWN),
        ([WITHDRAWN], ASKED),
        ([ASKED, ASKED, ASKED, WITHDRAWN], ASKED),
        ([BEFORE, BEFORE, BEFORE, ASKED, ASKED, WITHDRAWN], ASKED),
        ([BEFORE, BEFORE, BEFORE, WITHDRAWN], ASKED),
        ([ASKED, ASKED, ASKED, SUCCESSORS], ASKED),
    ],
)
def test_it_waits_just_as_long_as_the_request_stands(own, peers_order):
    rank, theirs = Rank(*own), number_given_by(peers_order)
    await_restart(rank, SimpleNamespace(maximum=lambda ours: [max(ours, theirs)]), rank.is_ending)
    assert rank.looks_left == 0
