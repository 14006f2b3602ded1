import ctypes
import gc
import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import pytest

from nvres.rank.timing import recorder as recorder_module
from nvres.rank.timing import sections
from nvres.rank.timing.backlog import STEPS_KEPT
from nvres.rank.timing.recorder import CpuWait, Recorder
from nvres.wire import codec, limits
from nvres.wire.telemetry import Pulse
from tests.support.timings import steps_of
from tests.support.waiting import until


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def spend(self, seconds):
        self.now += seconds


@pytest.fixture
def spend(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(sections, "perf_counter", clock)
    monkeypatch.setattr(recorder_module, "perf_counter", clock)
    return clock.spend


def step(recorder, work=None, number=None, loss=None):
    recorder.end_step(work, number, loss)


def sent(recorder):
    """What the collector would read."""
    frame = codec.encode(codec.Packet(Pulse(0, timings=recorder.drain())))
    assert len(frame) <= limits.MESSAGE_BYTES
    return codec.decode_packet(frame).body.timings


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_each_section_gets_its_own_time_in_each_step(recorder, spend):
    @recorder.section("inner", "wait")
    def inner(depth):
        spend(2)
        return inner(depth - 1) if depth else recorder.open_section

    assert (recorder.completions, recorder.step, recorder.first_step_at) == (0, None, None)
    with recorder.section("outer", "work"):
        spend(1)
        assert inner(1) == "inner"
        spend(8)
    spend(16)
    step(recorder, work=7.0, number=100, loss=0.5)
    with suppress(KeyError), recorder.section("outer", "work"):
        spend(3)
        raise KeyError
    step(recorder)
    batch = sent(recorder)
    assert steps_of(batch) == [{"outer": 9, "inner": 4}, {"outer": 3}]
    assert dict(batch.sections) == {"outer": "work", "inner": "wait"}
    first, second = batch.steps
    assert (first.index, first.wall, first.work, first.number, first.loss) == (0, 29, 7, 100, 0.5)
    assert (second.index, second.wall, second.number) == (1, 3, None)
    assert (recorder.step, recorder.numbered, recorder.open_section) == (100, True, None)
    assert sent(recorder) is None


def test_a_section_that_spans_steps_gives_each_its_share(recorder, spend):
    with recorder.section("epoch", "work"):
        for seconds in (1, 2, 3):
            spend(seconds)
            step(recorder)
    assert steps_of(sent(recorder)) == [{"epoch": 1}, {"epoch": 2}, {"epoch": 3}]


def test_without_steps_each_run_is_a_sample_and_a_rare_section_loses_none(recorder, spend):
    for n in range(1000):
        with recorder.section("busy", "work"):
            spend(1)
        if n % 200 == 0:
            with recorder.section("rare", "work"):
                spend(5)
    batch = sent(recorder)
    runs = list(zip((each.index for each in batch.steps), steps_of(batch), strict=True))
    assert [index for index, seconds in runs if seconds.get("rare") == 5] == [0, 1, 2, 3, 4]
    assert [index for index, seconds in runs if "busy" in seconds] == list(range(0, 1000, 32))
    assert {each.wall for each in batch.steps} == {None}
    assert batch.dropped == 1000 - 32


def test_the_sections_of_a_first_step_are_not_sent_as_runs(recorder):
    with recorder.section("forward", "work"):
        pass
    assert sent(recorder) is None


@pytest.mark.parametrize("steps", [64, 65, 700, 5 * STEPS_KEPT])
def test_too_many_steps_are_thinned_alike_on_all_ranks_and_counted(recorder, steps):
    for _ in range(3):
        step(recorder)
    sent(recorder)
    for _ in range(steps):
        step(recorder)
    batch = sent(recorder)
    indices = [each.index for each in batch.steps]
    stride = indices[1] - indices[0]
    assert math.log2(stride).is_integer()
    assert all(index % stride == 0 for index in indices)
    assert len(indices) >= limits.STEPS_PER_BATCH // 2
    assert len(indices) + batch.dropped == steps
    assert indices[0] >= steps - STEPS_KEPT


def test_a_new_section_name_on_every_step_costs_one_warning_and_no_memory(recorder, warnings):
    for n in range(3000):
        with recorder.section(f"\ud800{'x' * 200} {n}", "work"):
            pass
        step(recorder)
        if n == 63:
            assert len(sent(recorder).sections) == limits.SECTIONS
    assert len(recorder.sections) == limits.SECTIONS
    assert len(warnings) == 1
    assert "only 64 section names" in warnings[0]


def test_a_bad_name_or_kind_says_what_is_wanted(recorder):
    with pytest.raises(TypeError, match="needs a name"):
        recorder.section(print, "work")
    with pytest.raises(ValueError, match='"work", "input" or "wait"'):
        recorder.section("decode", "idle")


def test_a_generation_starts_clean_and_counts_what_the_last_never_sent(recorder):
    for number in range(5):
        step(recorder, number=number)
    recorder.section("left open", "work").__enter__()
    recorder.begin_generation()
    assert (recorder.step, recorder.open_section, recorder.first_step_at) == (None, None, None)
    assert not recorder.stepped_explicitly
    step(recorder)
    batch = sent(recorder)
    assert ([each.index for each in batch.steps], batch.sections, batch.dropped) == ([0], (), 5)


def test_a_loop_of_ours_numbers_steps_whoever_ends_them(recorder):
    recorder.end_watched_step()
    recorder.number_step(10)
    recorder.end_watched_step()
    recorder.number_step(11)
    assert not recorder.stepped_explicitly
    step(recorder, loss=2.0)
    recorder.number_step(12)
    steps = [(each.index, each.number, each.loss) for each in sent(recorder).steps]
    assert steps == [(0, 10, None), (1, 11, None), (2, 12, 2.0)]


def test_only_the_training_threads_sections_count(recorder, spend):
    def prefetch():
        with recorder.section("shared", "work"):
            spend(1)

    on_another_thread(prefetch)
    with recorder.section("shared", "work"):
        on_another_thread(prefetch)
        assert recorder.open_section == "shared"
        spend(2)
    step(recorder)
    assert steps_of(sent(recorder)) == [{"shared": 3}]

    def train():
        step(recorder)
        prefetch()
        step(recorder)

    on_another_thread(train)
    assert steps_of(sent(recorder))[-1] == {"shared": 1}


def test_autograds_threads_act_for_the_training_thread_while_it_waits(recorder, spend):
    def gather():
        with recorder.section("collectives", "wait"):
            spend(2)

    step(recorder)
    with recorder.section("backward", "work"):
        recorder.is_autograd_thread = lambda: True
        spend(1)
        on_another_thread(gather)
        assert recorder.on_training_thread()
    step(recorder)
    assert steps_of(sent(recorder))[1] == {"backward": 1, "collectives": 2}


def test_a_helper_process_records_nothing_and_asks_once():
    asked = []
    recorder = Recorder(start=lambda: bool(asked.append(1)))
    for _ in range(5):
        with recorder.section("decode", "work"):
            step(recorder)
    assert (recorder.completions, recorder.drain(), asked) == (0, None, [1])


def test_an_interrupt_at_any_bytecode_leaves_nothing_open_or_corrupt(recorder):
    class Interrupt(BaseException):
        pass

    def one_step():
        with recorder.section("outer", "work"), recorder.section("inner", "wait"):
            pass
        step(recorder, loss=1.0)

    def interrupted_at(bytecode):
        left = [bytecode]

        def trace(frame, event, argument):
            frame.f_trace_opcodes = True
            left[0] -= event == "opcode"
            if left[0] < 0:
                raise Interrupt
            return trace

        before = sys.gettrace()
        try:
            sys.settrace(trace)
            one_step()
        except Interrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    one_step()
    bytecode = 0
    while interrupted_at(bytecode):
        bytecode += 1
        for _ in range(3):
            one_step()
        assert recorder.open_section is None
        batch = sent(recorder)
        indices = [each.index for each in batch.steps]
        assert indices == sorted(set(indices))
        assert all(seconds >= 0 for each in steps_of(batch) for seconds in each.values())
        assert set(steps_of(batch)[-1]) == {"outer", "inner"}
        assert sum(batch.steps[-1].seconds) <= batch.steps[-1].wall
    assert bytecode > 200


def test_garbage_collection_is_timed_and_swallows_no_interrupt(recorder):
    step(recorder)
    gc.collect()
    step(recorder)
    collected = sent(recorder).steps[1]
    assert 0 < collected.gc_seconds <= collected.wall

    class Signaller:
        """Its finalizer is a built-in, so the signal is still pending when the collection ends."""

    def interrupt(*args):
        raise KeyboardInterrupt

    Signaller.__del__ = partial(getattr(ctypes.PyDLL(None), "raise"), int(signal.SIGUSR2))
    garbage = Signaller()
    garbage.cycle = garbage
    ours, others = gc.callbacks[-1:], gc.callbacks[:]
    before = signal.signal(signal.SIGUSR2, interrupt)
    try:
        gc.callbacks[:] = ours
        with pytest.raises(KeyboardInterrupt):
            del garbage
            gc.collect()
    finally:
        gc.callbacks[:] = others
        signal.signal(signal.SIGUSR2, before)


def test_waiting_for_a_cpu_is_seen():
    allowed = os.sched_getaffinity(0)
    wait = CpuWait(threading.get_native_id())
    assert wait.share() is None
    assert CpuWait(0).share() is None
    os.sched_setaffinity(0, {min(allowed)})
    rival = subprocess.Popen(["sh", "-c", "while :; do :; done"])

    def starved():
        wait.share()
        end = time.monotonic() + 0.1
        while time.monotonic() < end:
            pass
        return wait.share() > 0.2

    try:
        until(starved, seconds=20)
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, allowed)
