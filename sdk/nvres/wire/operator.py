"""An operator's requests and their answers. Each needs no hello, and may get `Refused`."""

from typing import Annotated, Literal

from msgspec import Meta

from nvres.wire.base import Count, Line, Message, Name, Rank
from nvres.wire.frames import Frame, Wanted
from nvres.wire.views import Event, JobSummary, Snapshot, StackGroup


class ListJobs(Message, frozen=True):
    pass


class Jobs(Message, frozen=True):
    jobs: tuple[JobSummary, ...]
    may_restart: bool
    """False for a view-only key."""


class GetSnapshot(Message, frozen=True):
    run: Name


class SnapshotAnswer(Message, frozen=True):
    snapshot: Snapshot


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
    """The odd ones first."""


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


class Verdict(Message, frozen=True):
    verdict: Literal["accepted", "merged", "refused"]
    reason: str
    generation: Count
    """The generation to wait for."""
