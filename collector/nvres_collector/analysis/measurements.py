"""All that has been measured of a job, and the ranks that it shows to be slow."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nvres_collector.analysis.alignment import StepBlock
from nvres_collector.analysis.comparison import (
    INPUT,
    LIKE_STAGES,
    OUTSIDE,
    OWN_PAST,
    UNTIMED,
    WORK,
    Aspect,
    Baseline,
    SampleBlock,
    StepProfile,
    Trend,
    Window,
    compare,
)
from nvres_collector.analysis.intake import UNMEASURED
from nvres_collector.analysis.job_layout import JobLayout
from nvres_collector.analysis.shared_losses import SharedLosses
from nvres_collector.analysis.stages import slower_than_like_stages
from nvres_collector.analysis.statistics import (
    TOLERATED,
    Floats,
    Ints,
    OutlierTracker,
    PeerGroups,
    known,
    mean,
    median,
    unknown,
    usual,
    zeroed,
)

WARM_UP = 24
"""Samples at the start of a generation that say little about the job's speed."""
STEADY = 0.7
"""A rank that is slow on a smaller share of the samples is said to come and go."""
_LEAST_COST = 0.005
"""A gap in sections that fill next to none of the step is no finding."""
_CPU_NOISE_SECONDS, _CPU_NOISE_SHARE = 0.005, 0.15
"""Nor is a CPU scheduler's noise, in sections that are short beside the rest of the step."""


@dataclass
class Culprit:
    """A rank that is slow, in one aspect."""

    column: int
    aspect: Aspect
    slower: float
    """0.3 for 30%."""
    excess: float
    """The seconds that it loses a step."""
    gaps: Floats
    """Those since it became slow."""
    named_for: int
    """For how many samples it has been a culprit."""

    @property
    def samples(self) -> int:
        """How many of the latest samples its figures are taken from."""
        return len(self.gaps) - int(np.argmax(self.gaps == self.gaps))

    def slow_share(self) -> float:
        """The share of the samples on which it was slow."""
        gaps = self.gaps[self.gaps == self.gaps]
        return float(mean(gaps > max(TOLERATED, np.log1p(self.slower) / 2)))


class Measurements:
    """Takes each block of steps. Arrays have a column for each of `profile.ranks`."""

    def __init__(self, layout: JobLayout) -> None:
        self.window, self.baseline = Window(), Baseline()
        self.losses = SharedLosses(layout)
        self.outliers: dict[Aspect, OutlierTracker] = {}
        self.culprits: list[Culprit] = []
        """The costliest first."""
        self.unclear: list[int] = []
        """Columns that spend their steps differently, where either side may be the one waiting."""
        self.has_units = False
        """The job says how much work each step holds."""
        self.knows_steps = False
        self.knows_clock = True
        self.restarted = False
        self._layout = layout
        self._peers = self._everyone = PeerGroups([0])
        self.work_trend, self.step_trend = Trend(), Trend()
        self._method: object = None
        self._circumstances: object = None
        self.is_culprit = np.zeros(0, bool)
        self.profile = StepProfile(self.window, self._peers, layout)

    def slowed_step(self, culprit: Culprit) -> float | None:
        """The step since it became slow. The window may still hold faster ones from before."""
        step = known(usual(self.window.step[-culprit.samples :]))
        # No step is shorter than the culprit's own part of it.
        own = culprit.excess * (1 + 1 / culprit.slower) if culprit.slower > 0 else 0
        return max(step, own) if step else None

    def cost(self, culprit: Culprit) -> float | None:
        step = self.slowed_step(culprit)
        return round(min(max(culprit.excess / step, 0), 0.99), 4) if step else None

    def begin_generation(self) -> None:
        self.restarted = self.restarted or self.window.samples > 0
        self.window.samples = 0

    def follow_ranks(self) -> None:
        """Let what is known of each rank follow it to its present column."""
        ranks, origins = self._layout.ranks, self._layout.take_origins()
        self.window.move(origins)
        self.baseline.move(origins)
        for tracker in self.outliers.values():
            tracker.move(origins)
        self.is_culprit = np.append(self.is_culprit, False)[origins]
        self._peers = PeerGroups(None if s.group_refused else (s.group, s.on_gpu) for s in ranks)
        self._everyone = PeerGroups([0] * len(ranks))
        self._name_culprits()

    def observe(self, block: StepBlock, pause: Callable[[], None] = lambda: None) -> None:
        samples = compare(block, self._layout, self._peers, pause)
        pause()
        self._notice_circumstances(samples)
        self.knows_steps = not np.isnan(block.wall).all()
        self.knows_clock = not (block.wall == UNMEASURED).any() or any(
            scored.on_gpu for scored in self._layout.ranks
        )
        self.window.push(samples)
        if self.knows_steps:
            self.losses.push(samples.losses)
        ranks, has_peers = len(self.is_culprit), self._peers.sizes > 1
        for aspect in samples.gaps.keys() | self.outliers.keys() - {OWN_PAST}:
            pause()
            gaps = samples.gaps.get(aspect, unknown(len(samples.step), ranks))
            self._tracker(aspect).update(gaps, self._peers, has_peers)
        pause()
        own = self.baseline.update(samples.per_unit, self.is_culprit)
        if not has_peers.all() or OWN_PAST in self.outliers:
            gaps = np.minimum(own, own - self._everyone.others(own))
            self._tracker(OWN_PAST).update(gaps, self._everyone, ~has_peers)
        if not self.restarted or self.window.samples > WARM_UP:
            self.work_trend.update(samples.busy, samples.seconds_each)
            self.step_trend.update(samples.smooth_step, samples.seconds_each)
        self._name_culprits()

    def _tracker(self, aspect: Aspect) -> OutlierTracker:
        if aspect not in self.outliers:
            self.outliers[aspect] = OutlierTracker(len(self.is_culprit))
        return self.outliers[aspect]

    def _notice_circumstances(self, samples: SampleBlock) -> None:
        """The past is no guide to a job of another size, or one that is measured differently."""
        self.has_units, ranks = samples.has_units, self._layout.ranks
        method = self._layout.marks_steps, self._layout.mostly_on_gpu
        if method != self._method:
            # Runs of sections, or a GPU's steps on the CPU's clock, would distort every mean.
            self._method, self.outliers = method, {}
            self.window.forget()
        measured = samples.seconds_each is not None
        circumstances = len(ranks), method, samples.has_units, measured
        if circumstances != self._circumstances:
            self._circumstances, self.work_trend, self.step_trend = circumstances, Trend(), Trend()
            self.baseline.forget()
            self.losses.forget()

    def _name_culprits(self) -> None:
        self.profile = StepProfile(self.window, self._peers, self._layout)
        before = set(np.flatnonzero(self.is_culprit).tolist())
        self.culprits, self.unclear = _find_culprits(self.outliers, self.profile, before)
        self.is_culprit[:] = False
        self.is_culprit[[culprit.column for culprit in self.culprits]] = True


def _find_culprits(
    outliers: dict[Aspect, OutlierTracker], profile: StepProfile, before: set[int]
) -> tuple[list[Culprit], list[int]]:
    """Tells the ranks that are slow from those that only look it because they wait.

    Also gives the columns for which that is unclear. `before` holds the last culprits' columns.
    """
    named = {
        aspect: _describe(aspect, of, profile, before)
        for aspect, of in outliers.items()
        if of.named_for.any()
    }
    inputs = named.pop(INPUT, [])
    slow = {c.column: c for c in named.pop(WORK, []) if not _waits_for_input(c, inputs, profile)}
    for column, excess, gaps in slower_than_like_stages(profile, before):
        slower = float(np.expm1(median(gaps)))
        slow[column] = Culprit(column, LIKE_STAGES, slower, excess, gaps, named_for=1)
    for culprit in named.pop(OWN_PAST, []):
        slow.setdefault(culprit.column, culprit)
    for culprit in named.pop(UNTIMED, []):
        # A GPU that its CPU has left idle then waits for each launch, so its work looks slow too.
        at_work = slow.get(culprit.column)
        is_worse = at_work is None or culprit.excess > at_work.excess
        if is_worse and _waits_less(culprit, profile, before):
            slow[culprit.column] = culprit
    culprits = [*slow.values(), *inputs]

    # What is left stands out in one section. Those that wait for a culprit do that too.
    group_of, sizes = profile.peers.group_of, profile.peers.sizes
    explained = {group_of[culprit.column] for culprit in culprits}
    odd = {
        culprit.column: culprit
        for culprit in sorted((c for each in named.values() for c in each), key=lambda c: c.excess)
        if group_of[culprit.column] not in explained
    }
    odd_in_group = np.bincount(group_of[list(odd)])
    unclear = [column for column in odd if 2 * odd_in_group[group_of[column]] >= sizes[column]]
    culprits += [odd[column] for column in odd.keys() - set(unclear)]
    return sorted(culprits, key=lambda culprit: -culprit.excess), unclear


def _describe(
    aspect: Aspect, outliers: OutlierTracker, profile: StepProfile, before: set[int]
) -> list[Culprit]:
    columns = outliers.named()
    gaps = outliers.since_onset(columns)
    slower = profile.window.slower(gaps)
    excess = zeroed(slower * _base(aspect, columns, slower, profile))
    step = profile.window.step_seconds() or 0
    least = np.full(len(columns), _LEAST_COST * step)
    if aspect != UNTIMED:
        ranks = [profile.ranks[column] for column in columns]
        is_noisy = [not each.on_gpu and each.cpu_wait_share is not None for each in ranks]
        rest = zeroed(step - profile.working[columns])
        least = np.fmax(least, np.fmin(_CPU_NOISE_SHARE * rest, _CPU_NOISE_SECONDS) * is_noisy)
    return [
        Culprit(column, aspect, float(slower[n]), float(excess[n]), gaps[:, n], named_for)
        for n, (column, named_for) in enumerate(
            zip(columns.tolist(), outliers.named_for[columns].tolist(), strict=True)
        )
        if excess[n] >= least[n] or column in before
    ]


def _base(aspect: Aspect, columns: Ints, slower: Floats, profile: StepProfile) -> Floats:
    """The seconds that the aspect's gaps are a share of."""
    if aspect == OWN_PAST:
        return profile.working[columns] / (1 + slower)
    base = zeroed(profile.peer_working[columns])
    if aspect in (INPUT, UNTIMED):
        base = base + profile.total("input", profile.theirs[:, columns])
    return base + zeroed(profile.theirs[OUTSIDE, columns]) if aspect == UNTIMED else base


def _waits_for_input(culprit: Culprit, inputs: list[Culprit], profile: StepProfile) -> bool:
    """Its work sections are longer by what a peer's loader is late, so they hold the wait."""
    if not inputs or profile.has_waits:
        return False
    group_of = profile.peers.group_of
    return any(
        group_of[other.column] == group_of[culprit.column] and other.excess > culprit.excess / 2
        for other in inputs
    )


def _waits_less(culprit: Culprit, profile: StepProfile, before: set[int]) -> bool:
    """Time outside sections may be waiting too, unless the peers are seen to wait for it."""
    column = culprit.column
    lead = profile.total("wait", profile.theirs[:, column] - profile.own[:, column])
    untimed = profile.own[OUTSIDE, column] - profile.theirs[OUTSIDE, column]
    return column in before or bool(lead > max(untimed, 0) / 2)
