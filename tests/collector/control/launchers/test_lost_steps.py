"""What restarts cost, however the news of it is ordered or missing."""

import pytest

from nvres.wire.restarts import Capabilities, Policy, Resumed
from nvres.wire.telemetry import Pulse, StepRange
from tests.collector.control.launchers.pretend import Site


def costs(site):
    return [
        (each.steps_lost, each.steps_lost_is_lower_bound) for each in site.state.restarts.history
    ]


def pulse(site, first, last):
    generation = site.state.lifecycle.generation
    site.processes()[0].say(Pulse(generation, last, steps=StepRange(generation, first, last)))


def report(site, step, source="checkpoint", reached=None):
    site.processes()[0].say(Capabilities(reports_resume=True))
    site.processes()[0].say(Resumed(site.state.lifecycle.generation, step, source, reached))
    site.wait(1)


def crash(site, *numbers):
    """With the first and last number that the launcher finds in the worker's memory."""
    site.processes()[0].exit(-9, steps=StepRange(site.state.lifecycle.generation, *numbers))
    site.wait(1)


@pytest.fixture
def site():
    return Site(1, max_restarts=9)


@pytest.fixture
def wrapped():
    site = Site(1, policy=Policy(), max_restarts=9)
    report(site, 0, "fresh", 0)
    return site


@pytest.mark.parametrize("base", [0, 1])
def test_a_scripts_own_numbers_count_from_zero_or_one(site, base):
    pulse(site, base, base + 11)
    crash(site, base, base + 16)
    crash(site, base + 10, base + 12)  # Between two pulses.
    crash(site)
    pulse(site, base, base + 1)
    assert costs(site) == [(7, False), (0, False), (13, False)]
    assert (site.state.lost_steps.total, site.state.restarts.history[-1].resumed_step) == (20, 0)


@pytest.mark.parametrize(("step", "cost"), [(10, (2, True)), (12, (None, False))])
def test_a_pulse_gives_only_a_lower_bound(site, step, cost):
    report(site, 0, "fresh")
    pulse(site, 1, 12)
    site.restart()
    report(site, step)
    assert costs(site) == [cost]
    assert site.state.restarts.history[0].resumed_step == step


def test_without_numbers_nothing_is_claimed(site):
    crash(site)
    site.wait()
    assert (costs(site), site.state.lost_steps.total) == ([(None, False)], None)


def test_a_restart_before_the_first_step_loses_none(site):
    crash(site)
    pulse(site, 501, 502)
    assert costs(site) == [(0, False)]


def test_a_report_beats_pulses_and_may_be_repeated(wrapped):
    pulse(wrapped, 1, 20)
    wrapped.restart()
    pulse(wrapped, 11, 11)  # It overtook the report.
    for _ in range(2):
        report(wrapped, 10, reached=17)
    assert (costs(wrapped), wrapped.state.lost_steps.total) == ([(7, False)], 7)


def test_a_rank_that_still_tells_of_the_last_loss_does_not_double_it(wrapped):
    for _ in range(2):
        wrapped.restart()
        report(wrapped, 10, reached=17)
    assert costs(wrapped) == [(7, False), (0, False)]


def test_going_back_is_not_hidden_by_a_fault_before_its_report(wrapped):
    crash(wrapped, 1, 17)
    wrapped.restart()
    report(wrapped, 10, "memory", reached=10)
    assert costs(wrapped) == [(0, False), (7, False)]


def test_the_second_loop_of_a_script_may_be_the_one_that_lost(wrapped):
    wrapped.restart()
    report(wrapped, 100, "memory", reached=100)
    report(wrapped, 10, reached=17)
    assert costs(wrapped) == [(7, False)]


def test_a_line_waits_for_a_launcher_that_can_print_it(wrapped):
    wrapped.restart()
    wrapped.nodes[0].cut = True
    wrapped.wait(4)
    report(wrapped, 0, "fresh", reached=3)
    [line] = wrapped.state.timeline.unsaid
    assert line.text.startswith("went back to step 0, and lost 3 steps: ")
    wrapped.nodes[0].cut = False
    wrapped.wait(1)
    assert not wrapped.state.timeline.unsaid
