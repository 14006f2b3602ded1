"""A fault that arrives while a job of 100,000 ranks is being scored, beside one at a calm one.

The server's loop, its socket, the journal and the monitor's thread are real. The hosts are
simulated on a simulated clock, and stand still while a fault is timed. Their messages skip the
socket on the way in, and the socket drops their orders on the way out.
"""

import statistics
import time
from collections import defaultdict
from contextlib import closing

from nvres.wire import codec
from nvres.wire.address import Address
from nvres.wire.keys import load_keys
from nvres.wire.merged import ids_in
from nvres.wire.restarts import Fault
from nvres.wire.session import JobRef
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.collector import Collector
from nvres_collector.journal import Archive
from nvres_collector.server import loop
from nvres_collector.server.monitor_thread import MonitorThread
from nvres_collector.server.peer_socket import PeerSocket
from nvres_collector.server.startup import tune_interpreter
from nvres_tui.demo.simulated_hosts import SimulatedHost
from nvres_tui.demo.simulated_ranks import GPUS_PER_HOST, Cluster
from tests.benchmarks.targets import Targets

SIZE = 100_000
SECONDS_INTO_SCORING = (0.01, 0.3, 0.6)


class Socket(PeerSocket):
    def __init__(self):
        super().__init__(Address("127.0.0.1", 0).listen(), load_keys())
        self.incoming, self.sent = [], []

    def receive(self, seconds, most):
        incoming, self.incoming = self.incoming, []
        return ((peer, frame, True) for peer, frame in incoming)

    def send(self, peers, frame):
        super().send(peers, frame)
        self.sent.append((peers, frame))


class LargeJob:
    def __init__(self, peer_socket, archive):
        self.now, self.peer_socket, self.generation = 1000.0, peer_socket, 0
        loop.clock = lambda: self.now
        self.core = Collector("c", self.now, standalone=True)
        self.monitor = MonitorThread(lambda run: Ledger(), loop.clock)
        self.loop = loop.Loop(peer_socket, self.core, self.monitor, archive, None, None)
        cluster, job = Cluster(SIZE, 1), JobRef("key", "scale")
        self.hosts = [
            SimulatedHost(job, range(first, first + GPUS_PER_HOST), cluster)
            for first in range(0, SIZE, GPUS_PER_HOST)
        ]
        self.host_of = {}

    def say(self, host, entries):
        self.host_of.update((id, host) for senders, _ in entries for id in ids_in(senders))
        self.peer_socket.incoming += entries

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.pulse(self.now)
            self.loop.turn()
            while self.peer_socket.sent:
                sent, self.peer_socket.sent = self.peer_socket.sent, []
                for peers, frame in sent:
                    message = codec.decode_answer(frame)
                    by_host = defaultdict(list)
                    for peer in peers:
                        by_host[self.host_of[peer]].append(peer)
                    for host, ids in by_host.items():
                        self.say(host, host.merge(host.receive(ids, message, self.now)))
                self.loop.turn()
            self.wait_until_calm()

    def pulse(self, now):
        for host in self.hosts:
            self.say(host, host.tick(now))

    def wait_until_calm(self):
        """Until neither the monitor nor the journal has work left."""
        while True:
            self.loop.turn()
            before = time.process_time()
            time.sleep(0.15)
            if time.process_time() - before < 0.005 and not self.monitor.backlog:
                return

    def run_until_scoring(self):
        while self.monitor.backlog < SIZE:
            self.pulse(self.now + 1)
            self.wait_until_calm()
            self.now += 1
            self.loop.turn()

    def fault(self, seconds_into_scoring=None):
        """The CPU seconds of all threads, until every rank's order has been sent."""
        self.run(8)
        if seconds_into_scoring is not None:
            self.run_until_scoring()
            began = time.process_time()
            while time.process_time() - began < seconds_into_scoring:
                time.sleep(0.001)
            assert self.monitor.backlog, "the scoring was over before the fault came"
        self.peer_socket.sent.clear()
        id, rank = next(iter(self.hosts[0].ranks.items()))
        rank.outbox.add(Fault(self.generation, "exception", "injected"))
        self.say(self.hosts[0], [(id, codec.encode(packet)) for packet in rank.outbox.due()])
        self.generation += 1
        began = time.process_time()
        self.loop.turn()
        spent = time.process_time() - began
        assert sum(len(peers) for peers, _ in self.peer_socket.sent) >= SIZE
        return spent


def main():
    tune_interpreter()
    with Targets() as targets, closing(Socket()) as peer_socket:
        with closing(Archive(Address("127.0.0.1", 1))) as archive:
            job = LargeJob(peer_socket, archive)
            job.run(4)
            calm = statistics.mean(job.fault() for _ in range(2))
            busy = max(job.fault(seconds) for seconds in SECONDS_INTO_SCORING)
        targets.note(f"{SIZE:,} ranks, fault until all are told to stop, CPU", f"{calm:.3f} s")
        targets.at_most("  added by a scoring pass under way, worst", busy - calm, 0.15, " s")


if __name__ == "__main__":
    main()
