"""Look-ups fail, the collector moves or falls silent, and the wall clock jumps."""

import json
import signal
import socket
import time
import urllib.request
from contextlib import suppress

import pytest

from nvres.wire.address import Address
from nvres.wire.operator import Jobs, ListJobs
from nvres_tui.client import Client, Unreachable
from tests.end_to_end.monitoring.test_collector_trouble import COUNTING, go_on_for, own_collector
from tests.end_to_end.monitoring.test_surroundings import has_ipv6, status_from_journal
from tests.sdk.launch.scripts import PLAIN, stepped
from tests.support import surroundings
from tests.support.cli import nvres, status
from tests.support.collectors import start_collector
from tests.support.launchers import _ENTRY
from tests.support.ports import free_port
from tests.support.scripts import script, stepping
from tests.support.surroundings import INSTALL, NAME, tell


@pytest.fixture
def env(tmp_path):
    tell(tmp_path, address="127.0.0.1")
    return surroundings.variables(tmp_path)


def test_all_follow_a_collector_that_comes_back_as_a_pod_does(
    start_job, env, tmp_path, monkeypatch
):
    address = f"{NAME}:{free_port()}"
    monkeypatch.setattr(socket, "getaddrinfo", surroundings.flaky_look_up(tmp_path))
    monkeypatch.setenv("NVRES_COLLECTOR", address)
    collector = start_collector(address, f"--metrics={NAME}:0", env=env)
    job = start_job(INSTALL + script("pass", "until_file='stop'"), ranks=2, env=env)
    job.until(lambda: len(stepping(job, 0)) == 2 or job.ranks[0].code)
    code, out, _ = nvres("status", "--json")
    assert code == 0
    dashboard = Client(Address.parse(address))
    dashboard.ask(ListJobs(), Jobs)

    tell(tmp_path, address="127.0.0.2", hostname="another-pod")
    collector.kill()
    start_collector(address, env=env)
    job.until(lambda: "started again" in nvres("events")[1])
    assert status()["run"] == json.loads(out)["run"]
    with dashboard:
        with suppress(Unreachable):  # It may have to notice first that its connection is gone.
            dashboard.ask(ListJobs(), Jobs)
        assert dashboard.ask(ListJobs(), Jobs).jobs
    job.ranks[1].signal(signal.SIGKILL)  # Only the agent can tell that it died.
    job.until(lambda: stepping(job, 1))
    assert status()["restarts"][0]["cause"] == "died"


def test_a_launcher_starts_its_collector_although_look_ups_fail(nvres_run, env, tmp_path):
    entry = tmp_path / "entry.py"
    entry.write_text(INSTALL + _ENTRY.read_text())
    (tmp_path / "finish").touch()
    run = nvres_run(PLAIN, env=env | {"NVRES_COLLECTOR": f"{NAME}:{free_port()}"}, entry=entry)
    assert run.wait() == 0
    stepped(run, 0, 1)


def test_a_collector_that_is_paused_with_full_queues_is_missed_and_goes_on(start_job):
    impatient = """
    from nvres.link import connection
    from nvres.rank.runtime import get_runtime
    from tests.support.jobs import say
    connection._QUIET_SECONDS, connection._ANSWER_SECONDS = 0.1, 1.5
    get_runtime().pulse_seconds = 0.005
    get_runtime().connect()
    while not get_runtime().link.connected:
        connection.time.sleep(0.01)
    say(heartbeats=get_runtime().link._dial.socket.heartbeat_ivl)
    """
    collector = start_collector()
    job = start_job(impatient + COUNTING, ranks=1, env={"NVRES_COLLECTOR": str(collector.address)})
    assert job.until(lambda: job.said("heartbeats"))[0]["heartbeats"] == 0
    go_on_for(job, 150)
    assert "does not answer" not in job.output
    collector.send_signal(signal.SIGSTOP)
    job.until(lambda: "does not answer" in job.output)
    step = len(job.said("step")) * 200
    collector.send_signal(signal.SIGCONT)
    job.until(lambda: (status().get("step") or 0) > step + 2000)
    assert collector.poll() is None


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_the_ipv6_wildcard_serves_both_families():
    port, metrics = free_port(), free_port()
    collector = start_collector(f"[::]:{port}", f"--metrics=[::]:{metrics}")
    collector.stdout.readline()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for host in ("::1", "127.0.0.1"):
        assert nvres("jobs", str(Address(host, port)))[0] == 0
        with direct.open(f"http://{Address(host, metrics)}/metrics") as page:
            assert b"nvres_refusals_total" in page.read()


def test_durations_hold_when_the_wall_clock_jumps_between_collectors(
    start_job, env, tmp_path, monkeypatch
):
    began = time.monotonic()
    job = start_job(COUNTING, ranks=1, env=env)
    job.until(lambda: status().get("step"))
    for count, jump in enumerate((86_400, -86_400), 1):
        tell(tmp_path, jump=jump)
        own_collector().kill()
        job.until(lambda count=count: nvres("events")[1].count("started again") == count)
        now = status()
        assert 0 < now["time"] - now["started"] < time.monotonic() - began
    job.until(lambda: status_from_journal()["time"] >= now["time"])
    monkeypatch.setattr(time, "time", lambda: now["time"] + 86_400)
    _, out, notes = nvres("report", "--json")
    assert 0 < json.loads(out)["time_spent"]["total"] < time.monotonic() - began
    assert "stops at" not in notes
