"""What changed between two runs' steps, beyond the noise of the runs themselves.

Each figure is a mean over blocks of steps, and each change is put to Welch's test on those blocks.
As JSON this is a public format: add fields, never change them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from msgspec.structs import asdict

from nvres.wire.views import View
from nvres_collector.analysis.run_blocks import OUTSIDE, RunBlocks
from nvres_collector.analysis.statistics import (
    Flags,
    Floats,
    mean,
    median,
    student_threshold,
)

_CHANCE = 0.01
"""Of a false change of the step. The sections share as much again, and so do the ranks."""
_CHANCE_OF_FALSE_PASS = 0.05
_LEAST_CHANGE = 0.01
"""As a share of the step. Runs differ by this much for reasons that neither shows by itself."""
_UNLIKE_PEERS = 1.05
_MOST_CORRELATION = 0.8
_LEAST_BLOCKS = 3

Verdict = Literal["slower", "faster", "same"]


class Change(View, frozen=True, kw_only=True):
    """In seconds a step."""

    first: float
    second: float
    noise: float | None
    """A difference up to this may be chance. None if too few blocks have the figure."""
    verdict: Verdict


class SectionChange(Change, frozen=True, kw_only=True):
    """The mean over the ranks that run the section. It is 0 in a run that lacks it."""

    name: str
    kind: str


class RankChange(Change, frozen=True, kw_only=True):
    """Ranks whose work changed unlike that of the others. The figures are the first one's."""

    ranks: tuple[int, ...]
    """The one that changed most comes first."""
    hosts: tuple[str, ...]
    """Theirs in the second run."""
    section: str


class Gate(View, frozen=True, kw_only=True):
    percent: float
    result: Literal["passed", "failed", "unknown"]
    why: str


@dataclass(frozen=True)
class _Difference:
    first: Floats
    second: Floats
    error: Floats
    degrees: Floats

    @classmethod
    def of(cls, first: Floats, second: Floats) -> "_Difference":
        (before, v1, n1), (after, v2, n2) = _estimate(first), _estimate(second)
        with np.errstate(all="ignore"):
            degrees = (v1 + v2) ** 2 / (v1**2 / (n1 - 1) + v2**2 / (n2 - 1))
        return cls(before, after, np.sqrt(v1 + v2), np.nan_to_num(degrees))

    @property
    def size(self) -> Floats:
        return self.second - self.first

    def noise(self, chance: float) -> Floats:
        """The size that chance exceeds so often, in one direction or the other."""
        return self.error * student_threshold(-NormalDist().inv_cdf(chance / 2), self.degrees)

    def change(self, chance: float, least: float) -> Change:
        size, noise = float(self.size), float(self.noise(chance))
        is_changed = abs(size) > noise and abs(size) >= least
        return Change(
            first=float(self.first),
            second=float(self.second),
            noise=None if np.isnan(noise) else noise,
            verdict=("slower" if size > 0 else "faster") if is_changed else "same",
        )


def _estimate(blocks: Floats) -> tuple[Floats, Floats, Floats]:
    """The mean, its variance, and the number of blocks."""
    count, centre = (~np.isnan(blocks)).sum(-1).astype(float), mean(blocks, -1)
    gaps = np.nan_to_num(blocks - centre[..., None])
    squares = (gaps**2).sum(-1)
    # Where a run drifts even the blocks are alike, and they count as fewer. So few of them
    # understate that by about one over their number.
    with np.errstate(all="ignore"):
        alike = (gaps[..., 1:] * gaps[..., :-1]).sum(-1) / squares + 1 / count
        alike = np.nan_to_num(alike).clip(0, _MOST_CORRELATION)
        variance = squares / (count - 1) / count * (1 + alike) / (1 - alike)
    return centre, np.where(count >= _LEAST_BLOCKS, variance, np.nan), count


def _least(first: RunBlocks) -> float:
    return _LEAST_CHANGE * float(first.step.mean())


def step_changes(first: RunBlocks, second: RunBlocks) -> tuple[Change, Change]:
    """Without pauses, and with them."""
    step = _Difference.of(first.step, second.step)
    whole = _Difference.of(first.with_pauses, second.with_pauses)
    return step.change(_CHANCE, _least(first)), whole.change(_CHANCE, _least(first))


def section_changes(first: RunBlocks, second: RunBlocks) -> Iterator[SectionChange]:
    def blocks(run: RunBlocks, name: str) -> Floats:
        return mean(run.sections[name]) if name in run.sections else np.zeros(len(run.step))

    kinds = first.kinds | second.kinds
    names = sorted(first.sections | second.sections, key=lambda name: name == OUTSIDE)
    for name in names:
        difference = _Difference.of(blocks(first, name), blocks(second, name))
        change = difference.change(_CHANCE / len(names), _least(first))
        yield SectionChange(name=name, kind=kinds[name], **asdict(change))


def rank_changes(
    first: RunBlocks, second: RunBlocks, hosts: Mapping[int, str]
) -> Iterator[RankChange]:
    """One slow rank of many hardly moves a section's mean, and its peers only show as waiting."""
    shared = (name for name in second.sections if name in first.sections)
    names = [name for name in shared if second.kinds[name] != "wait"]
    are_same_ranks, least = np.array_equal(first.ranks, second.ranks), _least(first)
    for name in names:
        before, after = first.sections[name], second.sections[name]
        usual_before, usual_after = median(before, 0), median(after, 0)
        if not are_same_ranks:  # Numbers match no longer, so each is held against the slowest.
            slowest = before[np.nanargmax(mean(before, -1))]
            before = np.broadcast_to(slowest, (len(after), len(slowest)))
        own, usual = _Difference.of(before, after), _Difference.of(usual_before, usual_after)
        # What all ranks share in a block is no noise of this one's.
        apart = _Difference.of(before - usual_before, after - usual_after)
        noise = apart.noise(_CHANCE / (len(names) * len(after)))
        growth = _growth(own, least) / _growth(usual, least)
        signs: dict[Verdict, int] = {"slower": 1, "faster": -1} if are_same_ranks else {"slower": 1}
        for verdict, sign in signs.items():
            is_clear = sign * apart.size > np.maximum(noise, least)
            is_unlike: Flags = (sign * own.size > least) & (growth**sign > _UNLIKE_PEERS)
            if len(found := np.flatnonzero(is_clear & is_unlike)):
                found = found[np.argsort(-sign * own.size[found], kind="stable")]
                ranks = tuple(second.ranks[found].tolist())
                yield RankChange(
                    ranks=ranks,
                    hosts=tuple(sorted({hosts[rank] for rank in ranks if rank in hosts})),
                    section=name,
                    first=float(own.first[found[0]]),
                    second=float(own.second[found[0]]),
                    noise=float(noise[found[0]]),
                    verdict=verdict,
                )


def _growth(difference: _Difference, least: float) -> Floats:
    """A section that took next to no time has no meaningful factor."""
    return (difference.second + least / 10) / (difference.first + least / 10)


def gate(first: RunBlocks, second: RunBlocks, percent: float) -> Gate:
    """It fails for a step that is surely slower, and passes only if the noise can't hide one."""
    limit = percent / 100
    step = _Difference.of(first.step, second.step)
    whole = _Difference.of(first.with_pauses, second.with_pauses)
    for difference, name in ((step, "step"), (whole, "step with its pauses")):
        share, noise = _shares(difference, _CHANCE)
        if share > max(limit, noise):
            why = f"the second run's {name} is {share:.1%} slower, which is more than {percent:g}%"
            return Gate(percent=percent, result="failed", why=why)
    (share, noise), doubt = _shares(step, _CHANCE), _shares(step, 2 * _CHANCE_OF_FALSE_PASS)[1]
    # Close to the limit no run is quiet enough to be sure, so there a precise figure decides.
    if share + doubt <= limit or (share <= limit and noise <= max(limit / 2, _LEAST_CHANGE)):
        why = f"the step changed by {share:+.1%}, and the limit is +{percent:g}%"
        if (paused := _shares(whole, _CHANCE)[0]) > limit:
            why += f"; with pauses it is {paused:+.1%}, but those are too few; run more steps"
            return Gate(percent=percent, result="unknown", why=why)
        return Gate(percent=percent, result="passed", why=why)
    why = (
        f"the runs are too noisy: the step changed by {share:+.1%} ± {noise:.1%}, and the limit "
        f"is +{percent:g}%; run more steps, or on quieter hosts"
    )
    return Gate(percent=percent, result="unknown", why=why)


def _shares(difference: _Difference, chance: float) -> tuple[float, float]:
    size, noise = difference.size, difference.noise(chance)
    return float(size / difference.first), float(noise / difference.first)
