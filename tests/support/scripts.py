"""Scripts for tests/support/rig.py, written without importing torch."""

from textwrap import dedent, indent


def script(fault, *options):
    """The text of a rank's script. `fault` is the body of a function of `at`, a Moment."""
    return (
        "import ctypes, os, queue, signal, sys, time, torch, nvres\n"
        "import torch.distributed as dist\n"
        "from pathlib import Path\n"
        "from nvres import inprocess\n"
        "from tests.support.jobs import say\n"
        "from tests.support.rig import run, wait_for_file\n"
        f"def fault(at):\n{indent(dedent(fault), '    ')}\n"
        f"run(fault, {', '.join(options)})\n"
    )


def results(job):
    """What each initial rank's function returned: iteration, rank and world size."""
    return {facts["me"]: facts["result"] for facts in job.said("result")}


def stepping(job, iteration):
    return [facts for facts in job.said("stepping") if facts["stepping"] == iteration]
