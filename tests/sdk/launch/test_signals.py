"""Signals to the launcher, and what is left afterwards."""

import signal

import psutil
import pytest

from tests.support.cli import status
from tests.support.jobs import processes_of
from tests.support.ports import free_port
from tests.support.zygote import search_path

ENTRY = "from nvres.launch.cli import main; main()"
PRELUDE = """
import os, signal, subprocess, sys, time
from pathlib import Path
from tests.support.jobs import idle, say
rank = int(os.environ["RANK"])
"""
FAMILY = (
    PRELUDE
    + """
signal.signal(signal.SIGTERM, signal.SIG_IGN if rank == 0 else signal.SIG_DFL)
child = subprocess.Popen(["sleep", "600"])
daemon = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
if (fork := os.fork()) == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    idle()
say(pids=[os.getpid(), os.getppid(), child.pid, int(daemon), fork], rank=rank)
while not Path(f"exit{rank}").exists():
    time.sleep(0.02)
"""
)


def family_of(run, workers):
    run.until(lambda: len(run.said("pids")) == workers)
    said = sorted(run.said("pids"), key=lambda facts: facts["rank"])
    return [[psutil.Process(pid) for pid in facts["pids"]] for facts in said]


def living(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def test_sigkill_to_the_launcher_leaves_nothing_running(nvres_run, home):
    run = nvres_run(FAMILY, "--nproc-per-node=2")
    first, second = family_of(run, 2)
    run.signal(signal.SIGKILL)
    run.until(lambda: not living(first + second))
    run.until(lambda: not processes_of(home))
    assert status()["state"] == "failed"


def test_a_workers_family_goes_with_it_and_with_no_other(nvres_run, tmp_path):
    run = nvres_run(FAMILY, "--nproc-per-node=2", "--shutdown-timeout=1")
    first, (worker, _fork_server, *family) = family_of(run, 2)
    (tmp_path / "exit1").touch()
    run.until(lambda: not living([worker, *family[:2]]))
    assert living(first) == first
    run.signal(signal.SIGTERM)
    assert run.wait() == 1
    assert not living(first + family), "the launcher waits for TERM, then KILL, to work"


STUCK_DRIVER = """
import os
from nvres.agent import supervisor
from nvres.launch import fork_server
os.kill = os.killpg = lambda *_: None
supervisor._UNKILLABLE_SECONDS = fork_server._UNKILLABLE_SECONDS = 0.5
"""


def test_the_wait_for_a_process_that_survives_sigkill_is_bounded(nvres_run, tmp_path):
    script = PRELUDE + "say(started=True); idle()"
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(STUCK_DRIVER)  # For the agent.
    entry = tmp_path / "stuck_driver.py"
    entry.write_text(STUCK_DRIVER + ENTRY)
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{search_path()}"}
    run = nvres_run(script, "--shutdown-timeout=0", entry=entry, env=env)
    run.until(lambda: run.said("started"))
    run.signal(signal.SIGTERM)
    assert run.wait() == 1
    assert "survives SIGKILL" in run.output


def test_losing_the_fork_server_ends_the_job(nvres_run):
    run = nvres_run(PRELUDE + "say(pids=[os.getpid(), os.getppid()], rank=0); idle()")
    [[worker, fork_server]] = family_of(run, 1)
    fork_server.kill()
    assert run.wait() == 1
    assert "lost the parent process of its workers" in run.output
    run.until(lambda: not living([worker]))


def test_sigterm_leaves_time_to_save_and_no_restart_follows(nvres_run):
    script = (
        PRELUDE
        + """
def save(*_):
    time.sleep(6.5 if rank == 0 else 0)  # Longer than the grace that a restart allows.
    say(saved=rank)
    sys.exit(3)
signal.signal(signal.SIGTERM, save)
say(started=rank)
idle()
"""
    )
    run = nvres_run(script, "--nproc-per-node=2", "--max-restarts=5", "--shutdown-timeout=60")
    run.until(lambda: len(run.said("started")) == 2)
    run.signal(signal.SIGTERM)
    assert run.wait() == 1
    assert len(run.said("saved")) == len(run.said("started")) == 2
    assert run.output.endswith("nvres: nvres-run was stopped by SIGTERM\n")


COUNTER = (
    PRELUDE
    + """
def tell(number, _):
    say(got=signal.Signals(number).name)
hangup = str(signal.getsignal(signal.SIGHUP))
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT):
    signal.signal(number, tell)
say(hangup=hangup)
idle()
"""
)
INTERRUPTIBLE = """
try:
    say(ready=True)
    idle()
except KeyboardInterrupt:
    say(got="SIGINT")
"""


def got(run):
    return [facts["got"] for facts in run.said("got")]


def test_usr1_is_forwarded_once_and_hup_stays_ignored_under_nohup(nvres_run, tmp_path):
    nohup = tmp_path / "nohup.py"
    nohup.write_text("import signal; signal.signal(1, signal.SIG_IGN)\n" + ENTRY)
    run = nvres_run(COUNTER, "--shutdown-timeout=600", entry=nohup)
    assert run.until(lambda: run.said("hangup"))[0]["hangup"] == str(signal.SIG_IGN)
    run.signal(signal.SIGHUP)
    run.signal(signal.SIGUSR1)
    run.until(lambda: got(run))
    run.signal(signal.SIGINT)
    run.until(lambda: "SIGINT" in got(run))
    assert got(run) == ["SIGUSR1", "SIGINT"] and run.code is None
    run.signal(signal.SIGINT)  # A second Ctrl-C does not wait.
    assert run.wait() == 1


@pytest.mark.parametrize("flags", [[], ["--no-warm-start"]], ids=["warm", "cold"])
def test_sigint_reaches_the_workers_of_a_shell_scripts_background_job(nvres_run, tmp_path, flags):
    background = tmp_path / "background.py"
    background.write_text("import signal; signal.signal(2, signal.SIG_IGN)\n" + ENTRY)
    script = PRELUDE + INTERRUPTIBLE
    run = nvres_run(script, "--shutdown-timeout=20", *flags, entry=background)
    run.until(lambda: run.said("ready"))
    run.signal(signal.SIGINT)
    assert run.wait() == 1
    assert got(run) == ["SIGINT"]


def test_signals_to_handle_makes_usr1_stop_the_job(nvres_run):
    run = nvres_run(COUNTER, "--signals-to-handle=SIGTERM,SIGUSR1", "--shutdown-timeout=2")
    run.until(lambda: run.said("hangup"))
    run.signal(signal.SIGUSR1)
    assert run.wait() == 1
    assert got(run) == ["SIGUSR1"] and "stopped by SIGUSR1" in run.output


@pytest.mark.parametrize("flag", ["--node-rank=1", "--rdzv-backend=c10d"])
def test_sigterm_during_the_rendezvous_exits_promptly(nvres_run, home, flag):
    run = nvres_run("", "--nnodes=2", flag, f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    run.until(lambda: (home / "secret").exists())
    launcher = psutil.Process(run.pid)
    run.until(lambda: launcher.num_threads() > 1)
    fork_server = launcher.children()
    run.signal(signal.SIGTERM)
    assert run.wait(seconds=30) == 1
    assert "stopped by SIGTERM" in run.output
    run.until(lambda: not living(fork_server))
