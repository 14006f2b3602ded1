import random

import pytest

from nvres.wire.restarts import Capabilities, Fault, Policy, RankStatus
from nvres.wire.telemetry import Health
from nvres_collector.control.collector import Collector
from tests.collector.control.launchers.pretend import Site

WRAPPED, SHRINKING = Policy(), Policy(may_shrink=True)
BAD_GPU = Health("gpu", "fail", "fell off the bus", "hardware")
each_kind = pytest.mark.parametrize("policy", [None, WRAPPED], ids=["plain", "wrapped"])


def history(site):
    return [(restart.cause, restart.ranks, restart.how) for restart in site.state.restarts.history]


def test_ranks_follow_the_rendezvous_and_each_launch_has_a_new_port():
    site = Site(2, max_restarts=1)
    before = [process.worker for process in site.processes()]
    assert [(w.rank, w.local_rank, w.group_rank) for w in before] == [
        (0, 0, 0),
        (1, 1, 0),
        (2, 0, 1),
        (3, 1, 1),
    ]
    site.restart()
    after = [process.worker for process in site.processes()]
    assert {(w.master_addr, w.master_port, w.restart_count) for w in before} == {("n0", 1001, 0)}
    assert {(w.master_addr, w.master_port, w.restart_count) for w in after} == {("n0", 1002, 1)}
    assert site.state.budget.used == 0
    assert site.finish().ok


@each_kind
def test_the_budget_counts_each_fault_once(policy):
    site = Site(2, policy=policy, max_restarts=2)
    for _ in range(2):
        site.processes()[1].exit(-9)
        site.processes()[2].exit(-9)
        site.wait()
        assert site.hosts() == ["n0", "n0", "n1", "n1"]
    site.processes()[3].exit(3)
    site.wait()
    assert not site.processes()
    assert site.nodes[0].order.outcome.summary == (
        "rank 3 on n1: exited with code 3\nThe job stopped because new processes are needed, "
        "and --max-restarts=2 allows no more."
    )


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_death_is_the_cause_even_if_its_echo_is_heard_first(max_restarts):
    site = Site(2, max_restarts=max_restarts)
    echo, _, _, dead = site.processes()
    echo.say(Fault(0, "exception", "Connection closed by peer", secondary=True, ends="rank"))
    dead.exit(-11)
    site.wait(12)
    told = site.nodes[0].order
    assert "rank 3 on n1: killed by SIGSEGV" in (told.notice or told.outcome.summary)


def test_a_replacement_that_never_gets_going_climbs_the_ladder():
    site = Site(1, policy=WRAPPED, max_restarts=2)
    site.imports_forever = True
    site.processes()[1].exit(-9)
    site.wait()
    site.imports_forever = False
    site.wait(125)
    assert history(site) == [("died", (1,), "all_processes")]
    assert site.state.budget.used == 2 and site.finish().ok


def test_a_replacement_that_keeps_dying_uses_up_the_budget():
    site = Site(1, policy=WRAPPED, max_restarts=3)
    site.imports_forever = True
    for _ in range(4):
        site.processes()[1].exit(1)
        site.wait()
    assert "--max-restarts=3" in site.state.lifecycle.outcome.summary


def test_a_death_during_an_operators_restart_is_what_the_summary_names():
    site = Site(1, policy=WRAPPED)
    doomed = site.processes()[1]
    doomed.cut = True
    site.restart()
    doomed.exit(-11)
    site.wait()
    assert site.state.lifecycle.outcome.summary.startswith("rank 1 on n0: killed by SIGSEGV\n")


def test_no_worker_is_replaced_once_all_processes_are_to_restart():
    site = Site(3, policy=WRAPPED, max_restarts=5)
    site.join(workers=1)  # Too small to take over a node's ranks.
    site.wait()
    site.nodes[0].leave(fault=True)
    site.processes()[-1].exit(-9)
    site.wait()
    assert site.hosts() == ["n1", "n1", "n2", "n2", "n3"]
    assert site.finish().ok


def test_a_worker_that_is_slow_to_exit_still_gives_its_code_to_the_summary():
    site = Site(1)
    failed = site.processes()[0]
    failed.say(Fault(0, "exception", "ValueError: no", ends="rank"))
    site.wait(5)
    assert site.processes() == [failed]
    failed.exit(1)
    site.wait()
    assert site.state.lifecycle.outcome.summary.startswith(
        "rank 0 on n0: ValueError: no (exit code 1)\n"
    )


def test_the_host_of_the_applications_store_is_not_replaced_alone():
    site = Site(1, policy=WRAPPED, max_restarts=1)
    site.processes()[0].say(Capabilities(hosts_store=True))
    site.processes()[0].exit(-9)
    site.wait()
    assert history(site) == [("died", (0,), "all_processes")]


@pytest.mark.parametrize(("policy", "size"), [(WRAPPED, 0), (SHRINKING, 3)])
@pytest.mark.parametrize("code", [0, 1])
def test_only_a_rank_assignment_lets_the_job_do_without_a_worker(policy, size, code):
    site = Site(2, policy=policy)
    if code == 0:
        site.processes()[1].say(RankStatus("left"))
    site.processes()[1].exit(code)
    site.wait()
    assert len(site.processes()) == size
    assert site.finish().ok == bool(size)


@each_kind
def test_a_node_that_is_asked_to_leave_saves_first_and_costs_nothing(policy):
    site = Site(2, least=1, policy=policy)
    leaver = site.nodes[1]
    leaver.begin_leaving()
    site.wait(20)
    assert site.state.lifecycle.generation == 0
    site.processes()[2].exit(0)
    site.wait(20)
    assert site.state.lifecycle.phase in ("launching", "gathering")
    leaver.leave()
    site.wait()
    assert site.hosts() == ["n0", "n0"] and site.state.members.active_world_size == 2
    assert history(site)[0][:2] == ("membership", (2, 3))
    assert site.finish().ok


@each_kind
def test_when_all_nodes_are_told_to_stop_nothing_restarts(policy):
    site = Site(2, policy=policy, max_restarts=5)
    for node in site.nodes:
        node.begin_leaving()
    site.wait(40)
    assert len(site.processes()) == 4
    for node in site.nodes:
        node.leave()
    site.wait()
    assert (site.state.lifecycle.phase, site.state.lifecycle.generation) == ("ended", 0)
    assert site.state.lifecycle.outcome.summary == "nvres-run was stopped by SIGTERM"


@each_kind
@pytest.mark.parametrize("spare_comes_after", [-5, 0, 20])
def test_a_spare_takes_over_whenever_it_comes(policy, spare_comes_after):
    site = Site(3, policy=policy, max_restarts=1)
    if spare_comes_after < 0:
        site.join()
        site.wait(-spare_comes_after)
    site.nodes[1].leave(fault=True)
    if spare_comes_after >= 0:
        site.wait(spare_comes_after)
        site.join()
    site.wait()
    assert sorted(site.hosts()) == ["n0", "n0", "n2", "n2", "n3", "n3"]
    assert len(history(site)) == site.state.budget.used == 1
    assert site.finish().ok


@each_kind
def test_without_a_spare_the_job_stops_and_says_why(policy):
    site = Site(2, policy=policy, max_restarts=1)
    site.nodes[1].leave(fault=True)
    site.wait()
    assert "waiting up to 30 s" in site.nodes[0].order.notice
    site.wait(32)
    assert site.nodes[0].order.outcome.summary == (
        "ranks 2-3 on n1: nvres-run was killed\n"
        "The job stopped because --nnodes asks for 2 nodes, and the job has 1."
    )


@each_kind
def test_a_silent_node_is_lost_only_once_the_job_stands_still(policy):
    site = Site(2, policy=policy, max_restarts=1)
    site.join()
    site.nodes[1].partition()
    site.wait(100)
    assert site.state.lifecycle.generation == 0
    site.stalled_since = site.now
    site.wait(10)
    assert site.hosts() == ["n0", "n0", "n2", "n2"]
    site.nodes[1].partition(False)
    site.wait()
    assert not site.nodes[1].processes and "spare" in site.nodes[1].order.notice
    assert site.finish().ok and site.nodes[1].order.outcome.ok


def test_a_collector_that_is_cut_off_starts_no_second_copy_of_the_job():
    site = Site(1, max_restarts=1)
    spare = site.join()
    site.nodes[0].partition()
    site.wait(125)
    assert not spare.started and "nothing was heard" in spare.order.outcome.summary


@pytest.mark.parametrize("policy", [None, Policy()])
def test_a_job_that_was_suspended_for_long_can_restart_again(policy):
    site = Site(2, policy=policy, max_restarts=1)
    for cut, seconds in ((True, 500), (False, 5)):
        for node in site.nodes:
            node.partition(cut)
        site.wait(seconds)
    assert (site.state.lifecycle.outcome, site.state.lifecycle.generation) == (None, 0)
    site.processes()[3].exit(-9)
    site.wait()
    assert (site.state.lifecycle.generation, len(site.processes())) == (1, 4)
    assert site.finish().ok


def test_a_new_collector_takes_its_own_orders_for_no_gap_in_the_journal():
    site = Site(1, max_restarts=1)
    saved, site.core = site.state, Collector("next", site.now, standalone=False)
    site.core.recover(saved)
    site.wait()
    site.processes()[0].exit(-9)
    site.wait()
    for process in site.processes():  # They were started by this collector, and reconnect.
        process.say(process.hello)
    assert site.finish().ok


def test_a_node_that_died_after_the_rendezvous_is_not_awaited_for_ever():
    site = Site(3, least=2, absent=1)
    site.wait(50)
    assert not site.processes()
    site.wait(15)
    assert site.hosts() == ["n0", "n0", "n1", "n1"]


@each_kind
def test_a_host_with_a_bad_gpu_is_not_used_again(policy):
    site = Site(2, least=1, policy=policy, max_restarts=1)
    site.processes()[2].say(BAD_GPU)
    site.processes()[2].exit(1)
    site.wait()
    again = site.join("n1")
    site.wait()
    assert site.hosts() == ["n0", "n0"] and "found bad" in again.order.notice
    assert site.finish().ok and site.nodes[1].order.outcome.ok


@pytest.mark.parametrize(("policy", "size"), [(None, 0), (WRAPPED, 0), (SHRINKING, 1)])
def test_a_bad_gpu_on_the_only_node(policy, size):
    site = Site(1, policy=policy, max_restarts=5)
    site.processes()[0].say(BAD_GPU)
    site.processes()[0].exit(1)
    site.wait()
    assert [process.worker.local_rank for process in site.processes()] == [1] * size
    assert size or "the GPU of rank 0 on n0 is bad" in site.state.lifecycle.outcome.summary


@each_kind
def test_what_an_operator_leaves_out_stays_out(policy):
    site = Site(3, policy=policy, max_restarts=1)
    site.restart(exclude_hosts=("n0",))
    site.restart(exclude_ranks=(0,))
    site.join("n0")
    site.processes()[0].say(Capabilities(hosts_store=True))
    site.processes()[0].exit(-9)
    site.wait()
    assert site.hosts() == ["n1", "n2", "n2"]
    first = site.processes()[0].worker
    assert (first.local_rank, first.slots, first.master_addr) == (1, (1,), "n1")
    assert site.finish().ok


@each_kind
@pytest.mark.parametrize("seed", range(8))
def test_any_run_of_trouble_ends_in_one_whole_job(policy, seed):
    dice = random.Random(seed)
    site = Site(3, least=2, policy=policy, max_restarts=1000)
    for _ in range(12):
        working = list(dict.fromkeys(process.node for process in site.processes()))
        trouble = dice.choice(["join", "exit", "leave", "kill", "cut", "restart"])
        if trouble == "join" or len(working) < 2:
            site.join()
        elif trouble == "exit":
            dice.choice(site.processes()).exit(-9)
        elif trouble == "restart":
            site.restart()
        else:
            site.join()
            if trouble == "cut":
                dice.choice(working).partition()
                site.stalled_since = site.now
                site.wait(40)
            else:
                dice.choice(working).leave(fault=trouble == "kill")
        site.wait(dice.choice([0, 0, 2]))
    site.stalled_since = site.now
    site.wait(40)
    assert site.state.lifecycle.phase in ("open", "running")
    assert len(site.processes()) == site.state.members.active_world_size in (4, 6)
    assert site.finish().ok
