"""Exits, neighbours, odd addresses and odd machines."""

import socket
import time

import psutil
import pytest

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.keys import load_keys
from tests.support.cli import final_status, nvres, status
from tests.support.collectors import start_collector
from tests.support.jobs import processes_of
from tests.support.ports import free_port
from tests.support.scripts import results, script, stepping

UNTIL_TOLD = """
    import sys, time, nvres
    from pathlib import Path
    while not Path("stop").exists():
        nvres.step()
        time.sleep(0.02)
    exec(Path("stop").read_text())
"""


def stop(job, last_line=""):
    (job.folder / "draft").write_text(last_line)
    (job.folder / "draft").rename(job.folder / "stop")
    return job.wait()


@pytest.mark.parametrize(
    ("last_line", "code", "outcome"),
    [("", 0, ""), ("raise KeyError('gone')", 1, "KeyError: 'gone'"), ("sys.exit(3)", 3, None)],
)
def test_a_script_exits_with_its_own_code_and_its_last_events_arrive(
    start_job, home, last_line, code, outcome
):
    job = start_job(UNTIL_TOLD, ranks=1)
    job.until(lambda: status().get("step"))
    (found,) = discovery.announced()
    listening = [c.laddr.ip for c in psutil.Process(found.pid).net_connections() if not c.raddr]
    assert listening == ["127.0.0.1"]
    assert stop(job, f"nvres.step(number=12345)\n{last_line}") == [code]
    job.until(lambda: not processes_of(home))
    ended = status()
    assert ended["ranks"][0]["step"] == 12345
    if outcome is not None:  # Only a recent kernel tells an agent of an exit code.
        assert ended["state"] == ("failed" if code else "finished")
        assert outcome in ended["outcome"]
    assert job.output.count("nvres: ") == 1


def test_the_wait_for_an_absent_collector_at_exit_is_bounded(start_job):
    job = start_job(
        """
        import nvres
        from nvres.link import connection
        from tests.support.jobs import say
        joined, join = [], connection.threading.Thread.join
        connection.threading.Thread.join = lambda *args: (joined.append(args[1:]), join(*args))
        nvres.step()
        nvres.shutdown()
        say(limits=joined)
        """,
        ranks=0,
        env={"NVRES_COLLECTOR": f"127.0.0.1:{free_port()}", "WORLD_SIZE": "2"},
    )
    job.add(1)
    assert job.wait() == [0]
    assert 0 < sum(limit for (limit,) in job.said("limits")[0]["limits"]) < 2


@pytest.mark.parametrize("shared", [False, True], ids=["own collectors", "one collector"])
def test_two_jobs_on_one_host_stay_apart(start_job, shared):
    env = {"NVRES_COLLECTOR": str(start_collector().address)} if shared else {}
    text = script("pass", "until_file='stop'")
    a, b = (start_job(text, ranks=2, env=env | {"NVRES_JOB": name}) for name in "ab")
    a.until(lambda: len(stepping(a, 0) + stepping(b, 0)) == 4)
    assert "a, b" in nvres("status")[2] or "b, a" in nvres("status")[2]
    assert nvres("restart", "a", "--yes")[0] == 0
    assert (stop(a), stop(b)) == ([0, 0], [0, 0])
    assert (results(a)[0], results(b)[0]) == ([1, 0, 2], [0, 0, 2])


def test_the_same_launch_again_is_a_new_run_whatever_the_last_one_left(start_job):
    env = {"MASTER_PORT": str(free_port())}
    first = start_job(script("pass", "until_file='stop'"), ranks=2, env=env)
    first.until(lambda: len(stepping(first, 0)) == 2)
    runs = [status()["run"]]
    for process in processes_of(discovery.home()):  # Its connection file stays behind.
        process.kill()
    first.kill()
    for _ in range(2):  # The second finds the collector of the first still there.
        again = start_job(script("pass"), ranks=2, env=env)
        assert again.wait() == [0, 0]
        runs.append(final_status(again)["run"])
    assert len(set(runs)) == 3


def has_ipv6():
    try:
        Address("::1", 0).listen().close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_ipv6_a_long_tmpdir_and_a_home_that_cannot_be_written(start_job, tmp_path):
    long = tmp_path / ("t" * 150)
    long.mkdir()
    (tmp_path / "file").touch()  # Even root can make no folder under a file.
    env = {
        "NVRES_COLLECTOR": f"tcp://[::1]:{free_port()}",
        "TMPDIR": str(long),
        "NVRES_HOME": str(tmp_path / "file" / "home"),
        "NVRES_KEY": load_keys().text,
    }
    job = start_job(script("if at.is_(1): raise ValueError"), ranks=2, env=env)
    assert job.wait() == [0, 0]
    assert results(job) == {0: [1, 0, 2], 1: [1, 1, 2]}
    job.until(lambda: not processes_of(env["NVRES_HOME"]))


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        (lambda _: {"NVRES_COLLECTOR": "a..b:1"}, "does not resolve"),
        (lambda _: {"NVRES_COLLECTOR": "nonsense"}, "is not HOST:PORT"),
        (lambda _: {"NVRES_HOME": "/dev/null/home"}, "set NVRES_HOME to a writable folder"),
        (lambda keys: {"NVRES_KEY": "nvres1-secret-" + "0" * 64}, "does not accept this key"),
        (lambda keys: {"NVRES_KEY": keys.view_only_text}, "view-only"),
    ],
    ids=["host name", "address", "home", "wrong key", "view-only key"],
)
def test_a_bad_setting_costs_telemetry_one_warning_and_fails_a_wrapper_fast(
    start_job, trouble, cause
):
    env = {"NVRES_COLLECTOR": str(start_collector().address)} | trouble(load_keys())
    watched = start_job(UNTIL_TOLD, ranks=1, env=env)
    wrapped = start_job(script("pass", "barrier_timeout=999"), ranks=1, env=env)
    watched.until(lambda: cause in watched.output)
    assert (stop(watched), watched.output.count("nvres: ")) == ([0], 1)
    assert (wrapped.wait(), cause in wrapped.output) == ([1], True)


def test_a_low_descriptor_limit_is_raised_or_named_and_connected_ranks_work_on(start_job):
    roomy = start_collector(descriptors=(64, 1024))
    assert psutil.Process(roomy.pid).rlimit(psutil.RLIMIT_NOFILE) == (1024, 1024)
    roomy.kill()

    tight = start_collector(descriptors=(100, 100))
    env = {"NVRES_COLLECTOR": str(tight.address), "WORLD_SIZE": "200"}
    job = start_job(UNTIL_TOLD, ranks=1, env=env)
    job.until(lambda: "ulimit -Hn" in nvres("events")[1])
    crowd = [socket.create_connection((tight.address.host, tight.address.port)) for _ in range(150)]
    job.until(lambda: psutil.Process(tight.pid).num_fds() >= 100)
    began = time.time()
    job.until(lambda: status_from_journal()["time"] > began + 2)
    assert status_from_journal()["ranks"][0]["state"] == "active"
    for each in crowd:
        each.close()
    assert stop(job) == [0]
    assert "lost the collector" not in job.output


def status_from_journal():
    (journal,) = discovery.home().rglob("*.sqlite")
    return status(str(journal))
