"""One aspect's recent gaps, and the ranks that it names. Naming is harder than staying named."""

from math import log

import numpy as np

from nvres_collector.analysis import outliers
from nvres_collector.analysis.arrays import Flags, Floats, Ints, moved, shifted, unknown, zeroed
from nvres_collector.analysis.outliers import FEWEST, LARGEST, SPANS, TOLERATED, WINDOW
from nvres_collector.analysis.peers import Peers

_RECOVERED = log(1.035)
_SURELY = 4
"""Standard errors by which a gap must have shrunk."""
_HABIT_SAMPLES, _HABIT_DOUBT = 256, 32


class Suspects:
    def __init__(self, ranks: int) -> None:
        self.gaps = unknown(0, ranks)
        self.named_for: Ints = np.zeros(ranks, np.intp)
        """For how many samples each rank has been named, or 0."""
        self.habits: Floats = np.zeros(ranks, np.float32)
        """Each rank's mean gap before the window."""
        self._level, self._sd = unknown(2, ranks)
        self._retired = 0

    def move(self, origins: Ints) -> None:
        self.gaps, self.habits = moved(self.gaps, origins), moved(self.habits, origins, 0)
        self._level, self._sd = moved(self._level, origins), moved(self._sd, origins)
        self.named_for = moved(self.named_for, origins, 0)

    def named(self) -> Ints:
        return np.flatnonzero(self.named_for)

    def update(self, gaps: Floats, peers: Peers, eligible: Flags) -> None:
        self._retire(self.gaps[: max(0, len(self.gaps) + len(gaps) - WINDOW)])
        self.gaps = shifted(self.gaps, gaps, WINDOW)
        if len(named := self.named()):
            self.named_for[named] += len(gaps)
            self._release(named)
        latest = self.gaps[-max(FEWEST, len(gaps)) :]
        behind = np.flatnonzero(
            ((latest > TOLERATED).sum(0) > 1) & (self.named_for == 0) & eligible
        )
        if len(behind) and len(new := outliers.find(self.gaps, self.habits, behind, peers)):
            self.named_for[new] = 1
            self._note_level(new)
            self._release(new)

    def episode(self, columns: Ints) -> Floats:
        """These ranks' gaps since each most likely became slow, and unknown before."""
        gaps = self.gaps[:, columns]
        backwards = np.clip(gaps[::-1], -LARGEST, LARGEST)
        count = np.cumsum(backwards == backwards, 0)
        evidence = np.cumsum(zeroed(backwards), 0) / np.sqrt(count)
        length = np.where(count >= FEWEST, evidence, -np.inf).argmax(0) + 1
        length = np.maximum(length, np.minimum(self.named_for[columns], 2 * FEWEST))
        return np.where(np.arange(len(gaps), 0, -1)[:, None] <= length, gaps, np.float32(np.nan))

    def _retire(self, old: Floats) -> None:
        for gaps in np.clip(old, -LARGEST, LARGEST):
            self._retired += 1
            weight = 1 / min(self._retired + _HABIT_DOUBT, _HABIT_SAMPLES)
            self.habits += zeroed(gaps - self.habits) * weight

    def _note_level(self, columns: Ints) -> None:
        _, mean, variance = outliers.spans(np.clip(self.episode(columns), -LARGEST, LARGEST))
        self._level[columns], self._sd[columns] = mean[-1], np.sqrt(variance[-1])

    def _release(self, columns: Ints) -> None:
        """Clear the ranks that have recovered. A noisy or intermittent one must show it longer."""
        count, mean, _ = outliers.spans(np.clip(self.gaps[:, columns], -LARGEST, LARGEST))
        shrunk = (self._level[columns] - mean) * np.sqrt(count) > _SURELY * self._sd[columns]
        shrunk[-1] |= self.named_for[columns] > WINDOW
        since_named = np.array(SPANS)[:, None] <= self.named_for[columns] + FEWEST
        recovered = since_named & shrunk & (mean < _RECOVERED) & (count >= FEWEST)
        for place in np.flatnonzero(recovered.any(0) | (count[-1] == 0)):
            # Its slow samples would name it again.
            self.gaps[: -SPANS[recovered[:, place].argmax()], columns[place]] = np.nan
            self.named_for[columns[place]] = self.habits[columns[place]] = 0
