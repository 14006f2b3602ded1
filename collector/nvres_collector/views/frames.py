"""One screen's worth of a snapshot. Live view and replay both go through here."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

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
from nvres.wire.views import Event, Finding, Snapshot
from nvres_collector.analysis.statistics import Ints
from nvres_collector.views.columns import RankColumns
from nvres_collector.views.history import History, percents
from nvres_collector.views.selection import Selector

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


class Composer:
    """Makes any number of frames of the same ranks. It ignores those in a snapshot."""

    def __init__(self, ranks: RankColumns) -> None:
        self._ranks, self._selector = ranks, Selector(ranks)
        self._heat_maps: dict[Grouping, HeatMap] = {}

    def frame(
        self, snapshot: Snapshot, history: History, events: Sequence[Event], wanted: Wanted
    ) -> Frame:
        """`history` and `events` are those up to the snapshot's time."""
        ranks, findings = self._ranks, snapshot.findings[:_MOST_FINDINGS]
        return Frame(
            job=replace(
                snapshot,
                ranks=(),
                stacks=(),
                findings=findings,
                restarts=tuple(
                    replace(last, traceback="", last_lines=()) for last in snapshot.restarts[-1:]
                ),
            ),
            culprits=tuple(map(self._culprit, findings)),
            has_gpus=ranks.has_gpus,
            clocks=ranks.clocks,
            step_seconds=tuple(history.step_seconds),
            loss=tuple(history.loss),
            table=self._selector.select(wanted.table, history.trend) if wanted.table else None,
            heat=self._heat_map(wanted.heat) if wanted.heat else None,
            rank=None if wanted.rank is None else self._rank_detail(snapshot, history, wanted.rank),
            stacks=snapshot.stacks if wanted.stacks else None,
            events=_headlines(events) if wanted.events else None,
            event=None if wanted.event is None else _event_detail(snapshot, events, wanted.event),
        )

    def _culprit(self, finding: Finding) -> int | None:
        ranks = self._ranks
        places = np.flatnonzero(ranks.ranks == finding.ranks[0]).tolist() if finding.ranks else []
        blamed = (view.initial_rank for view in map(ranks.view, places) if view.finding)
        return next(blamed, None)

    def _rank_detail(
        self, snapshot: Snapshot, history: History, initial_rank: int
    ) -> RankDetail | None:
        ranks, stacks = self._ranks, snapshot.stacks
        if (place := ranks.place_of(initial_rank)) is None:
            return None
        view, hosts = ranks.view(place), ranks.hosts.codes
        return RankDetail(
            rank=view,
            host_ranks=tuple(ranks.ranks[(hosts == hosts[place]) & (ranks.ranks >= 0)].tolist()),
            history=history.of_rank(initial_rank),
            stack=next((group.text for group in stacks if view.rank in group.ranks), None),
        )

    def _heat_map(self, grouping: Grouping) -> HeatMap:
        """All ranks, in one byte each."""
        if grouping not in self._heat_maps:
            ranks = self._ranks
            groups = ranks.hosts if grouping == "host" else ranks.groups
            order = np.argsort(groups.codes, kind="stable")
            self._heat_maps[grouping] = HeatMap(
                grouping=grouping,
                names=tuple(groups.distinct),
                sizes=tuple(np.bincount(groups.codes).tolist()),
                cells=_cells(ranks)[order].tobytes(),
                initial_ranks=_pack(ranks.initial_ranks[order]),
                ranks=_pack(ranks.ranks[order]),
            )
        return self._heat_maps[grouping]


def _headlines(events: Sequence[Event]) -> tuple[Event, ...]:
    return tuple(replace(event, detail="", ranks=()) for event in list(events)[-_MOST_EVENTS:])


def _event_detail(snapshot: Snapshot, events: Sequence[Event], number: int) -> EventDetail | None:
    event = next((event for event in reversed(events) if event.number == number), None)
    if event is None:
        return None
    is_of_restart = event.kind in ("restart", "resumed", "lost")
    restarts = (r for r in snapshot.restarts if is_of_restart and r.generation == event.generation)
    return EventDetail(event=event, restart=next(restarts, None))


def _pack(numbers: Ints) -> Runs:
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1]) != 1)
    counts = np.diff(starts, append=len(numbers))
    return tuple(zip(numbers[starts].tolist(), counts.tolist(), strict=True))


def _cells(ranks: RankColumns) -> NDArray[np.uint8]:
    cells, states = percents(ranks.scores), ranks.states
    cells[states.among("done") & np.isnan(ranks.scores)] = Cell.DONE
    for state in _STATES.keys() & states.distinct:
        cells[states.among(state)] = _STATES[state]
    cells[ranks.is_unhealthy & ~states.among("hung", "lost")] = Cell.UNHEALTHY
    return cells
