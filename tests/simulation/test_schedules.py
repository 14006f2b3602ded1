import pytest

from nvres.inprocess import protocol
from nvres_collector.core import barrier, deadlines, ranks, restarts
from tests.simulation.schedules import play


def test_seeded_schedules_break_no_rule():
    endings = [play(seed) for seed in range(300)]
    assert endings.count("finished") > 150


def run_without_waiting_for_go(monkeypatch):
    honest = protocol.next_move

    def hasty(standing, order):
        move = honest(standing, order)
        placed = standing.stage == "ready" and standing.placement and order and order.roster
        return protocol.Move.RUN if placed and move is protocol.Move.ASSIGN else move

    monkeypatch.setattr(protocol, "next_move", hasty)


def ignore_exclusions(monkeypatch):
    honest = restarts.remove
    monkeypatch.setattr(
        restarts,
        "remove",
        lambda job, member, out, *rest: out == "excluded" or honest(job, member, out, *rest),
    )


def never_time_out(monkeypatch):
    monkeypatch.setattr(deadlines, "_end_hang", lambda *_: None)


def keep_the_store(monkeypatch):
    honest = barrier._go

    def go(job, live):
        store = job.state.store
        honest(job, live)
        job.state.store = store or job.state.store

    monkeypatch.setattr(barrier, "_go", go)


def acknowledge_without_journalling(monkeypatch):
    monkeypatch.setattr(ranks, "_MOST_HEALTH_EVENTS", 0)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (run_without_waiting_for_go, "two sizes|two ranks"),
        (ignore_exclusions, "an excluded rank returned"),
        (never_time_out, "neither runs nor ends"),
        (keep_the_store, "store"),
        (acknowledge_without_journalling, "not in the journal"),
    ],
)
def test_a_planted_bug_is_found(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(3000):
            play(seed)
