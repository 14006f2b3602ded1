"""Slow ranks in each parallel layout, and the same layouts when they are healthy."""

import pytest

from tests.support.layouts import found_in_whole_run, start_layout, until_slow

WITH_PEERS = {
    "tensor=4": 2,
    "shard=4": 0,
    "replica=2,shard=2": 3,
    "shard=2,tensor=4": 5,
    "1f1b=2,ddp=2": 1,
    "gpipe=2,shard=2": 2,
    "1f1b=2,tensor=2": 3,
    "1f1b=2,shard=2,tensor=2": 4,
}


@pytest.mark.parametrize(("layout", "rank"), WITH_PEERS.items())
def test_the_slow_rank_alone_is_named(nvres_run, layout, rank):
    run = start_layout(nvres_run, layout, f"--slow={rank}")
    assert until_slow(run, rank)[1] == set()


@pytest.mark.parametrize(("layout", "rank"), [("1f1b=4", 0), ("gpipe=4", 3), ("1f1b=2", 1)])
def test_a_stage_that_was_always_slow_is_named_with_its_rank(nvres_run, layout, rank):
    found = found_in_whole_run(start_layout(nvres_run, layout, f"--slow={rank}", "--steps=30"))
    assert found
    for finding in found:
        assert f"rank {rank}" in finding["summary"] and set(finding["ranks"]) <= {rank}


@pytest.mark.parametrize("layout", [*WITH_PEERS, "1f1b=4", "gpipe=4"])
def test_a_healthy_layout_gets_no_finding(nvres_run, layout):
    assert found_in_whole_run(start_layout(nvres_run, layout, "--steps=40")) == []
