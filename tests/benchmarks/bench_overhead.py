"""What instrumenting costs a rank, with the shipped defaults and a live collector.

Each case of `overhead_cases` has a process of its own. Cases that are compared take turns, round
by round, and each round is compared with its neighbour. Time is the training thread's CPU time.

- A section is an empty `with` block. The bare one is a slotted context manager, looked up by name,
  that reads the clock twice. NVRx 0.4.1 runs with CUPTI and `torch.cuda.synchronize` stubbed out.
- `watch()` is the difference on a DDP step (one gloo rank) with a DataLoader and 150 layers that
  compute next to nothing, since each layer's call passes one check of ours. With a peer, which the
  rank is only told that it has, it also looks at gradients for NaN and takes checksums.
- The background is every thread but the training one, at 100 steps a second of five sections.
  Most of its cost is waking to look for stalls.

No GPU is involved. `tests/gpu/test_timing.py` measures what CUDA events add.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from statistics import median

from tests.benchmarks.nvrx import nvrx_python
from tests.benchmarks.targets import Targets
from tests.support.zygote import ROOT


def measure(cases, rounds):
    """Each case's figures, less those of a first round that warms it up."""
    env = os.environ | {"RANK": "0", "WORLD_SIZE": "1", "LOGLEVEL": "ERROR"}
    figures = {case: [] for case in cases}
    with ExitStack() as stack:
        processes = {}
        for case in cases:
            python = nvrx_python() if case == "nvrx" else sys.executable
            command = [python, "-m", "tests.benchmarks.overhead_cases", case]
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT, env=env)
            processes[case] = stack.enter_context(process)
        for _ in range(rounds + 1):
            for case, process in processes.items():
                os.write(process.stdin.fileno(), b"\n")
                figures[case].append(float(process.stdout.readline()))
    return {case: values[1:] for case, values in figures.items()}


def judge(targets, what, values, limit, unit=""):
    targets.at_most(f"{what}, median", median(values), limit, unit)
    targets.note(f"worst of {len(values)} rounds", f"{max(values):.3g}{unit}")


def sections(targets):
    times = measure(["bare", "stepped", "unstepped", "detector", "nvrx"], rounds=60)
    for case, values in times.items():
        targets.note(f"section, {case}", f"{1e6 * median(values):.2f} µs")

    def ratios(case, to):
        return [ours / other for ours, other in zip(times[case], times[to], strict=True)]

    for case, what in (("stepped", "section"), ("unstepped", "section in a job with no steps")):
        judge(targets, f"{what} ÷ bare", ratios(case, "bare"), 2.5, "×")
        judge(targets, f"{what} ÷ NVRx's", ratios(case, "nvrx"), 0.333, "×")
    targets.note("Detector's section ÷ NVRx's", f"{median(ratios('detector', 'nvrx')):.3g}×")


def watch(targets):
    times = measure(["unwatched", "watched", "watched_with_peer"], rounds=150)
    targets.note("step without watch()", f"{1e3 * median(times['unwatched']):.3f} ms")
    for case, what in (("watched", "watch() adds"), ("watched_with_peer", "with a peer it adds")):
        pairs = zip(times[case], times["unwatched"], strict=True)
        judge(targets, what, [1e3 * (on - off) for on, off in pairs], 0.15, " ms")


def background(targets):
    shares = measure(["background"], rounds=5)["background"]
    judge(targets, "background threads", [100 * share for share in shares], 0.5, "% of a core")


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Cores differ, so all take one.
    with Targets() as targets:
        sections(targets)
        watch(targets)
        background(targets)
