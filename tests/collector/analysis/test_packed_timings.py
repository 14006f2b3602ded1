"""Timings that an agent has merged count as the ranks' own would, and damaged ones not at all."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from nvres.wire.packed_timings import by_rank, pack, unpack
from nvres.wire.telemetry import Pulse, Step, Timings
from nvres_collector.analysis.scorer import Scorer
from nvres_collector.control.status import HostTimings, RankTimings
from nvres_collector.monitor import Monitor
from tests.support.scenes import Scene
from tests.support.simulation import WATCHED, SimulatedJob, named

PLAIN = Timings(WATCHED, (Step(0, (0.1, 0.2, 0.3, 0.4), 1.1),))
UNLIKE = [
    Timings(
        (("a", "work"), ("b", "wait")),
        (
            Step(2**53, (0.1234567, None), 0.5, 0, 4096.0, 2.3, (None, 0.25), 0.01, 0.4),
            Step(3, (0.0,), gpu_seconds=()),
        ),
        group="stage 1",
        cpu_wait_share=0.0,
        dropped=7,
        age=0.3,
        layers=0,
        prefetches=True,
    ),
    Timings((), ()),
    PLAIN,
]


def test_unlike_batches_come_back_as_they_were():
    assert unpack(pack(UNLIKE)) == UNLIKE
    assert by_rank((5, -1, 2), pack(UNLIKE)) == [(5, UNLIKE[0]), (2, PLAIN)]


def test_nan_is_not_none_and_a_huge_time_stays_huge():
    [batch] = unpack(pack([Timings(WATCHED, (Step(0, (math.nan, None, 1e300), loss=math.nan),))]))
    [(nan, none, huge), loss] = batch.steps[0].seconds, batch.steps[0].loss
    assert math.isnan(nan) and math.isnan(loss) and none is None and huge > 1e30


def test_hosts_are_scored_as_their_ranks_would_be():
    job, merged = SimulatedJob(8, groups=[*"aaaabbbb"], hosts=[""] * 8), Scorer()
    for _ in range(12):
        first, second = job.batches(slow={5: 1.4}), job.batches(slow={5: 1.4})
        for rank, batch in (*first.items(), *second.items()):
            job.scorer.add(rank, batch)
        for ranks in ((0, 1, 2), (3, 4, 5, 6, 7)):
            batches = [*map(first.get, ranks), UNLIKE[0], *map(second.get, ranks)]
            merged.add_packed((*ranks, -1, *ranks), pack(batches))
        assert (scores := merged.evaluate({})) == job.scorer.evaluate({})
    assert named(scores) == {("slow_rank", (5,))}


DAMAGE = {
    "labels": replace(pack([PLAIN]), labels=b"\x91"),
    "no such label": replace(pack([PLAIN]), labels=pack([]).labels),
    "a batch too many": pack([PLAIN, PLAIN]),
    "half a step": replace(pack([PLAIN]), steps=pack([PLAIN]).steps[:-1]),
    "no step": replace(pack([PLAIN]), steps=b""),
    "no times": replace(pack([PLAIN]), seconds=b""),
    "a negative index": pack([replace(PLAIN, steps=(replace(PLAIN.steps[0], index=-1),))]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_report_is_counted_and_spoils_no_other(damage):
    scorer = Scorer()
    for rank, packed in enumerate((pack([PLAIN]), DAMAGE[damage], pack([PLAIN]))):
        scorer.add_packed((rank,), packed)
    scores = scorer.evaluate({})
    assert (scores.bad_samples, list(scores.ranks)) == (1, [0, 2])
    assert scorer.breakdown(2)[3].seconds == pytest.approx(0.4)


@settings(max_examples=100, deadline=None)
@given(st.sampled_from(["labels", "batches", "steps", "seconds"]), st.data())
def test_no_wrong_bytes_break_the_scorer_or_a_reader(part, data):
    packed, scorer = pack(UNLIKE), Scorer()
    body = bytearray(getattr(packed, part))
    for _ in range(2):
        body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    packed = replace(packed, **{part: bytes(body)})
    scorer.add_packed((0, 1, 2), packed)
    scorer.add(3, PLAIN)
    assert 3 in scorer.evaluate({}, final=True).ranks
    assert len(by_rank((0, 1, 2), packed)) in (0, 3)


def test_the_ledger_finds_the_timings_that_an_agent_took_out_of_a_pulse():
    def goodput(is_merged):
        start, monitor = Scene().run().status(), Monitor()
        for index in range(20):
            now = start.time + index + 5 * (index > 10)
            batch = replace(PLAIN, steps=(replace(PLAIN.steps[0], index=index, wall=1.0),))
            pulse = Pulse(0, index + 1, timings=None if is_merged else batch)
            ranks = tuple(replace(each, pulse=pulse, pulse_at=now) for each in start.ranks)
            timings = [RankTimings(start.run, 0, rank, batch) for rank in range(4)]
            if is_merged:
                timings = [HostTimings(start.run, 0, range(4), pack([batch] * 4), now)]
            monitor.apply(timings, now)
            status = replace(start, time=now, ranks=ranks, is_final=index == 19)
            results = monitor.apply([status], now)
        return results[-1].snapshot.goodput

    assert goodput(is_merged=True) == goodput(is_merged=False) == pytest.approx(0.8, abs=0.02)
