"""Time and memory of restarts with 1 GB of state on each rank. An argument selects one case.

A fault comes at the start of a step, and its restart lasts until every rank has finished that step.
The floor is the plain script's new group, its step, and for a killed rank one copy of the state. It
leaves out what the script spends on building and wrapping its model again, so that is taken off the
restart's time for the target, and the whole time is given too. Memory is the largest rank's
resident peak, and the undisturbed run is the plain script's.

Snapshots are off, except where FSDP2 loses a rank, which takes one in each step. Most of the time
beyond the floor that is not nvres's own is the first step of a model that was just built, which is
slower than the floor's warm one while it gets its memory anew.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.targets import Targets
from tests.support.launchers import Launcher
from tests.support.ports import free_port
from tests.support.zygote import search_path

WORKER = Path(__file__).with_name("large_restart_worker.py")
KEYS = "took", "peak", "built", "restored", "stepped", "fault"


class Case(NamedTuple):
    title: str
    layout: str
    fault: str
    restarts: int
    ranks: int = 2


CASES = {
    "ddp": Case("DDP, exception", "inside", "raise", 20),
    "ddp-outside": Case("DDP of a model made outside, exception", "outside", "raise", 10),
    "fsdp2": Case("FSDP2, exception", "fsdp2", "raise", 20),
    "ddp-kill": Case("DDP, SIGKILL", "inside", "kill", 3),
    "fsdp2-kill": Case("FSDP2, SIGKILL", "fsdp2", "kill", 3),
    "ddp-kill-3": Case("DDP on 3 ranks, SIGKILL", "inside", "kill", 3, ranks=3),
}
USUAL = list(CASES)[:-1]
"""Three ranks need three cores, so that case runs only when it is named."""


def run(case):
    """What the ranks said, by key."""
    is_plain = case.fault == "none"
    launcher = Path(sys.executable).with_name("torchrun" if is_plain else "nvres-run")
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={case.ranks}"]
    flags += [] if is_plain else ["--max-restarts=99"]
    env = os.environ | {
        "PYTHONPATH": search_path(),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "RES_OPTIONS": "attempts:0",  # See bench_restart.py.
        "STORE_PORT": str(free_port()),
        "NVRES_SNAPSHOT_EVERY": str(int((case.layout, case.fault) == ("fsdp2", "kill"))),
    }
    command = [launcher, *flags, WORKER, case.layout, case.fault, str(case.restarts)]
    with tempfile.TemporaryDirectory() as folder:
        job = Launcher(None, Path(folder, "log"))
        with job.log.open("a") as log:
            ended = subprocess.run(command, cwd=folder, env=env, stdout=log, stderr=log)
        if ended.returncode:
            sys.exit(f"{case.title} failed:\n{job.output[-4000:]}")
        return {key: job.said(key) for key in KEYS}


@cache
def undisturbed(layout, ranks):
    """The peak, and the median seconds of each part of the floor."""
    said = run(Case("the plain script", layout, "none", 3, ranks))
    seconds = {
        part: statistics.median(each["seconds"] for each in said["took"] if each["took"] == part)
        for part in ("group", "step", "copy")
    }
    return max(each["peak"] for each in said["peak"]), seconds


def measure(targets, case):
    peak, parts = undisturbed(case.layout.replace("outside", "inside"), case.ranks)
    parts = {part: s for part, s in parts.items() if part != "copy" or case.fault == "kill"}
    said, floor, title = run(case), sum(parts.values()), case.title

    def by_restart(key):
        """The highest of the ranks' figures."""
        rounds = range(1, case.restarts + 1)
        return [max(each[key] for each in said[key] if each["round"] == n) for n in rounds]

    sources = {each["source"] for each in said["restored"] if each["round"]}
    if not sources.isdisjoint({"fresh", "checkpoint"}):
        sys.exit(f"{title}: a restart lost the state")
    faults, built, peaks = by_restart("fault"), by_restart("built"), by_restart("peak")
    whole = [end - start for start, end in zip(faults, by_restart("stepped"), strict=True)]
    restored = [end - start for start, end in zip(faults, by_restart("restored"), strict=True)]
    net = [total - building for total, building in zip(whole, built, strict=True)]
    targets.note(f"{title}, floor", " + ".join(f"{part} {s:.2f} s" for part, s in parts.items()))
    for what, times in {
        "restart": whole,
        "until the state is restored": restored,
        "of which the script's own rebuilding": built,
        "the first step": [total - part for total, part in zip(whole, restored, strict=True)],
    }.items():
        median = statistics.median(times)
        targets.note(what, f"median {median:.2f} s, worst of {len(times)} {max(times):.2f} s")
    targets.note("with the rebuilding, median ÷ floor", f"{statistics.median(whole) / floor:.2f}×")
    targets.note("without it, worst ÷ floor", f"{max(net) / floor:.2f}×")
    targets.at_most(
        f"{title}, without it, median ÷ floor", statistics.median(net) / floor, 1.5, "×"
    )
    targets.note("peak", f"{max(peaks) / 1e9:.2f} GB, and undisturbed {peak / 1e9:.2f} GB")
    if case.fault == "raise":
        targets.note("after each restart, in GB", " ".join(f"{each / 1e9:.2f}" for each in peaks))
        targets.at_most(f"{title}, peak ÷ undisturbed", max(peaks) / peak, 1.25, "×")
        growth = statistics.median(peaks[-4:-1]) / statistics.median(peaks[:3])
        targets.at_most(f"{title}, late restarts' peak ÷ early ones'", growth, 1.1, "×")


def main():
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"no case is called {', '.join(sorted(unknown))}; there are: {', '.join(CASES)}")
    with Targets() as targets:
        for name in sys.argv[1:] or USUAL:
            measure(targets, CASES[name])


if __name__ == "__main__":
    main()
