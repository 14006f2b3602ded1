"""The dashboard on 4,096 ranks that report every second.

The ranks are simulated, each with a real connection to a real collector, and share the machine
with it. `nvres top` runs as a process of its own on a 200×50 pseudo-terminal.

- Key to screen is from writing a key until text that only its result holds has been read back, so
  a key that needs the collector includes the round trip. Keys come about seven times a second.
- CPU is the dashboard process's user and system time over wall time, while it only shows updates,
  on the table and on the heat map. The figure while keys are being pressed is given beside it.
- Memory is that process's peak resident size.
"""

import random
import re
import statistics
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from nvres_tui.demo.processes import Demo, simulated_job
from tests.benchmarks.targets import Targets
from tests.support.terminal import Terminal

RANKS, ROUNDS, WATCH_SECONDS = 4096, 12, 15
DOWN, RIGHT, PAGE_DOWN, END, HOME = "\x1b[B", "\x1b[C", "\x1b[6~", "\x1b[F", "\x1b[H"
TOUR = (
    ("s", "▶      0 "),
    *((DOWN, f"▶      {rank} ") for rank in range(1, 6)),
    (PAGE_DOWN, "row "),
    (END, "▶   4095 "),
    (HOME, "▶      0 "),
    ("2", "≥0.95"),
    (END, "rank 4095 on"),
    (HOME, "rank 0 on"),
    *((RIGHT, f"rank {rank} on") for rank in range(1, 4)),
    ("3", "evidence"),
    ("5", "generation 0─"),
    ("1", "SLOWEST"),
    ("\r", "wait share"),
    ("R", "Cancel"),
    ("n", "unfold"),
    ("1", "SLOWEST"),
    ("\x1b[27u", "worst first"),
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


def main():
    pauses, latencies, cpu = random.Random(0), [], {}
    with (
        Demo(simulated_job(RANKS)) as demo,
        Terminal("top", str(demo.address), size=(200, 50)) as terminal,
    ):
        terminal.sees("SLOW ")
        process = psutil.Process(terminal.process.pid)
        with cpu_percent(process, cpu, "keys"):
            for key, result in TOUR * ROUNDS:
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
    with Targets() as targets:
        p95 = statistics.quantiles(times, n=20)[-1]
        targets.at_most(f"key to screen, 95th percentile of {len(times)}", p95, 100, " ms")
        targets.note("median", f"{statistics.median(times):.0f} ms")
        targets.note("worst", "{:.0f} ms, for {!r}".format(*max(latencies)))
        targets.at_most("CPU, on the table", cpu["table"], 15, "% of a core")
        targets.at_most("CPU, on the heat map", cpu["heat map"], 15, "% of a core")
        targets.note("CPU, while keys are pressed", f"{cpu['keys']:.0f}% of a core")
        targets.at_most("peak memory", megabytes, 200, " MB")


if __name__ == "__main__":
    main()
