import os
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import closing

import pytest

from nvres.wire.address import Address
from nvres.wire.packed_timings import pack
from nvres.wire.telemetry import Step, Timings
from nvres_collector.control.state import SaveEvent, SaveSnapshot, SaveState, Send
from nvres_collector.control.status import HostTimings, RankTimings
from nvres_collector.journal import Archive, Journal, layout, recorded_runs, writer
from nvres_collector.journal.archive import Retention
from nvres_collector.journal.writer import is_kept
from tests.support.journals import ADDRESS, event, record, snapshot, state, timings
from tests.support.scenes import force
from tests.support.waiting import until
from tests.support.zygote import ROOT


@pytest.fixture
def archive():
    with closing(Archive(ADDRESS)) as opened:
        yield opened


@pytest.fixture(params=["local", "network"])
def file_system(request, monkeypatch):
    monkeypatch.setattr(writer, "is_local", lambda path: request.param == "local")
    return request.param


def run_python(source):
    prelude = """
        import os, signal
        from nvres_collector.control.state import *
        from nvres_collector.control.changes import ChangeLog
        from nvres_collector.journal import Archive, writer
        from tests.support.journals import *
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(source)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_decisions_survive_a_kill_straight_after_apply(file_system, archive, home):
    done = run_python(f"""
        writer.is_local = lambda path: {file_system == "local"}
        archive, job = Archive(ADDRESS), state()
        job.attach(log := ChangeLog())
        for number in range(1, 601):
            job.lifecycle.begin_generation(number, 0)
            archive.apply([SaveState(job, log.unsaved), SaveEvent(job.run, event(number))])
            log.unsaved = []
        job.lifecycle.begin_generation(999, 0)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert done.returncode == -9, done.stderr
    assert (home / "journals/llama-1.sqlite-wal").exists() == (file_system == "local")
    [(recovered, events)] = archive.recover()
    assert recovered == state(generation=600)
    assert events == [event(number) for number in range(101, 601)]


def test_a_transaction_torn_by_a_kill_is_undone_for_readers():
    path = record(state(), events=[event(1)])
    run_python("""
        writer.is_local = lambda path: False
        with writer.Writer("llama-1").transaction() as connection:
            connection.execute("PRAGMA cache_size = 1")
            connection.execute("UPDATE events SET body = zeroblob(1000000)")
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert layout.side_files(path)[2].stat().st_size > 0
    with Journal(path) as journal:
        assert list(journal.events()) == [event(1)]


def test_recovery_takes_only_unfinished_runs_of_this_port_and_host(archive):
    for run in ("ours", "elsewhere"):
        record(state(run))
    record(state("ended", ended=True))
    with closing(sqlite3.connect(layout.path_of("elsewhere"))) as other, other:
        other.execute("UPDATE run SET machine = 'another'")
    assert [job.run for job, _ in archive.recover()] == ["ours"]
    with closing(Archive(Address(ADDRESS.host, 2))) as neighbour:
        assert neighbour.recover() == []


def test_merged_timings_read_back_in_order_among_a_ranks_own():
    a, b, c = (Timings((("f", "work"),), (Step(n, (0.123,), 0.2),)) for n in range(3))
    more = [
        HostTimings("llama-1", 0, (3, -1, 2), pack([a, b, c]), 0),
        RankTimings("llama-1", 0, 1, b),
        HostTimings("llama-1", 0, (0, 1), pack([a]), 0),
        HostTimings("llama-1", 1, (0,), pack([c]), 0),
    ]
    with Journal(record(state(), more=more)) as journal:
        assert list(journal.batches()) == [(0, 3, a), (0, 2, c), (0, 1, b), (1, 0, c)]


@pytest.mark.parametrize("is_let_go", [False, True])
def test_a_collector_that_was_succeeded_changes_nothing_when_it_wakes(is_let_go, home):
    def in_term(term, **fields):
        job = state(**fields)
        force(job.serials, term=term)
        return SaveState(job)

    with closing(Archive(ADDRESS)) as old:
        old.apply([in_term(1)])
        with closing(Archive(Address(ADDRESS.host, 2))) as new:
            new.apply([in_term(2), SaveEvent("llama-1", event(1)), SaveSnapshot(snapshot(1), b"2")])
        old.apply([in_term(1, ended=is_let_go), SaveEvent("llama-1", event(1, text="stale"))])
        if is_let_go:
            until(lambda: len(list((home / "journals").iterdir())) == 1)
        old.apply([SaveSnapshot(snapshot(2), b"1"), RankTimings("llama-1", 0, 0, timings(0))])
    with Journal(layout.path_of("llama-1")) as journal:
        assert (journal.record().port, journal.record().ended) == (2, False)
        assert (journal.encoded_ledger(), journal.snapshot()) == (b"2", snapshot(1))
        assert (list(journal.events()), list(journal.batches())) == ([event(1)], [])


def test_everything_reads_back_and_an_ended_run_is_one_private_file(archive, home):
    batches = [(0, rank, timings(0, 3)) for rank in range(1500)]
    archive.apply([SaveState(state()), Send([b"peer"], None), SaveEvent("llama-1", event(1))])
    archive.apply([RankTimings("llama-1", *batch) for batch in batches])
    archive.apply([SaveSnapshot(snapshot(1), b""), SaveSnapshot(snapshot(2, step=7), b"")])
    archive.apply([SaveState(state(ended=True))])
    path = layout.path_of("llama-1")
    until(lambda: list((home / "journals").iterdir()) == [path])
    assert path.stat().st_mode & 0o777 == 0o600
    with Journal(path) as journal:
        assert list(journal.batches()) == batches
        assert journal.snapshot(at=snapshot(1.5).time) == snapshot(1)
        last = journal.last_snapshot()
        assert (last.state, last.step) == ("finished", 7)
        assert not journal.timings_are_thinned()
    assert list((home / "journals").iterdir()) == [path]


def test_a_reader_holding_a_lock_loses_nothing(file_system, archive, caplog):
    archive.apply([SaveState(state())])
    with closing(sqlite3.connect(layout.path_of("llama-1"), isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM run").fetchall()
        for number in range(1, 51):
            archive.apply([SaveEvent("llama-1", event(number))])
        assert len(caplog.records) == (file_system == "network")
    with Journal(layout.path_of("llama-1")) as journal:
        until(lambda: len(list(journal.events())) == 50)


def test_a_hung_disk_is_waited_for_once(archive, caplog, monkeypatch):
    released, open_file = threading.Event(), writer.Writer._open
    monkeypatch.setattr(writer.Writer, "_open", lambda self: released.wait() and open_file(self))
    for number in range(1, 1001):  # A wait for each would run into the test's time limit.
        archive.apply([SaveState(state(generation=number)), SaveEvent("llama-1", event(number))])
    assert ["did not answer" in each.message for each in caplog.records] == [True]
    released.set()
    until(lambda: [run.generation for run in recorded_runs()[0].values()] == [1000])
    with Journal(layout.path_of("llama-1")) as journal:
        assert len(list(journal.events())) == 1000


@pytest.mark.parametrize("trouble", ["no folder", "damaged", "newer"])
def test_a_journal_that_cannot_be_written_costs_one_warning(trouble, home, caplog):
    path = record(state())
    if trouble == "no folder":
        path.unlink()
        path.parent.rmdir()
        (path := path.parent).write_text("in the way")
    elif trouble == "damaged":
        path.write_bytes(b"garbage!" * 1000)
    else:
        with closing(sqlite3.connect(path)) as newer:
            newer.execute("PRAGMA user_version = 3")
    before = path.read_bytes()
    with closing(Archive(ADDRESS)) as archive:
        assert archive.recover() == []
        assert len(caplog.records) == (trouble != "no folder")
        caplog.clear()
        for number in range(1, 4):
            archive.apply([SaveState(state()), SaveEvent("llama-1", event(number))])
            archive.apply(
                [SaveSnapshot(snapshot(number), b""), RankTimings("llama-1", 0, 0, timings(0))]
            )
    assert ["cannot keep the journal" in each.message for each in caplog.records] == [True]
    assert path.read_bytes() == before


def test_a_full_disk_costs_one_warning_and_spares_what_was_written():
    done = run_python("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        archive = Archive(ADDRESS)
        for number in range(1, 100):
            archive.apply([SaveState(state()), SaveEvent("llama-1", event(number, 0, "x" * 9000))])
        archive.close()
    """)
    assert done.returncode == 0
    assert len(done.stderr.splitlines()) == 1 and "cannot keep the journal" in done.stderr
    with Journal(layout.path_of("llama-1")) as journal:
        assert 0 < len(list(journal.events())) < 99


def test_a_run_id_is_never_a_path(archive, home, caplog):
    archive.apply([SaveState(state("../outside"))])
    assert "no run id" in caplog.text
    assert not list(home.parent.rglob("outside*"))


def test_the_cap_thins_old_timings_and_snapshots_and_keeps_events(monkeypatch):
    monkeypatch.setenv("NVRES_JOURNAL_MB", "0.25")
    for second in range(60):
        batches = [RankTimings("llama-1", 0, 0, timings(second * 400 + n)) for n in range(400)]
        path = record(state(), [snapshot(second, ranks=600)], [event(second + 1)], batches)
    assert path.stat().st_size < 0.25 * 2**20 * 1.2
    with Journal(path) as journal:
        assert len(list(journal.events())) == 60
        assert journal.timings_are_thinned()
        seconds = sorted({batch[2].steps[0].index // 400 for batch in journal.batches()})
        moments = [round(at - snapshot(0).time) for at in journal.snapshot_times()]
    for kept in (seconds, moments):
        assert len(kept) < 40
        assert (kept[0], kept[-2:]) == (0, [58, 59])
        assert any(10 < second < 40 for second in kept)


def test_what_thinning_drops_it_would_never_want_back():
    for block in range(200):
        fates = [is_kept(block, newest, reach=5) for newest in range(block, 1000)]
        assert fates == sorted(fates, reverse=True)


def test_old_runs_are_removed_but_no_file_in_use_or_of_another_kind(home):
    old = [record(state(run)) for run in ("old", "in-use", "newer-format")]
    record(state("recent"))
    with closing(sqlite3.connect(old[2])) as newer:
        newer.execute("PRAGMA user_version = 3")
    now = time.time()
    for path in old:
        os.utime(path, (now - 31 * 86_400,) * 2)

    def left():
        return {path.stem for path in (home / "journals").iterdir()}

    Retention.from_environment().remove_old_runs(now, {"in-use"})
    assert left() == {"in-use", "newer-format", "recent"}
    crowded = Retention(cap=1, seconds=1e9)
    crowded.remove_old_runs(now, ())
    assert left() == {"newer-format", "recent"}
    crowded.remove_old_runs(now + 7200, ())
    assert left() == {"newer-format"}


def test_a_senseless_setting_is_named_and_the_default_holds(monkeypatch, caplog):
    monkeypatch.setenv("NVRES_JOURNAL_MB", "lots")
    assert Retention.from_environment().cap == 256 * 2**20
    assert "NVRES_JOURNAL_MB='lots'" in caplog.text


@pytest.mark.parametrize(("kind", "expected"), [("ext4", True), ("nfs4", False), ("new", False)])
def test_only_a_file_system_known_to_be_local_gets_a_log(kind, expected, tmp_path, monkeypatch):
    mount = type("Mount", (), {"mountpoint": str(tmp_path), "fstype": kind})
    root = type("Mount", (), {"mountpoint": "/", "fstype": "xfs"})
    monkeypatch.setattr(writer.psutil, "disk_partitions", lambda all: [mount, root])
    assert writer.is_local(tmp_path / "file") is expected
