"""Scripts for tests/gpu/job.py, written without touching the device, and what they reported."""

import hashlib
from textwrap import dedent, indent

from tests.support.cli import final_status

IMPATIENT = {"soft_timeout": 3, "hard_timeout": 60, "termination_grace_time": 1}


def script(fault="pass", *, before="", **settings):
    """`fault` is the body of a function of `at`, a Moment. `before` runs once in each process."""
    return (
        "import ctypes, os, signal, time\n"
        "from pathlib import Path\n"
        "import torch, torch.distributed as dist, nvres\n"
        "from tests.gpu.device import Graph, gpu, hang, work_for\n"
        "from tests.gpu.job import run\n"
        "from tests.support.jobs import idle, say\n"
        "from tests.support.waiting import until\n"
        "from tests.sdk.training.helpers import ask_for_restart\n"
        f"{dedent(before)}\n"
        f"def fault(at):\n{indent(dedent(fault), '    ')}\n"
        f"run(fault, **{settings!r})\n"
    )


def digest(tensors):
    data = b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()[:16]


def weights(job, key):
    """By step, all that any rank said there: `key` is "saved" or "finished"."""
    found = {}
    for said in job.said(key):
        found.setdefault(said[key], set()).add(said["weights"])
    return found


def processes(job):
    """How many each rank has had."""
    starts = job.said("source")
    ranks = sorted({start["rank"] for start in starts})
    return [len({start["pid"] for start in starts if start["rank"] == rank}) for rank in ranks]


def causes(job):
    return [(each["cause"], each["ranks"]) for each in final_status(job)["restarts"]]
