"""The share of wall time spent on steps that were kept."""

import numpy as np

_MOST_MARKS = 2_048
_JITTER_SECONDS = 0.5


class Goodput:
    """Counts from when it was made: a collector that takes over a job starts afresh."""

    def __init__(self, now: float) -> None:
        self.is_upper_bound = False
        self._since = self._advanced_at = now
        self._step: int | None = None
        self._kept = 0.0
        self._marks: list[tuple[int, float]] = []
        """Steps reached, each with the seconds kept until then."""

    def advance(self, step: int, at: float, step_seconds: float) -> None:
        """The job has reached `step`. A gap far longer than its steps explain is a stall."""
        if self._step is None:
            self._step = step
            self._marks.append((step, self._kept))
        elif step > self._step:
            gap, expected = max(at - self._advanced_at, 0), (step - self._step) * step_seconds
            self._kept += gap if gap <= 2 * expected + _JITTER_SECONDS else expected
            self._step = step
            self._marks.append((step, self._kept))
            if len(self._marks) > _MOST_MARKS:
                del self._marks[1 : _MOST_MARKS // 2 : 2]
        else:
            return
        self._advanced_at = at

    def resume(self, step: int, at: float, numbered: bool) -> None:
        """Training began at time `at` from `step`, so the work on later steps is lost."""
        if self._marks and numbered:
            steps, kept = zip(*self._marks, strict=True)
            self._kept = float(np.interp(step, steps, kept))
        self.is_upper_bound |= self._kept > 0 and not numbered
        earlier = [mark for mark in self._marks if mark[0] < step] if numbered else []
        self._marks = [*earlier, (step, self._kept)]
        self._step, self._advanced_at = step, max(at, self._since)

    def share(self, now: float, step_seconds: float | None) -> float | None:
        if not self._kept or now <= self._since:
            return None
        # The step under way, and the heartbeat that will tell of it, are not held against the job.
        unreported = min(now - self._advanced_at, (step_seconds or 0) + 1)
        return min(1.0, self._kept / max(now - self._since - unreported, self._kept))
