"""All ranks alike lose much of each step to data."""

from collections.abc import Iterator

from nvres.wire.text import duration
from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import (
    NO_RANK_AT_FAULT,
    Evidence,
    describe_loss,
    percent,
    shortage_of_cpu,
)

_SHARE = 0.2
_ADVICE = (
    "Give the DataLoader more workers (num_workers, with persistent_workers=True), prepare "
    "samples in advance, or read them from faster storage."
)


def detect(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measurements
    loss, profile = measured.losses.to_input(), measured.profile
    if loss is None or not loss.exceeds(_SHARE, evidence.held("input_bound")):
        return
    who = "every rank waits" if len(profile.peers.groups) == 1 else "the pipeline waits"
    summary = (
        f"the job is input-bound: {who} {duration(loss.lost)} a step for data, "
        f"which is {percent(loss.share)} of the step"
    )
    advice = _ADVICE
    if cause := shortage_of_cpu(profile):
        summary, advice = f"{summary}; {cause.words}", f"{cause.advice} {advice}"
    yield Finding(
        kind="input_bound",
        section=profile.longest_section("input"),
        cost=round(loss.share, 4),
        summary=summary,
        advice=f"{advice} {NO_RANK_AT_FAULT}",
        evidence=(describe_loss("a typical rank waits", loss, measured),),
        restart_helps=False,
    )
