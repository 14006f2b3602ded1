"""From the library's double, through real ranks and a real collector, to the operator."""

import json
import re
import textwrap
import time

import pytest

from nvres_tui import cli
from nvres_tui.live_jobs import pick_job
from nvres_tui.sources.live import LiveSource
from tests.support.dashboard import LARGE, viewing
from tests.support.fake_gpus import H100, LOST, OVERHEATED
from tests.support.on_fake_gpus import evaluate, start_cuda, uuid_of

ON_THE_HOST = """
    import os, pathlib, time
    import nvres
    from nvres.health import checks
    from tests.support import on_fake_gpus
    from tests.support.jobs import say

    rank = int(os.environ["LOCAL_RANK"])
    checks.GPU_SECONDS = checks.NIC_SECONDS = float(os.environ.get("LOOK_SECONDS", 0.2))
    on_fake_gpus.install()
    on_fake_gpus.start_cuda([3, 1, 0, 2], rank)
"""
TRAINING = f"""{ON_THE_HOST}
    clock = pathlib.Path(os.environ["FAKE_GPUS"], "3102"[rank], "sm_clock")
    while True:
        with nvres.section("forward"):
            time.sleep(0.03 * 1980 / int(clock.read_text()))
        with nvres.section("peers", kind="wait"):
            time.sleep(0.1 - time.monotonic() % 0.1)
        nvres.step()
"""


@pytest.fixture
def ask(capsys):
    """What an operator's command prints as JSON, or None if it fails."""

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            cli.main([*words, "--json"])
        printed = capsys.readouterr().out
        time.sleep(0.2)  # The tests ask in a loop.
        return None if stop.value.code else printed

    return run


def status(ask):
    return json.loads(ask("status") or '{"findings": []}')


def findings(ask, kind):
    return [each for each in status(ask)["findings"] if each["kind"] == kind]


async def test_what_the_gpus_say_reaches_status_findings_and_dashboard(make_host, start_job, ask):
    host = make_host([H100, H100 | OVERHEATED, H100, H100])
    host.add_port("mlx5_0", beside_gpu=0)
    job = start_job(TRAINING, env=host.env)

    def throttled():
        slow = findings(ask, "slow_rank")
        return [each for each in slow if "thermal slowdown" in json.dumps(each)]

    [slow] = job.until(throttled)
    assert slow["ranks"] == [1]
    evidence = " ".join([slow["summary"], *slow["evidence"]])
    assert "1,110 of 1,980 MHz" in evidence
    assert "89 °C" in evidence
    job.until(lambda: all(each["gpu"] for each in status(ask)["ranks"]))
    ranks = status(ask)["ranks"]
    assert [each["gpu"]["uuid"] for each in ranks] == [uuid_of(slot) for slot in (3, 1, 0, 2)]
    assert not findings(ask, "unhealthy")

    host.xid(0, 79)
    [bad] = job.until(lambda: findings(ask, "unhealthy"))
    assert bad["ranks"] == [2]
    assert "Xid 79 (fell off the bus)" in bad["summary"]
    host.set(2, **LOST)
    host.set(3, power_mw="hang")
    job.until(lambda: len(findings(ask, "unhealthy")) == 2)

    async with viewing(LiveSource(pick_job()), LARGE) as viewer:
        await viewer.sees("thermal slowdown", "Xid 79", "the GPU is lost")
    assert (status(ask)["generation"], [rank.code for rank in job.ranks]) == (0, [None] * 4)


def test_a_rank_that_dies_of_its_gpu_says_so_first(make_host, start_job, ask):
    script = f"""{ON_THE_HOST}
    from nvres.rank.runtime import get_runtime

    checks._LAST_CHECK_SECONDS = 60
    nvres.init()
    while not (get_runtime().progress.gpu and get_runtime().link.connected):
        time.sleep(0.02)
    pathlib.Path(os.environ["FAKE_GPUS"], "3", "xids").write_text("48 0")
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    """
    host = make_host([H100] * 4)
    job = start_job(script, ranks=1, env=host.env | {"LOOK_SECONDS": "1000"})
    assert job.wait() == [1]
    job.until(lambda: "Xid 48 (double-bit ECC error)" in (ask("events") or ""))


def test_without_hardware_the_monitor_says_and_loads_nothing(make_host):
    look = textwrap.dedent("""
        from nvres.health.checks import HealthMonitor
        HARDWARE.said = []
        monitor = HealthMonitor(HARDWARE.said.append, HARDWARE.said.append)
        monitor.start()
        monitor.stop()
        monitor._watching.wait()
    """)
    rank = make_host([H100]).process()
    rank(start_cuda, [0])
    rank(evaluate, f"exec({look!r})")
    assert rank(evaluate, "HARDWARE.said, {'torch', 'pynvml'} & set(sys.modules)") == ([], set())


def test_a_restart_ends_the_rank_whose_gpu_is_bad_and_no_other(make_host, start_job, ask):
    script = f"""{ON_THE_HOST}
    import torch, torch.distributed as dist
    from nvres import inprocess
    from nvres.health.checks import check_all

    @inprocess.Wrapper()
    def train(call: inprocess.CallWrapper):
        dist.init_process_group("gloo")
        check_all()
        dist.barrier()
        say(size=dist.get_world_size(), generation=call.iteration)
        while call.iteration == 0:
            if rank == 0 and os.path.exists("fault"):
                raise ValueError("a fault")
            time.sleep(0.02)

    train()
    """
    host = make_host([H100] * 4)
    host.add_port("mlx5_0", beside_gpu=3)
    job = start_job(script, env=host.env | {"LOOK_SECONDS": "1000"})
    job.until(lambda: len(job.said("size")) == 4)
    host.set(1, ecc_errors=1)
    host.set(0, nvlinks="0" * 18)
    host.xid(2, 13)
    host.set_port("mlx5_0", state="1: DOWN", port_xmit_data=2 * 10**12)
    (job.folder / "fault").touch()
    assert job.wait() == [0, 1, 0, 0]
    assert [said["size"] for said in job.said("size") if said["generation"]] == [3, 3, 3]
    assert "a new uncorrectable ECC error" in job.ranks[1].output
    job.until(lambda: "mlx5_0:1 is down" in (ask("events") or ""))


def test_the_launcher_starts_nothing_more_on_a_bad_gpu(make_host, nvres_run):
    script = f"""{ON_THE_HOST}
    from nvres.rank.runtime import get_runtime

    say(started=rank)
    nvres.init()
    while rank == 0 or not (get_runtime().progress.gpu and get_runtime().link.connected):
        time.sleep(0.02)
    pathlib.Path(os.environ["FAKE_GPUS"], "1", "xids").write_text("79 0")
    while not get_runtime().progress.gpu.xids:
        time.sleep(0.02)
    raise RuntimeError("CUDA error: unspecified launch failure")
    """
    env = make_host([H100] * 4).env
    run = nvres_run(script, "--nproc-per-node=2", "--max-restarts=3", env=env)
    assert run.wait() == 1
    assert [said["started"] for said in run.said("started")].count(1) == 1
    assert re.search(r"the GPU of rank 1 on \S+ is bad", run.output)
