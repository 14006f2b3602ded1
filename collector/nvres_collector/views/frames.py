"""One screen's worth of a snapshot. Live view and replay both go through here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from nvres.wire.operator import (
    Cell,
    EventDetail,
    Frame,
    Grouping,
    HeatMap,
    RankDetail,
    Runs,
    Wanted,
)
from nvres.wire.views import Event, RankView, Snapshot
from nvres_collector.views.history import History, percent
from nvres_collector.views.selection import is_unhealthy, select

_MOST_FINDINGS = 100
_MOST_EVENTS = 500
_STATES = {
    "hung": Cell.HUNG,
    "unreachable": Cell.UNREACHABLE,
    "lost": Cell.LOST,
    "excluded": Cell.EXCLUDED,
    "starting": Cell.STARTING,
    "spare": Cell.SPARE,
    "waiting": Cell.WAITING,
}


def compose(snapshot: Snapshot, history: History, events: Sequence[Event], wanted: Wanted) -> Frame:
    """`history` and `events` are those up to the snapshot's time."""
    ranks, findings = snapshot.ranks, snapshot.findings[:_MOST_FINDINGS]
    blamed = {view.rank: view.initial_rank for view in ranks if view.finding}
    return Frame(
        job=replace(
            snapshot,
            ranks=(),
            stacks=(),
            findings=findings,
            restarts=tuple(replace(last, traceback="") for last in snapshot.restarts[-1:]),
        ),
        culprits=tuple(blamed.get(each.ranks[0]) if each.ranks else None for each in findings),
        has_gpus=any(view.gpu for view in ranks),
        clocks=tuple(sorted({view.clock for view in ranks if view.clock})),
        step_seconds=tuple(history.step_seconds),
        loss=tuple(history.loss),
        table=select(ranks, wanted.table, history.trend) if wanted.table else None,
        heat=_heat_map(ranks, wanted.heat) if wanted.heat else None,
        rank=None if wanted.rank is None else _rank_detail(snapshot, history, wanted.rank),
        stacks=snapshot.stacks if wanted.stacks else None,
        events=_headlines(events) if wanted.events else None,
        event=None if wanted.event is None else _event_detail(snapshot, events, wanted.event),
    )


def _rank_detail(snapshot: Snapshot, history: History, initial_rank: int) -> RankDetail | None:
    view = next((view for view in snapshot.ranks if view.initial_rank == initial_rank), None)
    if view is None:
        return None
    neighbours = (other.rank for other in snapshot.ranks if other.host == view.host)
    return RankDetail(
        rank=view,
        host_ranks=tuple(rank for rank in neighbours if rank is not None),
        history=history.of_rank(initial_rank),
        stack=next((group.text for group in snapshot.stacks if view.rank in group.ranks), None),
    )


def _headlines(events: Sequence[Event]) -> tuple[Event, ...]:
    return tuple(replace(event, detail="", ranks=()) for event in list(events)[-_MOST_EVENTS:])


def _event_detail(snapshot: Snapshot, events: Sequence[Event], number: int) -> EventDetail | None:
    event = next((event for event in reversed(events) if event.number == number), None)
    if event is None:
        return None
    is_of_restart = event.kind in ("restart", "resumed", "lost")
    restarts = (r for r in snapshot.restarts if is_of_restart and r.generation == event.generation)
    return EventDetail(event=event, restart=next(restarts, None))


def _heat_map(ranks: Sequence[RankView], grouping: Grouping) -> HeatMap:
    """All ranks, in one byte each."""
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
