"""What is remembered of the latest samples, to describe ranks and findings."""

import numpy as np

from nvres_collector.analysis.arrays import Ints, known, median, moved, shifted, unknown, usual
from nvres_collector.analysis.comparison import Samples

RECENT = 16
_LONGER = 48
GC, OUTSIDE = -2, -1
"""Where garbage collection and the time outside sections come, after the sections."""


class Window:
    def __init__(self) -> None:
        self.sections = unknown(0, 2, 0)
        self.working = unknown(0, 0)
        self.load = unknown(0, 0)
        self.overload = unknown(0)
        self.step = unknown(0)
        self.samples = 0
        """Of this generation."""

    def move(self, origins: Ints) -> None:
        self.sections = moved(self.sections, origins)
        self.working, self.load = moved(self.working, origins), moved(self.load, origins)

    def push(self, samples: Samples) -> None:
        if new := samples.sections.shape[1] - self.sections.shape[1]:
            self.sections = np.insert(self.sections, [GC] * new, np.nan, axis=1)
        self.sections = shifted(self.sections, samples.sections, RECENT)
        self.working = shifted(self.working, samples.working, RECENT)
        self.load = shifted(self.load, samples.load, _LONGER)
        self.overload = shifted(self.overload, samples.overload, _LONGER)
        self.step = shifted(self.step, samples.step, RECENT)
        self.samples += len(samples.step)

    def step_seconds(self) -> float | None:
        return known(median(self.step))

    def share_of_step(self, seconds: float) -> float | None:
        share = known(seconds / usual(self.step))
        return None if share is None else round(min(max(share, 0), 0.99), 4)
