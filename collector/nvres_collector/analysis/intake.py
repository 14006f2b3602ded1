"""Takes in the ranks' timings, checks them, and holds them until they are scored.

Python looks up each rank's column and follows its changes. All else is done on arrays.
"""

from dataclasses import dataclass, fields

import numpy as np

from nvres.wire.packed_timings import ABSENT, Sections
from nvres_collector.analysis.job_layout import JobLayout
from nvres_collector.analysis.statistics import Flags, Floats, Ints, places_among, unknown
from nvres_collector.analysis.unpacking import Report, Unpacked, unpack_all

UNMEASURED = 0.0
"""The wall time of a step that is known only by its sections."""
SHORTEST, LONGEST = 1e-9, 1e7
"""Seconds. Anything else is a bad sample."""
WHOLE_STEPS = -1
"""The series of marked steps. Without them, the runs of each section are a series."""

_STEPS_IN_ALL, _FEWEST_PER_RANK, _MOST_PER_RANK = 1 << 18, 32, 512
"""How many steps may wait for a scoring pass."""
_WAITING_BYTES, _WAITING_LABELS = 1 << 20, 256
"""Beyond these, the reports that wait are read, which takes milliseconds."""
_STEPS_TO_LEAVE_GPU = 16
_MOST_WORK = 1e18
_RANK = np.dtype(
    [
        ("batches", np.intp),
        ("queued", np.intp),
        ("traits", object),
        ("cpu_wait_share", float),
        ("on_gpu", bool),
        ("steps_without_gpu", np.intp),
        ("on_clock_from", np.intp),  # The step at which it changed its clock, since the last pass.
    ]
)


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
    """Turns reports into checked rows, many at a time. It enrolls ranks that are new."""

    def __init__(self, layout: JobLayout) -> None:
        self.bad_samples = 0
        self.dropped_steps = 0
        self.passes = 0
        self._layout = layout
        self._waiting: list[Report] = []
        self._waiting_labels: set[bytes] = set()
        self._waiting_bytes = 0
        self.clear()

    def clear(self) -> None:
        self._tables: list[StepRows] = []
        self._losses: list[float] = []
        self._ranks = np.zeros(0, _RANK)
        """By column."""

    @property
    def batches(self) -> Ints:
        """How many each column has sent."""
        return self._ranks["batches"]

    def add(self, report: Report) -> None:
        packed = report[1]
        self._waiting.append(report)
        self._waiting_labels.add(packed.labels)
        self._waiting_bytes += packed.size
        if self._waiting_bytes > _WAITING_BYTES or len(self._waiting_labels) > _WAITING_LABELS:
            self.read_waiting()

    def read_waiting(self) -> None:
        reports, self._waiting = self._waiting, []
        self._waiting_labels, self._waiting_bytes = set(), 0
        if not reports:
            return
        with np.errstate(all="ignore"):
            new = unpack_all(reports)
            self.bad_samples += new.damaged
            self.dropped_steps += int(new.batches["dropped"].sum(dtype=float))
            columns = self._columns(new.ranks)
            self._note_traits(new, columns)
            numbers = self._count_batches(new, columns)
            widths = np.array([len(each) for each in new.all_sections], np.intp)
            fits = new.steps["seconds"] == widths[new.sections][new.batch_of]
            self.bad_samples += int((~fits).sum())
            new.keep_steps(fits)
            self._note_losses(new)
            if len(new.steps):
                self._queue(new, columns[new.batch_of], numbers[new.batch_of])

    def take(self) -> StepRows | None:
        """All rows that are waiting. The caller must `put_back` those that it cannot use yet."""
        self.read_waiting()
        self._follow_layout()
        self.passes += 1
        shares = self._ranks["cpu_wait_share"]
        known = np.flatnonzero(shares == shares)
        for column, share in zip(known.tolist(), shares[known].tolist(), strict=True):
            self._layout.ranks[column].cpu_wait_share = share
        tables, self._tables = self._tables, []
        if not tables:
            return None
        table = StepRows.join(tables, len(self._layout.kinds))
        usable = table.step >= self._ranks["on_clock_from"][table.column]
        self._ranks["on_clock_from"] = 0
        if self._layout.marks_steps:
            # A first step's sections may have been sent as runs, before it ended.
            usable &= table.series == WHOLE_STEPS
        return table if usable.all() else table.rows(np.flatnonzero(usable))

    def put_back(self, table: StepRows) -> None:
        self._tables = [table] if len(table) else []
        self._ranks["queued"] = np.bincount(table.column, minlength=len(self._ranks))

    def take_loss(self) -> float | None:
        """The mean of the losses since the last call, which is NaN if one of them is."""
        losses, self._losses = self._losses, []
        return sum(losses) / len(losses) if losses else None

    def _columns(self, ranks: Ints) -> Ints:
        known, enroll = self._layout.by_rank.get, self._layout.enroll
        columns = [(known(rank) or enroll(rank, rank, "")).column for rank in ranks.tolist()]
        self._follow_layout()
        return np.array(columns, np.intp)

    def _follow_layout(self) -> None:
        if enrolled := self._layout.ranks[len(self._ranks) :]:
            more = np.zeros(len(enrolled), _RANK)
            more["cpu_wait_share"] = np.nan
            more["on_gpu"] = [scored.on_gpu for scored in enrolled]
            self._ranks = np.concatenate([self._ranks, more])

    def _note_traits(self, new: Unpacked, columns: Ints) -> None:
        known = self._ranks["traits"]
        chosen = self._all_of(columns, new.traits != known[columns])
        for column, traits in zip(columns[chosen].tolist(), new.traits[chosen], strict=True):
            scored, known[column] = self._layout.ranks[column], traits
            group, scored.layers, scored.prefetches = traits
            scored.has_reported = True
            if group != scored.group:
                self._layout.join(scored, group)

    def _count_batches(self, new: Unpacked, columns: Ints) -> Ints:
        """Gives each batch's number among its rank's, and averages their waits for a CPU."""
        place, count = places_among(columns)
        before = self.batches[columns]
        self.batches[columns] = before + count
        shares, average = new.batches["cpu_wait_share"], self._ranks["cpu_wait_share"]
        is_given = (shares >= 0) & (shares <= 1)
        for turn in range(place[is_given].max(initial=-1) + 1):
            now = is_given & (place == turn)
            old, share = average[columns[now]], shares[now]
            average[columns[now]] = np.where(old == old, old + (share - old) / 4, share)
        return before + place + 1

    def _note_losses(self, new: Unpacked) -> None:
        """The last of each batch."""
        if room := _MOST_PER_RANK - len(self._losses):
            given = np.flatnonzero(new.steps["loss"] != ABSENT)
            is_last = np.diff(new.batch_of[given], append=-1) != 0
            self._losses += new.steps["loss"][given[is_last][:room]].tolist()

    def _queue(self, new: Unpacked, column: Ints, batch: Ints) -> None:
        """`column` and `batch` are by step."""
        steps, layout = new.steps, self._layout
        has_gpu_times = steps["gpu_seconds"] == steps["seconds"]
        on_gpu = self._follow_clocks(column, steps["index"], has_gpu_times)
        seconds = new.seconds(has_gpu_times)
        # A GPU rank's step that lacks its times is left out, not mixed in. Nor is the CPU's time
        # for the whole step a substitute: it may have been steps ahead, or waiting.
        seconds[on_gpu & ~has_gpu_times] = ABSENT
        is_marked = steps["wall"] != ABSENT
        gpu_wall = np.where(steps["gpu_wall"] == ABSENT, UNMEASURED, steps["gpu_wall"])
        wall = np.where(on_gpu & is_marked, gpu_wall, steps["wall"])

        row, series = _series(seconds, is_marked, layout.marks_steps)
        layout.marks_steps |= bool(is_marked.any())
        has_room = self._make_room(column[row])
        row, series = row[has_room], series[has_room]
        if not len(row):
            return
        seconds, is_run = seconds[row], series != WHOLE_STEPS
        if is_run.any():
            seconds[is_run[:, None] & (np.arange(seconds.shape[1]) != series[:, None])] = ABSENT
        sections = new.sections[new.batch_of[row]]
        places, least = self._place_sections(new.all_sections, sections, seconds.shape[1])
        seconds, places = self._checked(seconds, least[sections], LONGEST), places[sections]
        # One more place takes what belongs to no section of the job.
        in_place, rows = unknown(len(row), len(layout.kinds) + 1), np.arange(len(row))
        for its_places, values in zip(places.T, seconds.T, strict=True):
            in_place[rows, its_places] = values
        series[is_run] = places[is_run, series[is_run]]
        table = StepRows(
            column[row],
            batch[row],
            series,
            steps["index"][row],
            np.full(len(row), self.passes + 1, np.intp),
            self._checked(wall[row], 0, LONGEST),
            self._checked(steps["work"][row], SHORTEST, _MOST_WORK),
            self._checked(steps["gc_seconds"][row], 0, LONGEST),
            in_place[:, :-1],
        )
        self._tables.append(table)

    def _follow_clocks(self, columns: Ints, indices: Ints, has_gpu_times: Flags) -> Flags:
        """Whether each step's rank is on its GPU's clock at that step."""
        clocks, without = self._ranks["on_gpu"], self._ranks["steps_without_gpu"]
        on_gpu: Flags = clocks[columns]
        may_change = (on_gpu != has_gpu_times) | (without[columns] > 0)
        for step in self._all_of(columns, may_change).tolist():
            column = columns[step]
            lacking = 0 if has_gpu_times[step] else without[column] + 1
            on_gpu[step] = is_on = not lacking or (clocks[column] and lacking < _STEPS_TO_LEAVE_GPU)
            without[column] = lacking if is_on else 0
            if is_on != clocks[column]:
                clocks[column] = self._layout.ranks[column].on_gpu = bool(is_on)
                self._ranks["on_clock_from"][column] = indices[step]
                self._layout.changed = True
        return on_gpu

    def _all_of(self, columns: Ints, marked: Flags) -> Ints:
        """The places of all items of each column that has a marked one."""
        has_mark = np.zeros(len(self._ranks), bool)
        has_mark[columns[marked]] = True
        return np.flatnonzero(has_mark[columns])

    def _make_room(self, columns: Ints) -> Flags:
        """Says which rows fit, and counts the others."""
        room = min(max(_STEPS_IN_ALL // len(self._ranks), _FEWEST_PER_RANK), _MOST_PER_RANK)
        place, count = places_among(columns)
        queued = self._ranks["queued"][columns]
        self._ranks["queued"][columns] = np.minimum(queued + count, room)
        fits: Flags = queued + place < room
        self.dropped_steps += int((~fits).sum())
        return fits

    def _place_sections(
        self, all_sections: list[Sections], used: Ints, width: int
    ) -> tuple[Ints, Floats]:
        """By list of sections and place in it: its place in the job, and its least time."""
        places = np.full((len(all_sections), width), -1)
        least = np.zeros(places.shape, np.float32)
        numbers, first_use = np.unique(used, return_index=True)
        for number in numbers[first_use.argsort()].tolist():
            for own_place, (name, kind) in enumerate(all_sections[number]):
                if (place := self._layout.section(name, kind)) is not None:
                    places[number, own_place] = place
                # Waiting may take no time, but work can't.
                least[number, own_place] = SHORTEST * (kind == "work")
        places[places < 0] = len(self._layout.kinds)
        return places, least

    def _checked(self, values: Floats, least: Floats | float, most: float) -> Floats:
        good = (values >= least) & (values <= most)
        self.bad_samples += int(np.count_nonzero(~good & (values != ABSENT)))
        return np.where(good, values, np.nan).astype(np.float32, copy=False)


def _series(seconds: Floats, is_marked: Flags, marks_steps: bool) -> tuple[Ints, Ints]:
    """Each row's step and series. Until a step is marked, each run of a section is a row."""
    marked = np.flatnonzero(is_marked)
    early = 0 if marks_steps else marked[0] if len(marked) else len(seconds)
    steps, places = np.nonzero(seconds[:early] != ABSENT)
    return np.append(steps, marked), np.append(places, np.full(len(marked), WHOLE_STEPS))
