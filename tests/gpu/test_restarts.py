"""Real NCCL communicators, aborted and made again."""

import pytest

pytestmark = pytest.mark.usefixtures("one_gpu")

TRAINING = """
    import os, sys, time
    import torch, torch.distributed as dist
    from nvres import inprocess
    from nvres.torch_private import nccl
    from tests.support.jobs import say

    fault, restarts = sys.argv[1], int(sys.argv[2])

    def work(call):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device if call.iteration % 2 else None)
        groups = [dist.group.WORLD, dist.new_group()]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
        model(torch.ones(8, 64, device=device)).sum().backward()
        total = torch.ones(1, device=device)
        for group in groups:
            dist.all_reduce(total, group=group)
        say(
            generation=call.iteration,
            total=total.item(),
            pid=os.getpid(),
            rank=dist.get_rank(),
            backends=len(nccl.backends()),
            free=torch.cuda.mem_get_info()[0],
        )
        if call.iteration < restarts and dist.get_rank() == dist.get_world_size() - 1:
            time.sleep(0.5)  # The others are to be inside their collectives.
            if fault == "assert":
                total[torch.tensor([5], device=device)].item()
            if fault == "kill":
                os.kill(os.getpid(), 9)
            raise ValueError("a fault")
        for group in groups:
            dist.all_reduce(total, group=group, async_op=True)
        torch.cuda.synchronize()

    @inprocess.Wrapper()
    def train(call: inprocess.CallWrapper):
        try:
            work(call)
        finally:
            if call.iteration >= min(2, restarts):  # Scripts that clean up, and those that don't.
                dist.destroy_process_group()

    train()
"""
RESTARTS = 4


@pytest.fixture(params=[1, 2])
def ranks(request):
    if request.param == 2:
        request.getfixturevalue("two_gpus")
    return request.param


def runs_of(job, rank):
    return [said for said in job.said("generation") if said["rank"] == rank]


def test_groups_are_aborted_and_made_again_in_the_same_processes(start_job, ranks):
    as_torchrun_sets_it = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    job = start_job(TRAINING, ranks, args=("raise", RESTARTS), env=as_torchrun_sets_it)
    assert job.wait() == [0] * ranks
    for rank in range(ranks):
        runs = runs_of(job, rank)
        assert [run["generation"] for run in runs] == list(range(RESTARTS + 1))
        assert {(run["total"], run["backends"]) for run in runs} == {(ranks**2, 2)}
        assert runs[-3]["free"] - runs[-1]["free"] < 128 * 2**20, "communicators are freed"


def test_a_device_side_assert_gets_a_new_process(nvres_run, ranks):
    run = nvres_run(TRAINING, f"--nproc-per-node={ranks}", "--max-restarts=1", args=("assert", 1))
    assert run.wait() == 0
    processes = [len({said["pid"] for said in runs_of(run, rank)}) for rank in range(ranks)]
    assert processes == [1] * (ranks - 1) + [2]
    assert [said["total"] for said in runs_of(run, ranks - 1)] == [ranks**2] * 2


def test_a_rank_blocked_on_a_killed_peer_goes_on_in_its_process(nvres_run, two_gpus):
    run = nvres_run(TRAINING, "--nproc-per-node=2", "--max-restarts=1", args=("kill", 1))
    assert run.wait() == 0
    before, after = runs_of(run, 0)
    assert (after["pid"], after["total"]) == (before["pid"], 4)
