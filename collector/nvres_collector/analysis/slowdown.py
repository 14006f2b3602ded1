"""The whole job against its own past."""

from dataclasses import dataclass
from math import ceil, exp, log

import numpy as np

from nvres_collector.analysis.arrays import MAD_TO_SD, Floats, median, shifted, unknown

_SLOWER, _RECOVERED = log(1.10), log(1.05)
_SURELY = 6
_SPANS = (8, 16, 32)
_SHORTEST_PAST, _LONGEST_PAST = 10, 256
_LEAST_SECONDS = 5


@dataclass
class Slowdown:
    usual: float
    now: float


class Pace:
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
