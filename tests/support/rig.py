"""A small DDP job under a Wrapper, for a rank's script to inject faults into."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import nvres
from nvres.inprocess import CallWrapper, Wrapper
from tests.support.jobs import say


@dataclass
class Moment:
    """`place` is start (before the group exists), step, backward or end."""

    rank: int
    iteration: int
    place: str
    step: int | None
    handle: CallWrapper

    def is_(self, rank=None, iteration=0, place="step", step=2):
        here = (self.iteration, self.place) == (iteration, place) and self.step in (None, step)
        return here and rank in (None, self.rank)


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.01)


def run(fault, steps=4, until_file=None, **options):
    """Calls `fault(moment)` all along. With `until_file`, it trains until rank 0 sees that."""
    me = int(os.environ["RANK"])

    def train(handle: CallWrapper):
        def reach(place, step=None):
            fault(Moment(me, handle.iteration, place, step, handle))

        reach("start")
        dist.init_process_group("gloo")
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        step, stop = 0, torch.zeros(1)
        while not stop:
            with nvres.section("forward"):
                reach("step", step)
                loss = model(torch.ones(2, 4)).sum()
            loss.register_hook(lambda _, step=step: reach("backward", step))
            loss.backward()
            nvres.step()
            if step == 0:
                say(stepping=handle.iteration, rank=dist.get_rank(), size=dist.get_world_size())
            step += 1
            if until_file:
                time.sleep(0.02)
                dist.broadcast(stop.fill_(Path(until_file).exists()), 0)
            else:
                stop.fill_(step >= steps)
        reach("end")
        return [handle.iteration, dist.get_rank(), dist.get_world_size()]

    say(result=Wrapper(**options)(train)(), me=me)
