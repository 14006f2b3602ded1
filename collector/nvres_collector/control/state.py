"""Everything decided about a job. It is journalled whole, and a new collector carries on from it.

This is a stored format: a field may be added, with a default, and never removed.
"""

from typing import Literal

from msgspec import Struct, field

from nvres.wire.nodes import Launcher, Outcome, Worker
from nvres.wire.operator import RestartRequest, Verdict
from nvres.wire.restarts import (
    Capabilities,
    Placement,
    Policy,
    RankStatus,
    Resumed,
    Roster,
    StoreAddress,
)
from nvres.wire.session import JobRef
from nvres.wire.views import Restart
from nvres_collector.control.status import OpenFindings

Phase = Literal["launching", "open", "gathering", "running", "stopping", "ended"]
"""
launching  launchers end the old processes, if any, and then start all anew
open       the processes run outside any Wrapper
gathering  inside a Wrapper: aborting, checking, assigning ranks
running    inside the wrapped function
stopping   the outcome is settled, and the processes are on their way out
"""
Role = Literal["active", "spare", "leaving", "retired"]


class Member(Struct, omit_defaults=True, gc=False):
    """The process that holds an initial rank."""

    incarnation: int
    initial_rank: int
    host: str
    node: str
    pid: int | None = None
    born: int = 0
    started: float = 0
    rank: int | None = None
    """In the last agreed numbering, which counts spares too."""
    placement: Placement | None = None
    standing: RankStatus = RankStatus()
    traits: Capabilities = Capabilities()
    seen: int = 0
    out: Literal["done", "lost", "excluded"] | None = None
    """Why it takes no more part. Its process may live on."""
    why: str = ""
    ending: bool = False
    """Its node has been told to end the process."""
    exited: bool = False
    bad_hardware: bool = False
    worker: Worker | None = None
    """How a launcher was told to start it."""

    @property
    def active_rank(self) -> int | None:
        return self.placement.active_rank if self.placement else self.rank

    @property
    def label(self) -> int:
        """The number that people know it by."""
        return self.initial_rank if self.active_rank is None else self.active_rank


class Node(Struct, omit_defaults=True):
    id: str
    host: str
    launcher: Launcher | None = None
    role: Role = "spare"
    place: int = 0
    """Active nodes get their group ranks in this order."""
    barred: list[int] = field(default_factory=list)
    """Local ranks whose GPU was found bad, or that an operator left out."""
    why: str = ""
    silent: bool = False
    """It was retired for its silence alone, and becomes a spare if it is heard again."""
    written_off: bool = False
    """Its workers are taken to have exited."""
    seen: int = 0


class Recovery(Struct, omit_defaults=True):
    """A fault or an order, from when it is noticed until the job runs again or has ended."""

    record: Restart
    noticed: float
    begun: bool = False
    """It has started a generation, and `record` is the last of the job's restarts."""
    signature: str = ""
    judged: bool = False
    """It has been checked against the faults before it."""
    secondary: bool = False
    """The cause so far is a collective's error, and yields to any other."""
    peer_died: bool = False
    charged: bool = False
    """It has been counted against --max-restarts."""
    not_before: float = 0
    exit_code: int | None = None
    """Of a worker that reported the cause itself, and then exited."""
    mended: int = 0
    """The serial at which launchers had last done all they could about the gaps."""


class Stretch(Struct, omit_defaults=True):
    """The training of one generation, in the job's own step numbers."""

    generation: int
    start: int
    """The last step that it took over."""
    heard: int
    """The furthest step of any pulse."""
    final: int | None = None
    """The furthest step of the ranks that have stopped for a restart."""
    report: Resumed | None = None
    unsaved: str = ""
    """Why the checkpoint that an operator asked for was not saved."""

    @property
    def reached(self) -> int:
        return self.heard if self.final is None else self.final


class Epoch(Struct, frozen=True):
    """A run's times are its host's monotonic clock plus `offset`, so they never jump."""

    boot: str = ""
    """Says which monotonic clock. Empty if that is unknown."""
    offset: float = 0


class JobState(Struct, omit_defaults=True):
    run: str
    ref: JobRef
    started: float
    world_size: int
    """Of the last agreed numbering, spares included."""
    active_world_size: int
    first_world_size: int = 0
    phase: Phase = "open"
    phase_began: float = 0
    succeeds: str = ""
    """The run that its ranks were in, if that run's journal was lost."""
    generation: int = 0
    call_began: int = 0
    finished_generation: int | None = None
    """The generation in which the wrapped function last returned on all ranks."""
    serial: int = 1
    members: dict[int, Member] = field(default_factory=dict)
    """By initial rank."""
    nodes: dict[str, Node] = field(default_factory=dict)
    policy: Policy | None = None
    roster: Roster | None = None
    roster_generation: int | None = None
    """The generation that the roster was made for. Later ones reuse it while it holds."""
    assigned: float = 0
    roster_ranks: dict[int, int] = field(default_factory=dict)
    """Incarnation to rank, for those in the roster."""
    store: StoreAddress | None = None
    recovery: Recovery | None = None
    restarts: list[Restart] = field(default_factory=list)
    """The latest. The journal has them all."""
    restart_count: int = 0
    stretch: Stretch | None = None
    """Of the last generation that is known to have got as far as training."""
    had_no_steps: bool = False
    """A rank stopped before the job's first numbered step."""
    steps_lost: int | None = None
    """By all restarts. None until the job turns out to number its steps."""
    checkpoint: str = ""
    """The path in the last `LastCheckpoint`."""
    unsaid: list[str] = field(default_factory=list)
    """Lines for the job's output, until a process can be reached to print them."""
    last_signature: str = ""
    repeats: int = 0
    pending: RestartRequest | None = None
    """An operator's restart that waits for the next checkpoint."""
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    excluded_hosts: list[str] = field(default_factory=list)
    launcher: Launcher | None = None
    launches: int = 0
    nodes_excluded: int = 0
    """By how many an operator has lowered the least number of nodes."""
    node_lost_at: float = 0
    bad_hosts: list[str] = field(default_factory=list)
    notice: str = ""
    """For the first launcher's log."""
    master: StoreAddress | None = None
    """MASTER_ADDR and MASTER_PORT of this launch, once the first node has offered a port."""
    signalled: bool = False
    """All launchers were told to stop, so ranks are left in peace to save."""
    incarnations: int = 0
    restarts_charged: int = 0
    events: int = 0
    outcome: Outcome | None = None
    teller: int | None = None
    """The initial rank that shows the traceback of a stopped job."""
    abandoned: bool = False
    """It was given up for its silence."""
    before_silence: bytes = b""
    """This state as it was until then, to carry on from if the job was only suspended."""
    epoch: Epoch = Epoch()
    open_findings: OpenFindings = OpenFindings()
