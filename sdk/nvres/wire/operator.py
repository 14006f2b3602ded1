"""An operator's requests and their answers. Each needs no hello, and may get `Refused`.

The dashboard asks for a `Frame`, which holds no more than one screen shows.
"""

from enum import IntEnum
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from nvres.wire import limits
from nvres.wire.base import Count, Line, Message, Name, Rank, Record
from nvres.wire.failover import StoreSpec
from nvres.wire.views import Event, JobSummary, RankView, Restart, Snapshot, StackGroup, View

SortKey = Literal[
    "worst", "rank", "host", "score", "wait", "temperature", "clock", "power", "memory"
]
Grouping = Literal["host", "group"]
Choice = Literal["now", "checkpoint", "without_rank", "without_host"]
Series = tuple[float | None, ...]
"""About one value a second, the newest last."""
Runs = tuple[tuple[int, int], ...]
"""Numbers that mostly count up, packed as pairs of a first number and a count."""
_Rows = Annotated[int, Meta(ge=0, le=limits.RANKS)]


class Selection(Record, frozen=True):
    """A window on the sorted and filtered ranks."""

    sort: SortKey = "worst"
    reverse: bool = False
    filter: Name = ""
    problems_only: bool = False
    first: _Rows = 0
    count: _Rows = 50
    follow: Rank | None = None
    """An initial rank. If it is selected, the window is centred on it and `first` is ignored."""


class Wanted(Record, frozen=True):
    table: Selection | None = None
    heat: Grouping | None = None
    rank: Rank | None = None
    """The initial rank whose details are wanted."""
    stacks: bool = False
    events: bool = False
    event: Count | None = None
    """The number of the event whose details are wanted."""
    refusals: bool = False


class Row(View, frozen=True, kw_only=True):
    rank: RankView
    trend: bytes = b""
    """Recent scores in percent, the newest last. Above 100 is unknown."""


class Table(View, frozen=True, kw_only=True):
    rows: tuple[Row, ...] = ()
    first: int = 0
    matching: int = 0
    total: int = 0


class Cell(IntEnum):
    """A heat map's byte is one of these, or else a score in percent."""

    UNSCORED = 101
    WAITING = 102
    SPARE = 103
    DONE = 104
    EXCLUDED = 105
    LOST = 106
    UNREACHABLE = 107
    UNHEALTHY = 108
    HUNG = 109
    STARTING = 110


class HeatMap(View, frozen=True, kw_only=True):
    grouping: Grouping
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    cells: bytes
    """One `Cell` or score for each rank, group after group."""
    initial_ranks: Runs
    ranks: Runs
    """The current ranks. A spare or a lost process has -1."""


class RankDetail(View, frozen=True, kw_only=True):
    rank: RankView
    host_ranks: tuple[int, ...]
    """The active ranks on its host."""
    history: dict[str, Series]
    stack: str | None = None


class EventDetail(View, frozen=True, kw_only=True):
    event: Event
    restart: Restart | None = None


class Frame(View, frozen=True, kw_only=True):
    job: Snapshot
    """This snapshot has no ranks and no stacks, and only the last restart."""
    culprits: tuple[int | None, ...]
    """For each finding, the initial rank of the first rank that it names."""
    has_gpus: bool
    clocks: tuple[str, ...]
    """The clocks that scores were measured on."""
    step_seconds: Series
    loss: Series
    table: Table | None = None
    heat: HeatMap | None = None
    rank: RankDetail | None = None
    stacks: tuple[StackGroup, ...] | None = None
    events: tuple[Event, ...] | None = None
    """The recent events, without their details."""
    event: EventDetail | None = None
    refusals: dict[Choice, str] | None = None
    """The reason for each kind of restart that would be refused, given the wanted rank."""


class ListJobs(Message, frozen=True):
    pass


class Jobs(Message, frozen=True):
    jobs: tuple[JobSummary, ...]
    may_restart: bool
    """False for a view-only key."""
    store: StoreSpec | None = None
    """Where to look for the next collector, if this one can move."""


class GetSnapshot(Message, frozen=True):
    run: Name
    worst: Count | None = None
    """How many of the worst ranks will do. All of a large job's take seconds."""


class SnapshotAnswer(Message, frozen=True):
    snapshot: Snapshot
    ranks_left_out: int = 0


class GetFrame(Message, frozen=True):
    run: Name
    wanted: Wanted = Wanted()


class FrameAnswer(Message, frozen=True):
    frame: Frame


class GetEvents(Message, frozen=True):
    run: Name
    after: Count = 0


class Events(Message, frozen=True):
    events: tuple[Event, ...]


class GetStacks(Message, frozen=True):
    """Answered at once with what is known. Ask once with `refresh`, then again until complete."""

    run: Name
    refresh: bool = False
    initial_rank: Rank | None = None


class Stacks(Message, frozen=True):
    groups: tuple[StackGroup, ...]
    """The unusual stacks come first."""


class RestartRequest(Message, frozen=True):
    run: Name
    id: Name
    """Chosen by the sender, so that asking twice restarts once."""
    asked_by: Name
    when: Literal["now", "checkpoint"] = "now"
    exclude_ranks: Annotated[tuple[Rank, ...], Meta(max_length=4096)] = ()
    exclude_hosts: Annotated[tuple[Name, ...], Meta(max_length=512)] = ()
    reason: Line = ""
    generation: Count | None = None
    """What the operator was looking at. The order is refused if the job has moved on, and ranks
    change their numbers only with the generation."""


def orders_for(
    plain: RestartRequest, rank: int | None = None, host: str | None = None
) -> dict[Choice, RestartRequest]:
    """The restarts that the dashboard offers. `plain` restarts now, with all ranks."""
    orders: dict[Choice, RestartRequest] = {
        "now": plain,
        "checkpoint": replace(plain, when="checkpoint"),
    }
    if rank is not None:
        orders["without_rank"] = replace(plain, exclude_ranks=(rank,))
    if host is not None:
        orders["without_host"] = replace(plain, exclude_hosts=(host,))
    return orders


class Verdict(Message, frozen=True):
    verdict: Literal["accepted", "merged", "refused"]
    reason: str
    generation: Count
    """The generation to wait for."""
