"""Batches as they really come: late, thinned, with gaps, and with nonsense in them."""

import math
import tracemalloc

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvres.wire.telemetry import Step, Timings
from nvres_collector.analysis.scorer import Scorer
from tests.support.simulation import WATCHED, SimulatedJob, named, with_step

RANK_2 = {("slow_rank", (2,))}


def enrolled(ranks):
    scorer = Scorer()
    for rank in range(ranks):
        scorer.enroll(rank, rank, f"host{rank}")
    return scorer


@pytest.mark.parametrize("bad", [0.0, -1.0, math.nan, math.inf, 1e300])
def test_bad_samples_are_counted_and_flag_nobody(bad):
    def spoil(rank, timings):
        data, forward, _, wait = timings.steps[0].seconds
        return with_step(timings, seconds=(data, forward, bad, wait)) if rank else timings

    job = SimulatedJob(2)
    assert job.run(20, edit=spoil).bad_samples == 20
    assert job.ever() == set()


def test_batches_that_come_at_different_moments_and_thinned_differently_line_up():
    """All ranks' steps vary fivefold together, so only equal indices show a gap of 10%."""
    scorer, lengths = enrolled(4), np.random.default_rng(0).uniform(0.001, 0.005, 2000).tolist()

    def step(rank, index):
        work = lengths[index] * (1.1 if rank == 2 else 1)
        wall = lengths[index] * 1.2
        return Step(index, (0.0, work / 3, work * 2 / 3, wall - work), wall)

    for second in range(4):
        for rank, stride in enumerate((4, 8, 8, 16)):
            start, end = max(0, 256 * second - 50 * rank), 256 * (second + 1) - 50 * rank
            steps = tuple(step(rank, n) for n in range(start, end) if n % stride == 0)
            scorer.add(rank, Timings(WATCHED, steps))
        scores = scorer.evaluate({})
    assert named(scores) == RANK_2
    assert scores.ranks[2].score == pytest.approx(1 / 1.1, abs=0.001)


def test_a_silent_rank_holds_nobody_up_and_has_no_score():
    job = SimulatedJob(4)
    job.run(5)
    scores = job.run(25, slow={2: 1.3}, edit=lambda rank, timings: timings if rank else None)
    assert job.ever() == RANK_2
    assert scores.ranks[0].score is None and "no data" in scores.ranks[0].why_unscored
    assert job.run(8, slow={2: 1.3}).ranks[0].score > 0.97


def test_gaps_and_absurd_indices_disturb_nothing():
    def garble(rank, timings):
        index = timings.steps[0].index
        absurd = index == 3 or (rank == 1 and index % 5 == 0)
        return with_step(timings, index=2**53 - index - rank * (index > 3) if absurd else index**3)

    job = SimulatedJob(4)
    job.run(20, slow={2: 1.3}, edit=garble)
    assert job.ever() == job.seen[-1] == RANK_2


def test_ranks_that_never_wait_for_each_other_drift_apart_and_are_still_compared():
    scorer = enrolled(4)
    for second in range(30):
        for rank in range(4):
            rate = 10 if rank == 2 else 20
            indices = range(1000 + second * rate, 1000 + (second + 1) * rate)
            steps = tuple(Step(n * (rank != 2 or 3), (0.9 / rate,), 1 / rate) for n in indices)
            scorer.add(rank, Timings((("work", "work"),), steps))
        scores = scorer.evaluate({})
    assert named(scores) == RANK_2 and scores.ranks[2].score == pytest.approx(0.5, abs=0.01)


def test_without_steps_each_section_counts_its_own_runs():
    scorer, layout = enrolled(4), (("often", "work"), ("seldom", "work"))
    for second in range(6):
        for rank in range(4):
            factor = 1.5 if rank == 2 else 1
            often = [Step(20 * second + n, (0.02 * factor, None)) for n in range(20)]
            scorer.add(rank, Timings(layout, (Step(second, (None, 0.1)), *often)))
        scores = scorer.evaluate({})
    assert named(scores) == RANK_2 and scores.findings[0].section == "often"
    assert scores.step_seconds is None


@pytest.mark.parametrize("restarted", [False, True])
def test_sections_that_were_sent_before_the_first_step_ended_are_in_no_finding(restarted):
    job = SimulatedJob(3, noise=0)
    if restarted:
        job.run(2, loading={1: 1.0})
        job.restart(range(3))
    for rank in range(3):
        runs = tuple(Step(n, (1.0 if rank == 1 else 0.001, None, None, 0.002)) for n in range(5))
        job.scorer.add(rank, Timings(WATCHED, runs))
    job.scorer.evaluate({})
    assert job.run(5, loading={1: 1.0}).findings == ()
    (finding,) = job.run(4, loading={1: 1.0}).findings
    assert finding.cost == pytest.approx(1 / 2.008, abs=0.001)


@pytest.mark.parametrize("fault", ["loading", "outside"])
def test_a_fixed_delay_has_its_true_cost_though_some_steps_are_very_short(fault):
    job = SimulatedJob(4, noise=0)
    for seconds in (1, 1, 1, 0.01) * 20:
        job.seconds = seconds
        scores = job.run(1, **{fault: {1: 0.5}})
    assert scores.findings[0].cost == pytest.approx(0.5 / (0.5 + 1.12 * 0.75), abs=0.02)


def test_a_moment_of_quick_slow_steps_is_one_spike():
    scorer = enrolled(4)
    for second in range(8):
        for rank in range(4):
            works = [0.008 * (1 + (rank == 2 and second == 4 and n < 20)) for n in range(64)]
            steps = (
                Step(64 * second + n, (0, w / 2, w / 2, 0.016 - w), 0.016)
                for n, w in enumerate(works)
            )
            scorer.add(rank, Timings(WATCHED, tuple(steps)))
        assert scorer.evaluate({}).findings == ()


def test_the_loss_is_the_ranks_mean_and_never_nan():
    job = SimulatedJob(2)
    assert job.run(1, edit=lambda rank, t: with_step(t, loss=1.0 + rank)).loss == 1.5
    assert job.run(1, edit=lambda _, t: with_step(t, loss=math.nan)).loss is None


def test_a_flood_of_steps_names_and_groups_takes_bounded_memory():
    scorer = enrolled(2)

    def flood(start):
        for n in range(start, start + 700):
            layout = tuple((f"section {n} {place}", "work") for place in range(8))
            steps = tuple(Step(n * 4 + m, (1.0,) * 8, 9.0) for m in range(4))
            scorer.add(n % 2, Timings(layout, steps, f"group {n}"))
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        first, _, last = flood(0), flood(700), flood(1400)
    finally:
        tracemalloc.stop()
    assert last < first + 500_000
    assert scorer.evaluate({}).dropped_steps > 7000


NUMBERS = st.none() | st.floats() | st.floats(0, 2)
SECONDS = st.lists(NUMBERS, min_size=2, max_size=3).map(tuple)
STEPS = st.builds(
    Step,
    index=st.integers(0, 12) | st.just(2**53),
    seconds=SECONDS,
    wall=NUMBERS,
    work=NUMBERS,
    loss=NUMBERS,
    gpu_seconds=st.none() | SECONDS,
    gc_seconds=NUMBERS,
)
SECTIONS = st.tuples(st.sampled_from("abcd"), st.sampled_from(["work", "input", "wait"]))
BATCHES = st.builds(
    Timings,
    sections=st.tuples(SECTIONS, SECTIONS),
    steps=st.lists(STEPS, max_size=4).map(tuple),
    group=st.sampled_from([None, "x"]),
    cpu_wait_share=st.none() | st.floats(0, 1e18),
)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 4), BATCHES) | st.integers(0, 5), max_size=16))
def test_no_batch_breaks_a_scorer_that_has_a_finding(events):
    job = SimulatedJob(4)
    for _ in range(12):
        for rank, timings in job.batches(slow={2: 2}).items():
            job.scorer.add(rank, timings)
    for event in (4, *events, 5):
        if isinstance(event, tuple):
            job.scorer.add(*event)
        elif event < 2:
            job.restart(range(event * 3))
        else:
            scores = job.scorer.evaluate({}, final=event == 5)
            parts = [job.scorer.breakdown(rank) for rank in range(5)]
            assert all(map(math.isfinite, _numbers(msgspec.to_builtins((scores, parts)))))
            assert all(0 <= (rank.score or 0) <= 1 for rank in scores.ranks.values())


def _numbers(value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)
    elif isinstance(value, float):
        yield value
