"""Ranks that wait longer for their data than their peers do."""

from nvres.wire.views import Finding
from nvres_collector.analysis.comparison import INPUT
from nvres_collector.analysis.detectors.slow_rank import describe_culprits
from nvres_collector.analysis.evidence import Evidence


def detect(evidence: Evidence) -> list[Finding]:
    culprits = [each for each in evidence.measurements.culprits if each.aspect == INPUT]
    return describe_culprits("slow_input", culprits, evidence)
