"""The sampler and its verdicts, on a made-up clock and made-up stacks."""

from types import SimpleNamespace

import pytest
from pytest import approx

from nvres.rank.symptoms import stalls
from nvres.rank.symptoms.stalls import StallSampler, place_of
from nvres.rank.timing.backlog import Sample
from nvres.rank.timing.recorder import Recorder
from nvres.wire.locations import Location

TORCH = "/env/site-packages/torch"
COMPUTE, LOGGER, OTHER = 10, 20, 30


def at(line, function="main"):
    return Location("/home/train.py", line, function)


class Rank:
    """Each part of a step is its seconds, its line, and the section that it runs in."""

    def __init__(self, monkeypatch):
        self.recorder = Recorder(lambda: True)
        self.work = self.recorder.section("forward", "work")
        self.wait = self.recorder.section("collectives", "wait")
        self.now = self.due = self.starved = 0.0
        self.looks, self.stalls, self._samples = 0, (), []
        self.sampler = StallSampler(self.recorder, SimpleNamespace(seconds=lambda: self.starved), 0)
        monkeypatch.setattr(stalls, "stack_of", self._look)

    def _look(self, frame):
        self.looks += 1
        return [at(self.line)]

    def step(self, *parts, holds_gil=False, starved=False, **timings):
        began, seconds = self.now, {}
        for length, self.line, *sections in parts:
            self.recorder.stack.top = [*sections, None][:1]
            end = self.now + length
            while self.due <= end:
                tick = end if holds_gil else self.due
                self.starved += starved * (tick - self.now)
                self.now = tick
                self.sampler.tick(tick)
                self.due = tick + self.sampler.interval
            self.now = end
            for section in sections:
                section.count += 1
                seconds[section] = seconds.get(section, 0) + length
        self._samples.append(Sample(self.recorder.step_count, seconds, self.now - began, **timings))
        self.recorder.step_count += 1
        if int(began) != int(self.now):
            self.pulse()

    def pulse(self):
        self.stalls, self._samples = self.sampler.add(self._samples), []

    def run(self, *pause, usual=0.02, every=20, times=4, **how):
        for number in range(1, every * times + 3):
            work = (usual, COMPUTE, self.work)
            self.step(*pause, work, **how) if number % every == 0 else self.step(work)
        self.pulse()
        return [(each.cause, each.location and each.location.line) for each in self.stalls]

    def lengths(self):
        return [pause.seconds for each in self.stalls for pause in each.pauses]


@pytest.fixture
def rank(monkeypatch):
    return Rank(monkeypatch)


@pytest.mark.parametrize("holds_gil", [False, True])
@pytest.mark.parametrize("seconds", [0.2, 1.5, 600])
def test_a_pause_gets_its_line_and_its_exact_length(rank, seconds, holds_gil):
    assert rank.run((seconds, LOGGER), holds_gil=holds_gil) == [("other", LOGGER)]
    assert rank.lengths() == approx([seconds] * 4)


@pytest.mark.parametrize("seconds", [1, 3, 5])
def test_a_pause_that_is_over_before_its_step_is_overdue_is_not_put_on_the_work(rank, seconds):
    assert rank.run((seconds, LOGGER), usual=2) == [("other", LOGGER)]
    assert rank.lengths()[-3:] == approx([seconds] * 3)


@pytest.mark.parametrize("usual", [0.01, 0.3, 5])
def test_a_healthy_stack_is_left_alone_after_the_first_steps(rank, usual):
    rank.run(usual=usual, times=10)
    rank.looks = 0
    assert (rank.run(usual=usual), rank.looks) == ([], 0)


def test_waiting_for_others_is_no_pause(rank):
    assert rank.run((1.5, OTHER, rank.wait)) == []


def test_a_rank_that_pauses_and_then_waits_is_charged_only_its_own_part(rank):
    assert rank.run((0.3, LOGGER), (1.5, OTHER, rank.wait)) == [("other", LOGGER)]
    assert rank.lengths() == approx([0.3] * 4)


@pytest.mark.parametrize(("batches", "seconds"), [(40, 0.005), (5, 0.08), (2, 0.7), (30, 1)])
def test_evaluation_is_no_pause(rank, batches, seconds):
    assert rank.run(*[(seconds, OTHER), (0.001, COMPUTE, rank.work)] * batches) == []


def test_a_pause_beside_an_evaluation_is_told_from_it(rank):
    assert rank.run(*[(0.1, OTHER, rank.work)] * 30, (2, LOGGER)) == [("other", LOGGER)]
    assert rank.lengths() == approx([2] * 4, abs=0.5)


def test_a_rank_that_has_become_slow_does_not_pause(rank):
    rank.run()
    assert rank.run(usual=0.5, times=2) == []


def test_garbage_collection_has_a_line_only_if_it_is_always_the_same(rank):
    assert rank.run((0.2, LOGGER), holds_gil=True, gc_seconds=0.2) == [("gc", LOGGER)]
    for line in range(100, 108):
        found = rank.run((0.2, line), times=1, holds_gil=True, gc_seconds=0.2)
    assert found == [("gc", None)]


def test_a_pause_says_how_much_of_it_the_host_is_to_blame_for(rank):
    rank.run((0.5, OTHER), starved=True)
    assert all(pause.starved > 0.7 for pause in rank.stalls[0].pauses)


def test_pauses_that_have_stopped_are_forgotten(rank):
    assert rank.run((0.5, LOGGER))
    assert rank.run(times=50) == []


@pytest.mark.parametrize("idle", [0, 0.6])
def test_on_a_gpu_only_the_time_that_it_stands_idle_counts(rank, idle):
    """The CPU queues ten steps and waits for them, before it logs or goes on."""
    rank.recorder.stack.gpu = object()
    for number in range(60):
        waits = number % 10 == 9
        parts = [(2, OTHER), (idle, LOGGER)] * waits
        gpu = {"gpu_wall": 0.2 + idle * waits, "gpu_seconds": {rank.work: 0.2}}
        rank.step(*parts, (0.002, COMPUTE, rank.work), **gpu)
    assert [each.location for each in rank.stalls] == [at(LOGGER)] * bool(idle)
    assert rank.lengths() == approx([idle] * len(rank.lengths()))


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        (Location("/env/site-packages/wandb/sdk.py", 1, "log"), "other"),
        (Location("/env/site-packages/trainer.py", 1, "_maybe_log_save_evaluate"), "other"),
        (Location("/env/site-packages/trainer.py", 1, "_save_checkpoint"), "save"),
        (Location(f"{TORCH}/serialization.py", 1, "_save"), "save"),
        (Location(f"{TORCH}/utils/data/dataloader.py", 1, "__iter__"), "loader"),
        (Location("/env/site-packages/trainer.py", 1, "evaluation_loop"), None),
        (Location(f"{TORCH}/_dynamo/convert_frame.py", 1, "_compile"), None),
        (Location(f"{TORCH}/nn/modules/linear.py", 1, "forward"), None),
    ],
)
def test_a_stack_says_what_the_pause_is_for(inner, cause):
    assert place_of([at(LOGGER), inner]) == (cause and (cause, at(LOGGER), inner))
