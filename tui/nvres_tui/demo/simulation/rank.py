"""One simulated rank's side of the protocol, as if it were inside a `Wrapper`. It has no socket."""

import bisect

from msgspec.structs import replace

from nvres.wire.codec import FromCollector, FromRank, Packet
from nvres.wire.errors import NvresError
from nvres.wire.restarts import (
    Goodbye,
    Hello,
    Order,
    Placement,
    Policy,
    RankStatus,
    Saved,
    StoreAddress,
)
from nvres.wire.session import Ack, HelloWanted, Refused, Welcome
from nvres.wire.telemetry import Pulse, Stack, StackWanted
from nvres_tui.demo.simulation.cluster import CHECKPOINT_EVERY, Cluster

_STORE = StoreAddress("simulated", 1)
"""The protocol needs one to be offered. Nothing connects to it."""
_HELLO_SECONDS = 5.0


class SimulatedRank:
    """Its methods return the packets to send."""

    def __init__(self, hello: Hello, cluster: Cluster) -> None:
        self._hello, self._cluster = hello, cluster
        self._standing = RankStatus("ready", policy=Policy(may_shrink=True))
        self._order = Order(0, 0, "carry_on")
        self._unacked: list[FromRank] = [self._standing]
        self._acked = self._steps = 0
        self._due = self._pace = 0.0
        self._welcomed = self._leaving = False

    @property
    def is_gone(self) -> bool:
        return self._leaving and not self._unacked

    def tick(self, now: float) -> list[Packet]:
        """To be called once a second."""
        if now < self._due:
            return []
        self._due = now + (self._pace - 0.5 if self._welcomed else _HELLO_SECONDS)
        if not self._welcomed:
            return [self._packet(self._hello)]
        cluster, generation = self._cluster, self._standing.generation
        pulse = Pulse(generation, gpu=cluster.gpu(self._hello.initial_rank))
        if self._standing.stage != "running" or generation != cluster.generation:
            return [self._packet(pulse)]
        new = range(self._steps, cluster.steps(now))
        self._steps = new.stop
        if new.stop:
            pulse = replace(
                pulse,
                step=cluster.number(new.stop),
                first_step=cluster.step_seconds,
                timings=cluster.timings(self._hello.initial_rank, new),
            )
        saved = self._order.save and any((index + 1) % CHECKPOINT_EVERY == 0 for index in new)
        return [self._packet(pulse), *(self._post(Saved(generation)) if saved else ())]

    def receive(self, message: FromCollector, now: float) -> list[Packet]:
        match message:
            case Ack():
                del self._unacked[: max(0, message.seen - self._acked)]
                self._acked, self._pace = max(self._acked, message.seen), message.pace
            case Order() if (message.term, message.serial) > (self._order.term, self._order.serial):
                self._order = message
                return self._obey(message, now)
            case Welcome():
                self._hello = replace(self._hello, run=message.run)
                self._welcomed, self._due = True, 0.0
                return [self._packet(e, n) for n, e in enumerate(self._unacked, self._acked + 1)]
            case HelloWanted():
                self._welcomed, self._due = False, 0.0
            case StackWanted():
                return [self._packet(Stack("A simulated rank has no stack."))]
            case Refused(retry=False):
                raise NvresError(f"the collector refused a simulated rank: {message.reason}")
        return []

    def finish(self) -> list[Packet]:
        """Return from the function."""
        running = self._standing.stage == "running"
        return self._stand(stage="returned") if running else self._leave()

    def _obey(self, order: Order, now: float) -> list[Packet]:
        if order.action in ("leave", "stop") or self._standing.stage == "returned":
            self._cluster.lose(self._hello.initial_rank)
            return self._leave()
        if order.action == "gather":
            return self._stand(stage="ready", generation=order.generation)
        if order.action == "assign" and order.roster and order.rank is not None:
            gaps = order.roster.terminated
            rank, size = order.rank - bisect.bisect(gaps, order.rank), order.roster.world_size
            return self._stand(
                stage="ready",
                generation=order.generation,
                roster=order.roster.number,
                placement=Placement(rank, size - len(gaps), rank, size - len(gaps)),
                store=_STORE if rank == 0 else None,
            )
        if order.action == "run" and self._standing.stage == "ready":
            if self._cluster.generation != order.generation:
                self._cluster.begin(order.generation, now)
            self._steps = 0
            self._standing = replace(self._standing, stage="running", generation=order.generation)
        return []

    def _leave(self) -> list[Packet]:
        if self._leaving:
            return []
        self._leaving = True
        # A pulse is what gets an acknowledgement.
        packets = [*self._stand(stage="outside"), *self._post(Goodbye())]
        return [*packets, self._packet(Pulse(self._standing.generation))]

    def _stand(self, **changes: object) -> list[Packet]:
        before, self._standing = self._standing, replace(self._standing, **changes)
        return [] if self._standing == before else self._post(self._standing)

    def _post(self, event: FromRank) -> list[Packet]:
        self._unacked.append(event)
        return [self._packet(event, self._acked + len(self._unacked))]

    def _packet(self, body: FromRank, sequence: int = 0) -> Packet:
        sent = self._acked + len(self._unacked)
        return Packet(body, sequence, self._acked, sent, self._order.serial, self._order.term)
