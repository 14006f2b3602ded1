"""The two phases cost a large job's collector linear time. As a module, it prints the figures."""

import time

from nvres.rank.protocol import AbortStep
from nvres.wire.restarts import Fault, Hello
from nvres.wire.session import JobRef
from nvres_collector.control.collector import Collector
from nvres_collector.control.gates import Gates
from nvres_collector.control.state import Send
from nvres_tui.demo.simulated_ranks import Cluster, SimulatedRank


class GpuRank(SimulatedRank):
    def advance(self, now):
        rank = self.protocol
        while rank.is_aborting:
            step = rank.next_abort_step(
                on_gpu=True, is_saving=False, seconds_stuck=0, seconds_alone=0
            )
            if step is AbortStep.WAIT:
                return self.outbox.due()
            if step is AbortStep.CUT:
                break
            rank.gate_closed(1)
            self.outbox.add(rank.outgoing.pop())
        return super().advance(now)


class LargeJob:
    """The worst case: the collector decides after every single message."""

    def __init__(self, size, kind):
        self.core, cluster = Collector("c", 0, standalone=True), Cluster(size, 1)
        who = {"job": JobRef("key", "job"), "host": "h", "node": "n", "world_size": size, "pid": 1}
        self.ranks = {
            b"%d" % n: kind(Hello(**who, incarnation=n, initial_rank=n), cluster)
            for n in range(size)
        }
        hellos = [(peer, p) for peer, rank in self.ranks.items() for p in rank.tick(0)]
        self._exchange(hellos, 0, batch=size)

    def restart(self):
        """The core's CPU time, and the messages that it sent."""
        generation = self.ranks[b"0"].protocol.status.generation
        self.ranks[b"0"].outbox.add(Fault(generation, "exception", "injected"))
        (fault,) = self.ranks[b"0"].outbox.due()
        cost = self._exchange([(b"0", fault)], 3 + generation, batch=1)
        statuses = [rank.protocol.status for rank in self.ranks.values()]
        assert {(s.stage, s.generation) for s in statuses} == {("running", generation + 1)}
        return cost

    def _exchange(self, packets, now, batch):
        seconds, sent = 0.0, 0
        while packets:
            began, actions = time.thread_time(), []
            for first in range(0, len(packets), batch):
                for peer, packet in packets[first : first + batch]:
                    self.core.receive(peer, packet, now, may_control=True)
                actions += self.core.flush()
            seconds += time.thread_time() - began
            answers = [(peer, a.message) for a in actions if type(a) is Send for peer in a.peers]
            sent += len(answers)
            packets = [(peer, p) for peer, m in answers for p in self.ranks[peer].receive(m, now)]
        return seconds, sent


def test_each_gate_is_looked_at_a_few_times_and_each_rank_gets_one_more_order(monkeypatch):
    size, looks, honest = 1024, [], Gates.is_open
    monkeypatch.setattr(Gates, "is_open", lambda *gate: looks.append(1) or honest(*gate))
    _, on_cpus = LargeJob(size, SimulatedRank).restart()
    assert not looks
    _, on_gpus = LargeJob(size, GpuRank).restart()
    assert (on_gpus - on_cpus, len(looks) <= 5 * size) == (size, True)


if __name__ == "__main__":
    for size in (1024, 4096, 16384):
        for kind in (SimulatedRank, GpuRank):
            job = LargeJob(size, kind)
            seconds = sorted(job.restart()[0] for _ in range(5))[2]
            print(f"{size} of {kind.__name__}: median {seconds * 1e3:.0f} ms of CPU")
