"""Summaries of a section's samples."""

import enum
import math
from collections.abc import Sequence

import numpy as np

__all__ = ["Statistic"]


class Statistic(enum.Enum):
    MIN = 1
    MAX = 2
    MED = 3
    AVG = 4
    STD = 5
    NUM = 6

    def __str__(self) -> str:
        return self.name


Summary = dict[Statistic, float]


def summarize(seconds: Sequence[float]) -> Summary:
    """The summary is in milliseconds. A single sample has no standard deviation."""
    samples = np.array(seconds) * 1000
    return {
        Statistic.MIN: float(samples.min()),
        Statistic.MAX: float(samples.max()),
        Statistic.MED: float(np.median(samples)),
        Statistic.AVG: float(samples.mean()),
        Statistic.STD: float(samples.std(ddof=1)) if len(samples) > 1 else math.nan,
        Statistic.NUM: len(samples),
    }
