"""Which hosts should run collectives with each other next, and what their results show.

A slow link has two ends. A host that has had one good link is good, and only slow links to good
hosts count against the other end. So it takes a few rounds, however many hosts there are.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

from nvres.wire.preflight import LINK_SECONDS

_MARGIN = 3
"""How many times slower than the others a slow link is."""
_LEAST_RATE = 50e6
"""Under half of gigabit Ethernet. Such a link is no measure for others, even if most are so."""
_STRIKES, _LEAST_STRIKES = 5, 3
"""The second is for when there was no time for more. A failed link counts twice."""
_NEIGHBOURS = 8
"""How far a host looks for a partner. Hosts that are close by name mostly share a switch."""


class Link(NamedTuple):
    """A host's result in one round."""

    number: int
    partner: str
    rate: float
    """0 if it failed."""
    problem: str
    seconds: float
    is_wrong: bool = False
    """It gave a wrong sum, which no later success makes up for."""


class Links:
    def __init__(self, by_host: Mapping[str, Sequence[Link]], *, by_fastest: bool = False) -> None:
        """`by_fastest` is for pairing only, to give all hosts a chance with the fastest ones."""
        self.by_host = by_host
        self.tested = sum(map(bool, by_host.values()))
        """How many hosts have a result."""
        self.best = {host: max((x.rate for x in own), default=0.0) for host, own in by_host.items()}
        usable = [rate for rate in self.best.values() if rate >= _LEAST_RATE]
        self.typical = (max if by_fastest else median_high)(usable or [math.inf])
        """The usual host's best rate. The fastest may be two nodes on one machine."""
        self.corrupt = set(filter(self._is_corrupt, by_host))
        self.good = {host for host, rate in self.best.items() if rate * _MARGIN >= self.typical}
        self.good -= self.corrupt
        between_good = [x for host in self.good for x in by_host[host] if x.partner in self.good]
        rates: dict[int, list[float]] = {}
        for link in between_good:
            rates.setdefault(link.number, []).append(link.rate)
        self._usual = {number: median_high(each) for number, each in rates.items()}
        """By round. It is low if the whole network was busy just then."""
        self._lone = {number for number, each in rates.items() if len(each) == 2}
        """The rounds that had just one pair of good hosts."""
        took = [link.seconds for link in between_good if link.rate]
        self._has_time = bool(took) and median_high(took) < LINK_SECONDS * 0.75
        """If good pairs barely finish, one that does not is no sign of anything."""

    def strikes(self, host: str) -> list[Link]:
        """The links that speak against the host."""
        if host not in self.good:
            return [link for link in self.by_host[host] if self._is_strike(host, link)]
        # One that reaches some hosts is to blame for the others only if they reach all the rest.
        failed = (link for link in self.bad_links(host) if not link.rate)
        return [x for x in failed if {y.partner for y in self.bad_links(x.partner)} == {host}]

    def is_bad(self, host: str, least: int = _LEAST_STRIKES) -> bool:
        """It takes two partners, since one may have gone bad after it had passed."""
        strikes = self.strikes(host)
        count = sum(1 if link.rate else 2 for link in strikes)
        return count >= least and len({link.partner for link in strikes}) > 1

    def is_settled(self, host: str) -> bool:
        if host in self.corrupt:
            return True
        return not self.wrong_sums(host) and (host in self.good or self.is_bad(host, _STRIKES))

    def wrong_sums(self, host: str) -> list[Link]:
        """Those that are not put down to the other end."""
        return [x for x in self.by_host[host] if x.is_wrong and x.partner not in self.corrupt]

    def bad_links(self, host: str) -> list[Link]:
        """Between a good host and others, which were bad again when they were repeated."""
        return [link for links in self._never_good(host) if len(links) > 1 for link in links]

    def to_repeat(self, host: str) -> list[str]:
        return [links[0].partner for links in self._never_good(host) if len(links) == 1]

    def are_new(self, one: str, other: str) -> bool:
        return not any(link.partner == other for link in self.by_host[one])

    def pair_up(self, hosts: Sequence[str], last_round: int) -> list[tuple[str, str]]:
        """Hosts in doubt get good partners first. Good ones pair too, to be compared with."""
        good, pairs = self.good, list[tuple[str, str]]()
        left = [host for host in hosts if host in good or not self.is_settled(host)]
        # If all good hosts are needed as partners, two of them still meet in every other round.
        clear = [host for host in left if host in good]
        if last_round not in self._usual and 2 <= len(clear) < len(left) - len(clear) + 2:
            pairs.append((clear[0], clear[1]))
            left = [host for host in left if host not in pairs[0]]
        left = _match(left, pairs, lambda a, b: (a in good) != (b in good) and self.are_new(a, b))
        left = _match(left, pairs, lambda a, b: (a in good) != (b in good))
        free = dict.fromkeys(left)
        for host in left:
            other = next((each for each in self.to_repeat(host) if each in free), None)
            if host in free and other:
                pairs.append((host, other))
                del free[host], free[other]
        _match(_match(list(free), pairs, self.are_new), pairs, lambda a, b: not self._is_cut(a, b))
        return pairs

    def _is_corrupt(self, host: str) -> bool:
        """It had wrong sums with two partners, each of which had right ones with another host."""
        partners = {link.partner for link in self.by_host[host] if link.is_wrong}
        sound = (any(x.rate and x.partner != host for x in self.by_host[p]) for p in partners)
        return sum(sound) > 1

    def _is_cut(self, one: str, other: str) -> bool:
        return any(link.partner == other for link in self.bad_links(one))

    def _never_good(self, host: str) -> list[list[Link]]:
        """For each good partner of a good host with which it has had only bad results."""
        own = self.by_host[host] if host in self.good else ()
        partners = dict.fromkeys(link.partner for link in own if self._is_strike(host, link))
        each = ([link for link in own if link.partner == partner] for partner in partners)
        return [links for links in each if all(self._is_strike(host, x) for x in links)]

    def _is_strike(self, host: str, link: Link) -> bool:
        if link.partner not in self.good or not (link.rate or self._has_time):
            return False
        expected, now = [self.best[link.partner]], link.number
        if host in self.good:
            expected.append(self.best[host])
            rounds = [] if now in self._lone else [now]  # It is no measure for itself.
        else:
            rounds = [now] if now in self._usual else [now - 1, now + 1]
        expected += [self._usual[number] for number in rounds if number in self._usual]
        return link.rate * _MARGIN < min(expected)


def _match(
    hosts: list[str], pairs: list[tuple[str, str]], suits: Callable[[str, str], bool]
) -> list[str]:
    """Adds pairs of neighbours that suit each other, and returns the hosts that are left."""
    left: list[str] = []
    for host in hosts:
        nearest = reversed(range(max(len(left) - _NEIGHBOURS, 0), len(left)))
        if (found := next((n for n in nearest if suits(left[n], host)), None)) is None:
            left.append(host)
        else:
            pairs.append((left.pop(found), host))
    return left
