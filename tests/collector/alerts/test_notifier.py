"""What is sent and when: the real core and notifier, with a clock of the test's own."""

from contextlib import suppress
from types import MethodType

import pytest
from msgspec import msgpack

from nvres.wire import limits
from nvres.wire.locations import Location
from nvres.wire.preflight import HostChecked
from nvres.wire.restarts import Resumed
from nvres.wire.views import Finding
from nvres_collector.alerts import wording
from nvres_collector.alerts.delivery import Delivery, Failure
from nvres_collector.alerts.news import News
from nvres_collector.alerts.notifier import Notifier, _JobAlerts
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import JobState, SaveState, StateEncoder
from nvres_collector.control.status import Conclusions, OpenFindings
from tests.collector.control.launchers import test_preflight
from tests.collector.control.launchers.pretend import Site
from tests.support.receivers import SECRET

URL, OTHER = f"https://a.invalid/{SECRET}", f"https://b.invalid/{SECRET}"
DOWN = Failure("Connection refused")


class Inbox:
    def __init__(self, site, url):
        self.site, self.label = site, url.replace(SECRET, "...")
        self.alerts, self.tried_at, self.failure, self.answers = [], [], None, True

    def send(self, state, alert):
        assert alert in self.site.saved().alerts.unsent.values(), "sent before it was journalled"
        self.tried_at.append(self.site.now)
        if self.failure is None:
            self.alerts.append(wording.as_json(state, alert) | {"topics": alert.topics})
        return self.failure

    @property
    def events(self):
        return [alert["event"] for alert in self.alerts]


class Call:
    def __init__(self, function, name):
        self._inbox, self._result = function.func.__self__, function()

    @property
    def is_done(self):
        return self._inbox.answers

    def result(self):
        return self._result


class NotifyingSite(Site):
    def __init__(self, urls=(URL,), own_urls=None, nodes=2, **settings):
        super().__init__(nodes, **settings)
        self._urls, self._own_urls, self._ids, self._used = urls, own_urls, {}, 0
        self.inboxes = {url: Inbox(self, url) for url in (URL, OTHER)}
        self.inbox = self.inboxes[URL]
        self.entries = [msgpack.encode(self.state)]
        self._attach()

    def _attach(self):
        core, flush, tick, encoder = self.core, self.core.flush, self.core.tick, StateEncoder()
        self.notifier = Notifier(core, self.inboxes.get, Call, b"key", self._own_urls)

        def journalled():
            actions = self.notifier.release(flush())
            for save in (action for action in actions if type(action) is SaveState):
                entry, is_whole = encoder.encode(save)
                self.entries = [entry] if is_whole else [*self.entries, entry]
            return actions

        def tick_both(now):
            tick(now)
            self.notifier.tick(now)

        core.flush, core.tick = journalled, tick_both
        self.notifier.add_urls(self.job, self._urls)

    @property
    def job(self):
        assert self.state
        return self._run.job

    def saved(self):
        return JobState.restore(self.entries)

    def replace_collector(self):
        events = list(self.job.events)
        self.core = Collector("next", self.now, standalone=False)
        self.core.recover(self.saved(), events)
        self._attach()

    def find(self, *findings, seconds=3, line=None):
        """Each is a kind, a rank and a cost."""
        self._ids = {each: self._ids.get(each) or self._next_id(each[0]) for each in findings}
        found = tuple(
            Finding(
                kind=kind,
                ranks=(rank,),
                cost=cost,
                id=id,
                summary=id,
                advice="Mend it.",
                location=line and Location("train.py", line, "main"),
            )
            for (kind, rank, cost), id in self._ids.items()
        )
        conclusions = Conclusions(self.state.run, 1.0, OpenFindings(found, self._used))
        self.core.conclude(conclusions, self.now)
        self.notifier.note_findings(conclusions)
        self.wait(seconds)

    def _next_id(self, kind):
        self._used += 1
        return f"{kind}-{self._used}"

    def crash(self, seconds=4):
        self.processes()[-1].exit(1, summary="ValueError: no")
        self.wait(seconds)

    def warnings(self):
        return [event.text for event in self.job.events if "alert" in event.text]


SLOW = "slow_rank", 3, 0.3


def test_a_finding_is_told_once_with_culprit_cost_and_next_step_and_then_cleared():
    site = NotifyingSite()
    site.find(SLOW, seconds=30)
    site.find(seconds=30)
    assert site.finish().ok and site.inbox.events == ["finding", "cleared", "finished"]
    found, cleared, _ = site.inbox.alerts
    assert found["text"].splitlines()[:5] == [
        "Job job: slow rank on n1",
        "Found: slow_rank-1",
        "Culprit: rank 3 on n1",
        "Cost: 30% of step time",
        "Next: Mend it.",
    ]
    assert found["finding"] == cleared["finding"] and found["id"] != cleared["id"]
    assert not site.state.alerts.unsent and SECRET.encode() not in b"".join(site.entries)


def test_a_small_cost_is_no_news_until_it_grows():
    site = NotifyingSite()
    site.find(("slow_rank", 3, 0.04), seconds=10)
    assert not site.inbox.alerts
    site._ids = {SLOW: "slow_rank-1"}
    site.find(SLOW)
    assert [alert["finding"].id for alert in site.inbox.alerts] == ["slow_rank-1"]


def test_a_hang_whose_culprit_goes_from_line_to_line_is_one_hang():
    site = NotifyingSite()
    for line in range(1, 20):
        site.find(("hang", 3, 1.0), seconds=1, line=line)
    assert site.inbox.events == ["finding"]


def test_a_burst_is_one_alert_and_only_the_last_to_clear_closes_its_incident():
    site = NotifyingSite(nodes=4)
    burst = [("slow_rank", rank, 0.1 + rank / 100) for rank in range(8)]
    site.find(*burst)
    site.find(burst[0], seconds=10)
    site.find(seconds=10)
    found, most, last = site.inbox.alerts
    assert found["finding"].ranks == (7,) and "And 3 more." in found["text"]
    assert [len(each["findings"]) for each in (found, most, last)] == [8, 7, 1]
    assert found["hosts"] == ("n0", "n1", "n2", "n3")
    assert (most["topics"], last["topics"]) == ((), ("slow_rank",))


def test_a_finding_that_flaps_does_not_flood_and_is_cleared_in_the_end():
    site = NotifyingSite(nodes=1)
    for _ in range(40):
        site.find(("slow_rank", 1, 0.3), seconds=10)
        site.find(seconds=10)
    assert site.inbox.events == ["finding", "cleared", "finding"]
    site.wait(30)
    assert site.inbox.events[3:] == ["cleared"]


def test_ever_new_culprits_do_not_flood_nor_hold_up_another_kind():
    site = NotifyingSite()
    for rank in range(60):
        site.find(("slow_rank", rank, 0.3), seconds=5)
    assert site.inbox.events.count("finding") == 6
    site.find(("slow_rank", 60, 0.3), ("bad_numbers", 0, None))
    assert site.inbox.alerts[-1]["finding"].kind == "bad_numbers"


def test_a_crash_loop_is_merged_and_no_restart_is_left_out():
    site = NotifyingSite(max_restarts=30)
    for _ in range(30):
        site.crash()
    site.crash(10)
    *restarts, failed = site.inbox.alerts
    told = [each.generation for alert in restarts for each in reversed(alert["restarts"])]
    assert told == list(range(1, 31)) and len(restarts) <= 6
    assert failed["event"] == "failed" and "Culprit: rank 3 on n1" in failed["text"]
    assert "ValueError: no" in failed["text"] and "--max-restarts=30" in failed["text"]


@pytest.mark.parametrize(("seconds", "lost"), [(20, [7]), (90, [None, 7])])
def test_a_restart_waits_a_while_for_its_cost_and_else_is_told_again(seconds, lost):
    site = NotifyingSite(max_restarts=1)
    site.processes()[0].say(Resumed(0, 0, "fresh"))
    site.crash(seconds)
    site.processes()[0].say(Resumed(1, 10, "checkpoint", reached=17))
    site.wait(10)
    assert [alert["restart"].steps_lost for alert in site.inbox.alerts] == lost
    assert len({alert["id"] for alert in site.inbox.alerts}) == len(lost)
    assert "lost 7 steps" in site.inbox.alerts[-1]["text"]


def test_a_restart_alone_does_not_clear_a_slow_rank():
    site = NotifyingSite(max_restarts=1)
    site.find(SLOW)
    site.crash(0)
    site.find(seconds=15)
    site.find(SLOW, seconds=40)
    assert site.inbox.events == ["finding", "restart"]


def test_verdicts_against_hosts_are_told_and_others_are_not():
    site = NotifyingSite()
    for host, verdict in enumerate(["passed_preflight", *["failed_preflight"] * 2, "evicted"]):
        with site.job.decision:
            site.job.record("member", f"about n{host}", hosts=(f"n{host}",), verdict=verdict)
    site.wait(5)
    site.replace_collector()
    site.wait(5)
    told = [(alert["finding"].kind, alert["hosts"]) for alert in site.inbox.alerts]
    assert told == [("failed_preflight", ("n1", "n2")), ("evicted", ("n3",))]


def test_the_last_host_to_be_given_back_closes_the_incident_of_the_evictions():
    site = NotifyingSite()
    for batch in [
        [("evicted", "n0"), ("evicted", "n1")],
        [("given_back", "n0")],
        [("given_back", "n1"), ("evicted", "n2"), ("given_back", "n2")],
    ]:
        for verdict, host in batch:
            with site.job.decision:
                site.job.record("member", "why", hosts=(host,), verdict=verdict)
        site.wait(8)
        site.replace_collector()
    opens, closes = ("finding", ("evicted",)), ("cleared", ("evicted",))
    told = [(alert["event"], alert["topics"]) for alert in site.inbox.alerts]
    assert told == [opens, ("cleared", ()), closes, opens, closes]


def test_no_alert_has_a_rank_s_last_lines():
    site = NotifyingSite(max_restarts=1)
    for _ in range(2):
        site.processes()[-1].exit(1, last_lines=("password=hunter2",))
        site.wait(10)
    assert "hunter2" in repr(site.state.restarts.history)
    assert site.inbox.events == ["restart", "failed"] and "hunter2" not in repr(site.inbox.alerts)


def test_the_next_collector_repeats_nothing_and_sends_what_was_left():
    site = NotifyingSite([URL, OTHER])
    site.inboxes[OTHER].failure = DOWN
    site.find(SLOW, seconds=10)
    site.replace_collector()
    site.inboxes[OTHER].failure = None
    site.find(SLOW, seconds=10)
    site.find(seconds=10)
    assert site.inbox.events == site.inboxes[OTHER].events == ["finding", "cleared"]


def test_an_alert_in_flight_when_the_collector_is_lost_comes_again_under_its_id():
    site = NotifyingSite()
    site.inbox.answers = False
    site.find(SLOW, seconds=5)
    site.replace_collector()
    site.find(SLOW, seconds=5)
    first, again = site.inbox.alerts
    assert first == again


def test_a_receiver_that_is_down_is_tried_ever_less_often_and_the_user_is_told():
    site = NotifyingSite([URL, OTHER])
    site.inbox.failure = DOWN
    site.find(SLOW, seconds=200)
    assert site.inboxes[OTHER].events == ["finding"] and 5 < len(site.inbox.tried_at) < 10
    site.inbox.failure = None
    site.wait(62)
    assert site.inbox.events == ["finding"]
    assert site.warnings() == [
        "alerts do not reach https://a.invalid/... (Connection refused); "
        "each is tried for 1 h 00 min",
        "alerts reach https://a.invalid/... again",
    ]


def test_a_pause_that_is_asked_for_is_kept():
    site = NotifyingSite()
    site.inbox.failure = Failure("HTTP 429", retry_after=40)
    site.find(SLOW, seconds=60)
    first, second = site.inbox.tried_at
    assert second - first >= 40


def test_a_lasting_refusal_is_said_once_and_no_alert_is_tried_twice():
    site = NotifyingSite()
    site.inbox.failure = Failure("HTTP 404", is_lasting=True)
    site.find(SLOW, seconds=10)
    site.find(seconds=30)
    assert len(site.inbox.tried_at) == 2
    assert site.warnings() == [
        "alerts to https://a.invalid/... are lost (HTTP 404); check that URL"
    ]


def test_the_oldest_alerts_give_way_and_that_is_said():
    site = NotifyingSite()
    site.inbox.failure = DOWN
    site.find(*((f"kind{n}", 0, None) for n in range(limits.UNSENT_ALERTS + 5)), seconds=10)
    assert len(site.state.alerts.unsent) == limits.UNSENT_ALERTS
    assert "gave up on alerts" in site.warnings()[0]


def end_of(site):
    """The seconds from the workers' exits until the launchers know that they may exit too."""
    for process in site.processes():
        process.finish()
    site.wait(0)
    began = site.now
    while not all(node.supervisor.is_done for node in site.nodes):
        site.wait(1)
        assert site.now - began < 10
    return site.now - began


def test_launchers_exit_only_when_the_end_is_out_even_behind_an_unanswered_alert():
    site = NotifyingSite()
    site.inbox.answers = False
    site.find(SLOW)
    assert end_of(site) == 2 and site.notifier.is_busy
    site.wait(1)
    assert site.inbox.events == ["finding", "finished"]
    assert "2 alerts may not have reached https://a.invalid/..." in site.warnings()[0]
    site.wait(45)
    assert not site.notifier.is_busy and "given up" in site.warnings()[1]


@pytest.mark.parametrize(
    "broken", [(News, "tell"), (Delivery, "advance"), (_JobAlerts, "hurry_at_the_end")]
)
def test_a_bug_in_alerts_keeps_neither_the_job_nor_its_collector_from_ending(monkeypatch, broken):
    site = NotifyingSite()
    site.core.guard = lambda: suppress(ZeroDivisionError)
    site.inbox.answers = False
    site.find(SLOW)
    monkeypatch.setattr(*broken, lambda *_: 1 / 0)
    assert end_of(site) <= 3
    site.wait(46)
    assert not site.notifier.is_busy


def test_a_bug_in_one_delivery_holds_up_no_other():
    site = NotifyingSite([URL, OTHER])
    site.core.guard = lambda: suppress(ZeroDivisionError)
    site.inbox.send = MethodType(lambda *_: 1 / 0, site.inbox)
    site.find(SLOW, seconds=5)
    assert site.inboxes[OTHER].events == ["finding"]


def test_a_standalone_collector_holds_up_no_job_and_sends_once_to_a_url_that_both_gave():
    site = NotifyingSite([URL], own_urls=[URL, OTHER])
    site.inbox.failure = DOWN
    assert end_of(site) == 0
    site.wait(20)
    site.inbox.failure = None
    site.wait(30)
    assert site.inbox.events == site.inboxes[OTHER].events == ["finished"]


def test_a_job_that_falls_silent_has_failed():
    site = NotifyingSite()
    for node in site.nodes:
        node.partition()
    site.wait(130)
    [alert] = site.inbox.alerts
    assert alert["event"] == "failed" and "nothing was heard" in alert["text"]
    assert not site.notifier.is_busy


def test_a_scheduler_s_stop_is_told_while_workers_are_still_saving():
    site = NotifyingSite()
    for node in site.nodes:
        node.begin_leaving()
    site.wait(8)
    assert site.inbox.events == ["failed"] and "SIGTERM" in site.inbox.alerts[0]["text"]
    for node in site.nodes:
        node.leave()
    site.wait(8)
    assert site.inbox.events == ["failed"]


class PreflightSite(NotifyingSite, test_preflight.Site):
    pass


@pytest.mark.parametrize("spares", [0, 1])
def test_a_host_that_the_preflight_leaves_out_without_blame_is_told_of_with_its_fix(spares):
    site = PreflightSite(checks={"n1": HostChecked("gloo: eht0", "name one")}, spares=spares)
    site.start().wait(5)
    assert site.inbox.events == ["finding", *["failed"] * (not spares)]
    for alert in site.inbox.alerts:
        assert alert["hosts"] == ("n1",) and "\nNext: To use n1, name one." in alert["text"]
        assert "Also: To use" not in alert["text"]


def test_a_wrong_sum_that_blames_nobody_is_told_of():
    site = PreflightSite(rate=lambda *_: test_preflight.WRONG)
    site.start().wait(5)
    [alert] = site.inbox.alerts
    assert alert["hosts"] == ("n0", "n1") and "may corrupt training" in alert["text"]


def test_an_exception_s_alerts_have_its_line_and_warn_when_no_restart_is_left():
    site, line = NotifyingSite(max_restarts=2), Location("train.py", 7, "main")
    for _ in range(3):
        site.processes()[-1].exit(1, summary="ValueError: no", location=line)
        site.wait(10)
    first, last, end = texts = [alert["text"] for alert in site.inbox.alerts]
    assert all("\nLine: train.py:7 (main)\n" in text for text in texts)
    assert "starts again from whatever it loads itself" in first
    assert ["the next fault ends the job" in text for text in (first, last, end)] == [0, 1, 0]


def test_two_urls_on_one_host_are_told_apart_by_number():
    site = NotifyingSite(urls=())
    site.inboxes[OTHER].label, site.inboxes[OTHER].failure = site.inbox.label, DOWN
    site.notifier.add_urls(site.job, [URL, OTHER])
    site.find(SLOW, seconds=20)
    [warning] = site.warnings()
    assert "https://a.invalid/... #2 (Connection refused)" in warning
