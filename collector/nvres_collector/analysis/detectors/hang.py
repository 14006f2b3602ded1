"""Passes on the hang that control has diagnosed, or that the job has failed of."""

from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence


def detect(evidence: Evidence) -> list[Finding]:
    finding = evidence.hang.finding if evidence.hang else evidence.verdict
    return [finding] if finding and finding.kind == "hang" else []
