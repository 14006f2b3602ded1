"""What a rank that stands still, or has left, tells of itself."""

from nvres.wire.base import Count, Record
from nvres.wire.locations import Location


class Departure(Record, frozen=True):
    """How a rank came to stop training."""

    location: Location | None = None
    """Where it called `sys.exit`, or else the loop whose loader ran out."""
    batches: Count | None = None
    """How many its loader gave, if that ran out after its last step."""
