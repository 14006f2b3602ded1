"""Writes one run's file, from any thread, in transactions short enough to wait for."""

import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from nvres.wire.discovery import private_folder
from nvres.wire.views import Event
from nvres_collector.journal import layout
from nvres_collector.journal.layout import Entry, RunRecord, Series

_LOCAL_FILE_SYSTEMS = frozenset(
    "apfs bcachefs btrfs ext2 ext3 ext4 f2fs hfs overlay ramfs tmpfs xfs zfs".split()  # noqa: SIM905
)
_BUSY_SECONDS = 0.05
_WAL_BYTES = 8 * 1024 * 1024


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
    """It opens the file on first use, and again after `close`."""

    def __init__(self, run: str) -> None:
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
            connection.execute(f"INSERT INTO {series} VALUES (NULL,?,?,?)", (block, time, body))

    def last_block(self, series: Series) -> int:
        with self.transaction() as connection:
            query = f"SELECT block FROM {series} ORDER BY id DESC LIMIT 1"
            row = connection.execute(query).fetchone()
        return int(row[0]) if row else -1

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
