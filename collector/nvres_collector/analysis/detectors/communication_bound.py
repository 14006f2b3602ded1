"""All ranks alike lose much of each step to communication."""

from collections.abc import Iterator

from nvres.wire.text import duration
from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import NO_RANK_AT_FAULT, Evidence, describe_loss, percent

_SHARE = 0.25


def detect(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measurements
    loss = measured.losses.to_communication()
    if loss is None or not loss.exceeds(_SHARE, evidence.held("communication_bound")):
        return
    yield Finding(
        kind="communication_bound",
        section=measured.profile.longest_section("wait"),
        cost=round(loss.share, 4),
        summary=f"all ranks spend {duration(loss.lost)} a step communicating, in collectives such "
        f"as the gradients' all-reduce, which is {percent(loss.share)} of the step",
        advice="Check the network and interconnect between the ranks, or communicate less: "
        "accumulate gradients over more batches (no_sync), enlarge the batch, or reduce in a "
        f"lower precision. {NO_RANK_AT_FAULT}",
        evidence=(describe_loss("even the last rank to arrive waits", loss, measured),),
        restart_helps=False,
    )
