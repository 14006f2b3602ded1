"""The real CUDA driver and the real NVML."""

import re

import pytest

pytestmark = pytest.mark.usefixtures("one_gpu")

CHECKS = """
    import os, time
    import msgspec, torch
    import nvres
    from nvres.device import cuda_devices
    from nvres.health import checks
    from nvres.health.checks import check_all
    from nvres.rank.runtime import get_runtime
    from tests.support.jobs import say

    def contexts():
        return [device.index for device in cuda_devices() or () if device.in_use]

    def plain(results):
        return {result.check: [result.status, result.broken] for result in results}

    nvres.init()
    early = [checks.check_cuda(), checks.check_gpu(), checks.check_nvlink(), checks.check_nic()]
    say(early=plain(early), contexts=contexts(), initialised=torch.cuda.is_initialized())

    last = torch.cuda.device_count() - 1
    torch.cuda.set_device(last)
    held = torch.ones(2**28, dtype=torch.uint8, device="cuda")
    results = plain(check_all())
    while not (get_runtime().progress.gpu and get_runtime().progress.gpu.memory_used >= len(held)):
        time.sleep(0.05)
    card = torch.cuda.get_device_properties(last)
    gpu = msgspec.to_builtins(get_runtime().progress.gpu)
    say(gpu=gpu, uuid=str(card.uuid), memory=card.total_memory, results=results)
    say(used=contexts(), last=last)

    held.add_(1)
    graph, looked_at = torch.cuda.CUDAGraph(), get_runtime().progress.gpu
    with torch.cuda.graph(graph):
        held.add_(1)
        for _ in range(2):  # One whole look falls inside the capture.
            while get_runtime().progress.gpu is looked_at:
                time.sleep(0.05)
            looked_at = get_runtime().progress.gpu
    graph.replay()
    say(replayed=held[0].item())

    try:
        torch.empty(2**44, device="cuda")
    except torch.OutOfMemoryError:
        say(after_oom=plain([checks.check_cuda()]))
    try:
        held[torch.tensor([2**30], device="cuda")].item()
    except RuntimeError:
        say(after_assert=plain(check_all()))
    os._exit(0)
"""


def test_readings_and_checks(start_job):
    job = start_job(CHECKS, ranks=1)
    assert job.wait() == [0]

    [before] = job.said("early")
    assert (before["contexts"], before["initialised"]) == ([], False)
    assert "fail" not in [status for status, _ in before["early"].values()]

    [seen], [contexts] = job.said("gpu"), job.said("used")
    gpu = seen["gpu"]
    assert contexts["used"] == [contexts["last"]], "no context on any other device"
    assert gpu["uuid"].endswith(seen["uuid"])
    assert 0.9 < gpu["memory_total"] / seen["memory"] < 1.1
    assert 0 < gpu["sm_clock_mhz"] <= gpu["max_sm_clock_mhz"]
    assert 0 < gpu["temperature_c"] < 110
    assert gpu["throttle_reasons"] is not None
    assert seen["results"]["gpu"] == seen["results"]["cuda"] == ["pass", None]

    assert job.said("replayed")[0]["replayed"] == 3
    assert job.said("after_oom")[0]["after_oom"] == {"cuda": ["pass", None]}
    broken = job.said("after_assert")[0]["after_assert"]
    assert (broken["cuda"], broken["gpu"]) == (["fail", "process"], ["pass", None])


def run_module(start_job, module):
    job = start_job(f"import runpy; runpy.run_module({module!r}, run_name='__main__')", ranks=1)
    assert job.wait(200) == [0]
    return job.output


def test_doctor(start_job, gpu_count):
    report = run_module(start_job, "nvres.health.doctor")
    assert re.search(r"^(ok|warn) +GPU \d", report, re.MULTILINE)
    assert bool(re.search(r"^\w+ +speed", report, re.MULTILINE)) == (gpu_count > 1)


def test_the_doctor_s_product_is_exact(start_job):
    rate = re.search(r"\[(.+), true\]", run_module(start_job, "nvres.health.matmul"))
    assert 1e11 < float(rate[1]) < 1e17
