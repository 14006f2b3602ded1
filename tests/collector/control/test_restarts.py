"""The core without sockets: scripted faults on the simulated clock and network."""

import pytest

from nvres.inprocess import Compose
from nvres.inprocess import rank_assignment as policies
from nvres.wire.codec import Packet
from nvres.wire.restarts import Fault, RankStatus
from tests.simulation.job import TIMEOUTS, Job
from tests.simulation.world import World


@pytest.fixture
def world():
    return World(seed=0)


def running(world, *shape, **options):
    job = Job(world, *shape, **options)
    assert world.run(10, until=lambda: job.is_stepping(0))
    world.run(2)
    return job


def verdict(job, **options):
    operator = job.order_restart(**options)
    assert job.world.run(5, until=lambda: operator.verdict)
    return operator.verdict


def test_an_echo_yields_to_the_death_behind_it(world):
    job = running(world)
    job.nodes[1].cut = True
    job.ranks[3].exit(-9)
    job.ranks[0].raise_(secondary=True)
    world.run(1)
    job.nodes[1].cut = False
    assert world.run(9, until=lambda: job.is_stepping(1))
    (restart,) = world.state.restarts.history
    assert (restart.cause, restart.ranks, restart.detail) == ("died", (3,), "killed by SIGKILL")


def test_a_collectives_timeout_yields_to_the_rank_that_was_late(world):
    job = running(world)
    job.ranks[2].hung = True
    world.run(4)
    job.ranks[0].raise_(secondary=True)
    assert world.run(2, until=lambda: job.is_stepping(1))
    assert [(r.cause, r.ranks) for r in world.state.restarts.history] == [("hang", (2,))]


def test_a_late_fault_of_an_old_generation_restarts_nothing(world):
    job = running(world)
    job.ranks[0].raise_()
    assert world.run(2, until=lambda: job.is_stepping(1))
    job.ranks[1].post(Fault(0, "exception", "late"))
    world.run(5)
    assert (world.state.lifecycle.generation, job.is_stepping(1)) == (1, True)


def test_a_requester_is_told_accepted_merged_or_refused(world):
    job = running(world)
    job.ranks[0].frozen = True
    assert verdict(job, generation=0).verdict == "accepted"
    assert verdict(job, generation=0).verdict == "merged"
    job.ranks[0].frozen = False
    assert world.run(5, until=lambda: job.is_stepping(1))
    stale = verdict(job, generation=0, exclude_ranks=(1,))
    assert (stale.verdict, "moved on" in stale.reason) == ("refused", True)
    assert len(world.state.restarts.history) == 1


def test_an_order_that_a_keyed_policy_would_turn_into_the_end_is_refused(world):
    pairs = policies.FilterCountGroupedByKey("all", lambda count: count >= 2)
    job = running(world, 2, 1, Compose(policies.ShiftRanks(), pairs))
    assert verdict(job, exclude_ranks=(0,)).verdict == "refused"
    assert job.is_stepping(0)


def test_a_host_out_of_reach_triggers_nothing_until_the_job_fails(world):
    job = running(world)
    for client in (job.nodes[1], *job.ranks[2:]):
        client.cut = True
    world.run(200)
    assert (world.state.lifecycle.generation, job.is_stepping(0)) == (0, True)
    job.ranks[0].raise_()
    assert world.run(3, until=lambda: job.is_stepping(1))
    assert len(job.runners[1]) == 2


def test_nobody_is_hung_for_the_time_that_the_collector_was_away(world):
    world.monitored = True
    job = running(world)
    world.crash_collector(10 * TIMEOUTS.hard)
    world.run(11 * TIMEOUTS.hard)
    assert (world.state.lifecycle.generation, job.is_stepping(0)) == (0, True)
    assert not [event for _, event in world.events if event.kind == "finding"]


@pytest.mark.parametrize("journal", ["kept", "behind", "lost"])
def test_generations_never_go_back_whatever_is_left_of_the_journal(world, journal):
    job = running(world)
    early = dict(world.states)
    for generation in (1, 2):
        job.ranks[0].raise_()
        assert world.run(3, until=lambda g=generation: job.is_stepping(g))
    world.states = {"kept": world.states, "behind": early, "lost": {}}[journal]
    world.crash_collector(1)
    world.run(5)
    assert job.is_stepping(2)
    job.ranks[1].raise_()
    assert world.run(3, until=lambda: job.is_stepping(3))
    assert len(job.runners[3]) == 4


def test_spares_are_let_go_when_all_active_ranks_vanish_with_their_host(world):
    job = running(world, 2, 2, policies.MaxActiveWorldSize(2))
    job.nodes[0].die()
    assert world.run(200, until=lambda: not job.living())
    assert "nothing was heard" in world.state.lifecycle.outcome.summary


def test_spares_are_let_go_when_they_are_all_that_a_new_collector_hears(world):
    job = running(world, 2, 2, policies.MaxActiveWorldSize(2))
    job.nodes[0].die()
    job.lose_journal(1)
    assert world.run(200, until=lambda: not job.living())


def test_a_job_whose_policy_discards_every_rank_has_failed(world):
    pairs = policies.FilterCountGroupedByKey(lambda s: str(s.initial_rank), lambda count: count > 1)
    job = Job(world, 2, 1, Compose(policies.ShiftRanks(), pairs))
    world.run(10)
    assert all(rank.order.discarded for rank in job.ranks)
    assert (world.state.lifecycle.phase, world.state.lifecycle.outcome.ok) == ("ended", False)


def test_ranks_that_obey_a_stop_are_not_its_cause(world):
    job = Job(world)
    job.ranks[3].frozen = True
    world.run(TIMEOUTS.barrier + 2 * TIMEOUTS.hard)
    assert world.state.lifecycle.outcome.summary.startswith("rank 3 did not reach the Wrapper")


def test_a_host_that_dies_at_the_first_barrier_is_done_without(world):
    job = Job(world)
    job.ranks[0].frozen = True
    world.run(3)
    job.nodes[1].die()
    job.ranks[0].frozen = False
    assert world.run(2 * TIMEOUTS.heartbeat, until=lambda: job.is_stepping(0))
    assert len(job.runners[0]) == 2


def test_ghosts_expire(world):
    job = running(world)
    for node in job.nodes:
        node.die()
    world.run(130)
    assert world.collector.runs == {}


def test_a_partition_that_heals_sentinel_first_harms_nobody(world):
    job = running(world)
    for clients, cut, seconds in [
        (job.ranks + job.nodes, True, 30),
        (job.nodes, False, 2),
        (job.ranks, False, 10),
    ]:
        for client in clients:
            client.cut = cut
        world.run(seconds)
    assert job.is_stepping(0)


def test_a_suspended_job_does_not_wake_up_to_an_order_to_stop(world):
    job, queued = running(world), []
    for client in job.ranks + job.nodes:
        client.frozen = True
        client.arrive = lambda peer, message: queued.append(message)
    world.run(130)
    assert (bool(world.state.lifecycle.before_silence), queued) == (True, [])


@pytest.mark.parametrize("when", ["training", "restarting", "with the collector started again"])
@pytest.mark.parametrize("seconds", [100, 1000])
def test_a_suspended_job_carries_on_as_the_same_run(world, when, seconds):
    job = running(world)
    if when == "restarting":
        job.ranks[0].raise_()
        assert world.run(1, until=lambda: world.state.lifecycle.phase == "gathering")
    generation = world.state.lifecycle.generation
    for client in job.ranks + job.nodes:
        client.frozen = True
    world.run(seconds)
    if "collector" in when:
        world.crash_collector(1)
        world.run(2)
    for client in job.ranks + job.nodes:
        client.frozen = False
    world.run(10)
    assert job.is_stepping(generation)
    job.ranks[1].raise_()
    assert world.run(3, until=lambda: job.is_stepping(generation + 1))
    assert (len(job.runners[generation + 1]), len(world.states)) == (4, 1)
    numbers = [event.number for _, event in world.events]
    assert numbers == list(range(1, len(numbers) + 1))


@pytest.mark.parametrize("decisions", range(1, 8))
def test_a_healthy_job_trains_on_wherever_its_journal_stopped(world, decisions):
    saved = []
    job = Job(world)
    check, world.on_save = world.on_save, lambda s: (check(s), saved.append(dict(world.states)))
    assert world.run(10, until=lambda: job.is_stepping(0))
    job.ranks[0].raise_()
    assert world.run(3, until=lambda: job.is_stepping(1))
    job.ranks[3].exit(-9)
    assert world.run(5, until=lambda: job.is_stepping(2))
    world.run(2)
    world.states, job.has_journal = saved[decisions - 1], False
    world.crash_collector(1)
    world.run(3 * TIMEOUTS.barrier)
    assert (job.is_stepping(2), len(job.living()), len(world.states)) == (True, 3, 1)
    job.ranks[1].raise_()
    assert world.run(3, until=lambda: job.is_stepping(3))


def test_a_protected_rank_may_hold_the_gil(world):
    job = running(world)
    job.ranks[0].protected = True
    world.run(2)
    job.ranks[0].frozen = True
    world.run(5 * TIMEOUTS.hard)
    assert world.state.lifecycle.generation == 0


def test_a_rank_that_stays_cut_off_finishes_with_the_others(world):
    job = running(world)
    job.ranks[3].cut = True
    world.run(2 * TIMEOUTS.hard)
    job.is_done = True
    world.run(3)
    job.ranks[3].exit(0)
    world.run(5)
    assert (world.state.lifecycle.generation, world.state.lifecycle.outcome.ok) == (0, True)


def test_after_a_hang_the_checks_still_get_all_of_hard_timeout(world):
    job = running(world)
    for rank in job.ranks:
        rank.hung, rank.check_seconds = True, TIMEOUTS.hard - 1
    assert world.run(30, until=lambda: job.is_stepping(1))
    assert len(job.runners[1]) == 4


def test_a_rank_that_is_late_out_of_one_call_is_not_late_for_the_next(world):
    job = running(world)
    world.run(2 * TIMEOUTS.hard)
    for rank, seconds in zip(job.ranks, (0, 0, 0, 3), strict=True):
        rank.finish = lambda rank=rank, seconds=seconds: rank.call_again(seconds)
    job.is_done = True
    assert world.run(10, until=lambda: world.state.lifecycle.finished_generation == 0)
    job.is_done = False
    assert world.run(10, until=lambda: job.is_stepping(1))
    assert len(job.runners[1]) == 4


def test_a_frozen_rank_that_is_left_out_is_ended(world):
    job = running(world)
    job.ranks[3].frozen = True
    assert verdict(job, exclude_ranks=(3,)).verdict == "accepted"
    assert world.run(2 * TIMEOUTS.hard, until=lambda: not job.ranks[3].alive)


def test_a_repeated_hello_does_not_have_old_events_taken_again(world):
    job = running(world)
    rank = job.ranks[0]
    first = Packet(RankStatus("ready"), sequence=1, sent=1)
    for packet in (Packet(rank.hello), first):
        rank.send(packet)
        world.run(0.01)
    (run,) = world.collector.runs.values()
    assert run.job.members.get(0).status.placement is not None
