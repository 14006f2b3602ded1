"""Passes on the death that control has found the job to have failed of."""

from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence


def detect(evidence: Evidence) -> list[Finding]:
    verdict = evidence.verdict
    return [verdict] if verdict and verdict.kind == "death" else []
