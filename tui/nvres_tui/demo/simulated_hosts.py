"""A simulated host: an agent and its ranks, whose pulses it merges. It has no socket."""

import os
import secrets
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec.structs import replace

from nvres.wire import batches, codec, merged
from nvres.wire.codec import FromCollector, Packet
from nvres.wire.nodes import NodeHello, NodePulse
from nvres.wire.restarts import Hello
from nvres.wire.session import JobRef
from nvres_tui.demo.simulated_ranks import GPUS_PER_HOST, Cluster, SimulatedProcess, SimulatedRank

Packets = list[tuple[bytes, Packet]]
"""Each with the id of its sender's link."""
_MODELS = 61
"""Hosts that are this far apart report the same numbers, which one core could not invent anew."""
_QUIET_SECONDS = 10.0
"""As a real link does, a process asks for an answer when it has had none for this long."""


class SimulatedHost:
    def __init__(self, job: JobRef, ranks: Sequence[int], cluster: Cluster) -> None:
        self._job, self._cluster, self._name = job, cluster, cluster.host(ranks[0])
        ids = sorted(batches.new_link_id() for _ in ranks)
        self.ranks = {id: self._new_rank(rank) for id, rank in zip(ids, ranks, strict=True)}
        self._model = _model_for(cluster, ranks[0])
        self._agent_id = batches.new_link_id()
        self._agent: SimulatedProcess | None = None
        self._steps = 0
        self._pulse_at = self._ranks_ask_at = self._agent_asks_at = 0.0
        self._look_at_ranks()

    def tick(self, now: float) -> list[batches.Entry]:
        """To be called once a second."""
        if not self._are_welcomed:
            unknown = (each for each in self.ranks.items() if not each[1].is_welcomed)
            return self.merge([(id, packet) for id, rank in unknown for packet in rank.tick(now)])
        if now < self._pulse_at:
            return []
        self._pulse_at = now + self._first.pace - 0.5
        new = None
        if self._are_running:
            new = range(self._steps, self._cluster.steps(now))
            self._steps = new.stop
        entries = [(self._senders, self._pulses(new, now)), *self._agents_pulse(now)]
        if new and self._first.protocol.is_save_wanted(self._generation):
            ranks = self.ranks.items()
            entries += self.merge([(id, p) for id, rank in ranks for p in rank.save_if_wanted(new)])
        return entries

    def receive(self, receivers: Iterable[bytes], message: FromCollector, now: float) -> Packets:
        """Passes over receivers that are of another host."""
        answers: Packets = []
        for id in receivers:
            if rank := self.ranks.get(id):
                self._ranks_ask_at = now + _QUIET_SECONDS
                answers += [(id, packet) for packet in rank.receive(message, now)]
            elif id == self._agent_id and self._agent:
                self._agent_asks_at = now + _QUIET_SECONDS
                answers += [(id, packet) for packet in self._agent.receive(message, now)]
        return answers

    def finish(self, now: float) -> Packets:
        return [(id, packet) for id, rank in self.ranks.items() for packet in rank.finish(now)]

    def merge(self, packets: Packets) -> list[batches.Entry]:
        """For what the ranks have said in one go, after which they may stand otherwise."""
        self._look_at_ranks()
        return list(batches.merge_alike(packets)) if packets else []

    def _new_rank(self, rank: int) -> SimulatedRank:
        hello = Hello(
            job=self._job,
            host=self._name,
            node=self._name,
            incarnation=secrets.randbits(52),
            initial_rank=rank,
            world_size=self._cluster.size,
            pid=os.getpid(),
        )
        return SimulatedRank(hello, self._cluster)

    def _look_at_ranks(self) -> None:
        """Sums up what the pulses will say, so that those take no time for each rank."""
        self.ranks = {id: rank for id, rank in self.ranks.items() if not rank.is_gone}
        if not (ranks := list(self.ranks.values())):
            return
        self._first, self._senders = ranks[0], b"".join(self.ranks)
        self._numbers = tuple(rank.initial_rank for rank in ranks)
        self._generation = self._first.protocol.status.generation
        self._are_welcomed = all(rank.is_welcomed for rank in ranks)
        self._are_running = all(rank.is_running for rank in ranks)
        self._wants_ack = any(rank.outbox for rank in ranks)
        self._order = min((rank.outbox.term, rank.outbox.order) for rank in ranks)
        if not self._are_running:
            self._steps = 0

    def _pulses(self, new: range | None, now: float) -> merged.Merged:
        cluster, like = self._cluster, self._numbers
        if len(like) == GPUS_PER_HOST and cluster.are_healthy(like + self._model):
            like = self._model
        pulses = _invent(cluster, like, self._generation, new, cluster.still(now))
        term, order = self._order
        wants_ack = self._wants_ack or now >= self._ranks_ask_at
        return replace(pulses, term=term, order=order, wants_ack=wants_ack)

    def _agents_pulse(self, now: float) -> list[batches.Entry]:
        if self._agent is None:
            run, name = self._first.hello.run, self._name
            self._agent = SimulatedProcess(NodeHello(job=self._job, host=name, node=name, run=run))
        agent = self._agent
        if agent.is_welcomed and now >= self._agent_asks_at:
            return [(self._agent_id, codec.encode(agent.outbox.wrap_as_question(NodePulse())))]
        return [(self._agent_id, codec.encode(packet)) for packet in agent.tick(now)]


def _model_for(cluster: Cluster, first: int) -> tuple[int, ...]:
    """The ranks of the first host in the same stage that reports the same numbers."""
    stage_begins = cluster.first_of_stage(first)
    start = stage_begins + (first - stage_begins) % (_MODELS * GPUS_PER_HOST)
    if cluster.stage(first) != cluster.stage(first + GPUS_PER_HOST - 1):
        start = first
    return tuple(range(start, start + GPUS_PER_HOST))


@lru_cache(maxsize=32 * _MODELS)
def _invent(
    cluster: Cluster, ranks: tuple[int, ...], generation: int, new: range | None, still: float
) -> merged.Merged:
    return merged.merge([Packet(cluster.pulse(rank, generation, new, still)) for rank in ranks])
