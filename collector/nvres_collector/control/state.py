"""Everything that has been decided about a job, and the actions that store it and tell of it.

Within a batch of actions, the shell journals everything before it sends anything.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct, convert, field, msgpack

from nvres.wire import limits
from nvres.wire.codec import FromCollector
from nvres.wire.nodes import NodeHello
from nvres.wire.operator import RestartRequest, Verdict
from nvres.wire.restarts import Hello
from nvres.wire.session import JobRef, Notice
from nvres.wire.views import Event, Snapshot
from nvres_collector.control.alert_log import AlertLog
from nvres_collector.control.changes import Change, ChangeLog, Part, replay
from nvres_collector.control.evictions import Evictions
from nvres_collector.control.members import Membership
from nvres_collector.control.nodes import Nodes
from nvres_collector.control.phases import PHASES, Lifecycle
from nvres_collector.control.probes import Probes
from nvres_collector.control.restarts import Budget, LostSteps, Restarts
from nvres_collector.control.status import Observation, OpenFindings
from nvres_collector.control.versions import Versions

_KEPT_VERDICTS = 64
_KEPT_MENTIONS = 256
_LEAST_BYTES_OF_CHANGES = 32 * 1024


class Epoch(Struct, frozen=True):
    """A run's times are its host's monotonic clock plus `offset`, so they never jump."""

    boot: str = ""
    """Says which monotonic clock. Empty if that is unknown."""
    offset: float = 0


class Serials(Part, frozen=True):
    """Numbers the orders. A process obeys the highest term, and within it the highest serial."""

    term: int = 1
    """Each collector that takes the run over has a higher one."""
    serial: int = 1
    for_all: int = 0
    """The last serial that every process is to be sent at once."""

    @property
    def newest(self) -> tuple[int, int]:
        return self.term, self.serial

    def advance(self, *, for_all: bool = True) -> None:
        self._change(serial=self.serial + 1, for_all=self.serial + 1 if for_all else self.for_all)

    def outrank(self, term: int) -> None:
        self._change_orders(term=max(self.term, term + 1))


class Requests(Part, frozen=True):
    """What operators have asked for."""

    pending: RestartRequest | None = None
    """A restart that waits for the next checkpoint."""
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """By the request's id, so that asking twice restarts once."""

    def defer(self, request: RestartRequest) -> None:
        self._change_orders(pending=request)

    def drop_pending(self) -> None:
        self._change_orders(pending=None)

    def remember(self, request: RestartRequest, verdict: Verdict) -> None:
        self._put("verdicts", request.id, verdict)
        if len(self.verdicts) > _KEPT_VERDICTS:
            self._put("verdicts", next(iter(self.verdicts)), None)


class Timeline(Part, frozen=True):
    """What users have been told, and what they are yet to be."""

    events: int = 0
    open_findings: OpenFindings = OpenFindings()
    unsaid: tuple[Notice, ...] = ()
    """Lines for the job's output, until a process has confirmed that it got them."""
    mentioned: tuple[str, ...] = ()
    """The latest findings that the job's output has told of."""

    def is_first_mention(self, key: str) -> bool:
        if key in self.mentioned:
            return False
        self._change(mentioned=(*self.mentioned, key)[-_KEPT_MENTIONS:])
        return True

    def next_number(self, after: int = 0) -> int:
        self._change(events=max(self.events, after) + 1)
        return self.events

    def note_findings(self, findings: OpenFindings) -> None:
        self._change(open_findings=findings)

    def say(self, text: str, now: float) -> None:
        self._change(unsaid=(*self.unsaid, Notice(text, now))[-limits.NOTICES :])

    def note_said(self, notice: Notice) -> None:
        self._change(unsaid=tuple(each for each in self.unsaid if each != notice))


class JobState(Struct, frozen=True, omit_defaults=True):
    run: str
    ref: JobRef
    started: float
    predecessor: str = ""
    """The run that its ranks were in, if that run's journal was lost or had a gap."""
    epoch: Epoch = Epoch()
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    serials: Serials = field(default_factory=Serials)
    members: Membership = field(default_factory=Membership)
    nodes: Nodes = field(default_factory=Nodes)
    probes: Probes = field(default_factory=Probes)
    restarts: Restarts = field(default_factory=Restarts)
    budget: Budget = field(default_factory=Budget)
    lost_steps: LostSteps = field(default_factory=LostSteps)
    requests: Requests = field(default_factory=Requests)
    evictions: Evictions = field(default_factory=Evictions)
    timeline: Timeline = field(default_factory=Timeline)
    alerts: AlertLog = field(default_factory=AlertLog)
    versions: Versions = field(default_factory=Versions)

    def attach(self, log: ChangeLog) -> None:
        for name in self.__struct_fields__:
            if isinstance(part := getattr(self, name), Part):
                part.attach(log, (name,))

    @property
    def has_ended(self) -> bool:
        return PHASES[self.lifecycle.phase].is_final

    @classmethod
    def first(cls, hello: Hello | NodeHello, run: str, now: float) -> "JobState":
        launcher = hello.launcher if isinstance(hello, NodeHello) else None
        size, starter = (hello.world_size, hello.starter) if isinstance(hello, Hello) else (0, None)
        chosen_by = launcher or starter
        return cls(
            run,
            hello.job,
            now,
            predecessor=hello.run,
            lifecycle=Lifecycle("launching" if launcher else "open", now),
            members=Membership(size, size, size),
            nodes=Nodes(launcher, starter=None if hello.run else starter),
            budget=Budget(chosen_by.max_restarts if chosen_by else 0),
        )

    @classmethod
    def restore(cls, entries: Iterable[bytes]) -> "JobState":
        return convert(replay(entries), cls)

    def only_history(self, now: float) -> "JobState":
        """The run without all that its ranks can tell anew."""
        size, past = self.members.first_world_size, self.restarts.by_number.items()
        done = {number: restart for number, restart in past if restart.state != "restarting"}
        return JobState(
            self.run,
            self.ref,
            self.started,
            predecessor=self.run,
            epoch=self.epoch,
            lifecycle=Lifecycle("open", now),
            serials=Serials(*self.serials.newest),
            members=Membership(size, size, size, excluded_hosts=self.members.excluded_hosts),
            restarts=Restarts(self.restarts.count, done),
            timeline=Timeline(self.timeline.events, self.timeline.open_findings),
            alerts=self.alerts,
        )

    def before_silence(self) -> "JobState":
        return msgpack.decode(self.lifecycle.before_silence, type=JobState)


class Send(Struct, gc=False):
    peers: Sequence[bytes]
    message: FromCollector
    encoded: bytes | None = None
    """Given if it takes too long for the deciding thread to encode."""


class SaveState(Struct, gc=False):
    """It must be stored before control is called again, since `state` goes on changing."""

    state: JobState
    changes: Sequence[Change] | None = None
    """What led to it from the last one that was saved. None if it is to be stored whole."""
    number: int = 0
    """Counts the run's saves, so that one that was dropped is noticed."""


class SaveEvent(Struct, gc=False):
    run: str
    event: Event


class SaveSnapshot(Struct, gc=False):
    """The monitor makes one about once a second, less often for a large job, and when it ends."""

    snapshot: Snapshot
    ledger: bytes
    """The run's `Ledger` at that moment, encoded."""


Action = Send | SaveState | SaveEvent | SaveSnapshot | Observation


class StateEncoder:
    """Turns one run's `SaveState` actions into the entries that `JobState.restore` reads.

    It stores the state whole only once the changes have outgrown it, so that the average cost of
    a decision does not depend on the size of the job.
    """

    def __init__(self) -> None:
        self._term = self._room = self._number = 0

    def encode(self, save: SaveState) -> tuple[bytes, bool]:
        """Returns an entry, and whether it is a whole state, which replaces all before it."""
        term = save.state.serials.term
        has_gap = term != self._term or save.number > self._number + 1
        if save.changes is not None and not has_gap and self._room > 0:
            entry = msgpack.encode(save.changes)
            self._number, self._room = save.number, self._room - len(entry)
            return entry, False
        entry = msgpack.encode(save.state)
        self._term, self._number = term, save.number
        self._room = max(2 * len(entry), _LEAST_BYTES_OF_CHANGES)
        return entry, True
