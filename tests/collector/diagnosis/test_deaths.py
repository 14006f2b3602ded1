"""What kind of death an exit was, and whether it counts against the host."""

import pytest
from msgspec.structs import replace

from nvres.wire.locations import Location
from nvres.wire.memory import MemoryGrowth
from nvres.wire.nodes import Exited
from nvres_collector.diagnosis.deaths import of_exit

KEEPS = Location("/train.py", 12, "main")
GROWTH = MemoryGrowth(0, used=9 * 10**9, grown=8 * 10**9, seconds=40, location=KEEPS)


def raised(summary, **more):
    return Exited(1, 1, summary, "Traceback", **more)


@pytest.mark.parametrize(
    ("exited", "reason", "blames_host"),
    [
        (raised("KeyError: 3"), "exception", False),
        (raised("AcceleratorError: CUDA error: uncorrectable ECC error"), "exception", True),
        (raised("AcceleratorError: CUDA error: device-side assert triggered"), "exception", False),
        (raised("AcceleratorError: CUDA error: invalid device ordinal"), "exception", False),
        (raised("OutOfMemoryError: CUDA out of memory"), "out_of_memory", False),
        (raised("RuntimeError: Connection closed by peer", secondary=True), "collective", False),
        (Exited(1, 3), "exit", False),
        (Exited(1, -11), "crashed", True),
        (Exited(1, -6, aborted_waiting=True), "crashed", False),
        (Exited(1, -9, oom_kills=0), "killed", True),
        (Exited(1, -9, oom_kills=1), "out_of_memory", False),
        (Exited(1, -15, oom_kills=1), "killed", True),
    ],
)
def test_a_scripts_fault_is_not_its_hosts(exited, reason, blames_host):
    death = of_exit(exited, None, peers_grow=False)
    assert (death.finding.reason, death.blames_host) == (reason, blames_host)


@pytest.mark.parametrize(("kills", "count"), [(1, "counted 1 kill"), (None, "keeps no count")])
def test_a_kill_for_memory_has_its_growth_its_line_and_the_cgroups_count(kills, count):
    finding = of_exit(Exited(1, -9, oom_kills=kills), GROWTH, peers_grow=False).finding
    assert (finding.location, finding.restart_helps) == (KEEPS, False)
    assert "grown by 8 GB in 40 s to 9 GB, while its peers stayed flat" in finding.summary
    assert ("probably" in finding.summary) == (kills is None)
    assert count in finding.evidence[0]


def test_a_little_growth_far_from_any_limit_explains_no_kill():
    growth = replace(GROWTH, grown=30 * 10**6, free=500 * 10**9)
    assert of_exit(Exited(1, -9, oom_kills=0), growth, peers_grow=False).finding.reason == "killed"


@pytest.mark.parametrize(("of", "line"), [("host", None), ("gpu", KEEPS)])
def test_only_a_gpus_growth_explains_that_it_is_full(of, line):
    exited = raised("OutOfMemoryError: CUDA out of memory")
    assert of_exit(exited, replace(GROWTH, of=of), peers_grow=False).finding.location == line
