"""Each rank against its own past."""

import numpy as np

from nvres_collector.analysis.arrays import Flags, Floats, Ints, median, moved, unknown, zeroed

_SETTLING, _MEMORY, _LATELY = 8, 512, 8
"""In samples."""
_SPIKE = 0.4


class History:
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
