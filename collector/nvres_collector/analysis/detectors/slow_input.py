"""Ranks that wait longer for their data than their peers do."""

from nvres.wire.views import Finding
from nvres_collector.analysis.comparison import INPUT
from nvres_collector.analysis.detectors.input_bound import costly_loss
from nvres_collector.analysis.detectors.slow_rank import describe_culprits
from nvres_collector.analysis.evidence import Evidence


def detect(evidence: Evidence) -> list[Finding]:
    culprits = [each for each in evidence.measurements.culprits if each.aspect == INPUT]
    if culprits and evidence.measurements.losses.prefetches and costly_loss(evidence):
        return []
    return describe_culprits("slow_input", culprits, evidence)
