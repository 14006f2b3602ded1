"""The collector is absent, paused, killed or out of reach, and training goes on."""

import signal

import psutil

from nvres.wire import discovery
from tests.support.cli import final_status, nvres, status
from tests.support.collectors import Relay, start_collector
from tests.support.jobs import processes_of
from tests.support.ports import free_port
from tests.support.scripts import results, script, stepping

COUNTING = """
    import os, psutil, sys, time, nvres
    from pathlib import Path
    from tests.support.jobs import say
    for step in range(10**9):
        for _ in range(200):
            with nvres.section("work"):
                pass
            nvres.step()
        say(step=step, rss=psutil.Process().memory_info().rss)
        time.sleep(0.01)
        if Path("stop").exists():
            break
"""


def go_on_for(job, steps):
    target = len(job.said("step")) + steps
    job.until(lambda: len(job.said("step")) >= target)
    return job.said("rss")[-1]["rss"]


def own_collector():
    (found,) = discovery.announced()
    return psutil.Process(found.pid)


def test_a_paused_collector_costs_no_step_and_no_memory(start_job):
    collector = start_collector()
    job = start_job(COUNTING, ranks=1, env={"NVRES_COLLECTOR": str(collector.address)})
    job.until(lambda: status().get("step"))
    collector.send_signal(signal.SIGSTOP)
    before = go_on_for(job, 100)
    assert go_on_for(job, 500) - before < 5e6  # 100,000 steps, far beyond every queue.
    collector.send_signal(signal.SIGCONT)
    (job.folder / "stop").touch()
    assert job.wait() == [0]
    assert final_status(job)["state"] == "finished"
    assert "stuck" not in nvres("events")[1]


def test_a_collector_that_dies_for_good_costs_the_job_one_warning(start_job):
    collector = start_collector()
    job = start_job(COUNTING, ranks=3, env={"NVRES_COLLECTOR": str(collector.address)})
    job.until(lambda: status().get("alive") == 3)
    collector.kill()
    job.until(lambda: "lost the collector" in job.output)
    go_on_for(job, 300)
    (job.folder / "stop").touch()
    assert job.wait() == [0] * 3
    assert job.output.count("nvres: ") == 2  # The other one says how to open the dashboard.


def test_a_jobs_own_collector_is_started_again_and_finishes_the_restart(start_job, home):
    hold = "finalize=lambda state: (say(finalizing=1), wait_for_file('go on'), state)[-1]"
    fault = """
        if at.is_(1, 0):
            raise ValueError("before the collector died")
    """
    job = start_job(script(fault, "until_file='stop'", hold), ranks=2)
    job.until(lambda: len(job.said("finalizing")) == 2)
    first = own_collector()
    first.kill()
    (job.folder / "go on").touch()
    job.until(lambda: len(stepping(job, 1)) == 2)
    assert own_collector().pid != first.pid

    own_collector().kill()  # This time while it trains.
    job.until(lambda: nvres("events")[1].count("started again") == 2)
    assert job.until(lambda: nvres("restart", "--yes")[0] == 0)
    (job.folder / "stop").touch()
    assert job.wait() == [0, 0]
    assert results(job) == {0: [2, 0, 2], 1: [2, 1, 2]}
    restarts = final_status(job)["restarts"]
    assert [(r["generation"], r["cause"]) for r in restarts] == [(1, "exception"), (2, "operator")]
    job.until(lambda: not processes_of(home))


def test_an_operator_can_start_a_standalone_collector_again(start_job):
    collector = start_collector()
    env = {"NVRES_COLLECTOR": str(collector.address)}
    job = start_job(script("pass", "until_file='stop'"), ranks=2, env=env)
    job.until(lambda: len(stepping(job, 0)) == 2)
    run = status()["run"]
    collector.kill()
    collector.wait()
    start_collector(str(collector.address))
    assert nvres("restart", "--yes")[0] == 0
    assert (status()["run"], status()["generation"]) == (run, 1)


def test_without_a_collector_a_fault_or_a_hang_ends_the_job_with_the_reason(start_job):
    collector = start_collector()
    fault = """
        if at.is_(1):
            say(waiting=True)
            wait_for_file("fail")
            raise ValueError if os.environ["HOW"] == "raise" else time.sleep(1000)
    """
    text = script(fault, "barrier_timeout=8, soft_timeout=4, hard_timeout=4.5")
    env = {"NVRES_COLLECTOR": str(collector.address)}
    jobs = [start_job(text, ranks=2, env=env | {"HOW": how}) for how in ("raise", "hang")]
    for job in jobs:
        job.until(lambda job=job: job.said("waiting"))
    collector.kill()
    for job in jobs:
        (job.folder / "fail").touch()
    for job in jobs:
        assert job.wait() == [1, 1]
        assert job.output.count("cannot restart, since the collector has been away") == 2


def test_a_wrapper_that_reaches_no_collector_fails_and_names_the_fix(start_job):
    env = {"NVRES_COLLECTOR": f"127.0.0.1:{free_port()}", "WORLD_SIZE": "2"}
    job = start_job(script("pass", "barrier_timeout=2"), ranks=0, env=env)
    job.add(1)  # Rank 0 would start one.
    assert job.wait() == [1]
    assert "Wrapper needs a collector" in job.output
    assert "nvres collector" in job.output


def test_a_cut_connection_restarts_nothing(start_job):
    collector = start_collector()
    with Relay(collector.address) as relay:
        text = (
            "import os\n"
            f"os.environ['NVRES_COLLECTOR'] = {[str(collector.address), str(relay.address)]}"
            "[int(os.environ['RANK'])]\n"
        )
        timeouts = "soft_timeout=4, hard_timeout=5, heartbeat_timeout=2"
        job = start_job(text + script("pass", "until_file='stop'", timeouts), ranks=2)

        def second_rank():
            return status()["ranks"][1]

        job.until(lambda: len(stepping(job, 0)) == 2)
        relay.is_cut = True
        job.until(lambda: second_rank()["state"] == "unreachable")
        job.until(lambda: second_rank()["silent_seconds"] > 6)
        relay.is_cut = False
        job.until(lambda: second_rank()["state"] == "active")
        (job.folder / "stop").touch()
        assert job.wait() == [0, 0]
    assert results(job) == {0: [0, 0, 2], 1: [0, 1, 2]}
