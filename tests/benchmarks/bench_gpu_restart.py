"""In-process restart on NCCL, from the fault until every rank's device has finished a step again.

The floor has no fault and no library: all ranks at once abort the group, create it, wrap DDP and
take a step. With nvres one rank raises while the other waits in a collective. Both have the NCCL
variables that `Wrapper` sets. Two ranks share the card if there is only one.

DNS is off, as in `bench_restart`.

The stand-in makes a communicator in milliseconds, so its floor leaves out most of NCCL's.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

from nvres.torch_private.nccl_environment import PREFERRED, REQUIRED
from tests.benchmarks.bench_restart import durations
from tests.benchmarks.gpu_choice import choose_device
from tests.benchmarks.targets import Targets
from tests.gpu.conftest import FreshProcesses
from tests.support.jobs import Job

WORKER = Path(__file__).with_name("gpu_restart_worker.py")


def measure(library, ranks, rounds):
    env = PREFERRED | dict(os.environ) | REQUIRED
    variables = {name: env[name] for name in PREFERRED | REQUIRED}
    variables |= {"RES_OPTIONS": "attempts:0", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        job = Job(FreshProcesses(), Path(folder), WORKER, ranks, (library, rounds), variables)
        try:
            job.until(lambda: all(r.code == 0 for r in job.ranks) or any(r.code for r in job.ranks))
        finally:
            job.kill()
        found = durations(job.output)
        assert len(found) == rounds, job.output[-3000:]
        return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=30)
    given = parser.parse_args()
    with Targets() as targets:
        judge, times = choose_device(targets), {}
        for library in ("floor", "nvres"):
            found = times[library] = measure(library, given.ranks, given.rounds)
            targets.note(
                f"{library}, world size {given.ranks}",
                f"median {median(found):.3f} s, worst of {len(found)} {max(found):.3f} s",
            )
        floor = median(times["floor"])
        judge("restart, median ÷ floor", median(times["nvres"]) / floor, 1.5, "×")
        targets.note("restart, worst ÷ floor", f"{max(times['nvres']) / floor:.3g}×")


if __name__ == "__main__":
    main()
