"""A profile of a job whose CPU runs ahead of its device. Only a card has kernels to show."""

import json

import pytest

from tests.gpu import ON_STAND_IN
from tests.support.cli import nvres, status
from tests.support.profiles import events_by_process, profile

SLOW_KERNEL = """
    from tests.gpu.paced_job import in_bursts, run

    run(in_bursts, seconds=0.05, kernel=0.1)
"""
GRAPH = """
    import time, torch, nvres
    from tests.gpu.device import Graph, gpu, own_device
    from tests.support.jobs import say

    count, graph = torch.zeros(1, device=own_device()), Graph()
    with gpu.graph(graph):
        count += 1
    for step in range(1, 1_000_000):
        with nvres.section("replay"):
            graph.replay()
            time.sleep(0.02)
        nvres.step()
        assert count.item() == step
"""
WAITS_FOR_ITS_NEXT_STEP = """
    import time, nvres
    from tests.gpu.device import hang, own_device

    own_device()
    hang()  # As a receive does that is posted early, it keeps the device busy across steps.
    while True:
        time.sleep(0.05)
        nvres.step()
"""


def blamed():
    return [each["ranks"] for each in status().get("findings", ()) if each["ranks"]]


def test_the_slow_ranks_kernel_is_named_and_its_peer_is_not_blamed_afterwards(start_job, tmp_path):
    job = start_job(SLOW_KERNEL, 2)
    job.until(lambda: [1] in blamed())
    found = profile(path := tmp_path / "trace.json")
    assert (found["slow_rank"], found["peer_rank"]) == (1, 0)
    assert found["ranks"][0]["first_step"] == found["ranks"][1]["first_step"]
    processes = events_by_process(path)
    if not ON_STAND_IN:
        assert any("unload CUPTI" in note for note in found["notes"])
        assert "spin_kernel" in found["kernels"][0]["name"]
        assert not any("nccl" in each["name"].lower() for each in found["kernels"])
        gpus = [events for name, events in processes.items() if ", GPU " in name]
        kernels = [[e["name"] for e in events if e.get("cat") == "kernel"] for events in gpus]
        assert [sum("spin_kernel" in name for name in names) for names in kernels] == [3, 3]
    assert sum(e.get("cat") == "nvres_step" for own in processes.values() for e in own) == 6
    later = status()["step"] + 24
    job.until(lambda: status()["step"] >= later)
    assert all(ranks == [1] for ranks in blamed())


def test_a_graph_that_was_captured_earlier_is_profiled_twice(one_gpu, start_job, tmp_path):
    job = start_job(GRAPH, 1)
    job.until(lambda: status().get("step"))
    for _ in range(2):
        found = profile(tmp_path / "trace.json")
        assert any("elementwise" in each["name"] for each in found["kernels"])
    assert job.ranks[0].code is None


@pytest.mark.long
def test_a_kernel_that_outlasts_the_steps_does_not_stop_the_job(start_job, tmp_path):
    job = start_job(WAITS_FOR_ITS_NEXT_STEP, 1)
    job.until(lambda: status().get("ranks"))
    found = job.until(lambda: nvres("profile", "--json", "-o", str(tmp_path / "trace.json"))[1])
    assert any("far behind its CPU" in note for note in json.loads(found)["notes"])
