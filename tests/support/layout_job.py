"""A plain torch script in one of several parallel layouts. It does not know of nvres.

    layout_job.py LAYOUT [--slow RANK] [--since STEP] [--steps N]

LAYOUT names the mesh's dimensions, outermost first, as in "1f1b=2,ddp=2". Sleeps stand in for
kernels, since they take as long on a busy machine.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, MICRO_BATCHES = 16, 4
SCHEDULES = {"1f1b": pipelining.Schedule1F1B, "gpipe": pipelining.ScheduleGPipe}


class Block(nn.Module):
    seconds = 0.0

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        time.sleep(Block.seconds)
        return x + self.down(self.up(x).relu())


def build(mesh, sizes):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    if "tensor" in sizes:
        for block in model:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tensor"], plan)
    if "shard" in sizes:
        for module in (*model, model):
            fully_shard(module, mesh=mesh[tuple(n for n in ("replica", "shard") if n in sizes)])
    if "ddp" in sizes:
        return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("ddp"))
    return model


def passes(model, mesh, sizes):
    """The function that runs a step's forward and backward passes, and their number."""
    batch = torch.randn(2 * MICRO_BATCHES, WIDTH)
    name = next((name for name in sizes if name in SCHEDULES), None)
    if name is None:
        return lambda: model(batch).square().mean().backward(), 1
    stage = pipelining.PipelineStage(
        model, mesh.get_local_rank(name), sizes[name], torch.device("cpu"),
        group=mesh.get_group(name),
    )  # fmt: skip
    schedule = SCHEDULES[name](stage, MICRO_BATCHES, loss_fn=nn.functional.mse_loss)
    inputs, target = [batch] * stage.is_first, batch if stage.is_last else None
    return lambda: schedule.step(*inputs, target=target), MICRO_BATCHES


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("layout")
    parser.add_argument("--slow", type=int)
    parser.add_argument("--since", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=0.1, help="of a rank's work in a step")
    options = parser.parse_args()
    sizes = {name: int(size) for name, size in (d.split("=") for d in options.layout.split(","))}
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    model = build(mesh, sizes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    run, count = passes(model, mesh, sizes)
    for step in range(options.steps):
        is_slow = dist.get_rank() == options.slow and step >= options.since
        Block.seconds = options.seconds / 2 / count * (1 + is_slow)
        optimizer.zero_grad()
        run()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
