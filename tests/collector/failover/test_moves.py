"""What a successor does and says, in the simulator."""

from nvres.inprocess import Compose
from nvres.inprocess.rank_assignment import MaxActiveWorldSize, ShiftRanks
from nvres_collector.control import reporting
from tests.simulation.job import Job
from tests.simulation.moving import MovingWorld
from tests.simulation.moving_schedules import pause_host


def running_job(assignment=None):
    """Two nodes of two ranks, and a spare."""
    launcher = {"min_nodes": 2, "max_nodes": 2, "max_restarts": 10}
    job = Job(MovingWorld(1), hosts=3, each=2, assignment=assignment, launcher=launcher)
    job.world.run(15)
    assert job.is_stepping(0)
    return job


def test_no_spare_gets_a_second_copy_of_ranks_that_may_all_be_training_on():
    job = running_job(Compose(MaxActiveWorldSize(2), ShiftRanks()))
    pause_host(job, job.nodes[0], 30)
    job.world.run(40)
    assert job.world.leader.claim == 2 and max(job.runners) == 0 and job.is_stepping(0)


def test_a_successor_does_not_say_that_ranks_which_it_never_heard_took_no_step():
    job = running_job()
    pause_host(job, job.nodes[0], 100)
    job.world.run(40)
    [restart] = job.world.state.restarts.history
    assert restart.ranks == (0, 1) and restart.detail.startswith("unresponsive, with no progress")
    assert job.is_stepping(1)


def test_a_rank_that_only_lost_its_peer_is_not_shown_as_the_cause_while_the_job_waits():
    job = running_job()
    job.nodes[0].die()
    job.nodes[1].ranks[max(job.nodes[1].ranks)].raise_(secondary=True)
    job.world.run(9)
    [run] = job.world.leader.core.runs.values()
    [restart] = reporting.status(run.job).restarts
    assert (restart.state, restart.ranks) == ("restarting", ())
    assert "host0 is silent" in restart.detail
