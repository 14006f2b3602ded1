"""Profiling a running job: what the operator, the collector and the chosen ranks say.

The operator drives it all. Each of its requests renews the ranks' orders, each order brings a
report, and a trace comes one part at a time. So any message may be lost, and silence ends it.
"""

from typing import Annotated, Literal

from msgspec import Meta

from nvres.wire.base import Amount, Count, Line, Message, Name, Rank, Record, Seconds
from nvres.wire.telemetry import SectionKind

MOST_RANKS = 16
MOST_STEPS = 50
MOST_TRACE_BYTES = 512_000_000
"""Of one rank's trace, before it is compressed."""
PART_BYTES = 128 * 1024
PART_SECONDS = 0.04
"""The least time between two parts from one rank, which keeps it within its rate of messages."""
PATIENCE_SECONDS = 15.0
"""A profile ends when its operator has been silent for this long."""

Stage = Literal["waiting", "recording", "saving", "done", "failed"]
_Steps = Annotated[int, Meta(ge=1, le=MOST_STEPS)]


class StartProfile(Message, frozen=True):
    run: Name
    id: Name
    """Chosen by the sender, so that asking twice starts one profile."""
    asked_by: Name
    generation: Count
    """Ranks change their numbers only with the generation."""
    ranks: Annotated[tuple[Rank, ...], Meta(min_length=1, max_length=MOST_RANKS)]
    steps: _Steps


class GetProfile(Message, frozen=True):
    run: Name
    id: Name


class GetTrace(Message, frozen=True):
    """Answered with a `TracePart` once the rank has sent that."""

    run: Name
    id: Name
    rank: Rank
    offset: Count


class EndProfile(Message, frozen=True):
    run: Name
    id: Name


class RankProfile(Record, frozen=True):
    rank: Rank
    stage: Stage = "waiting"
    recorded: Count = 0
    """How many steps."""
    size: Count = 0
    """The bytes of its compressed trace, once it is done."""
    clock_ahead: tuple[float, float] | None = None
    """The least and the most seconds by which its wall clock is ahead of the collector's."""


class ProfileStatus(Message, frozen=True):
    """The answer to all requests but `GetTrace`. A profile that has failed gets `Refused`."""

    ranks: tuple[RankProfile, ...] = ()


class ProfileOrder(Message, frozen=True):
    id: Name
    generation: Count
    steps: _Steps
    sent: Amount
    """On the collector's clock."""
    first: Count | None = None
    """The index of the first step to record. None until all chosen ranks have reported."""
    is_wanted: bool = True


class DisturbedSteps(Message, frozen=True):
    """Goes to all ranks, since they wait for those that profile. These steps are not scored."""

    generation: Count
    first: Count
    steps: _Steps


class ProfileReport(Message, frozen=True):
    id: Name
    stage: Stage
    step_count: Count
    step_seconds: Seconds = 0
    recorded: Count = 0
    size: Count = 0
    problem: Line = ""
    is_busy: bool = False
    """The rank is starting or stopping the profiler, which holds the GIL and is no hang."""
    clocks: tuple[Amount, Amount] | None = None
    """In the answer to an order: its `sent`, and the rank's wall clock."""


class TraceWanted(Message, frozen=True):
    id: Name
    offset: Count


class TracePart(Message, frozen=True):
    """The parts add up to a zlib stream: torch's trace, a zero byte, and `TraceNotes` as JSON."""

    id: Name
    offset: Count
    data: Annotated[bytes, Meta(max_length=PART_BYTES)]


class TraceNotes(Record, frozen=True):
    """What nvres knows of the recorded steps. Times are nanoseconds on the rank's wall clock."""

    first: Count
    """The index of the first step."""
    after_step: Count
    """The job's own number for the step before that."""
    boundaries: Annotated[tuple[int, ...], Meta(min_length=2)]
    sections: tuple[tuple[int, tuple[Name, SectionKind] | None], ...] = ()
    """Each change of the innermost section."""
    on_gpu: bool = False
    is_whole: bool = True
    """The GPU had caught up with the CPU when the trace began and when it ended."""


Request = StartProfile | GetProfile | GetTrace | EndProfile
FromRank = ProfileReport | TracePart
ToRank = ProfileOrder | DisturbedSteps | TraceWanted
FromCollector = ToRank | ProfileStatus | TracePart
