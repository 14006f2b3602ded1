"""Passes on the hang that control has diagnosed, or that the job has failed of."""

from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence


def detect(evidence: Evidence) -> list[Finding]:
    if (hang := evidence.hang) and hang.finding is None:
        ranks, others = hang.culprits, f"; {len(hang.waiting)} ranks wait"
        summary = f"rank {ranks[0]} is {hang.where}{others}"
        advice = "See `nvres stacks`, then restart; leave out the rank if it hangs again."
        lines = (f"the job has stood still for {hang.seconds:.0f} s",)
        return [
            Finding(
                kind="hang",
                ranks=ranks,
                cost=1.0,
                summary=summary,
                advice=advice,
                evidence=lines,
                restart_helps=True,
            )
        ]
    finding = evidence.hang.finding if evidence.hang else evidence.verdict
    return [finding] if finding and finding.kind == "hang" else []
