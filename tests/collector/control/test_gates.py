"""The abort in two phases, scripted. The simulated job fails a test if garbage is taken in."""

from signal import SIGKILL

import pytest
from msgspec.structs import replace

from nvres.inprocess import Compose
from nvres.inprocess import rank_assignment as policies
from tests.simulation.gpu_job import GpuJob
from tests.simulation.job import TIMEOUTS
from tests.simulation.world import World

LONG = 3 * TIMEOUTS.hard
ONE_SPARE = Compose(policies.MaxActiveWorldSize(3), policies.ShiftRanks())


@pytest.fixture
def world():
    return World(seed=0)


def running(world, *shape, **options):
    job = GpuJob(world, *shape, **options)
    assert world.run(10, until=lambda: job.is_stepping(0))
    world.run(2)
    return job


def launcher(nodes):
    return {"min_nodes": nodes, "max_nodes": nodes, "max_restarts": 5}


def cut_off(node, is_cut=True):
    for client in (node, *node.ranks.values()):
        client.cut = is_cut


def size_after_restart(job, seconds):
    assert job.world.run(seconds, until=lambda: job.is_stepping(1))
    return len(job.runners[1])


def test_the_cut_comes_only_after_the_last_gate(world):
    job = running(world)
    for rank, seconds in zip(job.ranks[1:], (1, 2, 4), strict=True):
        rank.begin_save(seconds)
    job.ranks[0].raise_()
    world.run(3.9)
    assert [rank.awaits_cut for rank in job.ranks] == [True, True, True, False]
    assert {(rank.order.cut, rank.order.peer_waits) for rank in job.ranks} == {(None, True)}
    world.run(0.11)
    assert {(rank.order.cut, rank.order.peer_waits) for rank in job.ranks} == {(0, False)}


@pytest.mark.parametrize("shows", ["protected", "copying"])
def test_neither_a_long_save_nor_the_ranks_that_wait_for_it_are_ended(world, shows):
    job = running(world)
    job.ranks[3].begin_save(LONG, shows)
    job.ranks[0].raise_()
    world.run(LONG - 1)
    assert not job.cut_generations
    assert size_after_restart(job, 3) == 4


def test_a_rank_whose_copy_stalls_is_ended_hard_timeout_later(world):
    job = running(world)
    stalled = job.ranks[3]
    stalled.begin_save(10 * LONG, "copying")
    job.ranks[0].raise_()
    world.run(LONG)
    stalled.save.shows = None
    world.run(TIMEOUTS.hard - 2)
    assert not stalled.is_terminated
    assert size_after_restart(job, 6) == 3
    assert not stalled.alive


def test_a_save_that_waits_for_a_closed_rank_is_broken_off(world):
    job = running(world)
    job.ranks[3].begin_save(0.1, "protected", has_collective=True)
    job.ranks[0].raise_()
    assert size_after_restart(job, 4) == 4


@pytest.mark.parametrize("shows", [None, "protected"])
@pytest.mark.parametrize("gone", ["process", "host"])
def test_a_save_that_waits_for_an_excluded_rank_that_died_is_broken_off(world, gone, shows):
    job = running(world, 2, 1)
    job.ranks[0].begin_save(1, shows, has_collective=True)
    job.ranks[1].cut = True
    job.order_restart(exclude_ranks=(1,))
    world.run(0.1)
    job.ranks[1].exit(-9) if gone == "process" else job.nodes[1].die()
    assert size_after_restart(job, TIMEOUTS.heartbeat + 4) == 1


def test_a_save_that_an_excluded_rank_may_yet_join_is_left_alone(world):
    job = running(world, 2, 1)
    for rank in job.ranks:
        rank.begin_save(5, has_collective=True)
    job.order_restart(exclude_ranks=(1,))
    world.run(4)
    assert not any(rank.protocol.peer_is_out for rank in job.ranks)


def test_the_step_of_a_restart_is_the_devices_and_not_the_cpus(world):
    job = running(world)
    for rank, steps in zip(job.ranks, (40, 41, 40, 39), strict=True):
        rank.pulse = lambda pulse=rank.pulse: replace(pulse(), step=45)
        world.run(1)
        rank.begin_save(4)
        rank.steps = steps
    job.order_restart()
    assert size_after_restart(job, 6) == 4
    assert world.state.restarts.history[-1].step == 41


def test_a_rank_with_a_hung_gpu_is_named_and_ended_without_waiting_for_hard_timeout(world):
    job = running(world)
    job.ranks[2].hang_gpu()
    assert size_after_restart(job, TIMEOUTS.soft + 6 * TIMEOUTS.grace) == 3
    assert [(r.cause, r.ranks) for r in world.state.restarts.history] == [("hang", (2,))]


def test_a_host_that_is_cut_off_for_heartbeat_timeout_is_the_one_exception(world):
    job = running(world)
    cut_off(job.nodes[1])
    job.ranks[0].raise_()
    world.run(TIMEOUTS.heartbeat - 1)
    assert not job.cut_generations
    assert size_after_restart(job, 4) == 2
    assert job.excused == set(job.ranks[2:])


def test_an_excluded_rank_is_awaited_while_its_host_is_briefly_cut_off(world):
    job = running(world)
    cut_off(job.nodes[1])
    job.order_restart(exclude_hosts=("host1",))
    world.run(TIMEOUTS.heartbeat - 2)
    cut_off(job.nodes[1], False)
    assert (size_after_restart(job, 3), job.excused) == (2, set())


def test_a_frozen_rank_is_not_given_up_for_a_short_silence_of_its_host(world):
    job = running(world)
    job.ranks[3].frozen = True
    job.ranks[0].raise_()
    world.run(TIMEOUTS.heartbeat - 4)
    job.nodes[1].cut = True
    world.run(6)
    assert not job.cut_generations


def test_the_time_to_die_runs_from_when_the_node_has_the_order(world):
    job = running(world)
    node, arrive = job.nodes[1], job.nodes[1].arrive
    job.ranks[3].frozen = True
    job.ranks[3].on_signal = lambda number: None  # As in a driver call that never returns.
    node.arrive = lambda peer, message: None
    job.order_restart(exclude_ranks=(3,))
    world.run(LONG)
    assert not job.cut_generations
    node.arrive = arrive
    assert size_after_restart(job, 6) == 3


@pytest.mark.parametrize("journal", ["kept", "lost"])
def test_a_new_collector_waits_for_a_rank_that_it_has_yet_to_hear(world, journal):
    job = running(world)
    job.ranks[3].cut = True
    job.order_restart(exclude_ranks=(3,))
    world.run(1)
    cut_off(job.nodes[1])
    world.crash_collector(1) if journal == "kept" else job.lose_journal(1)
    world.run(5)
    assert not job.cut_generations
    cut_off(job.nodes[1], False)
    assert size_after_restart(job, 4) == (3 if journal == "kept" else 4)


@pytest.mark.parametrize("journal", ["kept", "lost"])
def test_a_rank_that_comes_back_after_the_cut_stays_out(world, journal):
    job = running(world, 3, 1, policies.ShiftRanks())
    cut_off(job.nodes[2])
    job.ranks[2].begin_save(LONG / 2, "copying", has_collective=True)
    world.crash_collector(0.1) if journal == "kept" else job.lose_journal(0.1)
    world.run(2)
    job.ranks[0].raise_()
    assert world.run(TIMEOUTS.heartbeat + 1, until=lambda: job.cut_generations)
    world.run(1)
    cut_off(job.nodes[2], False)
    assert size_after_restart(job, LONG) == 2


def test_a_new_collector_replaces_nobody_for_being_a_little_slow_to_reconnect(world):
    job = running(world, launcher=launcher(2))
    job.ranks[3].begin_save(8)
    job.ranks[0].raise_()
    world.run(1)
    world.crash_collector(0.1)
    job.ranks[2].cut = True
    world.after(3, setattr, job.ranks[2], "cut", False)
    assert size_after_restart(job, 10) == 4
    assert len(job.ranks) == 4


def test_an_excluded_rank_is_not_ended_while_it_waits_for_a_slow_peer(world):
    job = running(world)
    job.ranks[3].begin_save(LONG, "copying")
    job.order_restart(exclude_ranks=(0,))
    assert size_after_restart(job, LONG + 2) == 3
    assert not job.ranks[0].is_terminated


def test_a_stop_ends_only_the_rank_that_holds_up_the_others(world):
    job = running(world)
    job.ranks[3].begin_save(10 * LONG)
    job.ranks[0].leave("job")
    assert world.run(LONG, until=lambda: not job.living())
    assert [rank.is_terminated for rank in job.ranks[1:]] == [False, False, True]


def test_a_spare_node_takes_over_only_once_the_old_ranks_can_keep_nothing(world):
    job = running(world, 3, 1, launcher=launcher(2))
    (old,) = job.nodes[1].ranks.values()
    old.on_signal = lambda number: number == SIGKILL and old.exit(-9)
    old.begin_save(0.5, has_collective=True)
    job.order_restart(exclude_hosts=("host1",))
    world.run(0.9)
    assert size_after_restart(job, 5) == 2


def test_a_rank_that_exits_with_0_and_cannot_abort_its_hung_gpu_is_ended(world):
    job = running(world)
    job.ranks[3].hang_gpu()
    job.ranks[3].leave()
    assert world.run(LONG, until=lambda: not job.ranks[3].alive)
    assert job.is_stepping(1)


def test_a_spare_that_leaves_waits_for_nobody_and_alarms_nobody(world):
    job = running(world, 2, 2, ONE_SPARE)
    job.ranks[3].leave("rank")
    world.run(2)
    assert (job.ranks[3].alive, job.is_stepping(0)) == (False, True)
    assert {(rank.order.cut, rank.order.peer_waits) for rank in job.ranks[:3]} == {(None, False)}


def test_a_process_that_was_replaced_while_cut_off_may_cut_and_leave(world):
    job = running(world, 3, 1, launcher=launcher(2))
    (old,) = job.nodes[1].ranks.values()
    old.on_signal = lambda number: None
    cut_off(job.nodes[1])
    old.disconnect()
    old.hung = True
    assert size_after_restart(job, LONG) == 2
    cut_off(job.nodes[1], False)
    assert world.run(5, until=lambda: not old.alive)


def test_a_closed_gate_restarts_a_job_whose_fault_went_with_the_journal(world):
    job = running(world)
    job.ranks[3].cut = True
    job.ranks[0].raise_()
    world.run(1.5)
    job.lose_journal(0.1)
    job.ranks[3].cut = False
    assert size_after_restart(job, 3) == 4


def test_a_save_that_waits_for_a_dead_host_ends_though_the_restart_went_with_the_journal(world):
    job = running(world, 2, 1)
    saver, other = job.ranks
    saver.begin_save(8, "protected", has_collective=True)
    other.raise_()
    world.run(1)
    job.lose_journal(0.1)
    other.node.die()
    assert world.run(2 * TIMEOUTS.barrier, until=lambda: not saver.alive)


def test_a_rank_that_left_before_the_journal_was_lost_does_not_take_its_old_number_back(world):
    job = running(world, 1, 3, policies.ShiftRanks())
    old, *others = job.ranks
    old.leave("rank")
    old.cut = True
    assert size_after_restart(job, 2) == 2
    job.lose_journal(0.1)
    world.run(2)
    others[0].begin_save(4)
    others[1].raise_()
    world.run(1)
    old.cut = False
    assert world.run(LONG, until=lambda: job.is_stepping(2))
    assert set(job.runners[2].values()) == set(others)


def test_a_placement_that_was_never_agreed_on_is_not_adopted(world):
    job = GpuJob(world)
    assert world.run(5, until=lambda: job.ranks[0].status.placement)
    for rank in job.ranks[1:]:
        rank.cut = True
    world.run(2)
    job.lose_journal(0.1)
    world.run(3)
    assert not job.runners
    for rank in job.ranks[1:]:
        rank.cut = False
    assert world.run(5, until=lambda: job.is_stepping(0))


@pytest.mark.parametrize("heard", ["first", "last"])
def test_a_rank_that_the_job_went_on_without_stays_out_when_the_journal_is_lost(world, heard):
    job = running(world, 3, 1)
    old, *others = job.ranks
    old.hang_gpu()
    job.order_restart(exclude_ranks=(0,))
    assert size_after_restart(job, 2) == 2
    late = others if heard == "first" else [old]
    job.lose_journal(0.1)
    for rank in late:
        rank.cut = True
        world.after(2, setattr, rank, "cut", False)
    world.run(LONG)
    assert (old.alive, job.is_stepping(1)) == (False, True)
    others[0].raise_()
    assert world.run(3, until=lambda: job.is_stepping(2))


@pytest.mark.parametrize("heard", ["first", "last"])
def test_a_rank_whose_order_to_run_went_with_the_journal_restarts_the_job(world, heard):
    job = running(world, 2, 1)
    first, second = job.ranks
    first.raise_()
    assert world.run(
        3,
        until=lambda: world.state.lifecycle.phase == "running" and world.state.lifecycle.generation,
    )
    second.cut = True
    world.run(2)
    job.lose_journal(0.1)
    first.cut, second.cut = heard == "first", heard == "last"
    world.run(2)
    first.cut = second.cut = False
    assert world.run(5, until=lambda: job.is_stepping(2))


@pytest.mark.parametrize(("fault_ends", "counts_as"), [("rank", "lost"), (None, "done")])
def test_how_a_rank_left_is_known_when_the_journal_is_lost(world, fault_ends, counts_as):
    job = running(world, 2, 1)
    leaver, other = job.ranks
    other.begin_save(5)
    leaver.leave(fault_ends)
    world.run(1)
    job.lose_journal(0.1)
    assert world.run(LONG, until=lambda: not leaver.alive)
    assert world.state.members.get(0).out == counts_as


def test_the_cut_of_one_call_does_not_serve_for_the_next(world):
    job = running(world, calls=2)
    job.ranks[0].raise_()
    assert size_after_restart(job, 2) == 4
    job.is_done = True
    assert world.run(5, until=lambda: job.is_stepping(2))
    job.ranks[3].begin_save(2, has_collective=True)
    job.ranks[0].raise_()
    world.run(1.9)
    assert job.cut_generations == {0}
    assert world.run(4, until=lambda: job.is_stepping(3))
