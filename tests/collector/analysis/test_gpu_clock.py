"""Ranks whose CPUs queue eight steps in a moment, and then wait for their GPUs."""

import pytest
from pytest import approx

from tests.support.simulation import SimulatedJob, named, with_step


def ahead(rank, timings):
    (step,) = timings.steps
    return with_step(
        timings,
        seconds=(0.001,) * 4,
        wall=0.01 if step.index % 8 else 8 * step.wall,
        gpu_seconds=step.seconds,
        gpu_wall=step.wall,
    )


def without_whole_steps(rank, timings):
    """As older journals have them."""
    return with_step(ahead(rank, timings), gpu_wall=None)


def first_step_on_the_cpu(rank, timings):
    """As ranks send it: its sections took only as long as queueing their kernels."""
    timings = ahead(rank, timings)
    is_first = timings.steps[0].index == 0
    return with_step(timings, gpu_seconds=None, gpu_wall=None) if is_first else timings


def test_step_time_and_cost_are_what_the_same_job_would_have_on_one_clock():
    on_cpu = SimulatedJob(4).run(30, slow={1: 1.5})
    for edit in (ahead, without_whole_steps):
        scores = SimulatedJob(4).run(30, slow={1: 1.5}, edit=edit)
        assert named(scores) == {("slow_rank", (1,))}
        assert scores.step_seconds == approx(on_cpu.step_seconds, rel=0.001)
        assert scores.findings[0].cost == approx(on_cpu.findings[0].cost, abs=0.001)
        assert scores.ranks[0].wait_share == approx(on_cpu.ranks[0].wait_share, abs=0.002)
        assert scores.ranks[1].clock == "gpu"


@pytest.mark.parametrize("scored_alone", [True, False])
def test_the_cpus_times_for_the_first_step_are_in_no_cost(scored_alone):
    job = SimulatedJob(3, noise=0)
    for rank, timings in job.batches(loading={1: 1.0}, edit=first_step_on_the_cpu).items():
        job.scorer.add(rank, timings)
    if scored_alone:
        job.scorer.evaluate({})
    (finding,) = job.run(9, loading={1: 1.0}, edit=ahead).findings
    assert finding.cost == approx(1 / 2.008, abs=0.001)


def test_a_job_that_is_slower_after_a_restart_is_still_held_to_its_past():
    job = SimulatedJob(4)
    job.run(60, edit=first_step_on_the_cpu)
    job.restart(range(4))
    job.seconds *= 1.5
    assert named(job.run(40, edit=first_step_on_the_cpu)) == {("job_slowdown", ())}


def test_a_gpu_that_idles_outside_sections_is_named_though_its_work_is_a_little_slow_too():
    job = SimulatedJob(4)
    (finding,) = job.run(40, outside={2: 0.9}, slow={2: 1.1}, edit=ahead).findings
    assert job.ever() == {("slow_rank", (2,))}
    assert "outside any section" in finding.summary
    assert finding.cost == approx(0.45, abs=0.03)


def test_a_cpus_step_is_never_held_against_a_gpus_sections():
    def waits_on_its_cpu(rank, timings):
        return with_step(without_whole_steps(rank, timings), wall=5.0 if rank == 0 else 1.0)

    job = SimulatedJob(4)
    assert job.run(40, edit=waits_on_its_cpu).step_seconds == approx(1.02, abs=0.02)
    assert job.ever() == set()


def test_a_step_that_the_gpu_could_not_time_leaves_the_step_and_section_times_alone():
    def mostly_untimed(rank, timings):
        timings = with_step(ahead(rank, timings), gc_seconds=0.0)
        is_timed = timings.steps[0].index % 4 == 0
        return timings if is_timed else with_step(timings, gpu_seconds=None, gpu_wall=None)

    job = SimulatedJob(4)
    assert job.run(31, edit=mostly_untimed).step_seconds == approx(1.02, abs=0.02)
    seconds = {section.name: section.seconds for section in job.scorer.breakdown(0)}
    assert seconds["backward"] == approx(0.6, abs=0.02)


def test_garbage_collection_that_the_gpu_works_through_costs_nothing():
    def collecting(rank, timings):
        pause = 0.27 * (rank == timings.steps[0].index % 32)
        return with_step(ahead(rank, timings), gc_seconds=pause)

    hidden, felt = SimulatedJob(32), SimulatedJob(32)
    hidden.run(40, edit=collecting)
    assert hidden.ever() == set()
    scores = felt.run(40, slow=lambda step: {step % 32: 1.3}, edit=collecting)
    assert "garbage collection" in scores.findings[0].summary
