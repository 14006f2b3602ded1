"""A small DDP job whose device lags behind its CPU, for a scenario to put faults into."""

import faulthandler
import functools
import os
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import nvres
from nvres.inprocess import CallWrapper, Wrapper
from tests.gpu import ON_STAND_IN
from tests.gpu.device import BACKEND, gpu, own_device, running_ahead, work_for
from tests.gpu.scenarios import digest
from tests.support.jobs import say


@dataclass
class Moment:
    """What a scenario's `fault(at)` is told, at each place in a step, and inside `atomic()`."""

    call: CallWrapper
    device: torch.device
    model: nn.Module
    optimizer: torch.optim.Optimizer
    rank: int
    first_step: int = 0
    step: int = -1
    place: str = ""
    is_last: bool = False
    """For the scenario to set, on all ranks at the same step."""
    ends: list = field(default_factory=list)

    def __call__(self, rank, step, place="start"):
        """Whether it is that moment of the first run."""
        return (self.call.iteration, self.rank, self.step, self.place) == (0, rank, step, place)

    @property
    def lead(self):
        """How many steps the CPU has finished and the device has not."""
        return sum(not event.query() for event in self.ends[-16:])


def run(fault=lambda at: None, wrapper=None, *, cleans_up=False, **settings):
    @Wrapper(**wrapper or {})
    def wrapped(call: CallWrapper):
        try:
            train(call, fault, **settings)
            dist.destroy_process_group()
        finally:
            if cleans_up and dist.is_initialized():
                dist.destroy_process_group()

    faulthandler.enable()
    wrapped()


def build(device, fused):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    return model, torch.optim.Adam(model.parameters(), lr=0.01, fused=fused)


@functools.cache
def warm_up(device, fused):
    """CUDA loads a kernel at its first launch, which may wait for those before it."""
    model, optimizer = build(device, fused)
    inputs = torch.ones(4, 8, device=device)
    (model(inputs) - inputs[:, :1].sin()).square().mean().backward()
    optimizer.step()
    with gpu.device(device.index):
        work_for(0)


def train(call, fault, steps=12, seconds=0.02, fused=False, resume=None, saves=(), **device):
    """`resume` holds the options of a `Resume`. Without one, each run starts from step 0."""
    with call.disable_hang_protection():  # CUDA and NCCL take seconds to start.
        device = own_device(**device)
        dist.init_process_group(BACKEND)
        warm_up(device, fused)
        model, optimizer = build(device, fused)
        # NCCL's sums depend on the order in DDP's buckets, which this keeps from changing.
        parallel = DistributedDataParallel(model, find_unused_parameters=not ON_STAND_IN)
        running_ahead(parallel)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    at = Moment(call, device, model, optimizer, dist.get_rank())
    batches = torch.randn(32, 4, 8, generator=torch.Generator().manual_seed(at.rank)).to(device)
    numbers, source = range(steps), "fresh"
    if resume is not None:
        state = {"model": model, "optimizer": optimizer, "schedule": schedule}
        keeper = nvres.Resume(**{"directory": None, "undo": False} | resume, **state)
        source, at.first_step, numbers = keeper.restore(), keeper.step, keeper.steps(steps)
    say(source=source, step=at.first_step, run=call.iteration, rank=at.rank, pid=os.getpid())

    def reach(place):
        at.place = place
        fault(at)

    def in_forward(*_):
        with gpu.device(device.index):
            work_for(seconds)
        reach("forward")

    model[1].register_forward_hook(in_forward)
    for at.step in numbers:
        reach("start")
        inputs = batches[at.step % len(batches)]
        loss = (parallel(inputs) - inputs[:, :1].sin()).square().mean()
        reach("backward")
        loss.backward()
        reach("update")
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        reach("end")
        at.ends.append(gpu.Event())
        at.ends[-1].record(gpu.current_stream(device.index))
        nvres.step(number=at.step + 1, loss=loss)
        if at.step in saves:
            with call.atomic():
                reach("atomic")
                say(saved=at.step, weights=digest(model.parameters()))
        if at.is_last:
            break
    say(
        finished=at.step if at.is_last else steps - 1,
        weights=digest(model.parameters()),
        rank=at.rank,
    )
