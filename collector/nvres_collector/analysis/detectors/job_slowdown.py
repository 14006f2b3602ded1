"""The whole job has become slower than it was, and no rank explains that."""

from collections.abc import Iterator

import numpy as np

from nvres.wire.text import duration
from nvres.wire.views import Finding
from nvres_collector.analysis.comparison import StepProfile
from nvres_collector.analysis.evidence import Evidence, Explanation, explain_job, slower
from nvres_collector.analysis.statistics import median


def detect(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measurements
    profile, work, steps = (
        measured.profile,
        measured.work_trend.slowdown,
        measured.step_trend.slowdown,
    )
    if (slowdown := steps or work) is None:
        return
    rise = max(slowdown.now / slowdown.usual - 1, 0)
    cost: float | None = round(rise / (1 + rise), 4)
    if steps is None:
        working = float(np.nan_to_num(median(profile.working)))
        cost = profile.window.share_of_step(working * rise / (1 + rise))
    # Where waiting is not told from work, the wait for a culprit looks like a slower job.
    # So does a culprit without peers, since it is the typical rank of its group.
    culprits = measured.culprits
    if culprits and not (
        work and profile.has_waits and profile.peers.sizes[culprits[0].column] > 1
    ):
        explained = profile.window.share_of_step(culprits[0].excess) or 0
        if explained > (cost or 0) / 3:
            return
    if measured.unclear or (cost or 0) < 0.01:
        return

    unit = "a unit of work" if measured.has_units else "a step"
    lines = [
        f"{what} {duration(each.now)} for {unit}, and took {duration(each.usual)}"
        for what, each in (("a typical rank works", work), ("stragglers aside, it takes", steps))
        if each
    ]
    cause = explain_job(profile, evidence.gpus) or _guess(bool(work), profile)
    yield Finding(
        kind="job_slowdown",
        cost=cost,
        summary=f"the whole job has become {slower(rise)}: {cause.words}",
        advice=cause.advice,
        evidence=tuple(lines),
    )


def _guess(works_longer: bool, profile: StepProfile) -> Explanation:
    if works_longer or not profile.names:
        return Explanation(
            "all ranks take longer",
            "Look at what they share: data, storage, memory that fills up. If steps have grown, "
            "pass work= to nvres.step(). A restart helps only against what builds up in a process.",
        )
    return Explanation(
        "ranks work as fast as before, and wait longer",
        "Look at the network, and at whatever runs outside the timed sections.",
    )
