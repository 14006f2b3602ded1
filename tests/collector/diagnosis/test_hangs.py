"""Whom the waits of a job that stands still lead to, and why."""

import random
from typing import get_args

import pytest
from msgspec.structs import replace

from nvres.wire import flight_recorder
from nvres.wire.hangs import (
    Activity,
    Departure,
    Group,
    Operation,
    Recording,
    Standstill,
    pack_ranks,
)
from nvres.wire.locations import Location
from nvres_collector.diagnosis.hang_words import describe
from nvres_collector.diagnosis.hangs import diagnose, explain_recordings
from nvres_collector.diagnosis.ranks import RankState
from tests.support.dumps import layout_dump

LOOP, ELSEWHERE = Location("/train.py", 20, "main"), Location("/train.py", 31, "other")
WORLD = Group("0", pack_ranks(range(4)), finished=6)
REDUCE = Operation("0", "all_reduce", 7, ((68,),), 68, "Float", location=LOOP, repeats=6)
BARRIER = Operation("0", "barrier", 7, location=ELSEWHERE)


def inside(rank, operation=REDUCE, groups=(WORLD,), **standstill):
    recording = Recording(groups, (operation,))
    return RankState(rank, recording, Standstill("waiting", operation.location, **standstill), True)


def outside(rank, activity="blocked", groups=(WORLD,), **standstill):
    found = Standstill(activity, ELSEWHERE, **standstill)
    return RankState(rank, Recording(groups), found, False, where="stuck")


def beside_waiting_peers(*odd):
    ranks = {rank: inside(rank) for rank in range(4)} | {state.rank: state for state in odd}
    return describe(diagnose(list(ranks.values())))


def verdict(finding):
    return finding.reason, finding.ranks, finding.location, finding.restart_helps


RAISED = {"raised": "KeyError: 3", "raised_at": ELSEWHERE}
ODD_RANKS = {
    "blocked": (outside(2), "absent", True),
    "at work": (outside(2, "running"), "absent", None),
    "in a barrier": (inside(2, BARRIER), "mismatch", False),
    "another size": (inside(2, replace(REDUCE, elements=9, location=ELSEWHERE)), "mismatch", False),
    "another type": (
        inside(2, replace(REDUCE, dtype="Half", location=ELSEWHERE)),
        "mismatch",
        False,
    ),
    "in a finally block": (inside(2, BARRIER, **RAISED), "raised", False),
    "waiting for a worker": (outside(2, "loading", worker=1), "loader", None),
    "at a prompt": (outside(2, "debugging", **RAISED), "debugger", False),
    "gone": (RankState(2, waits=False, end="left", departure=Departure(ELSEWHERE)), "left", False),
}


@pytest.mark.parametrize("case", ODD_RANKS)
def test_the_odd_rank_is_named_with_its_reason_and_line(case):
    state, reason, restart_helps = ODD_RANKS[case]
    assert verdict(beside_waiting_peers(state)) == (reason, (2,), ELSEWHERE, restart_helps)


def test_a_loader_that_ran_out_gets_its_own_advice():
    finding = beside_waiting_peers(replace(inside(2, BARRIER), departure=Departure(LOOP, 60)))
    assert finding.summary == (
        "rank 2 is in barrier at train.py:31 (other), "
        "while ranks 0-1, 3 are in all_reduce of 68 floats"
    )
    assert finding.advice.startswith("Rank 2's loader ran out after 60 batches.")
    sides = {each.name: each.ranks for each in finding.collectives}
    assert sides == {"all_reduce": (0, 1, 3), "barrier": (2,)}


def test_nobody_is_named_if_all_have_entered():
    assert verdict(beside_waiting_peers()) == ("in_flight", (), LOOP, True)


def test_nobody_is_named_if_all_poll():
    finding = beside_waiting_peers(*(outside(rank, "polling") for rank in range(4)))
    assert verdict(finding) == ("all_stuck", (), ELSEWHERE, None)


@pytest.mark.parametrize(("repeats", "culprits"), [(0, (2, 3)), (6, ())])
def test_in_an_even_split_only_a_break_with_the_usual_course_is_blamed(repeats, culprits):
    barrier = replace(BARRIER, repeats=repeats)
    finding = beside_waiting_peers(inside(2, barrier), inside(3, barrier))
    assert (finding.reason, finding.ranks) == ("mismatch", culprits)


def test_sizes_may_differ_where_the_collective_allows_it():
    calls = [replace(REDUCE, name="all_to_all", elements=rank) for rank in range(3)]
    finding = beside_waiting_peers(*map(inside, range(3), calls), outside(3))
    assert (finding.reason, finding.ranks) == ("absent", (3,))


def test_an_exception_that_all_ranks_handle_is_no_cause():
    peers = (inside(rank, **RAISED) for rank in range(3))
    assert beside_waiting_peers(*peers, outside(3, **RAISED)).reason == "absent"


def test_receives_are_followed_along_a_pipeline():
    def receiving(rank):
        transfer = Operation("0", "recv", 5, peer=rank - 1)
        sent = Operation("0", "send", 4, peer=rank + 1)
        return replace(inside(rank), recording=Recording((WORLD,), (), (sent, transfer)))

    stuck = replace(receiving(0), standstill=outside(0).standstill, waits=False)
    stuck.recording = replace(stuck.recording, transfers=stuck.recording.transfers[:1])
    finding = beside_waiting_peers(stuck, *map(receiving, (1, 2, 3)))
    assert (finding.reason, finding.ranks) == ("absent", (0,))
    assert finding.summary.endswith("while rank 1 is in recv from rank 0")


@pytest.mark.parametrize("seed", range(20))
def test_waits_lead_through_other_groups_to_the_root_even_with_a_dump_missing(seed):
    culprit, lost = random.Random(seed).sample(range(32), 2)
    recordings = {n: flight_recorder.parse(layout_dump(n, 32, culprit)) for n in range(32)}
    assert explain_recordings(recordings)[0].ranks == (culprit,)
    del recordings[lost]
    finding, missing = explain_recordings(recordings)
    assert (finding.ranks, missing) == ((culprit,), [lost])


ON_GPU = replace(REDUCE, on_gpu=True)


def test_ranks_that_nccls_watchdog_has_aborted_are_not_the_odd_ones():
    aborted = (replace(inside(rank, ON_GPU), end="aborted") for rank in range(3))
    finding = beside_waiting_peers(*aborted, inside(3, replace(BARRIER, on_gpu=True)))
    assert verdict(finding) == ("mismatch", (3,), ELSEWHERE, False)
    assert "Gloo" not in finding.advice


def test_a_rank_that_freezes_in_a_collective_is_named_and_not_the_gpus_that_it_leaves_in_it():
    finished = (inside(rank, replace(ON_GPU, state="done")) for rank in (0, 1))
    finished = (replace(state, waits=None) for state in finished)
    frozen = RankState(3, waits=False, is_silent=True, where="unresponsive")
    assert beside_waiting_peers(*finished, inside(2, ON_GPU), frozen).ranks == (3,)


def test_two_back_ends_of_one_group_are_matched_apart():
    def with_both(state):
        nccl = Recording((replace(WORLD, finished=300),), (replace(ON_GPU, state="done"),))
        return replace(state, recording=flight_recorder.join([state.recording, nccl], {"0"}))

    ranks = [inside(0, BARRIER), inside(1, BARRIER), outside(2), inside(3, BARRIER)]
    assert verdict(beside_waiting_peers(*map(with_both, ranks)))[:2] == ("absent", (2,))


@pytest.mark.parametrize("seed", range(10))
def test_any_evidence_gets_an_answer(seed):
    choose = random.Random(seed).choice

    def operation(peer):
        name = choose(["all_reduce", "barrier", "broadcast"] if peer is None else ["send", "recv"])
        state, on_gpu = choose(["queued", "unfinished", "done"]), choose([False, True])
        call = choose("01"), name, choose([1, 2])
        return Operation(*call, elements=choose([1, 2]), state=state, on_gpu=on_gpu, peer=peer)

    def state(rank):
        calls = tuple(operation(choose([None, None, 0, 1])) for _ in range(choose([0, 1, 2])))
        transfers = choose([(), (operation(choose([0, 1])),)])
        recording = choose([None, Recording((Group("0", pack_ranks(range(3))),), calls, transfers)])
        standstill = Standstill(choose(get_args(Activity)), raised=choose(["", "", "KeyError"]))
        waits, end = choose([True, False, None]), choose([None, None, "left", "failed", "aborted"])
        return RankState(rank, recording, choose([None, standstill]), waits, end=end)

    for _ in range(1000):
        states = [state(rank) for rank in range(choose([1, 2, 3]))]
        assert describe(diagnose(states)).summary


@pytest.mark.parametrize(("line", "advice"), [(LOOP, "padding"), (ELSEWHERE, "look for a branch")])
def test_a_rank_that_gloo_aborts_needs_padding_only_if_it_made_the_same_call(line, advice):
    aborted = RankState(2, standstill=Standstill("waiting", line), waits=True, end="aborted")
    finding = beside_waiting_peers(aborted)
    assert verdict(finding) == ("mismatch", (2,), line, False)
    assert advice in finding.advice


def test_receives_that_wait_for_each_other_are_told_before_their_bystanders():
    def receiving(rank, peer):
        transfer = Operation("0", "recv", 1, peer=peer, location=ELSEWHERE)
        return replace(inside(rank), recording=Recording((WORLD,), (), (transfer,)))

    finding = beside_waiting_peers(receiving(2, 3), receiving(3, 2))
    assert finding.summary == "ranks 2-3 wait for each other in recv at train.py:31 (other)"


def test_without_recordings_the_network_is_not_blamed():
    finding = beside_waiting_peers(*(replace(inside(rank), recording=None) for rank in range(4)))
    assert verdict(finding) == ("in_flight", (), None, None)


def test_a_retry_loop_in_a_data_set_is_the_loaders():
    finding = beside_waiting_peers(outside(2, "loading", **RAISED))
    assert (finding.reason, "KeyError" in finding.summary) == ("loader", True)


def test_ranks_that_are_each_in_another_collective_take_linear_work():
    def missing_in_all(size):
        world = (replace(WORLD, members=pack_ranks(range(size))),)
        waiting = (inside(n, replace(REDUCE, number=6 + n), world) for n in range(1, size))
        diagnosis = diagnose([outside(0, groups=world), *waiting])
        assert [state.rank for state in diagnosis.culprits] == [0]
        return sum(len(wait.missing) for wait in diagnosis.matching.waits)

    assert missing_in_all(800) < 2.1 * missing_in_all(400)


def test_a_rank_that_has_never_spoken_is_named_in_a_whole_sentence():
    creating = Standstill("creating_group", LOOP, call="init_process_group")
    ranks = [RankState(rank, standstill=creating, waits=True) for rank in (0, 1, 3)]
    finding = describe(diagnose([*ranks, RankState(2)]))
    assert (
        finding.summary == "rank 2 is not heard from, while ranks 0-1, 3 are in init_process_group"
    )
