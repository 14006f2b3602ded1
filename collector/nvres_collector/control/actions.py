"""What the core asks of the shell. Within a batch, everything is journalled before it is sent."""

from collections.abc import Sequence

from msgspec import Struct

from nvres.wire.codec import FromCollector
from nvres.wire.telemetry import Timings
from nvres.wire.views import Event, Snapshot
from nvres_collector.control.state import JobState


class Send(Struct, gc=False):
    peers: Sequence[bytes]
    message: FromCollector


class SaveState(Struct, gc=False):
    state: JobState


class SaveEvent(Struct, gc=False):
    run: str
    event: Event


class SaveTimings(Struct, gc=False):
    run: str
    generation: int
    rank: int
    timings: Timings


class SaveSnapshot(Struct, gc=False):
    """With all ranks. About once a second, less often for a large job, and when it ends."""

    snapshot: Snapshot


Action = Send | SaveState | SaveEvent | SaveTimings | SaveSnapshot
