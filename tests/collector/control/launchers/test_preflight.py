"""--preflight's decisions, among nodes whose probes give made-up results."""

import random
import sys
from itertools import combinations

import pytest
from msgspec import msgpack

from nvres.agent.supervisor import ProbeChanged
from nvres.wire.preflight import LINK_SECONDS, HostChecked, LinkTested
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import JobState
from tests.collector.control.launchers import pretend
from tests.collector.control.launchers.test_stragglers import has_said, until
from tests.collector.control.launchers.timed import TimedSite

FAST, SLOW = 2e9, 1e8
HANGS, WRONG = None, -1


class Node(pretend.Node):
    """Its probes take a second, or all of their time if they hang."""

    def __init__(self, site, host, launcher):
        self.probe = self.due = None
        super().__init__(site, host, launcher)

    def tell(self, event):
        super().tell(event)
        if self.supervisor.probe != self.probe:
            self.probe = self.supervisor.probe
            self.due = self.probe and self.site.result_of(self)

    def pulse(self):
        super().pulse()
        if self.due and self.site.now >= self.due[0]:
            self.say(self.due[1])
            self.due = None


class Site(pretend.Site):
    """`rate(a, b, round)` is a link's. `checks` has the answers that are not the usual one."""

    def __init__(self, nodes, rate=lambda *_: FAST, checks=None, spares=0, **settings):
        self.rate, self.checks, self.launched_at = rate, checks or {}, None
        super().__init__(nodes, preflight=True, **settings)
        self.nodes += [self.join() for _ in range(spares)]

    def join(self, host=None, **place):
        host = host or next(self._names)
        return Node(self, host, pretend.replace(self._launcher, address=host, **place))

    def result_of(self, node):
        if (pair := node.probe.pair) is None:
            answer = self.checks.get(node.host, HostChecked(address=node.host, port=1))
            return answer and (self.now + 1, answer)
        _, partner = self.state.probes.by_node[node.id].partners[-1]
        hosts = sorted([node.host, self.state.nodes.by_id[partner].host])
        assert pair.address == (node.host if pair.leads else self.state.nodes.by_id[partner].host)
        if (rate := self.rate(*hosts, pair.number)) == WRONG:
            # The end that sees it first stops, and the other may only notice that.
            problem = "GPU 3: a wrong sum" if pair.leads else "connection closed"
            return self.now + 1, LinkTested(pair.number, None, problem, 1, is_wrong=pair.leads)
        if rate:
            return self.now + 1, LinkTested(pair.number, rate, seconds=1)
        return self.now + LINK_SECONDS, LinkTested(pair.number, None, "no answer", LINK_SECONDS)

    def start(self):
        """Waits until the job has workers, or has ended."""
        while not (self.state.nodes.launches or self.state.has_ended):
            assert self.now < 30
            self.wait(1)
        return self

    @property
    def events(self):
        assert self.state
        return list(self._run.job.events)

    def judged(self, verdict):
        return sorted(host for e in self.events if e.verdict == verdict for host in e.hosts)

    @property
    def blamed(self):
        return self.judged("failed_preflight")

    @property
    def said(self):
        return "\n".join(event.text for event in self.events if event.kind == "health")

    @property
    def trains_on(self):
        return sorted(set(self.hosts()))


def bad(*hosts, rate=SLOW):
    return lambda a, b, _: rate if a in hosts or b in hosts else FAST


def names(count):
    return [f"n{number}" for number in range(count)]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8])
def test_healthy_hosts_pass_with_one_line(count):
    site = Site(count).start()
    assert site.trains_on == names(count) and "passed in" in site.said
    # With fewer, a slow link would not show, so its record must stand.
    assert site.judged("passed_preflight") == (names(count) if count > 2 else [])
    assert "\n" not in site.said
    assert ("runs at 2 GB/s (gloo)" if count > 1 else "no link to test") in site.said
    assert not any(node.probe for node in site.nodes)


@pytest.mark.parametrize("rate", [SLOW, 1e6, HANGS])
@pytest.mark.parametrize(("count", "culprit"), [(n, i) for n in (2, 3, 4) for i in range(n + 1)])
def test_any_one_bad_host_is_found_and_gives_way(count, culprit, rate):
    site = Site(count, bad(f"n{culprit}", rate=rate), spares=1).start()
    assert site.blamed == [f"n{culprit}"]
    assert site.trains_on == [name for name in names(count + 1) if name != f"n{culprit}"]
    assert site.finish().ok


@pytest.mark.parametrize("culprits", list(combinations(names(4), 2)))
def test_two_bad_hosts_of_four(culprits):
    site = Site(4, bad(*culprits), least=2).start()
    assert site.blamed == list(culprits) and len(site.trains_on) == 2


def test_the_new_first_node_serves_as_the_master():
    site = Site(3, bad("n0"), spares=1).start()
    assert {process.worker.master_addr for process in site.processes()} == {"n1"}


def test_without_a_spare_the_job_stops_and_says_which_host_and_why():
    site = Site(3, bad("n1")).start()
    outcome = site.state.lifecycle.outcome
    assert not outcome.ok and not any(node.started for node in site.nodes)
    why = "all-reduce with 2 good hosts ran at 100 MB/s at best, while others reach 2 GB/s"
    assert outcome.summary.startswith(f"n1 failed its preflight: {why}\n")
    assert "no spare" in outcome.summary
    assert all(node.supervisor.outcome == outcome for node in site.nodes)


def test_most_hosts_may_be_bad():
    culprits = [name for number, name in enumerate(names(12)) if number not in (4, 5, 6, 7)]
    site = Site(12, bad(*culprits, rate=1e6), least=4).start()
    assert site.blamed == sorted(culprits)


def test_a_few_faster_hosts_put_no_blame_on_the_rest():
    site = Site(8, lambda a, b, _: 20 * FAST if (a, b) == ("n0", "n1") else FAST).start()
    assert site.trains_on == site.judged("passed_preflight") == names(8)


@pytest.mark.parametrize("rate", [1e6, HANGS])
def test_one_bad_link_between_two_hosts_names_both_and_blames_neither(rate):
    site = Site(2, lambda *_: rate).start()
    assert site.trains_on == names(2) and not site.blamed + site.judged("passed_preflight")
    assert "between n0 and n1" in site.said and "none is blamed" in site.said
    assert site.judged("doubted_by_preflight") == names(2)


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("rate", [SLOW, HANGS])
def test_one_bad_link_between_good_hosts_is_told_of(rate, count):
    site = Site(count, lambda a, b, _: rate if (a, b) == ("n0", "n1") else FAST).start()
    assert not site.blamed and site.trains_on == names(count)
    assert site.said.count("either end may be at fault") == 2
    assert site.judged("passed_preflight") == names(count)[2:]


def test_a_host_that_reaches_only_one_other_is_blamed():
    site = Site(4, lambda a, b, _: HANGS if "n2" in (a, b) and a != "n0" else FAST, least=3)
    assert site.start().blamed == ["n2"]


def test_two_halves_that_cannot_reach_each_other_blame_nobody():
    site = Site(4, lambda a, b, _: FAST if (a < "n2") == (b < "n2") else HANGS).start()
    assert not site.blamed


@pytest.mark.parametrize("count", [3, 4, 5, 9])
@pytest.mark.parametrize("busy", [{1}, {1, 2}, {2, 3}, {2, 3, 4}, range(2, 99)])
def test_a_busy_spell_blames_nobody(count, busy):
    site = Site(count, lambda a, b, number: SLOW if number in busy else FAST).start()
    assert not site.blamed and site.trains_on == names(count)


@pytest.mark.parametrize("seed", range(10))
def test_noise_blames_nobody_and_hides_nobody(seed):
    def rate(a, b, number):
        noise = random.Random(f"{seed}{a}{b}{number}")
        usual = FAST * noise.uniform(0.5, 1) * (0.1 if noise.random() < 0.1 else 1)
        return 2e7 if "n5" in (a, b) else usual

    assert Site(16, rate, spares=1).start().blamed == ["n5"]


@pytest.mark.parametrize("spares", [0, 2])
@pytest.mark.parametrize("when", [1, 2, 3])
def test_one_wrong_sum_is_told_of_and_neither_end_passes(when, spares):
    def rate(a, b, number):
        return WRONG if "n1" in (a, b) and number == when else FAST

    site = Site(4, rate, spares=spares).start()
    assert site.said.count("a wrong sum); either end may be at fault") == 2 and not site.blamed
    passed = site.judged("passed_preflight")
    assert len(passed) == 2 + spares and "n1" not in passed
    assert site.trains_on == (passed if spares else names(4))


@pytest.mark.parametrize("rounds", [range(99), {1, 2}, {2, 5}])
@pytest.mark.parametrize("count", [3, 5, 7])
def test_a_host_with_wrong_sums_with_two_partners_fails(count, rounds):
    def rate(a, b, number):
        return WRONG if "n1" in (a, b) and number in rounds else FAST

    site = Site(count, rate, spares=1).start()
    assert site.blamed == ["n1"] and "failed (GPU 3: a wrong sum)" in site.said
    assert site.trains_on == site.judged("passed_preflight") and "n1" not in site.trains_on


@pytest.mark.parametrize("culprits", list(combinations(names(5), 2)))
def test_a_host_that_meets_two_with_wrong_sums_is_not_blamed(culprits):
    assert Site(5, bad(*culprits, rate=WRONG), least=3).start().blamed == list(culprits)


def test_wrong_sums_everywhere_stop_the_job_and_go_on_no_record():
    site = Site(4, lambda *_: WRONG).start()
    assert "a wrong sum" in site.state.lifecycle.outcome.summary and not site.blamed


def test_wrong_sums_between_the_only_two_hosts_are_told_of():
    site = Site(2, lambda *_: WRONG).start()
    assert site.said.count("may corrupt training") == 2 and not site.blamed
    assert site.judged("doubted_by_preflight") == names(2)


def test_every_host_in_doubt_is_named_although_the_lines_are_cut_short():
    site = Site(8, checks=dict.fromkeys(names(8), HostChecked(port=0, warning="hot"))).start()
    assert site.judged("doubted_by_preflight") == names(8) and "and 3 more" in site.said


def test_a_host_that_fails_its_own_checks_meets_nobody():
    checks = {"n1": HostChecked("GPU 3: Xid 79", "reset it", is_hardware=True)}
    site = Site(3, checks=checks, spares=1).start()
    assert site.blamed == ["n1"] and "n1 failed its preflight: GPU 3: Xid 79" in site.said
    assert site.state.probes.by_node[site.nodes[1].id].partners == ()


@pytest.mark.parametrize("count", [1, 3])
def test_what_may_be_the_jobs_own_fault_stops_it_and_goes_on_no_record(count):
    site = Site(count, checks={"n0": HostChecked("gloo: eht0 is no interface", "name one")}).start()
    outcome = site.state.lifecycle.outcome
    assert "n0 failed its preflight: gloo: eht0" in outcome.summary
    assert outcome.advice == "To use n0, name one."
    assert site.judged("left_out_by_preflight") == ["n0"]
    assert not site.blamed


def test_nodes_on_one_host_do_not_clear_its_record():
    site = Site(1, most=3)
    site.join("n0"), site.join("n0")
    assert "3 hosts passed" in site.start().said and not site.judged("passed_preflight")


def test_what_all_hosts_fail_alike_goes_on_no_record():
    site = Site(2, checks=dict.fromkeys(names(2), HostChecked("torch: too old", "update"))).start()
    assert "every host failed its preflight: torch" in site.state.lifecycle.outcome.summary
    assert not site.blamed


@pytest.mark.parametrize("spares", [0, 1])
def test_a_host_that_never_answers_is_not_blamed_but_a_spare_is_preferred(spares):
    site = Site(3, checks={"n0": None}, spares=spares).start()
    assert not site.blamed and "n0 could not be judged: it did not answer" in site.said
    assert site.trains_on == names(3 + spares)[spares:]


class GpuSite(Site):
    """Starting CUDA and NCCL takes `startup` seconds, at first and after each failed link."""

    def __init__(self, nodes, dead, startup, *, is_wedged=False, **settings):
        self.dead, self.startup, self.is_wedged, self.ready_at = dead, startup, is_wedged, {}
        super().__init__(nodes, bad(dead, rate=HANGS), **settings)

    def result_of(self, node):
        assert self.now >= self.ready_at.get(node.host, 0)
        if node.probe.pair is None:
            assert self.startup + 2 <= node.probe.seconds
            return self.now + self.startup + 2, HostChecked(gpus=8, address=node.host, port=1)
        when, answer = super().result_of(node)
        if answer.problem:
            when += 999 if self.is_wedged and node.host == self.dead else self.startup
        self.ready_at[node.host], deadline = when, self.now + node.probe.seconds
        return min(when, deadline), pretend.replace(answer, is_ready=when <= deadline)


@pytest.mark.parametrize("startup", [2, 5, 7])
@pytest.mark.parametrize(("count", "dead"), [(n, i) for n in (3, 8) for i in (0, 2, 3)])
def test_a_dead_link_is_found_although_cuda_starts_slowly(count, dead, startup):
    site = GpuSite(count, f"n{dead}", startup, spares=1).start()
    assert site.blamed == [f"n{dead}"] and f"n{dead}" not in site.trains_on


@pytest.mark.parametrize("dead", names(3))
def test_of_three_hosts_the_one_that_failed_with_both_others_gives_way(dead):
    site = GpuSite(2, dead, 7, spares=1).start()
    assert dead not in site.trains_on and set(site.blamed) <= {dead}


@pytest.mark.parametrize("dead", ["n2", "n3"])
def test_a_host_whose_probes_never_start_again_leaves_time_to_clear_its_partner(dead):
    site = GpuSite(8, dead, 6, is_wedged=True, spares=1).start()
    assert site.trains_on == site.judged("passed_preflight") and dead not in site.trains_on


@pytest.mark.parametrize("startup", [9, 17])
@pytest.mark.parametrize("spares", [1, 2])
def test_without_time_to_tell_two_hosts_apart_both_give_way_or_it_is_a_guess(spares, startup):
    site = GpuSite(8, "n2", startup, spares=spares).start()
    assert not site.blamed and len({"n2", "n3"} & set(site.trains_on)) == 2 - spares
    guess = "uses n2 and does without n3, which is a guess"
    assert (guess in site.said) == (spares == 1)


def test_it_is_a_guess_too_if_the_spare_is_one_of_the_two():
    site = GpuSite(3, "n2", 9, spares=1).start()
    assert "uses n2 and does without n3, which is a guess" in site.said


@pytest.mark.parametrize("startup", [9, 17])
def test_healthy_hosts_pass_although_cuda_starts_slowly(startup):
    assert GpuSite(4, None, startup).start().judged("passed_preflight") == names(4)


def test_a_host_that_dies_in_a_round_casts_no_blame_on_its_partner():
    site = Site(4, bad("n1", rate=HANGS), spares=1)
    site.wait(2)
    site.nodes[1].partition()
    assert not site.start().blamed
    assert site.trains_on == ["n0", "n2", "n3", "n4"]


@pytest.mark.parametrize("dead", [0, 2])
def test_no_worker_is_started_on_a_host_that_has_died(dead):
    site = Site(4, bad("n3"), least=2)
    site.wait(2)
    site.nodes[dead].partition()
    assert f"n{dead} could not be judged: it has fallen silent" in site.start().said
    assert site.state.members.world_size == len(site.processes()) == 4 and site.finish().ok


def test_gloo_is_not_compared_with_nccl():
    checks = {name: HostChecked(gpus=2, address=name, port=1) for name in names(3)}
    site = Site(4, bad("n3"), checks=checks).start()
    assert not site.blamed and "NCCL" in site.said and "n3 could not be judged" in site.said


@pytest.mark.parametrize("seconds", [2, 10])
@pytest.mark.parametrize("is_bad", [False, True])
def test_a_spare_that_comes_late_is_tested_before_it_takes_over(seconds, is_bad):
    site = Site(3, bad("n1", *["n3"] * is_bad))
    site.wait(seconds)
    site.join()
    assert site.start().blamed == ["n1", *["n3"] * is_bad]
    assert site.trains_on == ([] if is_bad else ["n0", "n2", "n3"])


def test_a_node_that_joins_a_running_job_checks_itself_first():
    checks = {"n2": HostChecked("GPU 0: Xid 48", "reset it", is_hardware=True)}
    site = Site(2, most=4, checks=checks).start()
    site.join()
    site.wait(5)
    assert site.blamed == ["n2"] and site.state.lifecycle.generation == 0
    late = site.join()
    site.wait(0)
    assert late.probe and not late.started
    site.wait(5)
    assert site.trains_on == ["n0", "n1", "n3"] and "too late for a test of its links" in site.said


def test_a_slow_host_does_not_return_by_starting_its_launcher_again():
    site = Site(3, bad("n1"), least=2).start()
    site.join("n1")
    site.wait(5)
    assert site.trains_on == ["n0", "n2"]


def test_a_short_node_timeout_does_not_cut_the_tests_short():
    site = Site(3, bad("n2", rate=HANGS), spares=1, node_timeout=4, hang_timeout=2).start()
    assert site.trains_on == ["n0", "n1", "n3"]


@pytest.mark.parametrize("seconds", range(1, 5))
def test_a_new_collector_carries_on(seconds):
    site = Site(3, bad("n1"), spares=1)
    site.wait(seconds)
    state, events = msgpack.decode(msgpack.encode(site.state), type=JobState), site.events
    site.core = Collector("next", site.now, standalone=False)
    site.core.recover(state, events)
    for node in site.nodes:
        node.say(node.hello)
    assert site.start().blamed == ["n1"] and site.trains_on == ["n0", "n2", "n3"]


def test_a_new_agent_repeats_the_answer_that_its_launcher_gave():
    [node] = Site(1).nodes
    answer = HostChecked(port=1)
    node.supervisor.handle(answer, 0)
    assert node.supervisor.advance(0) == [answer]
    node.supervisor.resume()
    assert node.supervisor.advance(0) == [answer]
    node.supervisor.handle(pretend.supervisor.LauncherSignalled(pretend.SIGTERM), 0)
    assert ProbeChanged() in node.supervisor.advance(0) and node.supervisor.probe is None


class EvictingSite(Site, TimedSite):
    """n1 will fail its preflight. Of the spares n3, n4 and n5, the second never answers."""

    def __init__(self):
        super().__init__(3, bad("n1"), {"n4": None}, spares=2, first_step=2)
        self.nodes.insert(3, self.spare)

    said = None  # These two are TimedSite's.
    events = TimedSite.events


def test_a_straggler_gives_way_to_a_spare_that_passed_and_a_failed_host_never_returns():
    site = EvictingSite()
    until(site, site.hosts)
    assert site.trains_on == ["n0", "n2", "n3"]
    site.slow = {"n2": 1.3}
    until(site, lambda: has_said(site, "the eviction has won back"))
    assert site.verdicts() == [("evicted", "n2")] and site.trains_on == ["n0", "n3", "n5"]

    # With no spare left, the slow host is better than none. The one that failed is not.
    site.nodes[4].leave()
    site.nodes[5].leave()
    until(site, lambda: site.trains_on == ["n0", "n2", "n3"])
    site.nodes[3].leave()
    until(site, lambda: site.state.has_ended, most=999)
    assert not site.state.lifecycle.outcome.ok and not site.nodes[1].started


def unlucky_site(count):
    """One host is slow, one hangs in its collectives, one never answers, and one dies."""

    def rate(a, b, _):
        return HANGS if "n7" in (a, b) else SLOW if "n20" in (a, b) else FAST

    site = Site(count, rate, checks={"n30": None}, spares=4)
    site.nodes[40].partition()
    return site


def test_thousands_of_hosts_take_under_30_seconds():
    site = unlucky_site(2000).start()
    assert site.blamed == ["n20", "n7"] and len(site.trains_on) == 2000
    assert not {"n7", "n20", "n30", "n40"} & set(site.trains_on)


def test_the_work_grows_only_as_the_hosts_do():
    def calls(count):
        site, made = unlucky_site(count), [0]
        sys.setprofile(lambda *_: made.__setitem__(0, made[0] + 1))
        try:
            site.start()
        finally:
            sys.setprofile(None)
        return made[0]

    assert calls(132) < 3.2 * calls(44)
