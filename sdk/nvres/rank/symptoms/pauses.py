"""Decides which steps held a pause of this rank's own, and where. It has no thread and no clock.

A step's timings say how long a pause was, and whether the rank only waited for others. The looks
that were taken at the stack during that step say where it was.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nvres.wire.locations import Location
from nvres.wire.stalls import MOST_PAUSES, MOST_PLACES, Cause, Pause, Stall

_WARM_UP_STEPS = 2
_FEWEST_STEPS, _STEPS_KEPT = 6, 64
_LEAST_SECONDS, _LEAST_SHARE = 0.07, 0.25
"""A long step exceeds the usual one by both. The detector asks for more."""
_MOST_IN_A_ROW = 2
"""More long steps in a row are a slowdown, and do not come and go."""
_LEAST_SECONDS_BESIDE_WORK = 0.5
_CLOSELY_WATCHED_STEPS = 100
_CLOSELY_WATCHED_SECONDS = 10.0
_LOOKS_KEPT = 256
_PLACES_KEPT = 16
_LEAST_SECONDS_KEPT, _PERIODS_KEPT = 15.0, 3


class StepTime(NamedTuple):
    """On the GPU's clock, if the rank has one."""

    number: int
    wall: float
    own: float
    """The part of `wall` in which the rank did not wait for others."""
    collecting: float = 0


class Place(NamedTuple):
    cause: Cause
    location: Location | None
    inside: Location | None = None


class Look(NamedTuple):
    at: float
    seconds: float
    """The time that this look stands for."""
    place: Place | None
    """None if the thread computed, compiled, evaluated or waited for others."""
    stretch: int
    """Equal for looks between which no forward pass or other work has ended."""


@dataclass
class Looks:
    """What was seen of one step."""

    is_whole: bool
    """Else the looks began only once the step was overdue."""
    tick: float
    taken: deque[Look] = field(default_factory=lambda: deque(maxlen=_LOOKS_KEPT))
    seconds: float = 0
    starved: float = 0
    at_new_epoch: bool = False

    def add(self, look: Look) -> None:
        """The looks of a long pause are joined, to leave room for those before them."""
        last = self.taken[-1] if len(self.taken) > _LOOKS_KEPT // 4 else None
        if last and (last.place, last.stretch) == (look.place, look.stretch):
            look = look._replace(seconds=self.taken.pop().seconds + look.seconds)
        self.taken.append(look)

    def within(self, seconds: float) -> list[Look]:
        """Those of the step's last seconds. Before them a CPU may have waited for its GPU."""
        since = self.taken[-1].at - seconds if self.taken else 0
        late = (look for look in self.taken if look.at > since)
        return [look._replace(seconds=min(look.seconds, look.at - since)) for look in late]


class _Found(NamedTuple):
    place: Place
    pause: Pause
    at_new_epoch: bool


class PauseFinder:
    """For one generation."""

    def __init__(self) -> None:
        self.usual: float | None = None
        """The seconds of a step without a pause."""
        self._usual_own = 0.0
        self._usual_places: dict[Place, float] = {}
        self._watch_until = _WARM_UP_STEPS + _FEWEST_STEPS
        self._steps: deque[StepTime] = deque(maxlen=_STEPS_KEPT)
        self._unjudged: list[StepTime] = []
        self._looks: dict[int, Looks] = {}
        self._now = self._calm_from = 0.0
        self._last = -1
        self._in_a_row: deque[_Found | None] = deque(maxlen=_MOST_IN_A_ROW + 1)
        self._found: dict[object, deque[_Found]] = {}

    @property
    def is_calm(self) -> bool:
        return self._now > self._calm_from

    def looks_at(self, step: int, tick: float) -> Looks:
        if step not in self._looks:
            self._looks[step] = Looks(self.usual is None or step < self._watch_until, tick)
            if len(self._looks) > _LOOKS_KEPT:
                del self._looks[next(iter(self._looks))]
        return self._looks[step]

    def add(self, steps: Iterable[StepTime]) -> None:
        """Takes steps in their order. Any may be missing or come twice."""
        for step in steps:
            if step.number > self._last and step.number >= _WARM_UP_STEPS:
                self._last = step.number
                self._steps.append(step)
                self._unjudged.append(step)
        if len(self._steps) < _FEWEST_STEPS or not self._unjudged:
            return
        # Just below the median, since every other step may hold a pause.
        rank = 2 * len(self._steps) // 5
        self.usual = sorted(step.wall for step in self._steps)[rank]
        self._usual_own = sorted(step.own for step in self._steps)[rank]
        for step in self._unjudged:
            self._judge(step, self.usual)
        self._unjudged.clear()
        self._forget_old()

    def stalls(self) -> tuple[Stall, ...]:
        worst = sorted(self._found.values(), key=_total_seconds, reverse=True)
        return tuple(map(_stall, worst[:MOST_PLACES]))

    def _judge(self, step: StepTime, usual: float) -> None:
        self._now += step.wall
        looks = self._looks.pop(step.number, None)
        least = max(_LEAST_SECONDS, _LEAST_SHARE * usual)
        if step.wall - usual >= least:
            excess = min(step.wall - usual, max(step.own - self._usual_own, step.collecting))
            is_own = looks is not None and excess >= least
            self._in_a_row.append(self._explain(step, looks, excess) if looks and is_own else None)
            return
        if looks and looks.is_whole:
            self._usual_places = _by_place(looks.within(step.wall))
        if 0 < len(self._in_a_row) <= _MOST_IN_A_ROW:
            for found in filter(None, self._in_a_row):
                place = found.place
                key = place.cause if place.cause == "gc" else (place.cause, place.location)
                self._found.setdefault(key, deque(maxlen=MOST_PAUSES)).append(found)
        self._in_a_row.clear()

    def _explain(self, step: StepTime, looks: Looks, excess: float) -> _Found | None:
        taken, usual = looks.within(step.wall), self.usual or 0
        where: tuple[Place, float] | None = None
        if step.collecting >= excess / 2:
            # A collection holds the GIL, so the look that followed it stands for the longest time.
            longest = max(taken, key=lambda look: look.seconds, default=None)
            line = longest.place.location if longest and longest.place else None
            where = Place("gc", line), min(excess, step.collecting)
        elif looks.is_whole or excess >= 2 * usual:
            unseen = 2 * looks.tick + (0 if looks.is_whole else usual)
            where = _standstill(taken, self._usual_places if looks.is_whole else {}, excess, unseen)
        self._calm_from = self._now + _CLOSELY_WATCHED_SECONDS
        if excess < 2 * usual:
            # So short a pause may be over before its step is overdue.
            self._watch_until = step.number + _CLOSELY_WATCHED_STEPS
        if where is None:
            return None
        starved = min(looks.starved / max(looks.seconds, looks.tick), 1)
        pause = Pause(step.number, self._now, where[1], starved)
        return _Found(where[0], pause, looks.at_new_epoch)

    def _forget_old(self) -> None:
        for key, found in list(self._found.items()):
            first, last = found[0].pause.at, found[-1].pause.at
            # A single pause has no period yet, so it stays until it is crowded out.
            if len(found) > 1:
                period = (last - first) / (len(found) - 1)
                if self._now - last > max(_LEAST_SECONDS_KEPT, _PERIODS_KEPT * period):
                    del self._found[key]
        while len(self._found) > _PLACES_KEPT:
            del self._found[min(self._found, key=lambda key: _total_seconds(self._found[key]))]


def _standstill(
    looks: Sequence[Look], usual: dict[Place, float], excess: float, unseen: float
) -> tuple[Place, float] | None:
    """The place and the length of the longest time in which no work was done.

    Evaluation never stands still for most of its time, and comes back to the same lines.
    """
    stretches: dict[int, list[Look]] = defaultdict(list)
    for look in looks:
        stretches[look.stretch].append(look)
    longer = [
        {place: max(seconds - usual.get(place, 0), 0) for place, seconds in _by_place(each).items()}
        for each in stretches.values()
    ]
    longest = max(longer, key=lambda places: sum(places.values()), default={})
    if not (seen := sum(longest.values())):
        return None
    lines: dict[Location | None, float] = defaultdict(float)
    for place, seconds in longest.items():
        lines[place.location] += seconds
    place = max(longest, key=lambda place: (lines[place.location], longest[place]))
    all_visits = sum(
        seconds for each in longer for at, seconds in each.items() if at.location == place.location
    )
    if lines[place.location] < 0.6 * all_visits:
        return None
    if seen >= 0.3 * excess and seen + unseen >= 0.8 * excess:
        return place, excess
    return (place, min(seen, excess)) if seen >= _LEAST_SECONDS_BESIDE_WORK else None


def _by_place(looks: Iterable[Look]) -> dict[Place, float]:
    seconds: dict[Place, float] = defaultdict(float)
    for look in looks:
        if look.place:
            seconds[look.place] += look.seconds
    return seconds


def _total_seconds(found: Iterable[_Found]) -> float:
    return sum(each.pause.seconds for each in found)


def _stall(found: Sequence[_Found]) -> Stall:
    # The look after a collection has no line if the script got the GIL back first.
    places = [each.place for each in found if each.place.location] or [found[0].place]
    [(place, _)] = Counter(places).most_common(1)
    votes = sum(each.location == place.location for each in places)
    is_settled = 2 * votes > len(places) and votes >= min(len(found), 2)
    at_new_epoch = 2 * sum(each.at_new_epoch for each in found) > len(found)
    return Stall(
        cause=place.cause,
        pauses=tuple(each.pause for each in found),
        location=place.location if is_settled else None,
        inside=place.inside,
        at_new_epoch=at_new_epoch and place.cause == "loader",
    )
