"""--evict-stragglers, from the ranks' timings to the nodes' orders."""

import re

import pytest
from msgspec.structs import replace

from nvres.wire.codec import Packet
from nvres.wire.fault_cost import FaultCost
from nvres.wire.profiles import StartProfile
from nvres.wire.restarts import Capabilities, Fault, LastCheckpoint, Policy, Resumed, Saved
from nvres.wire.telemetry import Health, PackedGpuReading
from tests.collector.control.launchers.pretend import Node
from tests.collector.control.launchers.timed import RESUME, TimedSite, TraceSite
from tests.support.traces import TRACES

each_kind = pytest.mark.parametrize("policy", [None, Policy()], ids=["plain", "wrapped"])
needs_traces = pytest.mark.skipif(not TRACES.exists(), reason=f"{TRACES} is absent")
PAST_DUE = 45
"""Seconds, by which a slow host would long have been evicted."""
IN_MEMORY = Capabilities(reports_resume=True)


def slow_site(slow=None, first_step=2, **options):
    """With the usual `first_step`, an eviction is due as soon as the job has warmed up."""
    site = TimedSite(first_step=first_step, **options)
    site.slow = slow or {"n1": 1.3}
    return site


def until(site, condition, most=150):
    """Returns how many seconds that took."""
    for seconds in range(most):
        if condition():
            return seconds
        site.wait(1)
    raise AssertionError(site.said)


def has_said(site, words):
    return any(words in line for line in site.said)


def advice(site):
    return " ".join(finding.advice for finding in site.findings)


@pytest.mark.parametrize(("policy", "host"), [(None, "n0"), (Policy(), "n1")])
def test_a_slow_host_gives_its_ranks_to_the_spare_once_it_has_cost_a_restart(policy, host):
    site = slow_site({host: 1.3}, first_step=10, policy=policy)
    before = site.hosts()
    # It costs 21% of the time, from about the tenth step on, and a restart takes 10 s.
    assert 52 < until(site, site.verdicts) < 66
    site.wait(2)
    assert site.hosts() == ["n3" if each == host else each for each in before]
    [restart] = site.state.restarts.history
    assert (restart.asked_by, restart.hosts) == ("--evict-stragglers", (host,))
    assert re.search(f"on {host} cost 2[01]% of each step", restart.detail)
    assert restart.how == ("replaced" if policy else "all_processes")

    until(site, lambda: has_said(site, "the eviction has won back 2"))
    assert site.verdicts() == [("evicted", host)] and site.role(host) == "retired"
    evicted = site.nodes[int(host[1])]
    assert evicted.order.outcome is None and "stands by" in evicted.order.notice
    assert site.state.budget.used == 0 and site.finish().ok


@each_kind
def test_a_host_is_given_back_if_the_slowness_stays_with_the_rank(policy):
    site = slow_site({2: 1.3}, policy=policy)
    until(site, lambda: len(site.verdicts()) == 2)
    assert site.verdicts() == [("evicted", "n1"), ("given_back", "n1")]
    assert has_said(site, "the slowness stayed with rank 2") and site.role("n1") == "spare"
    site.wait(PAST_DUE)
    assert site.state.restarts.count == 1


def test_the_check_and_its_verdict_outlast_the_collector():
    site = slow_site({2: 1.3})
    until(site, site.verdicts)
    site.wait(5)
    site.move_collector()
    until(site, lambda: len(site.verdicts()) == 2)
    site.move_collector()
    site.wait(PAST_DUE)
    assert site.role("n1") == "spare" and site.state.restarts.count == 1
    assert "Another host was no faster" in advice(site)


def test_past_restarts_count_rather_than_the_start():
    site = slow_site()
    site.wait(5)
    site.first_step = 8
    site.restart()
    assert 38 < until(site, site.verdicts) < 50


@pytest.mark.parametrize(
    ("kind", "faults"),
    [
        ("slow_input", {"loading": {"n1": 0.4}}),
        ("slow_rank", {"outside": {0: 0.4}}),
        ("uneven_work", {"noise": 0.15}),
        ("stage_imbalance", {"slow": {"n2": 1.4}, "groups": dict(enumerate("aabbcc"))}),
        ("stage_imbalance", {"slow": {5: 1.4}, "groups": dict(enumerate("abcdef"))}),
    ],
)
def test_what_another_host_would_not_mend_evicts_none(kind, faults):
    site = TimedSite(first_step=1)
    vars(site).update(faults)
    site.wait(PAST_DUE)
    assert kind in {finding.kind for finding in site.findings}
    assert not site.state.restarts.count and "Evicting" not in advice(site)


def test_a_rank_that_is_slow_now_and_then_is_not_evicted():
    site = TimedSite(first_step=1)
    for step in range(PAST_DUE):
        site.slow = {2: 3} if step % 3 == 0 else {}
        site.wait(1)
    assert not site.state.restarts.count


def test_a_slow_rank_that_a_heavier_stage_hides_is_left_alone():
    site = slow_site({0: 1.3, 3: 1.5, 4: 1.5, 5: 1.5})
    site.groups = dict(enumerate("aaabbb"))
    site.wait(PAST_DUE)
    assert not site.state.restarts.count and "would win next to nothing" in advice(site)


def test_a_stage_of_one_rank_is_evicted_only_if_its_gpu_shows_why_it_became_slow():
    site = TimedSite()
    site.groups = dict(enumerate("abcdef"))
    site.wait(15)
    site.slow = {2: 1.4}
    site.wait(30)
    assert "slow_rank" in {each.kind for each in site.findings} and not site.verdicts()
    site.gpus = {2: PackedGpuReading("GPU-2", throttle_reasons=("thermal slowdown",))}
    until(site, site.verdicts, 10)


def test_of_two_slow_hosts_one_spare_wins_only_the_difference():
    site = slow_site({"n1": 1.3, "n2": 1.6}, nodes=5)
    until(site, site.verdicts)
    assert site.verdicts() == [("evicted", "n2")]
    assert re.search("on n2 cost 1[678]% of each step", site.state.restarts.last.detail)


def test_hosts_that_are_equally_slow_leave_together_or_not_at_all():
    site = slow_site({"n1": 1.3, "n3": 1.3}, nodes=5, policy=Policy())
    site.wait(PAST_DUE)
    assert not site.verdicts() and has_said(site, "no eviction, although")
    site.join()
    until(site, lambda: has_said(site, "has won back 2"))
    assert site.state.restarts.count == 1 and set(site.hosts()).isdisjoint({"n1", "n3"})


def test_without_the_flag_the_finding_says_what_eviction_would_win():
    site = slow_site(evict_stragglers=False)
    site.wait(PAST_DUE)
    assert re.search("Evicting n1 would win back 2[01]% .* restart of about 2 s", advice(site))
    assert "nvres-run --evict-stragglers does that" in advice(site)
    assert not site.state.restarts.count and not has_said(site, "no eviction")


def test_it_takes_a_spare_that_answers_and_has_the_same_shape():
    site = slow_site()
    site.spare.cut = True
    site.wait(PAST_DUE)
    assert has_said(site, "of each step: no spare node stands by")
    Node(site, "small", replace(site._launcher, workers=1))
    site.wait()
    assert has_said(site, "of each step: too few spare nodes") and not site.verdicts()
    site.join("fit")
    until(site, site.verdicts)
    site.wait()
    assert site.hosts() == ["n0", "n0", "fit", "fit", "n2", "n2"]


def test_a_script_that_would_lose_unknown_work_is_not_evicted():
    site = slow_site(script=Capabilities(), cost=None)
    site.wait(PAST_DUE)
    assert not site.state.restarts.count and has_said(site, "no eviction, although slow ranks 2-3")
    assert "nor tell which steps it would lose" in advice(site)


def test_in_a_wrapper_it_waits_for_the_scripts_own_checkpoint():
    site = slow_site(script=Capabilities(), cost=None, policy=Policy())
    site.save = lambda process: None
    site.wait(PAST_DUE)
    assert has_said(site, "next atomic() block") and not site.state.restarts.count
    for process in site.processes():
        process.say(Saved(0))
    until(site, site.verdicts, 3)


def test_steps_that_would_be_done_again_count_as_cost():
    site = slow_site(script=IN_MEMORY, cost=FaultCost(0, host=8))
    assert 62 < until(site, site.verdicts) < 76
    assert "with up to 8 steps done again" in site.state.restarts.last.detail


def test_state_that_has_no_copy_on_another_host_is_not_given_up():
    site = slow_site(script=IN_MEMORY, cost=FaultCost(0, host=None))
    site.wait(PAST_DUE)
    assert not site.state.restarts.count and has_said(site, "no eviction")


@pytest.mark.parametrize("path", ["", "/out/checkpoint-60"])
def test_a_trainer_is_evicted_only_if_it_will_load_what_it_saved(path):
    site = slow_site(script=RESUME, cost=None)
    site.save = lambda process: [process.say(each) for each in (LastCheckpoint(path), Saved(0))]
    site.wait(PAST_DUE)
    assert site.state.restarts.count == bool(path)
    assert sum("called off" in event.text for event in site.events()) == (not path)


def test_a_checkpoint_that_fails_calls_the_eviction_off():
    site = slow_site(cost=FaultCost(0, host=10_000))
    site.processes()[0].say(Resumed(0, 0, "fresh"))
    site.save = lambda process: process.say(Saved(0, "the weights held NaN"))
    site.wait(PAST_DUE)
    assert has_said(site, "called off") and not site.state.restarts.count
    assert site.state.requests.pending is None


def test_a_host_that_recovers_stays_and_its_checkpoint_serves_no_later_restart():
    site = slow_site(script=Capabilities(), cost=None, policy=Policy())
    site.save = lambda process: None
    until(site, lambda: site.state.requests.pending)
    site.slow = {}
    site.script = RESUME  # So the others are waited for.
    site.wait(1)
    site.processes()[0].say(Saved(0))
    until(site, lambda: has_said(site, "called off: the slowness is gone"))
    site.script = Capabilities()
    site.restart(when="checkpoint")
    site.wait(15)
    assert site.state.requests.pending and not site.state.restarts.count


def test_an_operators_restart_takes_the_place_of_an_eviction_that_waits():
    site = slow_site()
    save, site.save = site.save, lambda process: None
    until(site, lambda: site.state.requests.pending)
    site.restart(when="checkpoint")
    for process in site.processes():
        save(process)
    site.wait()
    assert site.state.restarts.last.asked_by == "operator" and not site.verdicts()


@each_kind
@pytest.mark.parametrize("fault", ["lost node", "bad GPU"])
def test_an_evicted_host_is_the_last_resort(policy, fault):
    site = slow_site(policy=policy, max_restarts=1)
    until(site, site.verdicts)
    site.wait()
    if fault == "lost node":
        site.nodes[2].leave(fault=True)
    else:
        site.processes()[4].say(Health("gpu", "fail", "fell off the bus", "hardware"))
        site.processes()[4].exit(-9)
    site.wait(5)
    assert set(site.hosts()) == {"n0", "n1", "n3"} and has_said(site, "n1 is taken back")
    assert site.verdicts() == [("evicted", "n1")] and site.finish().ok


@pytest.mark.parametrize(
    ("policy", "is_in_imports"), [(None, False), (Policy(), False), (Policy(), True)]
)
def test_a_spare_that_cannot_run_the_job_does_not_end_it(policy, is_in_imports):
    site = slow_site(policy=policy, max_restarts=0)
    before, site.imports_forever = site.hosts(), is_in_imports
    until(site, site.verdicts)
    site.imports_forever = False
    next(iter(site.spare.processes.values())).exit(1)
    site.wait(5)
    assert site.hosts() == before and has_said(site, "failed before its first step with n3")
    assert len(site.verdicts()) == 1 and site.role("n3") == "retired"
    site.processes()[0].exit(1)
    site.wait(15)
    assert "--max-restarts=0" in site.state.lifecycle.outcome.summary


def worker_on(site, host):
    return next(each for each in site.processes() if each.node.host == host)


def echo(process):
    if process.site.policy:
        generation = process.site.state.lifecycle.generation
        process.say(Fault(generation, "exception", "Connection reset", secondary=True))
    else:
        process.exit(1, summary="Connection reset", secondary=True)


def just_evicted(**options):
    site = slow_site(**options)
    until(site, site.verdicts)
    assert site.state.evictions.untried and "n3" in site.hosts()
    return site


@each_kind
@pytest.mark.parametrize("is_echo_first", [False, True])
def test_a_fault_on_another_node_neither_blames_the_spare_nor_comes_free(policy, is_echo_first):
    site = just_evicted(policy=policy, max_restarts=3)
    culprit = worker_on(site, "n2")
    culprit.cut = True
    if is_echo_first:
        echo(worker_on(site, "n3"))
        site.wait(0)
    culprit.exit(1)
    site.wait(5)
    assert set(site.hosts()) == {"n0", "n3", "n2"} and site.role("n1") == "retired"
    assert site.state.budget.used == 1 and not has_said(site, "taken back")


@each_kind
def test_a_fault_on_another_node_ends_a_job_that_may_not_restart(policy):
    site = just_evicted(policy=policy, max_restarts=0)
    worker_on(site, "n2").exit(1)
    site.wait(15)
    assert "--max-restarts=0" in site.state.lifecycle.outcome.summary


@each_kind
def test_a_fault_that_names_nobody_undoes_the_eviction(policy):
    site = just_evicted(policy=policy, max_restarts=0)
    echo(worker_on(site, "n2"))
    site.wait(8)
    assert set(site.hosts()) == {"n0", "n1", "n2"} and site.finish().ok


def profile(site, *ranks):
    request = StartProfile(site.state.run, "one", "ann", site.state.lifecycle.generation, ranks, 2)
    site.core.receive(b"operator", Packet(request), site.now, may_control=True)
    site.core.flush()


@each_kind
def test_a_profiled_rank_evicts_no_host_until_it_has_a_new_process(policy):
    site = TimedSite(policy=policy)
    site.wait(2)
    profile(site, 2)
    site.slow = {2: 1.3}
    site.move_collector()
    site.wait(PAST_DUE)
    assert not site.verdicts() and [each.suspect for each in site.findings] == ["profiler"]
    site.restart()
    site.wait(PAST_DUE)
    assert bool(site.verdicts()) == (policy is None)


def test_a_host_is_evicted_for_what_it_costs_a_rank_that_was_not_profiled():
    site = TimedSite()
    site.wait(2)
    profile(site, 2)
    site.slow = {2: 1.6, 3: 1.3}
    until(site, site.verdicts)
    assert re.search("on n1 cost 1[678]% of each step", site.state.restarts.last.detail)


def test_a_host_that_an_operator_has_left_out_is_not_given_back():
    site = slow_site({2: 1.3})
    until(site, site.verdicts)
    site.wait(2)
    site.restart(exclude_hosts=("n1",))
    until(site, lambda: len(site.verdicts()) == 2)
    assert site.role("n1") == "retired"


@needs_traces
@pytest.mark.parametrize(
    ("trace", "healthy", "verdicts"),
    [
        ("slow-worker.csv", False, [("evicted", "n0")]),
        ("slow-worker.csv", True, []),
        ("heavy-last-stage.csv", False, []),
    ],
    ids=["slow worker", "healthy", "heavy last stage"],
)
def test_of_the_production_traces_only_the_slow_worker_is_evicted(trace, healthy, verdicts):
    site = TraceSite(trace, healthy=healthy)
    site.wait(45)
    assert site.verdicts() == verdicts


@pytest.mark.parametrize("factor", [1.5, 3])
def test_a_new_slowdown_s_figures_agree_from_its_first_reading(factor):
    site = TimedSite(evict_stragglers=False)
    site.wait(40)
    site.slow = {2: factor}
    until(site, lambda: site.findings)
    for _ in range(20):
        [finding] = site.findings
        figure, unit = re.search(r"([\d.]+)([%×])", finding.summary).groups()
        said = 1 + float(figure) / 100 if unit == "%" else float(figure)
        lost = 0.9 * (said - 1)
        won = int(re.search(r"win back (\d+)%", finding.advice)[1]) / 100
        assert [finding.cost, won] == pytest.approx([lost / (1 + lost)] * 2, abs=0.03)
        own, theirs = re.search(r": ([\d.]+ m?s), and its peers (.+)", finding.evidence[1]).groups()
        assert in_seconds(own) / in_seconds(theirs) == pytest.approx(said, rel=0.05)
        site.wait(1)


def in_seconds(words):
    number, unit = words.split()
    return float(number) / (1000 if unit == "ms" else 1)


@pytest.mark.parametrize("nodes", [1, 2])
def test_only_a_job_of_several_hosts_is_advised_to_do_without_one(nodes):
    site = slow_site({1: 1.5}, nodes=nodes, evict_stragglers=False)
    site.wait(PAST_DUE)
    assert "`nvres profile`" in advice(site)
    for words in ("Evicting", "without", "`nvres restart --exclude-host n0`"):
        assert (words in advice(site)) == (nodes > 1)


def test_a_peer_s_echo_of_an_eviction_is_not_on_the_timeline():
    site = slow_site(script=replace(RESUME, keeps_progress=True))
    until(site, site.verdicts)
    survivor = next(each for each in site.processes() if each.node.host == "n0")
    survivor.exit(1, summary="RuntimeError: Connection closed by peer", secondary=True)
    assert "stopped for the restart" in [member.why for member in site.state.members]
    until(site, lambda: has_said(site, "the eviction has won back"))
    assert not any("closed by peer" in event.text for event in site.events())
    assert site.state.restarts.count == 1 and site.state.budget.used == 0
