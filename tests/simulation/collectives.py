"""The process group of one generation, whose collectives block until every rank has joined."""

from collections import Counter


class ProcessGroup:
    """Each training step ends with one collective. They are numbered from 1."""

    def __init__(self, size):
        self.size, self.ranks = size, {}
        self.is_cut = False
        """Some rank has aborted its communicator."""
        self._joined, self._votes = Counter(), set()

    def join(self, number, votes=()):
        self._joined[number] += 1
        self._votes.update((number, vote) for vote in votes)

    def is_complete(self, number):
        if self._joined[number] < self.size:
            return False
        return len({rank.node.side for rank in self.ranks.values()}) == 1

    def has_vote(self, number, vote):
        """Whether any rank gave that vote with a collective, so that all act at the same step."""
        return (number, vote) in self._votes
