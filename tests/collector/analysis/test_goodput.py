import pytest

from nvres.wire.telemetry import Pulse, Step, Timings
from tests.support.scenes import STEP_SECONDS, Scene


def goodput(scene):
    return pytest.approx(scene.snapshot().goodput, abs=0.015)


def test_it_is_unknown_until_a_step_and_whole_while_the_job_steps():
    scene = Scene()
    assert scene.snapshot().goodput is None
    assert goodput(scene.run(100)) == 1


def test_a_stall_counts_against_it_during_and_after():
    scene = Scene().run(60).run(40, stepping=False)
    assert goodput(scene) == 0.6
    assert goodput(scene.run(100)) == 0.8


def test_steps_that_are_repeated_do_not_count():
    scene = Scene().run(100).crash(1, resume_from=200).run(99)
    assert goodput(scene) == 0.75
    assert goodput(scene.crash(1, resume_from=0).run(49)) == 0.2
    assert not scene.snapshot().goodput_is_upper_bound


def test_without_step_numbers_it_is_an_upper_bound_after_a_restart():
    scene = Scene()
    scene.numbered = False
    assert not scene.run(50).snapshot().goodput_is_upper_bound
    assert goodput(scene.crash(1, resume_from=0).run(49)) == 1
    assert scene.snapshot().goodput_is_upper_bound


def test_it_stands_still_once_the_job_has_ended():
    scene = Scene().run(50).end()
    scene.job.clock.now += 500
    scene.analyse()
    assert goodput(scene) == 1


def test_a_long_run_can_still_be_wound_back():
    scene = Scene(1).run(3_000).crash(0, resume_from=3_000)
    assert goodput(scene) == 0.25


def test_a_step_that_a_heartbeat_took_before_its_number_leaves_it_exact():
    scene = Scene().run(100)
    scene.numbered = False
    scene.crash(1, resume_from=200)
    scene.numbered, scene.steps_lost = True, 200
    assert goodput(scene.run(99)) == 0.75
    assert not scene.snapshot().goodput_is_upper_bound


class Bursts(Scene):
    """The CPU queues 40 steps at once, and reads their times when the GPU has finished them."""

    def __init__(self):
        super().__init__()
        self._sent, self._stalled = 0, {}

    def stall(self, seconds):
        self._stalled[self.step] = seconds
        return self.run(seconds, stepping=False)

    def _pulse(self):
        first, self._sent = self._sent, self.step // 40 * 40 or min(self.step, 4)
        steps = tuple(
            Step(n, (), 0.001, n + 1, gpu_wall=STEP_SECONDS + self._stalled.get(n, 0))
            for n in range(first, self._sent)
        )
        queued = self.step // 40 * 40 + 40
        return Pulse(0, queued, timings=Timings((), steps) if steps else None)


def test_a_cpu_that_is_ahead_in_bursts_neither_gains_nor_loses_any():
    scene = Bursts().run(30)
    assert [goodput(scene.run()) for _ in range(30)] == [1] * 30
    scene.run(5).stall(40).run(5)
    assert [goodput(scene.run(10)) for _ in range(9)][-1] == 0.8


def test_steps_that_a_hung_gpu_never_finished_do_not_count():
    scene = Bursts().run(100).stall(311)
    assert goodput(scene) == 0.25


class BetweenHeartbeats(Scene):
    """After `start_up` seconds, the CPU reads the GPU's first 2 steps, and then 7 at a time."""

    def __init__(self, start_up):
        super().__init__()
        self._began, self.sent = self.job.now + start_up, 0

    def _pulse(self):
        trained = self.job.now - self._began
        finished = int(trained / STEP_SECONDS)
        first, self.sent = self.sent, finished // 7 * 7 or 2 * (finished >= 2)
        steps = tuple(
            Step(n, (), 0.001, n + 1, gpu_wall=STEP_SECONDS) for n in range(first, self.sent)
        )
        timings = Timings((), steps, age=trained - self.sent * STEP_SECONDS)
        return Pulse(0, self.sent + 7, timings=timings if steps else None)


@pytest.mark.parametrize("start_up", [0, 0.2, 0.4, 0.6, 0.8])
def test_a_gpus_steps_are_dated_by_their_end_and_not_by_the_heartbeat(start_up):
    scene = BetweenHeartbeats(start_up).run(7)
    trained = scene.sent * STEP_SECONDS
    assert goodput(scene) == trained / (start_up + trained)


class HeardLate(Scene):
    """It trains from the start, but its first two heartbeats have no steps in them."""

    def _pulse(self):
        return super()._pulse() if self.step > 8 else Pulse(0, None)


def test_steps_that_were_heard_of_late_are_not_start_up_and_hide_no_later_pause():
    scene = HeardLate()
    scene.scores = {}
    assert goodput(scene.run(10)) == 1 - STEP_SECONDS / 10
    scene.run(5, stepping=False).run(5)
    assert scene.ledger.pauses() == pytest.approx(5, abs=0.01)


def test_start_up_ends_with_the_first_step_though_its_heartbeat_comes_later():
    scene = Scene()
    scene.scores = {}
    first = Timings((), (Step(0, (), STEP_SECONDS),), age=2.5)
    pulses = [Pulse(0, None), Pulse(0, None), Pulse(0, 1, timings=first)]
    scene._pulse = lambda: pulses.pop(0)
    assert scene.run(3).ledger.seconds["startup"] == pytest.approx(0.5)


def test_a_long_gathering_that_no_analysis_saw_is_start_up():
    scene = Scene()
    scene.scores = {}
    first = Timings((), (Step(0, (), STEP_SECONDS),))
    pulses = [Pulse(0, None), Pulse(0, 1, timings=first)]
    scene._pulse = lambda: pulses.pop(0)
    scene.run().job.clock.now += 40
    assert scene.run().ledger.seconds["startup"] == pytest.approx(42 - STEP_SECONDS)
