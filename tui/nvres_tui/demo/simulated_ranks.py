"""Ranks that follow the real restart protocol and report invented numbers. They have no socket."""

import bisect
import math
import random
import resource

from msgspec.structs import replace

from nvres.link.outbox import Outbox
from nvres.rank import protocol
from nvres.wire import limits
from nvres.wire.codec import FromCollector, Packet
from nvres.wire.errors import NvresError, UsageError
from nvres.wire.nodes import NodeHello, NodeOrder, NodePulse
from nvres.wire.restarts import (
    Goodbye,
    Hello,
    Numbering,
    Order,
    Placement,
    Policy,
    Roster,
    Saved,
    StoreAddress,
)
from nvres.wire.session import Ack, HelloWanted, Notice, NoticeSeen, Refused, Welcome
from nvres.wire.telemetry import (
    GpuReading,
    PackedGpuReading,
    Pulse,
    SectionKind,
    Stack,
    StackWanted,
    Step,
    Timings,
)

MOST_RANKS = limits.RANKS
GPUS_PER_HOST = 8
CHECKPOINT_EVERY = 10
_SECTIONS: tuple[tuple[str, SectionKind], ...] = (
    ("data", "input"),
    ("forward", "work"),
    ("backward", "work"),
    ("optimizer", "work"),
    ("collectives", "wait"),
)
_DATA, _COMPUTE = 0.02, (0.27, 0.54, 0.07)
"""Shares of a healthy step. The rest is spent in collectives."""
_FULL_MHZ, _THROTTLED_MHZ = 1980, 1320
_GIB = 2**30
_STORE = StoreAddress("simulated", 1)
"""The protocol needs a store to be offered. Nothing connects to this one."""
_POLICY = Policy(may_shrink=True)
_HELLO_SECONDS = 20.0
_OTHER_DESCRIPTORS = 256


def reserve_descriptors(ranks: int) -> int:
    """Raises this process's limit for a connection a host. Returns how many it can have."""
    if not 1 <= ranks <= MOST_RANKS:
        raise UsageError(f"cannot simulate {ranks} ranks; choose from 1 to {MOST_RANKS}")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    connections = max(1, min(math.ceil(ranks / GPUS_PER_HOST), (hard - _OTHER_DESCRIPTORS) // 2))
    needed = min(2 * connections + _OTHER_DESCRIPTORS, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))
    return connections


class Cluster:
    """Invents the numbers: hosts of 8 GPUs, a pipeline, and one GPU that overheats.

    All ranks step together, at the pace of the slowest. A rank here is an initial rank.
    """

    def __init__(self, size: int, healthy_step_seconds: float = 0.5) -> None:
        self.size = size
        self.straggler = size * 5 // 8 if size > 1 else None
        self.seconds_to_finish = 5 + size / 2_500
        """The most that a collector takes to hear all ranks' goodbyes."""
        self.generation: int | None = None
        self.step_seconds = self._healthy_step = healthy_step_seconds
        self._stages = 4 if size >= 4 * GPUS_PER_HOST else 1
        self._began = 0.0
        self._first_number = 0
        self._random = random.Random(0)
        self._throttled = self.straggler is not None
        self.hung: int | None = None
        self._hung_at = math.inf

    def host(self, rank: int) -> str:
        return f"sim{rank // GPUS_PER_HOST:04}"

    def stage(self, rank: int) -> int:
        return rank * self._stages // self.size

    def first_of_stage(self, rank: int) -> int:
        return math.ceil(self.stage(rank) * self.size / self._stages)

    def are_healthy(self, ranks: tuple[int, ...]) -> bool:
        return self.straggler not in ranks and self.hung not in ranks

    def hang(self, rank: int, now: float) -> None:
        """Until the next generation, the others wait for this rank in a collective."""
        self.hung, self._hung_at = rank, now

    def still(self, now: float) -> float:
        """For how many whole seconds the job has hung."""
        return max(0.0, now - self._hung_at) // 1

    def lose(self, rank: int) -> None:
        self._throttled &= rank != self.straggler

    def begin(self, generation: int, now: float) -> None:
        """Start a generation, from the last checkpoint."""
        if self.generation is not None:
            done = self.number(self.steps(now))
            self._first_number = done - done % CHECKPOINT_EVERY
        self.generation, self._began = generation, now
        self.hung, self._hung_at = None, math.inf
        slowdown = _FULL_MHZ / _THROTTLED_MHZ if self._throttled else 1
        self.step_seconds = self._healthy_step * (1 + sum(_COMPUTE) * (slowdown - 1))

    def steps(self, now: float) -> int:
        """The steps finished in this generation."""
        return int((min(now, self._hung_at) - self._began) / self.step_seconds)

    def number(self, steps: int) -> int:
        """The job's own step count after so many steps of this generation."""
        return self._first_number + steps

    def pulse(self, rank: int, generation: int, new: range | None, still: float) -> Pulse:
        """`new` are the steps since the last one. None if the rank is not running."""
        pulse = Pulse(generation, gpu=PackedGpuReading.of(self.gpu(rank)))
        if new is None or new.stop == 0:
            return pulse
        waits = bool(still) and rank != self.hung
        return replace(
            pulse,
            step=self.number(new.stop),
            collectives={"0": new.stop + waits},
            still=still,
            idle=still,
            in_collective=waits,
            first_step=self.step_seconds,
            timings=self.timings(rank, new),
        )

    def timings(self, rank: int, indices: range) -> Timings | None:
        kept = indices[-limits.STEPS_PER_BATCH :]
        if not kept:
            return None
        return Timings(
            _SECTIONS,
            tuple(self._step(rank, index) for index in kept),
            group=f"stage {self.stage(rank)}" if self._stages > 1 else None,
            dropped=len(indices) - len(kept),
        )

    def gpu(self, rank: int) -> GpuReading:
        hot, jitter = rank == self.straggler, self._random.random()
        return GpuReading(
            uuid=f"GPU-simulated-{rank}",
            name="simulated GPU",
            index=rank % GPUS_PER_HOST,
            utilization=0.95 + 0.05 * jitter,
            memory_used=(60 + rank % 3) * _GIB,
            memory_total=80 * _GIB,
            sm_clock_mhz=_THROTTLED_MHZ if hot else _FULL_MHZ,
            max_sm_clock_mhz=_FULL_MHZ,
            temperature_c=round((88 if hot else 58 + rank * 7 % 11) + 2 * jitter),
            power_w=(430 if hot else 600) + 50 * jitter,
            power_limit_w=700,
            throttle_reasons=("thermal slowdown",) if hot else (),
            uncorrected_ecc_errors=0,
        )

    def _step(self, rank: int, index: int) -> Step:
        noise, number = self._random.random, self.number(index + 1)
        scale = self._healthy_step * (_FULL_MHZ / _THROTTLED_MHZ if rank == self.straggler else 1)
        busy = [self._healthy_step * _DATA * (0.9 + 0.2 * noise())]
        busy += [scale * share * (0.985 + 0.03 * noise()) for share in _COMPUTE]
        seconds = (*busy, self.step_seconds - sum(busy))
        return Step(
            index,
            seconds,
            wall=self.step_seconds,
            number=number,
            loss=2 + 9 / (1 + number / 40) ** 0.5 + 0.05 * noise(),
            gpu_seconds=(0.0, *seconds[1:]),
            gpu_wall=self.step_seconds,
        )


class SimulatedProcess:
    """What a rank and an agent do alike. Its methods return packets to send."""

    def __init__(self, hello: Hello | NodeHello) -> None:
        self.hello, self.outbox = hello, Outbox()
        self.is_welcomed = False
        self.pace = self._due = 0.0

    def tick(self, now: float) -> list[Packet]:
        """To be called once a second."""
        if now < self._due:
            return []
        self._due = now + (self.pace - 0.5 if self.is_welcomed else _HELLO_SECONDS)
        return self._pulse(now) if self.is_welcomed else [self.outbox.wrap(self.hello)]

    def receive(self, message: FromCollector, now: float) -> list[Packet]:
        match message:
            case Ack():
                self.outbox.acknowledge(message.seen)
                self.pace = message.pace
            case NodeOrder():
                self.outbox.is_news(message)
            case Welcome():
                self.hello = replace(self.hello, run=message.run)
                self.is_welcomed, self._due = True, 0.0
                self.outbox.rewind()
            case HelloWanted():
                self.is_welcomed, self._due = False, 0.0
            case StackWanted():
                return [self.outbox.wrap(Stack("A simulated rank has no stack."))]
            case Notice():
                return [self.outbox.wrap(NoticeSeen(message))]
            case Refused(retry=False):
                raise NvresError(f"the collector refused a simulated process: {message.reason}")
        return []

    def _pulse(self, now: float) -> list[Packet]:
        return [self.outbox.wrap(NodePulse())]


class SimulatedRank(SimulatedProcess):
    """A rank inside a `Wrapper` that closes gaps in order."""

    def __init__(self, hello: Hello, cluster: Cluster) -> None:
        super().__init__(hello)
        self.initial_rank, self._cluster = hello.initial_rank, cluster
        self.protocol = protocol.RankProtocol()
        self._steps = 0
        self._said_goodbye = False
        self.protocol.entered(_POLICY, 0, keeps_placement=True)

    @property
    def is_gone(self) -> bool:
        return self._said_goodbye and not self.outbox

    @property
    def is_running(self) -> bool:
        status = self.protocol.status
        return status.stage == "running" and status.generation == self._cluster.generation

    def _pulse(self, now: float) -> list[Packet]:
        cluster, new = self._cluster, None
        if self.is_running:
            new = range(self._steps, cluster.steps(now))
            self._steps = new.stop
        generation = self.protocol.status.generation
        pulse = cluster.pulse(self.initial_rank, generation, new, cluster.still(now))
        return [self.outbox.wrap(pulse), *self.save_if_wanted(new or range(0))]

    def save_if_wanted(self, steps: range) -> list[Packet]:
        generation = self.protocol.status.generation
        has_saved = any((index + 1) % CHECKPOINT_EVERY == 0 for index in steps)
        if has_saved and self.protocol.is_save_wanted(generation):
            self.outbox.add(Saved(generation))
        return self.outbox.due()

    def receive(self, message: FromCollector, now: float) -> list[Packet]:
        if type(message) is Order and self.outbox.is_news(message):
            self.protocol.receive(message)
            return self.advance(now)
        packets = super().receive(message, now)
        if type(message) is Welcome:
            self.protocol.welcomed()
            return self.advance(now)
        return packets

    def finish(self, now: float) -> list[Packet]:
        """Return from the function, or exit with 0 if the function is not running."""
        if self.protocol.status.stage == "running":
            self.protocol.returned()
        else:
            self.protocol.leaving()
        return self.advance(now)

    def advance(self, now: float) -> list[Packet]:
        """Carry out the protocol's actions until it has to wait. They take no time here."""
        rank, is_over = self.protocol, False
        while not (self._said_goodbye or is_over) and (action := rank.next_action()):
            self._carry_out(action, now)
            is_over = rank.status.stage in ("outside", "left")
        while rank.outgoing:
            self.outbox.add(rank.outgoing.pop(0))
        if not is_over:
            return self.outbox.due()
        self._said_goodbye = True
        self._cluster.lose(self.initial_rank)
        self.outbox.add(Goodbye())
        # The collector acknowledges events in answer to a pulse.
        return [*self.outbox.due(), self.outbox.wrap(Pulse(rank.status.generation))]

    def _carry_out(self, action: protocol.Action, now: float) -> None:
        rank = self.protocol
        match action:
            case protocol.GetReady():
                rank.ready(action, (), _STORE if action.needs_store else None)
            case protocol.Assign():
                rank.placed(action, _close_gaps(action.roster, action.rank))
            case protocol.RunFunction():
                if self._cluster.generation != action.generation:
                    self._cluster.begin(action.generation, now)
                self._steps = 0
                rank.started(action)
            case protocol.AwaitAbort():
                rank.aborted()
            case protocol.Recover():
                rank.recovered()
            case protocol.Finish():
                rank.finished()
            case protocol.Leave():
                rank.leaving(is_dismissed=True)


def _close_gaps(roster: Roster, rank: int) -> Placement | Numbering:
    gaps = roster.terminated
    size = roster.world_size - len(gaps)
    if not roster.for_all:
        number = rank - bisect.bisect(gaps, rank)
        return Placement(number, size, number, size)
    lost, numbers = set(gaps), iter(range(size))
    ranks = tuple(None if old in lost else next(numbers) for old in range(roster.world_size))
    return Numbering(roster.number, ranks, size)
