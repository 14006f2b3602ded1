"""`job.py ddp|fsdp NAME [STEPS]` trains until a file `stop` appears, and fails as files say.

Under FSDP2 it has no checkpoint folder.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import nvres
from nvres import inprocess
from nvres.torch_private.training_state import local

layout, name, total = *sys.argv[1:3], int(sys.argv[3]) if sys.argv[3:] else None


def is_told_to(what):
    try:
        Path(f"{what}-{os.getpid()}").unlink()
    except FileNotFoundError:
        return False
    return True


def misbehave(_=None):
    if is_told_to("raise"):
        raise RuntimeError("injected")
    if is_told_to("sleep"):
        time.sleep(1000)
    if is_told_to("hold the GIL"):
        ctypes.PyDLL(None).sleep(1000)


def check(state):
    if state.fn_exception and is_told_to("be unhealthy"):
        raise RuntimeError("injected")


@inprocess.Wrapper(health_check=check, soft_timeout=5, hard_timeout=10, termination_grace_time=1)
def train():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))
    if layout == "fsdp":
        fully_shard(module[0])
        model, folder = fully_shard(module), None
    else:
        model = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
        folder = name
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    resume = nvres.Resume(folder, every=100, model=model, optimizer=optimizer)
    for step in resume.steps(total or 10**9):
        if total is None and is_over():
            break
        inputs = torch.randn(16, 8)
        loss = (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()
        loss.register_hook(misbehave) if step % 2 else misbehave()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = {key: local(each) for key, each in module.state_dict().items()}
    torch.save((resume.step, weights), f"{name}-{dist.get_rank()}.pt")


def is_over():
    time.sleep(0.15)
    told = torch.tensor([Path("stop").exists()], dtype=torch.uint8)
    dist.broadcast(told, 0)
    return bool(told)


train()
