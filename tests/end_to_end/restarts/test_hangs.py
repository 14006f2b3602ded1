"""Hangs are named first, and only timeouts act on them."""

import signal

import pytest

from tests.support.cli import final_status, nvres, status
from tests.support.scripts import results, script, stepping

QUICK = "soft_timeout=3, hard_timeout=60"
IMPATIENT = "soft_timeout=3, hard_timeout=7, termination_grace_time=0.5"


def hang(now):
    return next((f for f in now.get("findings", ()) if f["kind"] == "hang"), None)


@pytest.mark.parametrize(("stuck_at", "words"), [(2, "after step 2"), (0, "before its first step")])
def test_a_hang_is_named_without_a_wrapper_and_nothing_acts(start_job, stuck_at, words):
    job = start_job(
        f"""
        import queue, torch, nvres
        import torch.distributed as dist
        nvres.init()
        dist.init_process_group("gloo")
        def next_batch():
            queue.Queue().get()
        for step in range(5):
            with nvres.section("data", kind="input"):
                if step == {stuck_at} and dist.get_rank() == 1:
                    next_batch()
            dist.all_reduce(torch.ones(1))
            nvres.step()
        """,
        ranks=3,
    )
    finding = job.until(lambda: hang(status()))
    assert (finding["ranks"], finding["section"]) == ([1], "data")
    assert words in finding["summary"]
    job.until(lambda: "next_batch" in "".join(hang(status())["evidence"]))
    now = status()
    assert (now["state"], now["restarts"]) == ("hung", [])
    assert [rank["state"] for rank in now["ranks"]] == ["waiting", "hung", "waiting"]
    stacks = nvres("stacks")[1]
    assert stacks.index("next_batch") < stacks.index("ranks 0, 2") < stacks.index("all_reduce")
    code, _, error = nvres("restart", "--yes")
    assert (code, error.count("\n")) == (1, 1)
    assert "nvres-run" in error


def test_soft_timeout_restarts_sleepers_loopers_and_all_at_once(start_job):
    fault = """
        if at.is_(1, 0, "start"):
            time.sleep(1000)
        if at.is_(2, 1):
            while True:
                time.sleep(0.001)
        if at.is_(None, 2):
            queue.Queue().get()
    """
    job = start_job(script(fault, QUICK), ranks=3)
    assert job.wait() == [0] * 3
    assert results(job) == {rank: [3, rank, 3] for rank in range(3)}
    restarts = final_status(job)["restarts"]
    assert [(r["cause"], r["ranks"]) for r in restarts] == [
        ("hang", [1]),
        ("hang", [2]),
        ("hang", [0, 1, 2]),
    ]
    assert "in forward after step 2" in restarts[1]["detail"]
    assert all("in fault" in r["traceback"] and r["phases"]["detect"] >= 3 for r in restarts)


@pytest.mark.parametrize(
    ("fault", "option"),
    [
        ("ctypes.PyDLL(None).sleep(1000)", ""),
        ("os.kill(os.getpid(), signal.SIGSTOP)", ""),
        (
            "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
            "    while True:\n"
            "        try: time.sleep(1000)\n"
            "        except BaseException: pass",
            "",
        ),
        (
            "raise ValueError",
            "abort=inprocess.Compose(lambda s: time.sleep(1000 * (s.initial_rank == 1)), "
            "inprocess.abort.AbortTorchDistributed())",
        ),
    ],
    ids=["holds the GIL", "is stopped", "swallows the interrupt", "never ends its abort hook"],
)
def test_hard_timeout_removes_a_rank_that_cannot_be_interrupted(start_job, fault, option):
    job = start_job(script(f"if at.is_(1):\n    {fault}", IMPATIENT, option), ranks=3)
    first, frozen, last = job.wait()
    assert (first, last) == (0, 0)
    assert frozen in (-signal.SIGTERM, -signal.SIGKILL)
    assert results(job) == {0: [1, 0, 2], 2: [1, 1, 2]}
    assert final_status(job)["restarts"][0]["ranks"] == [1]


def test_a_removed_rank_that_wakes_up_exits(start_job):
    fault = """
        if at.is_(1):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    patient = "soft_timeout=3, hard_timeout=7, termination_grace_time=999"
    job = start_job(script(fault, patient, "until_file='stop'"), ranks=2)
    job.until(lambda: stepping(job, 1) and job.ranks[1].code is not None)
    (job.folder / "stop").touch()
    assert job.wait() == [0, 1]
    assert "leaves the job" in job.ranks[1].output
    assert results(job) == {0: [1, 0, 1]}


def test_slow_but_busy_or_protected_is_no_hang_and_a_later_one_is_caught(start_job):
    fault = """
        def work(seconds):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                time.sleep(0.01)
        if at.is_(0, step=0):
            work(4.5)
        if at.is_(0, step=1):
            with at.handle.disable_hang_protection():
                ctypes.PyDLL(None).sleep(5)  # With the GIL.
        if at.is_(1, step=3):
            time.sleep(1000)
    """
    job = start_job(script(fault, QUICK), ranks=2)
    assert job.wait() == [0, 0]
    (restart,) = final_status(job)["restarts"]
    assert (restart["ranks"], restart["step"]) == ([1], 3)


def test_a_long_evaluation_under_watch_is_no_hang(start_job):
    job = start_job(
        """
        import time, torch, nvres
        import torch.distributed as dist
        from tests.support.jobs import say
        nvres.watch()
        @nvres.inprocess.Wrapper(soft_timeout=3)
        def train(handle: nvres.inprocess.CallWrapper):
            dist.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            optimizer = torch.optim.SGD(model.parameters())
            for step in range(4):
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                if step == 2 and dist.get_rank() == 0:
                    for _ in range(450):
                        time.sleep(0.01)
            return handle.iteration
        say(result=train())
        """,
        ranks=2,
    )
    assert job.wait() == [0, 0]
    assert [facts["result"] for facts in job.said("result")] == [0, 0]


def test_the_same_hang_again_and_again_stops_the_job(start_job):
    fault = "if at.is_(1, at.iteration): time.sleep(1000)"
    job = start_job(script(fault, QUICK, "max_repeated_faults=1"), ranks=2)
    assert job.wait() == [1, 1]
    assert job.output.count("in fault") == 1
    assert "the same fault came 2 times" in job.ranks[1].output
