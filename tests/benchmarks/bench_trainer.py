"""Goodput of an unmodified Trainer script with a kill every minute, with and without `nvres exec`.

Two gloo ranks train a GPT-2 of 4 million parameters under `accelerate launch --max_restarts`. Rank
1 is killed from outside, at no particular point of its step. The window runs from the first kill
over three minutes. Goodput is the steps gained in it, times the step of the plain script with no
saves, over its length. So all that nvres adds to a step counts as lost, as the other's saves do.

Without nvres the script saves at the interval that Young's formula gives for its measured save.

Half of what nvres adds to a step on two cores is the collector and the agent, which have no core
but the ranks' own. A fifth is the fingerprint of the weights.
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
WARM_UP_STEPS, TIMED_STEPS, TRIAL_INTERVAL = 10, 300, 10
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


def steps_of(records, save_every):
    """The seconds of the steps with no save, and of those with one. None is just after a start."""
    plain, saving, since_start = [], [], 0
    for before, after in itertools.pairwise(records):
        since_start = since_start + 1 if before["pid"] == after["pid"] else 0
        if since_start > WARM_UP_STEPS:
            has_saved = save_every and before["step"] % save_every == 0
            (saving if has_saved else plain).append(after["time"] - before["time"])
    return plain, saving


def trial():
    with running(TRIAL_INTERVAL) as records:
        until(lambda: time.sleep(1) or len(records()) > TIMED_STEPS, seconds=600)
        return steps_of(records(), TRIAL_INTERVAL)


def under_kills(save_every, *first):
    """The records of the window."""
    with running(save_every, *first) as records:
        until(lambda: time.sleep(1) or len(records()) > WARM_UP_STEPS, seconds=600)
        began, opening = time.monotonic(), records()[-1]
        for kill in range(1, KILLS + 1):
            os.kill(records()[-1]["pid"], signal.SIGKILL)
            time.sleep(began + kill * PERIOD - time.monotonic())
        return [each for each in records() if each["time"] >= opening["time"]]


def goodput(targets, name, window, save_every, step):
    gained, seconds = (window[-1][key] - window[0][key] for key in ("step", "time"))
    longest = max(after["time"] - before["time"] for before, after in itertools.pairwise(window))
    own_step = statistics.mean(steps_of(window, save_every)[0])
    share = 100 * gained * step / seconds
    targets.note(name, f"{share:.1f}%, or {share * own_step / step:.1f}% by its own step")
    targets.note("its step", f"{1000 * own_step:.1f} ms")
    targets.note("its longest stop", f"{longest:.1f} s")
    targets.note("its repeated steps", len(window) - 1 - gained)
    return share


def main():
    plain, saving = trial()
    save = max(statistics.mean(saving) - statistics.mean(plain), 0)
    every = max(2, round(math.sqrt(2 * save * PERIOD) / statistics.mean(plain)))
    with_nvres = under_kills(0, BIN / "nvres", "exec", "--keep-progress", "--")
    alone = under_kills(every)
    # The plain step is taken from before and after the run with nvres, since a machine drifts.
    step = statistics.mean(map(statistics.mean, (plain, steps_of(alone, every)[0])))
    with Targets() as targets:
        targets.note("a plain step, and a save", f"{1000 * step:.1f} ms, {1000 * save:.0f} ms")
        ours = goodput(targets, "nvres exec --keep-progress", with_nvres, 0, step)
        theirs = goodput(targets, f"accelerate, saving every {every} steps", alone, every, step)
        targets.at_least("goodput with nvres", ours, 90, "%")
        targets.at_most("its loss, as a share of accelerate's", (100 - ours) / (100 - theirs), 0.25)


if __name__ == "__main__":
    main()
