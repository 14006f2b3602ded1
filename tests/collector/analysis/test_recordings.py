import re

import pytest

from nvres_collector.analysis.scorer import score_recording
from nvres_collector.timings_csv import read_timings
from tests.support.simulation import SimulatedJob, named
from tests.support.traces import CULPRITS, TRACES, blamed, steps_of, with_slow_rank

needs_traces = pytest.mark.skipif(not TRACES.exists(), reason=f"{TRACES} is absent")


def recorded(job, steps, generation=0, **faults):
    return [(generation, *batch) for _ in range(steps) for batch in job.batches(**faults).items()]


@needs_traces
def test_the_slow_worker_is_named_alone_with_its_cost():
    scores = score_recording(read_timings(TRACES / "slow-worker.csv"))
    assert named(scores) == {("slow_rank", (0,))}
    assert scores.findings[0].cost == pytest.approx(0.49, abs=0.1)


@needs_traces
def test_the_heavy_last_stage_blames_no_rank():
    scores = score_recording(read_timings(TRACES / "heavy-last-stage.csv"))
    assert named(scores) == {("stage_imbalance", ())}
    assert scores.findings[0].cost == pytest.approx(1 - 1 / 1.18, abs=0.03)


@needs_traces
@pytest.mark.parametrize("trace", CULPRITS)
def test_10_percent_on_any_healthy_rank_is_named_within_10_steps_and_nothing_else_is_new(trace):
    batches = list(read_timings(TRACES / trace))
    before = score_recording(batches)
    for rank in before.ranks.keys() - blamed(before):
        for first in (0, len(steps_of(batches)) // 2):
            scores = score_recording(with_slow_rank(batches, rank, 1.1, first, 10))
            assert named(scores) == named(before) | {("slow_rank", (rank,))}, (rank, first)


def test_a_finding_that_has_passed_is_reported_with_when_it_held():
    job = SimulatedJob(4)
    batches = recorded(job, 50) + recorded(job, 50, slow={1: 1.5}) + recorded(job, 300)
    scores = score_recording(batches, hosts={1: "n07"})
    (finding,) = scores.findings
    assert finding.ranks == (1,) and finding.cost == pytest.approx(0.31, abs=0.03)
    assert "on n07" in finding.evidence
    assert re.match(r"found at step 5\d and last seen at step 10\d", finding.evidence[-1])
    assert scores.ranks[1].score > 0.98


def test_a_slow_start_is_only_a_note():
    job = SimulatedJob(4)
    scores = score_recording(recorded(job, 12, slow={0: 3}) + recorded(job, 40))
    assert scores.findings == () and "only during warm-up: rank 0" in scores.notes[0]


def test_a_finding_that_spans_restarts_is_one():
    job, batches = SimulatedJob(4), []
    for generation in range(3):
        job.index = 0
        batches += recorded(job, 6, generation, slow={3: 1.5})
    assert [finding.ranks for finding in score_recording(batches).findings] == [(3,)]


def test_an_empty_or_short_recording_says_so():
    assert score_recording([]).notes == ("no data: nothing was timed",)
    assert "too few steps" in score_recording(recorded(SimulatedJob(4), 5, slow={1: 9})).notes[0]
