"""What operators are shown. As JSON these are a public format: add fields, never change them."""

from typing import Literal

from msgspec import Struct

from nvres.wire.locations import Location
from nvres.wire.telemetry import GpuReading, Health

RunState = Literal["starting", "running", "hung", "restarting", "finished", "failed"]
ENDED_STATES: tuple[RunState, ...] = ("finished", "failed")
RankState = Literal[
    "starting", "active", "waiting", "hung", "unreachable", "spare", "lost", "excluded", "done"
]
Cause = Literal["exception", "died", "hang", "unhealthy", "operator", "membership"]
BLAMELESS_CAUSES: tuple[Cause, ...] = ("operator", "membership")
"""A restart for any other cause counts against --max-restarts and against its hosts."""
EventKind = Literal[
    "job", "member", "order", "restart", "resumed", "lost", "health", "finding", "cleared"
]
HostVerdict = Literal[
    "passed_preflight",
    "failed_preflight",
    "left_out_by_preflight",
    "doubted_by_preflight",
    "evicted",
    "given_back",
    "failed_check",
    "passed_check",
    "fell_silent",
]
PREFLIGHT_FAILURES: tuple[HostVerdict, ...] = ("failed_preflight", "left_out_by_preflight")
"""The second may be due to the job's settings, and so stays off the host's record."""
How = Literal["in_process", "replaced", "all_processes"]


class View(Struct, frozen=True, kw_only=True, gc=False):
    pass


class CollectiveView(View, frozen=True, kw_only=True):
    """The ranks that are in one collective, send or receive."""

    ranks: tuple[int, ...]
    name: str
    sizes: tuple[tuple[int, ...], ...] = ()
    """The shape of each input."""
    location: Location | None = None
    group: str | None = None
    """The process group's description, or else its name."""
    missing: tuple[int, ...] = ()
    """The ranks that it waits for."""


class Finding(View, frozen=True, kw_only=True):
    kind: str
    """Its detector's name. A reader must expect kinds that it does not know."""
    ranks: tuple[int, ...] = ()
    """The ranks that are to blame, and not those that wait for them."""
    section: str | None = None
    cost: float | None = None
    """The share of step time that a fix would win back."""
    summary: str
    advice: str
    evidence: tuple[str, ...] = ()
    restart_helps: bool | None = None
    id: str | None = None
    """The id lasts while the finding holds, and is never used again in its run."""
    reason: str | None = None
    """Which sort of hang or death it is, or which check fails. A reader must expect any."""
    location: Location | None = None
    """The innermost line of the user's own code on the culprit, or in its loader's worker."""
    collectives: tuple[CollectiveView, ...] = ()
    """Who is in which collective during a hang."""
    suspect: str | None = None
    """Of a death or a slow rank: "hardware" if no script causes this, or "profiler" if
    `nvres profile` may have. A reader must expect others."""


class RestartTimings(View, frozen=True, kw_only=True):
    """Where a restart's time went, in seconds."""

    detect: float | None = None
    abort: float | None = None
    checks: float | None = None
    barrier: float | None = None
    first_step: float | None = None


class LastLines(View, frozen=True, kw_only=True):
    """The end of a dead rank's output."""

    rank: int
    initial_rank: int
    host: str
    incarnation: int
    """Tells its process from the others that have had that rank."""
    lines: tuple[str, ...]


class Restart(View, frozen=True, kw_only=True):
    generation: int
    """The generation that it started."""
    time: float
    """When the fault or the order came, in seconds since the epoch."""
    cause: Cause
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    detail: str = ""
    traceback: str = ""
    asked_by: str | None = None
    how: How = "in_process"
    state: Literal["restarting", "done", "failed"] = "restarting"
    seconds: float | None = None
    """The time until all ranks had finished a step again, or so far only until they ran."""
    phases: RestartTimings = RestartTimings()
    step: int | None = None
    """The furthest step that was reached before the restart."""
    steps_lost: int | None = None
    """How many completed steps have to be done again."""
    steps_lost_is_lower_bound: bool = False
    """No rank could say how far it had got, so `step` is from the last heartbeat."""
    resumed_step: int | None = None
    """The last step that was kept."""
    resumed_from: str | None = None
    """One of "memory", "checkpoint" and "fresh". None if the job does not say."""
    why_lost: str = ""
    finding: Finding | None = None
    """The hang or the death that caused it."""
    blames_host: bool = True
    """False if the cause is known to lie in the script."""
    last_lines: tuple[LastLines, ...] = ()
    """Of a few ranks that died in it. Culprits displace those that only died with them."""


class Event(View, frozen=True, kw_only=True):
    """A line of the timeline."""

    number: int
    time: float
    generation: int
    kind: EventKind
    text: str
    ranks: tuple[int, ...] = ()
    detail: str = ""
    """With a preflight's verdict against `hosts`, the next step."""
    steps_lost: int | None = None
    resumed_step: int | None = None
    why_lost: str = ""
    """In an event of the kind "lost", these three fields are copied from the restart."""
    finding: str | None = None
    """The finding's id, in an event of the kind "finding" or "cleared"."""
    hosts: tuple[str, ...] = ()
    verdict: HostVerdict | None = None
    """What was concluded of `hosts`. `nvres hosts` gathers these over all runs."""


class SectionView(View, frozen=True, kw_only=True):
    """A part of a rank's typical step, beside a typical peer's."""

    name: str
    kind: str
    seconds: float | None
    peer_seconds: float | None


class RankView(View, frozen=True, kw_only=True):
    rank: int | None
    """None for a spare, and for a rank that the job went on without."""
    initial_rank: int
    host: str
    pid: int | None
    state: RankState
    step: int | None = None
    score: float | None = None
    gpu: GpuReading | None = None
    health: tuple[Health, ...] = ()
    finding: str | None = None
    """The kind of the most urgent finding that blames this rank."""
    why: str | None = None
    """Why the rank is lost, or else why it has no score."""
    clock: Literal["cpu", "gpu"] | None = None
    """The clock that the score was measured on."""
    group: str | None = None
    slowest_section: str | None = None
    """The section in which the rank loses most time to its peers."""
    wait_share: float | None = None
    section: str | None = None
    """The section that the rank was in at its last heartbeat."""
    silent_seconds: float | None = None
    sections: tuple[SectionView, ...] | None = None
    """A snapshot has them for its worst 32 ranks."""


class StackGroup(View, frozen=True, kw_only=True):
    ranks: tuple[int, ...]
    text: str | None
    """None for ranks that have not answered."""


class PendingRestart(View, frozen=True, kw_only=True):
    """An operator's restart that waits for the next checkpoint."""

    asked_by: str
    reason: str = ""
    exclude_ranks: tuple[int, ...] = ()
    exclude_hosts: tuple[str, ...] = ()


class FaultCostView(View, frozen=True, kw_only=True):
    """The most completed steps that each kind of fault would lose now."""

    rank: int
    """If one rank is killed."""
    all_ranks: int
    """If all processes restart."""
    host: int | None = None
    """If one host is lost. None in a job on one host."""
    snapshot_every: int | None = None
    """The steps between snapshots of the training state. None while none are taken."""
    why: str = ""
    """Why any figure is above 1, and what would change that."""


class Snapshot(View, frozen=True, kw_only=True):
    schema: int = 1
    job: str
    run: str
    """Identifies this run of the job, and names its journal."""
    time: float
    started: float
    state: RunState
    generation: int
    world_size: int
    simulated: bool = False
    ranks: tuple[RankView, ...] = ()
    findings: tuple[Finding, ...] = ()
    restarts: tuple[Restart, ...] = ()
    """Only the latest restarts. `restart_count` counts them all."""
    restart_count: int = 0
    alive: int = 0
    """How many of the `world_size` ranks are alive. Neither number counts spares."""
    spares: int = 0
    scored: int = 0
    """How many ranks have a score. With none, the lack of findings means nothing."""
    step: int | None = None
    step_seconds: float | None = None
    loss: float | None = None
    goodput: float | None = None
    """The share of wall time spent on steps that were kept."""
    goodput_is_upper_bound: bool = False
    """The job restarted and does not number its steps, so repeated work is unknown."""
    silent_seconds: float | None = None
    """The time since any rank was last heard."""
    notes: tuple[str, ...] = ()
    """What could not be judged, and why."""
    stacks: tuple[StackGroup, ...] = ()
    """The ranks' stacks while the job hangs, with the unusual ones first."""
    cannot_restart: str | None = None
    pending_restart: PendingRestart | None = None
    outcome: str | None = None
    """Why the job ended."""
    steps_lost: int | None = None
    """The sum over all restarts. None if the job does not number its steps."""
    steps_lost_is_pending: bool = False
    """The job has yet to say where it goes on from after the last restart."""
    starting: int = 0
    """How many ranks have been launched, and have not been heard yet."""
    fault_cost: FaultCostView | None = None
    """None if the job has ended, or has not said since its last restart."""
    last_lines: tuple[LastLines, ...] = ()
    """As in a restart, for the fault that ended the job."""


class JobSummary(View, frozen=True, kw_only=True):
    job: str
    run: str
    started: float
    state: RunState
    generation: int
    world_size: int
