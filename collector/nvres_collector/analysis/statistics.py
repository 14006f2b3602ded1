"""Tells a rank that is slower than its peers from one that only seems so by chance.

NaN is unknown, and an array's last axis has one column for each rank. A gap is the logarithm of a
rank's time over its peers', and a sample is one step, or the mean of several quick ones.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from math import lgamma, log
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.intp]
Flags = NDArray[np.bool_]

MAD_TO_SD = 1.4826

_RECOVERED = log(1.035)
_SURELY = 4
"""Standard errors by which a gap must have shrunk."""
_USUAL_SAMPLES, _USUAL_DOUBT = 256, 32
"""A rank's usual gap is a mean over so many samples, and starts as if from so many zeros."""

TOLERATED = log(1.05)
"""A steady gap up to this is no finding."""
SPANS = (8, 10, 14, 20, 28, 40, 64)
"""Each test looks at the latest so many samples: few for a large gap, many for a small one."""
FEWEST, WINDOW = SPANS[0], SPANS[-1]
LARGEST = log(2)
"""A sample that is slower still counts as this, in the means that decide."""

_CHANCE = 5e-7
"""The chance that one sample names a rank of a healthy job. It is shared among the ranks."""
_CLEARLY = 2.5
"""Standard errors by which a gap must exceed what is tolerated."""
_LOWEST_HIT_RATE = 0.025
_PEERS_SAMPLED = 64

_LEAST_NOISE = 0.002
_CLIP = 2.5
"""In standard deviations. No single sample counts for more."""


def unknown(*shape: int) -> Floats:
    return np.full(shape, np.nan, np.float32)


def zeroed(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0, values)


def pick(ordered: Floats, places: Ints) -> Floats:
    """The value at a given place in each row. It keeps the last axis."""
    rows = ordered.reshape(-1, ordered.shape[-1])
    within = np.minimum(np.maximum(places.ravel(), 0), rows.shape[1] - 1)
    picked: Floats = rows[np.arange(len(rows)), within].reshape(places.shape)
    return picked


def median(values: Floats, axis: int = -1, *, low: bool = False) -> Floats:
    """Leaves out NaN. `low` takes the lower of two middle values, so a pair gives its best."""
    last = values.swapaxes(axis, -1) if values.ndim == 2 else np.moveaxis(values, axis, -1)
    if not last.shape[-1]:
        return unknown(*last.shape[:-1])
    ordered = last.copy()
    ordered.sort()
    count = (ordered == ordered).sum(-1, keepdims=True)
    lower = pick(ordered, (count - 1) // 2)
    return (lower if low else (lower + pick(ordered, count // 2)) / 2)[..., 0]


def mean(values: Floats, axis: int = 0) -> Floats:
    """Leaves out NaN."""
    known = values == values
    average: Floats = np.where(known, values, 0).sum(axis) / known.sum(axis, dtype=np.float32)
    return average


def usual(values: Floats) -> Floats:
    """The mean down the first axis without the largest value, which may be a spike."""
    count = (values == values).sum(0, dtype=np.float32)
    filled = zeroed(values)
    spike = np.where(count > 2, np.fmax.reduce(values, 0, initial=-np.inf), 0)
    average: Floats = (filled.sum(0, dtype=np.float64) - spike) / np.where(
        count > 2, count - 1, count
    )
    return average


def spread_out(columns: Ints, most: int) -> Ints:
    """At most so many of the columns, evenly spaced."""
    return columns[:: -(-len(columns) // most) or 1]


def shifted(window: Floats, new: Floats, length: int) -> Floats:
    """The window with new rows at its end, and no longer than `length`."""
    return np.concatenate([window[max(0, len(window) + len(new) - length) :], new[-length:]])


def moved(values: NDArray[Any], origins: Ints, fill: float = np.nan) -> NDArray[Any]:
    """Column n is the old column `origins[n]`, or blank where that is -1."""
    blank = np.full((*values.shape[:-1], 1), fill, values.dtype)
    return np.concatenate([values, blank], -1).take(origins, -1)


def places_among(owners: Ints) -> tuple[Ints, Ints]:
    """For each item, how many of its owner's come before it, and how many its owner has."""
    order = np.argsort(owners, kind="stable")
    _, starts, counts = np.unique(owners[order], return_index=True, return_counts=True)
    place, count = np.empty((2, len(owners)), np.intp)
    place[order] = np.arange(len(owners)) - np.repeat(starts, counts)
    count[order] = np.repeat(counts, counts)
    return place, count


def known(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


class PeerGroups:
    """Peers are ranks that do the same work, timed on the same clock."""

    def __init__(self, keys: Iterable[Hashable | None]) -> None:
        """Columns with equal keys are peers. None has no peers."""
        members: dict[Hashable, list[int]] = defaultdict(list)
        for column, key in enumerate(keys):
            members[column if key is None else (key,)].append(column)
        self.groups: list[Ints] = [np.array(columns) for columns in members.values()]
        self.group_of: Ints = np.empty(sum(map(len, self.groups)), np.intp)
        by_size: dict[int, list[Ints]] = defaultdict(list)
        for number, columns in enumerate(self.groups):
            self.group_of[columns] = number
            by_size[len(columns)].append(columns)
        self.sizes: Ints = np.bincount(self.group_of)[self.group_of]
        """The size of each column's group."""
        self._stacks = [np.stack(groups) for groups in by_size.values()]

    def of(self, column: int) -> Ints:
        """The columns of its group, itself included."""
        return self.groups[int(self.group_of[column])]

    def others(self, values: Floats) -> Floats:
        """For each rank, the median of its peers. Leaving it out lets a pair be compared."""
        result = unknown(*values.shape)
        for stack in self._stacks:
            if stack.shape[1] > 1:
                result[..., stack] = _median_of_others(values.take(stack, -1))
        return result

    def typical(self, values: Floats) -> Floats:
        """For each rank, the lower median of its whole group."""
        result = unknown(*values.shape)
        for stack in self._stacks:
            result[..., stack] = median(values.take(stack, -1), low=True)[..., None]
        return result


def _median_of_others(values: Floats) -> Floats:
    ordered = np.sort(values)
    known = values == values
    count = known.sum(-1, keepdims=True)

    def without_own(place: Ints) -> Floats:
        here = pick(ordered, place)
        return np.where(values <= here, pick(ordered, place + 1), here)

    middle = (without_own((count - 2) // 2) + without_own((count - 1) // 2)) / 2
    if known.all():
        return middle
    whole = (pick(ordered, (count - 1) // 2) + pick(ordered, count // 2)) / 2
    return np.where(known, middle, whole)


class OutlierTracker:
    """Recent gaps, and the ranks that they name as slow. Once named, a rank needs less to stay."""

    def __init__(self, ranks: int) -> None:
        self.gaps = unknown(0, ranks)
        self.named_for: Ints = np.zeros(ranks, np.intp)
        """For how many samples each rank has been named, or 0."""
        self.usual_gaps: Floats = np.zeros(ranks, np.float32)
        """Each rank's mean gap before the window."""
        self._level, self._sd = unknown(2, ranks)
        self._folded = 0

    def move(self, origins: Ints) -> None:
        self.gaps, self.usual_gaps = moved(self.gaps, origins), moved(self.usual_gaps, origins, 0)
        self._level, self._sd = moved(self._level, origins), moved(self._sd, origins)
        self.named_for = moved(self.named_for, origins, 0)

    def named(self) -> Ints:
        return np.flatnonzero(self.named_for)

    def update(self, gaps: Floats, peers: PeerGroups, eligible: Flags) -> None:
        self._fold_into_usual(self.gaps[: max(0, len(self.gaps) + len(gaps) - WINDOW)])
        self.gaps = shifted(self.gaps, gaps, WINDOW)
        if len(named := self.named()):
            self.named_for[named] += len(gaps)
            self._release(named)
        latest = self.gaps[-max(FEWEST, len(gaps)) :]
        behind = np.flatnonzero(
            ((latest > TOLERATED).sum(0) > 1) & (self.named_for == 0) & eligible
        )
        if len(behind) and len(new := _find_slow(self.gaps, self.usual_gaps, behind, peers)):
            self.named_for[new] = 1
            self._note_level(new)
            self._release(new)

    def since_onset(self, columns: Ints) -> Floats:
        """These ranks' gaps since each most likely became slow, and unknown before."""
        gaps = self.gaps[:, columns]
        backwards = np.clip(gaps[::-1], -LARGEST, LARGEST)
        count = np.cumsum(backwards == backwards, 0)
        evidence = np.cumsum(zeroed(backwards), 0) / np.sqrt(count)
        length = np.where(count >= FEWEST, evidence, -np.inf).argmax(0) + 1
        length = np.maximum(length, np.minimum(self.named_for[columns], 2 * FEWEST))
        return np.where(np.arange(len(gaps), 0, -1)[:, None] <= length, gaps, np.float32(np.nan))

    def _fold_into_usual(self, old: Floats) -> None:
        for gaps in np.clip(old, -LARGEST, LARGEST):
            self._folded += 1
            weight = 1 / min(self._folded + _USUAL_DOUBT, _USUAL_SAMPLES)
            self.usual_gaps += zeroed(gaps - self.usual_gaps) * weight

    def _note_level(self, columns: Ints) -> None:
        _, mean, variance = _over_spans(np.clip(self.since_onset(columns), -LARGEST, LARGEST))
        self._level[columns], self._sd[columns] = mean[-1], np.sqrt(variance[-1])

    def _release(self, columns: Ints) -> None:
        """Clear the ranks that have recovered. A noisy or intermittent one must show it longer."""
        count, mean, _ = _over_spans(np.clip(self.gaps[:, columns], -LARGEST, LARGEST))
        shrunk = (self._level[columns] - mean) * np.sqrt(count) > _SURELY * self._sd[columns]
        shrunk[-1] |= self.named_for[columns] > WINDOW
        since_named = np.array(SPANS)[:, None] <= self.named_for[columns] + FEWEST
        recovered = since_named & shrunk & (mean < _RECOVERED) & (count >= FEWEST)
        for place in np.flatnonzero(recovered.any(0) | (count[-1] == 0)):
            # Its slow samples would name it again.
            self.gaps[: -SPANS[recovered[:, place].argmax()], columns[place]] = np.nan
            self.named_for[columns[place]] = self.usual_gaps[columns[place]] = 0


@dataclass
class _Noise:
    """How much the members of a group differ by chance."""

    sd: float
    """The standard deviation of one sample's gap, leaving spikes aside."""
    persistence: float
    """How many samples in a row are worth one independent one."""

    def clipped(self, gaps: Floats) -> Floats:
        return np.clip(gaps, -_CLIP * self.sd, _CLIP * self.sd)


def _over_spans(values: Floats) -> tuple[Floats, Floats, Floats]:
    """The count, mean and variance of each column over each of `SPANS`."""
    known = values == values
    filled = np.where(known, values, 0)
    within = np.arange(len(values), 0, -1) <= np.array(SPANS)[:, None]
    count, total, squares = np.einsum(
        "sw,kwr->ksr", within.astype(np.float32), np.stack([known, filled, filled * filled])
    )
    mean = total / count
    return count, mean, np.maximum(squares - total * mean, 0) / (count - 1)


def _find_slow(gaps: Floats, usual_gaps: Floats, columns: Ints, peers: PeerGroups) -> Ints:
    """Those of `columns` that are slow. `usual_gaps` holds each rank's gap before the window."""
    count, mean, variance = _over_spans(np.clip(gaps[:, columns], -LARGEST, LARGEST))
    clearly = (count >= FEWEST) & (mean - TOLERATED > _CLEARLY * np.sqrt(variance / count))
    plausible = clearly.any(0)
    columns, clearly = columns[plausible], clearly[:, plausible]
    slow = np.zeros(len(columns), bool)
    chance = _CHANCE / gaps.shape[1]
    for number in set(peers.group_of[columns].tolist()):
        here = peers.group_of[columns] == number
        sampled = spread_out(peers.groups[number], _PEERS_SAMPLED)
        group, own = gaps[:, sampled], gaps[:, columns[here]]
        noise = _measure_noise(group)
        usual_gap = np.clip(usual_gaps[columns[here]], 0, TOLERATED)
        steadily = _steadily_slow(own - usual_gap, group, noise, chance)
        often = _often_slow(own, clearly[:, here], group, noise, chance)
        slow[here] = (clearly[:, here] & steadily).any(0) | often
    return columns[slow]


def _steadily_slow(own: Floats, group: Floats, noise: _Noise, chance: float) -> Flags:
    """By span: is the mean gap beyond the noise? This finds a small gap in a noisy job."""
    count, mean, _ = _over_spans(noise.clipped(own))
    group_count, group_mean, group_variance = _over_spans(noise.clipped(group))
    degrees = np.maximum(group_count - 1, 0)
    pooled = np.nansum(group_variance * degrees, -1) / degrees.sum(-1)
    # The larger of the span's and the window's, in case the job has just become noisier.
    variance = np.fmax(pooled, pooled[-1])[:, None] * noise.persistence
    members = group.shape[1]
    threshold = student_threshold(
        -NormalDist().inv_cdf(chance), degrees[-1].sum() * (1 - 1 / members)
    )
    skew = np.fmax(median(group_mean[-1], low=True), 0)
    beyond: Flags = mean - skew > threshold * np.sqrt(variance / count)
    return beyond


def _often_slow(own: Floats, clearly: Flags, group: Floats, noise: _Noise, chance: float) -> Flags:
    """Is it far behind more often than its peers? This is quick, and finds intermittence."""
    level = TOLERATED + 2 * noise.sd
    slow = np.zeros(own.shape[1], bool)
    if not ((own > level).sum(0) >= FEWEST).any():
        return slow
    count, rate, _ = _over_spans(np.where(own == own, own > level, own))
    hits = np.rint(count * rate)
    _, group_rate, _ = _over_spans(np.where(group == group, group > level, group))
    # The better half, as the others may be slow too; doubled, as that half was chosen.
    better = np.sort(group_rate)[:, : (group.shape[1] + 1) // 2]
    usual = np.nan_to_num(np.fmax(2 * better.mean(-1), median(group_rate, low=True)))
    usual = np.clip(np.maximum(usual, usual[-1]) + _LOWEST_HIT_RATE, 0, 0.9)
    # Noise that persists matters only as far as it can reach the level.
    needed = -log(chance) * (1 + (noise.persistence - 1) * min(1, noise.sd / TOLERATED) ** 2)
    for span, place in np.argwhere(clearly & (hits >= FEWEST)).tolist():
        if not slow[place]:
            found = _surprise(int(hits[span, place]), int(count[span, place]), float(usual[span]))
            slow[place] = found > needed
    return slow


def _measure_noise(gaps: Floats) -> _Noise:
    """Goes by how each rank varies about its own level, so a slow rank is not taken for noise."""
    deviation = gaps - median(gaps, 0)
    about_level = median(median(np.abs(deviation), 0)) * MAD_TO_SD
    # A level that has just shifted inflates the first estimate, and intermittence this one.
    step_to_step = median(median(np.abs(np.diff(gaps, axis=0)), 0)) * MAD_TO_SD / 2**0.5
    sd = float(np.fmax(np.fmin(about_level, 1.5 * step_to_step), _LEAST_NOISE))

    calm = np.where(np.abs(deviation) <= 3 * sd, deviation, np.nan)
    count = (calm == calm).sum()
    calm = zeroed(calm - mean(calm))
    correlation = (calm[1:] * calm[:-1]).sum() / ((calm * calm).sum() + 1e-12)
    correlation = min(max(correlation - (count + 1) ** -0.5, 0), 0.8)
    return _Noise(sd, float((1 + correlation) / (1 - correlation)))


def student_threshold(z: float, degrees: Floats) -> Floats:
    """Student's counterpart of a normal threshold, for noise estimated from few samples."""
    degrees = np.maximum(degrees, 2)
    t: Floats = np.sqrt(degrees * np.expm1(z * z / (degrees - 0.5)))
    return t


def _surprise(hits: int, trials: int, rate: float) -> float:
    """Minus the logarithm of the chance of at least so many hits, slightly understated."""
    if hits <= trials * rate + 1:
        return 0
    ways = lgamma(trials + 1) - lgamma(hits + 1) - lgamma(trials - hits + 1)
    next_over_this = (trials - hits) / (hits + 1) * rate / (1 - rate)
    return log(1 - next_over_this) - ways - hits * log(rate) - (trials - hits) * log(1 - rate)
