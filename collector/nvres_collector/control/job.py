"""One job as the collector knows it: what was decided, what was last heard, and what to do."""

from collections import deque
from collections.abc import Callable, Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from nvres.wire.restarts import GateClosed, Timeouts
from nvres.wire.telemetry import GpuReading, Health, Pulse
from nvres.wire.views import Event, EventKind, Restart
from nvres_collector.control.actions import Action, SaveEvent
from nvres_collector.control.state import JobState, Member, Node, Phase
from nvres_collector.control.status import Hang

RECENT_EVENTS = 500
_DEFAULT_TIMEOUTS = Timeouts()
_MISSED_PULSES = 3
_MOST_UNSAID = 16


class Presence(Struct, gc=False):
    """What was last heard from a process. A new collector hears it all again."""

    heard: float
    peer: bytes | None = None
    back_at: float = 0
    """When it was last heard after having been out of reach."""
    recovering: bool = False
    atomic: bool = False
    saving: bool = False
    """It is in `atomic()`, and has said that this may take long."""
    busy_at: float = 0
    """When it was last saving, or getting on with a copy of its state."""
    copied: int = 0
    closed: GateClosed | None = None
    out_at: float = 0
    ending_at: float | None = None
    """When its node was known to have the order to end it."""
    order: int = 0
    """The serial of the newest order that a node has."""
    backlog: int = 0
    """How many events it had posted when it said hello."""
    has_stood: bool = False
    """Its standing is its own latest word, and not a journal's or an old event's."""
    pulse: Pulse | None = None
    pulsed: float = 0
    gpu: GpuReading | None = None
    health: dict[str, Health] = field(default_factory=dict)
    stack: str | None = None
    stack_asked: float = 0
    saved: bool = False
    pace: float = 0
    health_events: int = 0


class Closing(Struct):
    """Some ranks have closed their gates on a generation, and wait for the others to."""

    generation: int
    began: float
    is_slow: bool = False
    awaited: list[Member] = field(default_factory=list)


class Job:
    def __init__(self, state: JobState, now: float, actions: list[Action], skew: float = 0) -> None:
        self.state = state
        self.now = now = now + skew
        self._skew = skew
        """The run's clock less the collector's."""
        self.actions = actions
        self.presences: dict[int | str, Presence] = {}
        """By a member's incarnation or a node's id."""
        self.events: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self.step_seconds: float | None = None
        """The usual length of a step, as analysis last gave it."""
        self.hang: Hang | None = None
        self.pace = 0.0
        self.protected_at = now
        """When a rank was last seen inside `disable_hang_protection()`."""
        self.listening_since = now
        """Silence counts only while the collector was there to hear."""
        self._heard = now
        self.also_blamed: list[Member] = []
        """Those with the same cause as the restart under way, and not yet in its record."""
        self.awaited: list[Member] = []
        """Those that the barrier may still wait for, so that it need not look at all each time."""
        self.closing: Closing | None = None
        self.cut: int | None = None
        """The last generation of which all gates are closed."""
        self.cut_at = 0.0
        self.save_is_deserted = False
        """A restart waits for an `atomic()` block that some rank can no longer join."""
        self.first_returned_at: float | None = None
        self.first_saved_at: float | None = None
        self.changed = False
        """The state is to be journalled."""
        self.reordered = False
        """Everyone is to be sent their order."""
        self.unsettled = False
        """Something happened that may let the job move on."""
        self.nodes_to_tell: set[str] = set()
        self._by_incarnation: dict[int, Member] = {}

    def set_time(self, now: float) -> None:
        self.now = now + self._skew

    @property
    def is_silent(self) -> bool:
        """All of it may be suspended or cut off, so no one part is to blame for its silence."""
        return self.since(self._heard) >= self.reach_seconds

    @property
    def timeouts(self) -> Timeouts:
        return self.state.policy.timeouts if self.state.policy else _DEFAULT_TIMEOUTS

    @property
    def reach_seconds(self) -> float:
        """The silence after which a process is out of reach."""
        return _MISSED_PULSES * max(self.timeouts.heartbeat_interval, self.pace, 1.0)

    @property
    def over(self) -> bool:
        return self.state.outcome is not None

    @property
    def restarting(self) -> bool:
        return self.state.recovery is not None and self.state.recovery.begun

    def live(self) -> list[Member]:
        return [member for member in self.state.members.values() if member.out is None]

    def active(self) -> list[Member]:
        return [member for member in self.live() if member.active_rank is not None]

    def member_of(self, incarnation: int) -> Member | None:
        members = self.state.members
        member = self._by_incarnation.get(incarnation)
        if member is None or members.get(member.initial_rank) is not member:
            self._by_incarnation = {member.incarnation: member for member in members.values()}
        return self._by_incarnation.get(incarnation)

    def waits_for(self, is_due: Callable[[Member], bool], known: list[Member]) -> bool:
        """Asked after every message, so it looks at all members only when the known ones are in."""
        while known and not is_due(known[-1]):
            known.pop()
        if not known:
            known.extend(filter(is_due, self.state.members.values()))
        return bool(known)

    def presence(self, of: Member | Node) -> Presence:
        key = of.incarnation if isinstance(of, Member) else of.id
        found = self.presences.get(key)
        if found is None:
            found = self.presences[key] = Presence(heard=self.now)
        return found

    def silence(self, of: Member | Node) -> float:
        """A rank's counts from its node's return, since it may be about to reconnect too."""
        node = self.presences.get(of.node) if isinstance(of, Member) else None
        return self.since(max(self.presence(of).heard, node.back_at if node else 0))

    def hear(self, presence: Presence) -> None:
        if self.now - presence.heard > _MISSED_PULSES:
            presence.back_at = self.now
            if self.now - self._heard > max(_MISSED_PULSES, self.pace):
                self.listening_since = self.now  # The whole job was cut off, or suspended.
        presence.heard = self._heard = self.now

    def since(self, moment: float) -> float:
        return self.now - max(moment, self.listening_since)

    def node_is_reachable(self, member: Member) -> bool:
        node = self.state.nodes.get(member.node)
        return node is not None and self.reachable(node)

    def reachable(self, of: Member | Node) -> bool:
        presence = self.presence(of)
        return presence.peer is not None and self.since(presence.heard) < self.reach_seconds

    def pulse(self, member: Member) -> Pulse | None:
        """Its last pulse, if that is of the generation that runs now."""
        pulse = self.presence(member).pulse
        return pulse if pulse and pulse.generation == self.state.generation else None

    def decided(self) -> None:
        """Orders have changed."""
        self.state.serial += 1
        self.changed = self.reordered = self.unsettled = True

    def enter(self, phase: Phase) -> None:
        self.state.phase, self.state.phase_began = phase, self.now
        self.first_returned_at = self.first_saved_at = self.hang = None
        self.awaited, self.save_is_deserted = [], False
        self.decided()

    def tell_node(self, node: str) -> None:
        """One node's order has changed, in a way that a new collector would work out again."""
        self.state.serial += 1
        self.nodes_to_tell.add(node)

    def say(self, text: str) -> None:
        """In the job's own output."""
        self.state.unsaid = [*self.state.unsaid, text][-_MOST_UNSAID:]
        self.changed = True

    def record(
        self,
        kind: EventKind,
        text: str,
        ranks: Iterable[int] = (),
        detail: str = "",
        restart: Restart | None = None,
        finding: str | None = None,
    ) -> None:
        state = self.state
        state.events += 1
        event = Event(
            number=state.events,
            time=self.now,
            generation=state.generation,
            kind=kind,
            text=text,
            ranks=tuple(ranks),
            detail=detail,
            finding=finding,
        )
        if restart:
            event = replace(
                event,
                generation=restart.generation,
                steps_lost=restart.steps_lost,
                resumed_step=restart.resumed_step,
                why_lost=restart.why_lost,
            )
        self.events.append(event)
        self.actions.append(SaveEvent(state.run, event))
