"""Compares each rank with its peers, step by step, and folds quick steps into samples."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nvres_collector.analysis.alignment import Block
from nvres_collector.analysis.arrays import Floats, mean, median, unknown, zeroed
from nvres_collector.analysis.inbox import UNMEASURED
from nvres_collector.analysis.peers import Peers
from nvres_collector.analysis.roster import Roster

SAMPLE_SECONDS = 0.2
"""Shorter steps are averaged, so that a moment's hiccup is not many slow samples."""
_MOST_SAMPLES = 32
_UNMARKED_SAMPLES = 5
_MOST_SECTIONS_APART = 8


class Aspect(NamedTuple):
    """One way in which a rank can be slow."""

    kind: Literal["work", "input", "untimed", "section", "history"]
    section: int | None = None


WORK, INPUT = Aspect("work"), Aspect("input")
UNTIMED, HISTORY = Aspect("untimed"), Aspect("history")


@dataclass
class Samples:
    """By sample, and then by rank. Times are per step."""

    gaps: dict[Aspect, Floats]
    """The logarithm of a rank's time over its peers'."""
    sections: Floats
    """By sample, section and rank. After the sections come garbage collection and untimed time."""
    working: Floats
    """Time in work sections."""
    per_unit: Floats
    """The same, for each unit of work where that is given."""
    load: Floats
    """The gap in working time on a single step, whatever its units of work."""
    overload: Floats
    """By sample alone, as are the rest: the most units of work of any rank, over its peers'."""
    step: Floats
    smooth_step: Floats
    """What the step would take if each rank were typical of its group, per unit of work."""
    busy: Floats
    """A typical rank's work and input, per unit of work."""
    seconds_each: float | None
    """How much of the job's time a sample stands for."""
    has_units: bool


def compare(block: Block, roster: Roster, peers: Peers) -> Samples:
    seconds = block.seconds
    work_places, input_places = roster.places("work"), roster.places("input")
    has_units = bool((block.work > 0).any())
    units: Floats | float = 1.0
    share: Floats | float = 1.0
    if has_units:
        units = np.where(block.work > 0, block.work, median(block.work)[:, None])
        share = np.nan_to_num(units / peers.typical(units), nan=1)

    shared = _shared(seconds, peers)
    load = _total(shared[:, work_places])
    work, data = load / share, _total(shared[:, input_places]) / share
    peer_work = peers.others(work)
    peer_data = peers.others(data) if input_places else data
    peer_busy = zeroed(peer_work) + zeroed(peer_data)

    timed = _total(seconds)
    wall = np.where(block.wall > 0, block.wall, np.nan)
    working = _total(seconds[:, work_places])
    busy = _total(seconds[:, work_places + input_places])
    untimed = np.maximum(wall - timed, 0)
    pauses = block.gc
    if roster.mostly_on_gpu:
        # A GPU works through its queue during a pause, which so costs only what the GPU lost.
        occupied = zeroed(busy) + zeroed(untimed)
        pauses = np.minimum(pauses, np.maximum(occupied - peers.typical(occupied), 0))

    typical_busy = peers.typical(busy)
    slowest = np.fmax.reduce(busy, -1)
    step = median(wall)
    if np.isnan(step).any():
        step = np.where(step > 0, step, np.fmax(median(timed), slowest))
    straggling = zeroed(slowest - np.fmax.reduce(typical_busy, -1))
    job_units = np.nan_to_num(mean(units, -1), nan=1) if isinstance(units, np.ndarray) else 1.0

    fold = _Fold(block, step, roster.mostly_on_gpu)
    gaps = {WORK: fold.gap(work, peer_work, peer_work)}
    if input_places:
        gaps[INPUT] = fold.gap(data, peer_data, peer_busy)
    if not roster.places("wait"):
        # A section that holds a collective evens out the totals, so each is also looked at alone.
        for place in work_places[:_MOST_SECTIONS_APART] if len(work_places) > 1 else ():
            own = shared[:, place] / share
            gaps[Aspect("section", place)] = fold.gap(own, peers.others(own), peer_work)
    elif not np.isnan(untimed).all():
        peer_untimed = peers.others(untimed / share)
        gaps[UNTIMED] = fold.gap(untimed / share, peer_untimed, peer_busy + peer_untimed)

    last = fold.starts
    return Samples(
        gaps=gaps,
        sections=fold.mean(np.concatenate([seconds, pauses[:, None], untimed[:, None]], 1)),
        working=fold.mean(working),
        per_unit=fold.mean(working / units),
        load=np.log(load[last] / (peers.others(load[last]) if has_units else peer_work[last])),
        overload=fold.mean(np.max(share, -1)) if has_units else unknown(len(last)),
        step=fold.mean(step),
        smooth_step=fold.mean(np.fmax(step - straggling, step / 100) / job_units),
        busy=fold.mean(mean(typical_busy, -1) / job_units),
        seconds_each=fold.seconds_each,
        has_units=has_units,
    )


def _total(seconds: Floats) -> Floats:
    """Over the sections, and unknown if none ran."""
    return np.where(np.isnan(seconds).all(1), np.float32(np.nan), zeroed(seconds).sum(1))


def _shared(seconds: Floats, peers: Peers) -> Floats:
    """Make totals comparable: leave out what one rank alone ran, and fill in what some lack."""
    missing = np.isnan(seconds)
    if not missing.any():
        return seconds
    theirs = peers.others(seconds)
    ran_alone = ~missing & np.isnan(theirs)
    silent = missing.all(1, keepdims=True)
    dropped = ~np.isnan(peers.typical(np.where(ran_alone, seconds, np.nan))) | silent
    return np.where(dropped, np.float32(np.nan), np.where(missing, theirs, seconds))


class _Fold:
    def __init__(self, block: Block, step: Floats, on_gpu: bool) -> None:
        steps = count = len(step)
        self.seconds_each: float | None = None
        # A GPU's steps are real ones even where only their sections say how long they took.
        if (block.wall >= 0 if on_gpu else block.wall > 0).any():
            elapsed = float(zeroed(step).sum()) * block.stride
            count = min(max(round(elapsed / SAMPLE_SECONDS), 1), steps, _MOST_SAMPLES)
            self.seconds_each = elapsed / count
        else:
            count = min(
                steps, _MOST_SAMPLES if (block.wall == UNMEASURED).any() else _UNMARKED_SAMPLES
            )
        self.starts = np.arange(count) * steps // count
        self._is_needed = count < steps

    def mean(self, values: Floats) -> Floats:
        """A section that ran on some of the steps counts as 0 on the others."""
        if not self._is_needed:
            return values.astype(np.float32, copy=False)
        known = values == values
        steps = known.any(1, keepdims=True) if values.ndim == 3 else known
        count = np.add.reduceat(steps, self.starts, dtype=np.float32)
        average = np.add.reduceat(zeroed(values), self.starts, dtype=np.float32) / count
        return np.where(np.logical_or.reduceat(known, self.starts), average, np.float32(np.nan))

    def gap(self, own: Floats, theirs: Floats, whole: Floats) -> Floats:
        """By how much the excess of `own` over `theirs` lengthens `whole`."""
        excess = own - theirs
        ratio = self.mean(excess) / self.mean(np.where(excess == excess, whole, np.nan))
        gap: Floats = np.log1p(np.clip(ratio, -0.999, 1e6))
        return gap
