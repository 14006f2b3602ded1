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
from nvres.wire.merged import HostPulses, MergedPulses
from nvres.wire.restarts import GateClosed, Goodbye, Timeouts
from nvres.wire.telemetry import GpuReading, Health, Pulse
from nvres.wire.views import Event, EventKind, Finding
from nvres_collector.control.changes import ChangeLog, Decision
from nvres_collector.control.members import Member
from nvres_collector.control.nodes import Node
from nvres_collector.control.phases import PHASES, Phase, PhaseEvent
from nvres_collector.control.state import Action, JobState, SaveEvent, Send
from nvres_collector.control.status import Hang

RECENT_EVENTS = 500
_DEFAULT_TIMEOUTS = Timeouts()
_NO_PULSE = Pulse(0)
_MISSED_PULSES = 3
_RANKS_INSPECTED_PER_SECOND = 25_000
_STACK_KEPT_SECONDS = 10.0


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
    latest: Pulse | HostPulses | None = None
    current: Pulse | HostPulses | None = None
    """The latest that was of the job's generation when it came, which was at `pulsed`."""
    pulsed: float = 0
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
    order_due: int = 0
    """The serial at which its own order last changed. It need not have any later one."""
    acked_at: float = -math.inf
    repeated_at: float = -math.inf
    """When merged pulses that begin with its own last got an acknowledgement, and an order."""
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
    def pulse(self) -> Pulse | None:
        return self._own(self.current)

    @property
    def gpu(self) -> GpuReading | None:
        return self._latest_pulse.gpu

    @property
    def recovering(self) -> bool:
        return self._latest_pulse.recovering

    @property
    def atomic(self) -> bool:
        may_be = (pulses := _overview(self.latest)) is not None and pulses.atomic
        return may_be and self._latest_pulse.atomic

    @property
    def saving(self) -> bool:
        """It is in `atomic()`, and has said that this may take long."""
        return self.atomic and self._latest_pulse.protected

    @property
    def departure(self) -> Departure | None:
        return self.goodbye.departure if self.goodbye else None

    @property
    def moved_at(self) -> float:
        """When it last made progress, to within a pulse."""
        return self.pulsed - (pulse.still if (pulse := self.pulse) else 0)

    def note_copied(self, copied: int, now: float) -> None:
        if copied > self.copied:
            self.copied, self.busy_at = copied, now

    def forget_old_stack(self, now: float) -> None:
        """If the rank is on the move."""
        if now - self.stack_asked > _STACK_KEPT_SECONDS and self.pulse and self.pulse.still == 0:
            self.stack = None

    @property
    def _latest_pulse(self) -> Pulse:
        return self._own(self.latest) or _NO_PULSE

    def _own(self, heard: Pulse | HostPulses | None) -> Pulse | None:
        return heard.of(self.peer) if isinstance(heard, HostPulses) else heard


def _overview(heard: Pulse | HostPulses | None) -> Pulse | MergedPulses | None:
    return heard.merged if isinstance(heard, HostPulses) else heard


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
        self.moved_at = -math.inf
        """When some active rank is last known to have made progress."""
        self.joined_at = -math.inf
        """When the last process to start said its first hello."""
        self.longest_idle = self._longest_idle_until = 0.0
        """Of any active rank that can be reached."""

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
            if now - self._heard > max(_MISSED_PULSES, self.pace) + self.inspection_seconds:
                self._clock.restart_timers()  # The whole job was cut off, or suspended.
        presence.heard = self._heard = now
        return presence

    def hear_all(self, members: Sequence[Member], presences: Iterable[Presence]) -> None:
        now = self.hear(members[0]).heard
        for presence in presences:
            presence.heard = now

    def note_progress(self, pulse: Pulse | MergedPulses) -> None:
        """For active ranks in the current generation."""
        now = self._clock.now
        if pulse.protected:
            self.protected_at = now
        if now - pulse.still > self.moved_at:
            self.moved_at = now - pulse.still
        if now > self._longest_idle_until or (pulse.idle and pulse.idle >= self.longest_idle):
            self.longest_idle, self._longest_idle_until = pulse.idle, now + self.reach_seconds

    def forget_progress(self) -> None:
        """When a rank leaves, since it may have been the only one to make any."""
        self.moved_at = -math.inf

    @property
    def inspection_seconds(self) -> float:
        """The time from one look at all deadlines to the next, and the most that one takes."""
        return len(self._state.members) / _RANKS_INSPECTED_PER_SECOND

    @property
    def reach_seconds(self) -> float:
        """The silence after which a process is out of reach. A large job's collector may lag."""
        policy = self._state.members.policy
        interval = policy.timeouts.heartbeat_interval if policy else 0
        return _MISSED_PULSES * max(interval, self.pace, 1.0) + self.inspection_seconds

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

    @property
    def cutoff(self) -> float:
        """A process that has not been heard since then is out of reach."""
        reach = self.reach_seconds
        # Nobody has been silent for longer than the collector has listened.
        return -math.inf if self._clock.since(-math.inf) < reach else self._clock.now - reach

    def survey(
        self, members: Iterable[Member]
    ) -> Iterator[tuple[Member, Presence, bool, Pulse | None]]:
        """`of`, `reaches` and `pulse` for many members, which is much cheaper at once."""
        generation, cutoff = self._state.lifecycle.generation, self.cutoff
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
        """Those that can take over now."""
        spares, unjudged = self._state.nodes.with_role("spare"), self._state.probes.unjudged
        return [node for node in spares if self.reaches(node) and node.id not in unjudged]

    def pulse(self, member: Member) -> Pulse | None:
        """Its last pulse, if that is of the generation that runs now."""
        pulse = self.of(member).pulse
        return pulse if pulse and pulse.generation == self._state.lifecycle.generation else None

    def overviews(self, members: Iterable[Member]) -> Iterator[Pulse | MergedPulses | None]:
        """`pulse` for each, or else the sum of its host's pulses, so that nothing is decoded."""
        generation = self._state.lifecycle.generation
        for member in members:
            heard = _overview((self._presences.get(member.incarnation) or self.of(member)).current)
            yield heard if heard and heard.generation == generation else None

    def furthest_step(self) -> int | None:
        heard = self.overviews(self._state.members)
        return max((each.step for each in heard if each and each.step is not None), default=None)

    def slowest_first_step(self) -> float | None:
        """The time from the generation's start until all active ranks had finished a step."""
        slowest = 0.0
        for pulse in self.overviews(self._state.members.active()):
            if pulse is None or pulse.first_step is None:
                return None
            slowest = max(slowest, pulse.first_step)
        return slowest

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
        self.must_save = False
        """The changes so far are not to wait for the next routine save."""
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

    @property
    def is_finishing(self) -> bool:
        """Some rank has done all of its work."""
        is_done = (member.out == "done" for member in self.members.that_are("out"))
        return self.lifecycle.first_returned_at is not None or any(is_done)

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
        if not self.members.are_all_started_by(starter):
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
