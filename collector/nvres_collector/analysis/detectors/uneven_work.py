"""A different rank is last on each step, so that all steps wait. No rank is to blame."""

from collections.abc import Iterator

import numpy as np

from nvres.wire.text import duration
from nvres.wire.views import Finding
from nvres_collector.analysis.comparison import GC, RECENT, StepProfile
from nvres_collector.analysis.evidence import NO_RANK_AT_FAULT, Evidence, percent, shortage_of_cpu
from nvres_collector.analysis.job_layout import typical_cpu_wait
from nvres_collector.analysis.statistics import MAD_TO_SD, mean, median, spread_out, usual

_VARIATION = {False: 0.045, True: 0.035}
_OVERLOAD = {False: 0.08, True: 0.05}
_COST = {False: 0.03, True: 0.015}
_CPU_NOISE_SECONDS = {False: 0.005, True: 0.003}
"""Each has one threshold to be found, and a lower one to stay found."""
_EQUAL_WORK = 0.005
_ONE_RANKS_SHARE = 0.75
_RANKS_SAMPLED = 128


def detect(evidence: Evidence) -> Iterator[Finding]:
    profile, held = evidence.measurements.profile, evidence.held("uneven_work")
    innocent = ~evidence.measurements.is_culprit
    window, peers = profile.window, profile.peers
    # In a small group, a culprit's swings show in the others' gaps too.
    unswayed = (peers.sizes > 3) | ~np.isin(peers.group_of, peers.group_of[~innocent])
    columns = np.flatnonzero(innocent & unswayed & (peers.sizes > 1))
    if len(window.load) < RECENT * 3 // 4 or not len(columns):
        return
    sampled = spread_out(columns, _RANKS_SAMPLED)
    # A gap is the difference of two times, and the fewer the peers, the noisier the second.
    changes = np.abs(np.diff(window.load[:, sampled], axis=0))
    changes /= np.sqrt(2 + 2.6 / (peers.sizes[sampled] - 1))
    variation = float(np.nan_to_num(median(changes.ravel()))) * MAD_TO_SD
    doubt = 0 if held else 4 / np.sqrt((changes == changes).sum())
    overload = float(median(window.overload)) - 1
    collecting = window.sections[:, GC, columns]
    pauses = float(np.fmax(usual(np.fmax.reduce(collecting, 1) - mean(collecting, 1)), 0))
    by_rank = np.nansum(collecting, 0)
    if by_rank.max() > _ONE_RANKS_SHARE * by_rank.sum():
        pauses = 0  # That is a finding about one rank.
    step = window.step_seconds() or np.inf
    has_cause = overload > _OVERLOAD[held] or pauses / step > 2 * _COST[held]
    if not (has_cause or variation * (1 - doubt) > _VARIATION[held]):
        return
    over_peers = window.working[:, columns] * -np.expm1(-window.load[-RECENT:, columns])
    excess = float(np.fmax(median(np.fmax.reduce(over_peers, 1) - mean(over_peers, 1)), pauses))
    if not excess / step > _COST[held]:
        return
    on_gpu = profile.ranks[columns[0]].on_gpu
    # Ranks that take turns on too few cores finish equal work at different moments.
    noise = _CPU_NOISE_SECONDS[held] + step * typical_cpu_wait(profile.ranks)
    if not (has_cause or on_gpu or excess > noise):
        return
    summary, advice = _explain(variation, overload, pauses > excess / 2, profile)
    yield Finding(
        kind="uneven_work",
        cost=window.share_of_step(excess),
        summary=summary,
        advice=f"{advice} {NO_RANK_AT_FAULT}",
        evidence=(f"the slowest rank of each step is {duration(excess)} behind the mean",),
        restart_helps=False,
    )


def _explain(
    variation: float, overload: float, is_gc: bool, profile: StepProfile
) -> tuple[str, str]:
    """`overload` is how much more work the busiest rank is given, or NaN if the job doesn't say."""
    summary = f"working time varies by {percent(variation)} between peers and steps"
    advice = "Give ranks equal work on each step, as by packing or bucketing sequences by length."
    if is_gc:
        summary = "ranks pause for garbage collection, each at a different moment"
        advice = "Call gc.disable(), and gc.collect() on the same step on all ranks."
    elif overload > variation:
        summary = f"the busiest rank is given {percent(overload)} more work than its peers"
    elif cause := shortage_of_cpu(profile):
        summary, advice = f"{summary}: {cause.words}", cause.advice
    elif overload < _EQUAL_WORK:
        advice = (
            "Ranks report equal work, so look at what else uses their cores or GPUs, "
            "and at costs that work= does not count."
        )
    return summary, advice
