import pytest

from nvres.rank.protocol import AbortStep, Assign, RankProtocol, RunFunction
from nvres_collector.control import ranks
from nvres_collector.control.changes import ChangeLog
from nvres_collector.control.deadlines import Deadlines
from nvres_collector.control.gates import Gates
from nvres_collector.control.members import Membership
from nvres_collector.control.protocol import RestartProtocol
from tests.simulation.schedules import is_on_gpus, play


def test_seeded_schedules_break_no_rule():
    endings = [play(seed) for seed in range(300)]
    assert endings.count("finished") > 150


def run_without_waiting_for_go(monkeypatch):
    honest = RankProtocol.next_action

    def hasty(protocol, seconds_alone):
        action, status = honest(protocol, seconds_alone), protocol.status
        if isinstance(action, Assign) and status.placement:
            return RunFunction(status.generation, action.iteration, status.placement, None)
        return action

    monkeypatch.setattr(RankProtocol, "next_action", hasty)


def ignore_exclusions(monkeypatch):
    honest = RestartProtocol.remove
    monkeypatch.setattr(
        RestartProtocol,
        "remove",
        lambda self, member, out, *rest: out == "excluded" or honest(self, member, out, *rest),
    )


def never_time_out(monkeypatch):
    monkeypatch.setattr(Deadlines, "_check_hang", lambda *_: None)


def keep_the_store(monkeypatch):
    honest = Membership.agree

    def agree(members):
        store = members.store
        honest(members)
        members._change(store=store or members.store)

    monkeypatch.setattr(Membership, "agree", agree)


def change_without_journalling(monkeypatch):
    def set_(log, record, location, fields):
        return honest(log, record, None if "pid" in fields else location, fields)

    honest = ChangeLog.set
    monkeypatch.setattr(ChangeLog, "set", set_)


def acknowledge_without_journalling(monkeypatch):
    monkeypatch.setattr(ranks, "_MOST_HEALTH_EVENTS", 0)


def cut_without_waiting(monkeypatch):
    monkeypatch.setattr(RankProtocol, "next_abort_step", lambda *_, **__: AbortStep.CUT)


def keep_quiet_about_the_gate(monkeypatch):
    honest = RankProtocol.gate_closed

    def close_quietly(protocol, step):
        honest(protocol, step)
        protocol.outgoing.pop()

    monkeypatch.setattr(RankProtocol, "gate_closed", close_quietly)


def cut_after_the_first_gate(monkeypatch):
    monkeypatch.setattr(Gates, "is_open", lambda *_: False)


def pass_over(monkeypatch, is_passed_over):
    honest = Gates.is_open
    monkeypatch.setattr(
        Gates, "is_open", lambda self, m, g: honest(self, m, g) and not is_passed_over(self.job, m)
    )


def pass_over_silent_ranks(monkeypatch):
    pass_over(monkeypatch, lambda job, member: not job.contact.reaches(member))


def pass_over_ranks_that_save(monkeypatch):
    pass_over(monkeypatch, lambda job, member: job.contact.of(member).saving)


def pass_over_ranks_that_are_out(monkeypatch):
    pass_over(monkeypatch, lambda job, member: member.out)


def forget_who_waits_at_the_gate(monkeypatch):
    monkeypatch.setattr(Gates, "awaits_cut", lambda *_: False)


def never_free_a_stuck_save(monkeypatch):
    monkeypatch.setattr(RankProtocol, "peer_is_out", False)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (cut_without_waiting, "took in garbage"),
        (keep_quiet_about_the_gate, "a healthy rank was ended"),
        (cut_after_the_first_gate, "took in garbage"),
        (pass_over_silent_ranks, "took in garbage"),
        (pass_over_ranks_that_save, "a save took in garbage"),
        (pass_over_ranks_that_are_out, "took in garbage"),
        (forget_who_waits_at_the_gate, "a healthy rank was ended"),
        (never_free_a_stuck_save, "neither runs nor ends"),
    ],
)
def test_a_planted_bug_is_found_on_gpus(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        for seed in filter(is_on_gpus, range(3000)):
            play(seed)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (run_without_waiting_for_go, "two sizes|two ranks"),
        (ignore_exclusions, "an excluded rank returned"),
        (never_time_out, "neither runs nor ends"),
        (keep_the_store, "store"),
        (acknowledge_without_journalling, "not in the journal"),
        (change_without_journalling, "do not give the live state"),
    ],
)
def test_a_planted_bug_is_found(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(3000):
            play(seed)
