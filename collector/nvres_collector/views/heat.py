"""All ranks in one byte each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nvres.wire.operator import Cell, Grouping, HeatMap, Runs
from nvres.wire.views import RankView
from nvres_collector.views.history import percent
from nvres_collector.views.selection import is_unhealthy

_STATES = {
    "hung": Cell.HUNG,
    "unreachable": Cell.UNREACHABLE,
    "lost": Cell.LOST,
    "excluded": Cell.EXCLUDED,
    "starting": Cell.STARTING,
    "spare": Cell.SPARE,
    "waiting": Cell.WAITING,
}


def heat_map(ranks: Sequence[RankView], grouping: Grouping) -> HeatMap:
    groups: dict[str, list[RankView]] = defaultdict(list)
    for view in ranks:
        groups[view.host if grouping == "host" else view.group or ""].append(view)
    ordered = [view for group in groups.values() for view in group]
    return HeatMap(
        grouping=grouping,
        names=tuple(groups),
        sizes=tuple(map(len, groups.values())),
        cells=bytes(map(_cell, ordered)),
        initial_ranks=_pack(view.initial_rank for view in ordered),
        ranks=_pack(-1 if view.rank is None else view.rank for view in ordered),
    )


def unpack(runs: Runs) -> list[int]:
    return [number for first, count in runs for number in range(first, first + count)]


def _pack(numbers: Iterable[int]) -> Runs:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][0] + runs[-1][1] == number:
            runs[-1][1] += 1
        else:
            runs.append([number, 1])
    return tuple((first, count) for first, count in runs)


def _cell(view: RankView) -> int:
    if view.state not in ("hung", "lost") and view.health and is_unhealthy(view):
        return Cell.UNHEALTHY
    if view.state in _STATES:
        return _STATES[view.state]
    if view.score is None:
        return Cell.DONE if view.state == "done" else Cell.UNSCORED
    return percent(view.score)
