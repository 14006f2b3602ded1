from collections import Counter
from dataclasses import replace

import pytest
from msgspec.structs import replace as changed

from nvres.wire.packed_timings import pack
from nvres.wire.telemetry import Step, Timings
from nvres_collector.analysis.run_blocks import OUTSIDE, Unmeasurable, measure
from nvres_collector.analysis.run_changes import gate, rank_changes, section_changes, step_changes
from nvres_collector.timings_csv import read_timings
from tests.support.made_up_runs import made_up, reports
from tests.support.traces import CULPRITS, TRACES, steps_of, with_slow_rank

pytestmark = pytest.mark.filterwarnings("error")
FORWARD = (("forward", "work"),)


def blocks(seed, **options):
    packed = list(reports(made_up(seed, **options)))
    return measure(lambda: packed)


def of_batches(batches, **options):
    packed = [(generation, ((rank,), pack([each]))) for generation, rank, each in batches]
    return measure(lambda: packed, **options)


def slower(run, factor):
    return replace(run, step=run.step * factor, with_pauses=run.with_pauses * factor)


def changes(first, second):
    sections = {e.name: e.verdict for e in section_changes(first, second) if e.verdict != "same"}
    ranks = {(e.ranks, e.section, e.verdict) for e in rank_changes(first, second, {})}
    return step_changes(first, second)[0].verdict, sections, ranks


KINDS_OF_RUN = {
    "drifting": {"memory": 0.8},
    "uneven": {"noise": 0.1, "memory": 0.5},
    "with checkpoints and a restart": {"pause": (70, 30), "restart": 170},
}


@pytest.mark.parametrize("pairs", [25, pytest.param(500, marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", KINDS_OF_RUN)
def test_false_alarms_are_rare_and_a_tenth_is_found(kind, pairs):
    count = Counter()
    for seed in range(pairs):
        first, second = (blocks(2 * seed + n, **KINDS_OF_RUN[kind]) for n in (0, 1))
        count["false"] += changes(first, second) != ("same", {}, set())
        count["falsely failed"] += gate(first, second, 5).result == "failed"
        count[gate(first, slower(second, 1.1), 5).result] += 1
    assert count["false"] <= 0.04 * pairs and count["falsely failed"] <= 0.01 * pairs
    assert count["failed"] >= 0.9 * pairs and count["passed"] <= 0.01 * pairs


@pytest.mark.parametrize("ranks", [2, 512])
def test_a_slow_rank_shows_in_its_own_work(ranks):
    healthy, slow = blocks(0, ranks=ranks), blocks(1, ranks=ranks, slow={1: 1.5})
    step, sections, found = changes(healthy, slow)
    assert (step, sections["collectives"]) == ("slower", "slower")
    assert found == {((1,), "forward", "slower")}
    assert changes(slow, healthy)[2] == {((1,), "forward", "faster")}


def test_no_rank_is_named_for_what_all_do_or_for_a_change_of_size():
    assert changes(blocks(0), blocks(1, slow={None: 1.3}))[::2] == ("slower", set())
    assert changes(blocks(0, slow={3: 2}), blocks(1, ranks=8, slow={6: 2, 7: 2}))[2] == set()
    assert changes(blocks(0), blocks(1, ranks=8, slow={6: 2}))[2] == {((6,), "forward", "slower")}


def test_one_long_pause_neither_passes_nor_fails_and_frequent_ones_fail():
    once = gate(blocks(0), blocks(1, pause=(200, 100)), 5)
    assert once.result == "unknown" and "with pauses it is +" in once.why
    often = gate(blocks(0), blocks(1, pause=(25, 10)), 10)
    assert often.result == "failed" and "with its pauses" in often.why


def test_the_gate_passes_nothing_that_noise_could_hide():
    noisy = {"steps": 30, "noise": 0.3}
    assert gate(blocks(0, **noisy), blocks(0, **noisy), 5).result == "unknown"
    quiet = blocks(0, noise=0.002)
    results = [gate(quiet, slower(quiet, factor), 5).result for factor in (0.5, 1.049, 1.051)]
    assert results == ["passed", "passed", "failed"]


def steady(count, first=0, generation=0, **fields):
    steps = (Step(n, **{"seconds": (0.5,), "wall": 1.0} | fields) for n in range(first, count))
    return [(generation, 0, Timings(FORWARD, (step,))) for step in steps]


def test_the_gpus_clock_counts_and_a_bad_sample_does_not():
    on_gpu = steady(40, seconds=(0.001,), wall=0.01, gpu_seconds=(1.5,), gpu_wall=2.0)
    bad = steady(43, 40, wall=float("nan"), gpu_seconds=(1.5,)) + steady(50, 43, wall=0.01)
    run = of_batches(on_gpu + bad)
    assert (run.on_gpu, set(run.step)) == (True, {2.0})
    assert {name: each.mean() for name, each in run.sections.items()} == {
        "forward": 1.5,
        OUTSIDE: 0.5,
    }


def test_a_section_that_is_new_is_slower():
    renamed = [(g, r, changed(t, sections=(("decode", "input"),))) for g, r, t in steady(40)]
    found = changes(of_batches(steady(40)), of_batches(renamed))
    assert found == ("same", {"forward": "faster", "decode": "slower"}, set())


@pytest.mark.parametrize(
    ("batches", "words"),
    [
        ([], "no timings"),
        (steady(50, wall=None), "marks no steps"),
        (steady(11), "too few steps: 11"),
        ([each for n in range(9) for each in steady(2, generation=n)], "12 in a row"),
    ],
)
def test_a_run_says_what_it_lacks(batches, words):
    with pytest.raises(Unmeasurable, match=words):
        of_batches(batches)


@pytest.mark.skipif(not TRACES.exists(), reason="there are no traces beside the checkout")
@pytest.mark.parametrize("name", CULPRITS)
def test_the_halves_of_a_real_trace_are_alike_until_a_rank_is_slowed(name):
    batches = list(read_timings(TRACES / name))
    half = len(steps_of(batches)) // 2
    first, second, slowed = (
        of_batches(
            (e for e in with_slow_rank(batches, 4, factor, start, half) if index(e) >= lowest),
            by_sections=True,
        )
        for start, factor in ((0, 1), (half, 1), (half, 1.15))
        for lowest in [steps_of(batches)[start]]
    )
    assert changes(first, second) == ("same", {}, set())
    assert gate(first, second, 5).result == "passed"
    assert gate(first, slower(second, 1.1), 5).result == "failed"
    assert {ranks for ranks, *_ in changes(first, slowed)[2]} == {(4,)}


def index(batch):
    return batch[2].steps[0].index
