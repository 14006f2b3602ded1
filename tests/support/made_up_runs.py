"""Seeded timings of whole runs, with what real ones have: drift, warm-up, pauses and restarts."""

import numpy as np

from nvres.wire.packed_timings import PackedTimings, pack
from nvres.wire.telemetry import Step, Timings
from nvres_collector.analysis.unpacking import STEP

SECTIONS = (("data", "input"), ("forward", "work"), ("backward", "work"), ("collectives", "wait"))


def made_up(seed, steps=300, ranks=4, noise=0.02, memory=0.8, slow=None, pause=None, restart=None):
    """A step of about 1 s. It gives the seconds by step, rank and section, and the walls.

    `memory` is the correlation of consecutive steps. `slow` gives the factor of `forward` by rank,
    or with None that of everything. `pause` is every so many steps, and so many seconds.
    """
    random = np.random.default_rng(seed)
    shocks = random.normal(0, noise, steps)
    drift = shocks.copy()
    for n in range(1, steps):
        drift[n] = memory * drift[n - 1] + np.sqrt(1 - memory**2) * shocks[n]
    own = random.normal(0, noise, (steps, ranks, 3))
    work = np.array([0.02, 0.3, 0.6]) * np.exp(drift[:, None, None] + own)
    age = np.arange(steps) % (restart or steps)
    work *= (1 + 20 * (age == 0) + 0.3 * np.exp(-age / 2))[:, None, None]
    for rank, factor in (slow or {}).items():
        if rank is not None:
            work[:, rank, 1] *= factor
    walls = work.sum(2).max(1) + 0.05
    seconds = np.dstack([work, walls[:, None] - work.sum(2)])
    if pause:
        walls[pause[0] - 1 :: pause[0]] += pause[1]
    factor = (slow or {}).get(None, 1)
    return seconds * factor, walls * factor, restart or steps


def reports(run):
    """As the journal gives them. To pack the steps one by one would be too slow."""
    seconds, walls, length = run
    blank = pack([Timings(SECTIONS, (Step(0, ()),))])
    for generation, first in enumerate(range(0, len(walls), length)):
        own = walls[first : first + length]
        for start in range(0, len(own), 64):
            steps = np.frombuffer(blank.steps * len(own[start : start + 64]), STEP).copy()
            steps["index"], steps["wall"] = start + np.arange(len(steps)), own[start : start + 64]
            steps["seconds"] = len(SECTIONS)
            head = pack([Timings(SECTIONS, (Step(0, ()),) * len(steps))]).batches
            times = seconds[first + start : first + start + len(steps)].swapaxes(0, 1)
            count = len(times)
            packed = PackedTimings(
                blank.labels, head * count, steps.tobytes() * count, times.astype("<f").tobytes()
            )
            yield generation, (range(count), packed)
