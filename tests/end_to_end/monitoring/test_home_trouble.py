"""The home is deleted, cannot be written or makes no sense, and jobs go on."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from nvres.health import doctor
from nvres.wire.keys import load_keys
from tests.end_to_end.monitoring.test_collector_trouble import own_collector
from tests.sdk.launch.scripts import PLAIN, WRAPPED, stepped
from tests.support.cli import nvres, status
from tests.support.collectors import start_collector
from tests.support.ports import free_port
from tests.support.scripts import results, script

NO_HOME = "~nvres-no-such-user/x"


def test_a_rank_is_replaced_and_the_collector_revived_without_the_home(nvres_run, home, tmp_path):
    secret = load_keys().text
    run = nvres_run(WRAPPED, "--nproc-per-node=2", "--max-restarts=2")
    before = stepped(run, 0, 2)
    collector = own_collector()
    home.rename(tmp_path / "gone")
    home.touch()  # Even root can read and write nothing under a file.
    os.kill(before[1]["pid"], signal.SIGKILL)
    replaced = stepped(run, 1, 2)
    collector.kill()
    os.kill(replaced[1]["pid"], signal.SIGKILL)
    assert stepped(run, 2, 2)[0]["pid"] == before[0]["pid"]
    assert "2 of 2 restarts used" in run.output and secret not in run.output
    (tmp_path / "finish").touch()
    assert run.wait() == 0


def test_a_new_interpreter_gets_the_key_from_its_launcher_and_not_by_a_variable(nvres_run, home):
    secret = load_keys().text
    worker = """
        import os, shutil
        from nvres.wire.keys import job_keys
        from tests.support.jobs import say
        shutil.rmtree(os.environ["NVRES_HOME"], ignore_errors=True)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise SystemExit(1)
        say(key=job_keys().text, variables=str(os.environ))
    """
    run = nvres_run(worker, "--no-warm-start", "--max-restarts=1")
    assert run.wait() == 0
    [said] = run.said("key")
    assert said["key"] == secret and secret not in said["variables"]


def test_a_standalone_collector_with_an_outdated_journal_leaves_the_job_alone(
    nvres_run, home, tmp_path
):
    collector = start_collector()
    env = {"NVRES_COLLECTOR": str(collector.address)}
    run = nvres_run(PLAIN, "--nproc-per-node=2", "--max-restarts=1", env=env)
    stepped(run, 0, 2)
    [journal] = (home / "journals").glob("*.sqlite")
    early = tmp_path / "early"  # What a disk that is full from now on would hold.
    with closing(sqlite3.connect(journal)) as live, closing(sqlite3.connect(early)) as copy:
        live.backup(copy)
    (tmp_path / "raise0").touch()
    stepped(run, 1, 2)
    collector.kill()
    collector.wait()
    shutil.rmtree(journal.parent)
    journal.parent.mkdir()
    early.rename(journal)
    start_collector(str(collector.address))
    run.until(lambda: "has a gap" in (status().get("outcome") or "") or run.code is not None, 20)
    (tmp_path / "finish").touch()
    assert run.wait() == 0
    assert len(run.said("pid")) == 4


@pytest.mark.parametrize("has_key", [False, True])
def test_a_home_of_no_known_user_is_one_line(monkeypatch, has_key):
    keys = load_keys()
    if has_key:
        monkeypatch.setenv("NVRES_KEY", keys.text)
    monkeypatch.setenv("NVRES_HOME", NO_HOME)
    commands = ["status", "jobs", "events", "report", "stacks", "restart", "top"]
    for words in [*commands, *([] if has_key else ["key", "demo --headless"])]:
        code, _, err = nvres(*words.split())
        assert (code, err.count("\n"), NO_HOME in err) == (2, 1, True), words
    serve = [sys.executable, "-m", "nvres_tui", "collector", "--bind=127.0.0.1:0"]
    assert subprocess.run(serve, capture_output=True, text=True, timeout=60).stderr == err
    for result in (doctor.check_home(), *doctor.check_collectors(keys)):
        assert result.status == "fail" and NO_HOME in result.render()


def test_a_job_with_a_key_and_an_address_needs_no_home(start_job, nvres_run):
    run = nvres_run(PLAIN, env={"NVRES_HOME": NO_HOME})
    assert (run.wait(), run.output.count("\n"), NO_HOME in run.output) == (1, 1, True)
    env = {"NVRES_COLLECTOR": f"127.0.0.1:{free_port()}", "NVRES_KEY": load_keys().text}
    text = script("if at.is_(0): raise ValueError", "barrier_timeout=30")
    job = start_job(text, ranks=1, env=env | {"NVRES_HOME": NO_HOME})
    assert (job.wait(), results(job)) == ([0], {0: [1, 0, 1]})
    assert job.output.count(NO_HOME) == 1
