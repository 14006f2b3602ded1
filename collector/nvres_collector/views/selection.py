"""Sorting, filtering and windowing ranks."""

import re
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from nvres.wire.operator import Row, Selection, SortKey, Table
from nvres.wire.views import RankView

_AS_GOOD_AS_PEERS = 0.95
_RANGE = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?")
_URGENCY = {"unreachable": 3, "lost": 4, "done": 6, "spare": 7, "excluded": 8}
_ORDINARY = 5

_MEASURES: dict[SortKey, Callable[[RankView], float | None]] = {
    "rank": lambda view: view.rank,
    "score": lambda view: view.score,
    "wait": lambda view: view.wait_share,
    "temperature": lambda view: view.gpu.temperature_c if view.gpu else None,
    "clock": lambda view: view.gpu.sm_clock_mhz if view.gpu else None,
    "power": lambda view: view.gpu.power_w if view.gpu else None,
    "memory": lambda view: view.gpu.memory_used if view.gpu else None,
}
_HIGHEST_FIRST = {"temperature", "power", "memory"}


def is_unhealthy(view: RankView) -> bool:
    return any(result.status == "fail" for result in view.health)


def is_problem(view: RankView) -> bool:
    return _urgency(view) < _ORDINARY


def worst_first(ranks: Iterable[RankView]) -> list[RankView]:
    """Ranks that keep up with their peers stay in order, so that noise does not shuffle them."""

    def badness(view: RankView) -> tuple[int, float, int]:
        score = _AS_GOOD_AS_PEERS if view.score is None else min(view.score, _AS_GOOD_AS_PEERS)
        return _urgency(view), score, view.initial_rank

    return sorted(ranks, key=badness)


def select(
    ranks: Sequence[RankView], selection: Selection, trend: Callable[[int], bytes] = lambda _: b""
) -> Table:
    """`trend` gives the recent scores of an initial rank."""
    chosen = list(filter(is_problem, ranks)) if selection.problems_only else ranks
    for word in dict.fromkeys(selection.filter.lower().split()):
        chosen = list(filter(_matcher(word), chosen))
    chosen = _sorted(chosen, selection.sort, selection.reverse)

    first = selection.first
    if selection.follow is not None:
        places = (n for n, view in enumerate(chosen) if view.initial_rank == selection.follow)
        if (place := next(places, None)) is not None:
            first = place - selection.count // 2
    first = max(0, min(first, len(chosen) - selection.count))
    rows = tuple(
        Row(rank=replace(view, sections=None), trend=trend(view.initial_rank))
        for view in chosen[first : first + selection.count]
    )
    return Table(rows=rows, first=first, matching=len(chosen), total=len(ranks))


def _urgency(view: RankView) -> int:
    if view.state == "hung":
        return 0
    if view.state in _URGENCY:
        return _URGENCY[view.state]
    if view.health and is_unhealthy(view):
        return 1
    return 2 if view.finding else _ORDINARY


def _matcher(word: str) -> Callable[[RankView], bool]:
    """A number or a range selects ranks. Any other word is looked for in what a row says."""
    if span := _RANGE.fullmatch(word):
        low, high = int(span[1]), int(span[2] or span[1])
        return lambda view: low <= (view.initial_rank if view.rank is None else view.rank) <= high

    def mentions(view: RankView) -> bool:
        gpu = view.gpu.name if view.gpu else None
        texts = (view.host, view.state, view.finding, view.group, view.slowest_section, gpu)
        return word in " ".join(filter(None, texts)).lower()

    return mentions


def _sorted(ranks: Sequence[RankView], sort: SortKey, reverse: bool) -> list[RankView]:
    """The suspicious end comes first, and the unknown last in either direction."""
    if sort == "worst":
        return worst_first(ranks)[:: -1 if reverse else 1]
    if sort == "host":
        return sorted(ranks, key=lambda view: (len(view.host), view.host), reverse=reverse)
    measure = _MEASURES[sort]
    known = [view for view in ranks if measure(view) is not None]
    known.sort(key=lambda view: measure(view) or 0, reverse=reverse != (sort in _HIGHEST_FIRST))
    return known + [view for view in ranks if measure(view) is None]
