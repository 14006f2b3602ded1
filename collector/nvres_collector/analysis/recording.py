"""The same scorer, over a whole run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from nvres.wire.telemetry import Timings
from nvres.wire.views import Finding
from nvres_collector.analysis.judge import WARM_UP
from nvres_collector.analysis.phrases import percent
from nvres_collector.analysis.results import Scores
from nvres_collector.analysis.scorer import Scorer

Batch = tuple[int, int, Timings]
"""A generation, an active rank, and what that rank sent."""

_MOST_FINDINGS = 100
_VERSIONS_KEPT = 64
_CLOSELY = 128
"""Rounds that are judged one by one. Later ones are taken several at a time, to save time."""
_STEPS_AT_ONCE, _STEPS_IN_ALL = 128, 1 << 16


def score_recording(batches: Iterable[Batch], hosts: Mapping[int, str] | None = None) -> Scores:
    """The findings of a whole run, with the ranks' last scores. Batches come in their order."""
    review = _Review()
    generation = None
    seated: set[int] = set()
    heard: set[int] = set()
    rounds = waiting = due = 0
    for its_generation, rank, timings in batches:
        if its_generation != generation:
            review.judge(final=True)
            review.scorer.begin_generation()
            generation, seated, heard, due = its_generation, set(), set(), rounds
        if rank in heard:
            heard, rounds = set(), rounds + 1
            if rounds >= due or waiting >= min(_STEPS_AT_ONCE * len(seated), _STEPS_IN_ALL):
                review.judge()
                waiting, due = 0, rounds + 1 + rounds // _CLOSELY
        if rank not in seated:
            seated.add(rank)
            review.scorer.enroll(rank, rank, hosts.get(rank, "") if hosts else "")
        heard.add(rank)
        review.scorer.add(rank, timings)
        if timings.steps:
            waiting += len(timings.steps)
            last = timings.steps[-1]
            review.step = last.index if last.number is None else last.number
    review.judge(final=True)
    return review.conclusion()


@dataclass
class _Record:
    """One finding, over all the time that it held."""

    first_step: int
    last_step: int = 0
    passes: int = 0
    samples: int = 0
    after_warm_up: bool = False
    versions: list[Finding] = field(default_factory=list)
    _every: int = 1

    def note(self, finding: Finding) -> None:
        if self.passes % self._every == 0:
            self.versions.append(finding)
        if len(self.versions) == _VERSIONS_KEPT:
            self.versions, self._every = self.versions[::2], 2 * self._every
        self.passes += 1

    def typical(self, share: float) -> Finding:
        finding = sorted(self.versions, key=lambda one: one.cost or 0)[len(self.versions) // 2]
        when = (
            f"found at step {self.first_step} and last seen at step {self.last_step}: "
            f"{percent(share)} of the run"
        )
        return replace(finding, evidence=(*finding.evidence, when))


class _Review:
    def __init__(self) -> None:
        self.scorer = Scorer()
        self.step = 0
        self._scores = Scores()
        self._records: dict[object, _Record] = {}
        self._samples = 0

    def judge(self, final: bool = False) -> None:
        before = self.scorer.samples
        self._scores = self.scorer.evaluate({}, final)
        new = self.scorer.samples - before
        self._samples += new
        for finding in self._scores.findings:
            record = self._records.setdefault(_identity(finding), _Record(self.step))
            record.note(finding)
            record.last_step, record.samples = self.step, record.samples + new
            record.after_warm_up |= self.scorer.samples > WARM_UP

    def conclusion(self) -> Scores:
        holding = {_identity(finding) for finding in self._scores.findings}
        notes = list(self._scores.notes if self._scores.ranks else ["no data: nothing was timed"])
        weighed = []
        for identity, record in self._records.items():
            share = record.samples / max(self._samples, 1)
            finding = record.typical(share)
            if record.after_warm_up or identity in holding:
                weighed.append((share * (finding.cost or 0), finding))
            elif finding.ranks and len(notes) < _MOST_FINDINGS:
                notes.append(f"only during warm-up: {finding.summary}")
        weighed.sort(key=lambda pair: -pair[0])
        if len(weighed) > _MOST_FINDINGS:
            notes.append(f"{len(weighed) - _MOST_FINDINGS} findings that cost less are left out")
        findings = tuple(finding for _, finding in weighed[:_MOST_FINDINGS])
        return replace(self._scores, findings=findings, notes=tuple(notes))


def _identity(finding: Finding) -> object:
    return finding.kind, finding.ranks
