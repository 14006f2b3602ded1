"""What the core asks of the shell. Within a batch, everything is journalled before it is sent."""

from collections.abc import Sequence

from msgspec import Struct

from nvres.wire.codec import FromCollector
from nvres.wire.views import Event, Snapshot
from nvres_collector.control.state import JobState
from nvres_collector.control.status import Observation


class Send(Struct, gc=False):
    peers: Sequence[bytes]
    message: FromCollector


class SaveState(Struct, gc=False):
    state: JobState


class SaveEvent(Struct, gc=False):
    run: str
    event: Event


class SaveSnapshot(Struct, gc=False):
    """The monitor makes one about once a second, less often for a large job, and when it ends."""

    snapshot: Snapshot
    ledger: bytes
    """The run's `Ledger` at that moment, encoded."""


Action = Send | SaveState | SaveEvent | SaveSnapshot | Observation
