"""A rank's memory, while it keeps growing."""

from typing import Literal

from nvres.wire.base import Count, Name, Seconds, Symptom
from nvres.wire.locations import Location


class MemoryGrowth(Symptom, frozen=True):
    """A `grown` of 0 takes back an earlier report."""

    used: Count = 0
    """In bytes, as are the next two."""
    grown: Count = 0
    """By how much it has grown in the last `seconds`."""
    free: Count | None = None
    seconds: Seconds = 0
    of: Literal["host", "gpu"] = "host"
    location: Location | None = None
    """The line that makes what is kept."""
    holder: Name | None = None
    """The list or dictionary that keeps it, as in "trainer.history"."""
    steps: Count = 0
    """How many steps those `seconds` held."""
