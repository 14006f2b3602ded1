"""The dashboard on 4,096 and on 100,000 ranks that report every second.

    python -m tests.benchmarks.bench_dashboard [RANKS ...]

The ranks are simulated, with real connections to a real collector, and share the machine with it.
`nvres top` runs as a process of its own on a 200×50 pseudo-terminal.

- Key to screen is from writing a key until text that only its result holds has been read back, so
  a key that needs the collector includes the round trip. Keys come about seven times a second.
  Sorting, filtering and jumping are the slow ones: they wait behind the hosts' reports.
- CPU is the dashboard process's user and system time over wall time, while it only shows updates,
  on the table and on the heat map. The figure while keys are being pressed is given beside it.
- Memory is that process's peak resident size.
"""

import random
import re
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from nvres_tui.demo.processes import Demo, simulated_job
from nvres_tui.demo.simulated_ranks import Cluster
from tests.benchmarks.targets import Targets
from tests.support.terminal import Terminal

MILLISECONDS = {4096: 100, 100_000: 50}
"""The target for each size."""
ROUNDS, WATCH_SECONDS = 12, 15
DOWN, RIGHT, PAGE_DOWN, END, HOME = "\x1b[B", "\x1b[C", "\x1b[6~", "\x1b[F", "\x1b[H"
ESCAPE = "\x1b[27u"


def tour(ranks):
    """Each key, and text that only its result holds."""
    cluster = Cluster(ranks)
    return (
        ("s", "▶      0 "),
        *((DOWN, f"▶      {rank} ") for rank in range(1, 6)),
        (PAGE_DOWN, "row "),
        (END, f"▶{ranks - 1:7} "),
        (HOME, "▶      0 "),
        ("2", "≥0.95"),
        # A tile of several ranks stands for the worst of them, whichever that is.
        (END, f" on {cluster.host(ranks - 1)[:-1]}"),
        (HOME, f" on {cluster.host(0)[:-1]}"),
        *((RIGHT, " on sim") for _ in range(3)),
        ("3", "evidence"),
        ("5", "generation 0─"),
        ("1", "SLOWEST"),
        ("\r", "wait share"),
        ("R", "Cancel"),
        ("n", "unfold"),
        ("1", "SLOWEST"),
        ("/", "Filter:"),
        ("z", "No rank matches"),
        (ESCAPE, "▶      0 "),
        (ESCAPE, f"▶{cluster.straggler:7} "),
    )


def watch(terminal, seconds):
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        terminal.read(left)


def key_to_screen(terminal, key, result):
    began = time.perf_counter()
    terminal.type(key)
    terminal.sees(result, seconds=30)
    return (time.perf_counter() - began) * 1000


@contextmanager
def cpu_percent(process, figures, name):
    used, began = sum(process.cpu_times()[:2]), time.monotonic()
    yield
    figures[name] = 100 * (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - began)


def measure(targets, ranks):
    pauses, latencies, cpu = random.Random(0), [], {}
    with (
        Demo(simulated_job(ranks)) as demo,
        Terminal("top", str(demo.address), size=(200, 50)) as terminal,
    ):
        terminal.sees("SLOW ")
        process = psutil.Process(terminal.process.pid)
        with cpu_percent(process, cpu, "keys"):
            for key, result in tour(ranks) * ROUNDS:
                watch(terminal, pauses.uniform(0.1, 0.2))
                latencies.append((key_to_screen(terminal, key, result), key))
        for key, view in ("1", "table"), ("2", "heat map"):
            terminal.type(key)
            watch(terminal, 1)
            with cpu_percent(process, cpu, view):
                watch(terminal, WATCH_SECONDS)
        status = Path(f"/proc/{process.pid}/status").read_text()
        megabytes = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6

    times = [took for took, _ in latencies]
    p95, most = statistics.quantiles(times, n=20)[-1], MILLISECONDS.get(ranks, 100)
    what = f"{ranks:,} ranks, key to screen, 95th percentile of {len(times)}"
    targets.at_most(what, p95, most, " ms")
    targets.note("median", f"{statistics.median(times):.0f} ms")
    targets.note("worst", "{:.0f} ms, for {!r}".format(*max(latencies)))
    targets.at_most("CPU, on the table", cpu["table"], 15, "% of a core")
    targets.at_most("CPU, on the heat map", cpu["heat map"], 15, "% of a core")
    targets.note("CPU, while keys are pressed", f"{cpu['keys']:.0f}% of a core")
    targets.at_most("peak memory", megabytes, 200, " MB")


if __name__ == "__main__":
    with Targets() as chosen:
        for size in list(map(int, sys.argv[1:])) or MILLISECONDS:
            measure(chosen, size)
