"""Takes batches as cheaply as Python can, and turns them into one checked table."""

from dataclasses import dataclass, fields

import numpy as np

from nvres.wire.telemetry import SectionKind, Step, Timings
from nvres_collector.analysis.arrays import Floats, Ints, unknown
from nvres_collector.analysis.roster import Roster, Seat

UNMEASURED = 0.0
"""The wall time of a step that is known only by its sections."""
SHORTEST, LONGEST = 1e-9, 1e7
"""Seconds. Anything else is a bad sample."""
WHOLE_STEPS = -1
"""The lane of marked steps. Without them, each section counts its runs in a lane of its own."""

_STEPS_IN_ALL, _FEWEST_PER_RANK, _MOST_PER_RANK = 1 << 18, 8, 512
_RAW_VALUES = 1 << 19
_RAW_LAYOUTS = 256
_STEPS_TO_LEAVE_GPU = 16
_HEAD = 7
"""Values in a raw row before its sections' times: see `_queue`."""

_Layout = tuple[tuple[str, SectionKind], ...]


@dataclass
class Table:
    """One row for each step of each rank."""

    column: Ints
    batch: Ints
    """How many batches its rank had sent."""
    lane: Ints
    step: Ints
    arrived: Ints
    """The scoring pass that it came before."""
    wall: Floats
    work: Floats
    gc: Floats
    seconds: Floats

    def __len__(self) -> int:
        return len(self.column)

    def rows(self, chosen: Ints) -> "Table":
        return Table(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @staticmethod
    def join(tables: "list[Table]", sections: int) -> "Table":
        for table in tables:
            if extra := sections - table.seconds.shape[1]:
                table.seconds = np.hstack([table.seconds, unknown(len(table), extra)])
        names = [field.name for field in fields(Table)]
        return Table(*(np.concatenate([getattr(t, name) for t in tables]) for name in names))


class Inbox:
    def __init__(self, roster: Roster) -> None:
        self.bad_samples = 0
        self.dropped_steps = 0
        self.passes = 0
        self._roster = roster
        self.clear()

    def clear(self) -> None:
        self._raw: dict[_Layout, list[float | None]] = {}
        self._raw_values = 0
        self._tables: list[Table] = []
        self._losses: list[float] = []
        self.marks_steps = False

    def add(self, seat: Seat, timings: Timings) -> None:
        seat.batches += 1
        self.dropped_steps += timings.dropped
        if timings.group != seat.group:
            self._roster.join(seat, timings.group)
        if (share := timings.cpu_wait_share) is not None and share <= 1:
            before = seat.cpu_wait_share
            seat.cpu_wait_share = share if before is None else before + (share - before) / 4

        raw = self._raw.get(timings.sections)
        if raw is None:
            raw = self._raw[timings.sections] = []
        width, size = len(timings.sections), len(raw)
        room = _STEPS_IN_ALL // len(self._roster.seats)
        room = min(max(room, _FEWEST_PER_RANK), _MOST_PER_RANK)
        loss = None
        for step in timings.steps:
            seconds, wall = step.seconds, step.wall
            if len(seconds) != width:
                self.bad_samples += 1
                continue
            if step.gpu_seconds is not None or seat.on_gpu:
                seconds = self._on_one_clock(seat, step)
                wall = _wall_on_gpu(step) if seat.on_gpu else wall
            if step.loss is not None:
                loss = step.loss
            if wall is not None:
                self.marks_steps = True
                self._queue(seat, raw, step, wall, seconds, WHOLE_STEPS, room)
            elif not self.marks_steps:
                self._queue_runs(seat, raw, step, seconds, room)
        if loss is not None and len(self._losses) < _MOST_PER_RANK:
            self._losses.append(loss)
        self._raw_values += len(raw) - size
        if self._raw_values > _RAW_VALUES or len(self._raw) > _RAW_LAYOUTS:
            self._pack()

    def take(self) -> Table | None:
        """All that is waiting. `put_back` what is not used yet."""
        self._pack()
        self.passes += 1
        tables, self._tables = self._tables, []
        if not tables:
            return None
        table = Table.join(tables, len(self._roster.kinds))
        # A first step's sections may have been sent as runs, before it ended.
        return table.rows(np.flatnonzero(table.lane == WHOLE_STEPS)) if self.marks_steps else table

    def put_back(self, table: Table) -> None:
        self._tables = [table] if len(table) else []
        seats = self._roster.seats
        queued = np.bincount(table.column, minlength=len(seats)).tolist()
        for seat, count in zip(seats, queued, strict=True):
            seat.queued = count

    def take_loss(self) -> float | None:
        """The mean of the ranks' latest, which is NaN if one is."""
        losses, self._losses = self._losses, []
        return sum(losses) / len(losses) if losses else None

    def _queue(
        self,
        seat: Seat,
        raw: list[float | None],
        step: Step,
        wall: float | None,
        seconds: tuple[float | None, ...],
        lane: int,
        room: int,
    ) -> None:
        if seat.queued >= room:
            self.dropped_steps += 1
            return
        seat.queued += 1
        raw += seat.column, seat.batches, lane, step.index, wall, step.work, step.gc_seconds
        raw += seconds

    def _queue_runs(
        self,
        seat: Seat,
        raw: list[float | None],
        step: Step,
        seconds: tuple[float | None, ...],
        room: int,
    ) -> None:
        blank = (None,) * len(seconds)
        for place, value in enumerate(seconds):
            if value is not None:
                alone = (*blank[:place], value, *blank[place + 1 :])
                self._queue(seat, raw, step, None, alone, place, room)

    def _on_one_clock(self, seat: Seat, step: Step) -> tuple[float | None, ...]:
        """GPU time where there is some. A step that lacks it is not compared with those."""
        gpu = step.gpu_seconds
        if gpu is None or len(gpu) != len(step.seconds):
            seat.steps_without_gpu += 1
            if seat.on_gpu and seat.steps_without_gpu < _STEPS_TO_LEAVE_GPU:
                return (None,) * len(step.seconds)
            self._roster.changed |= seat.on_gpu
            seat.on_gpu = False
            return step.seconds
        if not seat.on_gpu:
            seat.on_gpu = self._roster.changed = True
        seat.steps_without_gpu = 0
        if None in gpu:
            return tuple(c if g is None else g for g, c in zip(gpu, step.seconds, strict=True))
        return gpu

    def _pack(self) -> None:
        raw, self._raw, self._raw_values = self._raw, {}, 0
        tables = [self._table(layout, values) for layout, values in raw.items() if values]
        if tables:
            self._tables.append(Table.join(tables, len(self._roster.kinds)))

    def _table(self, layout: _Layout, values: list[float | None]) -> Table:
        numbers = np.array(values, np.float64).reshape(-1, _HEAD + len(layout))
        column, batch, lane, step = numbers[:, :4].T.astype(np.intp)
        places = [self._roster.section(name, kind) for name, kind in layout]
        given = numbers[:, 4:]
        # Waiting may take no time, but work can't.
        least = np.array([0, SHORTEST, 0, *(SHORTEST * (kind == "work") for _, kind in layout)])
        most = np.array([LONGEST, 1e18, LONGEST, *(LONGEST for _ in layout)])
        good = (given >= least) & (given <= most)
        self.bad_samples += int((~good).sum()) - values.count(None)
        given = np.where(good, given, np.nan).astype(np.float32)

        seconds = unknown(len(numbers), len(self._roster.kinds))
        for own_place, place in enumerate(places):
            if place is not None:
                seconds[:, place] = given[:, 3 + own_place]
        lanes = np.array([*(len(self._roster.kinds) if p is None else p for p in places), -1])
        arrived = np.full(len(numbers), self.passes + 1, np.intp)
        wall, work, gc = given[:, :3].T
        return Table(column, batch, lanes[lane], step, arrived, wall, work, gc, seconds)


def _wall_on_gpu(step: Step) -> float | None:
    """The CPU's time for the step is no substitute: it may have been steps ahead, or waiting."""
    if step.wall is None:
        return None
    return UNMEASURED if step.gpu_wall is None else step.gpu_wall
