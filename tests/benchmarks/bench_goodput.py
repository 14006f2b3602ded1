"""Goodput with a fault every 20 s: nvres-run with Wrapper and Resume, beside torchrun.

Four gloo ranks train the example's GPT. torchrun's job depends on its checkpoints, so it saves
every 20 steps; nvres's saves every 250. Rank 1 raises, or kills itself, at the start of a step.
The window runs from the first fault over three periods.

Goodput is the steps gained in the window, times the same run's mean undisturbed step, over the
window's length. So restarts, slow first steps, repeated steps and stalls for saving all count as
lost. What Resume adds to every step is in that mean, so it is measured apart, in one job that
alternates between loops with and without it: with four ranks, and with two, which have a core each.

Over half of what Resume adds goes to taking each rank's own state twice a step and exchanging it.
The next largest part is reading all weights for their fingerprint, which grows with the model.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.targets import Targets
from tests.support.waiting import until
from tests.support.zygote import ROOT

PERIOD, FAULTS = 20, 3
EVERY = {"nvres": 250, "torchrun": 20, "overhead": 0}
JOB = Path(__file__).with_name("goodput_job.py")


def records_of(mode, fault="none", ranks=4):
    launcher = Path(sys.executable).with_name("torchrun" if mode == "torchrun" else "nvres-run")
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    flags.append("--max-restarts=9")
    command = [launcher, *flags, JOB, mode, fault, *map(str, (PERIOD, FAULTS, EVERY[mode]))]
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        last = Path(folder, f"fault-{FAULTS}")
        with subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) as job:
            try:
                until(lambda: last.exists() or job.poll() is not None, "the job's end", 600)
                failed = job.poll()
            finally:
                job.terminate()
        if failed:
            log.seek(0)
            sys.exit(f"the {mode} job failed:\n{log.read()[-4000:]}")
        return [json.loads(line) for line in Path(folder, "records").read_text().splitlines()]


def goodput(mode, fault):
    """In percent, and the longest time without a step."""
    records, every = records_of(mode, fault), EVERY[mode]
    opening, *_, closing = (record for record in records if "fault" in record)
    undisturbed, since_fault = [], 0
    for before, after in itertools.pairwise(records):
        since_fault = 0 if "fault" in before or "fault" in after else since_fault + 1
        # A save may slow the ten steps after it.
        if since_fault > 3 and before["step"] % every in range(10, every - 1):
            undisturbed.append(after["time"] - before["time"])
    useful = (closing["at"] - opening["at"]) * statistics.mean(undisturbed)
    longest = max(after["time"] - before["time"] for before, after in itertools.pairwise(records))
    return 100 * useful / (closing["time"] - opening["time"]), longest


def main():
    with Targets() as targets:
        for fault, name, target in (("exception", "exceptions", 97), ("kill", "SIGKILL", 90)):
            share, longest = goodput("nvres", fault)
            targets.at_least(f"goodput with {name}, nvres", share, target, "%")
            targets.note("its longest stop", f"{longest:.2f} s")
            share, longest = goodput("torchrun", fault)
            targets.note(f"goodput with {name}, torchrun", f"{share:.1f}%")
            targets.note("its longest stop", f"{longest:.2f} s")
        overhead(targets, ranks=4)
        overhead(targets, ranks=2)


def overhead(targets, ranks):
    records = records_of("overhead", ranks=ranks)
    for batch in sorted({block["batch"] for block in records}):
        blocks = [block for block in records if block["batch"] == batch]
        plain = [block["seconds"] for block in blocks if block["loop"] == "plain"]
        targets.note(f"{ranks} ranks, {batch} windows", f"{1000 * statistics.median(plain):.1f} ms")
        for loop in ("undo=False", "undo=True"):
            times = [block["seconds"] for block in blocks if block["loop"] == loop]
            added = [100 * (ours / theirs - 1) for ours, theirs in zip(times, plain, strict=True)]
            targets.at_most(f"Resume adds, with {loop}", statistics.median(added), 2, "%")
            targets.note("in the worst block", f"{max(added):.1f}%")


if __name__ == "__main__":
    main()
