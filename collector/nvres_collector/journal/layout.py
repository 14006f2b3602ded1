"""The stored format: where journals lie, their tables, and how values become blobs.

Blobs are msgpack, and times are seconds since the epoch. Those in `snapshots` and `timings` are in
zlib's format, and a block of them is at most 10 s. A blob of timings is a list of `Batch` and
`HostBatches`.

Each collector that takes a run over has a higher `term`, and only the `decisions` of the highest
count. One that has been replaced writes to no other table. The first row is the whole state, as
nested maps. Each later row is a list of changes `[location, values]`: follow the keys in `location`
from the top, and set `values` in that map, where nil removes a key. The last step of a `location`
may be a list of keys. Only the parts of the state that `decisions_in` reads belong to the format.

Format 1 has no table `decisions`. Its document `state` holds a `Decisions` instead.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from nvres.wire.discovery import home
from nvres.wire.errors import UsageError
from nvres.wire.nodes import Outcome
from nvres.wire.packed_timings import PackedTimings
from nvres.wire.telemetry import Timings
from nvres.wire.views import Restart, RunState
from nvres_collector.control.changes import replay
from nvres_collector.control.versions import HostsByVersion

VERSION = 2
"""What is written. Every earlier format is read."""
APPLICATION_ID = int.from_bytes(b"nvrs", "big")
FOLDER = "journals"
SUFFIX = ".sqlite"
SCHEMA = f"""
BEGIN IMMEDIATE;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE run (
    run TEXT PRIMARY KEY, job TEXT NOT NULL, started REAL NOT NULL, updated REAL NOT NULL,
    state TEXT NOT NULL, generation INTEGER NOT NULL, world_size INTEGER NOT NULL,
    ended INTEGER NOT NULL, machine TEXT NOT NULL, port INTEGER NOT NULL
);
CREATE TABLE documents (name TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE decisions (id INTEGER PRIMARY KEY, term INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX decisions_by_term ON decisions (term);
CREATE TABLE events (number INTEGER PRIMARY KEY, time REAL NOT NULL, body BLOB NOT NULL);
CREATE TABLE snapshots (
    id INTEGER PRIMARY KEY, block INTEGER NOT NULL, time REAL NOT NULL, body BLOB NOT NULL
);
CREATE INDEX snapshots_by_time ON snapshots (time);
CREATE TABLE timings (
    id INTEGER PRIMARY KEY, block INTEGER NOT NULL, time REAL NOT NULL, body BLOB NOT NULL
);
COMMIT;
"""

Series = Literal["snapshots", "timings"]
"""The tables that are thinned, a block at a time."""
Batch = tuple[int, int, Timings]
"""A generation, an active rank, and what it sent."""
Entry = tuple[int, bytes, bool]
"""A term, a row for the table `decisions`, and whether that is a whole state."""

_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,199}")
_LARGEST_BLOB = 512 * 1024 * 1024
_T = TypeVar("_T")


class JournalError(UsageError):
    """A file cannot be read as a journal."""


class RunRecord(msgspec.Struct, frozen=True):
    """The one row of the table `run`."""

    run: str
    job: str
    started: float
    updated: float
    state: RunState
    generation: int
    world_size: int
    ended: bool
    """False while it runs, and for ever if its collector died and never came back."""
    machine: str
    port: int
    """With `machine`, where it was last served."""


class HostBatches(msgspec.Struct, frozen=True, gc=False):
    """What an agent merged, as it came. It is stored as a map, and a `Batch` as an array."""

    generation: int
    ranks: Sequence[int]
    timings: PackedTimings


class LastFault(msgspec.Struct, frozen=True):
    record: Restart


class Decisions(msgspec.Struct, frozen=True):
    """What every later version must find in a run's state, laid out as in format 1.

    The rest of it serves only to recover a running job, so control is free to change it.
    """

    restarts: tuple[Restart, ...] = ()
    restart_count: int = 0
    pending: object = None
    recovery: LastFault | None = None
    outcome: Outcome | None = None
    versions: dict[str, HostsByVersion] = {}


def folder() -> Path:
    return home() / FOLDER


def path_of(run: str) -> Path:
    if not _RUN_ID.fullmatch(run):
        raise JournalError(f"{run!r} is no run id; `nvres jobs` lists the runs")
    return folder() / f"{run}{SUFFIX}"


def is_journal_name(name: str) -> bool:
    return name.endswith(SUFFIX)


def side_files(path: Path) -> list[Path]:
    """What SQLite keeps beside a file that is being written."""
    return [path.with_name(path.name + ending) for ending in ("-wal", "-shm", "-journal")]


def check_format(rows_of: Callable[[str], Iterable[Any]], path: Path) -> int:
    """Returns the format."""
    [(application,)], [(version,)] = map(rows_of, ("PRAGMA application_id", "PRAGMA user_version"))
    if application != APPLICATION_ID:
        raise JournalError(f"{path} is not an nvres journal; `nvres jobs` lists the recorded runs")
    if not 1 <= version <= VERSION:
        raise JournalError(
            f"{path} has journal format {version}, and this nvres reads up to {VERSION}; "
            "open it with the nvres that wrote it, or a newer one"
        )
    return int(version)


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


def decode(body: bytes, kind: type[_T]) -> _T:
    decoder = msgspec.msgpack.Decoder(kind)
    with decoding():
        return decoder.decode(body)


def decisions_in(entries: Iterable[bytes]) -> Decisions:
    with decoding():
        state = replay(entries)
        restarts = state.get("restarts", {})
        found = {
            "restarts": [each for _, each in sorted(restarts.get("by_number", {}).items())],
            "restart_count": restarts.get("count", 0),
            "recovery": restarts.get("recovery"),
            "pending": state.get("requests", {}).get("pending"),
            "outcome": state.get("lifecycle", {}).get("outcome"),
            "versions": state.get("versions", {}).get("by_name", {}),
        }
    return msgspec.convert(found, Decisions)


@contextmanager
def decoding() -> Iterator[None]:
    """Turns every sign of a damaged blob into a `DecodeError`."""
    try:
        yield
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        # As for text that is no UTF-8, or a map that serves as a key.
        raise msgspec.DecodeError(str(error)) from None


def pack(value: object, compress: bool = True) -> bytes:
    """`unpack` reads either kind."""
    return zlib.compress(encode(value), int(compress))


def unpack(body: bytes, kind: type[_T]) -> _T:
    inflater = zlib.decompressobj()
    raw = inflater.decompress(body, _LARGEST_BLOB)
    if not inflater.eof:
        raise zlib.error("a blob is cut short or too large")
    return decode(raw, kind)
