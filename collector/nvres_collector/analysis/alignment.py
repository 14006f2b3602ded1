"""Lines up the ranks' steps, which arrive at different moments, with gaps, or not at all."""

from dataclasses import dataclass

import numpy as np

from nvres_collector.analysis.arrays import Flags, Floats, Ints, unknown
from nvres_collector.analysis.inbox import WHOLE_STEPS, Inbox, Table
from nvres_collector.analysis.roster import Seat

_PATIENCE = 3
"""A step waits for its peers until its own rank has sent this many more batches."""
_MOST_VALUES = 1 << 22
_LANE_SHIFT = 54


@dataclass
class Block:
    """Consecutive steps of all ranks."""

    seconds: Floats
    """By step, section and rank. The rest are by step and rank."""
    wall: Floats
    work: Floats
    gc: Floats
    stride: float = 1
    """How many of the job's steps each one stands for."""


class Aligner:
    def __init__(self) -> None:
        self._matched_at = np.zeros(0, np.intp)
        """The last pass in which each rank had a step in common with most others."""

    def release(self, inbox: Inbox, seats: list[Seat], final: bool) -> Block | None:
        """The steps that are ready. `final` waits for nobody."""
        table = inbox.take()
        if table is None:
            return None
        ranks = len(seats)
        self._matched_at = np.pad(self._matched_at, (0, ranks - len(self._matched_at)))
        keys, key_of = np.unique((table.lane + 1) << _LANE_SHIFT | table.step, return_inverse=True)
        distinct = np.unique(key_of * ranks + table.column, return_index=True)[1]
        table, key_of = table.rows(distinct), key_of[distinct]

        sent = np.array([seat.batches for seat in seats])[table.column] - table.batch
        overdue = final | (sent >= _PATIENCE) & (table.arrived < inbox.passes)
        count = np.bincount(key_of)
        closed = _passed_by_all(keys, count == ranks)
        closed[key_of[overdue]] = True
        matched = (closed & (count * 2 > ranks))[key_of]
        self._matched_at[table.column[matched]] = inbox.passes

        # Ranks that never wait for each other drift apart, and are compared by time instead.
        adrift = np.zeros(ranks, bool)
        adrift[table.column[overdue & (self._matched_at[table.column] < table.arrived)]] = True
        if adrift.any() and not matched.any():
            adrift[:] = True
        loose = adrift[table.column]
        inbox.put_back(table.rows(np.flatnonzero(~closed[key_of] & ~loose)))
        if not (matched.any() or loose.any()):
            return None
        return _block(table, key_of, matched, loose, ranks)


def _passed_by_all(keys: Ints, complete: Flags) -> Flags:
    """Ranks send in order, so nothing more will come for what precedes a complete step."""
    lanes = keys >> _LANE_SHIFT
    latest = np.full(lanes.max(initial=0) + 1, -1)
    np.maximum.at(latest, lanes[complete], keys[complete])
    passed: Flags = keys <= latest[lanes]
    return passed


def _block(table: Table, key_of: Ints, matched: Flags, loose: Flags, ranks: int) -> Block:
    """Each lane, and each loose rank's part of it, is spread evenly over the block's steps."""
    place, count = np.zeros((2, len(table)), np.intp)
    if matched.any():
        _, first, inverse = np.unique(key_of[matched], return_index=True, return_inverse=True)
        places, counts = _places(table.lane[matched][first])
        place[matched], count[matched] = places[inverse], counts[inverse]
    if loose.any():
        place[loose], count[loose] = _places((table.lane * ranks + table.column)[loose])
    steps = int(count[matched].max() if matched.any() else np.median(count[loose]))
    sections = table.seconds.shape[1]
    steps = min(steps, max(1, _MOST_VALUES // (ranks * (sections + 3))))

    chosen = np.flatnonzero(matched | loose)
    table, row = table.rows(chosen), place[chosen] * steps // count[chosen]
    block = Block(unknown(steps, sections, ranks), *unknown(3, steps, ranks))
    for section, seconds in enumerate(table.seconds.T):
        ran = seconds == seconds
        block.seconds[row[ran], section, table.column[ran]] = seconds[ran]
    block.wall[row, table.column] = table.wall
    block.work[row, table.column] = table.work
    block.gc[row, table.column] = table.gc
    if steps > 1:
        marked = table.step[(table.lane == WHOLE_STEPS) & (table.column == table.column[0])]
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
