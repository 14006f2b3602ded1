"""Takes in the ranks' timings, and lines their steps up.

Steps arrive at different moments, with gaps, or not at all. `StepBuffer` checks and holds them,
and `Aligner` releases them as arrays with one column for each rank of the `JobLayout`.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np

from nvres.wire import limits
from nvres.wire.telemetry import SectionKind, Step, Timings
from nvres_collector.analysis.statistics import Flags, Floats, Ints, unknown

MOST_GROUPS = 256
UNMEASURED = 0.0
"""The wall time of a step that is known only by its sections."""
SHORTEST, LONGEST = 1e-9, 1e7
"""Seconds. Anything else is a bad sample."""
WHOLE_STEPS = -1
"""The series of marked steps. Without them, the runs of each section are a series."""

_STEPS_IN_ALL, _FEWEST_PER_RANK, _MOST_PER_RANK = 1 << 18, 8, 512
"""How many steps may wait for a scoring pass."""
_RAW_VALUES, _RAW_KEYS = 1 << 19, 256
"""Beyond these, the lists of raw values are packed into arrays, which take less memory."""
_STEPS_TO_LEAVE_GPU = 16
_HEAD = 7
"""Values in a raw row before its sections' times: see `_queue`."""

_Sections = tuple[tuple[str, SectionKind], ...]

_PATIENCE = 3
"""A step waits for its peers until its own rank has sent this many more batches."""
_MOST_VALUES = 1 << 22
_SERIES_SHIFT = 54
_RANKS_ASKED = 32


@dataclass(slots=True)
class ScoredRank:
    """An active rank of this generation."""

    rank: int
    initial_rank: int
    host: str
    column: int
    group: str | None = None
    group_refused: bool = False
    layers: int | None = None
    """Equal for pipeline stages that are made of the same layers."""
    prefetches: bool = False
    """Its loader has workers."""
    on_gpu: bool = False
    cpu_wait_share: float | None = None
    steps_without_gpu: int = 0
    batches: int = 0
    queued: int = 0


def typical_cpu_wait(ranks: list[ScoredRank]) -> float:
    """The share of the time for which a rank is runnable but has no CPU, or 0 if none says."""
    asked = ranks[:: len(ranks) // _RANKS_ASKED + 1]
    return float(np.median([scored.cpu_wait_share or 0 for scored in asked] or [0]))


class JobLayout:
    """The ranks, section names and peer groups of a job, and their places in the arrays."""

    def __init__(self) -> None:
        self.ranks: list[ScoredRank] = []
        self.by_rank: dict[int, ScoredRank] = {}
        self.sections: dict[str, int] = {}
        """The index of each name, in the order in which they were first seen."""
        self.kinds: list[SectionKind] = []
        self.too_many_sections = False
        self.marks_steps = False
        """A step has ended. Until then, the runs of each section stand in for steps."""
        self.mostly_on_gpu = False
        self.changed = False
        """Ranks, groups or clocks have changed since the last `take_origins`."""
        self._groups: set[str | None] = {None}
        self._columns_before: dict[tuple[int, str], int] = {}

    def forget_ranks(self) -> None:
        self.ranks, self.by_rank, self._groups = [], {}, {None}

    def enroll(self, rank: int, initial_rank: int, host: str) -> ScoredRank:
        scored = self.by_rank.get(rank)
        if scored is None:
            scored = self.by_rank[rank] = ScoredRank(rank, initial_rank, host, len(self.ranks))
            # After a restart too, a GPU rank's first step has only the CPU's times.
            scored.on_gpu = self.mostly_on_gpu
            self.ranks.append(scored)
        scored.initial_rank, scored.host = initial_rank, host
        self.changed = True
        return scored

    def join(self, scored: ScoredRank, group: str | None) -> None:
        if len(self._groups) <= MOST_GROUPS:
            self._groups.add(group)
        scored.group, scored.group_refused = group, group not in self._groups
        self.changed = True

    def section(self, name: str, kind: SectionKind) -> int | None:
        """The section's index, or None beyond the cap. A name keeps the kind that it first had."""
        if name not in self.sections:
            if len(self.sections) == limits.SECTIONS:
                self.too_many_sections = True
                return None
            self.sections[name] = len(self.kinds)
            self.kinds.append(kind)
        return self.sections[name]

    def places(self, kind: SectionKind) -> list[int]:
        return [place for place, its_kind in enumerate(self.kinds) if its_kind == kind]

    def take_origins(self) -> Ints:
        """The column that each rank had at the last call, or -1, so that its past can follow it."""
        before, identities = self._columns_before, [(s.initial_rank, s.host) for s in self.ranks]
        self._columns_before = {identity: column for column, identity in enumerate(identities)}
        self.mostly_on_gpu = 2 * sum(scored.on_gpu for scored in self.ranks) >= len(self.ranks)
        self.changed = False
        return np.array([before.get(identity, -1) for identity in identities], np.intp)


@dataclass
class StepRows:
    """One row for each step of each rank."""

    column: Ints
    batch: Ints
    """How many batches the rank had sent by then."""
    series: Ints
    step: Ints
    arrived: Ints
    """The number of the first scoring pass after its arrival."""
    wall: Floats
    work: Floats
    gc: Floats
    seconds: Floats

    def __len__(self) -> int:
        return len(self.column)

    def rows(self, chosen: Ints) -> "StepRows":
        return StepRows(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @staticmethod
    def join(tables: "list[StepRows]", sections: int) -> "StepRows":
        for table in tables:
            if extra := sections - table.seconds.shape[1]:
                table.seconds = np.hstack([table.seconds, unknown(len(table), extra)])
        names = [field.name for field in fields(StepRows)]
        return StepRows(*(np.concatenate([getattr(t, name) for t in tables]) for name in names))


class StepBuffer:
    """Takes batches as cheaply as Python can, and turns them into checked rows."""

    def __init__(self, layout: JobLayout) -> None:
        self.bad_samples = 0
        self.dropped_steps = 0
        self.passes = 0
        self._layout = layout
        self.clear()

    def clear(self) -> None:
        self._raw: dict[_Sections, list[float | None]] = {}
        self._raw_values = 0
        self._tables: list[StepRows] = []
        self._losses: list[float] = []
        self._clock_changes: dict[int, int] = {}
        """By column: the step at which a rank changed its clock, since the last `take`."""

    def add(self, scored: ScoredRank, timings: Timings) -> None:
        scored.batches += 1
        self.dropped_steps += timings.dropped
        if timings.group != scored.group:
            self._layout.join(scored, timings.group)
        scored.layers, scored.prefetches = timings.layers, timings.prefetches
        if (share := timings.cpu_wait_share) is not None and share <= 1:
            before = scored.cpu_wait_share
            scored.cpu_wait_share = share if before is None else before + (share - before) / 4

        raw = self._raw.get(timings.sections)
        if raw is None:
            raw = self._raw[timings.sections] = []
        width, size = len(timings.sections), len(raw)
        room = _STEPS_IN_ALL // len(self._layout.ranks)
        room = min(max(room, _FEWEST_PER_RANK), _MOST_PER_RANK)
        loss = None
        for step in timings.steps:
            seconds, wall = step.seconds, step.wall
            if len(seconds) != width:
                self.bad_samples += 1
                continue
            if step.gpu_seconds is not None or scored.on_gpu:
                seconds = self._on_one_clock(scored, step)
                wall = _wall_on_gpu(step) if scored.on_gpu else wall
            if step.loss is not None:
                loss = step.loss
            if wall is not None:
                self._layout.marks_steps = True
                self._queue(scored, raw, step, wall, seconds, WHOLE_STEPS, room)
            elif not self._layout.marks_steps:
                self._queue_runs(scored, raw, step, seconds, room)
        if loss is not None and len(self._losses) < _MOST_PER_RANK:
            self._losses.append(loss)
        self._raw_values += len(raw) - size
        if self._raw_values > _RAW_VALUES or len(self._raw) > _RAW_KEYS:
            self._pack()

    def take(self) -> StepRows | None:
        """All rows that are waiting. The caller must `put_back` those that it cannot use yet."""
        self._pack()
        self.passes += 1
        tables, self._tables = self._tables, []
        if not tables:
            return None
        table = StepRows.join(tables, len(self._layout.kinds))
        on_clock_from = np.zeros(len(self._layout.ranks), np.intp)
        on_clock_from[list(self._clock_changes)] = list(self._clock_changes.values())
        self._clock_changes = {}
        usable = table.step >= on_clock_from[table.column]
        if self._layout.marks_steps:
            # A first step's sections may have been sent as runs, before it ended.
            usable &= table.series == WHOLE_STEPS
        return table.rows(np.flatnonzero(usable))

    def put_back(self, table: StepRows) -> None:
        self._tables = [table] if len(table) else []
        ranks = self._layout.ranks
        queued = np.bincount(table.column, minlength=len(ranks)).tolist()
        for scored, count in zip(ranks, queued, strict=True):
            scored.queued = count

    def take_loss(self) -> float | None:
        """The mean of the losses since the last call, which is NaN if one of them is."""
        losses, self._losses = self._losses, []
        return sum(losses) / len(losses) if losses else None

    def _queue(
        self,
        scored: ScoredRank,
        raw: list[float | None],
        step: Step,
        wall: float | None,
        seconds: tuple[float | None, ...],
        series: int,
        room: int,
    ) -> None:
        if scored.queued >= room:
            self.dropped_steps += 1
            return
        scored.queued += 1
        raw += scored.column, scored.batches, series, step.index, wall, step.work, step.gc_seconds
        raw += seconds

    def _queue_runs(
        self,
        scored: ScoredRank,
        raw: list[float | None],
        step: Step,
        seconds: tuple[float | None, ...],
        room: int,
    ) -> None:
        blank = (None,) * len(seconds)
        for place, value in enumerate(seconds):
            if value is not None:
                alone = (*blank[:place], value, *blank[place + 1 :])
                self._queue(scored, raw, step, None, alone, place, room)

    def _on_one_clock(self, scored: ScoredRank, step: Step) -> tuple[float | None, ...]:
        """The step's GPU times. A GPU rank's step that lacks them is left out, not mixed in."""
        gpu = step.gpu_seconds
        if gpu is None or len(gpu) != len(step.seconds):
            scored.steps_without_gpu += 1
            if scored.on_gpu and scored.steps_without_gpu < _STEPS_TO_LEAVE_GPU:
                return (None,) * len(step.seconds)
            if scored.on_gpu:
                self._change_clock(scored, step)
            return step.seconds
        if not scored.on_gpu:
            self._change_clock(scored, step)
        scored.steps_without_gpu = 0
        if None in gpu:
            return tuple(c if g is None else g for g, c in zip(gpu, step.seconds, strict=True))
        return gpu

    def _change_clock(self, scored: ScoredRank, step: Step) -> None:
        scored.on_gpu, self._layout.changed = not scored.on_gpu, True
        self._clock_changes[scored.column] = step.index

    def _pack(self) -> None:
        raw, self._raw, self._raw_values = self._raw, {}, 0
        tables = [self._table(sections, values) for sections, values in raw.items() if values]
        if tables:
            self._tables.append(StepRows.join(tables, len(self._layout.kinds)))

    def _table(self, sections: _Sections, values: list[float | None]) -> StepRows:
        numbers = np.array(values, np.float64).reshape(-1, _HEAD + len(sections))
        column, batch, series, step = numbers[:, :4].T.astype(np.intp)
        places = [self._layout.section(name, kind) for name, kind in sections]
        given = numbers[:, 4:]
        # Waiting may take no time, but work can't.
        least = np.array([0, SHORTEST, 0, *(SHORTEST * (kind == "work") for _, kind in sections)])
        most = np.array([LONGEST, 1e18, LONGEST, *(LONGEST for _ in sections)])
        good = (given >= least) & (given <= most)
        self.bad_samples += int((~good).sum()) - values.count(None)
        given = np.where(good, given, np.nan).astype(np.float32)

        seconds = unknown(len(numbers), len(self._layout.kinds))
        for own_place, place in enumerate(places):
            if place is not None:
                seconds[:, place] = given[:, 3 + own_place]
        all_series = np.array([*(len(self._layout.kinds) if p is None else p for p in places), -1])
        arrived = np.full(len(numbers), self.passes + 1, np.intp)
        wall, work, gc = given[:, :3].T
        return StepRows(column, batch, all_series[series], step, arrived, wall, work, gc, seconds)


def _wall_on_gpu(step: Step) -> float | None:
    """The CPU's time for the step is no substitute: it may have been steps ahead, or waiting."""
    if step.wall is None:
        return None
    return UNMEASURED if step.gpu_wall is None else step.gpu_wall


@dataclass
class StepBlock:
    """Consecutive steps of all ranks."""

    seconds: Floats
    """By step, section and rank. The rest are by step and rank."""
    wall: Floats
    work: Floats
    gc: Floats
    stride: float = 1
    """How many of the job's steps each one stands for."""


class Aligner:
    """Matches each step with the same step of the other ranks."""

    def __init__(self) -> None:
        self._matched_at = np.zeros(0, np.intp)
        """The last pass in which each rank had a step in common with most others."""

    def release(
        self, buffer: StepBuffer, layout: JobLayout, final: bool, pause: Callable[[], None]
    ) -> StepBlock | None:
        """The steps that are ready. `final` waits for nobody."""
        table = buffer.take()
        if table is None:
            return None
        pause()
        ranks = len(layout.ranks)
        self._matched_at = np.pad(self._matched_at, (0, ranks - len(self._matched_at)))
        keys, key_of = np.unique(
            (table.series + 1) << _SERIES_SHIFT | table.step, return_inverse=True
        )
        distinct = np.unique(key_of * ranks + table.column, return_index=True)[1]
        table, key_of = table.rows(distinct), key_of[distinct]

        sent = np.array([each.batches for each in layout.ranks])[table.column] - table.batch
        overdue = final | (sent >= _PATIENCE) & (table.arrived < buffer.passes)
        count = np.bincount(key_of)
        closed = _passed_by_all(keys, count == ranks)
        closed[key_of[overdue]] = True
        matched = (closed & (count * 2 > ranks))[key_of]
        self._matched_at[table.column[matched]] = buffer.passes

        # Ranks that never wait for each other drift apart, and are compared by time instead.
        drifted = np.zeros(ranks, bool)
        drifted[table.column[overdue & (self._matched_at[table.column] < table.arrived)]] = True
        if drifted.any() and not matched.any():
            drifted[:] = True
        unmatched = drifted[table.column]
        buffer.put_back(table.rows(np.flatnonzero(~closed[key_of] & ~unmatched)))
        if not (matched.any() or unmatched.any()):
            return None
        pause()
        return _block(table, key_of, matched, unmatched, ranks)


def _passed_by_all(keys: Ints, complete: Flags) -> Flags:
    """Ranks send in order, so nothing more will come for what precedes a complete step."""
    all_series = keys >> _SERIES_SHIFT
    latest = np.full(all_series.max(initial=0) + 1, -1)
    np.maximum.at(latest, all_series[complete], keys[complete])
    passed: Flags = keys <= latest[all_series]
    return passed


def _block(
    table: StepRows, key_of: Ints, matched: Flags, unmatched: Flags, ranks: int
) -> StepBlock:
    """Spreads each series, and each drifted rank's part of it, evenly over the block's steps."""
    place, count = np.zeros((2, len(table)), np.intp)
    if matched.any():
        _, first, inverse = np.unique(key_of[matched], return_index=True, return_inverse=True)
        places, counts = _places(table.series[matched][first])
        place[matched], count[matched] = places[inverse], counts[inverse]
    if unmatched.any():
        place[unmatched], count[unmatched] = _places(
            (table.series * ranks + table.column)[unmatched]
        )
    steps = int(count[matched].max() if matched.any() else np.median(count[unmatched]))
    sections = table.seconds.shape[1]
    steps = min(steps, max(1, _MOST_VALUES // (ranks * (sections + 3))))

    chosen = np.flatnonzero(matched | unmatched)
    table, row = table.rows(chosen), place[chosen] * steps // count[chosen]
    block = StepBlock(unknown(steps, sections, ranks), *unknown(3, steps, ranks))
    for section, seconds in enumerate(table.seconds.T):
        ran = seconds == seconds
        block.seconds[row[ran], section, table.column[ran]] = seconds[ran]
    block.wall[row, table.column] = table.wall
    block.work[row, table.column] = table.work
    block.gc[row, table.column] = table.gc
    if steps > 1:
        marked = table.step[(table.series == WHOLE_STEPS) & (table.column == table.column[0])]
        block.stride = float(np.median(np.diff(marked))) if len(marked) > 1 else 1
    return block


def _places(owners: Ints) -> tuple[Ints, Ints]:
    """For each item, how many of its owner's come before it, and how many its owner has."""
    order = np.argsort(owners, kind="stable")
    _, starts, counts = np.unique(owners[order], return_index=True, return_counts=True)
    place, count = np.empty((2, len(owners)), np.intp)
    place[order] = np.arange(len(owners)) - np.repeat(starts, counts)
    count[order] = np.repeat(counts, counts)
    return place, count
