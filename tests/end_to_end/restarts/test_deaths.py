"""Ranks that die or fail their health check, and jobs that cannot go on without them."""

import pytest

from tests.support.cli import final_status
from tests.support.jobs import processes_of
from tests.support.scripts import results, script

KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def test_killed_ranks_are_reported_at_once_and_rank_0_is_like_any_other(start_job, home):
    fault = f"""
        if at.is_(0, 0):  # Inside a section.
            {KILL}
        if at.is_(2, 1, "backward"):
            import resource
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
    """
    job = start_job(script(fault, "soft_timeout=900, hard_timeout=999, heartbeat_timeout=999"))
    assert job.wait() == [-9, 0, -11, 0]
    assert results(job) == {1: [2, 0, 2], 3: [2, 1, 2]}
    ended = final_status(job)
    assert (ended["state"], ended["world_size"]) == ("finished", 2)
    assert [(r["cause"], r["ranks"]) for r in ended["restarts"]] == [("died", [0]), ("died", [1])]
    job.until(lambda: not processes_of(home))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_while_the_group_is_created_strands_nobody(start_job, victim):
    fault = f"""
        if at.is_({victim}, 0, "start"):
            import threading
            def die_once_published():
                from nvres.torch_private import gloo
                while not any(gloo._loops()):
                    time.sleep(0.001)
                time.sleep(0.1)
                Path("dying").touch()
                {KILL}
            threading.Thread(target=die_once_published).start()
        if at.is_(1, 0, "start"):
            wait_for_file("dying")
    """
    job = start_job(script(fault), ranks=3)
    assert sorted(job.wait()) == [-9, 0, 0]
    assert sorted(results(job).values()) == [[1, 0, 2], [1, 1, 2]]


def test_a_death_during_a_restart_joins_that_restart(start_job):
    finalize = f"finalize=lambda state: {KILL} if state.initial_rank == 2 else state"
    job = start_job(script("if at.is_(1): raise ValueError('first')", finalize), ranks=3)
    assert job.wait() == [0, 0, -9]
    assert results(job) == {0: [1, 0, 2], 1: [1, 1, 2]}
    (restart,) = final_status(job)["restarts"]
    assert restart["detail"] == "ValueError: first"


def test_a_save_that_uses_collectives_ends_when_a_peer_dies(start_job):
    fault = f"""
        if at.is_():
            with at.handle.atomic():
                dist.barrier()
                if at.rank == 2:
                    {KILL}
                dist.recv(torch.ones(1), src=1 - at.rank)
    """
    job = start_job(script(fault), ranks=3)
    assert job.wait() == [0, 0, -9]
    assert results(job) == {0: [1, 0, 2], 1: [1, 1, 2]}


def test_a_spare_takes_over_from_a_rank_that_fails_its_health_check(start_job):
    options = (
        "health_check=inprocess.health_check.FaultCounter(0)",
        "rank_assignment=inprocess.Compose(inprocess.rank_assignment.MaxActiveWorldSize(2), "
        "inprocess.rank_assignment.ShiftRanks())",
    )
    job = start_job(script("if at.is_(0): raise ValueError", *options))
    assert job.wait() == [1, 0, 0, 0]
    assert results(job) == {1: [1, 0, 2], 2: [1, 1, 2], 3: None}
    assert "HealthCheckError" in job.ranks[0].output
    (check,) = next(r for r in final_status(job)["ranks"] if r["initial_rank"] == 0)["health"]
    assert (check["check"], check["status"]) == ("FaultCounter", "fail")


def test_with_too_few_ranks_all_exit_and_say_why(start_job):
    retries = "initialize=inprocess.initialize.RetryController(min_world_size=3)"
    job = start_job(script(f"if at.is_(1): {KILL}", retries), ranks=3)
    assert job.wait() == [1, -9, 1]
    assert all("min_world_size=3" in job.ranks[rank].output for rank in (0, 2))
    assert "rank 1 on" in final_status(job)["outcome"]


def test_a_process_that_comes_back_with_the_same_number_rejoins(start_job):
    fault = f"if at.is_(1, 0): {KILL}"
    job = start_job(script(fault, "until_file='stop'"), ranks=2)
    job.until(lambda: any(facts["size"] == 1 for facts in job.said("size")))
    job.add(1)
    job.until(lambda: any(facts["process"] == 2 for facts in job.said("stepping")))
    (job.folder / "stop").touch()
    assert job.wait() == [0, -9, 0]
    assert results(job) == {0: [2, 0, 2], 1: [2, 1, 2]}
