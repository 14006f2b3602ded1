"""One collector and thousands of simulated ranks, each reporting a step of 5 sections a second.

Over loopback: each host of 8 ranks has one encrypted connection to a real collector process, and
batches its frames with the agent's code. The collector's CPU time (all threads, journal included)
and memory are read from the kernel. Without sockets: encoded
messages go through decoding, the core, scoring and the journal on a simulated clock, and only
that is timed. Memory there is what the process grew by.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from nvres.wire import codec
from nvres.wire.address import Address
from nvres.wire.discovery import home
from nvres.wire.restarts import Fault, Hello
from nvres.wire.session import JobRef
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import Send
from nvres_collector.control.status import Conclusions
from nvres_collector.journal import Archive, Journal
from nvres_collector.monitor import Monitor
from nvres_collector.server.startup import tune_interpreter
from nvres_tui.demo.simulated_ranks import Cluster, SimulatedRank
from nvres_tui.demo.simulation import SimulatedJob
from tests.benchmarks.targets import Targets
from tests.end_to_end.monitoring.test_bad_clients import FLOOD
from tests.support.cli import status
from tests.support.collectors import start_collector

STEADY_SECONDS = 40
HEALTHY_STEP = 1 / 1.44
"""The straggler makes it a second."""


class FaultyJob(SimulatedJob):
    @staticmethod
    def is_told_to_go(rank, generation):
        now = rank.protocol.status
        return (now.stage, now.generation) == ("running", generation)

    def run_until_go(self, generation):
        waiting = [rank for host in self._hosts.values() for rank in host.ranks.values()]

        def all_go():
            while waiting and self.is_told_to_go(waiting[-1], generation):
                waiting.pop()
            return not waiting

        self.run(until=all_go)

    def restart(self, collector):
        """The collector's CPU time and the wall time from a fault until all were told to go."""
        host = next(iter(self._hosts.values()))
        link_id, rank = next(iter(host.ranks.items()))
        generation = rank.protocol.status.generation
        cpu, wall = cpu_seconds(collector.pid), time.monotonic()
        rank.outbox.add(Fault(generation, "exception", "injected"))
        self._exchange(host, {link_id: rank.outbox.due()})
        self.run_until_go(generation + 1)
        return cpu_seconds(collector.pid) - cpu, time.monotonic() - wall


def cpu_seconds(pid):
    """To the nanosecond, from the scheduler."""
    threads = psutil.Process(pid).threads()
    paths = (Path(f"/proc/{pid}/task/{thread.id}/schedstat") for thread in threads)
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def run_for(swarm, seconds):
    end = time.monotonic() + seconds
    swarm.run(until=lambda: time.monotonic() > end)


def over_loopback(targets, size=4096):
    collector = start_collector()
    with FaultyJob(collector.address, Cluster(size, HEALTHY_STEP)) as swarm:
        swarm.run_until_go(0)
        run_for(swarm, 10)
        before = cpu_seconds(collector.pid)
        run_for(swarm, STEADY_SECONDS)
        share = (cpu_seconds(collector.pid) - before) / STEADY_SECONDS
        now = status()
        steps = [rank["step"] for rank in now["ranks"]]
        targets.at_most(f"{size} ranks on {size // 8} hosts, collector CPU", share, 0.5, " cores")
        targets.at_most(
            "  memory", psutil.Process(collector.pid).memory_info().rss / 1e6, 500, " MB"
        )
        targets.at_most("  steps missing from the journal", missing_steps(now, min(steps) - 5), 0)
        costs = [swarm.restart(collector) for _ in range(9) if not run_for(swarm, 2.3)]
        cpu, wall = (sorted(each) for each in zip(*costs, strict=True))
        targets.at_most("  fault until all are told to go, median CPU", cpu[4], 0.5, " s")
        targets.note(
            "  the same", f"worst CPU {cpu[-1]:.2f} s; wall {wall[4]:.2f} s, worst {wall[-1]:.2f} s"
        )
    collector.kill()
    collector.wait()


def missing_steps(now, up_to):
    seen = set()
    (path,) = home().rglob(f"{now['run']}.sqlite")
    with Journal(path) as journal:
        for _, rank, timings in journal.batches():
            seen.update((rank, step.index) for step in timings.steps if step.index < up_to)
    return now["world_size"] * up_to - len(seen)


def during_a_flood(targets):
    collector = start_collector()
    with FaultyJob(collector.address, Cluster(64, HEALTHY_STEP), "flooded") as swarm:
        swarm.run_until_go(0)

        def walls():
            return [swarm.restart(collector)[1] for _ in range(31) if not run_for(swarm, 0.17)]

        calm = walls()
        command = [sys.executable, "-c", FLOOD, str(collector.address), status("flooded")["run"]]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as flood:
            flood.stdout.readline()
            flooded = walls()
            flood.kill()
    collector.kill()
    for name, times in (("calm", calm), ("while a client floods", flooded)):
        figures = f"median {statistics.median(times) * 1e3:.0f} ms, worst {max(times) * 1e3:.0f} ms"
        targets.note(f"64 ranks, fault until all are told to go, {name}", figures)


def without_sockets(size):
    """Runs in a process of its own, and prints its figures."""
    cluster, job = Cluster(size, HEALTHY_STEP), JobRef("key", "scale")
    ranks = [
        SimulatedRank(
            Hello(
                job=job,
                host=cluster.host(n),
                node="n",
                incarnation=n,
                initial_rank=n,
                world_size=size,
                pid=1,
            ),
            cluster,
        )
        for n in range(size)
    ]
    tune_interpreter()
    core, archive = Collector("c", 0, standalone=True), Archive(Address("127.0.0.1", size))
    memory = psutil.Process().memory_info().rss
    spent = longest = 0.0
    monitor, answers = Monitor(), []
    for tenth in range(10 * (15 + STEADY_SECONDS)):
        now = tenth / 10
        packets = [(n, p) for n in range(tenth % 10, size, 10) for p in ranks[n].tick(now)]
        packets += [(n, p) for n, message in answers for p in ranks[n].receive(message, now)]
        frames = [(b"%d" % n, codec.encode(packet)) for n, packet in packets]
        del packets
        began, others = time.thread_time(), time.process_time() - time.thread_time()
        for peer, frame in frames:
            core.receive(peer, codec.decode_packet(frame), now, may_control=True)
        ticked = time.thread_time()
        core.tick(now)
        actions = core.flush()
        decided = time.thread_time()
        for result in monitor.apply(actions, now):
            if isinstance(result, Conclusions):
                core.conclude(result, now)
            else:
                actions.append(result)
        archive.apply(actions)
        if tenth == 150:
            spent, background = 0.0, others
        elif tenth > 150:
            longest = max(longest, decided - ticked)
        spent += time.thread_time() - began
        answers = [
            (int(peer), a.message) for a in actions if isinstance(a, Send) for peer in a.peers
        ]
    archive.close()
    spent += time.process_time() - time.thread_time() - background
    (run,) = core.runs.values()
    named = [
        f.ranks for f in run.job.state.timeline.open_findings.findings if f.kind == "slow_rank"
    ] == [(cluster.straggler,)]
    grown = psutil.Process().memory_info().rss - memory
    print(json.dumps([spent / STEADY_SECONDS, grown / 1e6, named, longest]))


def main():
    with Targets() as targets:
        over_loopback(targets)
        during_a_flood(targets)
        small, large = (
            json.loads(subprocess.check_output([sys.executable, "-m", __spec__.name, str(size)]))
            for size in (1_638, 16_384)
        )
        targets.at_most("16,384 ranks without sockets, CPU", large[0], 1, " cores")
        targets.at_least("  the slow rank is named, and nobody else", int(large[2]), 1)
        targets.note("  memory", f"{large[1]:.0f} MB; longest tick of control {large[3]:.2f} s")
        targets.at_most("  CPU ÷ that of 1,638 ranks", large[0] / small[0], 12, "×")
        targets.at_most("  memory ÷ that of 1,638 ranks", large[1] / small[1], 12, "×")


if __name__ == "__main__":
    without_sockets(int(sys.argv[1])) if sys.argv[1:] else main()
