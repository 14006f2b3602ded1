"""`nvres restart` on real jobs."""

import socket

from tests.support.cli import final_status, nvres, status
from tests.support.scripts import results, script, stepping


def test_now_then_without_a_rank_and_refusals_interrupt_nothing(start_job):
    retries = "initialize=inprocess.initialize.RetryController(min_world_size=2)"
    job = start_job(script("pass", "until_file='stop'", retries), ranks=3)
    job.until(lambda: len(stepping(job, 0)) == 3)

    assert nvres("restart", "--yes", "--reason", "a test")[0] == 0
    assert nvres("restart", "--yes", "--exclude-rank", "0")[0] == 0
    for order, why in [
        (("--exclude-rank", "1"), "needs at least 2"),
        (("--exclude-rank", "2"), "no active rank 2"),
        (("--exclude-host", socket.gethostname()), "needs at least 2"),
        (("--exclude-host", "nowhere"), "no host 'nowhere'"),
    ]:
        code, _, error = nvres("restart", "--yes", *order)
        assert code == 1
        assert why in error

    (job.folder / "stop").touch()
    assert job.wait() == [1, 0, 0]
    assert results(job) == {1: [2, 0, 2], 2: [2, 1, 2]}
    first, second = final_status(job)["restarts"]
    assert (first["cause"], first["detail"], second["ranks"]) == ("operator", "a test", [0])
    assert "@" in first["asked_by"]


def test_after_the_next_checkpoint(start_job):
    fault = """
        if at.place == "step" and at.iteration == 0:
            from nvres.rank.runtime import get_runtime
            say(trained=at.step)
            if at.rank == 0 and get_runtime().save_wanted and Path("save").exists():
                with at.handle.atomic():
                    say(saved=at.step)
            if at.rank == 0 and get_runtime().save_wanted:
                Path("save").touch()
    """
    job = start_job(script(fault, "until_file='stop'"), ranks=2)
    job.until(lambda: len(stepping(job, 0)) == 2)
    assert nvres("restart", "--yes", "--when", "checkpoint")[0] == 0
    (saved,) = job.said("saved")
    assert max(facts["trained"] for facts in job.said("trained")) == saved["saved"]
    assert status()["generation"] == 1
