"""nvres-run beside torchrun: the time from a fault until all four ranks have stepped again.

Each launcher runs the same four-layer DDP job over gloo, in which the ranks take turns to raise or
to SIGKILL themselves. The faulting rank and each first step read the host's monotonic clock. The
targets compare medians. torchrun, whose restarts are slow, gets fewer of them.

torchrun runs with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1. Without that its restarted workers read the
keys of the attempt before, and may fail once more, which would flatter nvres-run.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.benchmarks.targets import Targets

RANKS = 4
FAULTS = {"torchrun": 3, "nvres-run": 24}


def restart_seconds(launcher, fault, *options):
    faults = FAULTS[launcher]
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "record")
        flags = ["--standalone", f"--nproc-per-node={RANKS}", f"--max-restarts={faults}"]
        job = [Path(__file__).with_name("launcher_job.py"), record, fault, str(faults), *options]
        env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TMPDIR": folder}
        command = [Path(sys.executable).with_name(launcher), *flags, *job]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
        if done.returncode:
            sys.exit(f"{launcher} failed:\n{done.stderr[-4000:]}")
        times = defaultdict(list)
        for what, generation, time in map(str.split, record.read_text().splitlines()):
            times[what, int(generation)].append(float(time))
    assert all(len(times["stepped", n]) == RANKS for n in range(faults + 1))
    return [max(times["stepped", n + 1]) - times["fault", n][0] for n in range(faults)]


def compare(targets, what, theirs, ours, factor):
    for launcher, seconds in (("torchrun", theirs), ("nvres-run", ours)):
        figures = f"median {statistics.median(seconds):.3g} s, worst {max(seconds):.3g} s"
        targets.note(f"{what}, {launcher}", f"{figures} of {len(seconds)}")
    ratio = statistics.median(theirs) / statistics.median(ours)
    targets.at_least(f"{what}, faster than torchrun", ratio, factor, "×")


def main():
    with Targets() as targets:
        raised, killed = restart_seconds("torchrun", "raise"), restart_seconds("torchrun", "kill")
        ours = restart_seconds("nvres-run", "raise")
        compare(targets, "unmodified script, exception", raised, ours, 10)
        ours = restart_seconds("nvres-run", "kill")
        compare(targets, "unmodified script, SIGKILL", killed, ours, 10)
        ours = restart_seconds("nvres-run", "kill", "wrapped")
        compare(targets, "SIGKILL, back at full size under a Wrapper", killed, ours, 20)


if __name__ == "__main__":
    main()
