"""Connection files that are hidden, out of date, or from where process ids mean something else."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import msgspec
import pytest

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres_tui import live_jobs
from tests.support.cli import nvres
from tests.support.collectors import start_collector
from tests.support.ports import free_port
from tests.support.scripts import script, stepping

ELSEWHERE = {"processes": "another namespace", "pid": 1, "born": 1}
AS_FIRST_RELEASED = {"processes": "", "network": "", "pid": 1, "born": 1}


def rewrite(path, **changes):
    path.write_bytes(msgspec.json.encode(msgspec.json.decode(path.read_bytes()) | changes))


@pytest.mark.parametrize("changes", [ELSEWHERE, AS_FIRST_RELEASED])
def test_a_collector_whose_process_is_unseen_is_asked_and_pruned_only_once_dead(
    home, monkeypatch, changes
):
    collector = start_collector()
    [path] = (home / "collectors").iterdir()
    rewrite(path, **changes)
    assert [found.address for found in discovery.announced()] == [collector.address]
    collector.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(live_jobs, "_SURVEY_SECONDS", 0.2)
    assert "gave no answer" in nvres("jobs")[2]
    discovery.prune(silent=collector.address)
    assert path.exists()
    monkeypatch.setattr(live_jobs, "_SURVEY_SECONDS", 30)
    collector.kill()
    collector.wait()
    assert nvres("jobs")[0] == 0 and not path.exists()


def test_what_is_out_of_reach_is_pruned_only_when_long_forsaken(home):
    gone = subprocess.Popen(["true"])
    gone.wait()
    refusing = Address("127.0.0.1", free_port())
    discovery.announce("dead", refusing, gone.pid)
    for name in ("walled-off", "forsaken"):
        discovery.announce(name, refusing, os.getpid())
        rewrite(home / f"collectors/{name}.json", **ELSEWHERE, network="another namespace")
    os.utime(home / "collectors/forsaken.json", (0, time.time() - 8 * 86_400))
    assert nvres("jobs")[0] == 0
    assert [path.stem for path in (home / "collectors").iterdir()] == ["walled-off"]


def test_a_collector_puts_its_file_back_but_takes_no_other(home):
    ours, theirs = Address("127.0.0.1", 1), Address("127.0.0.1", 2)
    discovery.announce("job", theirs, os.getppid())
    discovery.renew("job", ours)
    discovery.withdraw("job", ours)
    assert discovery.look_up("job").address == theirs
    (home / "collectors/job.json").unlink()
    discovery.renew("job", ours)
    assert discovery.look_up("job").address == ours


def test_ranks_ask_a_collector_whose_process_they_cannot_see(start_job, home):
    env = {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
    text = script("pass", "until_file='stop'", "barrier_timeout=30")
    for _ in range(2):  # The second rank 0 finds the file of a dead collector.
        job = start_job(text, ranks=1, env=env)
        job.until(lambda: live_jobs.survey().jobs)
        [path], [found] = (home / "collectors").iterdir(), discovery.announced()
        rewrite(path, **ELSEWHERE)
        job.add(1)
        job.until(lambda job=job: len(stepping(job, 0)) == 2 or job.ranks[1].code)
        assert len(stepping(job, 0)) == 2
        for pid in (found.pid, *(rank.pid for rank in job.ranks)):
            os.kill(pid, signal.SIGSTOP)
        job.kill()
        os.kill(found.pid, signal.SIGKILL)


def test_a_file_that_was_looked_for_too_early_is_found_on_nfs(home, monkeypatch):
    """As NFS does, this remembers that a name is missing until its folder is opened."""
    missing, read, list_folder = set(), Path.read_bytes, Path.iterdir

    def cached(action):
        def act(path):
            if not missing.isdisjoint([path, *path.parents]):
                raise FileNotFoundError(path)
            if not path.exists():
                missing.add([each for each in (path, *path.parents) if not each.exists()][-1])
            elif path.is_dir():
                missing.difference_update([each for each in missing if each.parent == path])
            return action(path)

        return act

    monkeypatch.setattr(Path, "read_bytes", cached(read))
    monkeypatch.setattr(Path, "iterdir", cached(list_folder))
    for name in ("with no home yet", "with the folder there"):
        assert discovery.look_up(name) is None
        discovery.announce(name, Address(socket.gethostname(), 1), os.getpid())
        assert discovery.look_up(name)
