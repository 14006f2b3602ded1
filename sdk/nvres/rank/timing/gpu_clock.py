"""Times sections and steps with CUDA events, on the training thread and without synchronising.

An event is recorded wherever the innermost section changes or a step ends. The time between two is
read once the GPU has passed both, and belongs to the section that was innermost between them.
"""

import math
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from time import monotonic
from typing import Any, NamedTuple, Protocol

from nvres import device
from nvres.log import warn_once
from nvres.wire.telemetry import SectionKind

EVENTS_IN_FLIGHT = 2048
QUEUE_LENGTH = 4 * EVENTS_IN_FLIGHT
_FIND_DEVICE_SECONDS = 0.5
_RECHECK_DEVICE_SECONDS = 30.0
_READ_EVERY = 16


class Timed(Protocol):
    """What this clock needs to know of a section."""

    kind: SectionKind


class _Mark(NamedTuple):
    event: Any
    """None if no event could be recorded. The time on both sides of it is then unknown."""
    ended: Timed | None
    stream: Any = None


_UNKNOWN = _Mark(None, None)


class _Fetch(NamedTuple):
    event: Any
    copy: Any
    deliver: Callable[[float], None]


_Item = _Mark | _Fetch | Callable[["GpuClock"], None]


class GpuClock:
    """The `take` methods and `passed_at` are for callbacks that were given to `when_read`."""

    def __init__(self, cuda: Any) -> None:
        self.work_seconds = 0.0
        """The sum of all intervals read so far, except those of "wait" sections."""
        self.gaps = 0
        """How many intervals of any section could not be read."""
        self._cuda = cuda
        self._failed = False
        self._device: int | None = None
        self._find_device_at = 0.0
        self._stream: Any = None
        self._queue: deque[_Item] = deque()
        self._pool: list[Any] = []
        self._previous = self._step_end = _UNKNOWN
        """The last mark that was read, and the last such mark that ended a step."""
        self._totals: dict[Timed, float] = {}
        self._marks = 0

    def mark(self, ended: Timed | None, reads: bool = True) -> None:
        """Record that the innermost section changes here. `ended` was the innermost until now."""
        try:
            event = self._record(outermost=ended is None)
        except Exception as error:
            event = None
            self._fail(error)
        self._queue.append(_Mark(event, ended, self._stream))
        self._marks += 1
        if reads and (ended is None or self._marks % _READ_EVERY == 0):
            self.read()

    def when_read(self, callback: Callable[["GpuClock"], None]) -> None:
        """Call back, on this thread, when everything marked so far has been read."""
        self._queue.append(callback)

    def take(self, section: Timed) -> float | None:
        """The section's seconds since they were last taken. None if any part is unknown."""
        seconds = self._totals.pop(section, math.nan)
        return None if math.isnan(seconds) else seconds

    def take_all(self) -> dict[Timed, float] | None:
        totals, self._totals = self._totals, {}
        return None if math.isnan(sum(totals.values())) else totals

    def take_step(self) -> float | None:
        """Take the last mark for the end of a step, and return the seconds of that step."""
        start, self._step_end = self._step_end, self._previous
        seconds = _between(start, self._previous)
        if start.event is not None and start is not self._previous:
            self._pool.append(start.event)
        return seconds

    def passed_at(self) -> float:
        """The latest time, on the monotonic clock, at which the GPU can have passed the last mark.

        The callback may come many steps late, so what the GPU has done since is subtracted.
        """
        here, since = self._previous, 0.0
        if here.event is not None:
            passed = (each for each in takewhile(_is_ready, self._queue) if isinstance(each, _Mark))
            since = max((_between(here, mark) or 0 for mark in passed), default=0)
        return monotonic() - since

    def fetch(self, scalar: Any, deliver: Callable[[float], None]) -> None:
        """Queue a copy of a CUDA tensor's value, and deliver it once the GPU has made it."""
        try:
            if self._may_record() and scalar.device.index == self._device:
                copy = scalar.detach().to("cpu", non_blocking=True)
                copied = self._cuda.Event()
                copied.record(self._cuda.current_stream(self._device))
                self._queue.append(_Fetch(copied, copy, deliver))
        except Exception as error:
            self._fail(error)

    def read(self) -> None:
        """Process the marks that the GPU has passed, and run the callbacks that are due."""
        try:
            if self._failed or self._device is None:
                self.abandon()
            elif not self._cuda.is_current_stream_capturing():
                # A query creates a context on the current device, which may be another rank's.
                with self._cuda.device(self._device):
                    while self._queue and _is_ready(self._queue[0]):
                        self._process(self._queue.popleft())
        except Exception as error:
            self._fail(error)
        self.abandon(keep=QUEUE_LENGTH)

    def abandon(self, keep: int = 0) -> None:
        """Give up on the oldest marks without touching CUDA. Their callbacks still run."""
        while len(self._queue) > keep:
            item, self._previous = self._queue.popleft(), _UNKNOWN
            if not isinstance(item, _Fetch):
                self._process(_Mark(None, item.ended) if isinstance(item, _Mark) else item)

    def _may_record(self) -> bool:
        if self._failed or self._cuda.is_current_stream_capturing():
            return False
        if monotonic() >= self._find_device_at:
            self._find_device()
        return self._device is not None and len(self._queue) < EVENTS_IN_FLIGHT

    def _record(self, outermost: bool) -> Any:
        if outermost:
            self._stream = None
        if not self._may_record():
            return None
        if self._stream is None:
            # Nested sections reuse this stream, since only events on one stream can be compared.
            self._stream = self._cuda.current_stream(self._device)
        event = self._pool.pop() if self._pool else self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def _find_device(self) -> None:
        found = device.own_index(self._cuda)
        index = self._device if found is None else found
        pause = _FIND_DEVICE_SECONDS if index is None else _RECHECK_DEVICE_SECONDS
        self._find_device_at = monotonic() + pause
        if index != self._device:
            self.abandon()
            self._pool, self._stream, self._device = [], None, index
            self._previous = self._step_end = _UNKNOWN

    def _process(self, item: _Item) -> None:
        if isinstance(item, _Mark):
            self._charge(item)
        elif isinstance(item, _Fetch):
            item.deliver(float(item.copy))
        else:
            item(self)

    def _charge(self, item: _Mark) -> None:
        before, self._previous = self._previous, item
        start = before.event
        if section := item.ended:
            seconds = math.nan
            if start is None or item.event is None:
                self.gaps += 1
            else:
                seconds = start.elapsed_time(item.event) / 1000
                self.work_seconds += seconds if section.kind != "wait" else 0
            self._totals[section] = self._totals.get(section, 0.0) + seconds
        if start is not None and before is not self._step_end:
            self._pool.append(start)

    def _fail(self, error: Exception) -> None:
        self._failed = True
        reason = str(error).partition("\n")[0]
        warn_once("cuda events", f"GPU timing is off after {reason!r}; CPU timing goes on")


def _between(start: _Mark, end: _Mark) -> float | None:
    if start.event is not None and end.event is not None and start.stream == end.stream:
        return float(start.event.elapsed_time(end.event)) / 1000
    return None


def _is_ready(item: object) -> bool:
    event = getattr(item, "event", None)
    return event is None or bool(event.query())
