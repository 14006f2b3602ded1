"""A job's restarts: the first cause of each, how many are allowed, and the steps that they lose."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from nvres.wire.restarts import Resumed
from nvres.wire.telemetry import StepRange
from nvres.wire.text import name_ranks
from nvres.wire.views import BLAMELESS_CAUSES, Cause, Finding, Restart, RestartTimings
from nvres_collector.control.changes import Part
from nvres_collector.control.members import Member

_KEPT_RESTARTS = 200
_MOST_HOSTS = 16
_PAUSES_BEFORE_REPEATS = (0.0, 0.0, 0.5, 1.0, 2.0)
"""A fault that comes straight back may be a file server's bad moment."""


class Trouble(Struct):
    """A reason to restart."""

    cause: Cause
    detail: str
    members: Sequence[Member] = ()
    traceback: str = ""
    signature: str = ""
    """Equal for the same fault at the same point of training."""
    secondary: bool = False
    """A collective's error, which most likely only echoes another rank's fault."""
    age: float = 0
    asked_by: str | None = None
    doubtful: bool = False
    """An abort inside a collective, or a cause that was only inferred. A plain one outweighs it."""
    finding: Finding | None = None
    blames_host: bool = True
    is_host_silent: bool = False


class Recovery(Struct, frozen=True, omit_defaults=True):
    """A fault or an order, from when it is noticed until the job runs again or has ended."""

    record: Restart
    noticed: float
    begun: bool = False
    """It has started a generation, and `record` is the last of the job's restarts."""
    signature: str = ""
    judged: bool = False
    """It has been compared with the faults before it."""
    secondary: bool = False
    """The cause so far is a collective's error, and yields to any other."""
    doubtful: bool = False
    inquired: bool = False
    """The ranks' evidence has been searched for a cause behind a secondary or doubtful one."""
    peer_died: bool = False
    charged: bool = False
    """--max-restarts has nothing more to count for it."""
    spares_cleared: bool = False
    """It came before the first step after an eviction, and has been traced to other nodes."""
    not_before: float = 0
    exit_code: int | None = None
    """Of a worker that reported the cause itself, and then exited."""
    gaps_checked: int = 0
    """The serial at which all had last been done that can be for the ranks that are out."""

    @property
    def is_fault(self) -> bool:
        return self.record.cause not in BLAMELESS_CAUSES

    @property
    def needs_inquiry(self) -> bool:
        return (self.secondary or self.doubtful) and not self.inquired


def _weight(cause: Trouble | Recovery) -> int:
    return 0 if cause.secondary else 1 if cause.doubtful else 2


class Restarts(Part, frozen=True):
    """The restart under way and the latest ones. The first cause stands, in any order of news."""

    count: int = 0
    by_number: dict[int, Restart] = field(default_factory=dict)
    recovery: Recovery | None = None
    also_blamed: dict[int, str] = field(default_factory=dict)
    """The hosts of ranks that share the cause, and are not yet in its record."""

    @property
    def history(self) -> list[Restart]:
        return [self.by_number[number] for number in sorted(self.by_number)]

    @property
    def last(self) -> Restart | None:
        return self.by_number.get(self.count)

    @property
    def under_way(self) -> bool:
        return self.recovery is not None and self.recovery.begun

    def notice(self, trouble: Trouble, generation: int, step: int | None, now: float) -> None:
        """For a job that had no trouble. `generation` is the one that a restart would start."""
        record = Restart(
            generation=generation,
            time=now - trouble.age,
            phases=RestartTimings(detect=trouble.age),
            step=step,
            **_facts(trouble),
        )
        recovery = Recovery(
            _with_death_in_words(record),
            now,
            signature=trouble.signature,
            secondary=trouble.secondary,
            doubtful=trouble.doubtful,
        )
        self._change(recovery=recovery, also_blamed={})

    def blame(self, trouble: Trouble) -> None:
        """Takes a further trouble as the cause, adds its ranks to the cause, or ignores it."""
        assert self.recovery is not None
        record = self.recovery.record
        if _weight(trouble) > _weight(self.recovery) and trouble.cause != "operator":
            self.replace_cause(trouble)
        elif (record.cause, record.detail) == (trouble.cause, trouble.detail):
            for member in trouble.members:
                self._put("also_blamed", member.label, member.host)

    def replace_cause(self, trouble: Trouble) -> None:
        self.amend(**_facts(trouble))
        self.note(secondary=False, doubtful=trouble.doubtful, signature=trouble.signature)
        self._change(also_blamed={})

    def merge_blame(self) -> None:
        """Runs once for a batch of messages, since thousands of ranks may fail alike."""
        if others := self.also_blamed:
            self._change(also_blamed={})
            if self.recovery:
                record = self.recovery.record
                hosts = sorted({*record.hosts, *others.values()})[:_MOST_HOSTS]
                self.amend(ranks=tuple(sorted({*record.ranks, *others})), hosts=tuple(hosts))

    def blame_last(self, now: float) -> None:
        """Makes the cause of the last restart that of the job's end."""
        self._change(recovery=self.last and Recovery(self.last, now))

    def begin(self, generation: int) -> Recovery:
        self._change(count=self.count + 1)
        self.note(begun=True)
        self.amend(generation=generation)
        if self.count - _KEPT_RESTARTS in self.by_number:
            self._put("by_number", self.count - _KEPT_RESTARTS, None)
        assert self.recovery is not None
        return self.recovery

    def note(self, **fields: Any) -> None:
        """Changes the recovery, if there is one."""
        if self.recovery:
            self._change(recovery=replace(self.recovery, **fields))

    def amend(self, **fields: Any) -> None:
        """Changes the recovery's record, and its copy among the restarts."""
        if self.recovery:
            self.note(record=_with_death_in_words(replace(self.recovery.record, **fields)))
            if self.recovery.begun and self.recovery.record != self.last:
                self._put("by_number", self.count, self.recovery.record)

    def amend_past(self, number: int, **fields: Any) -> Restart:
        self._put("by_number", number, replace(self.by_number[number], **fields))
        return self.by_number[number]

    def finish(self) -> None:
        self._change(recovery=None)


def _facts(trouble: Trouble) -> dict[str, Any]:
    return {
        "cause": trouble.cause,
        "ranks": tuple(sorted(member.label for member in trouble.members)),
        "hosts": tuple(sorted({member.host for member in trouble.members}))[:_MOST_HOSTS],
        "detail": trouble.detail,
        "traceback": trouble.traceback,
        "asked_by": trouble.asked_by,
        "finding": trouble.finding,
        "blames_host": trouble.blames_host,
    }


def _with_death_in_words(record: Restart) -> Restart:
    """Ranks that die alike join the record one by one, and its finding has to follow."""
    if (finding := record.finding) is None or finding.kind != "death":
        return record
    summary = in_words(record) + (f", at {finding.location}" if finding.location else "")
    ranks = () if finding.reason == "collective" else record.ranks
    return replace(record, finding=replace(finding, ranks=ranks, summary=summary))


def _is_summary(record: Restart) -> bool:
    return record.finding is not None and record.finding.summary == record.detail


def in_words(record: Restart) -> str:
    if record.cause == "operator":
        return f"asked by {record.asked_by}" + (f": {record.detail}" if record.detail else "")
    if not record.ranks or (record.cause == "hang" and _is_summary(record)):
        return record.detail
    return f"{name_ranks(record.ranks)} on {', '.join(record.hosts)}: {record.detail}"


class Budget(Part, frozen=True):
    """What counts against --max-restarts, and against a Wrapper's `max_repeated_faults`."""

    allowed: int = 0
    used: int = 0
    last_signature: str = ""
    repeats: int = 0

    @property
    def is_spent(self) -> bool:
        return self.used >= self.allowed

    @property
    def why_spent(self) -> str:
        return f"new processes are needed, and --max-restarts={self.allowed} allows no more"

    def in_words(self) -> str:
        return f" ({self.used} of {self.allowed} restarts used)" if self.used else ""

    def spend(self) -> None:
        self._change(used=self.used + 1)

    def count_fault(self, signature: str, *, has_moved_on: bool) -> float:
        """Returns how many seconds after the fault the job may run again."""
        is_repeat = bool(signature) and signature == self.last_signature and not has_moved_on
        self._change(repeats=self.repeats + 1 if is_repeat else 0, last_signature=signature)
        return _PAUSES_BEFORE_REPEATS[min(self.repeats, len(_PAUSES_BEFORE_REPEATS) - 1)]


class Trained(Struct, frozen=True, omit_defaults=True):
    """The training of one generation, in the job's own step numbers."""

    generation: int
    start: int
    """The last step that it took over."""
    heard: int
    """The furthest step of any pulse, as of the last restart."""
    final: int | None = None
    """The furthest step of the ranks that have stopped for a restart."""
    report: Resumed | None = None
    why_unsaved: str = ""
    """Why the checkpoint for an operator, or for --keep-progress, was not saved."""


class LostSteps(Part, frozen=True):
    """What each restart cost: how far training had got before it, and where it went on from.

    A method that finds steps to be lost returns their restart, so that the user can be told.
    """

    total: int | None = None
    """None until the job turns out to number its steps."""
    trained: Trained | None = None
    """Of the last generation that is known to have got as far as training."""
    had_no_steps: bool = False
    """A rank stopped before the job's first numbered step."""

    def is_pending(self, last: Restart | None) -> bool:
        """Whether the job is sure to say where it goes on from after that restart, and has not."""
        if last is None or self.total is None:
            return False
        return self.trained is None or self.trained.generation < last.generation

    def expect_reports(self) -> None:
        self._change(total=self.total or 0)

    def note_unsaved(self, why: str) -> None:
        self._amend(why_unsaved=why)

    def hear(self, steps: StepRange) -> bool:
        """Notes how far training has got. False if the steps are of another generation."""
        trained = self.trained
        if trained is None or steps.generation != trained.generation:
            return False
        if steps.last is not None and steps.last > self._heard.get(steps.generation, trained.heard):
            self._heard[steps.generation] = steps.last
        return True

    def keep_heard(self) -> None:
        """Pulses raise the step too often to journal it, so that is done only in a restart."""
        if self.trained and self.trained.generation in self._heard:
            self._amend(heard=self._heard[self.trained.generation])

    def on_resumed(
        self, resumed: Resumed, restarts: Restarts, *, knows_all: bool
    ) -> Restart | None:
        """`knows_all` unless earlier reports may have been lost with a journal."""
        before, costly = self.trained, None
        if before is None or resumed.generation > before.generation:
            costly = self._begin(resumed, *self._reached_before(resumed, knows_all), restarts)
        elif resumed.generation < before.generation or resumed == before.report:
            return None
        elif resumed.reached is not None and resumed.reached > resumed.step:
            # A script with several loops restores each in turn, and any may be the one that lost.
            costly = self._book(resumed, resumed.reached, True, restarts)
        self._start_at(resumed, report=resumed)
        return costly

    def on_steps(
        self, member: Member, steps: StepRange, restarts: Restarts, *, is_last: bool
    ) -> Restart | None:
        """`is_last` if the rank will take no further step in that generation."""
        costly = None
        if steps.first is None or steps.last is None:
            if is_last:
                self._on_no_steps(member, steps.generation)
            return None
        if self.trained is None or steps.generation > self.trained.generation:
            if member.capabilities.reports_resume and not is_last:
                return None  # Rank 0's report is on its way, and has the reason.
            costly = self._begin_from_numbers(steps.generation, steps.first, restarts)
        if self.hear(steps) and self.trained and restarts.recovery:
            self.keep_heard()
            if is_last:
                self._amend(final=max(self.trained.final or 0, steps.last))
        return costly

    def _on_no_steps(self, member: Member, generation: int) -> None:
        """Only a rank that numbers all of its steps can vouch that there were none."""
        if (trained := self.trained) is None:
            self._change(had_no_steps=True)
        elif generation == trained.generation and member.capabilities.reports_resume:
            self._amend(final=max(trained.final or 0, trained.start))

    def _begin_from_numbers(
        self, generation: int, first: int, restarts: Restarts
    ) -> Restart | None:
        """For a script that resumes by itself. Its first step may be number 0, which follows -1."""
        reason = "the script's own step numbers went back"
        resumed = Resumed(generation, first - 1, "", reason=reason)
        if before := self.trained:
            costly = self._begin(resumed, self._reached(before), before.final is not None, restarts)
        else:
            costly = self._begin(resumed, first - 1 if self.had_no_steps else None, True, restarts)
        self._start_at(resumed)
        return costly

    def _reached_before(self, resumed: Resumed, knows_all: bool) -> tuple[int | None, bool]:
        """The furthest step before a restart, and whether that is more than a lower bound."""
        before, reached = self.trained, resumed.reached
        if before is None:  # With no earlier report, there was no training to lose.
            return (resumed.step if reached is None and knows_all else reached), True
        known, is_exact = self._reached(before), before.final is not None
        if reached is None:
            # A script may save a step before it numbers it. Any further, and this is another loop.
            is_comparable = not is_exact or resumed.step <= known + 1
            return (known if is_comparable else None), is_exact
        if before.report and before.report.reached == reached and known == before.start:
            return before.start, True  # A rank that was cut short still tells of the last loss.
        if resumed.generation > before.generation + 1 and is_exact:
            return max(reached, known), True  # Ranks may have gone back without a report.
        return reached, True

    def _begin(
        self, resumed: Resumed, reached: int | None, is_exact: bool, restarts: Restarts
    ) -> Restart | None:
        before = self.trained
        self.expect_reports()
        if before and before.why_unsaved:
            resumed = replace(resumed, reason=before.why_unsaved)
        if reached is not None:
            # Restarts that were cut short by the next one lost nothing of their own.
            for number, restart in list(restarts.by_number.items()):
                if (before.generation if before else 0) < restart.generation < resumed.generation:
                    restarts.amend_past(number, steps_lost=0)
        is_known = before or reached is not None
        return self._book(resumed, reached, is_exact, restarts) if is_known else None

    def _book(
        self, resumed: Resumed, reached: int | None, is_exact: bool, restarts: Restarts
    ) -> Restart | None:
        by_number = restarts.by_number
        number = next((n for n in by_number if by_number[n].generation == resumed.generation), None)
        # A first start is no restart, and nor is a second call of a Wrapper.
        if number is None or (restart := by_number[number]).steps_lost:
            return None
        lost = None if reached is None else max(0, reached - resumed.step)
        if not (lost or is_exact):
            lost = None
        restart = restarts.amend_past(
            number,
            step=restart.step if lost is None else max(reached or 0, 0),
            steps_lost=lost,
            steps_lost_is_lower_bound=lost is not None and not is_exact,
            resumed_step=max(resumed.step, 0),
            resumed_from=resumed.source or None,
            why_lost=(resumed.reason or _usual_reason(restart, resumed)) if lost else "",
        )
        self._change(total=(self.total or 0) + (lost or 0))
        return None if lost == 0 else restart

    def _start_at(self, resumed: Resumed, report: Resumed | None = None) -> None:
        self._change(trained=Trained(resumed.generation, resumed.step, resumed.step, report=report))
        for generation in list(self._heard):
            self._log.put(self._heard, None, generation, None)

    def _reached(self, trained: Trained) -> int:
        heard = self._heard.get(trained.generation, trained.heard)
        return heard if trained.final is None else trained.final

    def _amend(self, **fields: Any) -> None:
        if self.trained:
            self._change(trained=replace(self.trained, **fields))

    @cached_property
    def _heard(self) -> dict[int, int]:
        """The furthest step of any pulse, by generation."""
        return {}


def _usual_reason(restart: Restart, resumed: Resumed) -> str:
    anew = restart.how == "all_processes" or resumed.reached is None
    reason = "all processes were started anew" if anew else "no rank had a later state"
    return f"{reason}, and there was no checkpoint" if resumed.source == "fresh" else reason
