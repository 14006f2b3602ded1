"""An aborted collective ends with garbage and no error. Nothing that lasts may take it in."""

import pytest

from tests.gpu.scenarios import IMPATIENT, causes, processes, script, weights
from tests.support.collectors import start_collector

HEARS_LATE = """
    from nvres.rank.runtime import get_runtime
    from nvres.wire.restarts import Order

    def dawdle(order):
        time.sleep(0.7 * (order.action != "run" and order.generation == 1))

    if os.environ["RANK"] == "0":
        get_runtime().subscribe(Order, dawdle)
"""
KEEPERS = {
    "waits before each update": {"resume": {}},
    "skips the update on the device": {"resume": {}, "fused": True},
    "undoes": {"resume": {"undo": True}},
}
each_keeper = pytest.mark.parametrize("keeper", KEEPERS.values(), ids=KEEPERS)


@pytest.mark.parametrize("before", ["", HEARS_LATE], ids=["in time", "late"])
def test_a_save_behind_a_collective_that_a_peer_never_joins_is_not_made(
    start_job, undisturbed, before
):
    fault = """
        if at(0, 5, "end"):
            Path("about to save").touch()
        if at(1, 5, "backward"):
            until(Path("about to save").exists)
            raise ValueError("a fault")
    """
    expected = undisturbed(2)
    job = start_job(script(fault, before=before, saves=[5]), 2)
    assert job.wait() == [0, 0]
    assert weights(job, "saved") == {5: expected[5]}
    assert len(job.said("saved")) == 2, "once by each rank, after the restart"


def test_a_save_whose_own_collective_a_peer_never_joins_is_broken_off(start_job):
    fault = """
        if at(1, 5, "end"):
            until(Path("saving").exists)
            raise ValueError("a fault")
        if at.place == "atomic":
            Path("saving").touch()
            total = torch.ones(1, device=at.device)
            dist.all_reduce(total)
            say(total=total.item())
    """
    job = start_job(script(fault, saves=[5]), 2)
    assert job.wait() == [0, 0]
    assert [said["total"] for said in job.said("total")] == [2, 2]
    assert causes(job) == [("exception", [1])]


def test_a_save_that_all_ranks_have_begun_ends_before_the_restart(start_job):
    fault = """
        if at.place == "atomic" and not at.call.iteration:
            dist.barrier()
            if at.rank == 0:
                ask_for_restart()
                time.sleep(2.5)  # Longer than a block may wait for a rank that is out of it.
            total = torch.ones(1, device=at.device)
            dist.all_reduce(total)
            say(total=total.item())
    """
    job = start_job(script(fault, saves=[5]), 2)
    assert job.wait() == [0, 0]
    assert [said["total"] for said in job.said("total")] == [2, 2]


@each_keeper
def test_a_rank_that_hears_late_keeps_no_update_from_an_aborted_collective(
    start_job, undisturbed, keeper
):
    fault = """
        if at(1, 5, "backward"):
            raise ValueError("a fault")
    """
    expected = undisturbed(2, **keeper)
    job = start_job(script(fault, before=HEARS_LATE, **keeper), 2)
    assert job.wait() == [0, 0]
    assert weights(job, "finished") == {11: expected[11]}
    assert causes(job) == [("exception", [1])]
    assert all(start["step"] > 0 for start in job.said("source") if start["run"])


@each_keeper
def test_a_rank_that_aborts_as_it_dies_spoils_no_survivor(nvres_run, undisturbed, keeper):
    fault = """
        if at(1, 5, "backward"):
            with at.call.atomic():
                dist.group.WORLD._get_backend(at.device).abort()
                time.sleep(0.5)  # The others take their garbage, and nobody has heard of a fault.
                os.kill(os.getpid(), signal.SIGKILL)
    """
    expected = undisturbed(3, **keeper)
    run = nvres_run(script(fault, **keeper), "--nproc-per-node=3", "--max-restarts=1")
    assert run.wait() == 0
    assert weights(run, "finished") == {11: expected[11]}
    assert {start["step"] for start in run.said("source") if start["run"]} == {5}
    assert causes(run) == [("died", [1])]


def test_an_abort_that_nobody_owns_up_to_is_blamed_on_nobody(start_job, undisturbed):
    fault = """
        if at(1, 5, "backward"):
            gpu.synchronize()
            dist.group.WORLD._get_backend(at.device).abort()
            idle()
    """
    expected = undisturbed(2, resume={})
    job = start_job(script(fault, resume={}, wrapper=IMPATIENT), 2)
    assert job.wait() == [0, 0]
    assert weights(job, "finished") == {11: expected[11]}
    # Where the abort ends no collective on the peer, the rank is seen to hang.
    assert causes(job) in ([("exception", [])], [("hang", [1])])


KEPT_MODEL = """
    import functools, sys
    from pathlib import Path
    import torch, torch.distributed as dist
    from nvres.inprocess import CallWrapper, Wrapper
    from tests.gpu.device import BACKEND, own_device
    from tests.support.jobs import say
    from tests.support.waiting import until

    @functools.cache
    def build():
        weight = torch.nn.Parameter(torch.zeros(4, device=own_device()))
        return weight, torch.optim.SGD([weight], lr=1)

    @Wrapper()
    def train(call: CallWrapper):
        weight, optimizer = build()
        dist.init_process_group(BACKEND)
        for step in range(4):
            weight.grad = torch.ones_like(weight)
            if (call.iteration, step, dist.get_rank()) == (0, 3, 1):
                until(Path("queued").exists)
                raise ValueError("a fault")
            dist.all_reduce(weight.grad)
            if step == 3:
                Path("queued").touch()
            optimizer.step()
        say(weight=weight.tolist())

    if sys.argv[1] == "before":
        build()
    train()
"""


def test_a_model_that_was_made_before_the_call_takes_in_no_garbage(start_job):
    job = start_job(KEPT_MODEL, 2, args=["before"])
    assert job.wait() == [0, 0]
    assert [said["weight"] for said in job.said("weight")] == [[-2.0 * (3 + 4)] * 4] * 2
    assert "has outlived a restart" not in job.output


def test_one_that_turns_out_to_outlive_the_function_is_warned_of(start_job):
    job = start_job(KEPT_MODEL, 2, args=["inside"])
    assert job.wait() == [0, 0]
    assert job.output.count("has outlived a restart") == 2


def test_without_a_collector_a_rank_dies_rather_than_spoil_a_peer_s_save(start_job):
    collector = start_collector()
    fault = """
        if at(0, 5, "end"):
            say(waiting=True)
        if at(1, 5, "backward"):
            until(Path("fail").exists)
            raise ValueError("a fault")
    """
    source = script(fault, saves=[5], wrapper={"barrier_timeout": 15})
    job = start_job(source, 2, env={"NVRES_COLLECTOR": str(collector.address)})
    job.until(lambda: job.said("waiting"))
    collector.kill()
    (job.folder / "fail").touch()
    job.until(lambda: job.ranks[1].code is not None)
    assert job.ranks[1].code == 1
    assert "the collector has been away" in job.ranks[1].output
    assert job.said("saved") == []


def test_destroying_the_group_on_the_rank_that_raised_waits_for_nothing(start_job):
    fault = """
        if at(0, 5):
            idle()
        if at(1, 5, "end"):
            raise ValueError("a fault, with a collective queued that nobody joins")
    """
    job = start_job(script(fault, cleans_up=True, wrapper={"soft_timeout": 20}), 2)
    assert job.wait() == [0, 0]
    assert causes(job) == [("exception", [1])]


CAPTURE = """
    if at.step == 3 and at.place == "start":
        total, graph = torch.ones(1, device=at.device), Graph()
        with gpu.graph(graph):
            dist.all_reduce(total)
        {keep}
        graph.replay()
        total.item()  # Now the peer has its graph too.
        total.fill_(1)
        if at(1, 3):
            raise ValueError("a fault")
        graph.replay()
        say(total=total.item(), run=at.call.iteration)
"""


@pytest.mark.parametrize(
    ("keep", "count"), [("", 1), ("kept.append(graph)", 2)], ids=["by a frame", "for ever"]
)
def test_a_graph_that_captured_a_collective_does_not_hold_up_the_restart(nvres_run, keep, count):
    fault = CAPTURE.format(keep=keep + " if not at.call.iteration else None" * bool(keep))
    run = nvres_run(script(fault, before="kept = []"), "--nproc-per-node=2", "--max-restarts=1")
    assert run.wait(50) == 0
    assert [said["total"] for said in run.said("total") if said["run"]] == [2, 2]
    assert processes(run) == [count] * 2
    assert causes(run) == [("exception", [1])]
