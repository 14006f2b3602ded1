import pytest

from nvres_collector.views.goodput import Goodput
from tests.support.scenes import Scene


def goodput(scene):
    return pytest.approx(scene.board.snapshot().goodput, abs=0.015)


def test_it_is_unknown_until_a_step_and_whole_while_the_job_steps():
    scene = Scene()
    assert scene.board.snapshot().goodput is None
    assert goodput(scene.run(100)) == 1


def test_a_stall_counts_against_it_during_and_after():
    scene = Scene().run(60).run(40, stepping=False)
    assert goodput(scene) == 0.6
    assert goodput(scene.run(100)) == 0.8


def test_steps_that_are_repeated_do_not_count():
    scene = Scene().run(100).crash(1, resume_from=200).run(99)
    assert goodput(scene) == 0.75
    assert goodput(scene.crash(1, resume_from=0).run(49)) == 0.2
    assert not scene.board.snapshot().goodput_is_upper_bound


def test_without_step_numbers_it_is_an_upper_bound_after_a_restart():
    scene = Scene()
    scene.numbered = False
    assert not scene.run(50).board.snapshot().goodput_is_upper_bound
    assert goodput(scene.crash(1, resume_from=0).run(49)) == 1
    assert scene.board.snapshot().goodput_is_upper_bound


def test_it_stands_still_once_the_job_has_ended():
    scene = Scene().run(50).end()
    scene.job.now += 500
    scene.board.observe()
    assert goodput(scene) == 1


def test_a_long_run_can_still_be_wound_back():
    ledger = Goodput(0)
    for step in range(20_001):
        ledger.advance(step, at=step, step_seconds=1)
    ledger.resume(5_000, at=20_000, numbered=True)
    assert ledger.share(20_000, 1) == pytest.approx(0.25)


def test_a_step_that_a_heartbeat_took_before_its_number_leaves_it_exact():
    scene = Scene().run(100)
    scene.numbered = False
    scene.crash(1, resume_from=200)
    scene.numbered = True
    assert goodput(scene.run(99)) == 0.75
    assert not scene.board.snapshot().goodput_is_upper_bound
