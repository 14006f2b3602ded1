"""One collector process, and simulated hosts of 8 ranks that report a step of 5 sections a second.

Each host has an encrypted connection on loopback, and sends what an agent would. The collector's
CPU time (all threads, journal included) and memory are read from the kernel. With a number of
ranks as its argument, it measures only that size.

A restart's CPU time is the median of three, and includes the steady load of those seconds. The
simulated hosts prepare their answers to a plain restart beforehand. In a hang, their stacks are
smaller than real ones.
"""

import sqlite3
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from nvres.wire.discovery import home
from nvres.wire.keys import load_keys
from nvres.wire.operator import FrameAnswer, GetFrame, Jobs, ListJobs, Wanted
from nvres.wire.packed_timings import STEP_FIELDS
from nvres_collector.journal import layout
from nvres_tui.client import Client
from nvres_tui.demo.simulated_ranks import Cluster
from tests.benchmarks.scale_load import Load
from tests.benchmarks.targets import Targets
from tests.end_to_end.monitoring.test_bad_clients import FLOOD
from tests.support.collectors import start_collector

SMALL, LARGE = 10_000, 100_000
STEADY_SECONDS = 24
RESTARTS = 3
PATIENCE = 120


class Costs(NamedTuple):
    cores: float
    gigabytes: float
    restart_seconds: float


class Bench:
    def __init__(self, collector, load, client):
        self.collector, self.load, self._client = collector, load, client
        self.run = client.ask(ListJobs(), Jobs, PATIENCE).jobs[0].run

    def cpu_seconds(self):
        """To the nanosecond, from the scheduler."""
        threads = Path(f"/proc/{self.collector.pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    def gigabytes(self):
        return psutil.Process(self.collector.pid).memory_info().rss / 1e9

    def peak_gigabytes(self):
        status = Path(f"/proc/{self.collector.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9

    def wait_for_finding(self, kind):
        """The ranks that findings of that kind name, and how long the first took to come."""
        began, request = time.monotonic(), GetFrame(self.run, Wanted())
        while time.monotonic() - began < PATIENCE:
            findings = self._client.ask(request, FrameAnswer, PATIENCE).frame.job.findings
            if named := [finding.ranks for finding in findings if finding.kind == kind]:
                return named, time.monotonic() - began
            time.sleep(0.5)
        return [], PATIENCE

    def wait_until_calm(self):
        """A start or a restart may have had the collector slow the pace for a while."""
        deadline = time.monotonic() + PATIENCE / 2
        while time.monotonic() < deadline and any(each[1] for each in self.load.ask("progress")):
            time.sleep(1)

    def restart(self, pause):
        """The collector's CPU time and the wall time from a fault until all were told to go."""
        self.load.ask("rehearse")
        time.sleep(pause)
        with self._measured() as costs:
            self.load.fail()
            self.load.ask("wait_until_told")
        self.load.ask("catch_up")
        return costs

    def lose_host(self):
        """The same with new numbers for all. The load takes most of the wall time for that."""
        with self._measured() as costs:
            self.load.fail(for_good=True)
            self.load.ask("wait_until_running", self.load.generation)
        return costs

    @contextmanager
    def _measured(self):
        cpu, wall = self.cpu_seconds(), time.monotonic()
        yield (costs := [])
        costs += self.cpu_seconds() - cpu, time.monotonic() - wall

    def ranks_journalled(self, index):
        """How many have the step with that index in the journal. Thinning spares the newest."""
        (path,) = home().rglob(f"{self.run}.sqlite")
        row, steps = np.dtype([(name, f"<{code}") for name, code in STEP_FIELDS.items()]), Counter()
        with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as journal:
            for (body,) in journal.execute("SELECT body FROM timings ORDER BY id DESC"):
                hosts = layout.unpack(body, list[layout.HostBatches])
                rows = np.frombuffer(b"".join(host.timings.steps for host in hosts), row)
                steps.update(rows["index"].tolist())
                if rows["index"].max() < index - 2:
                    break
        return steps[index]


@contextmanager
def running_job(size):
    collector = start_collector()
    try:
        with (
            Load(collector.address, size) as load,
            Client(collector.address, load_keys()) as client,
        ):
            load.ask("wait_until_running", 0)
            yield Bench(collector, load, client)
    finally:
        collector.kill()
        collector.wait()


def steady_load(targets, bench, size):
    bench.wait_until_calm()
    time.sleep(5)
    before, cpu, began = bench.load.ask("progress"), bench.cpu_seconds(), time.monotonic()
    time.sleep(STEADY_SECONDS)
    after, cpu, ended = bench.load.ask("progress"), bench.cpu_seconds() - cpu, time.monotonic()
    cores, gigabytes = cpu / (ended - began), bench.gigabytes()
    targets.at_most("  steady load, CPU", cores, 1, " cores")
    targets.at_most("  memory", gigabytes, 2, " GB")
    reports = sum(new[0] - old[0] for old, new in zip(before, after, strict=True))
    rate = reports / bench.load.hosts / (ended - began)
    targets.at_least("  reports of each host in a second", rate, 0.98)
    targets.at_most("  pace that the collector asked for", max(each[1] for each in after), 0, " s")
    time.sleep(5)
    missing = size - bench.ranks_journalled(min(each[2] for each in after))
    targets.at_most("  ranks whose last step is not in the journal 5 s later", missing, 0)
    return cores, gigabytes


def restarts(targets, bench):
    """They come at several moments of a scoring pass."""
    costs = []
    for number in range(RESTARTS):
        time.sleep(5)
        bench.wait_until_calm()
        costs.append(bench.restart(pause=1 + 2.7 * number))
    cpu, wall = (sorted(each) for each in zip(*costs, strict=True))
    median = statistics.median(cpu)
    targets.at_most("  fault until all are told to go, median CPU", median, 1.5, " s")
    walls = f"wall time {statistics.median(wall):.2f} s, worst {wall[-1]:.2f} s"
    targets.note("  the same", f"CPU from {cpu[0]:.2f} to {cpu[-1]:.2f} s; {walls}")
    return median


def measure(targets, size):
    began, cluster = time.monotonic(), Cluster(size)
    with running_job(size) as bench:
        start = f"{time.monotonic() - began:.1f} s, and {bench.cpu_seconds():.1f} s of CPU"
        targets.note(f"{size:,} ranks on {bench.load.hosts:,} hosts", f"running after {start}")
        named, seconds = bench.wait_for_finding("slow_rank")
        is_right = named == [(cluster.straggler,)]
        targets.at_least(f"  the slow rank alone is named, after {seconds:.0f} s", is_right, 1)
        costs = Costs(*steady_load(targets, bench, size), restarts(targets, bench))
        time.sleep(5)
        cpu, wall = bench.lose_host()
        targets.note("  the same with a host lost", f"CPU {cpu:.2f} s; wall time {wall:.2f} s")
        time.sleep(8)
        bench.load.ask("hang", culprit := size // 3)
        named, seconds = bench.wait_for_finding("hang")
        is_right = named == [(culprit,)]
        targets.at_least(f"  a hang's culprit alone is named, after {seconds:.0f} s", is_right, 1)
        targets.note("  memory at its peak", f"{bench.peak_gigabytes():.2f} GB")
    return costs


def during_a_flood(targets):
    with running_job(64) as bench:

        def walls():
            return [bench.restart(pause=0.17)[1] for _ in range(31)]

        calm = walls()
        command = [sys.executable, "-c", FLOOD, str(bench.collector.address), bench.run]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as flood:
            flood.stdout.readline()
            flooded = walls()
            flood.kill()
    for name, times in (("calm", calm), ("while a client floods", flooded)):
        figures = f"median {statistics.median(times) * 1e3:.0f} ms, worst {max(times) * 1e3:.0f} ms"
        targets.note(f"64 ranks, fault until all are told to go, {name}", figures)


def main():
    with Targets() as targets:
        if sys.argv[1:]:
            measure(targets, int(sys.argv[1]))
            return
        during_a_flood(targets)
        small, large = measure(targets, SMALL), measure(targets, LARGE)
        names = ("steady CPU", "memory", "a restart's CPU")
        for name, less, more in zip(names, small, large, strict=True):
            targets.at_most(f"{name} at {LARGE:,} ÷ that at {SMALL:,}", more / less, 11, "×")


if __name__ == "__main__":
    main()
