"""What all ranks alike lose of each step, to data and to communication."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from nvres.wire.sections import TRANSFERS
from nvres_collector.analysis.alignment import StepBlock
from nvres_collector.analysis.job_layout import JobLayout, typical_cpu_wait
from nvres_collector.analysis.statistics import (
    FEWEST,
    Floats,
    PeerGroups,
    median,
    shifted,
    unknown,
    zeroed,
)

STEP, INPUT, WORST_INPUT, COMMUNICATION, WAITED = range(5)
"""The columns of `losses_by_step`."""
_FEWEST_FOR_COMMUNICATION, _KEPT = 12, 48
_LEAST_SECONDS = {True: 0.001, False: 0.01}
"""On a GPU's clock, and on a CPU's, where any call to another process takes milliseconds."""
_HELD = 0.7
"""A finding that holds already needs only this share of its thresholds."""
_NOTICEABLE = 0.1
_RECURRING = 0.1
"""A wait for data on a smaller share of the steps is a stall, not a slow loader."""
_GLOO_THREADS = 3
"""A collective passes through the training thread, a worker and an event loop of each rank."""


class Loss(NamedTuple):
    """In seconds a step."""

    lost: float
    step: float
    doubtful: float
    """The part that may be no more than waiting for a CPU."""
    samples: int
    on_gpu: bool

    @property
    def share(self) -> float:
        return min(self.lost / self.step, 0.99)

    def exceeds(self, share: float, held: bool) -> bool:
        """Whether it surely takes this share of the step, and is long enough to be worth a fix."""
        least = max(share * self.step, _LEAST_SECONDS[self.on_gpu])
        return self.lost - self.doubtful > least * (_HELD if held else 1)


def losses_by_step(block: StepBlock, step: Floats, layout: JobLayout, peers: PeerGroups) -> Floats:
    """Each step's length, its losses, and 1 if it waited noticeably for data."""
    loading = block.seconds[:, layout.places("input")]
    loading = np.where(np.isnan(loading).all(1), np.float32(np.nan), zeroed(loading).sum(1))
    # A pipeline waits for its first stage's data, whatever the other stages load.
    data = zeroed(np.fmax.reduce(peers.typical(loading), -1))

    # Whoever comes last waits for nobody, so the least wait is the time that the transfer takes.
    bubble = layout.sections.get(TRANSFERS)
    places = [place for place in layout.places("wait") if place != bubble]
    waits = zeroed(block.seconds[:, places]).sum(1)
    least = np.where(np.isnan(block.seconds).all(1), np.float32(np.nan), waits).min(-1)
    if bubble is None and len(peers.groups) > 1:
        least[:] = 0  # These waits may hold a pipeline's bubble, in which every rank has a part.
    columns = step, data, zeroed(loading).max(-1), least, data > _NOTICEABLE * step
    return np.stack(columns, 1, dtype=np.float32)


class SharedLosses:
    """Keeps the latest samples in which every rank was timed."""

    def __init__(self, layout: JobLayout) -> None:
        self._layout = layout
        self._samples = unknown(0, 5)

    def forget(self) -> None:
        self._samples = self._samples[:0]

    def push(self, samples: Floats) -> None:
        usable = np.isfinite(samples).all(1) & (samples[:, STEP] > 0)
        self._samples = shifted(self._samples, samples[usable], _KEPT)

    def to_input(self, held: bool) -> Loss | None:
        """A mean, since workers deliver in bursts. It leaves out saves, evaluations and epochs."""
        samples = self._samples
        if len(samples) < FEWEST or samples[:, WAITED].mean() < _RECURRING:
            return None
        usual = samples[samples[:, STEP].argsort()[: len(samples) - len(samples) // 8]].mean(0)
        # A worker that hands a batch over needs a CPU too.
        doubt = self._cpu_wait() * (2 if self.prefetches else 1)
        typical, worst = (
            self._loss(lost, float(usual[STEP]), lost * doubt)
            for lost in usual[[INPUT, WORST_INPUT]].tolist()
        )
        return worst if self.prefetches and typical.exceeds(_NOTICEABLE, held) else typical

    @property
    def prefetches(self) -> bool:
        """Workers load while their rank waits for its peers, which hides most of their delay.

        Beside one slow loader the others would get ahead. If they too keep their ranks waiting,
        all are slow, and which rank waits longest is chance.
        """
        return bool(self._layout.ranks) and all(rank.prefetches for rank in self._layout.ranks)

    def to_communication(self) -> Loss | None:
        """On a CPU, a collective also lasts for as long as any of its threads waits for a core."""
        samples = self._samples
        if len(samples) < _FEWEST_FOR_COMMUNICATION or len(self._layout.ranks) < 2:
            return None
        usual = median(samples, 0)
        step = float(usual[STEP])
        ranks_on_host = max(Counter(rank.host for rank in self._layout.ranks).values())
        scheduling = step * self._cpu_wait() * ranks_on_host * _GLOO_THREADS
        return self._loss(float(usual[COMMUNICATION]), step, scheduling)

    def _loss(self, lost: float, step: float, doubtful: float) -> Loss:
        return Loss(lost, step, doubtful, len(self._samples), self._layout.mostly_on_gpu)

    def _cpu_wait(self) -> float:
        """The share of the time for which a typical rank has no CPU, where that holds it up."""
        return 0 if self._layout.mostly_on_gpu else typical_cpu_wait(self._layout.ranks)
