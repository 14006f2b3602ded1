import pytest

from nvres.wire.locations import Location
from nvres.wire.memory import MemoryGrowth
from nvres_collector.analysis.detectors import memory_growth
from nvres_collector.analysis.evidence import Evidence
from nvres_collector.analysis.job_layout import JobLayout
from nvres_collector.analysis.measurements import Measurements
from tests.support.scenes import Scene, force

MB = 10**6
LINE = Location("/home/train.py", 19, "remember")


def growing(seconds=20, rate=10 * MB, free=6000 * MB, **more):
    grown, steps = rate * seconds, 5 * seconds
    return MemoryGrowth(0, grown + 500 * MB, grown, free, seconds, steps=steps, **more)


def findings(by_rank, scene=None):
    scene = scene or Scene().run()
    for rank, each in by_rank.items():
        scene.presence(rank).symptoms = (each,)
    return list(memory_growth.detect(Evidence(Measurements(JobLayout()), {}, scene.status().ranks)))


def test_it_names_the_rank_the_line_and_the_time_left():
    [found] = findings({1: growing(location=LINE, holder="history"), 2: growing(rate=MB)})
    assert (found.ranks, found.location, found.cost) == ((1,), LINE, None)
    assert found.summary == (
        "the host memory of rank 1 grows by 2 MB a step, kept in history at "
        "train.py:19 (remember); at this rate it runs out in 10 min 00 s"
    )


@pytest.mark.parametrize(("of", "left"), [("host", "5 min"), ("gpu", "10 min")])
def test_ranks_that_grow_alike_are_not_blamed_and_share_their_hosts_memory(of, left):
    [found] = findings(dict.fromkeys(range(4), growing(of=of)))
    assert found.ranks == ()
    assert f"runs out in {left}" in found.summary


@pytest.mark.parametrize("growth", [growing(seconds=5), growing(free=10**15), MemoryGrowth(0)])
def test_growth_that_is_new_harmless_or_over_is_no_finding(growth):
    assert findings({1: growth}) == []


def test_it_does_not_wait_when_time_is_short_or_the_job_is_over():
    assert findings({1: growing(seconds=2, free=100 * MB)})
    scene = Scene().run()
    for member in scene.members.values():
        force(member, out="lost")
    assert findings({1: growing(seconds=5)}, scene)[0].ranks == (1,)
