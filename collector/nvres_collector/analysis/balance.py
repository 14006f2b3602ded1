"""Time lost to how work is shared out, between stages or from step to step. Nobody is to blame."""

from dataclasses import dataclass

import numpy as np

from nvres_collector.analysis.arrays import MAD_TO_SD, Flags, Ints, mean, median, spread_out, usual
from nvres_collector.analysis.outliers import FEWEST
from nvres_collector.analysis.standing import Standing
from nvres_collector.analysis.window import GC, RECENT

_HEAVIER = {False: 0.10, True: 0.06}
_VARIATION = {False: 0.045, True: 0.035}
_OVERLOAD = {False: 0.08, True: 0.05}
_COST = {False: 0.03, True: 0.015}
_CPU_NOISE_SECONDS = {False: 0.005, True: 0.003}
"""Each to be found, and to stay found."""
_EQUAL_WORK = 0.005
_SURELY = 6
_RANKS_SAMPLED = 128


@dataclass
class Imbalance:
    seconds: dict[str | None, float]
    """Each stage's working time, the heaviest first."""
    heavier: float
    """Than the mean of the other stages."""
    excess: float
    """Over what each stage would take if they were even."""
    columns: Ints
    """Of the heaviest."""


@dataclass
class Unevenness:
    variation: float
    """Of a rank's working time from step to step, beyond what its peers share."""
    overload: float | None
    """How much more work the busiest rank is given."""
    has_equal_work: bool
    """The job reports its work, and it is the same on all peers."""
    pauses: float
    """Seconds a step that the job waits for somebody's garbage collection."""
    excess: float


def find_imbalance(standing: Standing, innocent: Flags, held: bool) -> Imbalance | None:
    working, seats = standing.window.working, standing.seats
    if len(standing.peers.groups) < 2 or len(working) < FEWEST:
        return None
    typical = median(working, 0)
    stages: dict[str | None, Ints] = {}
    for group in standing.peers.groups:
        seat, columns = seats[group[0]], group[innocent[group] & (typical[group] > 0)]
        if not seat.group_refused and len(columns) > len(stages.get(seat.group, ())):
            stages[seat.group] = columns
    if len(stages) < 2 or len({seats[columns[0]].on_gpu for columns in stages.values()}) > 1:
        return None
    seconds = {name: float(median(typical[columns])) for name, columns in stages.items()}
    seconds = dict(sorted(seconds.items(), key=lambda item: -item[1]))
    (heaviest, *others), most = seconds, max(seconds.values())
    rest = sum(seconds[name] for name in others) / len(others)
    if most / rest - 1 < _HEAVIER[held]:
        return None
    if not held:
        theirs = np.concatenate([stages[name] for name in others])
        ratios = np.log(mean(working[:, stages[heaviest]], 1) / mean(working[:, theirs], 1))
        error = np.sqrt(mean((ratios - mean(ratios)) ** 2) / ((ratios == ratios).sum() - 1))
        if not np.log(most / rest) - np.log1p(_HEAVIER[True]) > _SURELY * error:
            return None
    even = sum(seconds.values()) / len(seconds)
    return Imbalance(seconds, most / rest - 1, most - even, stages[heaviest])


def find_unevenness(standing: Standing, innocent: Flags, held: bool) -> Unevenness | None:
    window, peers = standing.window, standing.peers
    # In a small group, a culprit's swings show in the others' gaps too.
    unswayed = (peers.sizes > 3) | ~np.isin(peers.group_of, peers.group_of[~innocent])
    columns = np.flatnonzero(innocent & unswayed & (peers.sizes > 1))
    if len(window.load) < RECENT * 3 // 4 or not len(columns):
        return None
    sampled = spread_out(columns, _RANKS_SAMPLED)
    # A gap is the difference of two times, and the fewer the peers, the noisier the second.
    changes = np.abs(np.diff(window.load[:, sampled], axis=0))
    changes /= np.sqrt(2 + 2.6 / (peers.sizes[sampled] - 1))
    variation = float(np.nan_to_num(median(changes.ravel()))) * MAD_TO_SD
    doubt = 0 if held else 4 / np.sqrt((changes == changes).sum())
    overload = float(median(window.overload)) - 1
    collecting = window.sections[:, GC, columns]
    pauses = float(np.fmax(usual(np.fmax.reduce(collecting, 1) - mean(collecting, 1)), 0))
    step = window.step_seconds() or np.inf
    has_cause = overload > _OVERLOAD[held] or pauses / step > 2 * _COST[held]
    if not (has_cause or variation * (1 - doubt) > _VARIATION[held]):
        return None
    over_peers = window.working[:, columns] * -np.expm1(-window.load[-RECENT:, columns])
    excess = float(np.fmax(median(np.fmax.reduce(over_peers, 1) - mean(over_peers, 1)), pauses))
    if not excess / step > _COST[held]:
        return None
    on_gpu = standing.seats[columns[0]].on_gpu
    if not (has_cause or on_gpu or excess > _CPU_NOISE_SECONDS[held]):
        return None
    more = overload if overload > 0 else None
    return Unevenness(variation, more, overload < _EQUAL_WORK, pauses, excess)
