"""What a job's alerts have said, and how far each receiver has got. It holds no URL.

It is decided state, so that the next collector neither repeats an alert nor drops one.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

from nvres.wire import limits
from nvres.wire.views import Finding, Restart
from nvres_collector.control.changes import Part

AlertEvent = Literal["finding", "cleared", "restart", "failed", "finished"]
_KEPT_FINDINGS = 256
_KEPT_TIMES = 16


class Alert(Struct, frozen=True, omit_defaults=True):
    id: str
    """The same on each try, and from each collector."""
    event: AlertEvent
    time: float
    title: str
    lines: tuple[str, ...]
    """Neither they nor the title can be taken for markup."""
    hosts: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    restarts: tuple[Restart, ...] = ()
    topics: tuple[str, ...] = ()
    """The incidents that it opens in a paging service, or that it closes if it is good news."""

    @property
    def is_good_news(self) -> bool:
        return self.event in ("cleared", "finished")


class ToldFinding(Struct, frozen=True, omit_defaults=True):
    finding: Finding
    hosts: tuple[str, ...]
    time: float
    returns: int = 0
    """How often it has come back soon after it was cleared."""
    cleared_at: float | None = None


class AlertLog(Part, frozen=True):
    count: int = 0
    unsent: dict[int, Alert] = field(default_factory=dict)
    """By number, the latest that some receiver lacks."""
    done: dict[str, int] = field(default_factory=dict)
    """By a keyed hash of each URL, the last alert that was delivered there or given up."""
    findings: dict[str, ToldFinding] = field(default_factory=dict)
    times: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """By topic, when its latest alerts were made."""
    restarts: int = 0
    owes_outcome: bool = False
    """The last of `restarts` was told of before it was known how it went."""
    event: int = 0
    """The last event with a verdict on hosts that was told of."""
    evicted: tuple[str, ...] = ()
    """The hosts that were told of as evicted, and not yet as given back."""
    end: Literal["failed", "finished"] | None = None

    def add_receiver(self, receiver: str) -> None:
        if receiver not in self.done:
            self._put("done", receiver, self.count)

    def add(self, alert: Alert) -> None:
        self._change(count=self.count + 1)
        self._put("unsent", self.count, alert)
        if self.count - limits.UNSENT_ALERTS in self.unsent:
            self._put("unsent", self.count - limits.UNSENT_ALERTS, None)
        for topic in () if alert.is_good_news else alert.topics:
            self._put("times", topic, (*self.times.get(topic, ()), alert.time)[-_KEPT_TIMES:])

    def note_done(self, receiver: str, number: int) -> None:
        self._put("done", receiver, number)
        all_have = min(self.done.values())
        for sent in [each for each in self.unsent if each <= all_have]:
            self._put("unsent", sent, None)

    def note_finding(self, key: str, told: ToldFinding) -> None:
        self._put("findings", key, told)
        if len(self.findings) > _KEPT_FINDINGS:
            cleared = {k: at for k, each in self.findings.items() if (at := each.cleared_at)}
            if cleared:
                self._put("findings", min(cleared, key=cleared.__getitem__), None)

    def note_restarts(self, number: int, *, owes_outcome: bool) -> None:
        self._change(restarts=number, owes_outcome=owes_outcome)

    def note_event(self, number: int) -> None:
        self._change(event=number)

    def note_evicted(self, hosts: Iterable[str]) -> None:
        self._change(evicted=tuple(sorted(hosts)))

    def note_end(self, end: Literal["failed", "finished"]) -> None:
        self._change(end=end)
