"""`python -m tests.soak [MINUTES]`: a random fault every few seconds, on real processes.

The job must train on after each, and end with the weights of a run without faults. Memory,
threads and descriptors are compared between the second and the last quarter, in the launcher,
in the collector (which is killed only in the first quarter) and in rank 3 (which is never ended).
"""

import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from nvres.wire import discovery
from tests.benchmarks.targets import Targets
from tests.support.cli import nvres, status
from tests.support.waiting import until

JOB = Path(__file__).with_name("job.py")
SURVIVABLE = ("raise", "sleep")
FATAL = ("hold the GIL", "be unhealthy", "SIGKILL", "SIGSEGV", "SIGSTOP")
OF_THE_AGENT = ("kill the agent", "freeze the agent")
OTHERS = ("restart now", "restart at a checkpoint", "pause the collector", "kill the collector")


def launch(*arguments, log):
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4", "--max-restarts=9999"]
    command = [sys.executable, "-m", "nvres.launch", *flags, JOB, *arguments]
    return subprocess.Popen(command, stdout=log, stderr=log)


def collector():
    return psutil.Process(until(discovery.announced, "a collector")[0].pid)


def strike(kind, pid, launcher):
    """Returns whether it must lead to a restart."""
    if kind.startswith("SIG"):
        os.kill(pid, getattr(signal, kind))
    elif kind in SURVIVABLE + FATAL:
        Path(f"{kind}-{pid}").touch()
        if kind == "be unhealthy":
            Path(f"raise-{pid}").touch()
    elif kind in OF_THE_AGENT:
        for child in psutil.Process(launcher.pid).children():
            with suppress(psutil.Error):
                if "nvres.agent" in child.cmdline():
                    child.send_signal(signal.SIGKILL if "kill" in kind else signal.SIGSTOP)
    elif kind == "kill the collector":
        collector().kill()
    elif kind == "pause the collector":
        paused = collector()
        paused.suspend()
        time.sleep(3)
        paused.resume()
    else:
        return nvres("restart", "--yes", "--when", kind.split()[-1])[0] == 0
    return "collector" not in kind and kind not in OF_THE_AGENT


def await_training(generation):
    def steps():
        now = status()
        training = now.get("live") and now["state"] == "running" and now["alive"] == 4
        return training and now["generation"] >= generation and (now["step"] or 0, now)

    first = until(steps, f"generation {generation}")[0]
    return until(lambda: (later := steps()) and later[0] > first and later[1], "a step")


def soak(seconds, launcher):
    chance, faults, samples = random.Random(0), Counter(), defaultdict(list)
    now, began = await_training(0), time.monotonic()
    while (share := (time.monotonic() - began) / seconds) < 1:
        pids = {rank["initial_rank"]: rank["pid"] for rank in now["ranks"]}
        watched = {"launcher": launcher.pid, "collector": collector().pid, "rank 3": pids[3]}
        for who, process in ((who, psutil.Process(pid)) for who, pid in watched.items()):
            usage = process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()
            samples[who, int(4 * share)].append(usage)
        kinds = 3 * SURVIVABLE + FATAL + OF_THE_AGENT + (OTHERS if share < 0.2 else OTHERS[:-1])
        restarts = False
        for kind in chance.sample(kinds, 2 if chance.random() < 0.2 else 1):
            with suppress(ProcessLookupError):
                pid = pids[chance.randrange(3 if kind in FATAL else 4)]
                restarts |= strike(kind, pid, launcher)
                faults[kind] += 1
        now = await_training(now["generation"] + restarts)
    return faults, samples, now


def main(minutes):
    import torch

    with Path("log").open("w") as log, Targets() as targets:
        launcher = launch("soak", log=log)
        try:
            faults, samples, last = soak(60 * minutes, launcher)
            Path("stop").touch()
            assert launcher.wait(300) == 0
        finally:
            launcher.kill()
        steps = torch.load("soak-0.pt")[0]
        assert launch("calm", str(steps), log=log).wait() == 0
        targets.note(f"{faults.total()} faults", dict(faults))
        targets.note("restarts and steps", (last["generation"], steps))
        expected = torch.load("calm-0.pt")[1]
        error = max(
            (weights - expected[key]).abs().max().item()
            for rank in range(4)
            for key, weights in torch.load(f"soak-{rank}.pt")[1].items()
        )
        targets.at_most("largest difference from the weights without faults", error, 0)
        for who in ("rank 3", "launcher", "collector"):
            early, late = (
                map(statistics.median, zip(*samples[who, q], strict=True)) for q in (1, 3)
            )
            names = [("memory", 15, " MB"), ("threads", 1, ""), ("descriptors", 2, "")]
            for (what, slack, unit), before, after in zip(names, early, late, strict=True):
                targets.at_most(
                    f"{who}, growth of {what} from {before:.0f}", after - before, slack, unit
                )


if __name__ == "__main__":
    os.chdir(folder := tempfile.mkdtemp(prefix="nvres-soak-"))
    os.environ.update(NVRES_HOME=f"{folder}/home", GLOO_SOCKET_IFNAME="lo")
    print(f"logs and journals are in {folder}", flush=True)
    main(float(sys.argv[1]) if sys.argv[1:] else 20)
