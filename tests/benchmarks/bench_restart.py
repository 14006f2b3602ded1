"""In-process restart of 4 gloo ranks, from the fault until every rank has finished a step again.

The floor destroys the group, creates it, wraps DDP and takes a step, with no fault and no library.
It is measured before and after the other cases. nvres runs with its defaults and gloo's 30-minute
timeout. NVRx frees blocked ranks only at gloo's timeout, so it gets 10 s with its defaults; at its
best it has 10 ms timers, gc.freeze(), and all ranks raising so that none is blocked.

DNS is off in all ranks unless `--with-dns` is given. torch looks up each new store connection, so
restarts back to back would send the resolver some 90 queries a second, and each lost answer would
show as a restart of 5 s, in either library.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.benchmarks.nvrx import nvrx_python
from tests.benchmarks.targets import Targets
from tests.support.jobs import Job
from tests.support.ports import free_port
from tests.support.zygote import Zygote

WORKER = Path(__file__).with_name("restart_worker.py")


def durations(output):
    times = defaultdict(list)
    for line in output.splitlines():
        if line.startswith("TIME "):
            _, what, iteration, moment = line.split()
            times[what, int(iteration)].append(float(moment))
    done = [n for what, n in times if what == "fault" and ("stepped", n) in times]
    assert done, output[-3000:]
    return [max(times["stepped", n]) - min(times["fault", n]) for n in sorted(done)]


def ours(zygote, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(zygote, Path(folder), WORKER, 4, arguments)
        try:
            job.wait(900)
        finally:
            job.kill()
        found = durations(job.output)
        assert len(found) == arguments[-1], job.output[-3000:]
        return found


def theirs(*arguments):
    env = os.environ | {
        "WORLD_SIZE": "4",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "SECOND_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [nvrx_python(), WORKER, "nvrx", *map(str, arguments)]
    with tempfile.TemporaryFile("a+") as log:
        ranks = [
            subprocess.Popen(command, env=env | {"RANK": str(rank)}, stdout=log, stderr=log)
            for rank in range(4)
        ]
        try:
            for rank in ranks:
                rank.wait(600)
        finally:
            for rank in ranks:
                rank.kill()
        log.seek(0)
        return durations(log.read())


def main():
    if "--without-nvrx" not in sys.argv:
        nvrx_python()  # Installing it needs DNS.
    if "--with-dns" not in sys.argv:
        os.environ["RES_OPTIONS"] = "attempts:0"
    zygote = Zygote()
    cases = {"floor": ours(zygote, "floor", "none", 100)}
    cases["nvres, one rank raises"] = ours(zygote, "nvres", "one", 500)
    cases["nvres, all ranks raise"] = ours(zygote, "nvres", "all", 100)
    cases["nvres, SIGKILL"] = [ours(zygote, "nvres", "kill", 1)[0] for _ in range(15)]
    cases["floor"] += ours(zygote, "floor", "none", 100)
    zygote.close()
    if "--without-nvrx" not in sys.argv:
        cases["NVRx, defaults"] = theirs("defaults", 3)
        cases["NVRx, at its best"] = theirs("tuned", 40)
    median = {name: statistics.median(times) for name, times in cases.items()}
    floor, one = median["floor"], median["nvres, one rank raises"]
    with Targets() as targets:
        for name, times in cases.items():
            targets.note(
                name, f"median {median[name]:.3f} s, worst of {len(times)} {max(times):.3f} s"
            )
        targets.at_most("exception, median ÷ floor", one / floor, 1.5, "×")
        targets.at_most(
            "exception, worst ÷ floor", max(cases["nvres, one rank raises"]) / floor, 10, "×"
        )
        targets.at_most("SIGKILL, median ÷ floor", median["nvres, SIGKILL"] / floor, 3, "×")
        if "NVRx, defaults" in median:
            targets.at_least(
                "NVRx with its defaults ÷ nvres", median["NVRx, defaults"] / one, 75, "×"
            )
            slower = max(one, median["nvres, all ranks raise"])
            targets.at_least(
                "NVRx at its best ÷ nvres", median["NVRx, at its best"] / slower, 1, "×"
            )


if __name__ == "__main__":
    main()
