"""FSDP2 with a kill every minute: nvres's snapshots, beside async_save and DLRover.

Two gloo ranks train a transformer of 11 million parameters. nvres has its default settings and no
checkpoint folder. The others save at the interval that Young's formula gives for what a save costs
them. Costs are measured in one job for each tool, whose blocks of steps with and without it take
turns. An argument gives another period between kills, in seconds.

Rank 1 is killed from outside, once in each period. The kills are spread evenly over the time from
one complete save to the next, so that on average they fall half way, as random ones would.

Goodput is the steps gained in the window, times a plain step under torchrun, over the window's
length. So all that a tool adds to a step counts as lost. A machine's speed drifts by more than the
target allows, so the plain step is scaled by the CPU time that forward and backward took in the
window. The figure without that is given too.

torchft is left out: it heals a replica from another one, and a job that only shards has none.
DLRover's engine is called directly, since its checkpointer is for FSDP1.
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
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.benchmarks import dlrover_env
from tests.benchmarks.targets import Targets
from tests.support.waiting import until

PERIOD = float(sys.argv[1]) if sys.argv[1:] else 60
KILLS, WARM_UP_STEPS, BLOCK_STEPS = 2, 5, 4
JOB = Path(__file__).with_name("sharded_job.py")
BIN = Path(sys.executable).parent
LAUNCHERS = {
    "wrapper": [BIN / "nvres-run"],
    "resume": [BIN / "nvres-run"],
    "async_save": [BIN / "torchrun"],
    "dlrover": dlrover_env.LAUNCHER,
}


class Step(NamedTuple):
    seconds: float
    cpu: float


class Outcome(NamedTuple):
    goodput: float
    lost_seconds: float
    every: int


@contextmanager
def running(tool, every, rounds=0, block=0):
    """Yields a function that waits for `count` records with a key, and returns all that have it."""
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=9"]
    command = [*LAUNCHERS[tool], *flags, JOB, tool, *map(str, (every, rounds, block))]
    env = {name: value for name, value in os.environ.items() if "NVRES_SNAPSHOT" not in name}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        (path := Path(folder, "records")).touch()
        job = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)

        def records(key, count=1, where=lambda _: True):
            def found():
                has_ended = job.poll() is not None
                written = map(json.loads, path.read_text().split("\n")[:-1])
                matching = [each for each in written if key in each and where(each)]
                if has_ended and len(matching) < count:
                    raise AssertionError("the job has ended")
                time.sleep(0.1 * (len(matching) < count))  # The ranks need both cores.
                return len(matching) >= count and matching

            try:
                return until(found, f"a record of {key}", seconds=300)
            except AssertionError as error:
                log.seek(0)
                sys.exit(f"{tool} failed: {error}\n{log.read()[-4000:]}")

        try:
            yield records
        finally:
            end(job)


def end(job):
    """DLRover's agent does not always end on SIGTERM."""
    if job.poll() is None:
        processes = psutil.Process(job.pid).children(recursive=True)
        job.terminate()
        with suppress(subprocess.TimeoutExpired):
            job.wait(3)
        for process in (*processes, job):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    job.wait()


def blocks_in_turns(tool, loops, rounds, block=BLOCK_STEPS, every=0):
    """For each loop, the mean step of each of its blocks."""
    with running(tool, every, rounds, block) as records:
        blocks = records("loop", rounds * len(loops))
    return [
        [
            Step(b["seconds"] / b["steps"], b["cpu"] / b["steps"])
            for b in blocks
            if b["loop"] == loop
        ]
        for loop in loops
    ]


def added(blocks, others):
    """In percent, for each round."""
    return [100 * (a.seconds / b.seconds - 1) for a, b in zip(blocks, others, strict=True)]


def with_worst(values, unit):
    return f"{statistics.median(values):.3g}{unit}, at worst {max(values):.3g}{unit}"


def sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


def kill_between_saves(records, share):
    """Returns the steps between saves, once the job has got further than it was."""
    victim, now = records("step")[-1]["pid"], time.monotonic()
    records("saved", where=lambda each: each["time"] > now)
    *_, before, last = records("saved", 2, where=lambda each: each["pid"] == victim)
    sleep_until(last["time"] + share * (last["time"] - before["time"]))
    os.kill(victim, signal.SIGKILL)
    reached = records("step")[-1]["step"]
    records("step", where=lambda each: each["step"] > reached and each["pid"] != victim)
    return last["saved"] - before["saved"]


def under_kills(tool, every):
    """The steps of the window, and the steps between saves."""
    with running(tool, every) as records:
        began, intervals = records("step", WARM_UP_STEPS)[-1]["time"], []
        for kill in range(KILLS):
            intervals.append(kill_between_saves(records, (kill + 0.5) / KILLS))
            sleep_until(began + (kill + 1) * PERIOD)
        steps = records("step", where=lambda each: each["time"] >= began)
    return steps, statistics.median_high(intervals)


def losses(steps, step_seconds):
    """For each kill, the seconds by which it put off the next new step, and the steps repeated."""
    for index, (before, after) in enumerate(itertools.pairwise(steps)):
        if before["pid"] != after["pid"]:
            new = next(each for each in steps[index:] if each["step"] > before["step"])
            yield new["time"] - before["time"] - step_seconds, before["step"] + 1 - after["step"]


def outcome(targets, name, tool, plain, every=0):
    steps, every = under_kills(tool, every)
    gained, seconds = (steps[-1][key] - steps[0][key] for key in ("step", "time"))
    # A process's first steps are slow in any case, which must count as lost.
    spans = zip(steps, steps[2:], steps[3:], strict=False)
    warm = [(before, after) for first, before, after in spans if first["pid"] == after["pid"]]
    scaled = plain.seconds * statistics.mean(after["cpu"] for _, after in warm) / plain.cpu
    # No tool makes a step faster. If it seems to, other work has slowed the plain run.
    step = min(scaled, statistics.mean(after["time"] - before["time"] for before, after in warm))
    goodput = 100 * gained * step / seconds
    lost, repeated = zip(*losses(steps, step), strict=True)
    targets.note(f"{name}, saving every {every} steps", f"goodput {goodput:.1f}%")
    targets.note("    by the unscaled plain step", f"{goodput * plain.seconds / step:.1f}%")
    if step < scaled:
        targets.note("    its own step is used, being shorter by", f"{1 - step / scaled:.1%}")
    targets.note("    lost to a kill", with_worst(lost, " s"))
    targets.note("    steps repeated", " and ".join(map(str, repeated)))
    return Outcome(goodput, statistics.mean(lost), every)


def rival(targets, name, tool, plain, blocks):
    plain_blocks, saving_blocks = blocks
    pairs = zip(saving_blocks, plain_blocks, strict=True)
    costs = [BLOCK_STEPS * (saving.seconds - without.seconds) for saving, without in pairs]
    best_seconds = math.sqrt(2 * max(0, statistics.median(costs)) * PERIOD)
    every = max(1, round(best_seconds / plain.seconds))
    result = outcome(targets, name, tool, plain, every)
    targets.note("    a save costs", with_worst(costs, " s"))
    shares = [100 * cost / every / plain.seconds for cost in costs]
    targets.note("    which adds to each step", with_worst(shares, "%"))
    return result


def snapshot_cost(targets, every):
    """In percent of a step."""
    # A block is a whole number of intervals, so longer ones leave time for fewer rounds.
    block = every * math.ceil(BLOCK_STEPS / every)
    rounds, loops = max(3, 24 // block), ("plain", "resume", "saving")
    plain, resume, saving = blocks_in_turns("wrapper", loops, rounds, block, every)
    targets.note("    all of Resume adds to each step", with_worst(added(saving, plain), "%"))
    targets.note("    snapshots alone", with_worst(added(saving, resume), "%"))
    return statistics.median(added(saving, resume))


def main():
    no_dlrover, loops = dlrover_env.why_unavailable(), ("plain", "saving")
    with Targets() as targets:
        blocks = blocks_in_turns("async_save", loops, rounds=4)
        plain = Step(*map(statistics.mean, zip(*blocks[0], strict=True)))
        targets.note("a plain step", with_worst([each.seconds for each in blocks[0]], " s"))
        rivals = [rival(targets, "torchrun with async_save", "async_save", plain, blocks)]
        if no_dlrover:
            targets.note("DLRover is skipped", no_dlrover)
        else:
            blocks = blocks_in_turns("dlrover", loops, rounds=3)
            rivals.append(rival(targets, "DLRover's flash checkpoint", "dlrover", plain, blocks))
        bare = outcome(targets, "nvres without a Wrapper", "resume", plain)
        ours = outcome(targets, "nvres with a Wrapper", "wrapper", plain)
        targets.at_most("snapshots add to each step", snapshot_cost(targets, ours.every), 2, "%")
        targets.at_least("goodput with a Wrapper", ours.goodput, 97, "%")
        best = min(each.lost_seconds for each in rivals)
        worse = max(ours.lost_seconds, bare.lost_seconds)
        targets.at_most("the time lost to a kill, as a share of the best other's", worse / best, 1)


if __name__ == "__main__":
    main()
