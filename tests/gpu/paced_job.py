"""A watched DDP job whose CPU queues several steps and then waits, with one rank to slow down."""

import time
from itertools import count

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

import nvres
from nvres.inprocess import Wrapper
from tests.gpu.device import BACKEND, own_device, running_ahead, work_for
from tests.support.jobs import say

SLOW_RANK = 1
BURST = 8
"""Steps between two looks at the loss, which wait for the device."""


class Places(IterableDataset):
    """Of batches that are on the device already, since a copy to it would wait."""

    def __init__(self, seconds):
        self._seconds = seconds

    def __iter__(self):
        for place in count():
            time.sleep(self._seconds)
            yield place % BURST


def run(steps, resume=False, wrapped=False, **settings):
    """`steps` is called with the generator that `train` is."""
    nvres.watch()

    def function():
        steps(train(resume, **settings))

    (Wrapper()(function) if resume or wrapped else function)()


def train(resume, seconds, fused=False, first_kernel=0, kernel=0, outside=0, loader=0):
    """Yields each step's loss. The last three are seconds that a step adds on `SLOW_RANK`."""
    device = own_device()
    dist.init_process_group(BACKEND)
    is_slow = dist.get_rank() == SLOW_RANK
    model = nn.Linear(8, 1, bias=False).to(device)
    model.register_forward_hook(lambda *_: work_for(seconds + kernel * is_slow))
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    parallel = running_ahead(DistributedDataParallel(model))
    batches = torch.randn(BURST, 4, 8).to(device)
    numbers = count()
    if resume:
        keeper = nvres.Resume(directory=None, undo=False, model=model, optimizer=optimizer)
        keeper.restore()
        numbers = keeper.steps(1_000_000)
    places = DataLoader(Places(loader * is_slow), batch_size=None)
    work_for(first_kernel)
    for _, place in zip(numbers, places, strict=False):
        loss = parallel(batches[place]).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(outside * is_slow)
        nvres.step(loss=loss)
        yield loss


def in_bursts(losses):
    """Says when the device had finished each burst, as a witness of the true pace."""
    for step, loss in enumerate(losses, 1):
        if step % BURST == 0:
            loss.item()
            say(finished=step, at=time.time())
