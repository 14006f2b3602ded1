"""DDP with dropout, Adam and a schedule, which injects the faults that its settings list."""

import json
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import nvres
from nvres.inprocess import CallWrapper, Wrapper
from nvres.rank.runtime import get_runtime
from tests.sdk.training.helpers import ask_for_restart, first_time
from tests.support.jobs import say

SETTINGS = json.loads(sys.argv[1])
now = {"step": -1, "rank": -1, "generation": -1, "raise": False}
abandoned = set()
"""Earlier generations' threads. Gloo may never wake a saver whose peer was killed."""


def maybe_fail(place):
    """Generation n ends with fault n, at the first chance from that fault's step on."""
    if place == "forward":
        raise_for_saver()
    number = now["generation"]
    for kind, where, rank, step in SETTINGS["faults"][number : number + 1]:
        due = (where, rank) == (place, now["rank"]) and now["step"] >= step
        if due and first_time(f"fault{number}"):
            say(fault=number)
            fail(kind, place)


def keep_pace(number, start):
    """However slow the disk is, training doesn't get far ahead of the next fault."""
    faults, taken = SETTINGS["faults"], f"once-fault{number}"
    if number < len(faults) and now["step"] > max(faults[number][3], start) + 2:
        while any(map(is_saver, threading.enumerate())) or os.access(taken, os.F_OK):
            raise_for_saver()
            time.sleep(0.002)


def raise_for_saver():
    if now["raise"]:
        raise RuntimeError("a fault during a save")


def is_saver(thread):
    return thread.name == "nvres-checkpoint" and thread not in abandoned


def fail(kind, place):
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "exception" and place != "save":
        raise RuntimeError(f"a fault in {place}")
    generation = now["generation"]
    if kind == "exception":
        now["raise"] = True
    else:
        ask_for_restart()
    while not get_runtime().interrupt.aborting and now["generation"] == generation:
        time.sleep(0.002)


def failing_fsync(descriptor, fsync=os.fsync):
    if is_saver(threading.current_thread()):
        maybe_fail("save")
    fsync(descriptor)


class Faults(nn.Module):
    def forward(self, hidden):
        maybe_fail("forward")
        hidden.register_hook(lambda _: maybe_fail("backward"))
        return hidden


class HalfAndHalf(torch.optim.Adam):
    """Can fail with half of the parameters updated."""

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        gradients = [parameter.grad for parameter in parameters]
        for half in (0, 1):
            for number, parameter in enumerate(parameters):
                parameter.grad = gradients[number] if number % 2 == half else None
            adam_step(self)
            if half == 0:
                maybe_fail("optimizer")


adam_step = getattr(torch.optim.Adam.step, "__wrapped__", torch.optim.Adam.step)


def build():
    torch.manual_seed(7)
    model = nn.Sequential(
        *(nn.Linear(8, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), Faults()),
        *(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)),
    )
    optimizer = HalfAndHalf(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, SETTINGS["steps"])
    return model, optimizer, schedule


@Wrapper()
def train(outliving, call: CallWrapper):
    abandoned.update(threading.enumerate())
    dist.init_process_group("gloo")
    now.update({"step": -1, "rank": dist.get_rank(), "generation": call.iteration, "raise": False})
    module, optimizer, schedule = outliving or build()
    model = DistributedDataParallel(module, find_unused_parameters=SETTINGS["fixed_buckets"])
    inputs = torch.randn(200, 8, generator=torch.Generator().manual_seed(1))
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    loader = DataLoader(data, 5, sampler=DistributedSampler(data))
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    resume = nvres.Resume(SETTINGS["folder"], every=2, undo=False, **state)
    source = resume.restore()
    start = resume.step
    say(source=source, start=start, generation=call.iteration, pid=os.getpid())
    for now["step"], (x, y) in resume.batches(loader, SETTINGS["steps"]):
        say(began=now["step"], generation=call.iteration, pid=os.getpid())
        keep_pace(call.iteration, start)
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    weights = {name: parameter.detach() for name, parameter in module.named_parameters()}
    torch.save(weights, f"{SETTINGS['folder']}-rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


os.fsync = failing_fsync
train(build() if SETTINGS["outliving"] else None)
