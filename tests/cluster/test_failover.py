"""A job that loses the host of its collector, each node a network namespace."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from nvres.wire import discovery
from nvres.wire.keys import load_keys
from tests.cluster.etcd_server import running_etcd
from tests.cluster.network import on_host
from tests.sdk.launch.scripts import PLAIN, WRAPPED, stepped

FLAGS = ["--nnodes=3", "--max-restarts=2", "--node-timeout=6", "--rdzv-id=job"]
AT_NODE1 = ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"]
SCRAPE = """
import http.client
(connection := http.client.HTTPConnection("127.0.0.1", 9411)).request("GET", "/metrics")
print(connection.getresponse().read().decode())
"""
SAVES_WHEN_ENDED = """
import os, signal
signal.signal(signal.SIGTERM, lambda *_: (open(f"saved{os.getpid()}", "w").close(), os._exit(0)))
"""


class Cluster:
    """With `own_homes`, the hosts share only the key."""

    def __init__(self, network, nvres_run, folder, meeting, *, own_homes):
        self.hosts, self.runs, self._meeting = network.hosts, {}, meeting
        self._nvres_run, self._all_runs = nvres_run, []
        self._outside, self.servers = network.switch, []
        for host in (*self.hosts, self._outside) if own_homes else ():
            host.env = {"NVRES_HOME": str(folder / host.name), "NVRES_KEY": load_keys().text}

    def start(self, script, *, with_spare=True):
        self._script = script
        for host in self.hosts[:3]:
            self._launch(host)
        self.stepped(0)
        if with_spare:
            self.add_spare(self.hosts[3])

    def add_spare(self, host):
        run = self._launch(host)
        run.while_running(lambda: "stands by as a spare" in run.output)

    def stepped(self, generation):
        return stepped(self._all_runs, generation, 3)

    def collector(self):
        """Its host and its process, once there is only one."""

        def only():
            found = [
                (h, p) for h in self.hosts for p in h.processes() if _runs("nvres_collector", p)
            ]
            return len(found) == 1 and found[0]

        return self._all_runs[0].until(only)

    def serve_metrics(self, host):
        """From outside the job, given only the collector that is on that host."""
        [address] = {job["collector"] for job in json.loads(host.nvres("jobs", "--json"))["jobs"]}
        nvres = Path(sys.executable).with_name("nvres")
        command = [*self._outside.enter, nvres, "metrics", address, "--bind=127.0.0.1:9411"]
        server = subprocess.Popen(
            command, env=os.environ | self._outside.env, stdout=subprocess.PIPE
        )
        with server.stdout:
            assert b"9411" in server.stdout.readline()
        self.servers.append(server)
        return lambda: self._outside.run(sys.executable, "-c", SCRAPE)

    def finish(self):
        Path(self._all_runs[0].log).with_name("finish").touch()
        return [run.wait() for run in self.runs.values()]

    def _launch(self, host):
        run = self._nvres_run(self._script, *FLAGS, *self._meeting, **on_host(host))
        self.runs[host] = run
        self._all_runs.append(run)
        return run


def _runs(module, process):
    try:
        return module in process.cmdline()
    except psutil.Error:
        return False


@pytest.fixture
def cluster(request, network, nvres_run, tmp_path):
    with ExitStack() as stack:
        meeting = AT_NODE1
        if request.param == "etcd":
            endpoint = stack.enter_context(running_etcd(tmp_path, network.switch))
            meeting = ["--rdzv-backend=etcd-v2", f"--rdzv-endpoint={endpoint}"]
        cluster = Cluster(network, nvres_run, tmp_path, meeting, own_homes=request.param != "home")
        yield cluster
        for server in cluster.servers:
            server.kill()
            server.wait()


EACH_STORE = pytest.mark.parametrize(
    ("cluster", "script"),
    [("home", WRAPPED), ("etcd", PLAIN)],
    ids=["home", "etcd"],
    indirect=["cluster"],
)


def timeline(host):
    return [json.loads(line) for line in host.nvres("events", "--json").splitlines()]


@EACH_STORE
def test_the_job_outlives_its_first_node_and_then_the_successor(cluster, script, tmp_path):
    cluster.start(script)
    first, _ = cluster.collector()
    onlooker = cluster.hosts[3]
    before = onlooker.status()
    scrape = cluster.serve_metrics(first)
    cluster.runs[first].until(lambda: before["run"] in scrape())
    first.kill()
    cluster.stepped(1)
    cluster.add_spare(first)

    second, _ = cluster.collector()
    assert second is not first
    (tmp_path / "raise0").touch()
    first_run = cluster.runs[first]
    first_run.until(lambda: not (tmp_path / "raise0").exists())  # A restart is under way.
    second.kill()
    del cluster.runs[second]

    def trains_again():
        now = first.status(may_fail=True)
        hosts = {rank["host"] for rank in now.get("ranks", ()) if rank["step"]}
        return (
            now.get("live")
            and now["state"] == "running"
            and first.name in hosts
            and len(hosts) == 3
            and now
        )

    now = first_run.until(trains_again)
    assert (now["run"], now["started"]) == (before["run"], before["started"])
    assert now["restarts"][0]["hosts"] == [first.name]
    events = timeline(cluster.collector()[0])
    assert [event["number"] for event in events] == list(range(1, len(events) + 1))
    assert sum("has moved to" in event["text"] for event in events) == 2
    generation = f'run="{now["run"]}",training_job="train"}} {now["generation"]}.0'
    first_run.until(lambda: f"nvres_job_generation{{{generation}" in scrape())
    assert "2 of 2 restarts used" in "".join(run.output for run in cluster.runs.values())
    assert cluster.finish() == [0, 0, 0]
    first_run.until(lambda: not any(host.processes() for host in cluster.hosts))


@EACH_STORE
def test_a_first_node_that_is_cut_off_neither_trains_nor_saves(cluster, script, tmp_path):
    cluster.start(SAVES_WHEN_ENDED + script)
    first, old = cluster.collector()
    run = cluster.runs[first]
    [worker] = run.said("pid")
    first.partition()
    cluster.stepped(1)
    first.heal()
    run.until(lambda: "stands by as a spare" in run.output)
    run.until(lambda: not {old.pid, worker["pid"]} & {each.pid for each in first.processes()})
    assert run.said("pid") == [worker] and not (tmp_path / f"saved{worker['pid']}").exists()
    assert [restart["hosts"] for restart in first.status()["restarts"]] == [[first.name]]
    assert cluster.finish() == [0, 0, 0, 0]


@pytest.mark.parametrize("cluster", ["home"], indirect=True)
def test_a_collector_that_wakes_after_it_was_replaced_exits(cluster, tmp_path):
    cluster.start(WRAPPED, with_spare=False)
    (first, old), run = cluster.collector(), cluster.runs[cluster.hosts[0]]
    address = discovery.announced()[0].address
    old.send_signal(signal.SIGSTOP)
    (tmp_path / "raise1").touch()
    before = cluster.stepped(1)
    old.send_signal(signal.SIGCONT)
    run.until(lambda: old.pid not in {each.pid for each in first.processes()})

    # New agents know where the collector is now, and losing the old ones has cost nothing.
    successor = cluster.collector()
    for host in cluster.hosts[:3]:
        [agent] = (each for each in host.processes() if _runs("nvres.agent", each))
        agent.kill()
    (tmp_path / "raise2").touch()
    assert [facts["pid"] for facts in cluster.stepped(2)] == [facts["pid"] for facts in before]
    now = json.loads(first.nvres("status", "--json", address))
    causes = [(each["cause"], each["ranks"]) for each in now["restarts"]]
    assert causes == [("exception", [1]), ("exception", [2])] and cluster.collector() == successor
    assert cluster.finish() == [0, 0, 0]


@pytest.mark.parametrize("cluster", ["none"], indirect=True)
def test_without_a_store_the_first_node_is_said_to_be_a_single_point_of_failure(cluster):
    cluster.start(PLAIN, with_spare=False)
    first, *others = cluster.runs.values()
    assert "single point of failure" in first.output and "NVRES_HOME" in first.output
    cluster.hosts[0].kill()
    assert [run.wait() for run in others] == [1, 1]
    assert all("lost the collector at node1" in run.output for run in others)
    first.until(lambda: not any(host.processes() for host in cluster.hosts))
