"""Pipelines with one rank a stage, in which no rank has peers."""

from msgspec.structs import replace

from tests.support.simulation import SimulatedJob

IMBALANCE = ("stage_imbalance", ())


def pipeline(**settings):
    return SimulatedJob(4, groups=[f"stage {rank}" for rank in range(4)], **settings)


def transferring(_, timings):
    return replace(timings, sections=(*timings.sections[:-1], ("transfers", "wait")))


def test_a_stage_that_was_always_heavy_is_given_with_its_rank():
    job = pipeline()
    (finding,) = job.run(20, slow={2: 2}).findings
    assert job.ever() == {IMBALANCE}
    assert finding.summary.startswith("stage 2 (rank 2) takes")
    assert "No rank is at fault" not in finding.advice


def test_a_stages_time_outside_sections_counts_once_its_transfers_are_timed():
    assert not pipeline().run(20, outside={1: 1}).findings
    (finding,) = pipeline().run(20, outside={1: 1}, edit=transferring).findings
    assert finding.summary.startswith("stage 1 (rank 1) takes")


def test_a_stage_that_becomes_slow_is_a_slow_rank_and_nothing_else():
    job = pipeline()
    job.run(12), job.run(40, slow={2: 2})
    assert job.ever() == job.seen[-1] == {("slow_rank", (2,))}


def test_a_few_milliseconds_between_stages_on_a_cpu_are_no_finding():
    job = pipeline(seconds=0.004)
    job.run(40, slow={3: 1.6}, edit=lambda _, timings: replace(timings, cpu_wait_share=0.1))
    assert job.ever() == set()


def test_a_stage_that_is_far_slower_than_others_of_the_same_layers_is_a_slow_rank():
    job = pipeline()
    job.run(30, slow={2: 2}, edit=lambda _, timings: replace(timings, layers=7))
    assert job.seen[-1] == {("slow_rank", (2,))}


def test_a_stage_of_other_layers_is_only_heavy():
    job = pipeline()
    job.run(30, slow={2: 2}, edit=lambda rank, timings: replace(timings, layers=int(rank == 2)))
    assert job.ever() == {IMBALANCE}
