"""Lines up the ranks' steps, which arrive at different moments, with gaps, or not at all."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nvres_collector.analysis.intake import WHOLE_STEPS, StepBuffer, StepRows
from nvres_collector.analysis.job_layout import JobLayout
from nvres_collector.analysis.statistics import Flags, Floats, Ints, places_among, unknown

_PATIENCE = 3
"""A step waits for its peers until its own rank has sent this many more batches."""
_MOST_VALUES = 1 << 23
_SERIES_SHIFT = 54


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
        pause()
        table, key_of = table.rows(distinct), key_of[distinct]
        pause()

        sent = buffer.batches[table.column] - table.batch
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
        return _block(table, key_of, matched, unmatched, ranks, pause)


def _passed_by_all(keys: Ints, complete: Flags) -> Flags:
    """Ranks send in order, so nothing more will come for what precedes a complete step."""
    all_series = keys >> _SERIES_SHIFT
    latest = np.full(all_series.max(initial=0) + 1, -1)
    np.maximum.at(latest, all_series[complete], keys[complete])
    passed: Flags = keys <= latest[all_series]
    return passed


def _block(
    table: StepRows,
    key_of: Ints,
    matched: Flags,
    unmatched: Flags,
    ranks: int,
    pause: Callable[[], None],
) -> StepBlock:
    """Spreads each series, and each drifted rank's part of it, evenly over the block's steps."""
    place, count = np.zeros((2, len(table)), np.intp)
    if matched.any():
        _, first, inverse = np.unique(key_of[matched], return_index=True, return_inverse=True)
        places, counts = places_among(table.series[matched][first])
        place[matched], count[matched] = places[inverse], counts[inverse]
    if unmatched.any():
        place[unmatched], count[unmatched] = places_among(
            (table.series * ranks + table.column)[unmatched]
        )
    steps = int(count[matched].max() if matched.any() else np.median(count[unmatched]))
    sections = table.seconds.shape[1]
    steps = min(steps, max(1, _MOST_VALUES // (ranks * (sections + 3))))

    pause()
    chosen = np.flatnonzero(matched | unmatched)
    table, row = table.rows(chosen), place[chosen] * steps // count[chosen]
    block = StepBlock(unknown(steps, sections, ranks), *unknown(3, steps, ranks))
    for section, seconds in enumerate(table.seconds.T):
        pause()
        ran = seconds == seconds
        block.seconds[row[ran], section, table.column[ran]] = seconds[ran]
    pause()
    block.wall[row, table.column] = table.wall
    block.work[row, table.column] = table.work
    block.gc[row, table.column] = table.gc
    if steps > 1:
        marked = table.step[(table.series == WHOLE_STEPS) & (table.column == table.column[0])]
        block.stride = float(np.median(np.diff(marked))) if len(marked) > 1 else 1
    return block
