"""No message may crash the core, grow it without bound or disturb another job.

`python -m tests.collector.control.test_bad_input FIRST LAST` fuzzes with more seeds.
"""

import sys

from msgspec.structs import replace

from nvres.wire import codec, limits
from nvres.wire.codec import Packet
from nvres.wire.nodes import NodeHello
from nvres.wire.operator import RestartRequest
from nvres.wire.restarts import Hello
from nvres.wire.session import Greeting, JobRef, Refused
from nvres.wire.telemetry import Health
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import Send
from tests.simulation.job import Job
from tests.simulation.world import World
from tests.support.messages import damaged, random_packet


class Fuzzer:
    """Sends anything at all on a few connections, but never under the bystander's name."""

    def __init__(self, world, bystander):
        self.world, self.chance, self.bystander = world, world.random, bystander
        self.peers = {world.connect(self): 0 for _ in range(4)}

    def arrive(self, peer, message):
        codec.decode_answer(codec.encode(message))

    def send(self):
        peer = self.chance.choice(list(self.peers))
        packet = self._plausible(peer, random_packet(self.chance))
        frame = codec.encode(packet)
        try:
            packet = codec.decode_packet(
                damaged(frame, self.chance) if self.chance.random() < 0.1 else frame
            )
        except codec.WireError:
            return
        self.world.to_collector(peer, packet)

    def _plausible(self, peer, packet):
        """Or hardly anything would get past the hello and the sequence numbers."""
        body, runs = packet.body, sorted(set(self.world.collector.runs) - {self.bystander})
        if self.peers[peer] == 0:
            while not isinstance(body, Hello | NodeHello):
                body = random_packet(self.chance).body
            self.peers[peer] = 1
            return Packet(replace(body, job=JobRef("fuzzed", body.job.name), run=""))
        if isinstance(body, Greeting):
            return replace(
                packet, body=replace(body, job=replace(body.job, key=body.job.key + "!"))
            )
        if hasattr(body, "run") and runs:
            body = replace(body, run=self.chance.choice(runs))
        return replace(
            packet, body=body, sequence=0 if self.chance.random() < 0.9 else packet.sequence
        )


def fuzz(seed):
    world = World(seed, monitored=True)
    job = Job(world, 2, 1)
    world.run(3)
    (bystander,) = world.collector.runs
    fuzzer = Fuzzer(world, bystander)
    for _ in range(300):
        fuzzer.send()
        world.run(world.random.choice([0.01, 0.01, 0.01, 0.3]))
    assert (world.state.lifecycle.generation, job.is_stepping(0)) == (0, True)


def test_random_messages_crash_nothing_and_leave_another_job_alone():
    for seed in range(60):
        fuzz(seed)


def hello(key, number=0):
    ref = JobRef(key, key)
    return Packet(
        Hello(job=ref, host="h", node="n", incarnation=number, initial_rank=0, world_size=1, pid=1)
    )


def refusals(core):
    sent = (action.message for action in core.flush() if isinstance(action, Send))
    return [message.reason for message in sent if isinstance(message, Refused)]


def test_jobs_and_checks_are_capped_and_a_connection_has_one_identity():
    core = Collector("c", 0, standalone=True)
    for number in range(limits.JOBS + 1):
        core.receive(b"%d" % number, hello(f"job{number}"), 0, may_control=True)
    core.receive(b"0", hello("job0", 1), 0, may_control=True)
    assert [reason[:28] for reason in refusals(core)] == [
        "the collector serves 256 job",
        "a connection speaks for one ",
    ]
    for number in range(1000):
        core.receive(b"0", Packet(Health(str(number), "pass")), 0, may_control=True)
    job = next(iter(core.runs.values())).job
    (presence,) = map(job.contact.of, job.members)
    assert len(presence.health) == limits.HEALTH_CHECKS


def test_a_view_only_key_can_neither_restart_nor_pose_as_a_rank():
    core = Collector("c", 0, standalone=True)
    core.receive(b"rank", hello("job"), 0, may_control=True)
    (run,) = core.runs
    for packet in (
        Packet(RestartRequest(run, "1", "me")),
        hello("other"),
        Packet(Health("x", "fail")),
    ):
        core.receive(b"rank", packet, 0, may_control=False)
    assert ["view-only" in reason for reason in refusals(core)] == [True] * 3
    assert core.refusals["view_only"] == 3


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            fuzz(seed)
        except Exception as error:
            raise RuntimeError(f"seed {seed}") from error
