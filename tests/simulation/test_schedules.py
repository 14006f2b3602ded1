import pytest

from nvres.agent.succession import Succession
from nvres.rank.protocol import AbortStep, Assign, RankProtocol, RunFunction
from nvres.wire.failover import Claim
from nvres_collector.control import ranks
from nvres_collector.control.changes import ChangeLog
from nvres_collector.control.deadlines import Deadlines
from nvres_collector.control.gates import Gates
from nvres_collector.control.members import Membership
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.failover.leadership import Leadership
from tests.simulation.moving import StoreAccess
from tests.simulation.schedules import is_moving, is_on_gpus, play


def test_seeded_schedules_break_no_rule():
    endings = [play(seed) for seed in range(300)]
    assert endings.count("finished") > 150


@pytest.mark.parametrize(
    "seed", [9129, 17727, 73074, 81581, 128444, 140257, 202676, 218571, 403579, 456983, 675443]
)
def test_schedules_that_once_broke_a_rule(seed):
    assert play(seed)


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
        (never_time_out, "neither runs nor ends|did not outlive"),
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


def send_without_looking_for_a_claim(monkeypatch):
    monkeypatch.setattr(Leadership, "_write_then_check", lambda self, b: not self._log.write(b))


def look_for_a_claim_before_writing(monkeypatch):
    def check_then_write(self, batch):
        is_current = Claim.newest_number(self._store) == self._claim
        self._log.write(batch)
        return is_current

    monkeypatch.setattr(Leadership, "_write_then_check", check_then_write)


def decide_without_the_store_or_pins(monkeypatch):
    monkeypatch.setattr(Leadership, "_unpinned", lambda _: ())


def claim_in_spite_of_a_pin(monkeypatch):
    monkeypatch.setattr(Succession, "accept", lambda *_: True)


def let_all_who_claim_win(monkeypatch):
    monkeypatch.setattr(StoreAccess, "create", lambda self, *item: not self.put(*item))


def wait_for_a_collector_that_is_cut_off(monkeypatch):
    monkeypatch.setattr(Succession, "_is_time_to_claim", lambda self, now: self._missed >= 3)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (send_without_looking_for_a_claim, "the successor does not know"),
        (look_for_a_claim_before_writing, "the successor does not know"),
        (decide_without_the_store_or_pins, "the successor does not know"),
        (claim_in_spite_of_a_pin, "the successor does not know"),
        (let_all_who_claim_win, "two collectors"),
        (wait_for_a_collector_that_is_cut_off, "no successor came"),
    ],
)
def test_a_planted_bug_is_found_in_the_fence(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        for seed in filter(is_moving, range(10_000)):
            play(seed)
