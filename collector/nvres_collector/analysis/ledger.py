"""Where a run's time went. Both `status` and `report` read this one ledger.

It is totalled as the run goes, so that thinning the journal loses none of it. This is a stored
format: a field may be added, with a default, and never renamed or removed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from nvres.wire.stalls import Stalls
from nvres.wire.telemetry import Pulse, Step, Timings
from nvres.wire.views import BLAMELESS_CAUSES, ENDED_STATES, Finding, Restart, Snapshot
from nvres_collector.analysis.stalls import costly_cases
from nvres_collector.control.status import JobStatus, ProcessStatus
from nvres_collector.diagnosis.hangs import blames_host

Loss = Literal["startup", "stragglers", "other_slowdowns", "hangs", "restarts"]
STRAGGLERS = ("slow_rank", "slow_input")
_STANDSTILLS: tuple[Loss, ...] = ("startup", "hangs", "restarts")
ENDINGS = ("hang", "death", "preflight")
_BEST_WORDED_LAST = ("stall", "memory_growth", *ENDINGS)
_MOST_EPISODES = 200
_MOST_GAPS = 32
_MOST_STALLED_STEPS = 4096
_MOST_HOSTS = 1_000
_HOSTS_PER_EPISODE = 16
_MUCH_COSTLIER = 1.25
_JITTER_SECONDS = 0.5
_HEARTBEAT_SECONDS = 1


class Episode(Struct, omit_defaults=True):
    """A finding, over all the time in which it held."""

    finding: Finding
    """As it first read, or when it had become much costlier, since a slowdown's last readings
    only fade. The kinds that gather evidence as they go are kept as they last read."""
    hosts: tuple[str, ...]
    first_seen: float
    last_seen: float
    seconds: float = 0
    profiled_seconds: float = 0
    """The part of `seconds` for which the profiler may be to blame."""


class Repeats(Struct, omit_defaults=True):
    """The steps that restarts lost, and the time that they had taken."""

    generation: int | None = None
    """The last one in which the job was known to number its steps."""
    step_seconds: float = 0
    """Less what slowdowns cost, since that has been charged to them."""
    steps: int = 0
    seconds: float = 0
    last_wall: float = 0
    """The length of one step, for a run that is too short to have a usual one."""
    reached: int = 0
    unconfirmed: dict[int, tuple[int, float]] = field(default_factory=dict)
    """Only earlier versions wrote these two."""
    whole_step_seconds: float = 0
    whole_seconds: float = 0
    """These two include what slowdowns cost, since goodput keeps no part of a lost step."""

    def note_step_length(self, timings: Timings) -> None:
        for last in timings.steps[-1:]:
            if 0 < (wall := last.gpu_wall or last.wall or 0) < 1e9:
                self.last_wall = wall

    def count(self, snapshot: Snapshot) -> None:
        if snapshot.step_seconds:
            self.whole_step_seconds = snapshot.step_seconds
            self.step_seconds = snapshot.step_seconds * (1 - _worst(snapshot.findings)[1])
        if snapshot.steps_lost is not None:
            more = max(0, snapshot.steps_lost - self.steps)
            self.generation = snapshot.generation
            self.steps += more
            self.seconds += more * (self.step_seconds or self.last_wall)
            self.whole_seconds += more * (self.whole_step_seconds or self.last_wall)


class Gap(Struct, array_like=True):
    """Time in which no step ran, between two reports of steps `first` and `last`."""

    first: int
    last: int
    seconds: float


def _note_gap(gaps: list[Gap], first: int, last: int, seconds: float) -> None:
    if gaps and (gaps[-1].first, gaps[-1].last) == (first, last):
        gaps[-1].seconds += seconds
    else:
        gaps.append(Gap(first, last, seconds))
        del gaps[:-_MOST_GAPS]


def _take_from(gaps: list[Gap], step: int, seconds: float) -> float:
    """Takes up to `seconds` from the gaps in which this step ran, and says how many it got."""
    wanted = seconds
    for gap in gaps:
        if gap.first <= step <= gap.last + 1:
            taken = min(gap.seconds, wanted)
            gap.seconds, wanted = gap.seconds - taken, wanted - taken
    return seconds - wanted


class StalledTime(Struct, omit_defaults=True):
    """The pauses that stall findings have explained, each booked once and at its own length."""

    seconds: float = 0
    generation: int = 0
    booked: dict[int, float] = field(default_factory=dict)
    """The latest ones, by the index of their step."""
    hangs: list[Gap] = field(default_factory=list)
    """What has been booked as hangs lately, which may turn out to be stalls."""

    def begin(self, generation: int) -> None:
        if generation != self.generation:
            self.generation, self.booked, self.hangs = generation, {}, []

    def book(self, index: int, seconds: float) -> float:
        """Says how many of them are new."""
        new = max(seconds - self.booked.get(index, 0), 0)
        self.seconds += new
        self.booked[index] = self.booked.get(index, 0) + new
        if len(self.booked) > _MOST_STALLED_STEPS:
            del self.booked[min(self.booked)]
        return new


class StepClock(Struct, omit_defaults=True):
    """Adds up the time that steps took, by following the rank that is furthest ahead."""

    seconds: float
    advanced_at: float
    step: int = 0
    generation: int | None = None
    offset: int = 0
    """The job's own number of a step, less its number within the generation."""
    may_lag: bool = False
    """The steps that pulses count may only have been queued for a GPU."""
    gaps: list[Gap] = field(default_factory=list)
    """The latest pauses that were left out of `seconds`."""

    def follow(self, pulse: Pulse, heard_at: float, step_seconds: float) -> None:
        steps = pulse.timings.steps if pulse.timings else ()
        ended = heard_at - (pulse.timings.age if pulse.timings else 0)
        # Resume numbers a step after it has ended, so a pulse may carry it off without a number.
        offsets = [each.number - each.index - 1 for each in steps if each.number is not None]
        if self.generation != pulse.generation:
            if not steps:
                return
            self.generation, self.gaps = pulse.generation, []
            self.step = self.offset = offsets[-1] if offsets else 0
            self.advanced_at = max(self.advanced_at, ended - (steps[-1].index + 1) * step_seconds)
        if offsets:
            self.offset = offsets[-1]
        if steps:  # A first step never has a time on the GPU, so it cannot tell.
            self.may_lag = steps[-1].index == 0 or any(each.gpu_wall for each in steps)
        if self.may_lag:
            self._advance_by_burst(steps, ended, step_seconds)
        else:
            self._advance(pulse.step or 0, heard_at, step_seconds)

    def unreported(self, now: float, pulse_step: int, step_seconds: float) -> float:
        """The time of the steps under way, and of the pulse that will tell of them."""
        under_way = 1 + (max(pulse_step - self.step, 0) if self.may_lag else 0)
        return min(now - self.advanced_at, under_way * step_seconds + _HEARTBEAT_SECONDS)

    def leave_out(self, step: int, seconds: float) -> None:
        """For a pause in this step, which may have been too short to be left out already."""
        self.seconds = max(self.seconds - seconds + _take_from(self.gaps, step, seconds), 0)

    def _advance(self, step: int, at: float, step_seconds: float) -> None:
        """A gap that is far longer than its steps explain was a pause."""
        if step > self.step:
            gap, expected = max(at - self.advanced_at, 0), (step - self.step) * step_seconds
            if gap > 2 * expected + _JITTER_SECONDS:
                _note_gap(self.gaps, self.step, step, gap - expected)
                gap = expected
            self.seconds += gap
            self.step, self.advanced_at = step, max(at, self.advanced_at)

    def _advance_by_burst(self, steps: Sequence[Step], ended: float, step_seconds: float) -> None:
        """A GPU's steps come in bursts, so each is dated back by the lengths of those after it."""
        dates = [ended]
        for later, step in pairwise(reversed(steps)):
            own = later.gpu_wall if later.gpu_wall and later.gpu_wall > 0 else step_seconds
            dates.append(dates[-1] - own - (later.index - step.index - 1) * step_seconds)
        for step, at in zip(steps, reversed(dates), strict=False):
            number = step.index + 1 + self.offset if step.number is None else step.number
            self._advance(number, at, step_seconds)


class Ledger(Struct, omit_defaults=True):
    seconds: dict[Loss, float] = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list)
    faults: dict[str, dict[str, int]] = field(default_factory=dict)
    """By host, then by cause."""
    repeats: Repeats = field(default_factory=Repeats)
    scored: int = 0
    notes: tuple[str, ...] = ()
    """Both from the snapshot that scored most ranks, since a restart clears the scores."""
    has_trained: bool = False
    seen: float = 0
    """The time of the last snapshot."""
    step: int | None = None
    advanced: float = 0
    """When a snapshot last showed the job moving."""
    charged: float = 0
    """No time before this is charged again, so a hang and its restart never overlap."""
    was_hung: bool = False
    settled: int = 0
    """The generation of the last restart that was counted."""
    has_restarted: bool = False
    clock: StepClock | None = None
    accounted: float = 0
    """The seconds from the run's start to its end, or to the steps that are still under way."""
    has_ended: bool = False
    stalls: StalledTime = field(default_factory=StalledTime)

    @property
    def knows_repeats(self) -> bool:
        """False for a job that has restarted and does not number its steps."""
        return not self.has_restarted or self.repeats.generation is not None

    def pauses(self) -> float | None:
        """The time in which no step ran, other than in start-up, hangs, restarts and stalls."""
        if self.clock is None or self.clock.generation is None:
            return None
        booked = self._standstills() + self.stalls.seconds + self.clock.seconds
        return max(self.accounted - booked, 0)

    def goodput(self) -> float | None:
        """The share of the run's time that was spent on steps that were kept."""
        if (pauses := self.pauses()) is None or self.accounted <= 0:
            return None
        lost = self._standstills() + self.stalls.seconds + pauses + self.repeats.whole_seconds
        return max(1 - lost / self.accounted, 0)

    def follow_steps(
        self,
        status: JobStatus,
        step_seconds: float | None,
        timings_of: Callable[[ProcessStatus], Timings | None] = lambda _: None,
    ) -> None:
        """Call after `add`, which books all else. `timings_of` finds those that a pulse lacks."""
        if self.clock is None:
            # Generations that no collector has followed count as training, less what was lost.
            since = status.restarts[-1].time if status.restarts else status.started
            self.clock = StepClock(max(since - status.started - self._standstills(), 0), since)
        steps = [rank.pulse.step or 0 if rank.pulse else -1 for rank in status.ranks]
        ahead = status.ranks[steps.index(max(steps))] if steps else None
        if ahead and (pulse := ahead.pulse) and pulse.step is not None and step_seconds is not None:
            is_first = self.clock.generation is None
            pulse = replace(pulse, timings=pulse.timings or timings_of(ahead))
            self.clock.follow(pulse, ahead.pulse_at, step_seconds)
            if is_first and self.clock.generation == 0:
                self._end_startup(self.clock, status.started, step_seconds)
        self._book_stalls(status, self.clock)
        had_ended, self.has_ended = self.has_ended, status.state in ENDED_STATES
        if not (had_ended and self.has_ended):
            unreported = self.clock.unreported(status.time, self.step or 0, step_seconds or 0)
            self.accounted = status.time - status.started - unreported

    def add(self, snapshot: Snapshot, hosts: Mapping[int | None, str] | None = None) -> None:
        """Adding the same snapshot twice changes nothing. One without ranks needs their `hosts`."""
        if not self.seen:
            self.seen = self.advanced = self.charged = snapshot.started
        now = max(self.seen, snapshot.time)
        for restart in snapshot.restarts:
            if restart.generation >= self.settled:
                self._add_restart(restart, snapshot.world_size, now)
        self.has_restarted |= bool(snapshot.restarts)
        self.has_trained |= bool(snapshot.step or snapshot.scored)
        self.stalls.begin(snapshot.generation)
        if snapshot.state == "hung":
            step = snapshot.step or 0
            _note_gap(self.stalls.hangs, step, step, self._charge("hangs", self.advanced, now))
        elif not self.has_trained:
            self._charge("startup", self.seen, now)
        elif snapshot.step is None or snapshot.step != self.step:
            self.add_slowdowns(snapshot.findings, now - max(self.advanced, self.charged))
            self.advanced = now
        self._add_findings(
            snapshot.findings, hosts or {v.rank: v.host for v in snapshot.ranks}, now
        )
        if snapshot.scored >= self.scored:
            self.scored, self.notes = snapshot.scored, snapshot.notes
        self.repeats.count(snapshot)
        self.seen, self.step, self.was_hung = now, snapshot.step, snapshot.state == "hung"

    def blame(self, restart: Restart, world_size: int) -> None:
        """A script's bug, and what goes wrong on every rank at once, are no host's fault."""
        is_fault = restart.cause not in BLAMELESS_CAUSES and restart.blames_host
        if is_fault and len(restart.ranks) < max(world_size, 2):
            self._count_fault(restart.cause, restart.hosts)

    def _standstills(self) -> float:
        return sum(self.seconds.get(loss, 0) for loss in _STANDSTILLS)

    def _book_stalls(self, status: JobStatus, clock: StepClock) -> None:
        """A stall is known only after it has come back, so its time is taken from other parts."""
        holding = tuple(each.finding for each in self.episodes if each.last_seen == self.seen)
        if clock.generation != status.generation or all(f.kind != "stall" for f in holding):
            return
        found = ((rank.label, rank.symptom(Stalls)) for rank in status.ranks if rank.symptoms)
        symptoms = {rank: one for rank, one in found if one and one.generation == clock.generation}
        loss, cost = _worst(holding)
        for case in costly_cases(symptoms, holding):
            for index, delay in case.delays.items():
                # Its pulse may come a moment after the symptom.
                step = index + 1 + clock.offset
                if step <= clock.step and (seconds := self.stalls.book(index, delay)):
                    clock.leave_out(step, seconds)
                    hung = _take_from(self.stalls.hangs, step, seconds)
                    self._refund("hangs", hung)
                    self._refund(loss, cost * (seconds - hung))

    def _refund(self, loss: Loss, seconds: float) -> None:
        if loss in self.seconds:
            self.seconds[loss] = max(self.seconds[loss] - seconds, 0)

    def _end_startup(self, clock: StepClock, started: float, step_seconds: float) -> None:
        """It was charged until word of a step came, but lasted only until the first one ended."""
        began = clock.advanced_at - clock.seconds - started
        if (charged := self.seconds.get("startup", 0)) > began:
            first_step = min(step_seconds, clock.seconds, charged - began)
            self.seconds["startup"] = began + first_step
            clock.seconds -= first_step
        elif charged and (unseen := began - self._standstills()) > _HEARTBEAT_SECONDS:
            self.seconds["startup"] += unseen  # Nothing is analysed while ranks gather.

    def _count_fault(self, cause: str, hosts: Iterable[str]) -> None:
        for host in hosts:
            if host in self.faults or len(self.faults) < _MOST_HOSTS:
                causes = self.faults.setdefault(host, {})
                causes[cause] = causes.get(cause, 0) + 1

    def _end_hang(self, restart: Restart, world_size: int, noticed: float) -> None:
        self._charge("hangs", self.advanced, noticed)
        if restart.cause == "hang" and self.step is None:
            # Without steps, snapshots showed no stall until the hang was found.
            unseen = max(self.advanced - restart.time, 0)
            self.seconds["hangs"] = self.seconds.get("hangs", 0) + unseen
        elif restart.cause == "operator":
            for episode in self.episodes:
                is_this_hang = episode.finding.kind == "hang" and episode.last_seen == self.seen
                may_be_host = is_this_hang and blames_host(episode.finding)
                if may_be_host and len(episode.finding.ranks) < max(world_size, 2):
                    self._count_fault("hang", episode.hosts)

    def _add_restart(self, restart: Restart, world_size: int, now: float) -> None:
        is_new = restart.generation > self.settled
        noticed = restart.time + (restart.phases.detect or 0)
        if is_new and self.was_hung:
            self._end_hang(restart, world_size, noticed)
        elif restart.cause == "hang":
            self._charge("hangs", restart.time, noticed)
        if restart.seconds is not None:
            self._charge("restarts", restart.time, restart.time + restart.seconds)
        elif is_new:
            self._charge("restarts", restart.time, now)
        if is_new and restart.state != "restarting":  # Until then, the blame may move.
            self.settled = restart.generation
            self.blame(restart, world_size)

    def _charge(self, loss: Loss, start: float, end: float) -> float:
        start = max(start, self.charged)
        if end > start:
            self.seconds[loss] = self.seconds.get(loss, 0) + end - start
            self.charged = end
        return max(end - start, 0)

    def add_slowdowns(self, findings: tuple[Finding, ...], seconds: float) -> None:
        loss, cost = _worst(findings)
        if cost and seconds > 0:
            self.seconds[loss] = self.seconds.get(loss, 0) + seconds * cost

    def _add_findings(
        self, findings: tuple[Finding, ...], hosts: Mapping[int | None, str], now: float
    ) -> None:
        known = {_identity(each.finding): each for each in self.episodes}
        for finding in findings[:_MOST_EPISODES]:
            episode = known.get(_identity(finding))
            if episode is None:
                named = sorted({hosts[rank] for rank in finding.ranks if rank in hosts})
                episode = Episode(finding, tuple(named[:_HOSTS_PER_EPISODE]), now, now)
                self.episodes.append(episode)
            is_costlier = (finding.cost or 0) > _MUCH_COSTLIER * (episode.finding.cost or 0)
            if is_costlier or finding.kind in _BEST_WORDED_LAST:
                episode.finding = finding
            episode.last_seen = now
            episode.seconds += now - self.seen
            if finding.suspect == "profiler":
                episode.profiled_seconds += now - self.seen
        self.episodes.sort(
            key=lambda each: (-each.seconds * (each.finding.cost or 0), -each.seconds)
        )
        # Those that hold now stay, or a late finding could never outgrow the early ones.
        ended = [each for each in self.episodes if each.last_seen < now]
        for episode in ended[_MOST_EPISODES:]:
            self.episodes.remove(episode)


def is_slowdown(finding: Finding) -> bool:
    """Any kind of finding that has a cost slows the job down, unless the job stands still."""
    return finding.kind not in ENDINGS and finding.cost is not None


def _identity(finding: Finding) -> object:
    """Findings in older journals have no id."""
    return finding.id or (finding.kind, finding.ranks)


def _cost_beside(stalls: Sequence[Finding], slowdown: Finding) -> float:
    """Frequent stalls make their ranks look slow on average too, and are booked by themselves."""
    ranks = set(slowdown.ranks)
    same = (s for s in stalls if ranks.intersection(s.ranks) or not (ranks and s.ranks))
    return max((slowdown.cost or 0) - sum(each.cost or 0 for each in same), 0)


def _worst(findings: tuple[Finding, ...]) -> tuple[Loss, float]:
    """A step waits for its slowest rank, so only the costliest slowdown counts."""
    stalls = [each for each in findings if each.kind == "stall"]
    others = (each for each in findings if is_slowdown(each) and each.kind != "stall")
    costs = ((_cost_beside(stalls, each), each.kind) for each in others)
    cost, kind = max(costs, default=(0, ""))
    return "stragglers" if kind in STRAGGLERS else "other_slowdowns", min(cost, 1)
