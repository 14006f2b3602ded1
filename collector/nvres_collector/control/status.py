"""All that control and analysis exchange. Each value is immutable, so any thread may read it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from nvres.wire.base import Symptom
from nvres.wire.operator import Choice, GetFrame, GetSnapshot, GetStacks
from nvres.wire.packed_timings import PackedTimings
from nvres.wire.straggler import DetectorSummary
from nvres.wire.telemetry import GpuReading, Health, Pulse, Timings
from nvres.wire.views import Event, Finding, LastLines, PendingRestart, Restart, RunState

_S = TypeVar("_S", bound=Symptom)
_RANKS_AT_ONCE = 512


class ProcessStatus(Struct, frozen=True, gc=False):
    """One process of a job, and what was last heard from it."""

    initial_rank: int
    rank: int | None
    """None for a spare, and for a rank that the job went on without."""
    host: str
    pid: int | None
    """None until the process has said hello."""
    out: Literal["done", "lost", "excluded"] | None
    why_out: str
    reachable: bool
    heard_at: float
    pulse: Pulse | None
    """Its last pulse, if that is of the current generation."""
    pulse_at: float
    gpu: GpuReading | None
    health: tuple[Health, ...]
    stack: str | None
    symptoms: tuple[Symptom, ...] = ()
    """The newest of each class, which may be of an earlier generation."""
    node: str = ""

    def symptom(self, kind: type[_S]) -> _S | None:
        return next((each for each in self.symptoms if isinstance(each, kind)), None)

    @property
    def label(self) -> int:
        """The number that people know it by."""
        return self.initial_rank if self.rank is None else self.rank


class UnreadRanks(Struct, frozen=True):
    """Decoding a large job's pulses takes too long for the deciding thread."""

    count: int
    read: Callable[[slice], Iterable[ProcessStatus]]


class Hang(Struct, frozen=True):
    """Control's verdict on a job that stands still. The ranks are initial ranks."""

    culprits: tuple[int, ...]
    waiting: frozenset[int]
    finding: Finding


class OpenFindings(Struct, frozen=True):
    """Control journals these, so that the next collector goes on with the same ids."""

    findings: tuple[Finding, ...] = ()
    ids_used: int = 0


class EvictionTerms(Struct, frozen=True):
    """What it would take to replace a slow host now."""

    restart_seconds: float | None = None
    """As measured in this job."""
    steps_again: int | None = None
    """The most steps that would be done again. None if that is unknown."""
    is_on: bool = False
    obstacle: str = ""
    """Why it cannot be done, with or without --evict-stragglers."""
    slow_anywhere: tuple[int, ...] = ()
    """The ranks that another host did not help."""
    profiled: frozenset[int] = frozenset()
    """The ranks whose processes have been profiled, and may be slower for that."""

    def cost(self, step_seconds: float) -> float | None:
        """In seconds. Without `steps_again` it is a lower bound."""
        if self.restart_seconds is None:
            return None
        return self.restart_seconds + (self.steps_again or 0) * step_seconds


class JobStatus(Struct, frozen=True, kw_only=True):
    """A job at one moment. Fields that a `Snapshot` also has mean the same there."""

    job: str
    run: str
    simulated: bool
    time: float
    started: float
    state: RunState
    is_final: bool
    """The run has ended, and all of its timings have been given out."""
    generation: int
    world_size: int
    ranks: tuple[ProcessStatus, ...]
    """In the order of their initial ranks."""
    hang: Hang | None
    restarts: tuple[Restart, ...]
    restart_count: int
    events: tuple[Event, ...]
    open_findings: OpenFindings
    cannot_restart: str | None
    pending_restart: PendingRestart | None
    outcome: str | None
    steps_lost: int | None
    steps_lost_is_pending: bool
    verdict: Finding | None = None
    """The hang or the death that the job has failed of."""
    last_lines: tuple[LastLines, ...] = ()
    unread: UnreadRanks | None = None
    """In a large job this stands for `ranks`, until `read`."""
    eviction: EvictionTerms = EvictionTerms()

    @property
    def size(self) -> int:
        return self.unread.count if self.unread else len(self.ranks)

    def read(self, pause: Callable[[], None]) -> "JobStatus":
        if self.unread is None:
            return self
        ranks: list[ProcessStatus] = []
        for start in range(0, self.unread.count, _RANKS_AT_ONCE):
            pause()
            ranks += self.unread.read(slice(start, start + _RANKS_AT_ONCE))
        return replace(self, ranks=tuple(ranks), unread=None)


class RankTimings(Struct, frozen=True, gc=False):
    """One pulse's timings, for the scorer and the journal."""

    run: str
    generation: int
    rank: int
    timings: Timings


class HostTimings(Struct, frozen=True, gc=False):
    """The timings that an agent has merged from its ranks' pulses."""

    run: str
    generation: int
    ranks: Sequence[int]
    """The active rank that sent each batch, or -1 for a batch that is to be ignored."""
    timings: PackedTimings
    heard_at: float
    """The `pulse_at` of those ranks."""


class NewGeneration(Struct, frozen=True):
    """The timings that follow count their steps from 0, and ranks may have new numbers."""

    run: str


class DetectorRequest(Struct, frozen=True, gc=False):
    """A rank's part of a `straggler.Detector` report in the current generation."""

    run: str
    peer: bytes
    rank: int
    world_size: int
    summary: DetectorSummary


class ViewRequest(Struct, frozen=True):
    """An operator's request, with the status to answer it from."""

    peer: bytes
    request: GetSnapshot | GetFrame | GetStacks
    status: JobStatus
    refusals: dict[Choice, str] | None = None
    """Why each kind of restart would be refused, if the request asks for that."""
    lacks_ranks: bool = False
    """A large job's ranks take long to list, so the last that were given out are to be shown."""


class RunForgotten(Struct, frozen=True):
    run: str


Observation = (
    JobStatus
    | RankTimings
    | HostTimings
    | NewGeneration
    | DetectorRequest
    | ViewRequest
    | RunForgotten
)
"""What control gives out among its actions. A bare `JobStatus` asks for an analysis."""


class SlowHosts(Struct, frozen=True):
    """Some nodes, and what replacing them all in one restart would be worth."""

    ranks: dict[str, tuple[int, ...]]
    """The slow ranks of each node, by its id."""
    share: float
    """How much of each step it would win back."""
    lost_seconds: float
    """What they have cost so far."""


class Stragglers(Struct, frozen=True):
    """Who is slow in a generation that runs, and has warmed up."""

    generation: int
    step_seconds: float
    is_settled: bool
    """No figure holds a sample of the warm-up, or of an earlier generation."""
    slow_ranks: frozenset[int] = frozenset()
    """For whatever reason."""
    choices: tuple[SlowHosts, ...] = ()
    """Each has the nodes of the one before it and more, and wins more."""


class Conclusions(Struct, frozen=True):
    """What control takes back after each analysis."""

    run: str
    step_seconds: float | None
    """The usual length of a step, by which control tells a hang from a long step."""
    open_findings: OpenFindings
    stragglers: Stragglers | None = None
