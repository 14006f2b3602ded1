"""Stall findings from the ranks' symptoms, and how their time is booked."""

import pytest
from msgspec.structs import astuple, replace
from pytest import approx

from nvres.wire.locations import Location
from nvres.wire.stalls import Pause, Stall, Stalls
from nvres.wire.views import Finding
from nvres_collector.analysis.detectors import stall
from nvres_collector.analysis.evidence import Evidence
from nvres_collector.analysis.job_layout import JobLayout
from nvres_collector.analysis.measurements import Measurements
from nvres_collector.analysis.stalls import without_echoes
from nvres_collector.control.status import Hang
from nvres_collector.journal.report import time_spent
from tests.support.findings import MISMATCH
from tests.support.scenes import STEP_SECONDS, Scene

FLUSH, ITEM = Location("/home/train.py", 20, "flush"), Location("/home/train.py", 31, "main")


def pausing(seconds, times=3, every=50, first=50, at=FLUSH, cause="other", starved=0):
    steps = range(first, first + every * times, every)
    pauses = (Pause(n, 0.02 * n + seconds * i, seconds, starved) for i, n in enumerate(steps, 1))
    return Stall(cause, tuple(pauses), at)


def findings(by_rank, scene=None):
    scene = scene or Scene().run()
    for rank, each in by_rank.items():
        scene.presence(rank).symptoms = (Stalls(0, (each,)),)
    return tuple(stall.detect(Evidence(Measurements(JobLayout()), {}, scene.status().ranks)))


def test_it_has_the_rank_the_line_the_period_and_the_cost():
    [found] = findings({2: pausing(1.5)})
    assert (found.ranks, found.location, found.cost) == ((2,), FLUSH, 0.6)
    assert found.summary.startswith("rank 2 stalls for 1.5 s at train.py:20 (flush) every 50 steps")


@pytest.mark.parametrize(
    "pauses",
    [
        pausing(60, times=1),
        pausing(0.5, times=2),
        pausing(0.5, every=5000),
        pausing(0.2, cause="save"),
        pausing(0.4, starved=0.8),
        pausing(0.2, every=5, first=100_000),
        replace(pausing(1, every=4, cause="loader"), inside=ITEM),
        Stall("other", ()),
    ],
    ids=["once", "twice", "rare", "cheap save", "busy host", "a burst", "too few workers", "empty"],
)
def test_these_are_no_finding(pauses):
    assert findings({2: pauses}) == ()


def test_ranks_that_all_pause_are_not_blamed_though_one_is_heard_first():
    [found] = findings({rank: pausing(1, times=2 + (rank == 0)) for rank in range(4)})
    assert (found.ranks, found.cost) == ((), 0.5)


def test_pauses_at_different_steps_add_up():
    by_rank = {n: pausing(0.1, first=50 + 9 * n, at=None, cause="gc") for n in range(4)}
    [found] = findings(by_rank)
    assert (found.ranks, found.location) == ((), None)
    assert found.cost > 3 * findings({0: by_rank[0]})[0].cost


@pytest.mark.parametrize("seconds", [0.3, 1.5])
def test_ranks_that_only_pass_the_time_of_anothers_pause_are_not_blamed(seconds):
    [found] = findings({n: pausing(seconds, at=ITEM) for n in range(3)} | {3: pausing(1.5)})
    assert (found.ranks, found.location) == ((3,), FLUSH)


def other(kind, ranks, cost):
    return Finding(kind=kind, ranks=ranks, cost=cost, summary="", advice="")


def test_findings_that_only_echo_a_stall_are_left_out():
    [found] = findings({2: pausing(1, cause="loader")})
    echoes = [other("slow_input", (2,), 0.4), other("slow_rank", (2,), 0.5)]
    real = [other("slow_rank", (1,), 0.1), other("input_bound", (), 0.9), other("hang", (2,), 0)]
    assert without_echoes([found, *echoes, *real]) == [found, *real]


class Stalling(Scene):
    """Rank 0 pauses, and says so once the step has ended."""

    def __init__(self, *slowdowns):
        super().__init__()
        self.findings = self._slowdowns = slowdowns
        self._pauses = []

    def pause(self, seconds):
        for waited in range(seconds):
            self.job.hang = Hang((0,), frozenset(), MISMATCH) if waited >= 5 else None
            self.run(stepping=False)
        self.job.hang = None
        self._pauses.append(Pause(self.step, self.job.now - self.job.state.started, seconds))
        stalls = findings({0: Stall("other", tuple(self._pauses), FLUSH)}, self)
        self.findings = (*self._slowdowns, *(replace(each, id="stall-1") for each in stalls))
        return self.run(10)

    def spent(self):
        snapshot = self.snapshot()
        spent = time_spent(self.ledger, snapshot.time - snapshot.started)
        assert spent.total == approx(sum(astuple(spent)[1:]))
        return spent


@pytest.mark.parametrize("seconds", [1, 4, 20], ids=["within jitter", "a pause", "like a hang"])
def test_each_pause_is_booked_once_from_the_first_on(seconds):
    scene = Stalling().run(10).run(7, stepping=False).run(10)
    for _ in range(4):
        scene.pause(seconds)
    spent = scene.spent()
    assert (spent.stalls, spent.hangs, spent.training) == approx((4 * seconds, 0, 67))
    assert scene.ledger.pauses() == approx(7, abs=STEP_SECONDS)
    assert scene.snapshot().goodput == approx(60 / spent.total, abs=0.01)


@pytest.mark.parametrize(("rank", "lost"), [(0, 0), (1, 0.2 * 80)], ids=["its echo", "another"])
def test_a_slow_rank_is_not_charged_for_the_time_of_stalls(rank, lost):
    scene = Stalling(other("slow_rank", (rank,), 0.2))
    for _ in range(3):
        scene.pause(4)
    before = scene.spent().stragglers
    for _ in range(8):
        scene.pause(4)
    assert scene.spent().stalls == 44
    assert scene.spent().stragglers - before == approx(lost, abs=0.1)
