"""The GPU kit's time limits and its report, with real processes and no GPU."""

import os
import signal
import subprocess
import sys
import time
from argparse import Namespace
from textwrap import dedent

import pytest

from tests.gpu.kit import parts, plan
from tests.gpu.kit.parts import Runner
from tests.support.jobs import processes_of
from tests.support.waiting import until
from tests.support.zygote import ROOT, search_path

STUBBORN = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
waiting, ready = os.pipe()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.write(ready, b"!")
        signal.pause()
    os._exit(0)
os.read(waiting, 1)
print("left a daemon", flush=True)
signal.pause() if sys.argv[1] == "hang" else sys.exit(int(sys.argv[1]))
"""
TESTS = """
    import signal, pytest

    class Zygote:
        def start(self, argv, env, log, cwd):
            pass

    @pytest.fixture
    def zygote():
        return Zygote()

    def test_passes(zygote):
        zygote.start([], {"WORLD_SIZE": "1"}, None, None)

    def test_fails():
        print("what the job said")
        assert "this" == "that"

    def test_skips():
        pytest.skip("needs two GPUs")

    def test_scenario(zygote):
        zygote.start(["--nproc-per-node=2"], {}, None, None)

    def test_hangs(tmp_path):
        (tmp_path / "rank.log").write_text("the last words")
        signal.pause()

    def test_comes_too_late():
        pass
"""


def test_parts_keep_to_their_time_and_leave_nothing_running(tmp_path, home):
    runner = Runner(parts.SECONDS_TO_END + 6, tmp_path, tmp_path, dict(os.environ))

    def run(ending, seconds):
        part = runner.run("", [sys.executable, "-c", STUBBORN, ending], seconds)
        assert not processes_of(home)
        return part.outcome, part.output

    began = time.monotonic()
    assert run("0", 60) == ("passed", "left a daemon\n")
    assert run("3", 60) == ("failed", "left a daemon\n")
    assert run("hang", 0.5)[0] == "cut short"
    assert run("hang", 60) == ("cut short", "left a daemon\n")
    assert run("0", 60) == ("not run", "")
    assert time.monotonic() - began < parts.SECONDS_TO_END + 6


@pytest.fixture
def report_of(tmp_path, monkeypatch):
    """Runs the kit's scenarios step on `TESTS`, and interrupts it once one hangs."""
    kit, scratch = tmp_path / "kit", tmp_path / "scratch"
    (kit / "tests/gpu").mkdir(parents=True)
    (kit / "tests/gpu/test_some.py").write_text(dedent(TESTS))
    (kit / "pytest.ini").write_text("[pytest]\naddopts = --import-mode=importlib")
    scratch.mkdir()
    monkeypatch.setattr(plan, "ROOT", kit)
    monkeypatch.setenv("PYTHONPATH", search_path())

    def run(*selection, has_peers):
        given = Namespace(out=tmp_path, minutes=2, stand_in=False, only=["scenarios"])
        given.pytest = selection
        it = plan.Plan(given, scratch)
        it.has_peers, it.report.facts["GPUs"] = has_peers, 1
        monkeypatch.setattr(it, "_probe", lambda: True)
        hangs = property(lambda _: any(log.read_text() for log in scratch.rglob("rank.log")))
        monkeypatch.setattr(Runner, "is_interrupted", hangs)
        it.carry_out()
        return (tmp_path / "report.md").read_text()

    return run


def test_the_report_has_each_outcome_and_the_end_of_each_failure(report_of, tmp_path):
    (tmp_path / "kit/tests/gpu/test_broken.py").write_text("import absent")
    report = report_of("--numprocesses=1", has_peers=False)
    for expected in (
        "# nvres GPU kit: failed",
        "test_passes` | passed |",
        "test_fails` | **failed** |",
        "test_skips` | skipped (needs two GPUs) |",
        "test_scenario` | **not run** (needs several NCCL ranks on one GPU) |",
        "test_hangs` | **cut short** |",
        "test_comes_too_late` | **not run** (its part ended first) |",
        "| Tests: scenarios | **cut short** (interrupted) |",
        "No module named 'absent'",
        "assert 'this' == 'that'",
        "what the job said",
        "the last words",
    ):
        assert expected in report, report


@pytest.mark.parametrize(("has_peers", "verdict"), [(True, "passed"), (False, "incomplete")])
def test_a_scenario_that_could_not_run_is_no_pass(report_of, has_peers, verdict):
    report = report_of("-n0", "-k", "passes or skips or scenario", has_peers=has_peers)
    assert report.startswith(f"# nvres GPU kit: {verdict}\n"), report
    assert ("| Tests: scenarios | passed |" in report) == has_peers


def start_kit(tmp_path, *flags):
    return subprocess.Popen(
        [sys.executable, "-m", plan.__name__, *flags, tmp_path / "out"],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)},
    )


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    assert start_kit(tmp_path).wait() == 1
    [report] = (tmp_path / "out").iterdir()
    assert "torch finds no GPU" in report.read_text()
    assert "| torch | 2." in report.read_text()


def test_a_signal_ends_it_with_a_report_and_nothing_left_behind(tmp_path):
    kit = start_kit(tmp_path, "--stand-in")
    until(lambda: list(tmp_path.glob("kit*/*.out")))
    [scratch] = tmp_path.glob("kit*")
    until(lambda: processes_of(scratch / "home"))
    kit.send_signal(signal.SIGTERM)
    assert kit.wait() == 1
    assert "**cut short** (interrupted)" in (tmp_path / "out/report.md").read_text()
    assert not processes_of(scratch / "home")
    assert not scratch.exists()
