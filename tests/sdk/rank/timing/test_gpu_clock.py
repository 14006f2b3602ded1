import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
from pytest import approx

from nvres.rank.timing.gpu_clock import EVENTS_IN_FLIGHT, QUEUE_LENGTH
from nvres.straggler import Statistic
from nvres.straggler.reporter import Samples, Timer
from tests.support.fake_cuda import FakeCuda
from tests.support.timings import steps_of

STEP = {"outer": approx(0.4), "inner": approx(0.2), "sync": approx(0.5)}


@pytest.fixture
def cuda(monkeypatch):
    """The script never called `set_device`, so the current device is another rank's."""
    cuda = FakeCuda(own_device=2, current_device=0)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    yield cuda
    assert cuda.violations == []


def work(recorder, cuda):
    cuda.launch(9)
    with recorder.section("outer", "work"):
        cuda.launch(0.1)
        with recorder.section("inner", "work"):
            cuda.launch(0.2)
        with recorder.section("sync", "wait"):
            cuda.launch(0.5)
        cuda.launch(0.3)


def train(recorder, cuda, steps, loss=None):
    for _ in range(steps):
        work(recorder, cuda)
        recorder.end_step(None, None, loss)


def gpu_steps(recorder):
    """Read as the link does, on another thread."""
    batches = []
    reader = threading.Thread(target=lambda: batches.append(recorder.drain()))
    reader.start()
    reader.join()
    return steps_of(batches[0], "gpu_seconds") if batches[0] else []


def test_sections_get_their_own_gpu_time_from_a_small_pool_of_events(recorder, cuda):
    train(recorder, cuda, 50)
    assert gpu_steps(recorder) == [{}] + [STEP] * 49
    assert cuda.events_made < 10


def walls(recorder):
    return [step.gpu_wall for step in recorder.drain().steps]


def test_a_step_has_its_whole_gpu_time_with_what_lies_outside_sections(recorder, cuda):
    cuda.lagging = True
    for _ in range(4):
        work(recorder, cuda)
        cuda.launch(2)
        recorder.end_step(None, None, None)
    cuda.catch_up()
    recorder.stack.gpu.read()
    assert walls(recorder) == [None] + [approx(12.1)] * 3


def test_steps_without_sections_are_on_the_gpus_clock_too(recorder, cuda):
    for _ in range(3):
        cuda.launch(2)
        recorder.end_step(None, None, None)
    steps = recorder.drain().steps
    assert [(s.gpu_seconds, s.gpu_wall) for s in steps] == [(None, None), ((), 2), ((), 2)]


def test_a_batch_says_how_long_ago_its_last_step_was_seen_to_be_finished(recorder, cuda):
    cuda.lagging = True
    train(recorder, cuda, 3)
    cuda.catch_up()
    before = time.monotonic()
    recorder.stack.gpu.read()
    read = time.monotonic()
    cuda.lagging = True
    train(recorder, cuda, 2)
    at_least = time.monotonic() - read
    batch = recorder.drain()
    assert len(batch.steps) == 3
    assert at_least <= batch.age <= time.monotonic() - before


def test_a_watched_step_records_no_event_of_its_own(recorder, cuda):
    def watched_step():
        before, _ = cuda.issue(None)
        work(recorder, cuda)
        recorder.end_watched_step()
        return cuda.issue(None)[0] - before - 1

    assert [watched_step() for _ in range(4)] == [7, 6, 6, 6]
    assert walls(recorder) == [None] + [approx(10.1)] * 3


def test_steps_that_end_on_different_streams_have_no_whole_time(recorder, cuda):
    train(recorder, cuda, 2)
    cuda.stream_name = "side"
    train(recorder, cuda, 2)
    assert walls(recorder) == [None, approx(10.1), None, approx(10.1)]


def test_the_first_step_ends_when_the_gpu_finished_it_however_late_that_is_read(recorder, cuda):
    cuda.lagging = True
    train(recorder, cuda, 4)
    assert recorder.first_step_at is None
    cuda.catch_up()
    recorder.stack.gpu.read()
    assert time.monotonic() - recorder.first_step_at == approx(3 * 10.1, abs=1)


def test_steps_and_losses_wait_for_the_gpu_and_the_training_thread_does_not(
    recorder, cuda, monkeypatch
):
    loss = cuda.scalar(1.5)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=type(loss)))
    cuda.lagging = True
    train(recorder, cuda, 4, loss)
    assert (recorder.step, gpu_steps(recorder)) == (4, [])
    cuda.catch_up()
    train(recorder, cuda, 1, loss)
    batch = recorder.drain()
    assert steps_of(batch, "gpu_seconds")[1:] == [STEP] * 3
    assert [step.loss for step in batch.steps] == [1.5] * 4


def test_a_cpu_that_runs_far_ahead_is_bounded_and_never_gets_a_wrong_time(recorder, cuda):
    cuda.lagging = True
    seen = []
    for _ in range(50):
        train(recorder, cuda, 50)
        seen += gpu_steps(recorder)
        assert len(cuda.events) <= EVENTS_IN_FLIGHT
    assert len(recorder.stack.gpu._queue) <= QUEUE_LENGTH
    assert seen
    assert all(step in ({}, STEP) for step in seen)
    cuda.lagging = False
    train(recorder, cuda, 2)
    gpu_steps(recorder)
    train(recorder, cuda, 2)
    assert gpu_steps(recorder) == [STEP] * 2


def test_graph_capture_is_left_alone(recorder, cuda):
    cuda.lagging = True
    train(recorder, cuda, 2)
    with recorder.section("outer", "work"):
        cuda.capturing = True
        train(recorder, cuda, 5)
        cuda.capturing = cuda.lagging = False
    train(recorder, cuda, 2)
    steps = gpu_steps(recorder)
    assert steps[:7] == [{}, STEP] + [{}] * 5
    assert steps[-1] == STEP


def test_a_section_on_a_side_stream_is_measured_on_its_outermost_sections(recorder, cuda):
    train(recorder, cuda, 1)
    with recorder.section("outer", "work"):
        cuda.launch(0.1)
        cuda.stream_name = "side"
        with recorder.section("inner", "work"):
            cuda.launch(5)
    with recorder.section("copy", "input"):
        cuda.launch(0.3)
    recorder.end_step(None, None, None)
    assert gpu_steps(recorder)[1] == {"outer": approx(0.1), "inner": 0, "copy": approx(0.3)}


def test_a_rank_with_nothing_on_any_gpu_touches_none(recorder, cuda):
    cuda.memory = {}
    train(recorder, cuda, 3)
    assert gpu_steps(recorder) == [{}] * 3
    assert cuda.events_made == 0


def test_a_cuda_error_costs_one_warning_and_no_cpu_timing(recorder, cuda, warnings):
    cuda.lagging = True
    train(recorder, cuda, 2)
    cuda.error = RuntimeError("CUDA error: device-side assert triggered\nMore text.")
    train(recorder, cuda, 3)
    assert [set(step) for step in steps_of(recorder.drain())] == [set(STEP)] * 5
    assert len(warnings) == 1
    assert "device-side assert" in warnings[0]


def test_a_new_generation_does_not_wait_for_the_events_of_the_last(recorder, cuda):
    cuda.lagging = True
    train(recorder, cuda, 3)
    recorder.begin_generation()
    aborted, _ = cuda.issue(None)
    cuda.has_finished = lambda ticket: ticket > aborted
    train(recorder, cuda, 2)
    assert gpu_steps(recorder) == [{}, STEP]


def test_without_steps_each_run_has_its_gpu_time(recorder, cuda):
    for _ in range(4):
        work(recorder, cuda)
    assert gpu_steps(recorder)[:3] == [STEP] * 3


def test_detector_samples_are_whole_sections_less_their_waits(recorder, cuda):
    samples = Samples(recorder)
    samples.start(every=1)
    for name, raised in [("all", False)] * 3 + [("all", True), ("cpu only", False)]:
        with suppress(KeyError), Timer(samples, name, on_gpu=name == "all"):
            work(recorder, cuda)
            if raised:
                raise KeyError
    cpu, gpu = samples.take()
    assert (set(cpu), set(gpu)) == ({"all", "cpu only"}, {"all"})
    assert (gpu["all"][Statistic.MED], gpu["all"][Statistic.NUM]) == (approx(9600), 3)


def test_a_forked_child_frees_no_event(recorder, cuda):
    train(recorder, cuda, 2)
    events = len(cuda.events)
    recorder.after_fork()
    assert len(cuda.events) == events > 0
