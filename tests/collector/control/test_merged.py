"""A merged message has the same effect as its parts, and costs one message to a host."""

import random
from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from nvres.wire import batches, codec, merged
from nvres.wire.codec import Packet
from nvres.wire.restarts import Fault, GateClosed, Order, RankStatus
from nvres.wire.session import Ack, HelloWanted, JobRef, Refused
from nvres.wire.telemetry import Pulse, StepRange
from nvres_collector.control import reporting
from nvres_collector.control.collector import Collector
from nvres_collector.control.hosts import HostHandler
from nvres_collector.control.job import Contact
from nvres_collector.control.state import JobState, SaveState, Send, StateEncoder
from nvres_tui.demo.simulated_hosts import SimulatedHost
from nvres_tui.demo.simulated_ranks import GPUS_PER_HOST, Cluster
from tests.simulation.schedules import play
from tests.support.messages import damaged, value_of

IDS = sorted(batches.new_link_id() for _ in range(4))


class MergingJob:
    """Simulated hosts and a collector. A twin of that gets each rank's packets by themselves."""

    def __init__(self, hosts):
        self.cluster, self.now = Cluster(hosts * GPUS_PER_HOST, 0.5), 0.0
        self.hosts = [
            SimulatedHost(JobRef("key", "job"), range(first, first + GPUS_PER_HOST), self.cluster)
            for first in range(0, self.cluster.size, GPUS_PER_HOST)
        ]
        self.core, self.twin = (Collector("c", 0, standalone=True) for _ in range(2))
        self.sent, self.received, self.journal = [], [], []
        self._encoder = StateEncoder()
        self.run(4)

    @property
    def job(self):
        (run,) = self.core.runs.values()
        return run.job

    def run(self, seconds, silent=()):
        for _ in range(seconds):
            self.now += 1
            self.exchange([e for h in self.hosts if h not in silent for e in h.tick(self.now)])
            for core in (self.core, self.twin):
                core.tick(self.now)
            self.exchange([])

    def fail(self, host, ends=None):
        link_id, rank = next(iter(host.ranks.items()))
        rank.outbox.add(Fault(rank.protocol.status.generation, "exception", "Boom", ends=ends))
        self.sent, self.received = [], []
        self.exchange(host.merge([(link_id, packet) for packet in rank.outbox.due()]))

    def exchange(self, entries):
        while True:
            for batch in batches.pack_within_limits(entries):
                for entry in batches.unpack_batch(batch):
                    self._receive(*entry)
            entries, sends = [], self._flush()
            for host in self.hosts:
                answers = [p for s in sends for p in host.receive(s.peers, s.message, self.now)]
                entries += host.merge(answers)
            if not entries:
                return

    def _receive(self, peers, frame):
        self.received.append(frame)
        if isinstance(frame, bytes):
            parts = [(peers, codec.decode_packet(frame))]
            self.core.receive(*parts[0], self.now, may_control=True)
        else:
            parts = merged.split(merged.ids_in(peers), frame)
            self.core.receive_merged(peers, frame, self.now, may_control=True)
        for part in parts:
            self.twin.receive(*part, self.now, may_control=True)

    def _flush(self):
        actions, _ = self.core.flush(), self.twin.flush()
        for save in (action for action in actions if type(action) is SaveState):
            entry, is_whole = self._encoder.encode(save)
            self.journal = [entry] if is_whole else [*self.journal, entry]
            assert JobState.restore(self.journal) == save.state
        for run, twin in zip(self.core.runs.values(), self.twin.runs.values(), strict=True):
            assert run.job.state == twin.job.state
            assert heard_in(run.job) == heard_in(twin.job)
        sends = [action for action in actions if type(action) is Send]
        self.sent += sends
        return sends


def heard_in(job):
    status = reporting.status(job)
    pulses = [
        r.pulse and msgspec.structs.astuple(replace(r.pulse, timings=None)) for r in status.ranks
    ]
    return status.hang, pulses, [replace(rank, pulse=None) for rank in status.ranks]


def test_a_restart_is_one_answer_from_each_host_between_two_orders_to_all():
    job = MergingJob(hosts=6)
    job.fail(job.hosts[2])
    orders = [
        (send.message.action, len(send.peers)) for send in job.sent if type(send.message) is Order
    ]
    assert orders == [("gather", 48), ("run", 48)]
    assert {type(send.message).__name__ for send in job.sent} == {"Order", "Notice"}
    # Rank 0's answer differs from its neighbours' by its store.
    assert Counter(map(type, job.received))[merged.MergedEvents] == 6 + 1
    job.sent = []
    job.run(1)
    acks = [send.peers for send in job.sent if type(send.message) is Ack]
    assert sum(map(len, acks)) == 48 and len(acks) <= 6 + 1


def test_new_numbers_a_silent_host_and_a_hang_come_out_as_without_merging():
    job = MergingJob(hosts=4)
    job.fail(job.hosts[1], ends="rank")
    job.run(3)
    assert (job.job.generation, job.job.members.active_world_size) == (1, 31)
    job.run(4, silent=job.hosts[3:])
    unreached = [
        r.initial_rank for r in reporting.status(job.job).ranks if not (r.reachable or r.out)
    ]
    assert unreached == list(range(24, 32))
    job.cluster.hang(5, job.now)
    job.run(7)
    assert job.job.hang.culprits == (5,)


def test_routine_pulses_are_not_decoded(monkeypatch):
    job, parsed = MergingJob(hosts=2), []
    monkeypatch.setattr(reporting, "LARGE", 8)
    entries = [entry for host in job.hosts for entry in host.tick(job.now + 1)]
    monkeypatch.setattr(codec, "parse", lambda *arguments: parsed.append(arguments))
    for peers, frame in entries[::2]:
        job.core.receive_merged(peers, frame, job.now + 1, may_control=True)
    job.core.tick(job.now + 1)
    job.core.flush()
    assert job.job.contact.furthest_step() == job.cluster.steps(job.now + 1)
    assert parsed == []


@pytest.mark.parametrize("may_control", [True, False])
def test_strangers_are_asked_to_say_hello_and_a_viewer_is_refused(may_control):
    core = Collector("c", 0, standalone=True)
    pulses = merged.merge([Packet(Pulse(0))] * 2)
    core.receive_merged(b"".join(IDS[:2]), pulses, 0, may_control=may_control)
    answers = [type(send.message) for send in core.flush()]
    assert answers == ([HelloWanted] * 2 if may_control else [Refused])


def test_damaged_merged_messages_raise_nothing():
    job, chance = MergingJob(hosts=1), random.Random(0)
    (host,) = job.hosts
    pulses = batches.pack(host.tick(job.now + 1)[:1])
    job.fail(host)
    answers = [frame for frame in job.received if type(frame) is merged.MergedEvents]
    frames = [pulses, batches.pack([(b"".join(host.ranks), answers[-1])])]
    taken = 0
    for _ in range(1000):
        try:
            entries = batches.unpack_batch(damaged(chance.choice(frames), chance))
        except codec.WireError:
            continue
        for peers, frame in entries:
            job.core.receive_merged(peers, frame, job.now, may_control=True)
            taken += 1
        job.core.flush()
        reporting.status(job.job)
    assert taken > 50


def test_merging_keeps_each_ranks_packets_and_their_order():
    chance, pulse = random.Random(0), msgspec.inspect.type_info(Pulse)
    for _ in range(200):
        said = []
        for sequence in range(1, 12):
            any_pulse = replace(value_of(pulse, chance), generation=sequence // 6, timings=None)
            kinds = [
                Packet(replace(any_pulse, steps=StepRange(0, 0, sequence))),
                Packet(RankStatus("ready", sequence // 6), sequence, sequence - 1, sequence),
                Packet(GateClosed(0), sequence, 0, sequence),
                Packet(Fault(0, "hang", ""), sequence, 0, sequence),
            ]
            said.append((chance.choice(IDS), chance.choice(kinds)))
        heard = []
        for ids, frame in batches.unpack_batch(batches.pack(list(batches.merge_alike(said)))):
            is_single = isinstance(frame, bytes)
            heard += (
                [(ids, codec.decode_packet(frame))]
                if is_single
                else merged.split(merged.ids_in(ids), frame)
            )
        assert sorted(heard, key=lambda each: each[0]) == sorted(said, key=lambda each: each[0])


def test_schedules_end_alike_if_all_that_can_be_is_merged(monkeypatch):
    def outcomes():
        states.clear()
        endings = [play(seed) for seed in range(50)]
        saved = (msgspec.msgpack.decode(state, type=JobState) for state in states)
        return endings, [s.before_silence() if s.lifecycle.before_silence else s for s in saved]

    def flush(core):
        actions = honest_flush(core)
        states.extend(msgspec.msgpack.encode(a.state) for a in actions if type(a) is SaveState)
        return actions

    def receive(core, peer, packet, now, *, may_control):
        if splitting or merged.likeness(packet) is None:
            return honest_receive(core, peer, packet, now, may_control=may_control)
        splitting.append(True)
        try:
            return core.receive_merged(peer, merged.merge([packet]), now, may_control=may_control)
        finally:
            splitting.clear()

    states, splitting, whole = [], [], []
    honest_flush, honest_receive, on_ready = (
        Collector.flush,
        Collector.receive,
        HostHandler._on_ready,
    )
    monkeypatch.setattr(Collector, "flush", flush)
    monkeypatch.setattr(Contact, "inspection_seconds", 0)  # No answer to a pulse is put off.
    apart = outcomes()
    monkeypatch.setattr(Collector, "receive", receive)
    monkeypatch.setattr(HostHandler, "_on_ready", lambda *all: whole.append(on_ready(*all)))
    assert outcomes() == apart
    assert len(whole) > 100


def test_old_pulses_that_pile_up_are_answered_once_and_a_lost_order_is_repeated(monkeypatch):
    job = MergingJob(hosts=1)
    monkeypatch.setattr(Contact, "inspection_seconds", 4)
    peers, pulses = job.hosts[0].tick(job.now + 1)[0]
    stale, answers = replace(pulses, order=0, wants_ack=True), Counter()
    for _ in range(3):
        job.core.receive_merged(peers, stale, job.now + 5, may_control=True)
        sends = (action for action in job.core.flush() if type(action) is Send)
        answers.update((type(send.message), peer) for send in sends for peer in send.peers)
    assert answers == {(kind, peer): 1 for kind in (Ack, Order) for peer in merged.ids_in(peers)}


@pytest.mark.parametrize(("inspection", "is_found"), [(4, True), (0, False)])
def test_a_large_jobs_own_slow_inspection_does_not_hide_a_hang(monkeypatch, inspection, is_found):
    job = MergingJob(hosts=1)
    monkeypatch.setattr(Contact, "inspection_seconds", inspection)
    job.cluster.hang(1, job.now)
    for _ in range(4):
        job.now += 2  # So long the collector hears nothing.
        job.run(5)
    assert (job.job.hang is not None) == is_found
