"""`nvres profile` and the dashboard's key, on real jobs."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from textwrap import dedent, indent

import pytest

from nvres.wire import profiles
from nvres.wire.errors import NvresError
from nvres_tui.live_jobs import pick_job
from nvres_tui.profiling.capture import take_profile
from nvres_tui.sources.live import LiveSource
from tests.support.cli import final_status, nvres, status
from tests.support.dashboard import viewing
from tests.support.profiles import assert_perfetto_reads_all, events_by_process, profile
from tests.support.scenes import Scene, SceneSource

SCRIPT = """
import os, sys, time
from pathlib import Path
{before}
import torch, torch.distributed as dist
import nvres
from nvres.inprocess import Wrapper
from tests.support.jobs import say

rank = int(os.environ["RANK"])
is_profiled = torch.autograd._profiler_enabled

def train():
    say(began=is_profiled())
    dist.init_process_group("gloo")
    nvres.watch()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    done, step = torch.zeros(1), 0
    while not done:
        with nvres.section("prepare"):
{work}
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        say(step=step, is_profiled=is_profiled(), weights=model.module.weight.tolist())
        dist.all_reduce(done.fill_(Path("done").exists()))

{call}
"""


def script(work="time.sleep(0.05)", before="", call="train()"):
    return SCRIPT.format(work=indent(dedent(work), " " * 12), before=dedent(before), call=call)


def training(job, steps=3):
    job.until(lambda: (status().get("step") or 0) >= steps and status()["state"] == "running")
    return job


def finish(job):
    (job.folder / "done").touch()
    assert job.wait() == [0] * len(job.ranks)


def profiled_steps(job, process):
    return [s["step"] for s in job.said("step") if s["process"] == process and s["is_profiled"]]


def timeline():
    return nvres("events")[1]


async def test_it_shows_where_the_slow_rank_loses_its_time(start_job, tmp_path, monkeypatch):
    work = """
        time.sleep(0.25 if rank == 1 else 0.02)
        if rank == 1:
            torch.arange(20000.0).flip(0).sort()
    """
    job = start_job(script(work), ranks=3)
    job.until(lambda: any(f["kind"] == "slow_rank" for f in status().get("findings", ())))
    found = profile(path := tmp_path / "trace.json", "--steps", "2")

    peer, first = found["peer_rank"], found["ranks"][0]["first_step"]
    assert (found["schema"], found["slow_rank"], found["notes"]) == (1, 1, [])
    names = [each["name"] for each in found["operators"]]
    assert names[0] == "(outside any operator, in prepare)" and "aten::sort" in names
    assert not any("c10d" in name for name in names)
    processes, host = events_by_process(path), found["ranks"][0]["host"]
    assert list(processes) == [f"rank 1 on {host}", f"rank {peer} on {host}"]
    for events in processes.values():
        steps = [e["name"] for e in events if e.get("cat") == "nvres_step"]
        assert steps == [f"step {first}", f"step {first + 1}"]
        assert sum(e["name"] == "aten::addmm" for e in events) == 2
    assert profiled_steps(job, 1) == profiled_steps(job, peer) == [first - 1, first]
    assert not profiled_steps(job, 2 - peer)

    with monkeypatch.context() as patch:
        patch.setenv("NVRES_KEY", nvres("key", "--view-only")[1].strip())
        code, _, err = nvres("profile", "-o", str(tmp_path / "refused.json"))
    assert code == 1 and "view-only" in err

    monkeypatch.chdir(tmp_path)
    async with viewing(LiveSource(pick_job())) as viewer:
        await viewer.sees("RUNNING")
        await viewer.press("P")
        await viewer.sees("worst rank and a typical peer")
        await viewer.press("y")
        await viewer.sees("Where rank 1 loses time", "outside any operator", "Wrote")
    [written] = tmp_path.glob("profile-*.json")
    assert len(events_by_process(written)) == 2
    assert timeline().count("asked to profile") == 2
    finish(job)


async def test_a_read_only_dashboard_has_no_profile():
    async with viewing(SceneSource(Scene().run(), read_only="this is a replay")) as viewer:
        await viewer.sees("read-only")
        await viewer.press("P", "?")
        await viewer.sees("Show that view")
        assert "Profile" not in viewer.words


@pytest.mark.long
def test_perfetto_reads_a_real_trace(start_job, tmp_path):
    training(start_job(script(), ranks=2))
    profile(path := tmp_path / "trace.json")
    assert_perfetto_reads_all(path)


@pytest.mark.long
def test_a_clock_that_is_ahead_is_put_right(start_job, tmp_path):
    library, source = tmp_path / "clock.so", Path(__file__).parents[1] / "support/clock_ahead.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-DAHEAD=7", "-o", library, source], check=True)
    before = f"""
        if os.environ["RANK"] == "1" and "LD_PRELOAD" not in os.environ:
            more = {{"LD_PRELOAD": "{library}", "PYTHONPATH": os.pathsep.join(sys.path)}}
            os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | more)
    """
    training(start_job(script(before=before), ranks=2))
    found = profile(path := tmp_path / "trace.json", "--ranks", "0,1", "--steps", "5")
    other = found["ranks"][1]
    error = other["clock_error_seconds"]
    assert abs(other["clock_ahead_seconds"]) == pytest.approx(7, abs=error)
    # No rank can pass a step's collective before the other has begun that step's backward pass.
    one, two = (
        [e["ts"] for e in events if e["name"] == "aten::addmm"]
        for events in events_by_process(path).values()
    )
    assert len(one) == len(two) == 5
    for earlier, later in pairwise(zip(one, two, strict=True)):
        assert max(earlier) < min(later) + error * 1e6


@pytest.mark.long
def test_a_large_trace_blames_nobody_and_changes_nothing(start_job, tmp_path):
    """The profiled rank is slower for many steps, and saves for longer than a hang takes."""
    before = """
        import ctypes
        from nvres.torch_private.profiler import Session
        def slow_stop(self, stop=Session.stop):
            ctypes.PyDLL(None).sleep(14)
            return stop(self)
        Session.stop = slow_stop
    """
    work = """
        time.sleep(0.1 + 0.2 * is_profiled())
        for _ in range(1000 * is_profiled()):
            torch.ones(1)
    """
    call = "Wrapper(soft_timeout=10, hard_timeout=60)(train)()"
    job = training(start_job(script(work, before, call), ranks=3), steps=30)
    code, out, err = nvres("profile", "--ranks", "1", "--steps", "50", "-o", f"{tmp_path}/t.json")
    assert code == 0 and "Where rank 1 spends a step" in out, err
    assert " MB: " in err
    training(job, status()["step"] + 30)
    finish(job)
    assert final_status(job)["restart_count"] == 0
    events = map(json.loads, nvres("events", "--json")[1].splitlines())
    assert not [event["text"] for event in events if event["kind"] == "finding"]

    last = profiled_steps(job, 1)[-1] + 1
    plain = training(start_job(script("pass"), ranks=3), steps=last)
    finish(plain)
    weights = [[s["weights"] for s in each.said("step")][:last] for each in (job, plain)]
    assert weights[0] == weights[1]


@pytest.mark.long
def test_compiled_code_is_profiled_and_not_compiled_again(start_job, tmp_path):
    before = """
        import torch, nvres
        def backend(graph, inputs):
            os.write(1, b'SAID {"compiled": 1}\\n')
            return graph
        @torch.compile(backend=backend)
        def compiled(x):
            with nvres.section("inner"):
                x = x.sin()
                torch._dynamo.graph_break()
            with torch.profiler.record_function("scope"):
                return x.cos()
    """
    job = training(start_job(script("compiled(torch.ones(3)); time.sleep(0.05)", before), ranks=1))
    graphs = len(job.said("compiled"))
    found = profile(tmp_path / "trace.json")
    assert {"aten::sin", "aten::cos"} <= {each["name"] for each in found["operators"]}
    finish(job)
    assert len(job.said("compiled")) == graphs > 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("trouble", "call", "complaint", "codes"),
    [
        ("raise ValueError", "Wrapper()(train)()", "restart", [0, 0]),
        ("raise ValueError", "train()", "has ended|is restarting", [1, 1]),
        ("Path('done').touch()", "train()", "has ended", [0, 0]),
        ("torch.profiler.profile().__enter__().stop()", "train()", "stood aside", [0, 0]),
    ],
)
def test_trouble_in_mid_profile_is_told_plainly(
    start_job, tmp_path, trouble, call, complaint, codes
):
    work = f"""
        time.sleep(0.05)
        if is_profiled() and rank == 1:
            {trouble}
    """
    job = training(start_job(script(work, call=call), ranks=2))
    with pytest.raises(NvresError, match=f"was not profiled: .*({complaint})"):
        take_profile(pick_job(), (0, 1), 50, tmp_path / "trace.json", lambda _: None)
    if "Wrapper" in call:
        job.until(lambda: len(job.said("began")) == 4)
    (job.folder / "done").touch()
    assert job.wait() == codes
    assert not any(each["began"] for each in job.said("began"))
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.long
def test_an_operator_who_is_killed_leaves_no_profiler_on(start_job, tmp_path):
    job = training(start_job(script("time.sleep(0.05 + is_profiled())"), ranks=1))
    words = ["profile", "--steps", str(profiles.MOST_STEPS), "-o", tmp_path / "trace.json"]
    with subprocess.Popen([sys.executable, "-m", "nvres_tui", *words]) as operator:
        job.until(lambda: profiled_steps(job, 0))
        assert "is profiling it" in nvres("profile", "-o", str(tmp_path / "second.json"))[2]
        operator.kill()
    job.until(lambda: not job.said("step")[-1]["is_profiled"])
    assert len(profiled_steps(job, 0)) < profiles.MOST_STEPS
    assert profile(tmp_path / "next.json", "--steps", "1")["steps"] == 1
