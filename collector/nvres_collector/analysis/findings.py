"""Runs the detectors, and gives each finding an id that lasts while it holds."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from nvres.wire.views import Finding
from nvres_collector.analysis.detectors import DETECTORS
from nvres_collector.analysis.evidence import Evidence
from nvres_collector.control.status import OpenFindings

_SECONDS_TO_FIND_AGAIN = 30.0
_SAMPLES_TO_FIND_AGAIN = 64

Guard = Callable[[], AbstractContextManager[object]]
"""The server's way to log an error in one detector, and go on with the others."""


def detect(evidence: Evidence, guard: Guard = nullcontext) -> tuple[Finding, ...]:
    """A hang comes first, then failed checks, and then the costliest."""
    found: list[Finding] = []
    for detector in DETECTORS.values():
        with guard():
            found += detector(evidence)
    found.sort(key=lambda each: (each.kind != "hang", each.kind != "unhealthy", -(each.cost or 0)))
    return tuple(found)


class FindingIds:
    """A finding is the same as an earlier one if it has the same kind and the same culprits.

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

    def assign(self, found: Iterable[Finding], now: float, samples: int) -> tuple[Finding, ...]:
        """Takes all findings that hold. `samples` is how many the scorer has had."""
        earlier: dict[object, list[Finding]] = defaultdict(list)
        for finding in self.open.findings:
            earlier[finding.kind, finding.ranks].append(finding)
        self._holding = [
            replace(finding, id=self._id_for(finding, earlier[finding.kind, finding.ranks]))
            for finding in found
        ]
        ids = {finding.id for finding in self._holding}
        self._inherited = [
            finding
            for finding in self._inherited
            if finding.id not in ids and self._may_be_found_again(finding, now, samples)
        ]
        return tuple(self._holding)

    def _id_for(self, finding: Finding, earlier: list[Finding]) -> str | None:
        if not earlier:
            self._used += 1
            return f"{finding.kind}-{self._used}"
        # Only their summaries tell apart two checks that fail on the same ranks.
        same = next((each for each in earlier if each.summary == finding.summary), earlier[0])
        earlier.remove(same)
        return same.id

    def _may_be_found_again(self, finding: Finding, now: float, samples: int) -> bool:
        if finding.kind == "hang" and samples:
            return False  # The job has taken steps since.
        needs_samples = finding.kind != "hang" and finding.cost is not None
        is_early = now - self._began < _SECONDS_TO_FIND_AGAIN
        return is_early or (needs_samples and samples < _SAMPLES_TO_FIND_AGAIN)
