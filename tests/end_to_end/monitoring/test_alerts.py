"""Real jobs that send alerts to a web hook on loopback."""

import signal
from contextlib import suppress

import psutil
import pytest

from nvres.wire import discovery
from nvres.wire.processes import ProcessHandle
from nvres_collector.journal import layout
from nvres_collector.journal.reader import Journal
from tests.sdk.launch.scripts import PLAIN, stepped
from tests.support.collectors import start_collector
from tests.support.jobs import processes_of
from tests.support.ports import free_port
from tests.support.receivers import SECRET, WebHook
from tests.support.waiting import until

SHOWS_ALL = """
import os, sys, time
from pathlib import Path
import torch.distributed as dist
dist.init_process_group("gloo")
own = [Path("/proc/self", name).read_text() for name in ("environ", "cmdline")]
print("everything:", os.environ, sys.argv, sys.orig_argv, own)
dist.barrier()
Path("shown").touch()
while not Path("finish").exists():
    time.sleep(0.05)
"""
TIMES_A_STEP = """
import time, nvres, torch.distributed as dist
from nvres.rank.runtime import get_runtime
dist.init_process_group("gloo")
nvres.init()
while not get_runtime().link.connected:
    nvres.step()
    time.sleep(0.05)
dist.barrier()
"""


@pytest.fixture
def hook():
    with WebHook() as served:
        yield served


def kill_all(home):
    """As a scheduler does once the launcher has exited."""
    for process in processes_of(home):
        with suppress(psutil.Error):
            process.kill()


def files_with_the_secret(home):
    files = (path for path in home.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def collector():
    return ProcessHandle.of(until(lambda: [f.pid for f in discovery.announced() if f.is_alive])[0])


def is_all_noted_as_sent(run):
    with Journal(layout.path_of(run), purpose="recover") as journal:
        return not journal.state().alerts.unsent


def test_a_job_s_alerts_arrive_once_each_across_a_new_collector(nvres_run, hook, home, tmp_path):
    script = PLAIN.replace('"asked"', '"@here " + Path("url").read_text()')
    (tmp_path / "url").write_text(hook.url)
    with WebHook() as silent:
        silent.answers.clear()
        flags = "--nproc-per-node=2", "--max-restarts=1", "--notify", hook.url
        run = nvres_run(script, *flags, env={"NVRES_NOTIFY": f"{silent.url} {hook.url}"})
        stepped(run, 0, 2)
        hook.statuses += [503] * 1000
        (tmp_path / "raise1").touch()
        stepped(run, 1, 2)
        run.until(lambda: hook.requests)
        (first := collector()).send_signal(signal.SIGKILL)
        until(lambda: not first.is_alive)
        hook.statuses.clear()
        restart = hook.first("restart")
        (tmp_path / "raise0").touch()
        assert run.wait() == 1
        kill_all(home)
    assert hook.events == ["restart", "failed"] and restart["id"] == hook.requests[0][2]["id"]
    assert restart["restart"]["ranks"] == [1] and "Culprit: rank 1 on " in restart["text"]
    failed = hook.first("failed")
    assert "Culprit: rank 0 on " in failed["text"] and "@here" not in failed["text"]
    assert "failed" in silent.events
    assert f"2 alerts may not have reached http://127.0.0.1:{silent.port}/..." in run.output
    assert SECRET not in str(hook.alerts) and not files_with_the_secret(home)


def test_plain_ranks_and_a_standalone_collector_each_bring_their_urls(start_job, hook, home):
    with WebHook() as own:
        standalone = start_collector("127.0.0.1:0", "--notify", own.url)
        assert SECRET not in str(psutil.Process(standalone.pid).cmdline())
        env = {"NVRES_COLLECTOR": str(standalone.address)}
        urls = f"{hook.url} {own.url} nonsense-{SECRET}"
        first = start_job(TIMES_A_STEP, 2, env=env | {"NVRES_NOTIFY": urls, "NVRES_JOB": "one"})
        second = start_job(TIMES_A_STEP, 1, env=env | {"NVRES_JOB": "two"})
        assert first.wait() + second.wait() == [0, 0, 0]
        until(lambda: len(own.alerts) == 2 and hook.alerts)
        standalone.terminate()
        log = standalone.communicate()[1]
    assert sorted(alert["job"] for alert in own.alerts) == ["one", "two"]
    assert [(alert["job"], alert["event"]) for alert in hook.alerts] == [("one", "finished")]
    assert "take URLs without spaces" in log and SECRET not in log
    assert not files_with_the_secret(home)


@pytest.mark.long
@pytest.mark.parametrize(
    "words",
    [
        "nvres-run --notify URL --nproc-per-node=2 train.py",
        "nvres-run --notify URL --no-warm-start train.py",
        "nvres exec --notify URL -- torchrun --standalone train.py",
        "nvres exec --notify URL -- env RANK=0 WORLD_SIZE=1 python train.py",
    ],
)
def test_no_process_of_the_job_shows_a_url(command, hook, home, tmp_path, words):
    (tmp_path / "train.py").write_text(SHOWS_ALL)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with WebHook() as other:
        env = meeting | {"NVRES_NOTIFY": other.url}
        run = command(*words.replace("URL", hook.url).split(), env=env)
        run.while_running((tmp_path / "shown").exists)
        shown = [(each.cmdline(), each.environ()) for each in processes_of(home)]
        run.order("finish")
        assert run.wait() == 0
        kill_all(home)
    assert len(shown) >= 3 and SECRET not in str(shown)
    assert "everything:" in run.output and SECRET not in run.output
    assert hook.events == other.events == ["finished"] and not files_with_the_secret(home)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_a_launcher_that_is_ended_is_reported(nvres_run, hook, home, number):
    run = nvres_run(PLAIN, "--notify", hook.url)
    stepped(run, 0, 1)
    run.signal(number)
    run.wait()
    if number == signal.SIGTERM:
        kill_all(home)
        assert hook.events == ["failed"]
    assert "nvres-run was" in hook.first("failed")["text"]


@pytest.mark.long
def test_a_hang_is_told_once_although_the_collector_moves(nvres_run, hook, home, tmp_path):
    port, script = free_port(), PLAIN.replace("time.sleep(600 if", "pause(600 if")
    pause = "def pause(seconds):\n    while seconds > 1 and not Path('go').exists():\n"
    script = f"{pause}        time.sleep(0.05)\n    time.sleep(0.1)\n{script}"

    def node(is_host):
        meeting = f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={is_host}"
        flags = "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-id=job", "--node-timeout=6"
        return nvres_run(script, *flags, *meeting, "--notify", hook.url)

    runs = [node(1), node(0)]
    stepped(runs, 0, 2)
    (tmp_path / "hang1").touch()
    found = hook.first("finding")
    until(lambda: is_all_noted_as_sent(found["run"]))
    collector().send_signal(signal.SIGSTOP)
    runs[0].until(lambda: any("has moved to" in run.output for run in runs))
    assert not files_with_the_secret(home)
    (tmp_path / "go").touch()
    cleared = hook.first("cleared")
    (tmp_path / "finish").touch()
    assert [run.wait() for run in runs] == [0, 0]
    assert hook.events == ["finding", "cleared", "finished"], hook.alerts
    assert found["finding"] == cleared["finding"] and found["finding"]["ranks"] == [1]
