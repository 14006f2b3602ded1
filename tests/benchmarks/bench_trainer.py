"""Goodput of an unmodified Trainer script with a kill every minute, with and without `nvres exec`.

Two gloo ranks train a GPT-2 of 4 million parameters under `accelerate launch --max_restarts`. Rank
1 is killed from outside, at no particular point of its step. The window runs from the first kill
over three minutes. Goodput is the steps gained in it, times the step of the plain script with no
saves, over its length. So all that nvres adds to a step counts as lost, as the other's saves do.

Without nvres the script saves at the interval that Young's formula gives for its measured save.
"""

import itertools
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.benchmarks.targets import Targets
from tests.support.ports import free_port
from tests.support.waiting import until

PERIOD, KILLS = 60, 3
WARM_UP_STEPS, TIMED_STEPS, TRIAL_INTERVAL = 10, 100, 10
JOB = Path(__file__).with_name("trainer_job.py")
BIN = Path(sys.executable).parent


@contextmanager
def running(save_every, *first):
    """Yields a function that returns the records of the steps so far."""
    launch = [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes=2", "--max_restarts=9"]
    launch += [f"--main_process_port={free_port()}", JOB, str(save_every)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        (path := Path(folder, "records")).touch()
        with subprocess.Popen(
            [*first, *launch], cwd=folder, env=env, stdout=log, stderr=log
        ) as job:

            def records():
                if job.poll() is not None:
                    log.seek(0)
                    sys.exit(f"the job failed:\n{log.read()[-4000:]}")
                return [json.loads(line) for line in path.read_text().split("\n")[:-1]]

            try:
                yield records
            finally:
                job.terminate()


def step_and_save():
    """The plain script's mean step, and what a save adds to one."""
    with running(TRIAL_INTERVAL) as records:
        until(lambda: time.sleep(1) or len(records()) > WARM_UP_STEPS + TIMED_STEPS, seconds=600)
        pairs = list(itertools.pairwise(records()[WARM_UP_STEPS:]))
    plain, saving = (
        statistics.mean(
            after["time"] - before["time"]
            for before, after in pairs
            if (before["step"] % TRIAL_INTERVAL == 0) == has_saved
        )
        for has_saved in (False, True)
    )
    return plain, saving - plain


def under_kills(step_seconds, save_every, *first):
    """The goodput in percent, the longest time without a step, and the steps that were repeated."""
    with running(save_every, *first) as records:
        until(lambda: time.sleep(1) or len(records()) > WARM_UP_STEPS, seconds=600)
        began, opening = time.monotonic(), records()[-1]
        for kill in range(1, KILLS + 1):
            os.kill(records()[-1]["pid"], signal.SIGKILL)
            time.sleep(began + kill * PERIOD - time.monotonic())
        window = [each for each in records() if each["time"] >= opening["time"]]
    gained = window[-1]["step"] - opening["step"]
    longest = max(after["time"] - before["time"] for before, after in itertools.pairwise(window))
    seconds = window[-1]["time"] - opening["time"]
    return 100 * gained * step_seconds / seconds, longest, len(window) - 1 - gained


def main():
    step, save = step_and_save()
    every = max(1, round(math.sqrt(2 * max(save, 0) * PERIOD) / step))
    with Targets() as targets:
        targets.note("a step, and a save", f"{1000 * step:.0f} ms, {1000 * save:.0f} ms")
        shares = []
        for name, arguments in (
            ("nvres exec --keep-progress", (0, BIN / "nvres", "exec", "--keep-progress", "--")),
            (f"accelerate alone, saving every {every} steps", (every,)),
        ):
            share, longest, repeated = under_kills(step, *arguments)
            shares.append(share)
            stops = f"longest stop {longest:.1f} s, {repeated} steps repeated"
            targets.note(name, f"{share:.1f}% ({stops})")
        ours, theirs = shares
        targets.at_least("goodput with nvres", ours, 90, "%")
        targets.at_most("its loss, as a share of accelerate's", (100 - ours) / (100 - theirs), 0.25)


if __name__ == "__main__":
    main()
