"""What differs between ranks comes back to the rank whose it was."""

import pytest

from tests.sdk.training.helpers import PRELUDE, starts


def draws(job):
    return {(said["rank"], said["step"]): said["drew"] for said in job.said("drew")}


def test_random_numbers_follow_the_rank_s_number_when_a_spare_shifts_the_others(start_job):
    script = """
from nvres.inprocess.rank_assignment import MaxActiveWorldSize, ShiftRanks

@Wrapper(rank_assignment=nvres.inprocess.Compose(MaxActiveWorldSize(3), ShiftRanks()))
def train(call: CallWrapper):
    objects = build()
    rank = dist.get_rank()
    torch.manual_seed(rank // 2)  # The first two draw alike.
    expected = torch.rand(6, generator=torch.Generator().manual_seed(rank // 2))
    for step in start(nvres.Resume(None, undo=False, **objects)).steps(6):
        assert torch.rand(()) == expected[step]
        if (step, rank, call.iteration) == (3, 0, 0):
            os.kill(os.getpid(), 9)
        dist.barrier()
train()
"""
    job = start_job(PRELUDE + script, ranks=4)
    assert job.wait() == [-9, 0, 0, 0]
    assert starts(job) == [(0, "fresh"), (3, "memory")]


def test_in_a_larger_world_new_ranks_draw_alike_only_where_the_script_has_them(start_job, tmp_path):
    script = """
import random
objects = build()
random.seed(dist.get_rank())
for step in nvres.Resume(sys.argv[1], **objects).steps(dist.get_world_size()):
    say(drew=[torch.rand(()).item(), random.random()], rank=dist.get_rank(), step=step)
"""
    for ranks in (1, 2):
        job = start_job(PRELUDE + script, ranks=ranks, args=[tmp_path / "saved"])
        assert job.wait() == [0] * ranks
    ours, theirs = draws(job)[0, 1], draws(job)[1, 1]
    assert ours[0] == theirs[0] and ours[1] != theirs[1]


@pytest.mark.usefixtures("no_snapshots")
def test_a_rank_that_is_lost_with_both_of_its_copies_is_not_guessed_at(nvres_run):
    script = """
@Wrapper()
def train(call: CallWrapper):
    objects = build()
    for step in start(nvres.Resume("saved", 2, **objects)).steps(4):
        if step == 3 and call.iteration == 0:
            until(Path("saved/step-000000002").exists)
            pids = [None] * 4
            dist.all_gather_object(pids, os.getpid())
            for pid in pids[1:] if dist.get_rank() == 0 else ():
                os.kill(pid, 9)
            idle()
        take_step(**objects)
train()
"""
    run = nvres_run(PRELUDE + script, "--nproc-per-node=4", "--max-restarts=3")
    assert run.wait() == 0
    assert starts(run)[-1] == (2, "checkpoint")
    assert "lost 1 step: the random state of rank 1 was lost, and so were its copies" in run.output


@pytest.mark.usefixtures("no_snapshots")
def test_an_average_that_rank_0_alone_keeps_and_a_large_queue_stay_their_rank_s(nvres_run):
    script = """
@Wrapper()
def train(call: CallWrapper):
    objects, rank = build(), int(os.environ["RANK"])
    own = torch.nn.Linear(1, 1)
    own.bias.data.zero_()
    own.register_buffer("scales", torch.zeros(1, dtype=torch.int8))
    own.register_buffer("queue", torch.zeros(1 << 20))
    for step in start(nvres.Resume(sys.argv[1], 4, undo=False, own=own, **objects)).steps(8):
        if (step, rank, call.iteration) == (6, 0, 0):
            until(Path(sys.argv[1], "step-000000004").exists)
            os.kill(os.getpid(), 9)
        own.queue += 1 + rank
        own.scales.resize_(1 + step)  # As an observer does in quantization-aware training.
        take_step(**objects)
        own.bias.data += int(rank == 0 and step == 2) * int(sys.argv[1])
    say(own=[own.bias.item(), own.queue.unique().item()], rank=rank)
train()
"""
    for average, start in ((0, (6, "peer")), (1, (4, "checkpoint"))):
        run = nvres_run(PRELUDE + script, "--nproc-per-node=2", "--max-restarts=1", args=[average])
        assert run.wait() == 0
        assert starts(run)[1:] == [start]
        assert sorted((s["rank"], s["own"]) for s in run.said("own")) == [
            (0, [average, 8]),
            (1, [0, 16]),
        ]
    assert "no peer has the same own; name it in per_rank" in run.output


def test_ranks_that_are_not_in_step_do_not_wait_for_each_other_for_ever(start_job):
    script = """
from nvres.training.memory import guard
guard._PEER_SECONDS = 0.05

@Wrapper(soft_timeout=1000, hard_timeout=2000)
def train(undo):
    objects = build()
    resume = nvres.Resume(None, undo=undo, **objects)
    for epoch in resume.epochs(2):
        with objects["model"].join():
            for _ in resume.batches(range(2 + 4 * dist.get_rank())):
                take_step(**objects)
    say(steps=resume.step)
    dist.destroy_process_group()
train(False)
train(True)
"""
    job = start_job(PRELUDE + script, ranks=2)
    assert job.wait() == [0, 0]
    assert [said["steps"] for said in job.said("steps")] == [4, 4, 12, 12]
