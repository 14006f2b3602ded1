"""The turns of a rank's protocol that the simulator takes seldom or never."""

import pytest

from nvres.rank.protocol import AbortStep, AwaitAbort, Finish, Leave, RankProtocol
from nvres.wire import batches, codec, limits
from nvres.wire.restarts import Fault, Numbering, Order, Placement, Policy, Roster, StoreAddress
from nvres.wire.telemetry import Pulse, StepRange

POLICY = Policy()
STORE = StoreAddress("", 1)


@pytest.fixture
def rank():
    """Running generation 0."""
    rank = RankProtocol()
    rank.entered(POLICY, 0, keeps_placement=True)
    rank.ready(rank.next_action(), (), None)
    rank.receive(Order(1, 0, "assign", roster=Roster(1, 2, 0), rank=1))
    rank.placed(rank.next_action(), Placement(1, 2, 1, 2))
    rank.ready(rank.next_action(), (), None)
    rank.receive(Order(2, 0, "run", store=STORE))
    rank.started(rank.next_action())
    rank.outgoing.clear()
    return rank


def abort_step(rank, seconds_alone=0):
    return rank.next_abort_step(
        on_gpu=True, is_saving=False, seconds_stuck=0, seconds_alone=seconds_alone
    )


def test_an_error_that_its_own_abort_caused_is_not_reported(rank):
    rank.receive(Order(3, 1, "gather"))
    assert not rank.raised(Fault(0, "exception", "Connection closed", secondary=True))
    assert (rank.outgoing, type(rank.next_action())) == ([], AwaitAbort)


def test_a_cut_stays_allowed_when_a_new_collector_does_not_know_of_it(rank):
    rank.receive(Order(3, 1, "gather", cut=0))
    rank.receive(Order(1, 1, "gather", term=1))
    rank.gate_closed(None)
    assert abort_step(rank) is AbortStep.CUT


def test_with_no_collector_a_hung_rank_closes_its_gate_and_exits_but_never_cuts(rank):
    overdue = POLICY.timeouts.hard + POLICY.timeouts.barrier
    rank.look_for_own_hang(Pulse(0, idle=overdue, in_collective=True), overdue)
    assert not rank.is_aborting
    rank.look_for_own_hang(Pulse(0, idle=overdue), overdue)
    assert (rank.is_aborting, abort_step(rank, overdue)) == (True, AbortStep.CLOSE_GATE)
    rank.gate_closed(None)
    assert abort_step(rank, overdue) is AbortStep.EXIT


def test_steps_that_the_gpu_never_reached_are_not_reported(rank):
    rank.interrupted()
    rank.gate_closed(7)
    rank.aborted()
    rank.recovered(StepRange(0, 1, 9))
    assert rank.next_action().status.steps == StepRange(0, 1, 7)


@pytest.mark.parametrize(
    ("end", "action"), [(Order(4, 1, "carry_on", finished=1), Finish), (Order(4, 1, "stop"), Leave)]
)
def test_a_rank_that_is_out_can_wait_for_the_end_of_the_job(rank, end, action):
    rank.receive(Order(3, 1, "leave"))
    rank.leaving(is_dismissed=True)
    assert rank.outgoing == []
    rank.aborted()
    assert (rank.status.stage, rank.status.forced_out, rank.next_action()) == ("left", True, None)
    rank.receive(end)
    assert type(rank.next_action()) is action


def test_the_numbering_of_the_largest_job_goes_once_in_parts_that_fit_the_wire():
    rank = RankProtocol()
    rank.entered(Policy(), 0, keeps_placement=True)
    rank.ready(rank.next_action(), (), None)
    rank.outgoing.clear()
    rank.receive(Order(1, 0, "assign", roster=Roster(7, limits.RANKS, 0, for_all=True), rank=0))
    numbers = tuple(reversed(range(limits.RANKS)))
    rank.placed(rank.next_action(), Numbering(7, numbers, 8))
    assert rank.next_action() is None
    frames = [codec.encode(codec.Packet(part)) for part in rank.outgoing]
    assert max(map(len, frames)) <= batches.MOST_FRAME_BYTES
    assert sum((codec.decode_packet(frame).body.ranks for frame in frames), ()) == numbers
