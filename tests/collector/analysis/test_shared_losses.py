"""Jobs in which all ranks alike wait for data or for the network, and jobs that only seem to."""

import pytest
from msgspec.structs import replace

from tests.support.simulation import NOISY, SimulatedJob, named, with_step

INPUT, NETWORK = ("input_bound", ()), ("communication_bound", ())


def on_all(seconds, ranks=4):
    return dict.fromkeys(range(ranks), seconds)


def waiting(seconds, section="collectives", **changes):
    """Every rank waits this much longer."""

    def edit(_, timings):
        (step,) = timings.steps
        timings = replace(timings, sections=(*timings.sections[:-1], (section, "wait")), **changes)
        longer = (*step.seconds[:-1], step.seconds[-1] + seconds)
        return with_step(timings, seconds=longer, wall=step.wall + seconds)

    return edit


def test_a_slow_network_is_found_with_its_cost_until_it_recovers():
    job = SimulatedJob(4)
    (finding,) = job.run(20, edit=waiting(3)).findings
    assert job.ever() == {NETWORK}
    assert finding.cost == pytest.approx(3.09 / 4.02, abs=0.01)
    assert (finding.section, finding.restart_helps) == ("collectives", False)
    assert "77% of the step" in finding.summary and "accumulate" in finding.advice
    assert named(job.run(25)) == set()


def test_slow_loaders_are_found_with_their_cost_until_they_recover():
    job = SimulatedJob(4)
    (finding,) = job.run(20, loading=on_all(1)).findings
    assert job.ever() == {INPUT}
    assert finding.cost == pytest.approx(0.5, abs=0.01)
    assert (finding.section, finding.restart_helps) == ("data", False)
    assert named(job.run(48)) == set()


@pytest.mark.parametrize(("period", "found"), [(4, {INPUT}), (25, set())])
def test_workers_that_deliver_in_bursts_are_too_slow_but_a_rare_pause_is_not(period, found):
    job = SimulatedJob(4)
    job.run(100, loading=lambda step: on_all(period * (step % period == 0)))
    assert job.ever() == job.seen[-1] == found


def test_a_pipeline_is_bound_by_its_first_stages_input():
    job = SimulatedJob(4, groups=list("abcd"))
    job.run(20, loading={0: 1})
    assert job.ever() == {INPUT}


@pytest.mark.parametrize("fault", [{"slow": {2: 5}}, {"loading": {2: 4}}, {"outside": {2: 4}}])
def test_waiting_for_a_straggler_is_neither(fault):
    job = SimulatedJob(4)
    job.run(40, **fault)
    assert {ranks for _, ranks in job.ever()} == {(2,)}


def test_waiting_for_another_rank_on_each_step_is_not_communication():
    job = SimulatedJob(4, NOISY)
    job.run(60, slow=lambda step: {step % 4: 4})
    assert NETWORK not in job.ever()


def test_a_straggler_that_sends_nothing_does_not_make_the_wait_for_it_communication():
    job = SimulatedJob(4)
    job.run(40, slow={2: 5}, edit=lambda rank, timings: None if rank == 2 else timings)
    assert job.ever() == set()


@pytest.mark.parametrize(("groups", "section"), [(None, "transfers"), (list("aabb"), "idle")])
def test_a_pipelines_bubble_is_not_communication(groups, section):
    job = SimulatedJob(4, groups=groups)
    job.run(40, edit=waiting(3, section))
    assert job.ever() == set()


@pytest.mark.parametrize(("cpu_wait", "found"), [(0.01, {NETWORK}), (0.08, set())])
def test_waiting_for_peers_to_get_a_cpu_is_not_communication(cpu_wait, found):
    job = SimulatedJob(4, hosts=["one"] * 4)
    job.run(40, edit=waiting(3, cpu_wait_share=cpu_wait))
    assert job.ever() == found


def test_a_few_milliseconds_on_a_cpu_are_no_finding():
    job = SimulatedJob(4, seconds=0.002)
    job.run(60, loading=on_all(0.006), edit=waiting(0.006))
    assert job.ever() == set()


def test_no_rank_is_blamed_for_waiting_longest_if_all_ranks_workers_fall_behind():
    job = SimulatedJob(4)
    loading = on_all(0.5) | {2: 1.5}
    job.run(40, loading=loading, edit=lambda _, timings: replace(timings, prefetches=True))
    assert job.seen[-1] == {INPUT}
