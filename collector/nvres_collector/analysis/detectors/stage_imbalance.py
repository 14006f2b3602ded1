"""One pipeline stage has more work than the others. No rank is to blame."""

from collections.abc import Iterator

import numpy as np

from nvres.wire.text import duration, listing, name_ranks
from nvres.wire.views import Finding
from nvres_collector.analysis.comparison import StepProfile
from nvres_collector.analysis.evidence import NO_RANK_AT_FAULT, Evidence, name, percent
from nvres_collector.analysis.stages import busy_seconds, noise_seconds
from nvres_collector.analysis.statistics import FEWEST, Flags, Ints, mean, median, zeroed

_HEAVIER = {False: 0.10, True: 0.06}
"""To be found, and to stay found."""
_SURELY = 6
"""Standard errors by which a new imbalance must exceed the lower of those."""
_RISEN = 0.1
"""A stage of one rank that is this far behind its own past is about to be found slow."""


def detect(evidence: Evidence) -> Iterator[Finding]:
    profile, held = evidence.measurements.profile, evidence.held("stage_imbalance")
    if len(profile.peers.groups) < 2 or len(profile.window.working) < FEWEST:
        return
    working = busy_seconds(profile)
    typical = median(working, 0)
    stages = _stages(profile, ~evidence.measurements.is_culprit & (typical > 0))
    if len(stages) < 2 or len({profile.ranks[each[0]].on_gpu for each in stages.values()}) > 1:
        return
    seconds = {stage: float(median(typical[columns])) for stage, columns in stages.items()}
    seconds = dict(sorted(seconds.items(), key=lambda item: -item[1]))
    (heaviest, *others), most = seconds, max(seconds.values())
    rest = sum(seconds[stage] for stage in others) / len(others)
    if most / rest - 1 < _HEAVIER[held]:
        return
    label, members = name(heaviest), profile.peers.of(stages[heaviest][0])
    if not held:
        is_new = len(members) == 1 and evidence.measurements.baseline.lately[members[0]] > _RISEN
        if is_new or most - rest < noise_seconds(profile):
            return
        theirs = np.concatenate([stages[stage] for stage in others])
        ratios = np.log(mean(working[:, stages[heaviest]], 1) / mean(working[:, theirs], 1))
        error = np.sqrt(mean((ratios - mean(ratios)) ** 2) / ((ratios == ratios).sum() - 1))
        if not np.log(most / rest) - np.log1p(_HEAVIER[True]) > _SURELY * error:
            return

    ranks = name_ranks([profile.ranks[column].rank for column in members])
    summary = f"{label} has {percent(most / rest - 1)} more work than the other stages"
    advice = f"Move layers from {label} to lighter stages. {NO_RANK_AT_FAULT}"
    if len(members) == 1:
        summary = f"{label} ({ranks}) takes {percent(most / rest - 1)} longer than the other stages"
        advice = (
            f"Move layers from {label} to lighter stages. If it has no more to compute than they "
            f"do, {ranks} is slow: check its GPU and host. A restart in place would not help."
        )
    places = profile.places("work")
    work = zeroed(profile.own[places])
    gaps = median(work[:, stages[heaviest]]) - median(np.delete(work, members, 1))
    times = [f"{name(stage)} {duration(time)}" for stage, time in seconds.items()]
    yield Finding(
        kind="stage_imbalance",
        section=profile.names[places[gaps.argmax()]],
        cost=profile.window.share_of_step(most - sum(seconds.values()) / len(seconds)),
        summary=summary,
        advice=advice,
        evidence=(
            f"working time a step: {listing(times, 8)}",
            f"{label} is {ranks}",
        ),
        restart_helps=False,
    )


def _stages(profile: StepProfile, eligible: Flags) -> dict[str | None, Ints]:
    """The eligible columns of each peer group. Of one that has two clocks, the larger part."""
    stages: dict[str | None, Ints] = {}
    for group in profile.peers.groups:
        first, columns = profile.ranks[group[0]], group[eligible[group]]
        if not first.group_refused and len(columns) > len(stages.get(first.group, ())):
            stages[first.group] = columns
    return stages
