"""A rank's side of a profile, with torch's real profiler, and with the script's own beside it."""

import os
import threading

import pytest
import torch
from msgspec.structs import replace
from torch.profiler import profile, schedule

from nvres.rank import profiling
from nvres.rank.interrupt import Interrupt
from nvres.rank.timing.recorder import Recorder
from nvres.wire import profiles
from nvres.wire.profiles import DisturbedSteps, ProfileOrder, TraceWanted
from nvres_tui.profiling.traces import read_trace
from tests.support.waiting import until

ORDER = ProfileOrder("one", generation=0, steps=2, sent=0, first=4)


class Rank:
    def __init__(self):
        self.recorder, self.sent = Recorder(lambda: True), []
        self.profiling = profiling.Profiling(
            self.recorder, Interrupt(), self.sent.append, lambda: None
        )

    def train(self, steps, then=lambda: None):
        for _ in range(steps):
            with self.recorder.section("forward", "work"):
                torch.ones(2).sin()
            self.recorder.end_step(None, 101 + self.recorder.step_count, None)
            then()

    def ask(self, message=ORDER):
        self.profiling.receive(message, 0)
        return self.sent[-1]

    def outcome(self):
        until(lambda: self.ask().stage in ("done", "failed"))
        return self.sent[-1].problem or self.sent[-1].stage


@pytest.fixture
def rank():
    """It has ended one step. Whatever the test does, nothing of the profile may stay."""
    rank, hooked = Rank(), profile.step
    rank.train(1)
    yield rank
    assert not (torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)
    assert profile.step is hooked and rank.recorder.after_each_step is None
    assert rank.recorder.stack.on_change is None
    rank.recorder.reset()


def own_trace():
    with profile() as own:
        torch.ones(2).cos()
    return {event.name for event in own.events()}


def test_the_ordered_steps_are_recorded_and_not_scored(rank, monkeypatch):
    monkeypatch.setattr(profiles, "PART_BYTES", 100)
    rank.ask()
    rank.train(9)
    assert rank.outcome() == "done"
    parts = [rank.ask(TraceWanted("one", at)).data for at in range(0, rank.ask().size, 100)]
    trace = read_trace(0, b"".join(parts))
    assert (trace.notes.first, trace.notes.after_step) == (4, 104)
    spans = [trace.span(event) for event in trace.events if event.name == "aten::sin"]
    assert len(spans) == sum(each == ("forward", "work") for _, each in trace.notes.sections) == 2
    assert [sample.index for sample in rank.recorder.unsent_steps()] == [0, 1, 8, 9]
    timings = rank.recorder.drain()
    assert ([step.index for step in timings.steps], timings.dropped) == ([0, 1, 8, 9], 6)


def test_a_rank_that_only_waits_leaves_the_same_steps_out(rank):
    rank.profiling.receive(DisturbedSteps(0, 3, 2), 0)
    rank.recorder.drain()
    rank.train(6)
    assert rank.recorder.drain() is None
    rank.train(1)
    assert rank.recorder.drain().dropped == 6


@pytest.mark.parametrize(
    ("plan", "is_stepped"),
    [
        (None, False),
        (schedule(wait=20, warmup=1, active=1), True),
        (schedule(wait=0, warmup=20, active=1), True),
        (schedule(wait=0, warmup=1, active=1), False),
    ],
    ids=["recording", "waiting", "warming up", "warming up and seldom stepped"],
)
def test_it_stands_aside_for_a_script_that_is_profiling(rank, plan, is_stepped):
    with profile(schedule=plan, acc_events=True) as own:
        rank.ask()
        rank.train(8, own.step if is_stepped else lambda: None)
        assert "stood aside" in rank.outcome()
        rank.train(15, own.step)
    assert "aten::sin" in {event.name for event in own.events()}


def test_a_schedule_that_has_run_out_is_no_obstacle(rank):
    with profile(schedule=schedule(wait=0, warmup=1, active=1, repeat=1)) as own:
        rank.train(2, own.step)
        rank.ask()
        rank.train(4, own.step)
        assert rank.outcome() == "done"


@pytest.mark.parametrize("steps", [2, 4], ids=["prepared", "recording"])
@pytest.mark.parametrize("on_thread", [False, True])
def test_it_gives_way_to_a_profiler_that_the_script_starts(rank, steps, on_thread):
    rank.ask()
    rank.train(steps)
    names = set()
    if on_thread:  # The training thread ends no step meanwhile.
        (thread := threading.Thread(target=lambda: names.update(own_trace()))).start()
        thread.join()
    else:
        names = own_trace()
    assert "aten::cos" in names and "aten::sin" not in names
    assert "stood aside" in rank.outcome()


def test_it_stops_at_the_next_step_when_told_to(rank):
    rank.ask(replace(ORDER, steps=50))
    rank.train(4)
    assert torch.autograd._profiler_enabled()
    rank.ask(replace(ORDER, is_wanted=False))
    rank.train(1)


def test_it_stops_without_a_step_or_a_word_from_the_collector(rank, monkeypatch):
    rank.ask()
    rank.train(4)
    assert torch.autograd._profiler_enabled()
    monkeypatch.setattr(profiling, "_ORDER_SECONDS", 0)
    monkeypatch.setattr(profiling, "_STEP_END_SECONDS", 0)
    threading.Thread(target=rank.profiling.check).start()
    until(lambda: not torch.autograd._profiler_enabled())


def test_a_forked_child_records_nothing(rank):
    rank.ask()
    rank.train(4)
    if not (pid := os.fork()):
        rank.profiling.after_fork()
        torch.ones(2).cos()
        names = [event.name() for event in torch.autograd._disable_profiler().events()]
        os._exit("aten::cos" in names or "aten::sin" not in names)
    rank.profiling.interrupt_with("has ended")
    assert os.waitpid(pid, 0)[1] == 0


def test_trouble_with_the_trace_is_told_and_not_raised(rank, monkeypatch, tmp_path):
    monkeypatch.setattr(profiles, "MOST_TRACE_BYTES", 100)
    rank.ask()
    rank.train(6)
    assert "above 100 B; ask for fewer --steps" in rank.outcome()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    rank.ask(order := replace(ORDER, id="two"))
    rank.train(6)
    assert "could not be profiled: FileNotFoundError" in rank.ask(order).problem
