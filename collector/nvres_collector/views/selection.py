"""Sorting, filtering and windowing ranks."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from nvres.wire.operator import Row, Selection, SortKey, Table
from nvres.wire.views import RankView
from nvres_collector.analysis.statistics import Flags, Floats, Ints
from nvres_collector.views.columns import RankColumns

_AS_GOOD_AS_PEERS = 0.95
_RANGE = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?")
_URGENCY = {"hung": 0, "unreachable": 3, "lost": 4, "done": 6, "spare": 7, "excluded": 8}
_UNHEALTHY, _BLAMED, _ORDINARY = 1, 2, 5

_MEASURES: dict[SortKey, Callable[[RankColumns], Floats]] = {
    "rank": lambda ranks: np.where(ranks.ranks < 0, np.nan, ranks.ranks),
    "score": lambda ranks: ranks.scores,
    "wait": lambda ranks: ranks.wait_shares,
    "temperature": lambda ranks: -ranks.reading("temperature_c"),
    "clock": lambda ranks: ranks.reading("sm_clock_mhz"),
    "power": lambda ranks: -ranks.reading("power_w"),
    "memory": lambda ranks: -ranks.reading("memory_used"),
}
"""The lowest is the most suspicious."""


def worst_first(ranks: Sequence[RankView]) -> list[RankView]:
    return [ranks[place] for place in worst_places(RankColumns.of(ranks)).tolist()]


def worst_places(ranks: RankColumns) -> Ints:
    """Ranks that keep up with their peers stay in order, so that noise does not shuffle them."""
    scores = np.fmin(ranks.scores, _AS_GOOD_AS_PEERS)
    return np.lexsort((ranks.initial_ranks, scores, _urgency(ranks)))


class Selector:
    """It keeps each order, since a viewer that scrolls asks for the same one again."""

    def __init__(self, ranks: RankColumns) -> None:
        self._ranks = ranks
        self._orders: dict[tuple[SortKey, bool], Ints] = {}

    def select(self, selection: Selection, trend: Callable[[int], bytes] = lambda _: b"") -> Table:
        """`trend` gives the recent scores of an initial rank."""
        ranks, chosen = self._ranks, self._order(selection.sort, selection.reverse)
        if selection.problems_only:
            chosen = chosen[_urgency(ranks)[chosen] < _ORDINARY]
        for word in dict.fromkeys(selection.filter.lower().split()):
            chosen = chosen[_matches(ranks, word)[chosen]]

        first = selection.first
        if selection.follow is not None:
            for place in np.flatnonzero(ranks.initial_ranks[chosen] == selection.follow)[:1]:
                first = int(place) - selection.count // 2
        first = max(0, min(first, len(chosen) - selection.count))
        rows = tuple(
            Row(rank=replace(view, sections=None), trend=trend(view.initial_rank))
            for view in map(ranks.view, chosen[first : first + selection.count].tolist())
        )
        return Table(rows=rows, first=first, matching=len(chosen), total=len(ranks))

    def _order(self, sort: SortKey, reverse: bool) -> Ints:
        if (sort, reverse) not in self._orders:
            self._orders[sort, reverse] = _sorted(self._ranks, sort, reverse)
        return self._orders[sort, reverse]


def _urgency(ranks: RankColumns) -> Ints:
    of_state = np.array(
        [_URGENCY.get(state, _ORDINARY) for state in ranks.states.distinct], np.intp
    )
    urgency: Ints = of_state[ranks.states.codes]
    is_ordinary = urgency == _ORDINARY
    urgency[is_ordinary & ranks.findings.where(bool)] = _BLAMED
    urgency[is_ordinary & ranks.is_unhealthy] = _UNHEALTHY
    return urgency


def _matches(ranks: RankColumns, word: str) -> Flags:
    """A number or a range selects ranks. Any other word is looked for in what a row says."""
    if span := _RANGE.fullmatch(word):
        labels = np.where(ranks.ranks < 0, ranks.initial_ranks, ranks.ranks)
        return (int(span[1]) <= labels) & (labels <= int(span[2] or span[1]))
    found = np.zeros(len(ranks), bool)
    for words in (
        ranks.hosts,
        ranks.states,
        ranks.findings,
        ranks.groups,
        ranks.slowest_sections,
        ranks.gpu_names,
    ):
        found |= words.where(lambda text: word in text.lower())
    return found


def _sorted(ranks: RankColumns, sort: SortKey, reverse: bool) -> Ints:
    """The suspicious end comes first, and the unknown last in either direction."""
    sign = -1 if reverse else 1
    if sort == "worst":
        return worst_places(ranks)[::sign]
    if sort == "host":
        hosts = ranks.hosts.distinct
        order = sorted(range(len(hosts)), key=lambda code: (len(hosts[code]), hosts[code]))
        return np.argsort(sign * np.argsort(order)[ranks.hosts.codes], kind="stable")
    return np.argsort(sign * _MEASURES[sort](ranks), kind="stable")
