"""A journal that was once written must always open. The sample is from record_sample.sh."""

import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import msgspec

from nvres.wire.operator import Selection, Wanted
from nvres.wire.views import Event, Snapshot
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.state import JobState, Recovery
from nvres_collector.journal import Journal
from nvres_collector.journal.layout import Batch, Decisions, Mending
from nvres_collector.journal.report import report_on
from nvres_tui.sources.replay import Replay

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


def test_the_core_still_stores_the_decisions_that_are_read():
    for read, stored in ((Decisions, JobState), (Mending, Recovery)):
        assert set(read.__struct_encode_fields__) <= set(stored.__struct_encode_fields__)


def test_a_past_run_opens_whatever_became_of_the_rest_of_its_state(tmp_path):
    path = shutil.copy(SAMPLE, tmp_path / "run.sqlite")
    with closing(sqlite3.connect(path)) as connection, connection:
        [(body,)] = connection.execute("SELECT body FROM documents WHERE name = 'state'")
        state = msgspec.msgpack.decode(body)
        changed = msgspec.msgpack.encode(state | {"members": "of another shape"})
        connection.execute("UPDATE documents SET body = ? WHERE name = 'state'", [changed])
    with Journal(path) as journal:
        assert_nothing_lost(state["restarts"], journal.last_snapshot().restarts, "restarts")
        assert_nothing_lost(state["outcome"], journal.decisions().outcome, "outcome")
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
