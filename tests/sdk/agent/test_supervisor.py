"""What the simulation does not reach: Slurm's signals, and a launcher without a collector."""

from signal import SIGCONT, SIGKILL, SIGTERM, SIGUSR1

import pytest

from nvres.agent.supervisor import (
    ForkServerReady,
    LauncherSignalled,
    Outage,
    SchedulerSignalled,
    SendSignal,
    StoreNews,
    WorkerStarted,
    WorkerSupervisor,
)
from nvres.wire.failover import Heartbeat
from nvres.wire.nodes import Exited, Launcher, Leaving, NodeOrder, Outcome, Worker


@pytest.fixture
def supervisor():
    """It has one worker running."""
    supervisor = WorkerSupervisor("host", Launcher(1, 1, 1, "", shutdown_timeout=7), (SIGTERM,))
    supervisor.handle(ForkServerReady(), 0)
    supervisor.handle(NodeOrder(1, workers=(Worker(5, 0, 0, 1, 0, 1, "host", 1, 0, 0),)), 0)
    supervisor.advance(0)
    supervisor.handle(WorkerStarted(5, 100, 1), 0)
    return supervisor


def signals(actions):
    return [action.signal for action in actions if isinstance(action, SendSignal)]


def test_a_signal_that_slurm_sent_to_all_is_not_passed_on_but_still_stops_the_job(supervisor):
    for number in (SIGUSR1, SIGTERM):
        supervisor.handle(SchedulerSignalled(number), 10)
        supervisor.handle(LauncherSignalled(number), 10.1)
    assert signals(supervisor.advance(10.1)) == [SIGCONT]
    supervisor.handle(LauncherSignalled(SIGUSR1), 12)
    assert signals(supervisor.advance(17)) == [SIGUSR1]
    assert signals(supervisor.advance(17.2)) == [SIGKILL]


@pytest.mark.parametrize("news", [NodeOrder(2), StoreNews(Heartbeat(0, (0, 2)), is_given_up=True)])
def test_a_worker_whose_rank_has_gone_to_another_gets_no_time_to_save(supervisor, news):
    supervisor.handle(news, 1)
    assert signals(supervisor.advance(1)) == [SIGKILL]


def test_a_heartbeat_from_before_the_last_order_ends_nothing(supervisor):
    supervisor.handle(StoreNews(Heartbeat(0, (0, 0)), is_given_up=True), 1)
    assert supervisor.advance(1) == []


@pytest.mark.parametrize(("may_be_replaced", "first"), [(False, SIGTERM), (True, SIGKILL)])
def test_a_node_that_gives_up_alone_lets_workers_save_only_if_none_has_their_ranks(
    supervisor, may_be_replaced, first
):
    second = Worker(6, 1, 1, 2, 0, 1, "host", 1, 0, 0)
    supervisor.handle(NodeOrder(2, workers=(*supervisor.order.workers, second)), 1)
    supervisor.advance(1)
    supervisor.handle(Exited(6, 1), 2)
    outage = Outage(100, "it is away", may_move=True, may_be_replaced=may_be_replaced)
    assert signals(supervisor.advance(100, outage))[0] == first


def test_a_new_agent_without_a_collector_leaves_the_workers_alone(supervisor):
    supervisor.resume()
    assert supervisor.advance(1000, Outage(1000, "it is away")) == []


def test_a_new_agent_repeats_the_reports_that_no_order_has_confirmed(supervisor):
    supervisor.handle(LauncherSignalled(SIGTERM), 1)
    supervisor.handle(Exited(5, 0), 1)
    reports = supervisor.advance(1)
    supervisor.resume()
    assert supervisor.advance(2) == reports and reports[-1].done
    supervisor.handle(NodeOrder(2), 3)
    supervisor.resume()
    assert {type(report) for report in supervisor.advance(3)} == {Leaving}


def test_the_agent_looks_for_itself_before_it_calls_a_worker_unkillable(supervisor):
    assert not supervisor.overdue(35), "only the launcher knows how a worker ended by itself"
    supervisor.handle(NodeOrder(2, ending=(5,)), 35)
    assert signals(supervisor.advance(35) + supervisor.advance(41)) == [SIGTERM, SIGCONT, SIGKILL]
    assert not supervisor.overdue(42) and list(supervisor.overdue(50)) == [5]
    supervisor.handle(Exited(5), 50)
    assert supervisor.advance(62) == [Exited(5)] and supervisor.outcome is None


@pytest.mark.parametrize(
    "cause",
    [
        LauncherSignalled(SIGTERM),
        NodeOrder(2, ending=(5,)),
        NodeOrder(2, ending=(5,), outcome=Outcome(False)),
    ],
)
def test_no_ending_repeats_slurms_signal_even_if_that_is_reported_last(supervisor, cause):
    supervisor.handle(cause, 5)
    supervisor.handle(SchedulerSignalled(SIGTERM), 5)
    assert signals(supervisor.advance(5)) == [SIGCONT]
