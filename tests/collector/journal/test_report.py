import pytest
from msgspec.structs import astuple

from nvres.wire.locations import Location
from nvres.wire.nodes import Outcome
from nvres.wire.views import Finding, Restart, RestartTimings
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.status import RankTimings
from nvres_collector.journal import Journal
from nvres_collector.journal.report import report_on
from tests.support.journals import START, record, snapshot, state, timings

SLOW = Finding(kind="slow_rank", ranks=(2,), cost=0.25, summary="slow", advice="look")


def restart(generation, at, seconds, cause="died", **fields):
    usual = {"ranks": (0,), "hosts": ("n0",), "state": "done"}
    return Restart(
        generation=generation, time=START + at, seconds=seconds, cause=cause, **usual | fields
    )


def ledger_of(*snapshots):
    ledger = Ledger()
    for each in snapshots:
        ledger.add(each)
        ledger.add(each)
    return ledger


def report(path, others=()):
    with Journal(path) as journal:
        return report_on(journal, others, is_live=False)


def test_a_whole_run_adds_up():
    """10 s to start, 40 s with a straggler, and a death at step 500 that goes back to 400."""
    died = restart(1, at=60, seconds=2, steps_lost=100)
    snapshots = [
        snapshot(10, state="starting"),
        snapshot(20, step=100, step_seconds=0.1),
        snapshot(60, step=500, step_seconds=0.1, findings=(SLOW,)),
        snapshot(100, step=780, generation=1, restarts=(died,), steps_lost=100),
    ]
    batches = [(0, 0, timings(499, number=500)), (1, 0, timings(0, 5, number=401))]
    job = state(ended=True, generation=1, restarts=[died])
    record(job, snapshots[:3], more=[RankTimings(job.run, *batches[0])])
    # A second collector carries the totals on.
    path = record(job, snapshots[3:], more=[RankTimings(job.run, *batches[1])])
    earlier = record(state("earlier", restarts=[died]), [snapshot(70, "earlier", restarts=(died,))])

    found = report(path, [earlier])
    total, *parts = astuple(found.time_spent)
    assert (total, parts) == (100, pytest.approx([70.5, 10, 10, 0, 0, 2, 7.5, 0]))
    assert (found.repeated_steps, found.restart_count) == (100, 1)
    assert [(f.kind, f.ranks, f.hosts, f.seconds) for f in found.findings] == [
        ("slow_rank", (2,), ("n1",), 40)
    ]
    assert [astuple(host) for host in found.hosts] == [
        ("n0", {"died": 1}, 0, False, 1),
        ("n1", {}, 40, False, 0),
    ]


def test_repeated_steps_are_unknown_without_step_numbers():
    found = report(record(state(restarts=[restart(1, 70, 1)]), [snapshot(80, step=5)]))
    assert found.repeated_steps is found.time_spent.repeated_steps is None


@pytest.mark.parametrize(
    "ending",
    [
        restart(1, at=10, seconds=31, cause="hang", phases=RestartTimings(detect=30)),
        restart(1, at=40, seconds=1, cause="operator"),
    ],
    ids=["timeout", "operator"],
)
def test_a_hang_and_its_restart_do_not_overlap(ending):
    ledger = ledger_of(
        snapshot(10, step=100),
        snapshot(14, step=100, findings=(SLOW,)),
        snapshot(39, step=100, state="hung"),
        snapshot(42, step=101, generation=1, restarts=(ending,)),
    )
    assert ledger.seconds == {"hangs": 30, "restarts": 1}


def test_restarts_are_counted_beyond_those_that_a_snapshot_holds():
    every = [restart(n, at=n, seconds=0.5) for n in range(1, 301)]
    ledger = ledger_of(
        *(snapshot(n + 0.75, step=n, restarts=tuple(every[:n][-20:])) for n in range(1, 301))
    )
    assert ledger.seconds == {"restarts": 150}
    assert ledger.faults == {"n0": {"died": 300}}


def test_no_host_is_blamed_for_an_order_or_for_an_error_on_all_ranks():
    restarts = (
        restart(1, 1, 0.1, "operator"),
        restart(2, 2, 0.1, "exception", ranks=(0, 1, 2, 3), hosts=("n0", "n1")),
    )
    assert ledger_of(snapshot(5, restarts=restarts)).faults == {}


def test_findings_that_come_and_go_take_bounded_room():
    findings = (Finding(kind="slow_rank", ranks=(n,), summary="", advice="") for n in range(400))
    ledger = ledger_of(*(snapshot(n, findings=(each,)) for n, each in enumerate(findings, 1)))
    assert len(ledger.episodes) == 201
    assert (399,) in [episode.finding.ranks for episode in ledger.episodes]


def test_a_run_too_short_for_live_findings_is_scored_from_its_timings():
    batches = [
        RankTimings("llama-1", 0, rank, timings(0, 60, slowdown=3 if rank == 3 else 1))
        for rank in range(4)
    ]
    found = report(record(state(ended=True), [snapshot(6, step=60)], more=batches))
    assert [(f.kind, f.ranks, f.hosts) for f in found.findings] == [("slow_rank", (3,), ("n1",))]
    assert found.time_spent.stragglers > 1


def test_a_hang_counts_from_the_last_progress_in_a_job_without_steps():
    ending = restart(1, at=10, seconds=11, cause="hang", phases=RestartTimings(detect=10))
    ledger = ledger_of(
        snapshot(14, scored=4),
        snapshot(16, state="hung"),
        snapshot(22, generation=1, restarts=(ending,)),
    )
    assert ledger.seconds == {"hangs": 10, "restarts": 1}


def test_a_hang_that_an_operator_ended_counts_against_its_host():
    hang = Finding(kind="hang", ranks=(2,), summary="stuck", advice="restart")
    ledger = ledger_of(
        snapshot(20, step=9, state="hung", findings=(hang,)),
        snapshot(30, step=10, generation=1, restarts=(restart(1, 25, 1, "operator"),)),
    )
    assert ledger.faults == {"n1": {"hang": 1}}


def finding(kind, line=None, cost=None):
    location = line and Location("train.py", line, "main")
    return Finding(
        kind=kind, id=f"{kind}-{line}", cost=cost, location=location, summary="", advice=""
    )


@pytest.mark.parametrize("kind", ["hang", "death"])
def test_what_ended_the_job_comes_first_and_is_no_slowdown(kind):
    snapshots = [
        snapshot(50, step=100, findings=(SLOW,)),
        snapshot(70, step=101, state="failed", findings=(SLOW, finding(kind, 7, cost=1.0))),
    ]
    told = report(record(state(ended=True, outcome=Outcome(False)), snapshots))
    assert [each.kind for each in told.findings] == [kind, "slow_rank"]
    assert told.findings[0].location.line == 7
    assert told.time_spent.other_slowdowns == 0


def test_findings_that_turned_out_to_be_something_else_are_left_out():
    lasting = (finding("stall", 3, cost=0.5), finding("memory_growth", 9))
    snapshots = [
        snapshot(20, step=10, findings=(finding("memory_growth", 5),)),
        snapshot(30, step=10, state="hung", findings=(finding("hang", 3),)),
        snapshot(40, step=20, state="hung", findings=(finding("hang", 4),)),
        snapshot(70, step=30, findings=lasting),
    ]
    told = report(record(state(ended=True), snapshots))
    assert {each.id for each in told.findings} == {"stall-3", "hang-4", "memory_growth-9"}
