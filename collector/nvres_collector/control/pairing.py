"""Which hosts should run collectives with each other next, and what their results show.

A slow link has two ends. A host that has had one good link is good, and only slow links to good
hosts count against the other end. So it takes a few rounds, however many hosts there are.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

from nvres.wire.preflight import LINK_SECONDS

MARGIN = 3
"""How many times slower than the others a slow link is."""
LEAST_RATE = 50e6
"""Under half of gigabit Ethernet. Such a link is no measure for others, even if most are so."""
STRIKES = 3
_LEAST_STRIKES = 2
"""When there was no time for more."""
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


class Links:
    def __init__(self, by_host: Mapping[str, Sequence[Link]]) -> None:
        self.by_host = by_host
        self.best = {host: max((x.rate for x in own), default=0.0) for host, own in by_host.items()}
        usable = [rate for rate in self.best.values() if rate >= LEAST_RATE]
        self.typical = median_high(usable) if usable else None
        """The usual host's best rate. The fastest will not do, as it may be two on one machine."""
        self.good = {h for h, rate in self.best.items() if rate * MARGIN >= (self.typical or 1e99)}
        rates: dict[int, list[float]] = {}
        took = []
        for link in (x for host in self.good for x in by_host[host] if x.partner in self.good):
            rates.setdefault(link.number, []).append(link.rate)
            took.append(link.seconds)
        self._usual = {number: median_high(each) for number, each in rates.items()}
        """Between good hosts, by round. It is low if the whole network was busy just then."""
        self._has_time = bool(took) and median_high(took) < LINK_SECONDS * 0.75
        """If good pairs barely finish, one that does not is no sign of anything."""

    def strikes(self, host: str) -> list[Link]:
        """The links that speak against the host."""
        if host in self.good:
            return []
        return [link for link in self.by_host[host] if self._is_strike(link)]

    def is_bad(self, host: str, least: int = _LEAST_STRIKES) -> bool:
        """It takes two partners, since one may have gone bad after it had passed."""
        strikes = self.strikes(host)
        return len(strikes) >= least and len({link.partner for link in strikes}) > 1

    def is_settled(self, host: str) -> bool:
        return host in self.good or self.is_bad(host, STRIKES)

    def have_met(self, one: str, other: str) -> bool:
        return any(link.partner == other for link in self.by_host[one])

    def pair_up(self, hosts: Sequence[str]) -> list[tuple[str, str]]:
        """Hosts in doubt get good partners first. Good ones pair too, to be compared with."""
        good = self.good
        wishes: list[Callable[[str, str], bool]] = [
            lambda a, b: (a in good) != (b in good) and not self.have_met(a, b),
            lambda a, b: (a in good) != (b in good),
            lambda a, b: not self.have_met(a, b),
            lambda a, b: True,
        ]
        pairs: list[tuple[str, str]] = []
        left = [host for host in hosts if host in good or not self.is_settled(host)]
        for suits in wishes:
            left, candidates = [], left
            for host in candidates:
                nearest = range(len(left) - 1, max(len(left) - _NEIGHBOURS, 0) - 1, -1)
                if (found := next((n for n in nearest if suits(left[n], host)), None)) is None:
                    left.append(host)
                else:
                    pairs.append((left.pop(found), host))
        return pairs

    def _is_strike(self, link: Link) -> bool:
        if link.partner not in self.good or not (link.rate or self._has_time):
            return False
        partner = self.best[link.partner]
        return link.rate * MARGIN < min(partner, self._usual.get(link.number, partner))
