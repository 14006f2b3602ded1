"""A DDP loop for `mp.spawn` with no RANK, for mpirun and srun, and for torchrun."""

import os
import sys

import torch
import torch.distributed as dist

import trouble


def train(rank=-1, size=-1, address=None):
    dist.init_process_group("gloo", address, rank=rank, world_size=size)
    model = torch.nn.Linear(4, 1)
    model.register_forward_hook(trouble.disturb)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters())
    trouble.fail_at("start", 0)
    while not trouble.is_over():
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    env, address = os.environ, f"tcp://127.0.0.1:{os.environ['TEST_PORT']}"
    if sys.argv[1:] == ["spawn"]:
        torch.multiprocessing.spawn(train, (2, address), nprocs=2)
    elif "RANK" in env:
        train()
    else:
        train(int(env.get("OMPI_COMM_WORLD_RANK") or env["SLURM_PROCID"]), 2, address)
