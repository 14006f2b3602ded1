"""A reader may be on another host than the writer, and see none of its locks."""

import ctypes
import os
import shutil
import sqlite3
import struct
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager

import pytest

from nvres_collector.control.state import SaveEvent, SaveState
from nvres_collector.journal import Archive, Journal, layout, recorded_runs, writer
from tests.support.journals import ADDRESS, event, record, state
from tests.support.waiting import until
from tests.support.zygote import ROOT

CLOSED_AFTER_WRITING = 0x8
CHANGES = 0x2 | 0x4 | CLOSED_AFTER_WRITING | 0x100 | 0x200
"""inotify's: also modified, attributes set, created and deleted."""
REWRITES_ALL_EVENTS = """
import itertools, sys, time
from nvres_collector.journal import writer
from tests.support.journals import event

writer.is_local = lambda path: sys.argv[1] == "True"
own = writer.Writer("llama-1")
for turn in itertools.count(1):
    own.save(None, {}, [event(n, turn, "x" * (turn % 7 * 500)) for n in range(1, 101)])
    time.sleep(0.005)
"""


@contextmanager
def untouched(folder):
    libc = ctypes.CDLL(None)
    with os.fdopen(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as news:
        assert libc.inotify_add_watch(news.fileno(), bytes(folder), CHANGES) > 0
        yield
        first = news.read(4096)
        assert not first, (hex(struct.unpack_from("iI", first)[1]), first[16:48])


@pytest.mark.parametrize("left", ["a log", "a log and no index", "half a transaction", "no log"])
def test_a_reader_opens_nothing_for_writing_and_misses_nothing(left, home, monkeypatch):
    monkeypatch.setattr(writer, "is_local", lambda path: left != "half a transaction")
    path = record(state(), events=[event(1, text="x" * 200_000)])
    with closing(writer.Writer("llama-1")) as live:
        live.save(None, {}, [event(2)])
        with live.transaction() as connection:
            if left == "no log":
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            else:
                connection.execute("PRAGMA cache_size = 1")
                connection.execute("UPDATE events SET body = zeroblob(1000000)")
            # What another host sees: the same bytes, and no lock.
            shutil.copytree(path.parent, home / "elsewhere" / "journals")
    monkeypatch.setenv("NVRES_HOME", str(home / "elsewhere"))
    path = layout.path_of("llama-1")
    log, index, _ = layout.side_files(path)
    for gone in {"a log and no index": [index], "no log": [log, index]}.get(left, []):
        gone.unlink()

    with untouched(path.parent):
        assert [run.run for run in recorded_runs()[0].values()] == ["llama-1"]
        with Journal(path) as journal:
            journal.check()
            assert list(journal.events()) == [event(1, text="x" * 200_000), event(2)]


@pytest.mark.parametrize("has_log", [True, False])
def test_a_reader_sees_whole_transactions_and_is_not_held_up_by_locks(has_log):
    path = record(state(), events=[event(n) for n in range(1, 101)])
    with closing(sqlite3.connect(path)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        Journal(path).close()
    turns = set()

    def read():
        with Journal(path, patience=60) as journal:
            events = list(journal.events())
        assert len(events) == 100 and len({each.time for each in events}) == 1
        turns.add(events[0].time)
        return len(turns) >= 30

    command = [sys.executable, "-c", REWRITES_ALL_EVENTS, str(has_log)]
    with subprocess.Popen(command, cwd=ROOT) as other:
        try:
            until(read)
        finally:
            other.kill()


def test_a_new_collector_finds_its_run_with_no_room_in_the_temporary_folder(home, monkeypatch):
    monkeypatch.setattr(writer, "is_local", lambda path: True)
    with closing(Archive(ADDRESS)) as first:
        first.apply([SaveState(state())])
        shutil.copytree(home / "journals", home / "after a kill" / "journals")
    monkeypatch.setenv("NVRES_HOME", str(home / "after a kill"))
    monkeypatch.setattr(tempfile, "tempdir", "/dev/full")
    with closing(Archive(ADDRESS)) as second:
        assert second.recover() == [(state(), [])]


def test_sqlite_gets_its_options_by_name_as_python_3_15_demands(monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path, /, **options: connect(path, **options))
    with Journal(record(state(), events=[event(1)])) as journal:
        assert list(journal.events()) == [event(1)]


@pytest.mark.parametrize("bug", [TypeError, ValueError, sqlite3.ProgrammingError])
def test_a_bug_is_blamed_neither_on_the_file_nor_on_the_disk(bug, monkeypatch, caplog):
    def connect(*_, **__):
        raise bug("ours")

    path = record(state())
    monkeypatch.setattr(sqlite3, "connect", connect)
    with pytest.raises(bug, match="ours"):
        Journal(path)
    with closing(Archive(ADDRESS)) as archive:
        assert archive.recover() == []
        archive.apply([SaveEvent("llama-1", event(1))])
    assert [("a bug in nvres" in each.message, each.exc_info[0]) for each in caplog.records] == [
        (True, bug)
    ]


def test_a_wrong_query_is_a_bug_and_a_wrong_table_is_damage():
    path = record(state(), events=[event(1)])
    with closing(sqlite3.connect(path)) as other, other:
        other.execute("DROP TABLE timings")
        other.execute("UPDATE events SET body = 7")
    with Journal(path) as journal:
        for read in (journal.batches, journal.events):
            with pytest.raises(layout.JournalError, match="damaged"):
                list(read())
        with pytest.raises(sqlite3.ProgrammingError, match="no such column"), journal._reading():
            journal._rows(tuple[int], "SELECT nothing_ FROM run")
