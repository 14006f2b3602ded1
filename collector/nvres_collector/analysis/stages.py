"""Compares a pipeline's stages, which are not each other's peers."""

from collections import defaultdict
from collections.abc import Iterator
from math import log

import numpy as np

from nvres.wire.sections import TRANSFERS
from nvres_collector.analysis.comparison import OUTSIDE, StepProfile
from nvres_collector.analysis.job_layout import typical_cpu_wait
from nvres_collector.analysis.statistics import FEWEST, Floats, median, zeroed

_SLOWER = {False: log(1.5), True: log(1.25)}
"""To be named, and to stay named. The same layers have a little less to do in a first stage, and
more in a last one, which computes the loss."""
_CPU_NOISE_SECONDS = 0.005


def busy_seconds(profile: StepProfile) -> Floats:
    """By sample and rank. Once a pipeline's waits are timed, time outside sections is work too."""
    window = profile.window
    if TRANSFERS not in profile.names:
        return window.working
    return window.working + zeroed(window.sections[:, OUTSIDE])


def noise_seconds(profile: StepProfile) -> float:
    """By how much equal stages may differ. On a CPU, some are woken more often than others."""
    first = profile.ranks[0]
    if first.on_gpu or first.cpu_wait_share is None:
        return 0
    step = profile.window.step_seconds() or 0
    return _CPU_NOISE_SECONDS + step * typical_cpu_wait(profile.ranks)


def slower_than_like_stages(
    profile: StepProfile, before: set[int]
) -> Iterator[tuple[int, float, Floats]]:
    """Each rank that is a whole stage, and far slower than all others that have the same layers.

    Gives its column, the seconds that it loses a step, and its gaps. `before` holds the last
    culprits' columns.
    """
    alike: dict[object, list[int]] = defaultdict(list)
    for column in np.flatnonzero(profile.peers.sizes == 1).tolist():
        if (scored := profile.ranks[column]).layers is not None:
            alike[scored.layers, scored.on_gpu].append(column)
    if not alike or len(profile.window.working) < FEWEST:
        return
    busy = busy_seconds(profile)
    typical = zeroed(median(busy, 0))
    for columns in (each for each in alike.values() if len(each) > 1):
        *_, second, slowest = sorted(columns, key=lambda column: typical[column])
        gaps = np.log(busy[:, slowest] / busy[:, second])
        excess, held = float(typical[slowest] - typical[second]), slowest in before
        is_slow = median(gaps) > _SLOWER[held] and (gaps > _SLOWER[True]).sum() >= FEWEST - 1
        if is_slow and (held or excess > noise_seconds(profile)):
            yield slowest, excess, gaps
