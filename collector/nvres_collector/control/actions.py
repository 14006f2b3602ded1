"""What control asks of the shell. Within a batch, everything is journalled before it is sent."""

from collections.abc import Sequence

from msgspec import Struct, msgpack

from nvres.wire.codec import FromCollector
from nvres.wire.views import Event, Snapshot
from nvres_collector.control.changes import Change
from nvres_collector.control.state import JobState
from nvres_collector.control.status import Observation

_LEAST_BYTES_OF_CHANGES = 32 * 1024


class Send(Struct, gc=False):
    peers: Sequence[bytes]
    message: FromCollector


class SaveState(Struct, gc=False):
    """It must be stored before control is called again, since `state` goes on changing."""

    state: JobState
    changes: Sequence[Change] | None = None
    """What led to it from the last one that was saved. None if it is to be stored whole."""


class SaveEvent(Struct, gc=False):
    run: str
    event: Event


class SaveSnapshot(Struct, gc=False):
    """The monitor makes one about once a second, less often for a large job, and when it ends."""

    snapshot: Snapshot
    ledger: bytes
    """The run's `Ledger` at that moment, encoded."""


Action = Send | SaveState | SaveEvent | SaveSnapshot | Observation


class StateEncoder:
    """Turns one run's `SaveState` actions into the entries that `JobState.restore` reads.

    It stores the state whole only once the changes have outgrown it, so that the average cost of
    a decision does not depend on the size of the job.
    """

    def __init__(self) -> None:
        self._term = self._room = 0

    def encode(self, save: SaveState) -> tuple[bytes, bool]:
        """Returns an entry, and whether it is a whole state, which replaces all before it."""
        term = save.state.serials.term
        if save.changes is not None and term == self._term and self._room > 0:
            entry = msgpack.encode(save.changes)
            self._room -= len(entry)
            return entry, False
        entry = msgpack.encode(save.state)
        self._term, self._room = term, max(2 * len(entry), _LEAST_BYTES_OF_CHANGES)
        return entry, True
