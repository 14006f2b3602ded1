"""The last two minutes of a job's figures, in fixed memory."""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from nvres.wire.operator import Cell, Series
from nvres.wire.views import Snapshot
from nvres_collector.analysis.statistics import Floats
from nvres_collector.views.columns import GPU_FIGURES, RankColumns

SAMPLES = 120
_TREND_SAMPLES = 24
_FIGURES = ("score", "wait_share", *GPU_FIGURES)
_LARGEST = float(np.finfo(np.float16).max)


class History:
    def __init__(self) -> None:
        self.step_seconds: deque[float | None] = deque(maxlen=SAMPLES)
        self.loss: deque[float | None] = deque(maxlen=SAMPLES)
        self._samples: deque[NDArray[np.float16]] = deque(maxlen=SAMPLES)
        """Each by figure and initial rank, with NaN for unknown."""
        self._trends: deque[bytes] = deque(maxlen=_TREND_SAMPLES)
        self._last_mark: object = None

    def add(self, job: Snapshot, ranks: RankColumns) -> None:
        """The oldest moment comes first."""
        # A job that stands still would else push its trends out of view with a flat line. So only
        # progress adds a mark, and a hang leaves one gap however long it lasts.
        is_hung = job.state == "hung"
        mark = "hung" if is_hung else (job.generation, job.step, job.step_seconds, job.loss)
        if mark != self._last_mark:
            self._last_mark = mark
            self.step_seconds.append(None if is_hung else job.step_seconds)
            self.loss.append(None if is_hung else job.loss)
        figures = [ranks.scores, ranks.wait_shares]
        if ranks.has_gpus:
            figures += map(ranks.reading, GPU_FIGURES)
        sample = np.full(
            (len(figures), ranks.initial_ranks.max(initial=-1) + 1), np.nan, np.float16
        )
        sample[:, ranks.initial_ranks] = np.clip(figures, 0, _LARGEST)
        sample[:, ranks.initial_ranks[ranks.ranks < 0]] = np.nan
        self._samples.append(sample)
        self._trends.append(percents(sample[0].astype(float)).tobytes())

    def of_rank(self, initial_rank: int) -> dict[str, Series]:
        """Each figure that the rank has had."""
        every = {name: self._series(n, initial_rank) for n, name in enumerate(_FIGURES)}
        return {name: s for name, s in every.items() if any(value is not None for value in s)}

    def trend(self, initial_rank: int) -> bytes:
        return bytes(
            scores[initial_rank] if initial_rank < len(scores) else Cell.UNSCORED
            for scores in self._trends
        )

    def _series(self, figure: int, rank: int) -> Series:
        values = (
            sample.item(figure, rank) if figure < len(sample) and rank < sample.shape[1] else None
            for sample in self._samples
        )
        return tuple(map(finite, values))


def percents(scores: Floats) -> NDArray[np.uint8]:
    rounded = np.rint(scores * 100).clip(0, 100)
    return np.where(np.isnan(rounded), Cell.UNSCORED, rounded).astype(np.uint8)


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
