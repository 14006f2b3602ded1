"""Puts into words what concerns the job as a whole."""

from collections.abc import Mapping

import numpy as np

from nvres.wire.telemetry import GpuReading
from nvres.wire.text import duration, name_ranks
from nvres.wire.views import Finding
from nvres_collector.analysis import causes
from nvres_collector.analysis.arrays import median, zeroed
from nvres_collector.analysis.balance import Imbalance, Unevenness
from nvres_collector.analysis.causes import Cause
from nvres_collector.analysis.judge import Judge
from nvres_collector.analysis.phrases import listing, name, percent, slower
from nvres_collector.analysis.standing import Standing

_NO_RESTART = "No rank is at fault, and a restart would not help."


def findings(judge: Judge, gpus: Mapping[int, GpuReading]) -> list[Finding]:
    verdict, standing = judge.verdict, judge.standing
    found = (
        verdict.imbalance and _imbalance(verdict.imbalance, standing),
        verdict.unevenness and _unevenness(verdict.unevenness, standing),
        _slowdown(judge, gpus),
    )
    return [finding for finding in found if finding]


def _imbalance(imbalance: Imbalance, standing: Standing) -> Finding:
    stages = [f"{name(stage)} {duration(time)}" for stage, time in imbalance.seconds.items()]
    heaviest = name(next(iter(imbalance.seconds)))
    members = standing.peers.of(imbalance.columns[0])
    places = standing.places("work")
    work = zeroed(standing.own[places])
    gaps = median(work[:, imbalance.columns]) - median(np.delete(work, members, 1))
    return Finding(
        kind="stage_imbalance",
        section=standing.names[places[gaps.argmax()]],
        cost=standing.window.share_of_step(imbalance.excess),
        summary=f"{heaviest} has {percent(imbalance.heavier)} more work than the other stages",
        advice=f"Move layers from {heaviest} to lighter stages. {_NO_RESTART}",
        evidence=(
            f"working time a step: {listing(stages, 8)}",
            f"{heaviest} is {name_ranks([standing.seats[column].rank for column in members])}",
        ),
        restart_helps=False,
    )


def _unevenness(uneven: Unevenness, standing: Standing) -> Finding:
    summary = f"working time varies by {percent(uneven.variation)} between peers and steps"
    advice = "Give ranks equal work on each step, as by packing or bucketing sequences by length."
    if uneven.pauses > uneven.excess / 2:
        summary = "ranks pause for garbage collection, each at a different moment"
        advice = "Call gc.disable(), and gc.collect() on the same step on all ranks."
    elif uneven.overload and uneven.overload > uneven.variation:
        summary = f"the busiest rank is given {percent(uneven.overload)} more work than its peers"
    elif cause := causes.shortage_of_cpu(standing):
        summary, advice = f"{summary}: {cause.words}", cause.advice
    elif uneven.has_equal_work:
        advice = (
            "Ranks report equal work, so look at what else uses their cores or GPUs, "
            "and at costs that work= does not count."
        )
    return Finding(
        kind="uneven_work",
        cost=standing.window.share_of_step(uneven.excess),
        summary=summary,
        advice=f"{advice} {_NO_RESTART}",
        evidence=(f"the slowest rank of each step is {duration(uneven.excess)} behind the mean",),
        restart_helps=False,
    )


def _slowdown(judge: Judge, gpus: Mapping[int, GpuReading]) -> Finding | None:
    verdict, standing = judge.verdict, judge.standing
    work, steps = verdict.slower_work, verdict.slower_steps
    if (slowdown := steps or work) is None:
        return None
    rise = max(slowdown.now / slowdown.usual - 1, 0)
    cost: float | None = round(rise / (1 + rise), 4)
    if steps is None:
        working = float(np.nan_to_num(median(standing.working)))
        cost = standing.window.share_of_step(working * rise / (1 + rise))
    # Where waiting is not told from work, the wait for a culprit looks like a slower job.
    if (culprits := verdict.blame.culprits) and not (work and standing.has_waits):
        explained = standing.window.share_of_step(culprits[0].excess) or 0
        if explained > (cost or 0) / 3:
            return None
    if verdict.blame.unclear or (cost or 0) < 0.01:
        return None

    unit = "a unit of work" if judge.has_units else "a step"
    evidence = [
        f"{what} {duration(each.now)} for {unit}, and took {duration(each.usual)}"
        for what, each in (("a typical rank works", work), ("stragglers aside, it takes", steps))
        if each
    ]
    cause = causes.of_job(standing, gpus) or _guess(bool(work), standing)
    return Finding(
        kind="job_slowdown",
        cost=cost,
        summary=f"the whole job has become {slower(rise)}: {cause.words}",
        advice=cause.advice,
        evidence=tuple(evidence),
    )


def _guess(works_longer: bool, standing: Standing) -> Cause:
    if works_longer or not standing.names:
        return Cause(
            "all ranks take longer",
            "Look at what they share: data, storage, memory that fills up. If steps have grown, "
            "pass work= to nvres.step(). A restart helps only against what builds up in a process.",
        )
    return Cause(
        "ranks work as fast as before, and wait longer",
        "Look at the network, and at whatever runs outside the timed sections.",
    )
