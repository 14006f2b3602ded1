"""What losing the collector's node costs beyond losing another. Needs root and etcd.

Three nodes and a spare are network namespaces. The time runs from the kill or the partition until
the spare's rank has finished a step under a Wrapper. Each lost node comes back as the next spare.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from tests.benchmarks.targets import Targets
from tests.sdk.launch.scripts import WRAPPED
from tests.soak.any_host import NODE_TIMEOUT, AnyHost
from tests.support.zygote import search_path

ROUNDS = 3
# With the default timeouts, which leave the node's own to decide.
SCRIPT = WRAPPED.replace("soft_timeout=6, hard_timeout=7, ", "")


def launch(flags, host):
    command = [sys.executable, "-m", "nvres.launch", *flags, "--max-restarts=99", "train.py"]
    env = os.environ | host.env | {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": search_path()}
    with Path("log").open("a") as log, Path(f"{host.name}.out").open("a") as out:
        return subprocess.Popen([*host.enter, *command], stdout=out, stderr=log, env=env)


def first_steps(host):
    return Path(f"{host.name}.out").read_text().count("SAID")


def measure(store):
    Path("train.py").write_text(SCRIPT)
    times = defaultdict(list)
    with closing(AnyHost(launch, store, size=3)) as job:
        for is_cut, is_collectors in ROUNDS * [(0, 0), (0, 1), (1, 0), (1, 1)]:
            while True:
                before = first_steps(job.spare)
                was_collectors, seconds = job.lose(
                    is_collectors, is_cut, lambda spare, before=before: first_steps(spare) > before
                )
                times[is_cut, was_collectors].append(seconds)
                if was_collectors == is_collectors:
                    break
    return times


def main():
    with Targets() as targets:
        for store in sys.argv[1:] or ("home", "etcd"):
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                times = measure(store)
            for is_cut, how in enumerate(("killed", "cut off")):
                other, first = times[is_cut, False], times[is_cut, True]
                for who, each in (("another node", other), ("the collector's node", first)):
                    figures = f"median {statistics.median(each):.1f} s, worst {max(each):.1f} s"
                    targets.note(f"{store}, --node-timeout={NODE_TIMEOUT}, {who} {how}", figures)
                more = max(first) - statistics.median(other)
                targets.at_most("  its worst, beyond another node's median", more, 5, " s")


if __name__ == "__main__":
    main()
