"""Faults for jobs that know nothing of nvres. Tests order them through files in TROUBLE_FOLDER."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER = Path(os.environ["TROUBLE_FOLDER"])


def say(**facts):
    """In a file, since some launchers take over or prefix their workers' output."""
    with (FOLDER / "said").open("a") as file:
        file.write(json.dumps(facts) + "\n")


def is_ordered(name):
    return (FOLDER / name).exists()


def disturb(*_):
    """A hook for a forward pass. Rank 1 is the one that is slow, hangs or raises."""
    is_culprit = dist.get_rank() == 1
    time.sleep(0.25 if is_culprit and is_ordered("slow") else 0.02)
    while is_culprit and is_ordered("hang"):
        time.sleep(0.05)  # <- hangs here
    if is_culprit and is_ordered("raise"):
        (FOLDER / "raise").unlink()
        raise ValueError("a bad batch")


def is_over():
    """The same on all ranks."""
    flag = torch.tensor([is_ordered("finish")], dtype=torch.int64)
    dist.all_reduce(flag)
    return bool(flag)


def fail_at(place, step):
    """FAULTS has words such as kill:1:forward:7, for a kind, a rank, a place and a step.

    With kill:all, no rank outlives the others.
    """
    for fault in os.environ.get("FAULTS", "").split():
        kind, *where = fault.split(":")
        if where == ["all", place, str(step)] and not is_ordered(fault):
            dist.barrier()
            (FOLDER / fault).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if where == [str(dist.get_rank()), place, str(step)] and not is_ordered(fault):
            (FOLDER / fault).touch()
            if kind == "raise":
                raise ValueError("a passing fault")
            if kind == "hang":
                time.sleep(3600)
            os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGTERM)


def say_steps(steps):
    say(steps=steps)
    if runtime := sys.modules.get("nvres.rank.runtime"):
        say(timed=runtime.get_runtime().recorder.step_count)


def digest(model):
    """Of this rank's shards, if it is sharded."""
    own = (getattr(each, "to_local", each.detach)() for each in model.state_dict().values())
    values = (each.cpu().numpy().tobytes() for each in own)
    return hashlib.sha256(b"".join(values)).hexdigest()
