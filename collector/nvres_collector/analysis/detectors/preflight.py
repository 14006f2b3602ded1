"""Passes on the bad hosts that --preflight has found, if the job could not start without them."""

from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence


def detect(evidence: Evidence) -> list[Finding]:
    verdict = evidence.verdict
    return [verdict] if verdict and verdict.kind == "preflight" else []
