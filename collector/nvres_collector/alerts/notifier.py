"""The alerts of all jobs on one collector. Their URLs are here, in memory, and nowhere else."""

import hashlib
import hmac
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from nvres.wire import limits
from nvres.wire.failover import StartCall
from nvres.wire.text import duration
from nvres_collector.alerts.delivery import Delivery, Receiver
from nvres_collector.alerts.masks import UrlMasks
from nvres_collector.alerts.news import News
from nvres_collector.control.collector import Collector
from nvres_collector.control.job import Job
from nvres_collector.control.state import Action, SaveState, Send
from nvres_collector.control.status import Conclusions

_HOLDING_SECONDS = 2.0
_LINGERING_SECONDS = 45.0
"""An ended run is still journalled this long, so its timeline can say what was lost."""
_SECONDS_OVERDUE = 1.0
"""Both waits end by a decision that warns the user. Should that fail, they end this much later."""
_log = logging.getLogger("nvres")


class Notifier:
    def __init__(
        self,
        core: Collector,
        open_receiver: Callable[[str], Receiver],
        start: StartCall,
        secret: bytes,
        own_urls: Sequence[str] | None = None,
    ) -> None:
        """A standalone collector has `own_urls`, even if none. They get the alerts of every job."""
        self._core, self._open, self._start, self._secret = core, open_receiver, start, secret
        self._own_urls, self._outlives_jobs = own_urls or (), own_urls is not None
        self._jobs: dict[str, _JobAlerts] = {}
        """By run. One stays after control has forgotten it, until all is delivered."""
        self.masks = UrlMasks({})

    @property
    def is_busy(self) -> bool:
        """Whether a job's own collector has to stay, although its jobs have ended."""
        jobs = () if self._outlives_jobs else self._jobs.values()
        return any(each.is_holding or each.is_lingering for each in jobs)

    def add_urls(self, job: Job, urls: Iterable[str]) -> None:
        alerts = self._alerts_of(job)
        for url in urls:
            if url in alerts.deliveries:
                continue
            if len(alerts.deliveries) >= limits.ALERT_URLS + len(self._own_urls):
                alerts.refuse_more()
                return
            # A plain hash would let a reader of the journal guess a mail password.
            id = hmac.digest(self._secret, url.encode(), hashlib.sha256).hex()[:16]
            with job.decision:
                job.state.alerts.add_receiver(id)
            alerts.deliveries[url] = Delivery(job, id, self._open(url), self._start, alerts.warn)
            alerts.number_alike(alerts.deliveries[url].receiver.label)
            self._renew_masks()

    def note_findings(self, conclusions: Conclusions) -> None:
        if alerts := self._jobs.get(conclusions.run):
            alerts.news.findings = conclusions.open_findings.findings

    def tick(self, now: float) -> None:
        """Only while this collector is sure to be the job's."""
        for run, each in self._core.runs.items():
            if self._own_urls or run in self._jobs:
                with self._core.guard():
                    self._alerts_of(each.job)
        for run, alerts in list(self._jobs.items()):
            alerts.job.clock.set(now)
            is_forgotten = run not in self._core.runs
            self._decide(alerts, alerts.news.tell)
            saved = alerts.job.state.alerts.count if is_forgotten else alerts.saved
            for delivery in alerts.deliveries.values():
                self._decide(alerts, partial(delivery.advance, saved))
            if not self._outlives_jobs:
                self._decide(alerts, alerts.hurry_at_the_end)
            if is_forgotten and not alerts.is_behind:
                del self._jobs[run]
                self._renew_masks()

    def release(self, actions: list[Action]) -> list[Action]:
        """Takes the actions that are about to be journalled. Holds back the word of a job's end.

        A launcher exits on that word, and a scheduler then kills the job's own collector.
        """
        if not self._jobs:
            return actions
        for action in actions:
            if type(action) is SaveState and (alerts := self._jobs.get(action.state.run)):
                alerts.saved = action.state.alerts.count
        for alerts in () if self._outlives_jobs else self._jobs.values():
            if alerts.is_holding:
                actions = [each for each in actions if not self._holds(alerts, each)]
            elif alerts.held:
                actions, alerts.held = [*actions, *alerts.held], []
        return actions

    def close(self) -> None:
        for alerts in self._jobs.values():
            with self._core.guard(), alerts.job.decision:
                for delivery in () if alerts.is_given_up else alerts.deliveries.values():
                    delivery.warn_if_behind("the collector is stopping")

    def _decide(self, alerts: "_JobAlerts", step: Callable[[], None]) -> None:
        """A step that raises keeps no other from being taken."""
        with self._core.guard(), alerts.job.decision:
            step()

    def _holds(self, alerts: "_JobAlerts", action: Action) -> bool:
        peers = action.peers if type(action) is Send else ()
        if peers and self._core.job_of(peers[0]) is alerts.job:
            alerts.held.append(action)
            return True
        return False

    def _alerts_of(self, job: Job) -> "_JobAlerts":
        """Control makes a new `Job` of a run that wakes up, or whose journal has a gap."""
        known = self._jobs.get(job.state.run)
        if known is None or known.job is not job:
            self._jobs[job.state.run] = _JobAlerts(job)
            self.add_urls(job, known.deliveries if known else self._own_urls)
        return self._jobs[job.state.run]

    def _renew_masks(self) -> None:
        known = (item for each in self._jobs.values() for item in each.deliveries.items())
        self.masks = UrlMasks({url: delivery.receiver.label for url, delivery in known})


class _JobAlerts:
    def __init__(self, job: Job) -> None:
        self.job, self.news = job, News(job)
        self.deliveries: dict[str, Delivery] = {}
        """By URL."""
        self.saved = job.state.alerts.count
        self.held: list[Action] = []
        self.is_given_up = self._is_released = self._has_too_many = False

    @property
    def is_behind(self) -> bool:
        return any(delivery.is_behind for delivery in self.deliveries.values())

    @property
    def is_holding(self) -> bool:
        is_ending = self.job.phase.is_final and not self._is_released
        return is_ending and not self._is_overdue(_HOLDING_SECONDS)

    @property
    def is_lingering(self) -> bool:
        return self.is_behind and not (self.is_given_up or self._is_overdue(_LINGERING_SECONDS))

    def _is_overdue(self, seconds: float) -> bool:
        return self.job.phase.is_final and self.job.seconds_in_phase >= seconds + _SECONDS_OVERDUE

    def hurry_at_the_end(self) -> None:
        """It tells of what is unsent before the launcher exits, and before this collector does."""
        job, deliveries = self.job, self.deliveries.values()
        if job.phase.is_final and not self._is_released:
            for delivery in deliveries:
                if delivery.is_down or job.seconds_in_phase >= _HOLDING_SECONDS / 2:
                    delivery.send_newest_now(self.saved)
            is_worth_waiting = any(each.is_worth_waiting for each in deliveries)
            if not is_worth_waiting or job.seconds_in_phase >= _HOLDING_SECONDS:
                self._is_released = True
                sequel = f"the collector tries for {duration(_LINGERING_SECONDS)} more, if it lives"
                for delivery in deliveries:
                    delivery.warn_if_behind(sequel)
        elif job.phase.is_final and job.seconds_in_phase >= _LINGERING_SECONDS:
            for delivery in () if self.is_given_up else deliveries:
                delivery.warn_if_behind("the collector has given up")
            self.is_given_up = True

    def number_alike(self, label: str) -> None:
        """URLs on one host differ only in their secrets, so they are told apart by their order."""
        alike = [each for each in self.deliveries.values() if each.receiver.label == label]
        for number, delivery in enumerate(alike if len(alike) > 1 else (), 1):
            delivery.label = f"{label} #{number}"

    def refuse_more(self) -> None:
        if not self._has_too_many:
            self._has_too_many = True
            with self.job.decision:
                self.warn(f"alerts go only to the first {limits.ALERT_URLS} of the job's URLs")

    def warn(self, text: str) -> None:
        """In the job's output, on its timeline, and in the collector's log."""
        self.job.record("job", text)
        self.job.state.timeline.say(text, self.job.now)
        _log.warning("%s: %s", self.job.state.run, text)
