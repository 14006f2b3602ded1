"""The last two minutes of a job's figures, in fixed memory."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nvres.wire.operator import Cell, Series
from nvres.wire.telemetry import GpuReading
from nvres.wire.views import Snapshot

SAMPLES = 120
_TREND_SAMPLES = 24
_GPU_FIGURES = ("temperature_c", "sm_clock_mhz", "power_w")
_FIGURES = ("score", "wait_share", *_GPU_FIGURES)
_LARGEST = float(np.finfo(np.float16).max)


class History:
    def __init__(self) -> None:
        self.step_seconds: deque[float | None] = deque(maxlen=SAMPLES)
        self.loss: deque[float | None] = deque(maxlen=SAMPLES)
        self._samples: deque[NDArray[np.float16]] = deque(maxlen=SAMPLES)
        """Each by figure and initial rank, with NaN for unknown."""
        self._last_mark: object = None

    def add(self, snapshot: Snapshot) -> None:
        """For replay: the journalled snapshots that lead up to a moment, oldest first."""
        ranks = snapshot.ranks
        self.sample(
            snapshot,
            [view.initial_rank for view in ranks],
            [view.score for view in ranks],
            [view.wait_share for view in ranks],
            [view.gpu for view in ranks],
        )

    def sample(
        self,
        job: Snapshot,
        initial_ranks: Sequence[int],
        scores: Sequence[float | None],
        wait_shares: Sequence[float | None],
        gpus: Sequence[GpuReading | None],
    ) -> None:
        # A job that stands still would else push its trends out of view with a flat line. So only
        # progress adds a mark, and a hang leaves one gap however long it lasts.
        is_hung = job.state == "hung"
        mark = "hung" if is_hung else (job.generation, job.step, job.step_seconds, job.loss)
        if mark != self._last_mark:
            self._last_mark = mark
            self.step_seconds.append(None if is_hung else job.step_seconds)
            self.loss.append(None if is_hung else job.loss)
        figures = [scores, wait_shares]
        if any(gpus):
            figures += [[getattr(gpu, name, None) for gpu in gpus] for name in _GPU_FIGURES]
        sample = np.full((len(figures), max(initial_ranks, default=-1) + 1), np.nan, np.float16)
        sample[:, initial_ranks] = np.array(figures, dtype=float).clip(0, _LARGEST)
        self._samples.append(sample)

    def of_rank(self, initial_rank: int) -> dict[str, Series]:
        """Each figure that the rank has had."""
        every = {name: self._series(n, initial_rank, SAMPLES) for n, name in enumerate(_FIGURES)}
        return {name: s for name, s in every.items() if any(value is not None for value in s)}

    def trend(self, initial_rank: int) -> bytes:
        scores = self._series(0, initial_rank, _TREND_SAMPLES)
        return bytes(Cell.UNSCORED if score is None else percent(score) for score in scores)

    def _series(self, figure: int, rank: int, length: int) -> Series:
        values = (
            sample.item(figure, rank) if figure < len(sample) and rank < sample.shape[1] else None
            for sample in list(self._samples)[-length:]
        )
        return tuple(map(finite, values))


def percent(score: float) -> int:
    return max(0, min(100, round(score * 100)))


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
