"""A rank's script: tests/gpu/job.py, with the faults that its first argument lists.

Each run of the function ends with the next fault, which strikes some steps into it.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from tests.gpu import job
from tests.gpu.device import hang, work_for
from tests.sdk.training.helpers import ask_for_restart, first_time
from tests.support.jobs import idle, say

SETTINGS = json.loads(sys.argv[1])
FAULTS = SETTINGS.pop("faults")
MOST_STEPS_PAST_A_FAULT = 16
"""More than it takes to reach the next save, for a fault that strikes in one."""
LAGS = SETTINGS.pop("lags")
LEAD = 3
plan = {}


def strike(kind, delay):
    if kind == "exception":
        raise RuntimeError("a fault")
    if kind == "hang":
        hang()
    elif kind == "kill":
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    else:
        threading.Timer(delay, ask_for_restart).start()


def fall_behind(at):
    """Give the device more work than the CPU takes for a step, however busy the machine is."""
    now = time.monotonic()
    step_seconds, plan["began"] = now - plan.get("began", now), now
    if at.step - at.first_step >= 2 and at.lead < LEAD:
        work_for(min(3 * step_seconds, 0.25))


def fault(at):
    number, steps = plan["number"], at.step - at.first_step
    if number == len(FAULTS):
        at.is_last = steps == 3
        return
    kind, rank, place, due, delay = FAULTS[number]
    if at.place == "start" and LAGS:
        fall_behind(at)
    if steps > due + MOST_STEPS_PAST_A_FAULT:
        idle()  # However busy the machine is, the job stays short.
    if (rank, place) == (at.rank, at.place) and steps >= due and first_time(f"fault{number}"):
        say(fault=number, lead=at.lead, step=at.step)
        strike(kind, delay)


def count_faults(state):
    """Before the process group is made, so no rank can have struck again yet."""
    plan["number"] = len(list(Path().glob("once-fault*")))
    return state


job.run(
    fault,
    {"initialize": count_faults, "max_repeated_faults": 1000, **SETTINGS.pop("wrapper")},
    **SETTINGS,
)
