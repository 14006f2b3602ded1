"""A journal that was once written must always open. The sample is from record_sample.sh."""

import shutil
import socket
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import msgspec

from nvres.wire.nodes import Outcome
from nvres.wire.operator import RestartRequest, Selection, Wanted
from nvres.wire.views import Event, Restart, Snapshot
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.restarts import Recovery
from nvres_collector.journal import Archive, Journal
from nvres_collector.journal.layout import Batch, Decisions, LastFault
from nvres_collector.journal.report import report_on
from nvres_tui.sources.replay import Replay
from tests.support.journals import ADDRESS, record, state
from tests.support.scenes import force

SAMPLE = Path(__file__).with_name("format-1.sqlite")


def assert_nothing_lost(stored, read, where):
    """The decoder skips a field that it does not know, so a renamed one would vanish quietly."""
    if isinstance(read, msgspec.Struct) and isinstance(stored, dict):
        for name in stored.keys() - {read.__struct_config__.tag_field}:
            assert_nothing_lost(stored[name], getattr(read, name), f"{where}.{name}")
    elif isinstance(stored, dict):
        for key in stored:
            assert_nothing_lost(stored[key], read[key], where)
    elif isinstance(stored, list):
        parts = msgspec.structs.astuple(read) if isinstance(read, msgspec.Struct) else read
        assert len(parts) >= len(stored), where
        for old, new in zip(stored, parts, strict=False):
            assert_nothing_lost(old, new, where)
    else:
        assert stored == read, where


def test_every_stored_value_is_still_read():
    kinds = {
        "documents WHERE name = 'ledger'": Ledger,
        "events": Event,
        "snapshots": Snapshot,
        "timings": list[Batch],
    }
    with closing(sqlite3.connect(f"{SAMPLE.as_uri()}?immutable=1", uri=True)) as connection:
        for table, kind in kinds.items():
            rows = connection.execute(f"SELECT body FROM {table}").fetchall()
            assert rows
            for (body,) in rows:
                raw = zlib.decompress(body) if table in ("snapshots", "timings") else body
                read = msgspec.msgpack.decode(raw, type=kind)
                assert_nothing_lost(msgspec.msgpack.decode(raw), read, table)


def test_control_still_stores_the_decisions_that_are_read():
    restart = Restart(generation=1, time=0, cause="died")
    job = state(ended=True, restarts=[restart])
    force(job.restarts, recovery=Recovery(restart, 0))
    force(job.requests, pending=RestartRequest(job.run, "1", "ada"))
    with Journal(record(job)) as journal:
        read = journal.decisions()
    assert read.pending["asked_by"] == "ada"
    assert read == Decisions((restart,), 1, read.pending, LastFault(restart), Outcome(True))


def test_a_run_of_format_1_that_never_ended_opens_and_is_left_as_it_is(home):
    (home / "journals").mkdir(parents=True, mode=0o700)
    with Journal(SAMPLE) as journal:
        run, events = journal.record().run, list(journal.events())
    path = shutil.copy(SAMPLE, home / "journals" / f"{run}.sqlite")
    with closing(sqlite3.connect(path)) as connection, connection:
        [(body,)] = connection.execute("SELECT body FROM documents WHERE name = 'state'")
        running = msgspec.msgpack.decode(body) | {"phase": "running", "outcome": None}
        change = "UPDATE documents SET body = ? WHERE name = 'state'"
        connection.execute(change, [msgspec.msgpack.encode(running)])
        change = "UPDATE run SET ended = 0, state = 'running', machine = ?, port = ?"
        connection.execute(change, [socket.gethostname(), ADDRESS.port])
    before = path.read_bytes()
    with closing(Archive(ADDRESS)) as archive:
        assert (archive.recover(), archive.look_up(run)) == ([], None)
    assert path.read_bytes() == before
    with Journal(path) as journal:
        assert (journal.last_snapshot().state, list(journal.events())) == ("running", events)
        assert report_on(journal, (), is_live=False).restart_count == 1


def test_a_past_run_opens_whatever_became_of_the_rest_of_its_state(tmp_path):
    path = shutil.copy(SAMPLE, tmp_path / "run.sqlite")
    with closing(sqlite3.connect(path)) as connection, connection:
        [(body,)] = connection.execute("SELECT body FROM documents WHERE name = 'state'")
        stored = msgspec.msgpack.decode(body)
        changed = msgspec.msgpack.encode(stored | {"members": "of another shape"})
        connection.execute("UPDATE documents SET body = ? WHERE name = 'state'", [changed])
    with Journal(path) as journal:
        assert_nothing_lost(stored["restarts"], journal.last_snapshot().restarts, "restarts")
        assert_nothing_lost(stored["outcome"], journal.decisions().outcome, "outcome")
        assert report_on(journal, (), is_live=False).restart_count == 1


def test_the_sample_is_reported_and_replayed():
    with Journal(SAMPLE) as journal:
        report = report_on(journal, (), is_live=False)
        assert {rank for _, rank, _ in journal.batches()} == {0, 1, 2, 3}
    assert (report.job, report.state, report.world_size) == ("llama", "finished", 4)
    assert [(each.cause, each.detail) for each in report.restarts] == [("operator", "a sample")]
    assert report.findings[0].kind == "slow_rank" and report.time_spent.stragglers > 0

    with closing(Replay(Journal(SAMPLE))) as replay:
        replay.seek(report.findings[0].first_seen)
        worst = replay.frame(Wanted(table=Selection())).table.rows[0].rank
    assert (worst.rank,) == report.findings[0].ranks
    assert worst.gpu.throttle_reasons
