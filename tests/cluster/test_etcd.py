"""Nodes that meet at a real etcd."""

import signal

import pytest

from nvres.wire import discovery
from nvres.wire.failover import Claim, StoreError, StoreSpec
from nvres.wire.keys import load_keys, parse_key
from nvres.wire.shared_stores import EtcdStore
from tests.cluster.etcd_server import running_etcd
from tests.sdk.launch.scripts import PLAIN, stepped
from tests.support.ports import free_port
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


def test_the_store_passes_over_a_dead_member_and_refuses_what_others_wrote(tmp_path):
    with running_etcd(tmp_path) as endpoint:
        spec = StoreSpec("etcd", "key", (f"http://127.0.0.1:{free_port()}", f"http://{endpoint}"))
        (store := EtcdStore(spec, load_keys())).set_up()
        assert Claim(1, "a:1").make(store) and not Claim(1, "b:1").make(store)
        assert Claim.newest(store) == Claim(1, "a:1") and store.spec.urls == spec.urls[::-1]
        Claim(2, "c:1").make(EtcdStore(spec, parse_key("nvres1-secret-" + "0" * 64, "the test")))
        with pytest.raises(StoreError, match="not written with this job's key"):
            Claim.newest(store)


def test_the_older_back_end_runs_a_job_and_takes_no_spare(node, tmp_path):
    nodes = [node("etcd"), node("etcd")]
    stepped(nodes, 0, 2)
    late = node("etcd")
    assert late.wait() == 1
    assert "is closed" in late.output
    (tmp_path / "finish").touch()
    assert [run.wait() for run in nodes] == [0, 0]
