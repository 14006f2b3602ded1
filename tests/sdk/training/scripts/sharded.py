"""FSDP2. All ranks take the same batch, so the result is the same at any world size."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import nvres
from nvres.inprocess import CallWrapper, Wrapper
from tests.support.jobs import say

SETTINGS = json.loads(sys.argv[1])


def build(shard):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5))
    if shard:
        fully_shard(model[0])
        fully_shard(model)
    return model, torch.optim.Adam(model.parameters(), lr=0.003)


def loss_of(model, step):
    batch = torch.randn(6, 4, generator=torch.Generator().manual_seed(step))
    return (model(batch) - batch.sum(1, keepdim=True)).square().mean()


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@Wrapper()
def train(call: CallWrapper):
    dist.init_process_group("gloo")
    speaks = dist.get_rank() == 0
    model, optimizer = build(shard=True)
    resume = nvres.Resume("saved", every=None, undo=False, model=model, optimizer=optimizer)
    source = resume.restore()
    if speaks:
        say(source=source, start=resume.step, pid=os.getpid())
    for step in resume.steps(SETTINGS["steps"]):
        loss = loss_of(model, step)
        if speaks and call.iteration == 0 and step == SETTINGS.get("raise_at"):
            raise ValueError("between forward and backward")
        update(optimizer, loss)
        if speaks:
            say(step=step, generation=call.iteration)
        time.sleep(0.05)
    weights = [parameter.full_tensor() for parameter in model.parameters()]
    if speaks:
        plain, optimizer = build(shard=False)
        for step in range(SETTINGS["steps"]):
            update(optimizer, loss_of(plain, step))
        torch.save([weights, list(plain.parameters())], "weights.pt")
    dist.destroy_process_group()


train()
