"""What becomes of a job whose store fails, in the simulator."""

import pytest

from tests.simulation.job import Job
from tests.simulation.moving import MovingWorld
from tests.simulation.moving_schedules import cut_store, split


@pytest.fixture
def job():
    """Three nodes that train, and a spare."""
    launcher = {"min_nodes": 3, "max_nodes": 3, "max_restarts": 10}
    job = Job(MovingWorld(1), hosts=4, each=1, launcher=launcher, wrapped=False)
    job.world.run(15)
    assert job.is_stepping(0)
    return job


def trains_in(job, generation, seconds=40):
    job.world.run(seconds)
    return max(job.runners) == generation and job.is_stepping(generation)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_node_that_is_lost_as_the_store_fills_up_or_is_deleted_is_replaced(job, is_deleted):
    job.nodes[1].die()
    job.world.store_is_full = True
    if is_deleted:
        job.world.store.clear()
    assert trains_in(job, 1)


def test_a_node_that_is_lost_as_the_store_goes_out_of_reach_is_replaced_once_that_is_back(job):
    job.nodes[1].die()
    cut_store(job, job.nodes, 15)
    job.world.run(14)
    assert max(job.runners) == 0
    assert any("does not hear host1" in line for node in job.nodes for line in node.printed)
    assert trains_in(job, 1)


def test_a_collector_that_crashes_without_the_store_waits_for_no_node_that_was_lost_before(job):
    job.nodes[1].die()
    assert trains_in(job, 1)
    cut_store(job, job.nodes, 1000)
    job.world.run(10)
    job.world.leader.crash()
    job.world.run(10)
    job.living()[0].raise_()
    assert trains_in(job, 2)


def test_a_node_that_is_cut_off_deposes_nobody_when_a_full_store_has_room_again(job):
    job.world.store_is_full = True
    split(job, [job.nodes[1]], 1000)
    assert trains_in(job, 1)
    job.world.store_is_full = False
    assert trains_in(job, 1) and job.world.leader.claim == 1


def test_a_short_outage_of_the_store_does_not_keep_the_collector_from_moving_later(job):
    cut_store(job, job.nodes, 10)
    job.world.run(15)
    job.nodes[0].die()
    assert trains_in(job, 1)
