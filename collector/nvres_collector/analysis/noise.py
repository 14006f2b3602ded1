"""How much the members of a group differ by chance, and how likely chance is to explain a gap."""

from dataclasses import dataclass
from math import lgamma, log

import numpy as np

from nvres_collector.analysis.arrays import MAD_TO_SD, Floats, mean, median, zeroed

_FINEST = 0.002
_CLIP = 2.5
"""In standard deviations. No single sample counts for more."""


@dataclass
class Noise:
    sd: float
    """Of one sample's gap, leaving spikes aside."""
    persistence: float
    """How many samples in a row are worth one independent one."""

    def clipped(self, gaps: Floats) -> Floats:
        return np.clip(gaps, -_CLIP * self.sd, _CLIP * self.sd)


def measure(gaps: Floats) -> Noise:
    """From how each rank varies about its own level, so a slow rank does not pass for noise."""
    deviation = gaps - median(gaps, 0)
    about_level = median(median(np.abs(deviation), 0)) * MAD_TO_SD
    # A level that has just shifted inflates the first estimate, and intermittence this one.
    step_to_step = median(median(np.abs(np.diff(gaps, axis=0)), 0)) * MAD_TO_SD / 2**0.5
    sd = float(np.fmax(np.fmin(about_level, 1.5 * step_to_step), _FINEST))

    calm = np.where(np.abs(deviation) <= 3 * sd, deviation, np.nan)
    count = (calm == calm).sum()
    calm = zeroed(calm - mean(calm))
    correlation = (calm[1:] * calm[:-1]).sum() / ((calm * calm).sum() + 1e-12)
    correlation = min(max(correlation - (count + 1) ** -0.5, 0), 0.8)
    return Noise(sd, float((1 + correlation) / (1 - correlation)))


def widened(z: float, degrees: Floats) -> Floats:
    """Student's counterpart of a normal threshold, for noise estimated from few samples."""
    degrees = np.maximum(degrees, 2)
    t: Floats = np.sqrt(degrees * np.expm1(z * z / (degrees - 0.5)))
    return t


def surprise(hits: int, trials: int, rate: float) -> float:
    """Minus the logarithm of the chance of at least so many hits, slightly understated."""
    if hits <= trials * rate + 1:
        return 0
    ways = lgamma(trials + 1) - lgamma(hits + 1) - lgamma(trials - hits + 1)
    next_over_this = (trials - hits) / (hits + 1) * rate / (1 - rate)
    return log(1 - next_over_this) - ways - hits * log(rate) - (trials - hits) * log(1 - rate)
