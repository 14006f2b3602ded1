"""The share of wall time spent on steps that were kept."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nvres.wire.telemetry import Step

_MOST_MARKS = 2_048
_JITTER_SECONDS = 0.5
_HEARTBEAT_SECONDS = 1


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

    def finish(self, steps: Sequence[Step], offset: int, ended: float, step_seconds: float) -> None:
        """Advance by steps that a GPU has finished, the last of them at `ended`.

        They come in bursts, so each is dated back by the lengths of those after it. A step that
        has no number is `offset` further than its place in the generation.
        """
        dates = [ended]
        for later, step in pairwise(reversed(steps)):
            own = later.gpu_wall if later.gpu_wall and later.gpu_wall > 0 else step_seconds
            dates.append(dates[-1] - own - (later.index - step.index - 1) * step_seconds)
        for step, at in zip(steps, reversed(dates), strict=False):
            number = step.index + 1 + offset if step.number is None else step.number
            self.advance(number, max(at, self._advanced_at), step_seconds)

    def resume(self, step: int, at: float, numbered: bool) -> None:
        """Training began at time `at` from `step`, so the work on later steps is lost."""
        if self._marks and numbered:
            steps, kept = zip(*self._marks, strict=True)
            self._kept = float(np.interp(step, steps, kept))
        self.is_upper_bound |= self._kept > 0 and not numbered
        earlier = [mark for mark in self._marks if mark[0] < step] if numbered else []
        self._marks = [*earlier, (step, self._kept)]
        self._step, self._advanced_at = step, max(at, self._since)

    def share(self, now: float, step_seconds: float | None, queued_to: int = 0) -> float | None:
        """`queued_to` is the step that the CPU has reached, which may be ahead of the GPU."""
        if not self._kept or now <= self._since:
            return None
        # Steps under way, and the heartbeat that will tell of them, are not held against the job.
        under_way = 1 + max(queued_to - (self._step or 0), 0)
        due_within = under_way * (step_seconds or 0) + _HEARTBEAT_SECONDS
        unreported = min(now - self._advanced_at, due_within)
        return min(1.0, self._kept / max(now - self._since - unreported, self._kept))
