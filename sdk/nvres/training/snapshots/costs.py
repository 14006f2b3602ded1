"""What snapshots cost training, and what a fault would cost it."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, ClassVar

from nvres.log import log
from nvres.rank.runtime import Runtime
from nvres.training.snapshots.schedule import Schedule
from nvres.wire import limits
from nvres.wire.fault_cost import FaultCost, in_words
from nvres.wire.snapshots import Label
from nvres.wire.text import clip

_SAMPLES = 5
_SECONDS_BETWEEN_REPORTS = 1.0
_OFF = "NVRES_SNAPSHOT_EVERY=0 has turned snapshots off"
_SLOW_COPIES = "copying a snapshot to another host takes longer than a step, or over 1% of the time"


class CostClock:
    """Measures what a round of the schedule takes from training, and how long a step is."""

    def __init__(self) -> None:
        self.has_taken = False
        self.idles: list[list[Any]] = []
        """Pairs of events on the GPU, between which it had nothing to do."""
        self.copy_costs: deque[float] = deque(maxlen=_SAMPLES)
        self._costs: deque[float] = deque(maxlen=_SAMPLES)
        self._backgrounds: deque[float] = deque(maxlen=_SAMPLES)
        self._rounds: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._cost = self._ours = 0.0
        self._is_warm = False

    @contextmanager
    def costing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._cost += (seconds := time.monotonic() - began)
        self._ours += seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside `costing`, for what is done only once, such as getting the memory."""
        began = time.monotonic()
        yield
        self._cost -= time.monotonic() - began

    def end_round(self, step: int, background: float) -> None:
        while self.idles and self.idles[0][1].query():
            first, second = self.idles.pop(0)
            self._cost += first.elapsed_time(second) / 1000
        if self.has_taken and self._is_warm:  # The first one fills many a cache.
            self._costs.append(self._cost)
            self._backgrounds.append(background)
        self._is_warm |= self.has_taken
        self._cost, self.has_taken = 0.0, False
        self._rounds.append((step, time.monotonic() - self._ours))

    def microseconds(self) -> dict[str, int]:
        """By the names of a `Row`'s fields."""
        steps = [(t1 - t0) / (s1 - s0) for (s0, t0), (s1, t1) in pairwise(self._rounds) if s1 > s0]
        samples = {
            "step_time": steps,
            "cost": list(self._costs),
            "copy_cost": list(self.copy_costs),
            "background_time": list(self._backgrounds),
        }
        return {name: int(1e6 * statistics.median_low(s or [0])) for name, s in samples.items()}


class CostReporter:
    """In rank 0. Tells the collector what a fault would cost, and the job's output too."""

    _said: ClassVar[float] = 0
    """The last line's worst figure, which a restart in place should not repeat."""

    def __init__(self, schedule: Schedule, runtime: Runtime, *, has_replicas: bool) -> None:
        """With `has_replicas`, survivors stand in for ranks that are lost."""
        self._schedule, self._runtime, self._has_replicas = schedule, runtime, has_replicas
        self._sent: tuple[int | None, float] = None, 0.0
        """The interval that was last reported, and when."""

    def after_step(self, step: int, saved: int | None) -> None:
        """`saved` is the step of the newest checkpoint."""
        schedule, (last_every, sent_at) = self._schedule, self._sent
        every = schedule.every if schedule.is_on and schedule.is_keeping_up else None
        if every == last_every and time.monotonic() - sent_at < _SECONDS_BETWEEN_REPORTS:
            return
        cost, self._sent = self._cost(step, saved or 0, every), (every, time.monotonic())
        self._runtime.offer(cost)
        if schedule.fixed_every != 0 and (schedule.is_measured or not every):
            self._say(cost, saved or 0)

    def _cost(self, step: int, saved: int, every: int | None) -> FaultCost:
        schedule = self._schedule

        def since(label: Label | None, bound: int | None) -> int:
            """It is known only a round later that a snapshot or a copy is complete."""
            behind = step - max(saved, label.step if label else 0)
            return bound if every and bound and behind <= 2 * bound + 1 else behind

        rank = all_ranks = since(schedule.complete, schedule.longest_gap)
        host, reasons = None, []
        if all_ranks > 1 or not every:
            reasons.append(schedule.why if schedule.fixed_every != 0 else _OFF)
        if len(set(schedule.hosts)) > 1:
            host = max(all_ranks, since(schedule.copied, schedule.host_cost))
        if self._has_replicas:
            rank, host = 0, host and 0
        if host and host > max(1, all_ranks):
            reasons.append(schedule.why_for_host or _SLOW_COPIES)
        why = clip("; ".join(filter(None, reasons)), limits.LINE_CHARS)
        return FaultCost(self._runtime.generation, rank, all_ranks, host, every, why)

    def _say(self, cost: FaultCost, saved: int) -> None:
        """Once the figures are known, and again when they have doubled or snapshots are back."""
        schedule, said = self._schedule, CostReporter._said
        is_uncopied = bool(cost.host and not schedule.host_cost)
        if is_uncopied and cost.snapshot_every and not schedule.why_for_host:
            return  # The first copies are under way.
        is_bounded = cost.snapshot_every and not is_uncopied
        worst = max(cost.all_ranks, cost.host or 0) if is_bounded else math.inf
        if not (worst > max(1, 2 * said) or (said == math.inf and is_bounded)):
            return
        CostReporter._said = worst
        words = in_words(cost.rank, cost.all_ranks, cost.host)
        if not is_bounded:
            fault, label = ("a fault", schedule.complete)
            if cost.snapshot_every:
                fault, label = "a lost host", schedule.copied
            fault = "a restart of all processes" if self._has_replicas else fault
            since = "the last checkpoint" if saved else "the start"
            since = f"step {label.step}" if label and label.step > saved else since
            words = f"{fault} costs all steps since {since}"
        log.warning("at present %s", ": ".join(filter(None, (words, cost.why))))
