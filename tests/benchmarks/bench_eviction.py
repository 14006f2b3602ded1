"""Throughput with one host 30% slow, with and without --evict-stragglers, beside a healthy job's.

Each job has two nodes of one rank and a spare, all real launchers on this machine. The slowness
belongs to the second node, and lasts from its first step. Steps of 100 ms are paced by sleeping, so
the jobs need next to no CPU: they start one after another, and then run side by side.

Throughput is the steps gained in the three minutes after a job's first step, so the slow steps
before the eviction, its checkpoint and its restart all count. `--seconds` shortens that.

Then recorded and simulated timings go through the real analysis and control, in a job with a spare
whose restart costs only a second. None but the trace with a slow worker may lead to an eviction.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.benchmarks.eviction_job import steps_in
from tests.benchmarks.targets import Targets
from tests.collector.control.launchers.timed import TimedSite, TraceSite
from tests.support.ports import free_port
from tests.support.simulation import NOISY
from tests.support.traces import TRACES
from tests.support.waiting import until
from tests.support.zygote import search_path

JOB = Path(__file__).with_name("eviction_job.py")
SLOWER, FLAG = 1.3, "--evict-stragglers"


class Job:
    def __init__(self, stack, loop, slower, *flags):
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._stack, self._nodes, self._port = stack, [], free_port()
        self._words = [*flags, JOB, loop]
        self._start_node(1)
        self._start_node(slower)
        # The spare has to come last, but is to be there from the first step or soon after.
        self._await(lambda: "watch this job" in self.output)
        self._start_node(1)
        self._await(lambda: "stands by" in self.output and self._steps())

    @property
    def output(self):
        return (self._folder / "log").read_text()

    def steps_within(self, seconds):
        (first, began, _), *_ = self._steps()
        time.sleep(max(0, began + seconds - time.monotonic()))
        self._await(lambda: self._steps()[-1][1] > began + seconds)
        return max(step for step, at, _ in self._steps() if at <= began + seconds) - first

    def _steps(self):
        return steps_in(self._folder)

    def _await(self, condition):
        until(lambda: condition() or self._has_ended(), lambda: self.output, 120)
        if self._has_ended():
            sys.exit(f"a node has ended:\n{self.output[-4000:]}")

    def _has_ended(self):
        return any(node.poll() is not None for node in self._nodes)

    def _start_node(self, slower):
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self._port}"]
        meeting += [f"--rdzv-id={self._port}", f"--rdzv-conf=is_host={int(not self._nodes)}"]
        command = [sys.executable, "-m", "nvres.launch", "--nnodes=2", "--local-addr=127.0.0.1"]
        env = {"PYTHONPATH": search_path(), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with (self._folder / "log").open("a") as log:
            node = subprocess.Popen(
                [*command, *meeting, *self._words],
                cwd=self._folder,
                env=os.environ | env | {"SLOWER": str(slower)},
                stdout=log,
                stderr=log,
            )
        self._nodes.append(self._stack.enter_context(node))
        self._stack.callback(node.terminate)


def measure(targets, loop, seconds):
    with ExitStack() as stack:
        # The job that evicts starts last, so that no other's start-up slows its restart.
        healthy = Job(stack, loop, 1, FLAG)
        left_alone = Job(stack, loop, SLOWER)
        evicting = Job(stack, loop, SLOWER, FLAG)
        full = healthy.steps_within(seconds)
        how = {"wrapped": "in a Wrapper", "plain": "restarting all processes"}[loop]
        share = 100 * evicting.steps_within(seconds) / full
        targets.at_least(f"throughput over {seconds:g} s with {FLAG}, {how}", share, 95, "%")
        targets.note("without the flag", f"{100 * left_alone.steps_within(seconds) / full:.1f}%")
        for line in evicting.output.splitlines():
            if "nvres: evicting" in line or "won back" in line:
                targets.note("it said", line.partition("nvres: ")[2])
        evictions = healthy.output.count("nvres: evicting")
        targets.at_most("evictions in the healthy job", evictions, 0)


def replay(targets, steps):
    def evictions(site):
        site.wait(steps)
        return sum(verdict == "evicted" for verdict, _ in site.verdicts())

    uneven = TimedSite(8)
    uneven.noise = NOISY
    targets.at_most(f"evictions in {steps} simulated steps of uneven work", evictions(uneven), 0)
    if not TRACES.exists():
        targets.note("the production traces are left out", f"{TRACES} is absent")
        return
    healthy, heavy = TraceSite("slow-worker.csv", healthy=True), TraceSite("heavy-last-stage.csv")
    targets.at_most("in the slow worker's trace, with a peer's times", evictions(healthy), 0)
    targets.at_most("in the trace with a heavy last stage", evictions(heavy), 0)
    targets.at_least(
        "in the slow worker's trace as it is", evictions(TraceSite("slow-worker.csv")), 1
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--loop", choices=("wrapped", "plain"), action="append")
    given = parser.parse_args()
    with Targets() as targets:
        for loop in given.loop or ("wrapped", "plain"):
            measure(targets, loop, given.seconds)
        replay(targets, steps=round(3 * given.seconds))


if __name__ == "__main__":
    main()
