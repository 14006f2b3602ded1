"""What a rank that stands still, or has left, tells of itself."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from msgspec import Meta

from nvres.wire import limits
from nvres.wire.base import Count, Line, Name, Rank, Record, Size
from nvres.wire.locations import Location

Shapes = Annotated[
    tuple[Annotated[tuple[Count, ...], Meta(max_length=limits.DIMENSIONS)], ...],
    Meta(max_length=limits.SHAPES),
]
Ranges = Annotated[tuple[tuple[Rank, Size, Size], ...], Meta(max_length=limits.RANGES)]
"""Rank numbers, packed as the arguments of `range`."""
Activity = Literal[
    "waiting", "creating_group", "loading", "debugging", "exiting", "polling", "running", "blocked"
]


class Group(Record, frozen=True):
    name: Name
    members: Ranges = ()
    """In the order of their ranks within the group. Empty if they are unknown."""
    description: Name = ""
    finished: Count | None = None
    """The number of the last collective that this rank has finished in it."""


class Operation(Record, frozen=True):
    """A collective, a send or a receive."""

    group: Name
    name: Name
    number: Count
    """Its place among the group's collectives. See `Recording.transfers` for the exception."""
    sizes: Shapes = ()
    elements: Count = 0
    dtype: Name = ""
    state: Literal["queued", "unfinished", "done"] = "unfinished"
    """It is "queued" only if the GPU is known not to have started it."""
    on_gpu: bool = False
    peer: Rank | None = None
    """The other end of a send or a receive."""
    caller: Name = ""
    """The part of torch that issued it, such as "DDP"."""
    location: Location | None = None
    repeats: Count = 0
    """How many earlier operations of this rank were the same, from the same line."""


_Operations = Annotated[tuple[Operation, ...], Meta(max_length=limits.OPERATIONS)]


class Recording(Record, frozen=True):
    """The end of one rank's flight recorder."""

    groups: Annotated[tuple[Group, ...], Meta(max_length=limits.OPERATIONS)] = ()
    operations: _Operations = ()
    """The oldest unfinished ones, and each group's last few that are done, in their order."""
    transfers: _Operations = ()
    """Gloo records no sends or receives, so nvres counts them.

    Here is the last to and from each peer, with the count as its number. The newest comes last.
    """


class Departure(Record, frozen=True):
    """How a rank came to stop training."""

    location: Location | None = None
    """Where it called `sys.exit`, or else the loop whose loader ran out."""
    batches: Count | None = None
    """How many its loader gave, if that ran out after its last step."""


class Standstill(Record, frozen=True):
    """What a rank's training thread is doing."""

    activity: Activity
    location: Location | None = None
    """The user's innermost line: in the loader's worker, if the rank waits for one."""
    call: Name = ""
    """The function of torch's that the user's code called, such as "barrier"."""
    raised: Line = ""
    """The exception that it is handling, unless that only echoes another rank's fault."""
    raised_at: Location | None = None
    worker: Count | None = None
    """The loader's worker that it waits for."""
    asked_size: Count | None = None
    asked_rank: Count | None = None
    """What the script passed to `init_process_group`."""
    departure: Departure | None = None
    recording: Recording | None = None
    """Read on request, and by a rank that dies of a collective's error."""
    problem: Line = ""
    """Why something is missing here."""


def pack_ranks(ranks: Iterable[int]) -> Ranges:
    """Empty if they are too irregular to send."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank >= runs[-1][1]:
            first, stop, step = runs[-1]
            if stop == first + 1 or rank == stop - 1 + step:
                runs[-1] = [first, rank + 1, rank - stop + 1]
                continue
        runs.append([rank, rank + 1, 1])
    return tuple((a, b, c) for a, b, c in runs) if len(runs) <= limits.RANGES else ()


def unpack_ranks(ranges: Ranges) -> Iterator[int]:
    for arguments in ranges:
        yield from range(*arguments)
