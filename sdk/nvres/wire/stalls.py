"""The pauses with which a rank has held up its steps."""

from typing import Annotated, Literal

from msgspec import Meta

from nvres.wire.base import Amount, Count, Record, Seconds, Symptom
from nvres.wire.locations import Location

Cause = Literal["gc", "save", "loader", "other"]
MOST_PLACES = 4
MOST_PAUSES = 12


class Pause(Record, frozen=True, array_like=True):
    step: Count
    """Its step's index, which lines up across ranks."""
    at: Seconds
    """When that step ended, counted from the generation's first step."""
    seconds: Seconds
    """By how much it made the step longer."""
    starved: Amount = 0.0
    """The share of the step in which the training thread was runnable but had no CPU."""


class Stall(Record, frozen=True):
    """The latest pauses in one place, the oldest first."""

    cause: Cause
    pauses: Annotated[tuple[Pause, ...], Meta(max_length=MOST_PAUSES)]
    location: Location | None = None
    """None for garbage collections that begin on no particular line."""
    inside: Location | None = None
    """The innermost frame, if that is a library's."""
    at_new_epoch: bool = False
    """The loader was starting its workers, or fetching an epoch's first batch."""


class Stalls(Symptom, frozen=True):
    """All places in which the rank still pauses. An empty one takes back an earlier report."""

    stalls: Annotated[tuple[Stall, ...], Meta(max_length=MOST_PLACES)] = ()
