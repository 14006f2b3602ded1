"""The commands against real ranks and a real collector."""

import os
import pty
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

import pytest

from nvres.wire import discovery
from nvres.wire.operator import GetEvents, Jobs, ListJobs
from nvres_tui.client import Client, Unreachable
from tests.support.ports import free_port
from tests.support.waiting import until

NVRES = [sys.executable, "-m", "nvres_tui"]
WRAPPED = """
    import os, time
    import nvres
    from nvres import inprocess

    @inprocess.Wrapper()
    def train(call: inprocess.CallWrapper):
        step = 0
        while not os.path.exists("stop"):
            with nvres.section("forward"):
                time.sleep(0.02)
            nvres.step(number=(step := step + 1))
            if call.iteration == 0 and os.environ["RANK"] == "1" and os.path.exists("fail"):
                raise ValueError("bad batch")

    train()
"""
PLAIN = """
    import time
    import nvres

    while True:
        time.sleep(0.05)
        nvres.step()
"""
MISMATCHED = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20 if dist.get_rank() == 1 else 30):
        model(torch.ones(4)).backward()
        optimizer.step()
    dist.barrier()
"""


@contextmanager
def started(*arguments, **options):
    command = [*NVRES, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def stepping(nvres, *job):
    result = nvres("status", *job, "--json")
    now = result.json if result.code == 0 else {}
    steps = [rank["step"] for rank in now.get("ranks", ()) if rank["state"] == "active"]
    return now.get("state") == "running" and steps and all(steps) and now


def answered_on_a_terminal(answer, *arguments):
    ours, theirs = pty.openpty()
    try:
        os.write(ours, f"{answer}\n".encode())
        return subprocess.run([*NVRES, *arguments], stdin=theirs, capture_output=True, text=True)
    finally:
        os.close(ours)
        os.close(theirs)


def test_a_job_from_its_start_to_its_report(nvres, start_job):
    job = start_job(WRAPPED, ranks=3, env={"NVRES_JOB": "llama"})
    now = job.until(lambda: stepping(nvres))
    assert (now["schema"], now["job"], now["live"], now["world_size"]) == (1, "llama", True, 3)
    assert {rank["pid"] for rank in now["ranks"]} == {rank.pid for rank in job.ranks}
    assert nvres("top").out.startswith("llama: running\n")
    assert "train.py" in nvres("stacks", "--wait", 60).out
    assert nvres("explain").out.startswith("# llama: running\n")

    with started("events", "--follow") as follower:
        assert "started" in follower.stdout.readline()
        (job.folder / "fail").touch()
        job.until(lambda: (now := stepping(nvres)) and now["generation"] == 1)

        assert nvres("restart").failed_with(2, "add --yes")
        assert nvres("restart", "--yes", "--exclude-rank", 9).failed_with(1, "no active rank 9")
        declined = answered_on_a_terminal("", "restart")
        assert declined.returncode == 1
        assert "Restart llama (generation 1, 3 ranks) now?" in declined.stderr
        confirmed = answered_on_a_terminal("y", "restart", "--reason", "a test")
        assert confirmed.returncode == 0, confirmed.stderr
        assert re.search(
            r"in the same processes, .+ until the .+: generation 2, 3 ranks.\n"
            r"It went back to step 0, and lost \d+ steps?: .+\n$",
            confirmed.stdout,
        )
        assert "generation 3, 2 ranks" in nvres("restart", "--yes", "--exclude-rank", 2).out

        job.until(lambda: stepping(nvres))
        (job.folder / "stop").touch()
        followed = follower.stdout.read()
        assert follower.wait() == 0
    job.until(lambda: not discovery.announced())

    assert "a test" in followed
    assert nvres("events", "llama").out.split("\n", 1)[1] == followed
    assert "ValueError: bad batch" in nvres("events", "llama", "--details").out
    last, report = (nvres(command, "llama", "--json").json for command in ("status", "report"))
    assert (last["state"], last["live"]) == ("finished", False)
    assert report["restarts"] == last["restarts"]
    assert [each["cause"] for each in last["restarts"]] == ["exception", "operator", "operator"]
    assert report["repeated_steps"] == sum(each["steps_lost"] for each in last["restarts"])
    assert report["repeated_steps"] > 0 and report["time_spent"]["restarts"] > 0
    assert report["hosts"] == []  # The script's own error is not held against its host.
    assert "forward" in nvres("report", "llama", "--csv").out


def test_a_standalone_collector_with_two_jobs(nvres, start_job, monkeypatch, tmp_path):
    metrics = f"127.0.0.1:{free_port()}"
    with started("collector", "--bind", "127.0.0.1:0", "--metrics", metrics) as collector:
        assert "Listening" in collector.stdout.readline()
        [address] = (file.address for file in discovery.announced())
        assert nvres("status", address).failed_with(1, f"no job is running at {address}")
        for name in ("first", "second"):
            start_job(PLAIN, ranks=1, env={"NVRES_JOB": name, "NVRES_COLLECTOR": str(address)})
        until(lambda: stepping(nvres, "first") and stepping(nvres, "second"))

        assert nvres("status").failed_with(2, "2 jobs are running", "first", "second")
        assert nvres("jobs").out.count(str(address)) == 2
        assert nvres("restart", "first").failed_with(1, "nvres-run", "Wrapper")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        until(lambda: b'training_job="second"' in direct.open(f"http://{metrics}/metrics").read())

        view_only = nvres("key", "--view-only").out
        with monkeypatch.context() as stranger:
            stranger.setenv("NVRES_HOME", str(tmp_path / "another home"))
            stranger.setenv("NVRES_COLLECTOR", str(address))
            assert nvres("status", "first").failed_with(1, "does not accept this key", "NVRES_KEY")
            stranger.setenv("NVRES_KEY", view_only)
            assert "started" in nvres("events", "first").out
            assert nvres("restart", "first", "--yes").failed_with(1, "view-only")
            assert nvres("report", "first").failed_with(1, "no journal", "collector's host")

        with Client(address) as client:
            run = client.ask(ListJobs(), Jobs).jobs[0].run
            collector.send_signal(signal.SIGSTOP)
            os.waitpid(collector.pid, os.WUNTRACED)
            with pytest.raises(Unreachable, match="gave no answer"):
                client.ask(GetEvents(run), object, timeout=0.2)
            collector.send_signal(signal.SIGCONT)
            assert len(client.ask(ListJobs(), Jobs).jobs) == 2  # And not the late answer.

    assert nvres("status", address).failed_with(1, "no collector listens", "reads the journal of")
    assert nvres("status", "first", "--json").json["live"] is False
    assert "started" in nvres("events", "first").out


def test_a_live_hang_is_explained_by_each_command(nvres, nvres_run):
    launcher = nvres_run(MISMATCHED, "--standalone", "--nproc-per-node=3")
    launcher.until(lambda: "Reason: mismatch" in nvres("status").out)
    stacks = nvres("stacks", "--wait", 60).out
    assert "Reason: mismatch" in stacks and "rank 1: barrier" in stacks
    assert "library frames" in stacks and "_tensor.py" not in stacks
    assert "_tensor.py" in nvres("stacks", "--wait", 60, "--json").out
    page = nvres("explain").out
    assert "**Culprit:** rank 1 on " in page and "train.py:10\n" in page
    assert nvres("explain", "--json").json["live"]
