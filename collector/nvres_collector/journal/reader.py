"""Reads a journal that another host may be writing, with no write and no lock.

SQLite's own readers write: they keep an index beside a write-ahead log, and undo a transaction
whose writer holds no lock. Where locks are local to each host, that writer may be alive. So a
query reads the file as if it could not change, and counts only if it did not. A file that has a log
or half a transaction beside it is copied, and SQLite repairs the copy.
"""

import os
import shutil
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from nvres.wire.packed_timings import PackedTimings, by_rank, pack
from nvres.wire.views import Event, Snapshot
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.state import JobState
from nvres_collector.journal import layout
from nvres_collector.journal.layout import Batch, Decisions, HostBatches, JournalError, RunRecord

Purpose = Literal["read", "list", "recover"]
"""To list a run, the start of its file will do. Only the file's own writer may recover it."""

_HEADER_BYTES, _SIDE_HEADER_BYTES = 100, 32
_LISTED_BYTES = 64 * 1024
"""The schema and the table `run` are the first pages."""
_LEAST_TRIES = 5
_RETRY_SECONDS = 0.001
_STALLED_SECONDS = 0.05
_UNLOCKED = "mode=ro&immutable=1"
_MEMORY = "/dev/shm"
_BUSY_SECONDS = 3.0
_BLOBS_AT_ONCE = 32
_EVENTS_AT_ONCE = 1_000
_Row = TypeVar("_Row")


class KeepsChanging(Exception):
    """The writer never paused for as long as the query takes."""


class NoRoom(Exception):
    """For the copy."""


class _Version(NamedTuple):
    """Equal before and after a reading only if what was read belongs together."""

    header: bytes
    """It counts the transactions, while there is no log."""
    modified: int
    log_header: bytes
    """It changes when the log starts over. Until then, the log has every page that has changed."""
    undo_header: bytes
    """Of the rollback journal: random, and there only during a transaction."""


class Access:
    def __init__(self, path: Path, patience: float, purpose: Purpose) -> None:
        self._path, self._patience, self._purpose = path.resolve(), patience, purpose
        self._own: sqlite3.Connection | None = None
        """To a file that nobody else writes."""
        if purpose == "recover":
            self._own = _connect(self._path, "mode=rw")

    def close(self) -> None:
        if self._own:
            self._own.close()

    def rows(self, query: str, arguments: Sequence[object] = ()) -> list[Any]:
        if self._own:
            return self._own.execute(query, arguments).fetchall()
        deadline = time.monotonic() + self._patience
        for tries in count(1):
            before = self._version()
            try:
                if before.log_header or (before.undo_header and self._is_stalled(before)):
                    self._own = self._repaired_copy(before)
                elif not before.undo_header:
                    with closing(_connect(self._path, _UNLOCKED)) as connection:
                        rows = connection.execute(query, arguments).fetchall()
                    if self._version() == before:
                        return rows
            except (sqlite3.DatabaseError, UnicodeDecodeError):
                if self._version() == before:
                    raise
            if self._own:
                return self.rows(query, arguments)
            if tries >= _LEAST_TRIES and time.monotonic() > deadline:
                break
            time.sleep(_RETRY_SECONDS)
        raise KeepsChanging

    def _version(self) -> _Version:
        log, _, undo = layout.side_files(self._path)
        # On both sides of the header, so that no transaction slips between the looks.
        undo_header = _side_header(undo)
        with self._path.open("rb", buffering=0) as file:  # Unlike `stat`, it makes NFS ask anew.
            header, modified = file.read(_HEADER_BYTES), os.fstat(file.fileno()).st_mtime_ns
        return _Version(header, modified, _side_header(log), undo_header or _side_header(undo))

    def _is_stalled(self, version: _Version) -> bool:
        """To wait for a living writer is cheaper than to copy."""
        deadline = time.monotonic() + _STALLED_SECONDS
        while self._version() == version:
            if time.monotonic() > deadline:
                return True
            time.sleep(_RETRY_SECONDS)
        return False

    def _repaired_copy(self, version: _Version) -> sqlite3.Connection | None:
        """None if the file changed meanwhile."""
        causes = []
        for place in (None, _MEMORY):  # A full disk must not hide the runs from a new collector.
            try:
                with tempfile.TemporaryDirectory(prefix="nvres-", dir=place) as folder:
                    copy = self._copy_to(Path(folder))
                    if self._version() != version:
                        return None
                    _repair(copy)
                    return _connect(copy, _UNLOCKED)  # It outlives the file's name.
            except OSError as error:
                causes.append(error.strerror)
        raise NoRoom(causes[0])

    def _copy_to(self, folder: Path) -> Path:
        copy = folder / "journal"
        if self._purpose == "list":
            with self._path.open("rb") as file:
                copy.write_bytes(file.read(_LISTED_BYTES))
                os.truncate(copy, os.fstat(file.fileno()).st_size)
        else:
            shutil.copyfile(self._path, copy)
        # The log comes last, so that it is at least as new as any page.
        for side in ("-journal", "-wal"):
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{self._path}{side}", f"{copy}{side}")
        return copy


def _repair(copy: Path) -> None:
    with closing(_connect(copy, "mode=rw")) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA journal_mode = DELETE")


def _connect(path: Path, how: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?{how}", uri=True, check_same_thread=False)


def _side_header(path: Path) -> bytes:
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        return file.read(_SIDE_HEADER_BYTES)
    return b""


class NothingRecorded(JournalError):
    """The file has only just been made, or its collector died before the first record."""


class Journal:
    """Every method raises `JournalError` for a file that is damaged.

    Of a run that is being written, it shows at least what there was when it was opened.
    """

    def __init__(
        self, path: Path, patience: float = _BUSY_SECONDS, purpose: Purpose = "read"
    ) -> None:
        self.path = path
        with self._reading():
            if path.stat().st_size == 0:
                raise NothingRecorded(f"{path} is empty; `nvres jobs` lists the recorded runs")
            self._access = Access(path, patience, purpose)
            try:
                self.format = layout.check_format(self._access.rows, path)
                self.record()
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._access.close()

    def check(self) -> None:
        """Read every page, to find damage now and not half-way through."""
        with self._reading(), suppress(KeepsChanging):
            if (verdict := self._rows(tuple[str], "PRAGMA quick_check(1)")[0][0]) != "ok":
                raise sqlite3.DatabaseError(verdict.splitlines()[-1])

    def record(self) -> RunRecord:
        with self._reading():
            if not (rows := self._rows(tuple[Any, ...], "SELECT * FROM run")):
                raise NothingRecorded(f"{self.path} holds no run; `nvres jobs` lists the runs")
            fields = dict(zip(RunRecord.__struct_fields__, rows[0], strict=False))
            return msgspec.convert(fields, RunRecord, strict=False)

    def decisions(self) -> Decisions:
        with self._reading():
            if self.format == 1:
                return layout.decode(self._document("state") or b"", Decisions)
            return layout.decisions_in(self._entries())

    def state(self) -> JobState | None:
        """For recovery. None for an earlier format, whose ranks no collector of today serves."""
        with self._reading():
            if self.format != layout.VERSION:
                return None
            entries = self._entries()
            with layout.decoding():
                return JobState.restore(entries)

    def ledger(self) -> Ledger:
        with self._reading():
            body = self._document("ledger")
            return layout.decode(body, Ledger) if body else Ledger()

    def encoded_ledger(self) -> bytes | None:
        with self._reading():
            return self._document("ledger")

    def events(self, after: int = 0) -> Iterator[Event]:
        query = "SELECT number, body FROM events WHERE number > ? ORDER BY number LIMIT ?"
        with self._reading():
            while rows := self._rows(tuple[int, bytes], query, after, _EVENTS_AT_ONCE):
                yield from (layout.decode(body, Event) for _, body in rows)
                after = rows[-1][0]

    def last_events(self, count: int) -> list[Event]:
        with self._reading():
            last = self._rows(tuple[int | None], "SELECT max(number) FROM events")[0][0] or 0
            return list(self.events(after=last - count))

    def snapshot_times(self) -> list[float]:
        query = "SELECT time FROM snapshots ORDER BY time"
        with self._reading():
            return [time for (time,) in self._rows(tuple[float], query)]

    def snapshot(self, at: float = float("inf")) -> Snapshot | None:
        """The last one up to that time."""
        query = "SELECT body FROM snapshots WHERE time <= ? ORDER BY time DESC, id DESC LIMIT 1"
        with self._reading():
            rows = self._rows(tuple[bytes], query, at)
            return layout.unpack(rows[0][0], Snapshot) if rows else None

    def last_snapshot(self) -> Snapshot:
        """With what was decided since, for a collector that died between two snapshots."""
        record, state = self.record(), self.decisions()
        last = self.snapshot() or Snapshot(
            job=record.job,
            run=record.run,
            time=record.updated,
            started=record.started,
            state=record.state,
            generation=record.generation,
            world_size=record.world_size,
        )
        is_restarting = bool(state.restarts) and state.restarts[-1].state == "restarting"
        is_current = last.generation == record.generation and not state.outcome
        fatal = state.recovery if state.outcome and not state.outcome.ok else None
        return msgspec.structs.replace(
            last,
            state="restarting" if is_restarting and not state.outcome else record.state,
            generation=record.generation,
            world_size=record.world_size,
            restarts=state.restarts,
            restart_count=state.restart_count,
            pending_restart=last.pending_restart if state.pending else None,
            outcome=state.outcome.summary if state.outcome else None,
            last_lines=fatal.record.last_lines if fatal else (),
            fault_cost=last.fault_cost if is_current else None,
        )

    def batches(self) -> Iterator[Batch]:
        """The timings that thinning has left, in the order of their arrival."""
        for entry in self._timings():
            if isinstance(entry, HostBatches):
                for rank, timings in by_rank(entry.ranks, entry.timings):
                    yield entry.generation, rank, timings
            else:
                yield entry

    def packed_batches(self) -> Iterator[tuple[int, tuple[Sequence[int], PackedTimings]]]:
        """The same by generation, for reading into arrays, which is much quicker."""
        for entry in self._timings():
            if isinstance(entry, HostBatches):
                yield entry.generation, (entry.ranks, entry.timings)
            else:
                yield entry[0], ((entry[1],), pack([entry[2]]))

    def _timings(self) -> Iterator[Batch | HostBatches]:
        query = "SELECT id, body FROM timings WHERE id > ? ORDER BY id LIMIT ?"
        last = 0
        with self._reading():
            while rows := self._rows(tuple[int, bytes], query, last, _BLOBS_AT_ONCE):
                for _, body in rows:
                    yield from layout.unpack(body, list[Batch | HostBatches])
                last = rows[-1][0]

    def timings_are_thinned(self) -> bool:
        query = "SELECT count(*), coalesce(max(id), 0) FROM timings"
        with self._reading():
            count, last = self._rows(tuple[int, int], query)[0]
            return count < last

    def _entries(self) -> list[bytes]:
        """A collector that has been succeeded may still write, so only the last term counts."""
        last_term = "SELECT max(term) FROM decisions"
        query = f"SELECT body FROM decisions WHERE term = ({last_term}) ORDER BY id"
        return [body for (body,) in self._rows(tuple[bytes], query)]

    def _document(self, name: str) -> bytes | None:
        rows = self._rows(tuple[bytes], "SELECT body FROM documents WHERE name = ?", name)
        return rows[0][0] if rows else None

    def _rows(self, kind: type[_Row], query: str, *arguments: object) -> list[_Row]:
        """Damage can put a value of any type in any column."""
        try:
            rows = self._access.rows(query, arguments)
        except sqlite3.OperationalError:
            _check_query(query, arguments)
            raise
        return [msgspec.convert(row, kind) for row in rows]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Whatever is not named here is a fault in nvres, and must not be blamed on the file."""
        try:
            yield
        except OSError as error:
            raise JournalError(
                f"cannot read {self.path} ({error.strerror}); `nvres jobs` lists the recorded runs"
            ) from None
        except KeepsChanging:
            raise JournalError(
                f"{self.path} is written faster than it can be read from here; try again, "
                "or run this on its collector's host"
            ) from None
        except NoRoom as error:
            raise JournalError(
                f"cannot make the copy through which {self.path} is read ({error}); "
                "set TMPDIR to a folder with room"
            ) from None
        except sqlite3.ProgrammingError:
            raise
        except (
            sqlite3.DatabaseError,
            UnicodeDecodeError,
            msgspec.DecodeError,
            zlib.error,
        ) as error:
            raise JournalError(self._explain(str(error)[:200])) from None

    def _explain(self, cause: str) -> str:
        if "locked" in cause:
            return f"{self.path} is locked by another program; close that one and try again"
        if any(words in cause for words in ("unable to open", "readonly", "disk I/O", "is full")):
            return f"cannot read {self.path} ({cause}); check its permissions, its disk and TMPDIR"
        return (
            f"{self.path} is damaged or is no nvres journal ({cause}); it was left as it is, "
            "and `sqlite3 FILE .recover` may save a part"
        )


def _check_query(query: str, arguments: Sequence[object]) -> None:
    """SQLite says "no such column" both of a damaged schema and of a wrong query."""
    with closing(sqlite3.connect(":memory:")) as blank:
        blank.executescript(layout.SCHEMA)
        try:
            blank.execute(query, arguments)
        except sqlite3.OperationalError as error:
            raise sqlite3.ProgrammingError(f"{error}, in: {query}") from None


def journal_paths() -> list[Path]:
    with suppress(OSError):
        return sorted(layout.folder().glob(f"*{layout.SUFFIX}"))
    return []


def recorded_runs(
    patience: float = _BUSY_SECONDS,
) -> tuple[dict[Path, RunRecord], dict[Path, JournalError]]:
    """The runs in the home, the newest first, and the files there that can't be read."""
    runs, unreadable = {}, {}
    for path in journal_paths():
        try:
            with Journal(path, patience, "list") as journal:
                runs[path] = journal.record()
        except NothingRecorded:
            pass
        except JournalError as error:
            unreadable[path] = error
    return dict(sorted(runs.items(), key=lambda item: -item[1].started)), unreadable
