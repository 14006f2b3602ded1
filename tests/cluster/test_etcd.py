"""Nodes that meet at a real etcd."""

import signal

import pytest

from nvres.wire import discovery
from tests.cluster.etcd_server import running_etcd
from tests.sdk.launch.scripts import PLAIN, stepped
from tests.support.waiting import until


@pytest.fixture
def node(nvres_run, tmp_path):
    """node(backend, *flags) starts a further node of a job that needs two."""
    with running_etcd(tmp_path) as endpoint:
        meeting = ["--nnodes=2", f"--rdzv-endpoint={endpoint}", "--rdzv-id=job"]
        yield lambda backend, *flags: nvres_run(
            PLAIN, *meeting, f"--rdzv-backend={backend}", *flags
        )


def test_a_spare_takes_over_and_the_id_serves_once(node, tmp_path):
    flags = "etcd-v2", "--max-restarts=1"
    nodes = [node(*flags), node(*flags)]
    stepped(nodes, 0, 2)
    first, second = sorted(nodes, key=lambda run: "nvres-top" not in run.output)
    spare = node(*flags)
    spare.until(lambda: "stands by" in spare.output)
    second.signal(signal.SIGKILL)
    stepped([first, spare], 1, 2)
    (tmp_path / "finish").touch()
    assert [first.wait(), spare.wait()] == [0, 0]

    until(lambda: not discovery.announced())
    again = node(*flags, "--node-timeout=1")
    assert again.wait() == 1
    assert "choose another --rdzv-id" in again.output


def test_the_older_back_end_runs_a_job_and_takes_no_spare(node, tmp_path):
    nodes = [node("etcd"), node("etcd")]
    stepped(nodes, 0, 2)
    late = node("etcd")
    assert late.wait() == 1
    assert "is closed" in late.output
    (tmp_path / "finish").touch()
    assert [run.wait() for run in nodes] == [0, 0]
