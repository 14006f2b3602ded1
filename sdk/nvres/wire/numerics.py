"""What a rank knows of the numbers that it computes."""

from typing import Annotated, Literal

from msgspec import Meta

from nvres.wire.base import Count, Name, Record, Size, Symptom
from nvres.wire.locations import Location

MODELS = 8
PARTS = 4
SAMPLES = 12

Call = Literal["bypass", "no_sync", "load", "clip", "step"]
"""The calls that can part replicas. A bypass is a forward pass that goes round DDP's wrapper."""
Where = Literal["input", "loss", "gradient", "weights"]


class Sample(Record, frozen=True):
    """A replica just before an update."""

    tick: Count
    """Counts the exchanges of gradients, and the updates that had none. Peers count alike."""
    step: Count
    sums: Annotated[tuple[Count, ...], Meta(max_length=PARTS)]
    """A checksum of each part of the parameters."""
    gradient: Count | None = None
    """A checksum of one gradient."""
    rate: float | None = None
    skipped: Count = 0
    """How many ticks so far had no update."""
    loaded: Count = 0
    """The last tick after which weights were loaded."""


class Replica(Record, frozen=True):
    name: Name
    """The same on the `size` ranks whose parameters should be equal, and on no other."""
    size: Size
    samples: Annotated[tuple[Sample, ...], Meta(max_length=SAMPLES)]
    """The newest comes last."""
    parts: Annotated[tuple[Name, ...], Meta(max_length=PARTS)] = ()
    """Which parameters each sum covers."""
    unsynced: Literal["bypass", "no_sync"] | None = None
    """Why it has been updated with gradients that were not averaged."""
    lines: dict[Call, Location] | None = None


class Checksums(Symptom, frozen=True):
    replicas: Annotated[tuple[Replica, ...], Meta(max_length=MODELS)] = ()


class BadNumbers(Symptom, frozen=True):
    """The first NaN or infinity that this rank saw. A `where` of None takes a report back.

    A collector that is started after the NaN is not told of it.
    """

    where: Where | None = None
    """In all but the weights, it arose while they were still finite."""
    step: Count = 0
    world_size: Size = 1
    is_nan: bool = False
    is_applied: bool = False
    """It has reached the weights. Until then the script may yet skip the update."""
    is_old: bool = False
    """The peers have had the time to report too."""
    location: Location | None = None
    tick: Count | None = None
    """As in a `Sample`, if every rank of the job has the whole model and computes its own loss."""
    is_stage: bool = False
    """The rank is a stage of a pipeline, so its numbers come from other ranks."""
