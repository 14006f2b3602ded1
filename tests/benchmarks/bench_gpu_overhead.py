"""What `watch()` and `Resume` add to a transformer's step of about 100 ms, on the device's clock.

Each case of `gpu_overhead_worker` has a process of its own, with DDP on one NCCL rank. They take
turns on the device, forwards and backwards so that a drifting clock cancels out, and each turn is
compared with the bare one of its round. A second bare process shows what the method can resolve.

`Resume` runs under a `Wrapper`, and its figure includes that. With a fused AdamW it lets the device
skip a bad update, and with torch's default one it waits for the device before each update.
Snapshots are off, since `bench_gpu_snapshots` measures those.

On the stand-in no target is judged. Its launches are Python, so a device that waits for the CPU
idles far longer than a card would.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import median

from tests.benchmarks.gpu_choice import choose_device
from tests.benchmarks.targets import Targets
from tests.support.zygote import ROOT

STEP_SECONDS = 0.1
LEAST_ROUNDS = 2
CASES = (
    "watch fused",
    "bare fused",
    "again fused",
    "resume fused",
    "resume default",
    "bare default",
)
COMPARISONS = {
    "watch() adds": ("watch fused", "bare fused", 0.2),
    "Resume with a fused AdamW adds": ("resume fused", "bare fused", 1),
    "Resume with the default AdamW adds": ("resume default", "bare default", 1),
    "a second bare process differs by": ("again fused", "bare fused", None),
}


def start(case):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.benchmarks.gpu_overhead_worker", *case.split()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        env=os.environ
        | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
        | {"NVRES_SNAPSHOT_EVERY": "0"},
        text=True,
    )


def answer(process):
    """NCCL writes its own messages to the same pipe."""
    for line in process.stdout:
        if line.startswith("ANSWER"):
            return [float(word) for word in line.split()[1:]]
        print(line, end="", file=sys.stderr)
    sys.exit(f"the case {' '.join(process.args[-2:])!r} exited with code {process.wait()}")


def turn(process, batch):
    """The seconds of a step, and how many the CPU was ahead at the end."""
    print(batch, file=process.stdin, flush=True)
    return answer(process)


def measure(deadline):
    with ExitStack() as stack:
        processes = {case: stack.enter_context(start(case)) for case in CASES}
        for process in processes.values():
            stack.callback(process.kill)
        for process in processes.values():
            answer(process)
        batch = 32
        for _ in range(3):
            batch = max(1, round(batch * STEP_SECONDS / turn(processes["bare fused"], batch)[0]))
        for process in processes.values():
            turn(process, batch)
        rounds = []
        while time.monotonic() < deadline or len(rounds) < LEAST_ROUNDS:
            order = reversed(CASES) if len(rounds) % 2 else CASES
            rounds.append({case: turn(processes[case], batch) for case in order})
    return batch, rounds


def interval(values):
    """Holds the true median with a chance of about 95%, however the values are distributed."""
    outside = math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values)) - 0.5)
    if outside < 0:
        return "too few to say how sure the median is"
    low, high = sorted(values)[outside], sorted(values)[-1 - outside]
    return f"the median's 95% interval is {low:.2f}% to {high:.2f}%"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="start no round after this")
    deadline = time.monotonic() + parser.parse_args().seconds
    with Targets() as targets:
        judge = choose_device(targets)
        batch, rounds = measure(deadline)
        for case in CASES:
            step, lead = (1e3 * median(each[case][n] for each in rounds) for n in (0, 1))
            targets.note(case, f"{step:.2f} ms a step of batch {batch}, CPU {lead:.0f} ms ahead")
        for what, (case, bare, limit) in COMPARISONS.items():
            added = [100 * (each[case][0] / each[bare][0] - 1) for each in rounds]
            if limit is None:
                targets.note(f"{what}, median", f"{median(added):.3g}%")
            else:
                judge(f"{what}, median", median(added), limit, "%")
            targets.note(f"  worst of {len(added)} rounds", f"{max(added):.2f}%; {interval(added)}")


if __name__ == "__main__":
    main()
