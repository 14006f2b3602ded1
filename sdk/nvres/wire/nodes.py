"""Messages between the collector and the agent of a node."""

from signal import Signals
from typing import Annotated

from msgspec import Meta

from nvres.wire import limits
from nvres.wire.base import (
    Count,
    ExitCode,
    Line,
    Message,
    Name,
    Port,
    Rank,
    Record,
    Seconds,
    Size,
    Text,
)
from nvres.wire.locations import Location
from nvres.wire.preflight import Probe
from nvres.wire.session import AlertUrls, Greeting
from nvres.wire.telemetry import Stack, StepRange

_SIGNALS = {number.value: number.name for number in Signals}


class Launcher(Record, frozen=True):
    """What `nvres-run` was asked for on one node."""

    workers: Annotated[int, Meta(ge=1, le=limits.WORKERS_PER_NODE)]
    min_nodes: Size
    max_nodes: Size
    address: Name
    """The name by which other nodes reach this one."""
    role: Name = "default"
    max_restarts: Count = 0
    hang_timeout: Seconds | None = None
    node_timeout: Seconds = 30
    """How long a node may be silent, while the job stands still, before it counts as lost."""
    shutdown_timeout: Seconds = 30
    """How long workers have to save when the launcher is told to stop."""
    first_rank: Rank | None = None
    """This node's place in the first rendezvous; None if it came late."""
    first_size: Size | None = None
    node_rank: Rank | None = None
    """Its --node-rank in a static rendezvous, which it has even if it comes late."""
    evict_stragglers: bool = False
    preflight: bool = False


class NodeHello(Greeting, frozen=True, kw_only=True):
    launcher: Launcher | None = None
    """None on a node without `nvres-run`, whose agent watches processes and starts none."""
    runs_command: bool = False
    """The sender is no agent, but the `nvres exec` whose command has started rank 0."""
    notify: AlertUrls = ()


class CommandStatus(Message, frozen=True):
    """What `nvres exec` knows of its command."""

    generation: Count = 0
    """The one for which the command was last started."""
    code: ExitCode | None = None
    """None while it runs."""
    why_no_rerun: Line = ""


class NodePulse(Message, frozen=True):
    pass


class PortOffer(Message, frozen=True):
    launch: Count
    port: Port


class Leaving(Message, frozen=True):
    """A launcher was told to stop, and its workers are about to exit."""

    reason: Line
    fault: bool = False
    """Nobody asked it to: it was killed, or cannot go on."""
    done: bool = False
    """Its workers have exited, and nothing more will be sent."""


class Exited(Message, frozen=True):
    incarnation: Count
    code: ExitCode | None = None
    summary: Line = ""
    traceback: Text = ""
    secondary: bool = False
    """It died of a collective's error, which most likely only echoes another rank's fault."""
    steps: StepRange | None = None
    location: Location | None = None
    """The user's line at which it raised, exited or crashed."""
    aborted_waiting: bool = False
    """A library's thread aborted it while the training thread waited for other ranks."""
    oom_kills: Count | None = None
    """How many processes of its cgroup were killed for memory while it lived."""
    last_lines: Annotated[tuple[Line, ...], Meta(max_length=limits.LAST_LINES)] = ()

    def in_words(self) -> str:
        """As in "killed by SIGKILL" or "ValueError: no (exit code 1)"."""
        if self.code is None:
            return self.summary or "its process is gone"
        if self.code >= 0 and not self.summary:
            return f"exited with code {self.code}"
        if self.code >= 0:
            return f"{self.summary} (exit code {self.code})"
        killed = f"killed by {_SIGNALS.get(-self.code, f'signal {-self.code}')}"
        return f"{self.summary} ({killed})" if self.summary else killed


class OutsideStacksWanted(Message, frozen=True):
    """Asks an agent for the stacks of ranks that cannot answer, as when they hold the GIL."""

    processes: tuple[tuple[Count, Count], ...]
    """Incarnations, each with the id of its Python process."""


class OutsideStack(Message, frozen=True):
    incarnation: Count
    stack: Stack | None = None
    problem: Line = ""


class Watch(Record, frozen=True):
    """A process whose exit the agent is to report."""

    incarnation: Count
    pid: Count
    born: Count
    end: bool = False
    """Send it TERM and CONT, then KILL."""
    initial_rank: Rank = 0


class Worker(Record, frozen=True):
    """A process that a launcher should have. It starts each incarnation at most once."""

    incarnation: Count
    local_rank: Rank
    rank: Rank
    world_size: Size
    group_rank: Rank
    group_world_size: Size
    master_addr: Name
    master_port: Port
    restart_count: Count
    generation: Count
    role_rank: Rank = 0
    role_world_size: Size = 1
    """Among the workers of nodes with the same --role."""
    slots: tuple[Rank, ...] = ()
    """The local ranks that its node uses, if some are left out."""
    checkpoint: str = ""
    """The path in the job's last `LastCheckpoint`."""


class Outcome(Record, frozen=True):
    ok: bool
    summary: str = ""
    """Why the job stopped, then its first cause with ranks, host and exit code or signal."""
    traceback: str = ""
    advice: str = ""


class NodeOrder(Message, frozen=True):
    """What should be true of a node. The one with the highest term, then serial, holds."""

    serial: Count
    watch: tuple[Watch, ...] = ()
    workers: tuple[Worker, ...] = ()
    """A launcher ends any worker that is not listed."""
    ending: tuple[Count, ...] = ()
    """Incarnations whose exit the collector waits for, even if they were never started."""
    grace: Seconds = 5
    """From TERM to KILL."""
    offer_port: Count | None = None
    """The launch for which this node is to offer a free MASTER_PORT."""
    notice: str = ""
    """For the launcher to log when it changes."""
    outcome: Outcome | None = None
    """The job is over, or this node is out of it."""
    term: Count = 0
    """Each collector that takes the run over has a higher one."""
    generation: Count = 0
    """For `nvres exec`, as are the next two."""
    rerun: Count = 0
    """The generation for which the command should have been started."""
    awaits_ranks: bool = False
    """The old ranks are being ended, or the new ones have yet to come."""
    blamed: tuple[Count, ...] = ()
    """Incarnations whose last lines are wanted, even if they exit only as they were told to."""
    probe: Probe | None = None
    """What --preflight wants run. Without one, no probe's process is left."""
