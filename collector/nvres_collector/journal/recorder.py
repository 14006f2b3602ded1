"""One run's journal: what waits to be written, and the writing of it."""

import socket
import threading
import time
from collections import deque

from msgspec.structs import replace

from nvres.wire.views import Event, Snapshot
from nvres_collector.control.actions import SaveState, StateEncoder
from nvres_collector.journal import layout
from nvres_collector.journal.layout import Batch, Entry, RunRecord
from nvres_collector.journal.thinning import thin
from nvres_collector.journal.writer import Writer

# These bound memory while the file can't be written.
_WAITING_EVENTS = 10_000
_WAITING_SNAPSHOTS = 8
_WAITING_BATCHES = 65_536
_BATCHES_PER_BLOB = 512
_BLOCK_SECONDS = 10
"""Ranks report at different moments, so only a stretch of time holds whole steps."""
_BLOCKS_UNDER_CAP = 16


class Recorder:
    """The server's thread adds; one thread writes decisions, and another observations."""

    def __init__(self, run: str, port: int, cap: int) -> None:
        self.writer = Writer(run)
        self.batches: deque[Batch] = deque(maxlen=_WAITING_BATCHES)
        self._port, self._cap = port, cap
        self._record: RunRecord | None = None
        self._encoder = StateEncoder()
        self._entries: list[Entry] = []
        self._events: deque[Event] = deque(maxlen=_WAITING_EVENTS)
        self._snapshots: deque[tuple[Snapshot, bytes]] = deque(maxlen=_WAITING_SNAPSHOTS)
        self._adding = threading.Lock()
        self._saving = threading.Lock()
        self._knows_blocks = False
        self._snapshot_block = self._timing_block = -1
        self._block_began, self._block_bytes = 0.0, 0
        self._has_room = True

    @property
    def has_ended(self) -> bool:
        """Without a record, it was made for a late word about a run that was let go."""
        return self._record is None or self._record.ended

    @property
    def is_written(self) -> bool:
        return not (self._entries or self._events or self._snapshots or self.batches)

    def resume(self, record: RunRecord) -> None:
        self._record = record

    def add_state(self, save: SaveState) -> None:
        state, lifecycle, last = save.state, save.state.lifecycle, self._record
        word = last.state if last else "starting"
        if lifecycle.outcome:
            word = "finished" if lifecycle.outcome.ok else "failed"
        record = RunRecord(
            run=state.run,
            job=state.ref.name,
            started=state.started,
            updated=max(state.started, lifecycle.phase_began, last.updated if last else 0),
            state=word,
            generation=lifecycle.generation,
            world_size=state.members.active_world_size,
            ended=state.has_ended,
            machine=socket.gethostname(),
            port=self._port,
        )
        body, is_whole = self._encoder.encode(save)
        with self._adding:
            self._record = record
            if is_whole:
                self._entries = []
            self._entries.append((state.serials.term, body, is_whole))

    def add_event(self, event: Event) -> None:
        with self._adding:
            self._events.append(event)

    def add_snapshot(self, snapshot: Snapshot, ledger: bytes) -> None:
        if last := self._record:
            word = last.state if last.ended else snapshot.state
            self._record = replace(last, state=word, updated=max(last.updated, snapshot.time))
        self._snapshots.append((snapshot, ledger))

    def write_decisions(self) -> None:
        """The state and the events, together or not at all. After a failure they still wait."""
        with self._saving:
            with self._adding:
                record, waiting, events = self._record, self._entries, list(self._events)
                entries = list(waiting)
            if not (entries or events):
                return
            self.writer.save(record, {}, events, entries)
            with self._adding:
                del waiting[: len(entries)]  # A whole state may have begun another list meanwhile.
                while events and self._events and self._events[0].number <= events[-1].number:
                    self._events.popleft()

    def write_observations(self) -> None:
        if not (self._snapshots or self.batches):
            return
        if not self._knows_blocks:
            self._carry_on()
        for _ in range(0, len(self.batches), _BATCHES_PER_BLOB):
            batches = [
                self.batches.popleft() for _ in range(min(len(self.batches), _BATCHES_PER_BLOB))
            ]
            self._write_batches(batches)
        for _ in range(len(self._snapshots)):
            self._write_snapshot(*self._snapshots.popleft())
        self._has_room = thin(self.writer, self._cap)

    def _carry_on(self) -> None:
        """From where an earlier collector stopped, if there was one."""
        self._snapshot_block = self.writer.last_block("snapshots")
        self._timing_block = self.writer.last_block("timings")
        self._knows_blocks = True

    def _write_snapshot(self, snapshot: Snapshot, ledger: bytes) -> None:
        self.writer.append(
            "snapshots", self._snapshot_block + 1, snapshot.time, layout.pack(snapshot)
        )
        self._snapshot_block += 1
        with self._saving:  # Or an older record could overwrite a newer one.
            record = None if self._entries else self._record
            self.writer.save(record, {"ledger": ledger})

    def _write_batches(self, batches: list[Batch]) -> None:
        if not self._has_room:
            return
        now = time.time()
        is_large = self._block_bytes > self._cap / _BLOCKS_UNDER_CAP
        if is_large or not 0 <= now - self._block_began < _BLOCK_SECONDS:
            self._timing_block += 1
            self._block_began, self._block_bytes = now, 0
        body = layout.pack(batches)
        self._block_bytes += len(body)
        self.writer.append("timings", self._timing_block, now, body)
