"""Analysis in step with control: findings' ids, the one ledger, and a kind that is new."""

import msgspec
import pytest
from msgspec.structs import replace

from nvres.wire.views import Finding
from nvres_collector.analysis.detectors import DETECTORS
from nvres_collector.analysis.findings import FindingIds
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.state import SaveSnapshot
from nvres_collector.control.status import OpenFindings
from nvres_collector.journal import Archive, Journal
from nvres_collector.journal.report import report_on
from tests.simulation.job import Job
from tests.simulation.world import World
from tests.support import journals
from tests.support.scenes import Scene


def found(kind="slow_rank", rank=1, summary="", cost=0.2):
    return Finding(kind=kind, ranks=(rank,), cost=cost, summary=summary, advice="")


def ids_of(ids, *findings, now=0, samples=0):
    return [finding.id for finding in ids.assign(findings, now, samples)]


def test_an_id_lasts_while_its_finding_holds_and_is_never_used_again():
    ids = FindingIds(OpenFindings(), 0)
    assert ids_of(ids, found()) == ["slow_rank-1"]
    assert ids_of(ids, found("hang"), found(summary="worse")) == ["hang-2", "slow_rank-1"]
    assert ids_of(ids) == []
    assert ids_of(ids, found(), found(rank=2)) == ["slow_rank-3", "slow_rank-4"]


def test_two_checks_that_fail_on_one_rank_keep_their_own_ids():
    ids, ecc, xid = FindingIds(OpenFindings(), 0), *(found("unhealthy", 1, n) for n in "ab")
    assert ids_of(ids, xid) == ["unhealthy-1"]
    assert ids_of(ids, ecc, xid) == ["unhealthy-2", "unhealthy-1"]
    assert ids_of(ids, xid) == ["unhealthy-1"]


def test_a_new_collector_keeps_an_id_until_it_has_had_the_evidence_to_find_it_again():
    first = FindingIds(OpenFindings(), 0)
    ids_of(first, found("hang", cost=1), found(), found(rank=2))
    ids = FindingIds(first.open, 100)
    assert (ids_of(ids, now=101), ids.open) == ([], first.open)
    assert ids_of(ids, found(), now=500, samples=10) == ["slow_rank-2"]
    assert [each.id for each in ids.open.findings] == ["slow_rank-2", "slow_rank-3"]
    assert ids_of(ids, found("hang"), now=900, samples=100) == ["hang-4"]
    assert [each.id for each in ids.open.findings] == ["hang-4"]


def test_a_new_kind_is_on_the_timeline_once_although_the_collector_is_started_again(monkeypatch):
    holding = [found("new_kind", summary="something new", cost=None)]
    monkeypatch.setitem(DETECTORS, "new_kind", lambda evidence: holding)
    world = World(seed=0, monitored=True)
    Job(world, 2)
    world.run(5)
    world.crash_collector(2)
    world.run(10)
    holding.clear()
    world.run(2)
    holding.append(found("new_kind", cost=None))
    world.run(2)
    assert [(event.kind, event.finding) for _, event in world.events if event.finding] == [
        ("finding", "new_kind-1"),
        ("cleared", "new_kind-1"),
        ("finding", "new_kind-2"),
    ]


def test_the_report_has_an_entry_for_each_id_and_charges_a_new_kinds_cost():
    first, second = (replace(found("new_kind"), id=f"new_kind-{n}") for n in (1, 2))
    moments = [(), (first,), (), (second,), (second,)]
    snapshots = [journals.snapshot(20 * n, step=n + 1, findings=f) for n, f in enumerate(moments)]
    with Journal(journals.record(journals.state(), snapshots)) as journal:
        report = report_on(journal, (), is_live=False)
    assert [(f.id, f.seconds) for f in report.findings] == [("new_kind-2", 40), ("new_kind-1", 20)]
    assert report.time_spent.other_slowdowns == pytest.approx(0.2 * 60)


def test_status_and_report_agree_on_where_the_time_went():
    scene = Scene().run(100).run(30, stepping=False).run(20).crash(1, resume_from=400).run(49)
    status = scene.snapshot()
    path = journals.record(journals.state("run-1", started=status.started))
    archive = Archive(journals.ADDRESS)
    archive.apply([SaveSnapshot(status, msgspec.msgpack.encode(scene.ledger))])
    archive.close()
    with Journal(path) as journal:
        report = report_on(journal, (), is_live=False)
    spent = report.time_spent
    assert (spent.total, spent.repeated_steps) == (200, 20)
    assert report.paused_seconds == pytest.approx(30, abs=1)
    assert report.goodput == status.goodput == pytest.approx(0.75, abs=0.01)
    assert (spent.training - report.paused_seconds) / spent.total == pytest.approx(status.goodput)


def test_a_ledger_that_is_carried_on_keeps_what_was_lost_and_loses_nothing_to_the_gap():
    before = Scene().run(50).run(50, stepping=False).run(1)
    after = Scene()
    saved = msgspec.msgpack.decode(msgspec.msgpack.encode(before.ledger), type=Ledger)
    after.view._ledger = saved
    after.job.clock.now, after.step = before.job.now + 20, before.step + 80
    assert after.run(79).snapshot().goodput == pytest.approx(0.75, abs=0.01)
