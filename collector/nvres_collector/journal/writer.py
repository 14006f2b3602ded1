"""Writes one run's journal, and keeps it under its cap by thinning old timings and snapshots.

A block stays while its age, in blocks, is under `reach` times the largest power of two that
divides its number. So the last `reach` blocks are whole, then every second is left, then every
fourth, and so on back to block 0. The first and the newest always stay, and so does every event.
"""

import logging
import os
import socket
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from nvres.wire.discovery import private_folder
from nvres.wire.views import Event, Snapshot
from nvres_collector.control.state import SaveState, StateEncoder
from nvres_collector.journal import layout
from nvres_collector.journal.layout import Batch, Entry, HostBatches, RunRecord, Series

_LOCAL_FILE_SYSTEMS = frozenset(
    "apfs bcachefs btrfs ext2 ext3 ext4 f2fs hfs overlay ramfs tmpfs xfs zfs".split()  # noqa: SIM905
)
_BUSY_SECONDS = 0.05
_WAL_BYTES = 8 * 1024 * 1024
# These bound memory while the file can't be written.
_WAITING_EVENTS = 10_000
_WAITING_SNAPSHOTS = 8
_WAITING_BATCHES = 65_536
_BATCHES_PER_BLOB = 512
_MOST_COMPRESSED = 4_096
"""To compress more batches than this each second would cost more CPU than scoring them."""
_BLOCK_SECONDS = 10
"""Ranks report at different moments, so only a stretch of time holds whole steps."""
_BLOCKS_UNDER_CAP = 16
_SERIES: tuple[Series, ...] = ("snapshots", "timings")
_FILL = 0.85
_SHRINK = 0.7
_LEAST_REACH = 1 / 1024
_ROWS_AT_ONCE = 512
_DELETES_AT_ONCE = 16
_log = logging.getLogger(__name__)


def is_local(path: Path) -> bool:
    """A write-ahead log needs memory shared with readers, so any doubt counts as "no"."""
    path = path.resolve()
    kind, depth = "", -1
    with suppress(OSError, psutil.Error):
        for mount in psutil.disk_partitions(all=True):
            if path.is_relative_to(mount.mountpoint) and len(mount.mountpoint) >= depth:
                kind, depth = mount.fstype, len(mount.mountpoint)
    return kind in _LOCAL_FILE_SYSTEMS


class Writer:
    """It opens the file on first use, and again after `close`.

    A collector that has been succeeded may wake up. It then adds only its decisions, which readers
    tell apart by their term.
    """

    def __init__(self, run: str) -> None:
        self.term: int | None = None
        self._run = run
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            connection = self._connection = self._connection or self._open()
            with connection:
                yield connection

    def save(
        self,
        record: RunRecord | None,
        documents: Mapping[str, bytes],
        events: Iterable[Event] = (),
        entries: Iterable[Entry] = (),
    ) -> None:
        rows = [(event.number, event.time, layout.encode(event)) for event in events]
        with self.transaction() as connection:
            if self._begin_as_owner(connection):
                if record:
                    row = msgspec.structs.astuple(record)
                    connection.execute("REPLACE INTO run VALUES (?,?,?,?,?,?,?,?,?,?)", row)
                connection.executemany("REPLACE INTO documents VALUES (?,?)", documents.items())
                connection.executemany("REPLACE INTO events VALUES (?,?,?)", rows)
            for term, body, is_whole in entries:
                if is_whole:
                    connection.execute("DELETE FROM decisions WHERE term <= ?", [term])
                connection.execute("INSERT INTO decisions VALUES (NULL,?,?)", (term, body))

    def append(self, series: Series, block: int, time: float, body: bytes) -> None:
        with self.transaction() as connection:
            if self._begin_as_owner(connection):
                connection.execute(f"INSERT INTO {series} VALUES (NULL,?,?,?)", (block, time, body))

    def last_block(self, series: Series) -> int:
        with self.transaction() as connection:
            query = f"SELECT block FROM {series} ORDER BY id DESC LIMIT 1"
            row = connection.execute(query).fetchone()
        return int(row[0]) if row else -1

    def has_ledger(self) -> bool:
        with self.transaction() as connection:
            query = "SELECT 1 FROM documents WHERE name = 'ledger'"
            return connection.execute(query).fetchone() is not None

    def used_bytes(self) -> int:
        with self.transaction() as connection:
            pages, free, size = (
                connection.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "freelist_count", "page_size")
            )
        return int((pages - free) * size)

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection:
                with suppress(sqlite3.Error):  # Leave one file, which reads anywhere.
                    connection.execute("PRAGMA journal_mode = DELETE")
                connection.close()

    def _begin_as_owner(self, connection: sqlite3.Connection) -> bool:
        """Takes the file's lock first, so that no successor comes in after the look."""
        connection.execute("BEGIN IMMEDIATE")
        query = "SELECT 1 FROM decisions WHERE term > ? LIMIT 1"
        return connection.execute(query, [self.term]).fetchone() is None

    def _open(self) -> sqlite3.Connection:
        path = layout.path_of(self._run)
        private_folder(layout.FOLDER)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)
        try:
            # What has reached the kernel survives a killed collector, which is all that is asked.
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("PRAGMA secure_delete = OFF")
            if connection.execute("PRAGMA page_count").fetchone()[0] == 0:
                connection.executescript(layout.SCHEMA)
            layout.check_format(connection.execute, path)
            connection.execute(f"PRAGMA journal_mode = {'WAL' if is_local(path) else 'TRUNCATE'}")
            connection.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
        except BaseException:
            connection.close()
            raise
        return connection


class RunRecorder:
    """The server's thread adds; one thread writes decisions, and another observations."""

    def __init__(self, run: str, port: int, cap: int) -> None:
        self.writer = Writer(run)
        self.batches: deque[Batch | HostBatches] = deque(maxlen=_WAITING_BATCHES)
        self.may_replace_ledger: bool | None = True
        """None if the ledger began blank, and the file has yet to be searched for an older one."""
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
            self._record, self.writer.term = record, state.serials.term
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
        compress = len(self.batches) <= _MOST_COMPRESSED
        for _ in range(0, len(self.batches), _BATCHES_PER_BLOB):
            batches = [
                self.batches.popleft() for _ in range(min(len(self.batches), _BATCHES_PER_BLOB))
            ]
            self._write_batches(batches, compress)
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
        if self.may_replace_ledger is None:
            self.may_replace_ledger = not self.writer.has_ledger()
            if not self.may_replace_ledger:
                _log.warning(
                    "the journal of %s could not be read when the run was taken over, so its "
                    "report accounts only for the time until then",
                    snapshot.run,
                )
        with self._saving:  # Or an older record could overwrite a newer one.
            record = None if self._entries else self._record
            self.writer.save(record, {"ledger": ledger} if self.may_replace_ledger else {})

    def _write_batches(self, batches: list[Batch | HostBatches], compress: bool) -> None:
        if not self._has_room:
            return
        now = time.time()
        is_large = self._block_bytes > self._cap / _BLOCKS_UNDER_CAP
        if is_large or not 0 <= now - self._block_began < _BLOCK_SECONDS:
            self._timing_block += 1
            self._block_began, self._block_bytes = now, 0
        body = layout.pack(batches, compress)
        self._block_bytes += len(body)
        self.writer.append("timings", self._timing_block, now, body)


def is_kept(block: int, newest: int, reach: float) -> bool:
    return block in (0, newest) or newest - block < reach * (block & -block)


def thin(writer: Writer, cap: int) -> bool:
    """Whether there is room afterwards."""
    if writer.used_bytes() <= cap:
        return True
    rows = {series: list(_rows(writer, series)) for series in _SERIES}
    reach = {series: float(rows[series][-1][1]) for series in _SERIES if rows[series]}
    while reach and writer.used_bytes() > cap * _FILL:
        series = max(reach, key=lambda name: sum(size for _, _, size in rows[name]))
        reach[series] *= _SHRINK
        rows[series] = _drop(writer, series, rows[series], reach[series])
        if reach[series] < _LEAST_REACH:
            del reach[series]
    return writer.used_bytes() <= cap


def _rows(writer: Writer, series: Series) -> Iterator[tuple[int, int, int]]:
    query = f"SELECT id, block, length(body) FROM {series} WHERE id > ? ORDER BY id LIMIT ?"
    last = 0
    while True:
        with writer.transaction() as connection:
            page = connection.execute(query, (last, _ROWS_AT_ONCE)).fetchall()
        if not page:
            return
        yield from page
        last = page[-1][0]


def _drop(
    writer: Writer, series: Series, rows: list[tuple[int, int, int]], reach: float
) -> list[tuple[int, int, int]]:
    newest = rows[-1][1]
    doomed = [row[:1] for row in rows if not is_kept(row[1], newest, reach)]
    for start in range(0, len(doomed), _DELETES_AT_ONCE):
        with writer.transaction() as connection:
            some = doomed[start : start + _DELETES_AT_ONCE]
            connection.executemany(f"DELETE FROM {series} WHERE id = ?", some)
    return [row for row in rows if is_kept(row[1], newest, reach)]
