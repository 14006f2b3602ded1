"""The table of phases, decisions that hold whole or not at all, and terms."""

import random
import re
from itertools import filterfalse

import msgspec
import pytest

from nvres.link.outbox import Outbox
from nvres.wire.restarts import Order
from nvres.wire.session import Findings
from nvres.wire.views import Finding
from nvres_collector.control.changes import ChangeLog, Decision
from nvres_collector.control.deadlines import Deadlines
from nvres_collector.control.members import Membership
from nvres_collector.control.phases import PHASES, TRANSITIONS, IllegalTransition
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.control.ranks import RankHandler
from nvres_collector.control.status import Conclusions, OpenFindings
from tests.simulation.job import Job
from tests.simulation.schedules import is_moving, play
from tests.simulation.world import PlantedError, World
from tests.support.zygote import ROOT


def running(world):
    job = Job(world)
    assert world.run(10, until=lambda: job.is_stepping(0))
    world.run(2)
    return job


def only_job(world):
    (run,) = world.collector.runs.values()
    return run.job


def test_every_phase_can_be_reached_and_only_the_last_has_no_way_out():
    assert set(TRANSITIONS.values()) == set(PHASES)
    with_way_out = {phase for phase, _ in TRANSITIONS}
    assert with_way_out == {name for name, phase in PHASES.items() if not phase.is_final}


def test_an_illegal_transition_raises_and_so_does_an_assignment():
    running(world := World(seed=0))
    job = only_job(world)
    with pytest.raises(IllegalTransition, match="all_ready cannot happen while the job is running"):
        job.fire("all_ready")
    with pytest.raises(AttributeError, match="immutable"):
        job.lifecycle.phase = "open"


def test_a_job_whose_steps_never_settle_is_an_error_and_not_a_hang(monkeypatch):
    job = running(world := World(seed=0))
    monkeypatch.setattr(Membership, "is_placed", lambda *_: False)
    monkeypatch.setattr(Membership, "is_awaited", lambda *_: False)
    job.ranks[0].raise_()
    with pytest.raises(RuntimeError, match="does not settle while it is gathering"):
        world.run(5)


def test_a_decision_that_raises_changes_nothing_and_is_made_again(monkeypatch):
    job = running(world := World(seed=0))
    before, events, orders = world.state, len(world.events), [rank.order for rank in job.ranks]
    honest = RestartProtocol.restart

    def restart_and_raise(protocol, trouble):
        honest(protocol, trouble)
        monkeypatch.undo()
        raise PlantedError

    monkeypatch.setattr(RestartProtocol, "restart", restart_and_raise)
    job.ranks[0].raise_()
    assert world.run(1, until=lambda: world.errors)
    assert only_job(world).state == world.state == before
    world.run(0.01)
    assert (len(world.events), [rank.order for rank in job.ranks]) == (events, orders)
    assert world.run(5, until=lambda: job.is_stepping(1))
    assert [(r.detail, r.ranks) for r in world.state.restarts.history] == [("Boom", (0,))]


def test_a_message_that_always_raises_is_passed_over_in_plain_sight(monkeypatch):
    def on_health(*_):
        raise PlantedError

    job = running(world := World(seed=0))
    monkeypatch.setattr(RankHandler, "_on_health", on_health)
    job.ranks[0].raise_alarm()
    job.ranks[0].raise_()
    assert world.run(10, until=lambda: job.is_stepping(1))
    assert world.errors == 3
    assert world.state.restarts.last.detail == "Boom"
    assert any("passed over a Health message from host0" in e.text for _, e in world.events)


def test_a_deadline_check_that_always_raises_cancels_no_other(monkeypatch):
    def check(_):
        raise PlantedError

    job = running(world := World(seed=0))
    monkeypatch.setattr(Deadlines, "_check_vanished", check)
    job.ranks[0].hung = True
    assert world.run(200, until=lambda: only_job(world).restarts.count)
    assert world.errors


def test_schedules_break_no_rule_when_decisions_raise_at_random(monkeypatch):
    chance, raised = random.Random(0), []
    enter, leave, change = Decision.__enter__, Decision.__exit__, ChangeLog.set

    def states():
        runs = world.collector.runs.values()
        return [msgspec.to_builtins(run.job.state) for run in runs]

    def note_state(decision):
        decision.before = states()
        enter(decision)

    def check_state(decision, error, *rest):
        leave(decision, error, *rest)
        assert not error or states() == decision.before, "a decision that raised changed the state"

    def change_or_raise(log, record, location, fields):
        is_new = change(log, record, location, fields)
        # Not in the commit, and not so often that an event would be passed over.
        may_raise = world.is_guarded and "serial" not in fields and world.now > raised[-1] + 3
        if is_new and may_raise and chance.random() < 0.05:
            raised.append(world.now)
            raise PlantedError
        return is_new

    monkeypatch.setattr(Decision, "__enter__", note_state)
    monkeypatch.setattr(Decision, "__exit__", check_state)
    monkeypatch.setattr(ChangeLog, "set", change_or_raise)
    for seed in filterfalse(is_moving, range(80)):
        raised.append(0)
        play(seed, world := World(seed))
    assert sum(map(bool, raised)) > 100


@pytest.mark.parametrize("journal", ["kept", "behind", "lost"])
def test_each_collector_has_a_higher_term_whatever_is_left_of_the_journal(journal):
    job = running(world := World(seed=0))
    early, terms = dict(world.states), [{rank.order.term for rank in job.ranks}]
    for _ in range(2):
        if terms[1:]:
            world.states = {"kept": world.states, "behind": early, "lost": {}}[journal]
        world.crash_collector(1)
        world.run(5)
        terms.append({client.order.term for client in job.ranks + job.nodes})
    assert terms == [{1}, {2}, {3}]


@pytest.mark.parametrize("seed", range(5))
def test_a_notice_is_printed_once_though_messages_are_lost_and_repeated(seed):
    job = running(world := World(seed))
    world.loss, world.repeats = 0.3, 0.3
    job.ranks[1].raise_()
    assert world.run(60, until=lambda: world.state.timeline.unsaid)
    job.ranks[0].cut = True
    world.run(0.1)
    job.ranks[0].cut = False
    assert world.run(60, until=lambda: not world.state.timeline.unsaid)
    [line] = job.ranks[0].printed
    assert line.startswith("restarted in place for generation 1")


def test_rank_0_is_sent_the_findings_again_after_a_hello_and_not_before():
    job, heard = running(world := World(seed=0)), []
    job.ranks[0].answered = heard.append
    findings = (Finding(kind="slow_rank", ranks=(1,), summary="slow", advice="", id="f1"),)
    conclusions = Conclusions(world.state.run, 1, OpenFindings(findings, 1))
    for reconnects, count in [(False, 1), (False, 1), (True, 2)]:
        if reconnects:
            job.ranks[0].disconnect()
            world.run(2)
        world.collector.conclude(conclusions, world.now)
        world.run(1)
        assert heard == [Findings(findings)] * count


def test_the_highest_term_is_obeyed_whatever_the_serials():
    outbox = Outbox()
    orders = [Order(serial, 0, "run", term=term) for term, serial in [(1, 9), (2, 3), (1, 10)]]
    assert [outbox.is_news(order) for order in orders] == [True, True, False]


def test_the_manual_draws_the_table_of_phases():
    manual = (ROOT / "docs" / "architecture.md").read_text()
    arrow = r"(\w+) --> (\w+): (\w+)"
    inner = re.findall(arrow, manual.partition("state alive {")[2].partition("}")[0])
    alive = {phase for source, target, _ in inner for phase in (source, target)}
    drawn = {
        (phase, event): target
        for source, target, event in re.findall(arrow, manual)
        for phase in (alive if source == "alive" else [source])
    }
    assert drawn == TRANSITIONS
