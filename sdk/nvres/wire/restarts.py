"""The restart protocol. Both sides state what holds now, so repeating anything is harmless."""

from typing import Annotated, Literal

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
from nvres.wire.hangs import Departure
from nvres.wire.locations import Location
from nvres.wire.session import AlertUrls, Greeting
from nvres.wire.telemetry import StepRange


class Timeouts(Record, frozen=True):
    soft: Seconds = 60
    hard: Seconds = 90
    grace: Seconds = 5
    heartbeat_interval: Seconds = 1
    heartbeat: Seconds = 30
    barrier: Seconds = 120
    completion: Seconds = 120
    last_call: Seconds = 0


class Policy(Record, frozen=True):
    """What a `Wrapper` allows, so that an order which would end the job can be refused."""

    timeouts: Timeouts = Timeouts()
    max_repeated_faults: Count = 5
    max_iterations: Count | None = None
    min_world_size: Count = 1
    min_active_world_size: Count = 1
    divisible_by: Size = 1
    may_shrink: bool = False
    """The script chose a rank assignment, so it is ready for a smaller world."""
    group_sizes: Annotated[tuple[Count, ...], Meta(max_length=limits.ASSIGNMENT_KEYS)] = ()
    """For each assignment key, the fewest ranks with which a group is known to be kept."""


class Placement(Record, frozen=True, array_like=True):
    """The place that the rank assignment policy gives this rank, for one roster."""

    rank: Rank
    world_size: Size
    active_rank: Rank | None
    """None on a spare."""
    active_world_size: Count


class StoreAddress(Record, frozen=True):
    host: Name
    """Empty for the collector's host, by whichever name each rank reaches it."""
    port: Port


Stage = Literal["outside", "ready", "running", "returned", "left"]


class RankStatus(Message, frozen=True, tag="Standing"):  # The tag is stored in journals.
    """Where a rank is in the protocol. `outside` is outside any `Wrapper`."""

    stage: Stage = "outside"
    generation: Count = 0
    call_began: Count = 0
    policy: Policy | None = None
    keys: Annotated[tuple[Name, ...], Meta(max_length=limits.ASSIGNMENT_KEYS)] = ()
    roster: Count | None = None
    """The number of the roster that `placement` was made from. None asks for a new roster."""
    placement: Placement | None = None
    store: StoreAddress | None = None
    """The fresh store that the active rank 0 offers."""
    checkpointed: bool = False
    """The rank saved in its last run, so training has advanced even if step numbers repeat."""
    abort_seconds: Seconds = 0
    checks_seconds: Seconds = 0
    steps: StepRange | None = None
    """The steps of the last run that the rank aborted."""
    forced_out: bool = False
    """The rank has left because of a fault or an order, and not by `sys.exit(0)`."""
    is_aborting: bool = False
    """It has yet to get through its abort, which may hang. Told on leaving or reconnecting."""


class Capabilities(Message, frozen=True, tag="Traits"):  # The tag is stored in journals.
    """What a rank has shown that it can or cannot do."""

    hosts_store: bool = False
    """The application's own store lives in this process."""
    saves_on_request: bool = False
    reports_resume: bool = False
    """The job sends `Resumed` in each generation."""
    needs_new_process: bool = False
    """The rank's torch cannot restart in place, so its process ends at every restart."""
    keeps_progress: bool = False
    """Before it is ended, it has the trainer's state written, and then sends `ProgressKept`."""


class Resumed(Message, frozen=True):
    """Where training goes on from, as the active rank 0 says once its state is restored."""

    generation: Count
    step: Count
    """How many steps that state has completed."""
    source: Name
    """One of "memory", "checkpoint" and "fresh"."""
    reached: Count | None = None
    """The most completed steps that any process knows of. None if all processes are new."""
    reason: Line = ""
    """Why training does not go on from the step that it had reached."""


class Saved(Message, frozen=True):
    """The checkpoint that an operator's restart waits for is complete on this rank."""

    generation: Count
    problem: Line = ""
    """Why nothing was saved after all. The restart is to go ahead."""


class ProgressKept(Message, frozen=True):
    """This rank has done what it can for --keep-progress, and may be ended."""

    problem: Line = ""
    """Why the state that it held was not written."""


class LastCheckpoint(Message, frozen=True):
    """A trainer's newest checkpoint, for new processes that would not find it by themselves."""

    path: Text
    """Empty if there is none to go on from."""


class GateClosed(Message, frozen=True):
    """This rank begins no further update or save in that generation, and waits to abort NCCL."""

    generation: Count
    step: Count | None = None
    """How many steps the rank's device has completed, if a `Resume` knows."""


class Fault(Message, frozen=True):
    generation: Count
    cause: Literal["exception", "hang", "unhealthy", "membership", "died"]
    summary: Line
    traceback: Text = ""
    signature: Line = ""
    """This is equal for the same fault at the same point of training."""
    secondary: bool = False
    """A collective's error, which most likely only echoes another rank's fault."""
    ends: Literal["rank", "job"] | None = None
    of_peer: bool = False
    """The fault is known to be another rank's, though not whose."""
    location: Location | None = None


class Goodbye(Message, frozen=True):
    """The process is exiting. Only its node can say for sure with which code."""

    code: ExitCode = 0
    departure: Departure | None = None
    is_exiting: bool = True
    """False if the script only turns monitoring off."""


class Starter(Record, frozen=True):
    """What started a rank and can start the whole job again, where that is not `nvres-run`."""

    kind: Literal["exec", "ray"]
    id: Name
    """Names one `nvres exec`, or one run of Ray Train."""
    attempt: Name
    """The same in ranks that were started together, and another after each restart."""
    max_restarts: Count = 0
    hang_timeout: Seconds | None = None


class Hello(Greeting, frozen=True, kw_only=True):
    incarnation: Count
    """Identifies the process, however often it connects."""
    initial_rank: Rank
    world_size: Size
    pid: Count
    born: Count = 0
    """The kernel's start time of `pid`, which tells it from a later process with that id."""
    launched: bool = False
    """`nvres-run` started the process."""
    starter: Starter | None = None
    versions: Annotated[tuple[tuple[Name, Name], ...], Meta(max_length=limits.VERSIONS)] = ()
    """The name and the version of Python, the GPU's driver and the main packages it has loaded."""
    notify: AlertUrls = ()


class Roster(Record, frozen=True):
    """The input to rank assignment: the last numbering, and the gaps in it."""

    number: Count
    world_size: Size
    active_world_size: Count
    terminated: tuple[Rank, ...] = ()
    groups: tuple[tuple[int, ...], ...] = ()
    """For each assignment key, a number for every rank; equal keys have equal numbers."""
    for_all: bool = False
    """It is too large to send to all. Only one rank gets it, and answers with a `Numbering`."""


class Numbering(Message, frozen=True):
    """The result of rank assignment for all ranks. A long one is sent in parts, in order."""

    roster: Count
    ranks: Annotated[tuple[Rank | None, ...], Meta(max_length=limits.RANKS_PER_NUMBERING)] = ()
    """For each rank of the roster its new number, or None if it has no place. Empty if each rank
    has to run the policy itself."""
    active_world_size: Count = 0


class Order(Message, frozen=True):
    """What should be true of a rank. The one with the highest term, then serial, holds."""

    serial: Count
    generation: Count
    action: Literal["carry_on", "gather", "assign", "run", "leave", "stop"]
    call_began: Count = 0
    """The generation in which this call of the `Wrapper` began."""
    finished: Count | None = None
    """The last generation in which the function returned on all ranks."""
    roster: Roster | None = None
    rank: Rank | None = None
    """The receiver's rank in `roster`."""
    store: StoreAddress | None = None
    save: bool = False
    """An operator's restart waits for the next checkpoint."""
    peer_died: bool = False
    reason: str = ""
    detail: str = ""
    cut: Count | None = None
    """The last generation of which all gates are closed, so that its communicators may be cut."""
    peer_waits: bool = False
    """Some rank has closed its gate, and has been waiting for the others for a while."""
    term: Count = 0
    """Each collector that takes the run over has a higher term than the last."""
    placement: Placement | None = None
    """The receiver's part of a `Numbering`. `roster` then lacks the input to that."""
    discarded: bool = False
    """The receiver is to leave because a `Numbering` has no place for it."""


def no_place_for(rank: int) -> str:
    return f"the rank assignment policy has no place for rank {rank}"
