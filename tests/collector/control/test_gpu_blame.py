"""Who is blamed when a job on GPUs stands still, from each device's state and started counts."""

import pytest
from msgspec.structs import replace

from tests.simulation.gpu_job import GpuJob
from tests.simulation.job import TIMEOUTS
from tests.simulation.world import World

WAITS = {"device": "waiting", "collectives": {"0": 8}, "in_collective": True}
HUNG_GPU = {"device": "working", "collectives": {"0": 7}, "in_collective": False}
HUNG_CPU = {"device": "idle", "collectives": {"0": 7}, "in_collective": False}
UNKNOWN = {"device": "waiting", "collectives": {}, "in_collective": True}
SILENT = None
"""Its last pulse was of a rank that trains."""


def standstill(pulses):
    """The finding, and the restart that follows it."""
    world = World(seed=0, monitored=True)
    job = GpuJob(world)
    assert world.run(10, until=lambda: job.is_stepping(0))
    world.run(2)
    for rank, fields in zip(job.ranks, pulses, strict=True):
        rank.hung, rank.frozen = True, fields is SILENT
        rank.pulse = lambda pulse=rank.pulse, fields=fields: replace(pulse(), **fields)
    (run,) = world.collector.runs.values()
    assert world.run(2 * TIMEOUTS.soft, until=lambda: world.state.timeline.open_findings.findings)
    (finding,) = world.state.timeline.open_findings.findings
    assert world.run(TIMEOUTS.soft, until=lambda: run.job.state.restarts.history)
    return finding, run.job.state.restarts.history[0]


@pytest.mark.parametrize(
    ("pulses", "where"),
    [
        pytest.param([WAITS, WAITS, HUNG_GPU, WAITS], "stuck in a GPU kernel", id="hung GPU"),
        pytest.param([WAITS, WAITS, HUNG_CPU, WAITS], "stuck after step", id="hung CPU"),
        pytest.param([WAITS, WAITS, SILENT, WAITS], "unresponsive", id="frozen rank"),
        pytest.param([SILENT, WAITS, HUNG_GPU, WAITS], "stuck in a GPU", id="silent waiter, GPU"),
        pytest.param([SILENT, WAITS, HUNG_CPU, WAITS], "stuck after", id="silent waiter, CPU"),
        pytest.param([UNKNOWN, UNKNOWN, HUNG_CPU, UNKNOWN], "stuck after", id="no counts"),
    ],
)
def test_the_rank_that_holds_up_the_others_is_named_and_nobody_who_waits(pulses, where):
    finding, restart = standstill(pulses)
    assert (finding.ranks, restart.cause, restart.ranks) == ((2,), "hang", (2,))
    assert finding.summary.startswith(f"rank 2 is {where}")
    assert restart.detail.startswith(where)


@pytest.mark.parametrize("pulse", [WAITS, UNKNOWN])
def test_with_no_evidence_nobody_is_singled_out(pulse):
    finding, restart = standstill([pulse] * 4)
    assert (finding.reason, finding.ranks, restart.ranks) == ("in_flight", (), (0, 1, 2, 3))
    assert any("none is singled out" in line for line in finding.evidence)
