import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import psutil
import pytest

from nvres.wire.errors import NvresError, UsageError
from nvres.wire.operator import GetSnapshot, RestartRequest, SnapshotAnswer, Verdict
from nvres_tui.demo import headless, run_demo
from nvres_tui.demo.headless import run_headless
from nvres_tui.demo.processes import Demo, PlannedFault, Scenario, real_job, simulated_job
from tests.support.cli import nvres
from tests.support.jobs import processes_of
from tests.support.waiting import until

DEMO = [sys.executable, "-m", "nvres_tui", "demo"]


def snapshot(demo):
    return demo.client.ask(GetSnapshot(demo.run), SnapshotAnswer, 60).snapshot


def when(demo, condition):
    return until(lambda: condition(now := snapshot(demo)) and now, lambda: snapshot(demo))


def found(now, kind):
    return next((finding for finding in now.findings if finding.kind == kind), None)


def slow_ranks(now):
    return getattr(found(now, "slow_rank"), "ranks", ())


def restart(demo, **how):
    request = RestartRequest(demo.run, repr(how), "test", **how)
    verdict = demo.client.ask(request, Verdict, 60)
    assert verdict.verdict == "accepted"
    return when(demo, lambda now: now.generation == verdict.generation and now.state == "running")


def test_the_real_job_crashes_hangs_and_carries_on_with_its_slow_rank_named(
    home, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("NVRES_DISABLE", "1")
    with Demo(real_job(crash_after=0.5, hang_after=4, device="cpu")) as demo:
        assert demo.hardware == "training on the CPU, with gloo"
        hung = when(demo, lambda now: found(now, "hang"))
        assert (found(hung, "hang").ranks, found(hung, "hang").section) == ((3,), "read_shard")
        assert [(each.cause, each.ranks) for each in hung.restarts] == [("exception", (1,))]
        assert list(tmp_path.glob("nvres-demo-*"))

        with suppress(NvresError):  # The slow rank may not be named yet.
            run_headless(demo, seconds=0.1)
        assert "read_shard" in capsys.readouterr().out
        now = when(demo, lambda now: now.generation == 2 and slow_ranks(now) == (2,))
        assert (now.restarts[-1].cause, now.restarts[-1].asked_by) == ("operator", "the demo")
        assert {rank.pid for rank in now.ranks} == {rank.pid for rank in hung.ranks}

        before = when(demo, lambda now: (now.step or 0) > 20).step
        assert restart(demo, when="checkpoint", exclude_ranks=(2,)).world_size == 3
        steps = when(demo, lambda now: now.restarts[-1].phases.first_step).ranks
        assert min(rank.step for rank in steps if rank.state == "active") > before
    until(lambda: not processes_of(home))
    assert not list(tmp_path.glob("nvres-demo-*"))


def test_simulated_ranks_name_their_straggler_and_obey_restarts(home, monkeypatch):
    scenario = simulated_job(64)
    with Demo(Scenario("", (*scenario.command, "--step-seconds=0.1"), scenario.slow_rank)) as demo:
        now = when(demo, lambda now: found(now, "slow_rank"))
        assert now.simulated
        assert [(each.kind, each.ranks) for each in now.findings] == [("slow_rank", (40,))]
        assert "thermal slowdown" in str(found(now, "slow_rank"))
        assert len({rank.host for rank in now.ranks}) == 8
        assert len({rank.group for rank in now.ranks}) == 4

        now = restart(demo, when="checkpoint", exclude_hosts=("sim0005",))
        assert (now.world_size, now.alive) == (56, 56)
        when(demo, lambda now: now.scored == 56 and not now.findings)
        with pytest.raises(NvresError, match="rank 40 was not named as slow"):
            run_headless(demo, seconds=0.1)

        monkeypatch.setattr(headless, "_PATIENCE_SECONDS", 0)
        with pytest.raises(NvresError, match="the job stood still"):
            run_headless(demo, seconds=0)
    assert not processes_of(home)


def test_headless_succeeds_once_the_job_is_seen_to_train(capsys):
    assert run_demo(headless=True, seconds=0.1, simulate=1) == 0
    assert "running (simulated), step" in capsys.readouterr().out


def test_headless_fails_without_a_recovery_from_each_fault_that_it_ran_long_enough_for(monkeypatch):
    faults = PlannedFault("crash", 0.2, "exception"), PlannedFault("hang", 0.1, "operator")
    command = (*simulated_job(1).command, "--step-seconds=0.05")
    with Demo(Scenario("", command, None, faults)) as demo:
        run_headless(demo, seconds=0.1)
        monkeypatch.setattr(headless, "_PATIENCE_SECONDS", 3)
        with pytest.raises(NvresError, match="did not recover from its hang"):
            run_headless(demo, seconds=0.2)
        restart(demo)
        when(demo, lambda now: now.restarts[-1].phases.first_step is not None)
        run_headless(demo, seconds=0.2)
        with pytest.raises(NvresError, match="did not recover from its crash"):
            run_headless(demo, seconds=0.3)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--device=gpu"], "finds no GPU; leave out --device gpu"),
        (["--backend=absent"], "has no absent; try --backend gloo"),
        (["--device=gpu", "--simulate=2"], "simulated ranks have no --device"),
    ],
)
def test_a_device_or_back_end_that_is_not_there_is_explained(flags, reason, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, _, error = nvres("demo", *flags)
    assert code
    assert reason in error


def test_a_job_that_cannot_start_is_explained_in_one_line(home):
    with pytest.raises(NvresError, match=r"job exited with code 1 \(.*No module named absent\)"):
        Demo(Scenario("", ("absent",), None)).__enter__()
    assert not processes_of(home)


def test_too_many_simulated_ranks_are_refused():
    with pytest.raises(UsageError, match="choose from 1 to 131072"):
        run_demo(headless=True, seconds=1, simulate=200_000)


@pytest.mark.parametrize("ending", ["q", "\x03", "hang up", "kill"])
def test_nothing_outlives_the_dashboard(ending, home):
    screen, terminal = pty.openpty()
    demo = subprocess.Popen(
        [*DEMO, "--simulate=2"],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(terminal)
    os.set_blocking(screen, False)
    shown = bytearray()

    def read():
        with suppress(OSError):
            shown.extend(os.read(screen, 1 << 20))
        return shown

    until(lambda: b"sim0000" in read() or demo.poll() is not None)
    assert demo.poll() is None, shown[-500:]
    assert len(psutil.Process(demo.pid).children()) == 2
    if ending == "hang up":
        screen = os.dup2(os.open(os.devnull, os.O_RDONLY), screen)
    elif ending == "kill":
        demo.send_signal(signal.SIGKILL)
    else:
        os.write(screen, ending.encode())
    until(lambda: read() and demo.poll() is not None and not processes_of(home))
    os.close(screen)
    if len(ending) == 1:
        assert demo.returncode == 0
