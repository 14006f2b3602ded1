"""`python -m tests.soak ddp|fsdp|hosts|home|etcd [MINUTES]`: a random fault every few seconds.

The job must train on after each, and end with the weights of a run without faults. `fsdp` has no
checkpoints, and a snapshot in each step. `hosts` is the same on two hosts, of which one is lost
again and again. Memory, threads and descriptors are compared between the second and the last
quarter: in the first launcher, and in the collector and one rank, which are killed only early.
`home` and `etcd` are like `hosts`, with that store, but any host is killed or cut off, so that no
process lasts.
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
from contextlib import closing, suppress
from pathlib import Path

import psutil

from nvres.wire import discovery
from tests.benchmarks.targets import Targets
from tests.cluster.network import Network
from tests.soak.any_host import AnyHost
from tests.support.cli import nvres, status
from tests.support.waiting import until

JOB = Path(__file__).with_name("job.py")
SURVIVABLE = ("raise", "sleep")
FATAL = ("hold the GIL", "be unhealthy", "SIGKILL", "SIGSEGV", "SIGSTOP")
OF_THE_AGENT = ("kill the agent", "freeze the agent")
OTHERS = ("restart now", "pause the collector")
ONE_HOST = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4")
TWO_HOSTS = ("--nnodes=2", "--nproc-per-node=2", "--node-timeout=4", "--rdzv-backend=c10d")
TWO_HOSTS += ("--rdzv-endpoint=node1:29400",)


def launch(log, *arguments, flags=ONE_HOST, host=None):
    command = [sys.executable, "-m", "nvres.launch", *flags, "--max-restarts=9999", JOB, *arguments]
    env = os.environ | (host.env if host else {}) | {"GLOO_SOCKET_IFNAME": "eth0" if host else "lo"}
    return subprocess.Popen(
        [*(host.enter if host else ()), *command], stdout=log, stderr=log, env=env
    )


class OneHost:
    lasting_rank, status = 3, staticmethod(status)

    def __init__(self, layout, log):
        self.launcher = launch(log, layout, "soak")
        self._is_sharded = layout == "fsdp"

    def choose(self, chance, is_early):
        kinds = (
            3 * SURVIVABLE + FATAL + OTHERS + ("kill the collector", "kill all ranks") * is_early
        )
        # A rank's snapshots don't outlive both it and its agent.
        if self._is_sharded and chance.random() < 0.1:
            return [chance.choice(OF_THE_AGENT)]
        kinds += () if self._is_sharded else (*OF_THE_AGENT, "restart at a checkpoint")
        return chance.sample(kinds, 2 if chance.random() < 0.2 else 1)

    def close(self):
        self.launcher.kill()


class Hosts:
    """The first host stays. Of the others one trains, and one is its spare."""

    lasting_rank = 0

    def __init__(self, log):
        self._network, self._log, self._launchers = Network(3, Path.cwd()), log, {}
        self._first, second, self._spare = self._network.hosts
        self.launcher = self._start(self._first)
        self._start(second)
        until(lambda: self.status().get("alive") == 4, "two hosts")
        self._add_spare(self._spare)

    def status(self):
        with suppress(AssertionError):
            return self._first.status()
        return {}

    def choose(self, chance, is_early):
        return [chance.choice(("lose a host", "lose a host", "SIGKILL", "raise"))]

    def lose_one(self):
        until(lambda: (self.status().get("fault_cost") or {}).get("host") == 1, "the copies")
        [lost] = set(self._network.hosts) - {self._first, self._spare}
        lost.kill()
        self._launchers[lost].wait()
        until(lambda: self._spare.name in {r["host"] for r in self.status()["ranks"]}, "the spare")
        self._add_spare(lost)

    def close(self):
        self._network.close()

    def _start(self, host):
        self._launchers[host] = launch(self._log, "fsdp", "soak", flags=TWO_HOSTS, host=host)
        return self._launchers[host]

    def _add_spare(self, host):
        spares = Path("log").read_text().count("stands by as a spare")
        self._start(host)
        until(lambda: Path("log").read_text().count("stands by as a spare") > spares, "a spare")
        self._spare = host


class MovingHosts(AnyHost):
    lasting_rank = None

    def __init__(self, store, log):
        def start(flags, host):
            return launch(log, "fsdp", "soak", flags=[*flags, "--nproc-per-node=2"], host=host)

        super().__init__(start, store)
        self._chance, self.losses = random.Random(0), Counter()

    def choose(self, chance, is_early):
        return [chance.choice(("lose a host", "lose a host", "lose a host", "SIGKILL", "raise"))]

    def lose_one(self):
        def has_ranks(spare):
            now = self.status()
            is_later = now.get("live") and now["generation"] > generation
            return is_later and now["state"] == "running" and spare.name in str(now["ranks"])

        generation = until(self.status, "a status")["generation"]
        until(lambda: (self.status().get("fault_cost") or {}).get("host") == 1, "the copies")
        is_cut = self._chance.random() < 0.5
        had_collector, _ = self.lose(self._chance.random() < 0.7, is_cut, has_ranks)
        self.losses[
            "cut off" if is_cut else "killed", "with it" if had_collector else "without"
        ] += 1


def collector():
    return psutil.Process(until(discovery.announced, "a collector")[0].pid)


def strike(kind, pid, pids, job):
    """Returns whether it must lead to a restart."""
    if kind.startswith("SIG"):
        os.kill(pid, getattr(signal, kind))
    elif kind in SURVIVABLE + FATAL:
        Path(f"{kind}-{pid}").touch()
        if kind == "be unhealthy":
            Path(f"raise-{pid}").touch()
    elif kind in OF_THE_AGENT:
        for child in psutil.Process(job.launcher.pid).children():
            with suppress(psutil.Error):
                if "nvres.agent" in child.cmdline():
                    child.send_signal(signal.SIGKILL if "kill" in kind else signal.SIGSTOP)
    elif kind == "kill all ranks":
        for each in pids:
            os.kill(each, signal.SIGKILL)
    elif kind == "lose a host":
        job.lose_one()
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


def await_training(job, generation):
    def steps():
        now = job.status()
        training = now.get("live") and now["state"] == "running" and now["alive"] == 4
        return training and now["generation"] >= generation and (now["step"] or 0, now)

    first = until(steps, f"generation {generation}")[0]
    return until(lambda: (later := steps()) and later[0] > first and later[1], "a step")


def soak(seconds, job):
    chance, faults, samples, losses = random.Random(0), Counter(), defaultdict(list), {}
    now, began = await_training(job, 0), time.monotonic()
    while (share := (time.monotonic() - began) / seconds) < 1:
        pids = {rank["rank"]: rank["pid"] for rank in now["ranks"] if rank["rank"] is not None}
        watched = {}
        if lasting := pids.get(job.lasting_rank):
            watched = {
                "launcher": job.launcher.pid,
                "collector": collector().pid,
                "a rank": lasting,
            }
        for who, process in ((who, psutil.Process(pid)) for who, pid in watched.items()):
            usage = process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()
            samples[who, int(4 * share)].append(usage)
        restarts = False
        for kind in job.choose(chance, is_early=share < 0.2):
            with suppress(ProcessLookupError):
                pid = chance.choice([p for p in pids.values() if p != lasting or kind not in FATAL])
                restarts |= strike(kind, pid, pids.values(), job)
                faults[kind] += 1
        now = await_training(job, now["generation"] + restarts)
        losses |= {each["generation"]: each["steps_lost"] or 0 for each in now["restarts"]}
    return faults, samples, losses


def main(kind, minutes):
    import torch

    layout = "ddp" if kind == "ddp" else "fsdp"
    os.environ |= {"NVRES_SNAPSHOT_EVERY": "1"} if layout == "fsdp" else {}
    with Path("log").open("a") as log, Targets() as targets:
        if kind in ("home", "etcd"):
            job = MovingHosts(kind, log)
        else:
            job = Hosts(log) if kind == "hosts" else OneHost(layout, log)
        with closing(job):
            faults, samples, losses = soak(60 * minutes, job)
            Path("stop").touch()
            assert job.launcher.wait(300) == 0
        steps = torch.load("soak-0.pt")[0]
        assert launch(log, layout, "calm", str(steps)).wait() == 0
        targets.note(f"{faults.total()} faults", dict(faults))
        targets.note("restarts and steps", (len(losses), steps))
        targets.note("restarts by the steps that they lost", dict(Counter(losses.values())))
        if layout == "fsdp":  # A copy to another host may have been under way.
            targets.at_most("most steps lost", max(losses.values()), 1 if kind == "fsdp" else 2)
        error = max(
            (weights - torch.load(f"calm-{rank}.pt")[1][key]).abs().sum().item()
            for rank in range(4)
            for key, weights in torch.load(f"soak-{rank}.pt")[1].items()
        )
        targets.at_most("difference from the weights without faults", error, 0)
        if isinstance(job, MovingHosts):
            targets.note("hosts lost, with the collector or without", dict(job.losses))
        for who in ("a rank", "launcher", "collector") if samples else ():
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
    os.environ.update(NVRES_HOME=f"{folder}/home")
    print(f"logs and journals are in {folder}", flush=True)
    main(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 10)
