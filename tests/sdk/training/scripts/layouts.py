"""`layouts.py SETTINGS`: one small model, trained in any of the ways to spread it over ranks.

It has no checkpoint folder unless told so. It says a digest of each rank's final state.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import nvres
from nvres.inprocess import Wrapper, rank_assignment
from nvres.training.state.fingerprint import digest_of
from tests.sdk.training.helpers import first_time
from tests.support.jobs import say

SETTINGS = json.loads(sys.argv[1])
LAYOUT, WIDTH = SETTINGS["layout"], SETTINGS.get("width", 12)
SAME_BATCH = SETTINGS.get("same_batch", False)
"""All ranks take one batch and no dropout, so the result is the same at any world size."""


class Factored(torch.optim.Optimizer):
    """Its state has other shapes than the parameters."""

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            rows = each.grad.square().sum(1, keepdim=True) if each.ndim > 1 else each.grad.square()
            rows = self.state[each]["rows"] = rows + self.state[each].get("rows", 1)
            each -= self.param_groups[0]["lr"] * each.grad / rows.sqrt()


def spread(model, size):
    if LAYOUT in ("tensor", "fsdp+tensor"):
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "3": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["data"]) if LAYOUT == "fsdp+tensor" else model
    if LAYOUT in ("fsdp", "hsdp", "factored"):
        shape, names = ((2, size // 2), ("copy", "shard")) if LAYOUT == "hsdp" else ((size,), None)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if LAYOUT == "pipeline":
        return model[3:] if dist.get_rank() else model[:3]
    if LAYOUT == "apart":  # Alike in the first steps only.
        return model
    return DistributedDataParallel(model, find_unused_parameters=True)


def build(rank, size):
    torch.manual_seed(0)
    dropout = nn.Dropout(0 if SAME_BATCH else 0.2)
    model = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), dropout, nn.Linear(WIDTH, 5))
    model = spread(model, size)
    if LAYOUT == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    elif LAYOUT == "factored":
        optimizer = Factored(model.parameters(), {"lr": 0.01})
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    is_alike = SAME_BATCH or LAYOUT == "apart"
    torch.manual_seed(0 if is_alike else rank // 2 if "tensor" in LAYOUT else rank)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def backward_of(model, rank, size):
    def plain(batch):
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()

    def piped(batch):
        pipe.step(target=batch[:, :1].expand(-1, 5)) if rank else pipe.step(batch)

    if LAYOUT != "pipeline":
        return plain
    shapes = [torch.empty(3, width, requires_grad=width != 4) for width in (4, WIDTH, 5)]
    stage = PipelineStage(model, rank, size, torch.device("cpu"), *shapes[rank : rank + 2])
    pipe = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    return piped


def maybe_fail(step, place, rank):
    """A fault is [step, place, ranks, how]."""
    for number, (at, where, ranks, how) in enumerate(SETTINGS.get("faults", ())):
        if (at, where) == (step, place) and rank in ranks and first_time(f"{number}-{rank}"):
            if how == "raise":
                raise ValueError("injected")
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            say(waiting=step, pid=os.getpid())
            while not Path(how).exists():
                time.sleep(0.02)


def train():
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    objects = build(rank, size)
    model, optimizer, schedule = objects.values()
    backward = backward_of(model, rank, size)
    per_rank = ["model", "optimizer"] if LAYOUT == "pipeline" else []
    folder, every = SETTINGS.get("folder"), SETTINGS.get("every")
    resume = nvres.Resume(folder, every, per_rank=per_rank, undo=False, **objects)
    say(source=resume.restore(), start=resume.step, rank=rank, size=size, pid=os.getpid())
    for step in resume.steps(SETTINGS["steps"]):
        maybe_fail(step, "top", rank)
        for thread in threading.enumerate():  # As a step of usual length would.
            if thread.name == "nvres-snapshot-copy":
                thread.join()
        backward(torch.randn(6, 4) + (rank if LAYOUT == "apart" and step > 2 else 0))
        maybe_fail(step, "before update", rank)
        optimizer.step()
        maybe_fail(step, "after update", rank)
        optimizer.zero_grad()
        schedule.step()
        if LAYOUT == "apart":
            dist.barrier()
        time.sleep(SETTINGS.get("seconds", 0))
    states = getattr(optimizer, "optim", optimizer).state
    tensors = [each for p in model.parameters() for each in (p, *states.get(p, {}).values())]
    say(final=[rank, hash((*map(digest_of, tensors), digest_of(torch.get_rng_state())))])
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    if rank == 0:
        say(weights=torch.cat([each.flatten()[:50] for each in whole]).tolist())
    dist.barrier()
    dist.destroy_process_group()


if SETTINGS.get("shrinks"):
    Wrapper(rank_assignment=rank_assignment.ShiftRanks())(train)()
elif SETTINGS.get("wrapped", True):
    Wrapper()(train)()
else:
    train()
