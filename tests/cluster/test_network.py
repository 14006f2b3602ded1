"""A three-node job with a spare, each node a network namespace."""

import pytest

from tests.cluster.network import on_host
from tests.sdk.launch.scripts import PLAIN, WRAPPED, stepped

FLAGS = [
    "--nnodes=3",
    "--nproc-per-node=2",
    "--max-restarts=1",
    "--node-timeout=8",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=node1:29400",
]
MEETS_AT_THE_MASTER = "dist.init_process_group('gloo'); dist.destroy_process_group()"
EACH_SCRIPT = pytest.mark.parametrize("script", [PLAIN, WRAPPED], ids=["plain", "wrapped"])


@pytest.mark.parametrize(
    ("backend", "name"), [("c10d", "node1"), ("static", "node1"), ("static", "nameless")]
)
def test_the_first_node_may_call_itself_localhost(hosts, nvres_run, tmp_path, backend, name):
    hosts[0].run("hostname", name)
    runs = []
    for rank, endpoint in enumerate(["localhost", "node1"]):
        flags = [f"--rdzv-backend={backend}", f"--rdzv-endpoint={endpoint}:29400", "--nnodes=2"]
        flags += [f"--node-rank={rank}"] * (backend == "static")
        script = WRAPPED.replace("store = None", "store = None; " + MEETS_AT_THE_MASTER)
        runs.append(nvres_run(script, *flags, **on_host(hosts[rank])))
    stepped(runs, 0, 2)
    (tmp_path / "finish").touch()
    assert [run.wait() for run in runs] == [0, 0]


@pytest.fixture
def start(hosts, nvres_run):
    """Starts node1 to node3, and then node4 as the spare. Gives their launchers."""

    def on(host, script):
        return nvres_run(script, *FLAGS, **on_host(host))

    def start(script):
        runs = [on(host, script) for host in hosts[:3]]
        stepped(runs, 0, 6)
        spare = on(hosts[3], script)
        spare.until(lambda: "stands by as a spare" in spare.output)
        assert ranks_by_host(hosts[0]) == {"node1": 2, "node2": 2, "node3": 2}
        return [*runs, spare]

    return start


def ranks_by_host(host):
    ranks = host.status()["ranks"]
    names = [rank["host"] for rank in ranks if rank["state"] not in ("lost", "excluded")]
    return {name: names.count(name) for name in names}


def assert_spare_took_over(hosts, runs, script):
    stepped(runs, 1, 6)
    assert ranks_by_host(hosts[0]) == {"node1": 2, "node3": 2, "node4": 2}
    [restart] = hosts[0].status()["restarts"]
    assert restart["how"] == ("replaced" if script is WRAPPED else "all_processes")
    assert restart["ranks"] == [2, 3]
    survivors = {facts["pid"] for facts in runs[0].said("pid")}
    assert len(survivors) == (2 if script is WRAPPED else 4)


@EACH_SCRIPT
def test_a_killed_node_is_replaced_by_the_spare(hosts, start, tmp_path, script):
    first, _, third, spare = runs = start(script)
    hosts[1].kill()
    assert_spare_took_over(hosts, runs, script)
    (tmp_path / "finish").touch()
    assert [run.wait() for run in (first, third, spare)] == [0, 0, 0]
    first.until(lambda: not any(host.processes() for host in hosts))


@EACH_SCRIPT
def test_a_partitioned_node_is_replaced_and_returns_as_a_spare(hosts, start, tmp_path, script):
    runs = start(script)
    cut_off = {facts["pid"] for facts in runs[1].said("pid")}
    hosts[1].partition()
    assert_spare_took_over(hosts, runs, script)
    hosts[1].heal()
    runs[1].until(lambda: "stands by as a spare" in runs[1].output)
    runs[1].until(lambda: not cut_off & {process.pid for process in hosts[1].processes()})
    (tmp_path / "finish").touch()
    assert [run.wait() for run in runs] == [0, 0, 0, 0]
    assert len(hosts[0].status()["restarts"]) == 1


def test_an_excluded_host_is_not_used_again(hosts, start, tmp_path):
    runs = start(WRAPPED)
    hosts[2].nvres("restart", "--yes", "--exclude-host", "node2")
    assert_spare_took_over(hosts, runs, WRAPPED)
    hosts[3].kill()
    assert runs[0].wait() == 1
    assert "--nnodes asks for 3 nodes, and the job has 2" in runs[0].output
    assert len(runs[1].said("pid")) == 2 and "this node is out" in runs[1].output
