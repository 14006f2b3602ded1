"""What --preflight has asked of each node, what the node answered, and what was concluded."""

from typing import Any, Literal

from msgspec import Struct, field

from nvres.wire.preflight import CHECK_SECONDS, HostChecked, LinkTested, Probe
from nvres.wire.views import Finding
from nvres_collector.control.changes import Part

Verdict = Literal["passed", "failed", "unknown"]


class Probed(Struct, frozen=True, omit_defaults=True):
    """One node."""

    probe: Probe | None = None
    """What its order asks for."""
    checked: HostChecked | None = None
    partners: tuple[tuple[int, str], ...] = ()
    """Each round that it was in, with the other node."""
    answers: tuple[LinkTested, ...] = ()
    verdict: Verdict | None = None


class Probes(Part, frozen=True):
    by_node: dict[str, Probed] = field(default_factory=dict)
    checking: dict[str, float] = field(default_factory=dict)
    testing: dict[str, float] = field(default_factory=dict)
    """The nodes that have yet to answer, each with when it was asked."""
    unjudged: dict[str, bool] = field(default_factory=dict)
    """As a set. No worker is started on these."""
    began: float | None = None
    """Set while the job's start waits for the tests."""
    first_began: float | None = None
    rounds: int = 0
    earlier_rounds: int = 0
    """Those before the tests began again, for a spare that came late."""
    on_gpus: bool = False
    """All rounds use NCCL or all use gloo, so that their rates can be compared."""
    last_round: int = 0
    """No round comes after this one, unless a node joins."""
    slow_hosts: dict[str, str] = field(default_factory=dict)
    """Why each was left out, by its name, since links cannot be tested once the job trains."""
    finding: Finding | None = None
    """What was found bad, in case the job cannot start without it."""

    def ask_to_check(self, node: str, now: float) -> None:
        self._put("by_node", node, Probed(Probe(CHECK_SECONDS)))
        self._put("checking", node, now)
        self._put("unjudged", node, True)

    def note_checked(self, node: str, checked: HostChecked) -> None:
        self._put("checking", node, None)
        self._put("unjudged", node, True)
        self._update(node, checked=checked)

    def ask_to_test(self, node: str, partner: str, probe: Probe, now: float) -> None:
        self._put("testing", node, now)
        partners = (*self.by_node[node].partners, (self.rounds, partner))
        self._update(node, probe=probe, partners=partners)

    def note_tested(self, node: str, answer: LinkTested) -> None:
        probed = self.by_node[node]
        if answer.number == probed.partners[-1][0]:
            self._put("testing", node, None)
        self._update(node, answers=(*probed.answers, answer))

    def is_ready(self, node: str) -> bool:
        """False if its last round left it without probes. It would only make a partner fail."""
        probed = self.by_node[node]
        last = probed.partners[-1][0] if probed.partners else 0
        answers = (answer for answer in probed.answers if answer.number == last)
        return last <= self.earlier_rounds or any(answer.is_ready for answer in answers)

    def stop_waiting(self, node: str) -> None:
        self._put("checking" if node in self.checking else "testing", node, None)

    def begin(self, now: float) -> None:
        first = now if self.first_began is None else self.first_began
        self._change(began=now, first_began=first, earlier_rounds=self.rounds)

    def begin_round(self, *, on_gpus: bool) -> None:
        self._change(rounds=self.rounds + 1, on_gpus=on_gpus)

    def allow_rounds(self, count: int) -> None:
        self._change(last_round=self.rounds + count)

    def end(self) -> None:
        self._change(began=None)

    def judge(self, node: str, verdict: Verdict) -> None:
        self._put("unjudged", node, None)
        self._update(node, verdict=verdict)

    def note_slow_host(self, host: str, why: str) -> None:
        self._put("slow_hosts", host, why)

    def note_finding(self, finding: Finding) -> None:
        self._change(finding=finding)

    def _update(self, node: str, **fields: Any) -> None:
        self._log.set(self.by_node[node], ("probes", "by_node", node), fields)
