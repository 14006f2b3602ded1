"""The evidence is taken before ranks are ended, and ranks that are leaving are no hang."""

import pytest

from nvres.wire.hangs import Standstill
from nvres.wire.locations import Location
from nvres.wire.restarts import Fault, Goodbye
from nvres.wire.telemetry import Stack
from tests.collector.control.launchers.pretend import Site

TIMED_OUT = Fault(0, "exception", "Timed out waiting 1800000ms", secondary=True, ends="rank")


def answer(process, activity):
    standstill = Standstill(activity, Location("/train.py", 9, "prepare"))
    process.say(Stack("its stack", standstill, has_evidence=True))


def say_goodbye(process, **how):
    process.say(Goodbye(**how))
    process.cut = True


def hang(site):
    [run] = site.core.runs.values()
    return run.job.hang and run.job.hang.finding


def test_a_timeout_is_blamed_on_the_rank_that_was_waited_for():
    site = Site(1)
    late, impatient = site.processes()
    site.stalled_since = site.now
    site.wait(3)
    answer(impatient, "waiting")
    impatient.say(TIMED_OUT)
    impatient.exit(1, summary=TIMED_OUT.summary, secondary=True)
    site.wait(1)
    assert site.processes() == [late]
    answer(late, "running")
    site.wait(12)
    verdict = site.nodes[0].order.outcome.summary
    assert "rank 0 is busy after step 1 at train.py:9 (prepare)" in verdict
    assert "rank 1 only failed waiting" in verdict


def test_a_rank_that_never_answers_does_not_hold_up_the_restart():
    site = Site(1, max_restarts=1)
    site.wait(1)
    site.processes()[1].exit(1, summary=TIMED_OUT.summary, secondary=True)
    site.wait(3)
    assert [process.worker.generation for process in site.processes()] == [1, 1]


def test_a_slow_exit_is_no_hang_until_it_has_taken_a_minute():
    site = Site(1)
    site.wait(1)
    fast, slow = site.processes()
    fast.exit(0)
    say_goodbye(slow)
    site.wait(55)
    assert not hang(site)
    site.wait(10)
    assert "rank 1 is stuck in its exit" in hang(site).summary


def test_a_script_that_turns_monitoring_off_is_never_hung():
    site = Site(1, hang_timeout=10)
    site.wait(1)
    for process in site.processes():
        say_goodbye(process, is_exiting=False)
    site.wait(90)
    assert not hang(site) and not site.state.restarts.history


@pytest.mark.parametrize(("is_exiting", "reason"), [(True, "left"), (False, "absent")])
def test_a_rank_that_said_goodbye_is_named_if_others_wait_for_it(is_exiting, reason):
    site = Site(1)
    site.wait(1)
    say_goodbye(site.processes()[1], is_exiting=is_exiting)
    site.stalled_since = site.now
    site.wait(12)
    assert (hang(site).reason, hang(site).ranks) == (reason, (1,))
