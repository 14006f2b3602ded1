"""Runs the detectors, and gives each finding an id that lasts while it holds."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from msgspec.structs import replace

from nvres.wire.views import Finding
from nvres_collector.analysis.detectors import DETECTORS
from nvres_collector.analysis.evidence import Evidence
from nvres_collector.analysis.stalls import without_echoes
from nvres_collector.control.status import OpenFindings

_URGENT = {"hang": 0, "death": 0, "unhealthy": 1, "bad_numbers": 2, "diverged": 3}
_SECONDS_TO_FIND_AGAIN = 30.0
_SAMPLES_TO_FIND_AGAIN = 64


@dataclass(frozen=True)
class AnalysisHooks:
    """What the server lends to an analysis. By default errors are raised, and nothing pauses."""

    guard: Callable[[], AbstractContextManager[object]] = nullcontext
    """Logs an error in one detector, so that the others still run."""
    pause: Callable[[], None] = lambda: None
    """Called between the stages of an analysis. It serves viewers, and waits out a restart."""


NO_HOOKS = AnalysisHooks()


def detect(evidence: Evidence, hooks: AnalysisHooks = NO_HOOKS) -> tuple[Finding, ...]:
    """The urgent kinds come first, and then the costliest."""
    found: list[Finding] = []
    for detector in DETECTORS.values():
        hooks.pause()
        with hooks.guard():
            found += detector(evidence)
    found = without_echoes(found)
    found.sort(key=lambda each: (_URGENT.get(each.kind, len(_URGENT)), -(each.cost or 0)))
    return tuple(found)


class FindingIds:
    """A finding is the same as an earlier one if it has the same kind, reason and culprits.

    A collector that takes over a run has no evidence at first. The findings that it inherits
    therefore stay open, though unseen, until it has had the time to find them again.
    """

    def __init__(self, inherited: OpenFindings, now: float) -> None:
        self._used = inherited.ids_used
        self._holding: list[Finding] = []
        self._inherited = list(inherited.findings)
        self._began = now

    @property
    def open(self) -> OpenFindings:
        return OpenFindings((*self._holding, *self._inherited), self._used)

    def assign(self, found: Sequence[Finding], now: float, samples: int) -> tuple[Finding, ...]:
        """Takes all findings that hold. `samples` is how many the scorer has had."""
        earlier = self.open.findings
        unchanged = set(map(_wording, found))
        # Only their summaries tell apart two findings of one reason on the same ranks.
        same = {_wording(each): each.id for each in earlier}
        reworded = {_wording(e)[:-1]: e.id for e in earlier if _wording(e) not in unchanged}
        self._holding = []
        for finding in found:
            id = same.pop(_wording(finding), None) or reworded.pop(_wording(finding)[:-1], None)
            if id is None:
                self._used += 1
                id = f"{finding.kind}-{self._used}"
            self._holding.append(replace(finding, id=id))
        ids = {finding.id for finding in self._holding}
        self._inherited = [
            finding
            for finding in self._inherited
            if finding.id not in ids and self._may_be_found_again(finding, now, samples)
        ]
        return tuple(self._holding)

    def _may_be_found_again(self, finding: Finding, now: float, samples: int) -> bool:
        if finding.kind == "hang" and samples:
            return False  # The job has taken steps since.
        needs_samples = finding.kind != "hang" and finding.cost is not None
        is_early = now - self._began < _SECONDS_TO_FIND_AGAIN
        return is_early or (needs_samples and samples < _SAMPLES_TO_FIND_AGAIN)


def _wording(finding: Finding) -> tuple[object, ...]:
    """The same ranks may stall in several places."""
    place = finding.location if finding.kind == "stall" else None
    return finding.kind, finding.reason, finding.ranks, place, finding.summary
