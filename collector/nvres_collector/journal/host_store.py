"""Keeps what each run says of its hosts in a small file, which outlasts the run's journal."""

import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct

from nvres.wire.discovery import home, private_folder
from nvres_collector.journal import layout
from nvres_collector.journal.layout import JournalError
from nvres_collector.journal.reader import Journal, NothingRecorded, journal_paths
from nvres_collector.journal.run_hosts import RunHosts, summarise

_FORMAT = 1
"""It goes up with any change that an earlier reader would misread."""
_FOLDER, _SUFFIX = "hosts", ".summary"
_KEPT_SECONDS, _MOST_KEPT = 365 * 86_400, 5_000


class _Header(Struct, frozen=True):
    format: int


class _Stored(_Header, frozen=True):
    stamp: tuple[tuple[int, int], ...]
    """The sizes and times of the journal's files. While they stay, so does the summary."""
    hosts: RunHosts


def remember(journal: Path) -> RunHosts:
    """The summary of a journal in the home. It is stored if the home can be written."""
    stamp, path = _stamp(journal), _folder() / f"{journal.stem}{_SUFFIX}"
    with suppress(JournalError):
        if (stored := _read(path)).stamp == stamp:
            return stored.hosts
    with Journal(journal) as opened:
        hosts = summarise(opened)
    with (
        suppress(OSError, ValueError, OverflowError),
        tempfile.TemporaryDirectory(dir=private_folder(_FOLDER)) as drafts,
    ):
        (draft := Path(drafts, path.name)).write_bytes(layout.pack(_Stored(_FORMAT, stamp, hosts)))
        os.utime(draft, (hosts.updated, hosts.updated))  # Its age is its run's.
        draft.replace(path)
    return hosts


def remembered_runs() -> tuple[list[RunHosts], list[JournalError]]:
    """All runs of the home, with a journal or without, and the files that can't be read."""
    runs, problems = {}, []
    journals = {path.stem: path for path in journal_paths()}
    for path in ({path.stem: path for path in _summary_paths()} | journals).values():
        try:
            hosts = remember(path) if path.stem in journals else _read(path).hosts
            runs[hosts.run] = hosts  # A copy of a journal is no further run.
        except NothingRecorded:
            pass
        except JournalError as error:
            problems.append(error)
    return list(runs.values()), problems


def forget_old_runs(now: float) -> None:
    with suppress(OSError):
        dated = sorted(((path.stat().st_mtime, path) for path in _summary_paths()), reverse=True)
        for count, (written, path) in enumerate(dated, 1):
            if count > _MOST_KEPT or now - written > _KEPT_SECONDS:
                path.unlink(missing_ok=True)


def _folder() -> Path:
    return home() / _FOLDER


def _summary_paths() -> list[Path]:
    with suppress(OSError):
        return sorted(_folder().glob(f"*{_SUFFIX}"))
    return []


def _stamp(journal: Path) -> tuple[tuple[int, int], ...]:
    stats = []
    for path in (journal, layout.side_files(journal)[0]):
        with suppress(OSError):
            stats.append(path.stat())
    return tuple((each.st_size, each.st_mtime_ns) for each in stats)


def _read(path: Path) -> _Stored:
    try:
        body = path.read_bytes()
        if layout.unpack(body, _Header).format > _FORMAT:
            raise JournalError(f"{path} was written by a newer nvres; upgrade to read it")
        return layout.unpack(body, _Stored)
    except OSError as error:
        raise JournalError(f"cannot read {path} ({error.strerror})") from None
    except (DecodeError, zlib.error):
        raise JournalError(f"{path} is damaged; remove it") from None
