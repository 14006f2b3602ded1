"""One job in a collector: its decided state, what was last heard from it, and its clock."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct, field

from nvres.wire.base import Symptom
from nvres.wire.codec import FromCollector
from nvres.wire.hangs import Departure, Standstill
from nvres.wire.locations import Location
from nvres.wire.restarts import GateClosed, Goodbye, Timeouts
from nvres.wire.telemetry import GpuReading, Health, Pulse
from nvres.wire.views import Event, EventKind, Finding
from nvres_collector.control.changes import ChangeLog, Decision
from nvres_collector.control.members import Member, Node
from nvres_collector.control.phases import PHASES, Phase, PhaseEvent
from nvres_collector.control.state import Action, JobState, SaveEvent, Send
from nvres_collector.control.status import Hang

RECENT_EVENTS = 500
_DEFAULT_TIMEOUTS = Timeouts()
_MISSED_PULSES = 3


class Clock:
    """The run's time. Silence counts only while the collector was there to hear."""

    def __init__(self, now: float, skew: float) -> None:
        self._skew = skew
        self.now = self._listening_since = now + skew

    def set(self, collector_time: float) -> None:
        self.now = collector_time + self._skew

    def since(self, moment: float) -> float:
        return self.now - max(moment, self._listening_since)

    def restart_timers(self) -> None:
        self._listening_since = self.now


class Presence(Struct, gc=False):
    """What was last heard from a process. It is no decision: a new collector hears it again."""

    heard: float
    peer: bytes | None = None
    back_at: float = 0
    """When it was last heard after having been out of reach."""
    backlog: int = 0
    """How many events it had posted when it said hello."""
    status_is_current: bool = False
    """Its status is its own latest word, and not a journal's or an old event's."""
    failed: tuple[int, int] = (0, 0)
    """The number of the last event whose decision raised, and how often it has."""
    pace: float = 0
    pulse: Pulse | None = None
    pulsed: float = 0
    recovering: bool = False
    atomic: bool = False
    saving: bool = False
    """It is in `atomic()`, and has said that this may take long."""
    busy_at: float = 0
    """When it was last saving, or getting on with a copy of its state."""
    copied: int = 0
    saved_in: int | None = None
    """The generation in which it saved the checkpoint that an operator's restart waits for."""
    has_kept_progress: bool = False
    closed: GateClosed | None = None
    ending_at: float | None = None
    """When its node was known to have the order to end it."""
    order: tuple[int, int] = (0, 0)
    """The term and the serial of the newest order that a node has."""
    gpu: GpuReading | None = None
    health: dict[str, Health] = field(default_factory=dict)
    health_events: int = 0
    findings: tuple[Finding, ...] | None = ()
    """Those that it was last sent. None if they may not have arrived."""
    stack: str | None = None
    stack_asked: float = 0
    standstill: Standstill | None = None
    standstill_at: float = -math.inf
    asked_at: float = -math.inf
    answered_at: float = -math.inf
    read_at: float = -math.inf
    """When it was asked for evidence, when that came, and when its agent was asked instead."""
    goodbye: Goodbye | None = None
    was_aborted: bool = False
    """By a library, while it waited for other ranks at `last_line`."""
    last_line: Location | None = None
    symptoms: tuple[Symptom, ...] = ()
    """The newest of each class."""

    @property
    def departure(self) -> Departure | None:
        return self.goodbye.departure if self.goodbye else None

    @property
    def moved_at(self) -> float:
        """When it last made progress, to within a pulse."""
        return self.pulsed - (self.pulse.still if self.pulse else 0)


class Contact:
    """Which of a job's processes can be reached, and how long each has been silent."""

    def __init__(self, state: JobState, clock: Clock, log: ChangeLog) -> None:
        self._state, self._clock, self._log = state, clock, log
        self._presences: dict[int | str, Presence] = {}
        """By a member's incarnation or a node's id."""
        self._heard = clock.now
        self.pace = 0.0
        """The least time between pulses that the collector asks for."""
        self.evidence_count = 0
        """How many stacks have come. While it stays the same, so does a hang's diagnosis."""
        self.protected_at = clock.now
        """When a rank was last seen inside `disable_hang_protection()`."""

    def of(self, sender: Member | Node) -> Presence:
        key = sender.incarnation if isinstance(sender, Member) else sender.id
        found = self._presences.get(key)
        if found is None:
            found = self._presences[key] = Presence(heard=self._clock.now)
        return found

    def forget(self, member: Member) -> None:
        self._log.put(self._presences, None, member.incarnation, None)

    def hear(self, sender: Member | Node) -> Presence:
        presence, now = self.of(sender), self._clock.now
        if now - presence.heard > _MISSED_PULSES:
            presence.back_at = now
            if now - self._heard > max(_MISSED_PULSES, self.pace):
                self._clock.restart_timers()  # The whole job was cut off, or suspended.
        presence.heard = self._heard = now
        return presence

    @property
    def reach_seconds(self) -> float:
        """The silence after which a process is out of reach."""
        policy = self._state.members.policy
        interval = policy.timeouts.heartbeat_interval if policy else 0
        return _MISSED_PULSES * max(interval, self.pace, 1.0)

    @property
    def all_are_silent(self) -> bool:
        """The job may be suspended or cut off, so no one part is to blame for its silence."""
        return self._clock.since(self._heard) >= self.reach_seconds

    def silence(self, sender: Member | Node) -> float:
        """A rank's counts from its node's return, since it may be about to reconnect too."""
        node = self._presences.get(sender.node) if isinstance(sender, Member) else None
        return self._clock.since(max(self.of(sender).heard, node.back_at if node else 0))

    def reaches(self, sender: Member | Node) -> bool:
        presence = self.of(sender)
        return presence.peer is not None and self._clock.since(presence.heard) < self.reach_seconds

    def survey(
        self, members: Iterable[Member]
    ) -> Iterator[tuple[Member, Presence, bool, Pulse | None]]:
        """`of`, `reaches` and `pulse` for many members, which is much cheaper at once."""
        generation, reach = self._state.lifecycle.generation, self.reach_seconds
        # Nobody has been silent for longer than the collector has listened.
        cutoff = -math.inf if self._clock.since(-math.inf) < reach else self._clock.now - reach
        for member in members:
            presence = self._presences.get(member.incarnation) or self.of(member)
            pulse = presence.pulse
            if pulse and pulse.generation != generation:
                pulse = None
            yield member, presence, presence.peer is not None and presence.heard > cutoff, pulse

    def reaches_node_of(self, member: Member) -> bool:
        node = self._state.nodes.by_id.get(member.node)
        return node is not None and self.reaches(node)

    def spare_nodes(self) -> list[Node]:
        return [node for node in self._state.nodes.with_role("spare") if self.reaches(node)]

    def pulse(self, member: Member) -> Pulse | None:
        """Its last pulse, if that is of the generation that runs now."""
        pulse = self.of(member).pulse
        return pulse if pulse and pulse.generation == self._state.lifecycle.generation else None

    def peers(self, members: Iterable[Member]) -> list[bytes]:
        return [peer for member in members if (peer := self.of(member).peer)]


class Job:
    """What every decision about a job is made from. It decides nothing itself."""

    def __init__(self, state: JobState, now: float, skew: float = 0) -> None:
        self.state, self.log = state, ChangeLog()
        state.attach(self.log)
        self.lifecycle, self.restarts = state.lifecycle, state.restarts
        self.members, self.nodes = state.members, state.nodes
        self.clock = Clock(now, skew)
        self.contact = Contact(state, self.clock, self.log)
        self.actions: list[Action] = []
        self.decision = Decision(self.log, self.actions, state.serials.advance)
        self.events: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self.hang: Hang | None = None
        self.step_seconds: float | None = None
        """The usual length of a step, as analysis last gave it."""

    @property
    def now(self) -> float:
        return self.clock.now

    @property
    def phase(self) -> Phase:
        return PHASES[self.lifecycle.phase]

    @property
    def seconds_in_phase(self) -> float:
        return self.clock.since(self.lifecycle.phase_began)

    @property
    def generation(self) -> int:
        return self.lifecycle.generation

    @property
    def timeouts(self) -> Timeouts:
        return self.members.policy.timeouts if self.members.policy else _DEFAULT_TIMEOUTS

    def why_no_new_processes(self) -> str | None:
        """None if nvres-run, `nvres exec` or Ray can start all of the ranks again."""
        starter, command = self.nodes.starter, self.nodes.command
        if self.nodes.launcher:
            return None
        if starter is None:
            return (
                "the job cannot restart itself; start it with `nvres exec --` or with nvres-run, "
                "or wrap its training function in nvres.inprocess.Wrapper"
            )
        if any(member.starter != starter.id for member in self.members):
            return (
                "no one `nvres exec` has started all of its ranks; put it before the whole "
                "command, as in `nvres exec -- srun ...`, or launch each node with nvres-run"
            )
        return (command and command.why_no_rerun) or None

    def fire(self, event: PhaseEvent) -> None:
        self.lifecycle.fire(event, self.now)
        self.log.undo.append((setattr, self, "hang", self.hang))
        self.hang = None

    def send(self, peers: Sequence[bytes], message: FromCollector) -> None:
        self.actions.append(Send(peers, message))

    def record(self, kind: EventKind, text: str, ranks: Iterable[int] = (), **more: Any) -> None:
        """Puts an event on the timeline. `more` holds further fields of `Event`."""
        number = self.state.timeline.next_number(self.events[-1].number if self.events else 0)
        fields = {"time": self.now, "generation": self.generation, **more}
        event = Event(number=number, kind=kind, text=text, ranks=tuple(ranks), **fields)
        self.events.append(event)
        self.log.undo.append((self.events.pop,))
        self.actions.append(SaveEvent(self.state.run, event))
