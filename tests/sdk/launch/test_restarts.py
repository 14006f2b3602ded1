"""The ladder on one node, with real workers."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from nvres.wire import discovery
from tests.sdk.launch.scripts import PLAIN, WRAPPED, stepped
from tests.support.cli import nvres, status
from tests.support.waiting import until


def restarts():
    return [(each["cause"], each["how"], each["ranks"]) for each in status()["restarts"]]


def test_an_unmodified_script_restarts_for_every_cause(nvres_run, tmp_path):
    run = nvres_run(PLAIN, "--nproc-per-node=3", "--max-restarts=3", "--hang-timeout=6")
    stepped(run, 0, 3)
    (tmp_path / "raise1").touch()
    os.kill(stepped(run, 1, 3)[0]["pid"], signal.SIGKILL)
    stepped(run, 2, 3)
    assert nvres("restart", "--yes")[0] == 0
    stepped(run, 3, 3)
    (tmp_path / "hang2").touch()
    stepped(run, 4, 3)
    (tmp_path / "finish").touch()
    assert run.wait() == 0, "the operator's restart is free"
    assert restarts() == [
        ("exception", "all_processes", [1]),
        ("died", "all_processes", [0]),
        ("operator", "all_processes", []),
        ("hang", "all_processes", [2]),
    ]
    said = run.said("pid")
    assert len({facts["port"] for facts in said}) > 1
    for source in ("torch", "numpy", "python"):
        assert len({facts["random"][source] for facts in said}) == 15, f"{source} is not reseeded"
    assert re.search(
        r"nvres: restarting all .*1 of 3.*rank 1 on \S+: ValueError: asked", run.output
    )
    assert "restarting all processes for generation 3: " in run.output, "it uses no restart"


def test_under_a_wrapper_only_the_broken_worker_is_replaced(nvres_run, tmp_path):
    run = nvres_run(WRAPPED, "--nproc-per-node=3", "--max-restarts=2")
    first = stepped(run, 0, 3)
    (tmp_path / "raise1").touch()
    assert pids(stepped(run, 1, 3)) == pids(first)
    os.kill(first[0]["pid"], signal.SIGKILL)
    second = stepped(run, 2, 3)
    assert pids(second)[1:] == pids(first)[1:] and second[0]["pid"] != first[0]["pid"]
    assert second[0]["born_with"] == first[0]["born_with"]
    frozen = psutil.Process(second[2]["pid"])
    frozen.suspend()
    third = stepped(run, 3, 3)
    assert pids(third)[:2] == pids(second)[:2] and not frozen.is_running()
    os.kill(third[1]["pid"], signal.SIGSEGV)
    assert run.wait() == 1
    assert restarts()[:3] == [
        ("exception", "in_process", [1]),
        ("died", "replaced", [0]),
        ("hang", "replaced", [2]),
    ]
    summary = run.output[run.output.rindex("nvres: rank") :]
    assert re.match(r"nvres: rank 1 on \S+: killed by SIGSEGV\n.*--max-restarts=2", summary)
    assert run.output.count("killed by SIGSEGV") == 1


def test_losing_the_applications_store_restarts_all_processes(nvres_run, tmp_path):
    run = nvres_run(WRAPPED, "--nproc-per-node=2", "--max-restarts=1", args=["--own-store"])
    first = stepped(run, 0, 2)
    os.kill(first[0]["pid"], signal.SIGKILL)
    assert not set(pids(stepped(run, 1, 2))) & set(pids(first))
    (tmp_path / "finish").touch()
    assert run.wait() == 0
    assert restarts() == [("died", "all_processes", [0])]


def test_the_summary_has_the_first_cause_and_not_its_echoes(nvres_run, tmp_path):
    run = nvres_run(PLAIN, "--nproc-per-node=4")
    stepped(run, 0, 4)
    (tmp_path / "raise2").touch()
    assert run.wait() == 1
    summary = run.output[run.output.index("nvres: rank") :]
    assert re.match(r"nvres: rank 2 on \S+: ValueError: asked \(exit code 1\)\n", summary)
    assert summary.count("Traceback") == 1 and "train.py" in summary
    assert "gloo" not in summary


@pytest.mark.parametrize(
    ("fault", "headline", "traceback"),
    [
        ("raise KeyError('\\x1b[2Jall')", r"ranks 0-2 on \S+: KeyError", "Traceback"),
        ("ctypes.string_at(0)", r"ranks 0-2 on \S+: killed by SIGSEGV", "line 5 in <module>"),
    ],
)
def test_one_error_on_all_ranks_is_told_once(nvres_run, fault, headline, traceback):
    script = (
        "import ctypes, resource, torch.distributed as dist\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"dist.init_process_group('gloo')\ndist.barrier()\n{fault}\n"
    )
    run = nvres_run(script, "--nproc-per-node=3")
    assert run.wait() == 1
    summary = run.output[run.output.index("nvres: rank") :]
    assert re.match(f"nvres: {headline}", summary)
    assert summary.count(traceback) == 1 and "\x1b" not in summary and "launch/" not in summary


def collector():
    [found] = discovery.announced()
    return psutil.Process(found.pid)


def test_a_killed_collector_comes_back_and_restarts_still_work(nvres_run, tmp_path):
    run = nvres_run(PLAIN, "--nproc-per-node=2", "--max-restarts=1")
    stepped(run, 0, 2)
    collector().kill()
    (tmp_path / "raise0").touch()
    stepped(run, 1, 2)
    (tmp_path / "finish").touch()
    assert run.wait() == 0


@pytest.mark.parametrize(("ending", "code"), [("finish", 0), ("raise1", 1)])
def test_without_its_collector_the_job_goes_on_to_its_end(nvres_run, tmp_path, ending, code):
    serve = "from nvres_tui.cli import main; main(['collector', '--bind=127.0.0.1:0'])"
    with subprocess.Popen([sys.executable, "-c", serve]) as standalone:
        try:
            [found] = until(discovery.announced)
            flags = ["--nproc-per-node=2", "--max-restarts=1", "--node-timeout=8"]
            run = nvres_run(PLAIN, *flags, env={"NVRES_COLLECTOR": str(found.address)})
            stepped(run, 0, 2)
        finally:
            standalone.kill()
    run.until(lambda: "Training goes on" in run.output)
    (tmp_path / ending).touch()
    assert run.wait() == code
    if code:
        assert re.search(r"rank 1 on \S+: ValueError: asked.*\n.*needs the collector", run.output)


def pids(ranks):
    return [facts["pid"] for facts in ranks]
