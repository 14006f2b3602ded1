"""When the next report is due, as a number of calls, so that all ranks report in the same step."""

import math
from collections.abc import Callable

from nvres.wire.straggler import Meeting

_FORESIGHT = 4
"""The pace is trusted for this many times the calls that it was measured over."""


class Schedule:
    def __init__(
        self, interval: float, agree: Callable[[int, Meeting], Meeting], clock: Callable[[], float]
    ) -> None:
        self._clock = clock
        self._interval = interval
        self._agree = agree
        self._meeting: Meeting | None = None

    def is_due(self, call: int) -> bool:
        now = self._clock()
        if self._interval == 0:
            return True
        if self._meeting is None:
            self._first_call, self._reported_at, self._met = call, now, (call, now)
            self._meeting = Meeting(call + 1, False, self._interval)
        if call < self._meeting.call:
            return False
        due = self._meeting.reports
        if due:
            self._reported_at = now
        self._meeting = self._agree(call, self._propose(call, now))
        # The wait for an agreement says nothing of the pace of the steps.
        self._met = call, self._clock()
        return due

    def _propose(self, call: int, now: float) -> Meeting:
        pace = max((now - self._met[1]) / (call - self._met[0]), 1e-9)
        needed = max(1, math.ceil((self._reported_at + self._interval - now) / pace))
        trusted = _FORESIGHT * (call - self._first_call)
        return Meeting(call + min(needed, trusted), needed <= trusted, self._interval)
