"""Compares each rank with its peers and with its own past, and the job with its own past."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import ceil, exp, log
from typing import Literal, NamedTuple

import numpy as np

from nvres.wire.telemetry import SectionKind
from nvres_collector.analysis.alignment import StepBlock
from nvres_collector.analysis.intake import UNMEASURED
from nvres_collector.analysis.job_layout import JobLayout
from nvres_collector.analysis.shared_losses import losses_by_step
from nvres_collector.analysis.statistics import (
    MAD_TO_SD,
    WINDOW,
    Flags,
    Floats,
    Ints,
    PeerGroups,
    known,
    mean,
    median,
    moved,
    shifted,
    spread_out,
    unknown,
    usual,
    zeroed,
)

SAMPLE_SECONDS = 0.2
"""Shorter steps are averaged, so that a moment's hiccup is not many slow samples."""
_MOST_SAMPLES = 32
_UNMARKED_SAMPLES = 5
_MOST_SECTIONS_APART = 8
_MOST_PEERS = 64

_RANKS_AT_ONCE = 4096
"""For work on the whole window, whose copies would else take much memory."""

RECENT = 16
_LONGER = 48
_LEAST_WEIGHT = 1e-9
"""For a sample without timed work. If all are such, they count equally."""
GC, OUTSIDE = -2, -1
"""Where garbage collection and the time outside sections come, after the sections."""

_SETTLING, _MEMORY, _LATELY = 8, 512, 8
"""In samples: until a rank has a baseline, how far that looks back, and what counts as lately."""
_SPIKE = 0.4

_SLOWER, _RECOVERED = log(1.10), log(1.05)
"""By how much a trend must rise to be a slowdown, and below what that ends."""
_SURELY = 6
_SPANS = (8, 16, 32)
_SHORTEST_PAST, _LONGEST_PAST = 10, 256
_LEAST_SECONDS = 5


class Aspect(NamedTuple):
    """One way in which a rank can be slow."""

    kind: Literal["work", "input", "untimed", "section", "own_past", "like_stages"]
    section: int | None = None


WORK, INPUT = Aspect("work"), Aspect("input")
UNTIMED, OWN_PAST = Aspect("untimed"), Aspect("own_past")
LIKE_STAGES = Aspect("like_stages")


@dataclass
class SampleBlock:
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
    weight: Floats
    """The same, whatever its units of work: about what the sample's gaps are a share of."""
    losses: Floats
    """See `losses_by_step`."""
    seconds_each: float | None
    """How much of the job's time a sample stands for."""
    has_units: bool


def compare(
    block: StepBlock, layout: JobLayout, peers: PeerGroups, pause: Callable[[], None]
) -> SampleBlock:
    """Compares each rank with its peers, step by step."""
    seconds = block.seconds
    work_places, input_places = layout.places("work"), layout.places("input")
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

    pause()
    timed = _total(seconds)
    wall = np.where(block.wall > 0, block.wall, np.nan)
    working = _total(seconds[:, work_places])
    busy = _total(seconds[:, work_places + input_places])
    untimed = np.maximum(wall - timed, 0)
    # A step that was not timed must stay wholly unknown, or its sections would count as skipped.
    pauses = np.where(np.isnan(timed) & np.isnan(wall), np.float32(np.nan), block.gc)
    if layout.mostly_on_gpu:
        # A GPU works through its queue during a pause, which so costs only what the GPU lost.
        occupied = zeroed(busy) + zeroed(untimed)
        pauses = np.minimum(pauses, np.maximum(occupied - peers.typical(occupied), 0))

    typical_busy = peers.typical(busy)
    job_busy, slowest = mean(typical_busy, -1), np.fmax.reduce(busy, -1)
    step = median(wall)
    if np.isnan(step).any():
        step = np.where(step > 0, step, np.fmax(median(timed), slowest))
    straggling = zeroed(slowest - np.fmax.reduce(typical_busy, -1))
    job_units = np.nan_to_num(mean(units, -1), nan=1) if isinstance(units, np.ndarray) else 1.0

    pause()
    fold = _Fold(block, step, layout.mostly_on_gpu)
    gaps = {WORK: fold.gap(work, peer_work, peer_work)}
    if input_places:
        gaps[INPUT] = fold.gap(data, peer_data, peer_busy)
    if not layout.places("wait"):
        # A section that holds a collective evens out the totals, so each is also looked at alone.
        for place in work_places[:_MOST_SECTIONS_APART] if len(work_places) > 1 else ():
            own = shared[:, place] / share
            gaps[Aspect("section", place)] = fold.gap(own, peers.others(own), peer_work)
    elif not np.isnan(untimed).all():
        peer_untimed = peers.others(untimed / share)
        gaps[UNTIMED] = fold.gap(untimed / share, peer_untimed, peer_busy + peer_untimed)

    pause()
    last = fold.starts
    return SampleBlock(
        gaps=gaps,
        sections=fold.mean(np.concatenate([seconds, pauses[:, None], untimed[:, None]], 1)),
        working=fold.mean(working),
        per_unit=fold.mean(working / units),
        load=np.log(load[last] / (peers.others(load[last]) if has_units else peer_work[last])),
        overload=fold.mean(np.max(share, -1)) if has_units else unknown(len(last)),
        step=fold.mean(step),
        smooth_step=fold.mean(np.fmax(step - straggling, step / 100) / job_units),
        busy=fold.mean(job_busy / job_units),
        weight=fold.mean(job_busy),
        losses=fold.mean(losses_by_step(block, step, layout, peers)),
        seconds_each=fold.seconds_each,
        has_units=has_units,
    )


def _total(seconds: Floats) -> Floats:
    """The sum over the sections, and unknown if none ran."""
    return np.where(np.isnan(seconds).all(1), np.float32(np.nan), zeroed(seconds).sum(1))


def _shared(seconds: Floats, peers: PeerGroups) -> Floats:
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
    """Averages quick steps into samples."""

    def __init__(self, block: StepBlock, step: Floats, on_gpu: bool) -> None:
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


class Window:
    """The latest samples, from which ranks and findings are described."""

    def __init__(self) -> None:
        self.sections = unknown(0, 2, 0)
        self.working = unknown(0, 0)
        self.load = unknown(0, 0)
        self.overload = unknown(0)
        self.step = unknown(0)
        self.weight = unknown(0)
        self.samples = 0
        """How many this generation has given."""

    def move(self, origins: Ints) -> None:
        self.sections = moved(self.sections, origins)
        self.working, self.load = moved(self.working, origins), moved(self.load, origins)

    def forget(self) -> None:
        self.sections, self.working, self.load = self.sections[:0], self.working[:0], self.load[:0]
        self.overload, self.step, self.weight = self.overload[:0], self.step[:0], self.weight[:0]

    def push(self, samples: SampleBlock) -> None:
        if new := samples.sections.shape[1] - self.sections.shape[1]:
            self.sections = np.insert(self.sections, [GC] * new, np.nan, axis=1)
        self.sections = shifted(self.sections, samples.sections, RECENT)
        self.working = shifted(self.working, samples.working, RECENT)
        self.load = shifted(self.load, samples.load, _LONGER)
        self.overload = shifted(self.overload, samples.overload, _LONGER)
        self.step = shifted(self.step, samples.step, RECENT)
        self.weight = shifted(self.weight, samples.weight, WINDOW)
        self.samples += len(samples.step)

    def slower(self, gaps: Floats) -> Floats:
        """0.3 for 30%, from the latest gaps. A short step's gap is large, but says little."""
        weight = self.weight[len(self.weight) - len(gaps) :, None]
        weight = np.where(gaps == gaps, np.where(weight > 0, weight, _LEAST_WEIGHT), np.nan)
        slower: Floats = np.fmax(usual(np.expm1(gaps) * weight) / usual(weight), 0)
        return slower

    def step_seconds(self) -> float | None:
        return known(median(self.step))

    def share_of_step(self, seconds: float) -> float | None:
        share = known(seconds / usual(self.step))
        return None if share is None else round(min(max(share, 0), 0.99), 4)


class StepProfile:
    """Where each rank's usual step goes, beside its peers'. Figures are worked out when needed."""

    def __init__(self, window: Window, peers: PeerGroups, layout: JobLayout) -> None:
        self.window, self.peers, self.ranks = window, peers, list(layout.ranks)
        sampled = window.sections.shape[1] - 2
        self.names = list(layout.sections)[:sampled]
        self.kinds = layout.kinds[:sampled]
        self.has_waits = "wait" in self.kinds

    @cached_property
    def own(self) -> Floats:
        """Seconds a step, by section and rank. A section counts as 0 on steps that lack it."""
        sections = self.window.sections
        parts = np.array_split(sections, 1 + sections.shape[-1] // _RANKS_AT_ONCE, -1)
        return np.concatenate(list(map(_usual_seconds, parts)), -1)

    @cached_property
    def theirs(self) -> Floats:
        """The same for each rank's typical peer."""
        return self.peers.others(self.own)

    @cached_property
    def working(self) -> Floats:
        return usual(self.window.working)

    @cached_property
    def peer_working(self) -> Floats:
        return self.peers.others(self.working)

    def beside_peers(self, column: int, samples: int) -> tuple[Floats, Floats]:
        """One rank's `own` and `theirs`, over no more than the latest `samples`."""
        peers = np.flatnonzero(self.peers.group_of == self.peers.group_of[column])
        if samples >= len(self.window.sections) or len(peers) < 2:
            return self.own[:, column], self.theirs[:, column]
        columns = [column, *spread_out(peers[peers != column], _MOST_PEERS)]
        seconds = _usual_seconds(self.window.sections[-samples:, :, columns])
        return seconds[:, 0], median(seconds[:, 1:], -1)

    def places(self, *kinds: SectionKind) -> Ints:
        return np.flatnonzero([kind in kinds for kind in self.kinds])

    def total(self, kind: SectionKind, seconds: Floats) -> Floats:
        """Adds up the sections of a kind. `seconds` is from `own` or `theirs`."""
        total: Floats = zeroed(seconds[self.places(kind)]).sum(0)
        return total

    def longest_section(self, kind: SectionKind) -> str:
        """The name of the section of this kind in which all ranks together spend most."""
        places = self.places(kind)
        return self.names[int(places[zeroed(self.own[places]).sum(1).argmax()])]

    def worst_section(self, column: int, kind: SectionKind) -> int | None:
        """Where the rank loses most to its peers."""
        places = self.places(kind)
        losses = self.own[places, column] - self.theirs[places, column]
        return None if np.isnan(losses).all() else int(places[np.nanargmax(losses)])


def _usual_seconds(sections: Floats) -> Floats:
    missing = np.isnan(sections)
    skipped = missing & ~missing.all(1, keepdims=True) & ~missing.all(0)
    return usual(np.where(skipped, np.float32(0), sections))


class Baseline:
    """Each rank's usual working time, for a rank that has no peers to be compared with."""

    def __init__(self) -> None:
        self.lately = unknown(0)
        """Each rank's recent gap from its past."""
        self._level = unknown(0)
        """The logarithm of its usual working time per unit of work."""
        self._count: Ints = np.zeros(0, np.intp)
        self._first = unknown(0, 0)

    def move(self, origins: Ints) -> None:
        self._level, self._count = moved(self._level, origins), moved(self._count, origins, 0)
        self._first, self.lately = moved(self._first, origins), moved(self.lately, origins)

    def forget(self) -> None:
        self.move(np.full(len(self._level), -1))

    def update(self, per_unit: Floats, slow: Flags) -> Floats:
        """The samples' gaps from each rank's past. A slow rank's past is kept as it was."""
        logs = np.log(per_unit)
        settled = self._count >= _SETTLING
        gaps = unknown(*logs.shape)
        for gap, sample in zip(gaps, logs, strict=True):
            gap[settled] = (sample - self._level)[settled]
            self._count += sample == sample
            weight = np.where(slow, 0, 1 / np.clip(self._count, 1, _MEMORY))
            self._level += zeroed(np.clip(gap, -_SPIKE, _SPIKE)) * weight
            lately = zeroed(self.lately)
            lately += np.clip(gap - lately, -_SPIKE, _SPIKE) / _LATELY
            self.lately = np.where(gap == gap, lately, self.lately)
        if not settled.all():
            self._first = np.concatenate([self._first, logs])[-_SETTLING:]
            self._level[~settled] = median(self._first[:, ~settled], 0)
        return gaps


@dataclass
class Slowdown:
    usual: float
    now: float


class Trend:
    """Follows one figure, such as the step time, through its logarithm."""

    def __init__(self) -> None:
        self.slowdown: Slowdown | None = None
        self._logs = unknown(0)
        self._best = np.inf
        """The lowest level that a long past has had, so that a slow creep is seen too."""
        self._usual = 0.0
        self._span = 0

    def update(self, values: Floats, seconds_each: float | None) -> None:
        logs = np.log(values[values > 0])
        self._logs = shifted(self._logs, logs, _LONGEST_PAST + _SPANS[-1])
        if not self.slowdown:
            fewest = ceil(_LEAST_SECONDS / seconds_each) if seconds_each else 0
            spans = [span for span in _SPANS if span >= min(fewest, _SPANS[-1])]
            self._span = next((span for span in spans if self._is_slow(span)), 0)
        if self._span:
            now = float(median(self._logs[-self._span :]))
            self.slowdown = Slowdown(exp(self._usual), exp(now))
            if np.sort(self._logs[-self._span :])[self._span * 5 // 8] < self._usual + _RECOVERED:
                self.slowdown, self._span = None, 0
                self._logs = self._logs[self._logs < self._usual + _SLOWER]

    def _is_slow(self, span: int) -> bool:
        past, recent = self._logs[:-span], self._logs[-span:]
        if len(past) < _SHORTEST_PAST:
            return False
        level = float(np.sort(past)[len(past) // 2])
        if len(past) >= _LONGEST_PAST:
            self._best = min(self._best, level)
        self._usual = min(level, self._best)
        # Nearly all must be slow, up to the last: spikes are common, and one on any rank counts.
        if min(np.sort(recent)[span // 8], recent[-2:].max()) < self._usual + _RECOVERED:
            return False
        rise = float(median(recent)) - self._usual
        sd = float(median(np.abs(past - level))) * MAD_TO_SD
        error = sd * (1 / span + 1 / len(past)) ** 0.5
        return bool(rise > max(_SLOWER, _RECOVERED + _SURELY * error))
