"""Several launchers on this host, each standing for a node."""

import signal

import pytest

from nvres.wire import discovery
from tests.sdk.launch.scripts import PLAIN, WRAPPED, stepped
from tests.support.ports import free_port


@pytest.fixture
def node(nvres_run):
    """node(script, *flags) starts a further node of one job. The first hosts the rendezvous."""
    port, started = free_port(), []

    def start(script, *flags):
        conf = f"--rdzv-conf=is_host={int(not started)},last_call_timeout=1"
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", conf]
        started.append(nvres_run(script, *meeting, "--rdzv-id=job", *flags))
        return started[-1]

    return start


def stands_by(run):
    run.until(lambda: "stands by" in run.output)
    return run


def test_a_spare_comes_goes_returns_and_takes_over(node, tmp_path):
    flags = WRAPPED, "--nnodes=2", "--nproc-per-node=2", "--max-restarts=1"
    first, second = node(*flags), node(*flags)
    before = stepped([first, second], 0, 4)
    visitor = stands_by(node(*flags))
    visitor.signal(signal.SIGTERM)
    assert visitor.wait() == 1
    spare, idle = stands_by(node(*flags)), stands_by(node(*flags))
    second.signal(signal.SIGKILL)
    after = stepped([first, spare], 1, 4)
    kept = {facts["pid"] for facts in before} & {facts["pid"] for facts in after}
    assert kept == {facts["pid"] for facts in first.said("pid")} and len(kept) == 2
    (tmp_path / "finish").touch()
    assert [run.wait() for run in (first, spare, idle)] == [0, 0, 0]
    assert not idle.said("pid")


@pytest.mark.parametrize("script", [PLAIN, WRAPPED], ids=["plain", "wrapped"])
def test_the_job_grows_and_shrinks_within_its_bounds_for_free(node, tmp_path, script):
    first = node(script, "--nnodes=1:2")
    stepped(first, 0, 1)
    second = node(script, "--nnodes=1:2")
    stepped([first, second], 1, 2)
    assert len(discovery.announced()) == 1
    second.signal(signal.SIGTERM)
    stepped(first, 2, 1)
    (tmp_path / "finish").touch()
    assert [first.wait(), second.wait()] == [0, 1]


def test_a_static_job_waits_for_a_node_to_return(nvres_run, tmp_path):
    flags = ["--nnodes=2", f"--master-port={free_port()}", "--max-restarts=2"]
    first, second = (nvres_run(PLAIN, *flags, f"--node-rank={rank}") for rank in (0, 1))
    stepped([first, second], 0, 2)
    assert [run.said("pid")[0]["rank"] for run in (first, second)] == [0, 1]
    second.signal(signal.SIGKILL)
    second = nvres_run(PLAIN, *flags, "--node-rank=1")
    stepped([first, second], 1, 2)
    assert "nvres-run was killed" in first.output
    first.signal(signal.SIGKILL)
    first = nvres_run(PLAIN, *flags, "--node-rank=0")
    stepped([first, second], 2, 2)
    assert [run.said("pid")[-1]["rank"] for run in (first, second)] == [0, 1]
    (tmp_path / "finish").touch()
    assert [first.wait(), second.wait()] == [0, 0]


def test_the_job_outlives_its_first_launcher(node, tmp_path):
    flags = WRAPPED, "--nnodes=1", "--nproc-per-node=2", "--max-restarts=1"
    first = node(*flags)
    stepped(first, 0, 2)
    spare = stands_by(node(*flags))
    first.signal(signal.SIGKILL)
    stepped(spare, 1, 2)
    (tmp_path / "finish").touch()
    assert spare.wait() == 0


def test_a_node_joins_after_the_rendezvous_is_gone_and_without_the_store_restarts_go_on(
    node, tmp_path
):
    flags = WRAPPED, "--nnodes=2", "--max-restarts=2"
    first, second = node(*flags), node(*flags)
    stepped([first, second], 0, 2)
    first.signal(signal.SIGKILL)
    late = node(*flags)
    stepped([second, late], 1, 2)

    spare = stands_by(node(*flags))
    (discovery.home() / "jobs").rename(tmp_path / "gone")
    runs = [second, late, spare]
    second.until(lambda: any("single point of failure" in run.output for run in runs))
    late.signal(signal.SIGKILL)
    stepped([second, spare], 2, 2)
    (tmp_path / "finish").touch()
    assert [second.wait(), spare.wait()] == [0, 0]


def test_a_node_with_another_key_is_told_so(node, tmp_path, monkeypatch):
    first = node(PLAIN, "--nnodes=1")
    stepped(first, 0, 1)
    monkeypatch.setenv("NVRES_KEY", "nvres1-secret-" + "0" * 64)
    stranger = node(PLAIN, "--nnodes=1")
    assert stranger.wait() == 1
    assert "set NVRES_KEY" in stranger.output
    (tmp_path / "finish").touch()
    assert first.wait() == 0
