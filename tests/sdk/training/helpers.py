"""Shared by the tests of nvres.training and by the scripts that they start."""

import os
import secrets
from pathlib import Path

import torch
from torch import nn

from nvres.wire.operator import RestartRequest, Verdict
from nvres_tui.client import Client
from nvres_tui.live_jobs import pick_job

SCRIPTS = Path(__file__).with_name("scripts")
PRELUDE = """
import math, os, shutil, sys, threading, time, torch, torch.distributed as dist, nvres
from pathlib import Path
from torch.nn.parallel import DistributedDataParallel
from nvres.inprocess import CallWrapper, Wrapper
from tests.support.jobs import idle, say
from tests.support.waiting import until
from tests.sdk.training.helpers import *

def build():
    dist.init_process_group("gloo")
    objects = small_training()
    objects["model"] = DistributedDataParallel(objects["model"])
    return objects

def start(resume):
    source = resume.restore()
    dist.get_rank() == 0 and say(start=[resume.step, source])
    return resume
"""


def ask_for_restart(when="now"):
    """As an operator does."""
    job = pick_job(None)
    request = RestartRequest(job.summary.run, secrets.token_hex(4), "a test", when)
    with Client(job.address) as client:
        verdict = client.ask(request, Verdict, timeout=60)
    assert verdict.verdict != "refused", verdict.reason


def first_time(name):
    """True once for each job, whichever process asks."""
    try:
        os.close(os.open(f"once-{name}", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def small_training(width=8, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7], 0.5)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def take_step(model, optimizer, schedule):
    model(torch.randn(6, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def starts(run):
    return [tuple(said["start"]) for said in run.said("start")]
