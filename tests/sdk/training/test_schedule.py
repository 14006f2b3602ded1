"""The schedule of snapshots, against ranks that are only numbers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvres.training.snapshots.schedule import (
    NONE,
    Row,
    Schedule,
    Share,
    Start,
    Trouble,
    copy_targets,
)
from nvres.wire.snapshots import Label

GIB = 2**30


def schedule_for(hosts, rank=0, every=None):
    schedule = Schedule(0, rank, hosts, hosts, every, 0.5)
    schedule.begin(0, Start())
    return schedule


def rows(count, step=1, **fields):
    return [Row(step, **{"other_bytes": GIB, "room": 100 * GIB} | fields)] * count


class Rank:
    """Its buffers and its copies hold steps, or None while they are being written."""

    def __init__(self):
        self.buffers, self.copies = [], []
        self.taken, self.sending, self.sent = NONE, None, NONE


def erase_one(buffers, keep):
    free = next((n for n, step in enumerate(buffers) if Label(0, step) not in keep), None)
    if free is None:
        buffers.append(None)
        free = -1
    buffers[free] = None
    return free


@given(st.randoms(use_true_random=False), st.sampled_from([10, 12, 100]))
def test_at_every_moment_some_step_outlives_any_process_and_any_host(chance, room):
    """Snapshots fail and copies lag or fail at random, as do the ranks' buffers run short."""
    schedule, ranks = schedule_for(["a", "b", "c"], every=1), [Rank() for _ in range(3)]
    for step in range(1, 40):
        plan = schedule.decide(
            [
                Row(step, r.taken, other_bytes=GIB, room=room * GIB, sent=r.sent)._replace(
                    is_sending=r.sending is not None
                )
                for r in ranks
            ]
        )
        for rank in ranks:
            rank.taken = NONE
            if plan.takes:
                free = erase_one(rank.buffers, plan.keep)
                if chance.random() < 0.95:
                    rank.buffers[free] = rank.taken = step
            if plan.sends and rank.taken != NONE:
                rank.sending = step, erase_one(rank.copies, [schedule.copied])
            if rank.sending and chance.random() < 0.7:
                (sent, place), rank.sending = rank.sending, None
                if chance.random() < 0.95 and sent in rank.buffers:
                    rank.copies[place] = rank.sent = sent
            assert len(rank.buffers) <= plan.buffers and len(rank.copies) <= 2
            assert not schedule.complete or schedule.complete.step in rank.buffers
            if schedule.copied:
                assert schedule.copied.step in set(rank.buffers) & set(rank.copies)


@pytest.mark.parametrize(("room", "buffers"), [(12, 4), (10, 3), (9, 2), (4, 2), (3.9, 0)])
def test_copies_are_given_up_before_snapshots_are(room, buffers):
    schedule = schedule_for(["a", "b"])
    plan = schedule.decide(rows(2, room=int(room * GIB)))
    assert (plan.buffers, plan.sends) == (buffers, buffers > 2)
    assert ("copies on other hosts need 5.0 GiB" in schedule.why_for_host) == (buffers == 2)
    assert ("need 2.0 GiB on rank 0's host, and may take 1.9 GiB" in schedule.why) == (not buffers)


def test_all_ranks_of_a_host_share_its_budget_and_replicas_count_once():
    own, alike = rows(4, room=15 * GIB), {"replicated_digest": 7, "replicated_bytes": GIB}
    assert not schedule_for(["a"] * 4).decide(own).buffers
    assert schedule_for(["a"] * 4).decide(rows(4, room=5 * GIB, other_bytes=0, **alike)).buffers


def test_shards_that_another_host_holds_alike_need_no_copy():
    hsdp = [row._replace(sharded_digest=1 + rank % 2) for rank, row in enumerate(rows(4))]
    assert schedule_for(list("aabb"), rank=3).decide(hsdp).shares == (Share(), Share(0, 1, True))
    assert schedule_for(list("abab"), rank=3).decide(hsdp).shares == (Share(), Share(1, 2, False))


@pytest.mark.parametrize(
    ("times", "every"),
    [({"cost": 14}, 1), ({"cost": 100}, 7), ({"cost": 1, "background_time": 2500}, 3), ({}, 1)],
)
def test_the_slowest_rank_sets_the_interval(times, every):
    schedule = schedule_for(["a", "a"])
    schedule.decide([*rows(1, 10, step_time=1000), *rows(1, 10, step_time=1000, **times)])
    assert (schedule.every, schedule.due) == (every, 10 + every)
    assert times.get("cost", 0) / every < 0.02 * 1000


def test_a_copy_in_each_step_makes_a_lost_host_cost_one():
    schedule = schedule_for(["a", "b"], every=1)
    for step in range(1, 5):
        last = step - 1 or NONE
        assert schedule.decide(rows(2, step, taken=last, sent=last, sent_during=step - 1)).sends
    assert (schedule.copied.step, schedule.host_cost) == (3, 1)


def test_a_rank_that_has_given_its_memory_up_leaves_no_snapshot_to_count_on():
    schedule = schedule_for(["a", "a"])
    schedule.decide(rows(2, 2, taken=1))
    assert schedule.complete == Label(0, 1)
    schedule.decide([*rows(1, 3, taken=2), *rows(1, 3, trouble=Trouble.EMPTIED)])
    assert schedule.complete is None
    assert schedule.why == "memory ran short, so the snapshots of rank 1 were given up"


@pytest.mark.parametrize("trouble", [Trouble.ERROR, Trouble.NO_MEMORY, Trouble.NO_AGENT])
def test_a_failure_keeps_the_last_snapshot_and_promises_no_interval_until_the_next(trouble):
    schedule = schedule_for(["a", "a"])
    schedule.decide(rows(2, 2, taken=1))
    plan = schedule.decide([*rows(1, 3, taken=2), *rows(1, 3, trouble=trouble)])
    assert (plan.keep, plan.takes, plan.drops) == ({Label(0, 1)}, False, None)
    assert schedule.decide(rows(2, 4)).takes
    assert not schedule.is_keeping_up and "rank 1" in schedule.why
    schedule.decide(rows(2, 5, taken=4))
    assert schedule.is_keeping_up


def test_copies_that_no_longer_fit_are_dropped():
    schedule = schedule_for(["a", "b"])
    assert schedule.decide(rows(2)).sends
    assert schedule.decide(rows(2, 2, taken=1, sent=1, room=4 * GIB)).drops == "copies"


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12))
def test_each_copy_goes_to_another_host(hosts):
    for host, target in zip(hosts, copy_targets(hosts), strict=True):
        assert target is None if len(set(hosts)) == 1 else hosts[target] != host
