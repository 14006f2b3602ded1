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
from nvres_collector.analysis.shared_losses import Loss

_SHARE = 0.2
_ADVICE = (
    "Give the DataLoader more workers (num_workers, with persistent_workers=True), prepare "
    "samples in advance, or read them from faster storage."
)


def costly_loss(evidence: Evidence) -> Loss | None:
    held = evidence.held("input_bound")
    loss = evidence.measurements.losses.to_input(held)
    return loss if loss and loss.exceeds(_SHARE, held) else None


def detect(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measurements
    profile = measured.profile
    if (loss := costly_loss(evidence)) is None:
        return
    summary = (
        f"all ranks lose {duration(loss.lost)} a step waiting for data, "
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
        evidence=(describe_loss("data holds the job up for", loss, measured),),
        restart_helps=False,
    )
