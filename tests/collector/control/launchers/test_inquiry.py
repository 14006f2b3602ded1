"""The evidence is taken before ranks are ended, and ranks that are leaving are no hang."""

import pytest

from nvres.wire.hangs import Standstill
from nvres.wire.locations import Location
from nvres.wire.restarts import Fault, Goodbye
from nvres.wire.stalls import Pause, Stall, Stalls
from nvres.wire.telemetry import Pulse, Stack
from nvres_collector.control import inquiry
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


def pulse_for(site, seconds, *fields):
    """Each rank stands still, and has its own `fields` in its pulses."""
    began = site.now
    for process, own in zip(site.processes(), fields, strict=True):
        process.pulse = lambda process=process, own=own: process.say(
            Pulse(0, **{"step": 1, "still": site.now - began, "idle": site.now - began} | own)
        )
    site.wait(seconds)


def test_a_rank_that_nccls_watchdog_aborts_is_not_the_cause():
    site = Site(1)
    late, aborted = site.processes()
    pulse_for(site, 20, {"device": "idle"}, {"device": "waiting", "in_collective": True})
    aborted.exit(-6)
    answer(late, "blocked")
    site.wait(12)
    assert site.nodes[0].order.outcome.summary.startswith("rank 0 is stuck after step 1 at")


@pytest.mark.parametrize(
    ("fields", "patience"),
    [({"exiting": True}, 60), ({"step": None, "device": "idle", "in_collective": True}, 30)],
    ids=["exit handlers", "GPUs that connect"],
)
def test_the_start_and_the_end_of_a_job_get_longer(fields, patience):
    site = Site(1)
    pulse_for(site, patience - 1, fields, fields)
    assert not hang(site)
    site.wait(3)
    assert hang(site)


def test_a_pause_that_a_rank_has_come_back_from_is_no_hang_until_it_is_twice_as_long():
    site = Site(1)
    pauser = site.processes()[0]
    pauser.say(Stalls(0, (Stall("other", (Pause(1, 9, 8),), Location("/train.py", 9, "prepare")),)))
    pulse_for(site, 3, {}, {"in_collective": True})
    answer(pauser, "blocked")
    site.wait(12)
    assert not hang(site)
    site.wait(2)
    assert hang(site).ranks == (0,)


def test_a_bug_in_the_diagnosis_is_told_and_holds_up_no_restart(monkeypatch):
    monkeypatch.setattr(inquiry, "diagnose", lambda states: [][0])
    site = Site(1, hang_timeout=10, max_restarts=1)
    site.stalled_since = site.now
    site.wait(8)
    assert "ran into a bug" in hang(site).summary
    site.wait(5)
    assert [restart.cause for restart in site.state.restarts.history] == ["hang"]


def test_a_rank_that_is_slow_to_exit_is_the_cause_of_the_connections_that_it_has_closed():
    site = Site(1)
    site.wait(1)
    leaver, victim = site.processes()
    say_goodbye(leaver)
    answer(victim, "waiting")
    victim.exit(1, summary="Connection closed by peer", secondary=True)
    site.wait(12)
    assert site.nodes[0].order.outcome.summary.startswith("rank 0 ended its script")
