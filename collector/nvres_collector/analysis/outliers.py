"""Which ranks are slower than their peers by more than chance allows."""

from math import log
from statistics import NormalDist

import numpy as np

from nvres_collector.analysis.arrays import Flags, Floats, Ints, median, spread_out
from nvres_collector.analysis.noise import Noise, measure, surprise, widened
from nvres_collector.analysis.peers import Peers

TOLERATED = log(1.05)
"""A steady gap up to this is no finding."""
SPANS = (8, 10, 14, 20, 28, 40, 64)
"""Each test looks at the latest so many samples: few for a large gap, many for a small one."""
FEWEST, WINDOW = SPANS[0], SPANS[-1]
LARGEST = log(2)
"""A sample that is slower still counts as this, in the means that decide."""

_CHANCE = 5e-7
"""That a healthy job passes a test on one sample. It is shared out among the ranks."""
_CLEARLY = 2.5
"""Standard errors by which a gap must exceed what is tolerated."""
_LOWEST_HIT_RATE = 0.025
_PEERS_SAMPLED = 64


def spans(values: Floats) -> tuple[Floats, Floats, Floats]:
    """The count, mean and variance of each column over each of `SPANS`."""
    known = values == values
    filled = np.where(known, values, 0)
    within = np.arange(len(values), 0, -1) <= np.array(SPANS)[:, None]
    count, total, squares = np.einsum(
        "sw,kwr->ksr", within.astype(np.float32), np.stack([known, filled, filled * filled])
    )
    mean = total / count
    return count, mean, np.maximum(squares - total * mean, 0) / (count - 1)


def find(gaps: Floats, habits: Floats, columns: Ints, peers: Peers) -> Ints:
    """Those of `columns` that are slow. `habits` holds each rank's gap before the window."""
    count, mean, variance = spans(np.clip(gaps[:, columns], -LARGEST, LARGEST))
    clearly = (count >= FEWEST) & (mean - TOLERATED > _CLEARLY * np.sqrt(variance / count))
    plausible = clearly.any(0)
    columns, clearly = columns[plausible], clearly[:, plausible]
    slow = np.zeros(len(columns), bool)
    chance = _CHANCE / gaps.shape[1]
    for number in set(peers.group_of[columns].tolist()):
        here = peers.group_of[columns] == number
        sampled = spread_out(peers.groups[number], _PEERS_SAMPLED)
        group, own = gaps[:, sampled], gaps[:, columns[here]]
        noise = measure(group)
        habit = np.clip(habits[columns[here]], 0, TOLERATED)
        steadily = _steadily_slow(own - habit, group, noise, chance)
        often = _often_slow(own, clearly[:, here], group, noise, chance)
        slow[here] = (clearly[:, here] & steadily).any(0) | often
    return columns[slow]


def _steadily_slow(own: Floats, group: Floats, noise: Noise, chance: float) -> Flags:
    """By span: is the mean gap beyond the noise? This finds a small gap in a noisy job."""
    count, mean, _ = spans(noise.clipped(own))
    group_count, group_mean, group_variance = spans(noise.clipped(group))
    degrees = np.maximum(group_count - 1, 0)
    pooled = np.nansum(group_variance * degrees, -1) / degrees.sum(-1)
    # The larger of the span's and the window's, in case the job has just become noisier.
    variance = np.fmax(pooled, pooled[-1])[:, None] * noise.persistence
    members = group.shape[1]
    threshold = widened(-NormalDist().inv_cdf(chance), degrees[-1].sum() * (1 - 1 / members))
    skew = np.fmax(median(group_mean[-1], low=True), 0)
    beyond: Flags = mean - skew > threshold * np.sqrt(variance / count)
    return beyond


def _often_slow(own: Floats, clearly: Flags, group: Floats, noise: Noise, chance: float) -> Flags:
    """Is it far behind more often than its peers? This is quick, and finds intermittence."""
    level = TOLERATED + 2 * noise.sd
    slow = np.zeros(own.shape[1], bool)
    if not ((own > level).sum(0) >= FEWEST).any():
        return slow
    count, rate, _ = spans(np.where(own == own, own > level, own))
    hits = np.rint(count * rate)
    _, group_rate, _ = spans(np.where(group == group, group > level, group))
    # The better half, as the others may be slow too; doubled, as that half was chosen.
    better = np.sort(group_rate)[:, : (group.shape[1] + 1) // 2]
    usual = np.nan_to_num(np.fmax(2 * better.mean(-1), median(group_rate, low=True)))
    usual = np.clip(np.maximum(usual, usual[-1]) + _LOWEST_HIT_RATE, 0, 0.9)
    # Noise that persists matters only as far as it can reach the level.
    needed = -log(chance) * (1 + (noise.persistence - 1) * min(1, noise.sd / TOLERATED) ** 2)
    for span, place in np.argwhere(clearly & (hits >= FEWEST)).tolist():
        if not slow[place]:
            found = surprise(int(hits[span, place]), int(count[span, place]), float(usual[span]))
            slow[place] = found > needed
    return slow
