"""Unmodified scripts in parallel layouts. tests/incidents has many more."""

from tests.support.layouts import start_layout, until_slow


def test_a_slow_rank_is_named_under_tensor_parallelism_with_fsdp(nvres_run):
    run = start_layout(nvres_run, "shard=2,tensor=2", "--slow=1")
    finding, others = until_slow(run, 1)
    assert (finding["section"], others) == ("forward", set())


def test_a_pipelines_stage_that_becomes_slow_is_named_and_its_neighbours_are_not(nvres_run):
    run = start_layout(nvres_run, "1f1b=4", "--slow=2", "--since=24")
    assert until_slow(run, 2)[1] == set()
