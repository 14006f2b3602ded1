"""One rank raises. Gloo keeps its 30-minute timeout, so only an abort can free the others."""

import pytest

from tests.support.cli import final_status
from tests.support.scripts import results, script


def test_peers_are_freed_wherever_they_wait_and_the_cause_is_the_rank_that_raised(start_job):
    job = start_job(
        script("""
            if at.place != "step" or at.step != 2 or at.iteration > 3:
                return
            pair = dist.new_group([0, 1]), dist.new_group([2, 3])
            if at.rank == 1:
                time.sleep(0.2)  # So that the others are blocked by then.
                raise ValueError(f"fault {at.iteration}")
            if at.iteration == 0:
                dist.all_reduce(torch.ones(1))
            elif at.iteration == 1:
                dist.all_reduce(torch.ones(1), group=pair[at.rank // 2])
            elif at.iteration == 2:
                dist.recv(torch.ones(1), src=1)
        """)  # The fourth time they wait in DDP's backward.
    )
    assert job.wait() == [0] * 4
    assert results(job) == {rank: [4, rank, 4] for rank in range(4)}
    ended = final_status(job)
    assert (ended["state"], ended["generation"]) == ("finished", 4)
    for number, restart in enumerate(ended["restarts"]):
        assert (restart["cause"], restart["ranks"]) == ("exception", [1])
        assert (restart["detail"], restart["how"]) == (f"ValueError: fault {number}", "in_process")
        assert "in fault" in restart["traceback"]
    last = ended["restarts"][-1]
    assert sum(last["phases"].values()) == pytest.approx(last["seconds"], abs=0.05)


def test_peers_are_freed_where_proc_does_not_show_what_gloo_waits_on(start_job):
    as_in_gvisor = """
import pathlib, socket
read_text = pathlib.Path.read_text
pathlib.Path.read_text = lambda path, *args, **kwargs: (
    "flags: 02" if "/fdinfo/" in str(path) else read_text(path, *args, **kwargs)
)
server = socket.create_server(("127.0.0.1", 0))
own = socket.create_connection(server.getsockname(), timeout=0.001)
own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
"""
    fault = """
        if at.is_(at.rank):
            pair = dist.new_group([0, 1])  # The rank that raises has no socket of it to close.
            if at.rank == 2:
                time.sleep(0.2)  # So that the others are blocked by then.
                raise ValueError("fault")
            dist.recv(torch.ones(1), src=1 - at.rank, group=pair)
    """
    is_not_cut = "import select; assert not select.select([own], [], [], 0)[0]"
    limits = "soft_timeout=20", "hard_timeout=21"
    job = start_job(as_in_gvisor + script(fault, *limits) + is_not_cut, ranks=3)
    assert job.wait() == [0, 0, 0]
    assert results(job) == {rank: [1, rank, 3] for rank in range(3)}
    assert job.output.count("does not show what gloo waits on") == 1


def test_awkward_exceptions_and_requests_are_ordinary_restarts(start_job):
    fault = """
        class TwoArguments(Exception):
            def __init__(self, a, b):
                super().__init__(a)
                self.lock = queue.Queue()
        class Unprintable(Exception):
            def __str__(self):
                raise RuntimeError("no")
        errors = [
            TwoArguments(1, 2),
            Unprintable(),
            ValueError("\\udc80" + "x" * 1_000_000),
            inprocess.monitor_thread.RankShouldRestart(),
        ]
        if at.iteration < 4 and at.is_(0, at.iteration):
            raise errors[at.iteration]
    """
    job = start_job(script(fault), ranks=2)
    assert job.wait() == [0, 0]
    assert [restart["detail"][:14] for restart in final_status(job)["restarts"]] == [
        "TwoArguments: ",
        "Unprintable: (",
        "ValueError: ?x",
        "asked for a re",
    ]


def test_second_faults_leave_all_ranks_in_one_generation(start_job):
    fault = """
        if at.is_(0, 0) or at.is_(1, 0) or at.is_(2, 1, "start") or at.is_(3, 2, "backward", 0):
            raise ValueError(f"fault {at.iteration}")
        if at.is_(1, 3, "end"):
            time.sleep(0.5)  # The others have returned.
            raise ValueError("fault 3")
    """
    job = start_job(script(fault))
    assert job.wait() == [0] * 4
    assert results(job) == {rank: [4, rank, 4] for rank in range(4)}
    restarts = final_status(job)["restarts"]
    assert [restart["ranks"] for restart in restarts[1:]] == [[2], [3], [1]]


def test_atomic_is_never_torn_and_cannot_be_entered_once_an_abort_has_begun(start_job):
    fault = """
        from nvres.rank.runtime import get_runtime
        if at.is_(0):
            try:
                with at.handle.atomic():
                    Path("saving").touch()
                    while not get_runtime().interrupt.aborting:
                        time.sleep(0.01)
                    with at.handle.atomic():
                        time.sleep(0.3)
                    say(saved=True)
                say(too_far=True)
            finally:
                with at.handle.atomic():
                    say(too_far=True)
        if at.is_(1):
            wait_for_file("saving")
            raise ValueError
    """
    job = start_job(script(fault), ranks=2)
    assert job.wait() == [0, 0]
    assert (len(job.said("saved")), job.said("too_far")) == (1, [])
    assert results(job) == {0: [1, 0, 2], 1: [1, 1, 2]}


def test_the_same_fault_at_the_same_point_stops_the_job_with_one_traceback(start_job):
    fault = """
        if at.place == "start":
            raise OSError("torn checkpoint")
    """
    job = start_job(script(fault, "max_repeated_faults=2"), ranks=3)
    assert job.wait() == [1] * 3
    assert job.output.count("Traceback") == 1
    assert job.output.count("the same fault came 3 times") == 3
    assert final_status(job)["state"] == "failed"


@pytest.mark.parametrize(
    "fault",
    [
        "if at.iteration < 4 and at.is_(1, at.iteration, step=at.iteration): raise OSError",
        """
        if at.is_(0, at.iteration, step=1):
            with at.handle.atomic():
                pass
        if at.iteration < 4 and at.is_(1, at.iteration):
            raise OSError
        """,
    ],
    ids=["at other steps", "with checkpoints in between"],
)
def test_faults_with_progress_in_between_never_use_up_the_limit(start_job, fault):
    job = start_job(script(fault, "max_repeated_faults=1"), ranks=2)
    assert job.wait() == [0, 0]
    assert results(job) == {0: [4, 0, 2], 1: [4, 1, 2]}


def test_hundreds_of_restarts_leak_nothing(start_job):
    fault = """
        if at.iteration in (20, 220) and at.is_(None, at.iteration, step=0):
            import psutil
            me = psutil.Process()
            say(at=at.iteration, rss=me.memory_info().rss, threads=me.num_threads(),
                descriptors=me.num_fds(), children=len(me.children()))
            dist.barrier()
        if at.iteration < 220 and at.is_(at.iteration % 2, at.iteration, step=at.iteration % 3):
            raise ValueError
    """
    job = start_job(script(fault), ranks=2)
    assert job.wait(280) == [0, 0]
    for process in (0, 1):
        early, late = (facts for facts in job.said("rss") if facts["process"] == process)
        assert late["rss"] - early["rss"] < 12e6
        assert late["threads"] <= early["threads"] + 1
        assert late["descriptors"] <= early["descriptors"] + 4
        assert late["children"] <= early["children"]


def test_no_rank_stays_blocked_when_restarts_come_in_the_middle_of_traffic(start_job):
    job = start_job(
        """
        import os, random, threading, torch
        import torch.distributed as dist
        from nvres import inprocess
        from nvres.rank.runtime import get_runtime
        from nvres.wire.restarts import Fault
        from tests.support.jobs import say

        tensors = [torch.ones(size) for size in (8, 50_000, 3_000_000)]

        @inprocess.Wrapper(soft_timeout=19, hard_timeout=20)
        def train(handle: inprocess.CallWrapper):
            dist.init_process_group("gloo")
            run = handle.iteration
            if run == int(os.environ.get("RESTARTS", 30)):
                return dist.get_world_size()
            dist.barrier()
            if dist.get_rank() == 0:  # From aside, so that this rank is caught unawares too.
                fault = Fault(run, "exception", "injected")
                delay = random.Random(run).random() / 20
                threading.Timer(delay, get_runtime().post, [fault]).start()
            while True:
                dist.all_reduce(tensors[run % 3])
                dist.broadcast(tensors[run % 3], 1)

        say(size=train())
        """
    )
    assert job.wait(280) == [0] * 4
    assert [facts["size"] for facts in job.said("size")] == [4] * 4
