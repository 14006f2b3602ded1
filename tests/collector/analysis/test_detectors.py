"""Detectors by themselves, on evidence that is set out by hand."""

from nvres.wire.telemetry import Health
from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence
from nvres_collector.analysis.findings import detect
from nvres_collector.analysis.job_layout import JobLayout
from nvres_collector.analysis.measurements import Measurements
from tests.support.scenes import Scene


def evidence(gpus=None, **more):
    """Of a job that has sent no timings. `gpus` maps ranks to a `GpuReading`."""
    return Evidence(Measurements(JobLayout()), gpus or {}, **more)


def test_ranks_that_fail_a_check_alike_share_a_finding():
    scene = Scene().run()
    for rank in (1, 3):
        scene.presence(rank).health["gpu"] = Health("gpu", "fail", "Xid 48", "hardware")
    [finding] = detect(evidence(ranks=scene.status().ranks))
    assert (finding.kind, finding.ranks) == ("unhealthy", (1, 3))


def test_a_finding_holds_for_its_own_ranks_only():
    known = evidence(previous=(Finding(kind="hot", ranks=(1,), summary="", advice=""),))
    assert known.held("hot") and known.held("hot", 1)
    assert not known.held("hot", 2) and not known.held("cold")
