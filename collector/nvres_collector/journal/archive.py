"""The journals of one collector. Whatever the disk does, it neither raises nor stalls."""

import logging
import math
import os
import queue
import socket
import sqlite3
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from nvres.wire import limits
from nvres.wire.address import Address
from nvres.wire.discovery import refresh
from nvres.wire.errors import NvresError
from nvres.wire.views import ENDED_STATES, Event
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.state import Action, JobState, SaveEvent, SaveSnapshot, SaveState
from nvres_collector.control.status import HostTimings, RankTimings
from nvres_collector.journal import host_store, layout
from nvres_collector.journal.reader import Journal, NothingRecorded, journal_paths, recorded_runs
from nvres_collector.journal.writer import RunRecorder

_COMMIT_PATIENCE = 1.0
_RECOVERY_PATIENCE = 10.0
_CLOSING_PATIENCE = 5.0
_LISTING_PATIENCE = 0.2
_FLUSH_SECONDS = 1.0
_SWEEP_SECONDS = 3600.0
_MOST_ENDED_RUNS_WAITING = 16
_RECOVERED_EVENTS = 500
_MOST_RECENT_RUNS = 4 * limits.JOBS
_FILE_TROUBLE = (OSError, NvresError, sqlite3.DatabaseError, msgspec.DecodeError)
_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_MOST_RUNS = 200
_CAPS_IN_ALL = 8
"""All journals together may take this many times the cap of one."""
_QUIET_SECONDS = 3600
"""A file written since may belong to another collector's running job."""


class Archive:
    """For one calling thread. Files are touched only by two threads of its own, so that a hung
    file system can be walked away from, and a commit never queues behind compression."""

    def __init__(self, address: Address) -> None:
        self._port = address.port
        self._retention = Retention.from_environment()
        self._recorders: dict[str, RunRecorder] = {}
        self._troubled: set[RunRecorder] = set()
        """Their last write failed. They are tried again each second, and not waited for."""
        self._ledgers: dict[str, bytes] = {}
        """The newest of each recent run, for when the run is taken over or wakes up."""
        self._terms: dict[str, int] = {}
        """This collector's, for a late word about a run that it has let go."""
        self._begun_blank: set[str] = set()
        """Runs that were given a blank ledger, until their first snapshot."""
        self._warned = self._has_shown_bug = False
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], threading.Event] | None]
        self._tasks = queue.SimpleQueue()
        self._last_task: threading.Event | None = None
        self._registering = threading.Lock()
        self._is_closing = False
        self._flush_now = threading.Event()
        self._flusher = threading.Thread(target=self._flush_often, name="journal", daemon=True)
        self._flusher.start()
        threading.Thread(target=self._run_tasks, name="journal-commits", daemon=True).start()

    def apply(self, actions: Iterable[Action]) -> None:
        """On return, states and events are in the file; the rest follows within a second."""
        decided: set[RunRecorder] = set()
        has_ended = False
        with self._registering:
            for action in actions:
                try:
                    if isinstance(action, HostTimings):
                        merged = layout.HostBatches(action.generation, action.ranks, action.timings)
                        self._recorder(action.run).batches.append(merged)
                    elif isinstance(action, RankTimings):
                        batch = (action.generation, action.rank, action.timings)
                        self._recorder(action.run).batches.append(batch)
                    elif isinstance(action, SaveState):
                        _note(self._terms, action.state.run, action.state.serials.term)
                        decided.add(recorder := self._recorder(action.state.run))
                        recorder.add_state(action)
                    elif isinstance(action, SaveEvent):
                        decided.add(recorder := self._recorder(action.run))
                        recorder.add_event(action.event)
                    elif isinstance(action, SaveSnapshot):
                        self._add_snapshot(action)
                        has_ended |= action.snapshot.state in ENDED_STATES
                except Exception as error:
                    self._report(error)
        if urgent := list(decided - self._troubled):
            self._wait_for(lambda: self._commit(urgent), _COMMIT_PATIENCE)
        if has_ended:
            self._flush_now.set()  # A script may ask for the report next.

    def recover(self) -> list[tuple[JobState, list[Event]]]:
        """The unfinished runs last served on this host at this port, the oldest first."""
        found: list[tuple[JobState, list[Event]]] = []
        self._wait_for(lambda: self._read_unfinished(found), _RECOVERY_PATIENCE)
        return list(found)

    def look_up(self, run: str) -> tuple[JobState, list[Event]] | None:
        """A run's last state, wherever it was served."""
        found: list[tuple[JobState, list[Event]]] = []

        def read() -> None:
            with suppress(NvresError):
                refresh(layout.folder())
                with Journal(layout.path_of(run), purpose="recover") as journal:
                    if recovered := self._read(journal):
                        found.append(recovered)

        self._wait_for(read, _RECOVERY_PATIENCE)
        return found[0] if found else None

    def ledger(self, run: str) -> Ledger:
        """The ledger to carry on with. It reads no file, and any thread may ask for it."""
        if (body := self._ledgers.get(run)) is None:
            self._begun_blank.add(run)
            return Ledger()
        with self._failures():
            return msgspec.msgpack.decode(body, type=Ledger)
        return Ledger()

    def close(self) -> None:
        self._is_closing = True
        self._flush_now.set()
        self._tasks.put(None)
        self._flusher.join(_CLOSING_PATIENCE)

    def _recorder(self, run: str) -> RunRecorder:
        recorder = self._recorders.get(run)
        if recorder is None:
            recorder = self._recorders[run] = RunRecorder(run, self._port, self._retention.cap)
            recorder.writer.term = self._terms.get(run)
        return recorder

    def _add_snapshot(self, save: SaveSnapshot) -> None:
        run = save.snapshot.run
        recorder = self._recorder(run)
        if run in self._begun_blank:
            self._begun_blank.remove(run)
            recorder.may_replace_ledger = None
        recorder.add_snapshot(save.snapshot, save.ledger)
        _note(self._ledgers, run, save.ledger)

    def _wait_for(self, task: Callable[[], None], patience: float) -> None:
        if self._is_closing or (self._last_task and not self._last_task.is_set()):
            return  # The disk still hangs. What waits is written when it comes back.
        self._last_task = done = threading.Event()
        self._tasks.put((task, done))
        if not done.wait(patience):
            self._warn(_cannot_write(f"the disk did not answer in {patience:g} s"))

    def _run_tasks(self) -> None:
        while entry := self._tasks.get():
            task, done = entry
            with self._failures():
                task()
            done.set()

    def _commit(self, recorders: list[RunRecorder]) -> None:
        for recorder in recorders:
            with self._failures(recorder):
                recorder.write_decisions()

    def _read_unfinished(self, found: list[tuple[JobState, list[Event]]]) -> None:
        runs, unreadable = recorded_runs(_LISTING_PATIENCE)
        if unreadable:  # Not through `_warn`: an old file must not use up a full disk's warning.
            _log.warning("%s", next(iter(unreadable.values())))
        here = (socket.gethostname(), self._port)
        for path, record in reversed(runs.items()):
            if not record.ended and (record.machine, record.port) == here:
                with self._failures(), Journal(path, purpose="recover") as journal:
                    if recovered := self._read(journal):
                        found.append(recovered)
                        with self._registering:
                            self._recorder(record.run).resume(record)

    def _read(self, journal: Journal) -> tuple[JobState, list[Event]] | None:
        if (state := journal.state()) is None:
            return None
        if ledger := journal.encoded_ledger():
            with self._registering:
                self._ledgers.setdefault(state.run, ledger)
        return state, journal.last_events(_RECOVERED_EVENTS)

    def _flush_often(self) -> None:
        swept = -_SWEEP_SECONDS
        while not self._is_closing:
            if self._flush_now.wait(_FLUSH_SECONDS):
                self._flush_now.clear()
            self._flush()
            self._release_ended()
            if time.monotonic() - swept >= _SWEEP_SECONDS and not self._is_closing:
                swept = time.monotonic()
                with self._failures():
                    self._retention.remove_old_runs(time.time(), self._recorders)
        self._flush()
        for recorder in list(self._recorders.values()):
            with self._failures():
                recorder.writer.close()

    def _flush(self) -> None:
        for recorder in list(self._recorders.values()):
            with self._failures(recorder):
                recorder.write_decisions()
                if recorder in self._troubled:
                    self._troubled.discard(recorder)
                    recorder.write_decisions()  # Any that came meanwhile and were not waited for.
                recorder.write_observations()

    def _release_ended(self) -> None:
        with self._registering:
            ended = [(run, each) for run, each in self._recorders.items() if each.has_ended]
            given_up = ended[:-_MOST_ENDED_RUNS_WAITING]
            released = [entry for entry in ended if entry[1].is_written or entry in given_up]
            for run, recorder in released:
                del self._recorders[run]
                self._troubled.discard(recorder)
        for _, recorder in released:
            with self._failures():
                recorder.writer.close()

    @contextmanager
    def _failures(self, recorder: RunRecorder | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if recorder:
                self._troubled.add(recorder)
            self._report(error)

    def _report(self, error: Exception) -> None:
        if isinstance(error, _FILE_TROUBLE) and not isinstance(error, sqlite3.ProgrammingError):
            self._warn(_cannot_write(str(error) or type(error).__name__))
        elif not self._has_shown_bug:
            self._has_shown_bug = True
            _log.exception("a bug in nvres may leave gaps in the journal; jobs go on")

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            _log.warning("%s", message)


def _note(by_run: dict[str, _T], run: str, value: _T) -> None:
    """Only the most recent runs are remembered."""
    by_run.pop(run, None)
    by_run[run] = value
    if len(by_run) > _MOST_RECENT_RUNS:
        del by_run[next(iter(by_run))]


def _cannot_write(cause: str) -> str:
    where = ""
    with suppress(NvresError):
        where = f" in {layout.folder()}"
    return (
        f"cannot keep the journal{where} ({cause}); jobs go on, but their history "
        "may have gaps. Set NVRES_HOME to a writable folder with room"
    )


@dataclass(frozen=True)
class Retention:
    """How large a journal may grow, and when an old one is removed."""

    cap: int
    """In bytes, for one run."""
    seconds: float

    @classmethod
    def from_environment(cls) -> "Retention":
        megabytes, days = _setting("NVRES_JOURNAL_MB", 256), _setting("NVRES_JOURNAL_DAYS", 30)
        return cls(cap=int(megabytes * 1024 * 1024), seconds=days * 86_400)

    def remove_old_runs(self, now: float, in_use: Container[str]) -> None:
        """A file that does not open as a journal is left alone. Hosts' records stay."""
        total = 0
        for count, (written, size, path) in enumerate(sorted(_measured(), reverse=True), 1):
            total += size
            crowded = count > _MOST_RUNS or total > self.cap * _CAPS_IN_ALL
            limit = _QUIET_SECONDS if crowded else max(_QUIET_SECONDS, self.seconds)
            if now - written > limit and path.stem not in in_use:
                with suppress(layout.JournalError, OSError):
                    with suppress(NothingRecorded):
                        Journal(path, purpose="list").close()
                    with suppress(layout.JournalError):
                        host_store.remember(path)
                    for file in (path, *layout.side_files(path)):
                        file.unlink(missing_ok=True)
        host_store.forget_old_runs(now)


def _measured() -> list[tuple[float, int, Path]]:
    found = []
    for path in journal_paths():
        log = layout.side_files(path)[0]
        with suppress(OSError):
            # A reader may have left an empty log, which says nothing of when the run was written.
            stats = [path.stat(), *([log.stat()] if log.exists() and log.stat().st_size else [])]
            written = max(stat.st_mtime for stat in stats)
            found.append((written, sum(stat.st_size for stat in stats), path))
    return found


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    with suppress(ValueError):
        if math.isfinite(value := float(text)) and 0 < value < 1e9:
            return value
    _log.warning("%s=%r is no positive number; using %g", name, text, default)
    return default
