"""The relay of profiles, in the real core, between a pretend operator and pretend ranks."""

import pytest
from msgspec.structs import replace

from nvres.wire import profiles
from nvres.wire.codec import Packet
from nvres.wire.profiles import (
    DisturbedSteps,
    EndProfile,
    GetProfile,
    GetTrace,
    ProfileOrder,
    ProfileReport,
    ProfileStatus,
    StartProfile,
    TracePart,
    TraceWanted,
)
from nvres.wire.session import Refused
from nvres_collector.control.state import Send
from tests.collector.control.launchers.pretend import Site

OPERATOR = b"operator"


class Relay:
    def __init__(self):
        self.site = site = Site(2, max_restarts=1)
        site.wait(1)
        self.ranks, self.run, self.sent = site.processes(), site.state.run, []
        self.job = site.core.runs[self.run].job
        self.request = StartProfile(self.run, "one", "ann@login", 0, (3, 0), 2)
        flush = site.core.flush

        def noting():
            actions = flush()
            self.sent += [action for action in actions if isinstance(action, Send)]
            return actions

        site.core.flush = noting

    def got(self, peer, kind=object):
        self.site.wait(0)
        return [s.message for s in self.sent if peer in s.peers and isinstance(s.message, kind)]

    def ask(self, request=None, may_control=True):
        before, request = len(self.got(OPERATOR)), request or GetProfile(self.run, "one")
        self.site.core.receive(OPERATOR, Packet(request), self.site.now, may_control=may_control)
        return next(iter(self.got(OPERATOR)[before:]), None)

    def report(self, rank, stage="waiting", step_count=100, **more):
        self.ranks[rank].say(ProfileReport("one", stage, step_count, 0.5, **more))

    def order(self, rank):
        return self.got(self.ranks[rank].peer, ProfileOrder)[-1]

    def poll_for(self, seconds):
        for _ in range(seconds):
            self.site.wait(1)
            answer = self.ask()
        return answer


@pytest.fixture
def relay():
    return Relay()


@pytest.fixture
def begun(relay):
    assert isinstance(relay.ask(relay.request), ProfileStatus)
    relay.report(0)
    relay.report(3, step_count=101)
    return relay


def test_chosen_ranks_get_the_same_steps_and_all_leave_them_out(begun):
    first = begun.order(0).first
    assert begun.order(3).first == first > 102
    assert not begun.got(begun.ranks[1].peer, ProfileOrder)
    for rank in begun.ranks:
        assert begun.got(rank.peer, DisturbedSteps) == [DisturbedSteps(0, first, 2)]
    assert isinstance(begun.ask(begun.request), ProfileStatus)
    texts = [event.text for event in begun.job.events if event.kind == "order"]
    assert texts == ["ann@login asked to profile ranks 0, 3 for 2 steps"]


def test_a_rank_that_never_waits_for_the_others_does_not_wait_for_their_step(relay):
    relay.ask(relay.request)
    relay.report(0, step_count=5000)
    relay.report(3)
    assert relay.order(0).first - 5000 == relay.order(3).first - 100


def test_refusals_say_why(relay):
    request = relay.request
    for each in (request, GetProfile(relay.run, "one"), GetTrace(relay.run, "one", 0, 0)):
        assert "view-only" in relay.ask(each, may_control=False).reason
    assert "no active rank 4" in relay.ask(replace(request, ranks=(4,))).reason
    assert "been restarted" in relay.ask(replace(request, generation=7)).reason
    assert "collector has been replaced" in relay.ask().reason
    assert not relay.got(relay.ranks[0].peer, ProfileOrder)
    relay.ask(request)
    assert "ann@login is profiling" in relay.ask(replace(request, id="two")).reason
    assert "rank 0 has no trace" in relay.ask(GetTrace(relay.run, "one", 0, 0)).reason
    relay.ask(EndProfile(relay.run, "one"))
    relay.site.stalled_since = relay.site.now
    relay.site.wait(20)
    assert "hangs" in relay.ask(replace(request, id="two")).reason


def test_round_trips_narrow_a_clock_down(begun):
    for there, back in ((0.010, 0.001), (0.002, 0.020)):
        begun.ask()
        sent = begun.order(3).sent
        begun.site.now += there + back
        begun.report(3, clocks=(sent, sent + there + 60))
    assert begun.ask().ranks[0].clock_ahead == pytest.approx((59.999, 60.002))


def test_parts_come_one_at_a_time_and_no_faster_than_a_rank_may_send(begun):
    begun.report(3, "done", size=9)
    wanted, part = GetTrace(begun.run, "one", 3, 4), TracePart("one", 4, b"trace")
    assert begun.ask(wanted) is None
    assert begun.got(begun.ranks[3].peer, TraceWanted) == [TraceWanted("one", 4)]
    begun.ranks[0].say(replace(part, data=b"other"))
    for each in (replace(part, offset=0), part, part):
        begun.ranks[3].say(each)
    assert begun.got(OPERATOR, TracePart) == [part]
    assert begun.ask(wanted) == Refused("a trace was asked for too fast", retry=True)


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        (lambda it: it.site.wait(int(profiles.PATIENCE_SECONDS)), "nothing was heard from this"),
        (lambda it: it.report(3, "failed", problem="stood aside"), "rank 3 stood aside"),
        (lambda it: it.poll_for(61), "rank 3 has ended no step for 60 s"),
        (lambda it: it.site.restart(), "restart"),
        (lambda it: it.site.finish(), "the job has ended"),
    ],
)
def test_whatever_ends_it_is_told_to_the_operator_and_the_ranks(begun, trouble, why):
    trouble(begun)
    assert why in begun.ask().reason
    assert all(begun.ranks[rank].cut or not begun.order(rank).is_wanted for rank in (0, 3))


def test_a_rank_that_saves_its_trace_is_no_hang_but_only_for_so_long(begun):
    begun.report(3, "recording", is_busy=True)
    begun.site.wait(0)
    begun.ranks[3].cut, begun.site.stalled_since = True, begun.site.now
    assert isinstance(begun.poll_for(100), ProfileStatus) and not begun.job.hang
    begun.poll_for(40)
    assert begun.job.hang
