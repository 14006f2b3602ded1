"""Scores a job's ranks and runs the detectors, as the job goes or over a recorded run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Literal

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from nvres.wire import limits
from nvres.wire.packed_timings import PackedTimings, pack
from nvres.wire.telemetry import GpuReading, Timings
from nvres.wire.text import duration, listing, name_ranks
from nvres.wire.views import Finding
from nvres_collector.analysis.alignment import Aligner
from nvres_collector.analysis.comparison import INPUT, OUTSIDE, OWN_PAST, RECENT, WORK, StepProfile
from nvres_collector.analysis.evidence import Evidence, name, percent, shortage_of_cpu
from nvres_collector.analysis.findings import NO_HOOKS, AnalysisHooks, detect
from nvres_collector.analysis.intake import StepBuffer
from nvres_collector.analysis.job_layout import MOST_GROUPS, JobLayout, ScoredRank
from nvres_collector.analysis.measurements import WARM_UP, Measurements
from nvres_collector.analysis.statistics import (
    FEWEST,
    WINDOW,
    Floats,
    known,
    median,
    unknown,
    usual,
    zeroed,
)
from nvres_collector.control.status import JobStatus

Batch = tuple[int, int, Timings]
"""A generation, an active rank, and what that rank sent."""

_MOST_FINDINGS = 100
_RANKS_AT_ONCE = 4096
_VERSIONS_KEPT = 64
_ROUNDS_SINGLY = 128
"""A recording's first rounds are scored one by one, and later ones together, to save time."""
_STEPS_AT_ONCE, _STEPS_IN_ALL = 128, 1 << 16

_FEWEST_TO_SCORE = 3
_NEGLIGIBLE = 0.02
_NO_SECTIONS = "no data: nothing is timed; call nvres.watch() or use nvres.section()"
_NOTHING_YET = "no data yet: timings come after a step with nvres.watch() or nvres.section()"
_ONLY_WAITS = "no data: all sections are waits, so no work is timed"
_NO_TIMINGS = "no data: no usable timings have come from it lately"
_TOO_EARLY = "no data: too few steps so far"
_HIDDEN = "can't tell: its sections fill the step, and may hold its waits"


class RankScore(Struct, frozen=True, gc=False):
    score: float | None = None
    """Peers' typical working time ÷ this rank's, capped at 1."""
    why_unscored: str | None = None
    clock: Literal["cpu", "gpu"] | None = None
    group: str | None = None
    slowest_section: str | None = None
    """Where it loses most time to its peers."""
    wait_share: float | None = None


class SectionTime(Struct, frozen=True, gc=False):
    name: str
    kind: str
    seconds: float | None
    peer_seconds: float | None


class Scores(Struct, frozen=True):
    ranks: Mapping[int, RankScore] = field(default_factory=dict)
    """By active rank."""
    findings: tuple[Finding, ...] = ()
    """The most urgent first."""
    notes: tuple[str, ...] = ()
    """What could not be judged, and why."""
    step_seconds: float | None = None
    loss: float | None = None
    bad_samples: int = 0
    dropped_steps: int = 0


class Scorer:
    """Of one run. Give it timings as they come, and evaluate about once a second."""

    def __init__(self, hooks: AnalysisHooks = NO_HOOKS) -> None:
        self._hooks = hooks
        self._layout = JobLayout()
        self._buffer = StepBuffer(self._layout)
        self._aligner = Aligner()
        self._measurements = Measurements(self._layout)
        self._scores = Scores()
        self.evidence = Evidence(self._measurements, {})
        """What the detectors were last given."""

    @property
    def samples(self) -> int:
        """How many this generation has given."""
        return self._measurements.window.samples

    def begin_generation(self) -> None:
        """Step indices start again, and every rank is enrolled anew."""
        self._buffer.read_waiting()
        self._layout.forget_ranks()
        self._buffer.clear()
        self._aligner = Aligner()
        self._measurements.begin_generation()

    def enroll(self, rank: int, initial_rank: int, host: str) -> None:
        """Name an active rank. What is known of its past follows `initial_rank` and `host`."""
        self._layout.enroll(rank, initial_rank, host)

    def add(self, rank: int, timings: Timings) -> None:
        """Take a batch, whatever its numbers."""
        self.add_packed((rank,), pack([timings]))

    def add_packed(self, ranks: Sequence[int], timings: PackedTimings) -> None:
        """Take a batch of each rank but -1. Damaged ones count as a bad sample."""
        self._buffer.add((ranks, timings))

    def evaluate_live(self, job: JobStatus) -> Scores:
        """Evaluate with all that control knows of the ranks."""
        self._buffer.read_waiting()
        gpus = {}
        for place, each in enumerate(job.ranks, 1):
            if not place % _RANKS_AT_ONCE:
                self._hooks.pause()
            if each.rank is None:
                continue
            scored = self._layout.by_rank.get(each.rank)
            if each.out is None and each.gpu:
                gpus[each.rank] = each.gpu
            if each.out and (scored is None or scored.host):
                continue  # A rank that has left is named only if it had sent timings unnamed.
            if not scored or (scored.initial_rank, scored.host) != (each.initial_rank, each.host):
                self.enroll(each.rank, each.initial_rank, each.host)
        return self.evaluate(gpus, job.is_final, job)

    def evaluate(
        self, gpus: Mapping[int, GpuReading], final: bool = False, job: JobStatus | None = None
    ) -> Scores:
        """`gpus` is by active rank. A `final` pass does not wait for ranks that are behind."""
        layout, buffer, measured = self._layout, self._buffer, self._measurements
        pause = self._hooks.pause
        buffer.read_waiting()
        if not (layout.ranks or (job and job.verdict)):  # It may fail before it has a rank.
            return self._scores
        with np.errstate(all="ignore"):  # Unknown is NaN throughout.
            pause()
            block = self._aligner.release(buffer, layout, final, pause)
            pause()
            if has_moved := layout.changed:
                measured.follow_ranks()
            if block:
                measured.observe(block, pause)
            if block or has_moved:
                pause()
                ranks = _score_ranks(measured, pause)
                pause()
                notes = tuple(_notes(measured, layout, ranks))
                self._scores = replace(self._scores, ranks=ranks, notes=notes)
            pause()
            loss = buffer.take_loss()
            before = self._scores.findings
            self.evidence = (
                Evidence(measured, gpus, job.ranks, job.hang, before, job.generation, job.verdict)
                if job
                else Evidence(measured, gpus, previous=before)
            )
            self._scores = replace(
                self._scores,
                findings=detect(self.evidence, self._hooks),
                step_seconds=measured.window.step_seconds() if measured.knows_steps else None,
                loss=self._scores.loss if loss is None else known(loss),
                bad_samples=buffer.bad_samples,
                dropped_steps=buffer.dropped_steps,
            )
        return self._scores

    def breakdown(self, rank: int) -> tuple[SectionTime, ...]:
        """Where a rank's typical step goes, beside a typical peer's."""
        profile, scored = self._measurements.profile, self._layout.by_rank.get(rank)
        if scored is None or scored not in profile.ranks[scored.column : scored.column + 1]:
            return ()
        own, theirs = profile.own[:, scored.column], profile.theirs[:, scored.column]
        parts = map(SectionTime, profile.names, profile.kinds, map(known, own), map(known, theirs))
        return tuple(part for part in parts if (part.seconds, part.peer_seconds) != (None, None))


def _score_ranks(measured: Measurements, pause: Callable[[], None]) -> dict[int, RankScore]:
    profile = measured.profile
    ranks, own = profile.ranks, profile.own
    pause()
    scores = _scores(measured)
    reasons: list[str | None] = [None] * len(ranks)
    if _hides_waits(measured):
        reasons = [None if np.isnan(score) else _HIDDEN for score in scores]
        scores[:] = np.nan
    scores[measured.unclear] = np.nan
    for column in measured.unclear:
        reasons[column] = _HIDDEN
    for column in np.flatnonzero(np.isnan(scores)).tolist():
        reasons[column] = reasons[column] or _why_unscored(ranks[column], profile)

    pause()
    places = profile.places("work", "input")
    least = _NEGLIGIBLE * zeroed(profile.working)
    losses = np.vstack([least, zeroed(own - profile.theirs)[places]])
    slowest = np.array([None, *(profile.names[place] for place in places)])[losses.argmax(0)]
    has_timings = ~np.isnan(own[: len(profile.names)]).all(0)
    waiting = profile.total("wait", own) / usual(profile.window.step)
    waiting[~has_timings | (not profile.has_waits)] = np.nan
    clocks = np.where([scored.on_gpu for scored in ranks], "gpu", "cpu").astype(object)
    pause()
    scores_by_rank = map(
        RankScore,
        _listed(scores),
        reasons,
        np.where(has_timings & measured.knows_clock, clocks, np.array(None)).tolist(),
        [scored.group for scored in ranks],
        slowest.tolist(),
        _listed(waiting),
    )
    pairs, by_rank = zip((scored.rank for scored in ranks), scores_by_rank, strict=True), {}
    while some := dict(islice(pairs, _RANKS_AT_ONCE)):
        by_rank.update(some)
        pause()
    return by_rank


def _notes(
    measured: Measurements, layout: JobLayout, scores_by_rank: dict[int, RankScore]
) -> list[str]:
    profile = measured.profile
    unscored: dict[str, list[int]] = {}
    for rank, rating in scores_by_rank.items():
        if rating.why_unscored and rating.why_unscored != _HIDDEN:
            unscored.setdefault(rating.why_unscored, []).append(rank)
    lines = [f"{name_ranks(ranks)}: {why}" for why, ranks in unscored.items()]

    has_peers = profile.peers.sizes > 1
    alone = np.isfinite(profile.own) & np.isnan(profile.theirs) & has_peers
    places = profile.places("work", "input")
    if lonely := [name(profile.names[place]) for place in places if alone[place].any()]:
        seconds = np.where(alone, profile.own, 0)[places].sum(0)
        most = int(seconds.argmax())
        lines.append(
            f"no peers for {listing(lonely)}: only one rank of a group runs it, so it is in no "
            f"score; it takes rank {profile.ranks[most].rank} {duration(seconds[most])} a step"
        )
    if unclear := [profile.ranks[column].rank for column in measured.unclear]:
        lines.append(
            f"can't tell who is slow: {name_ranks(unclear)} are longer in some sections and "
            "shorter in others, so some of them wait; nvres.watch() tells waiting from work"
        )
    elif len(places) and not profile.has_waits and has_peers.any():
        lines.append(
            "can't tell waiting from work, as no section is a wait: a delay inside a section with "
            "a collective, or outside all sections, goes unseen; nvres.watch() times waits apart"
        )
    if not layout.mostly_on_gpu and (cause := shortage_of_cpu(profile)):
        lines.append(f"{cause.words}, which may hide uneven work or a slow network")
    if 0 < len(measured.window.step) < FEWEST:
        lines.append(f"too few steps to judge: a finding needs {FEWEST} samples")
    if layout.too_many_sections:
        lines.append(
            f"only the first {limits.SECTIONS} section names are scored; "
            "keep step numbers and the like out of names"
        )
    return lines


def _scores(measured: Measurements) -> Floats:
    profile = measured.profile
    ratios = {}
    for aspect in (WORK, INPUT):
        gaps = measured.outliers[aspect].gaps if aspect in measured.outliers else unknown(0, 1)
        lately = np.isfinite(gaps[-RECENT:]).sum(0) >= _FEWEST_TO_SCORE
        ratio = np.where(lately, np.expm1(usual(gaps[-WINDOW // 2 :])), np.nan)
        ratios[aspect] = np.broadcast_to(ratio, len(profile.ranks)).copy()
    for culprit in measured.culprits:
        if culprit.aspect != OWN_PAST:
            ratios[INPUT if culprit.aspect == INPUT else WORK][culprit.column] = culprit.slower
    work, data = np.maximum(ratios[WORK], 0), np.maximum(ratios[INPUT], 0)
    scores: Floats = 1 / (1 + np.where(np.isnan(work), data, work + zeroed(data)))
    return scores


def _hides_waits(measured: Measurements) -> bool:
    """Ranks that wait for each other inside their sections all take as long as the slowest."""
    profile = measured.profile
    if profile.has_waits or measured.culprits:
        return False
    return bool(median(profile.own[OUTSIDE]) < 0.01 * usual(measured.window.step))


def _why_unscored(scored: ScoredRank, profile: StepProfile) -> str:
    if not profile.names:
        if profile.window.samples:
            return _NO_SECTIONS
        return _TOO_EARLY if scored.has_reported else _NOTHING_YET
    if "work" not in profile.kinds and "input" not in profile.kinds:
        return _ONLY_WAITS
    if np.isnan(profile.own[: len(profile.names), scored.column]).all():
        return _NO_TIMINGS
    if scored.group_refused:
        return f"no peers: only {MOST_GROUPS} groups are told apart"
    if profile.peers.sizes[scored.column] == 1:
        return "no peers: no other rank is in its group and timed on the same clock"
    if len(profile.window.step) < FEWEST:
        return _TOO_EARLY
    return "no peers: none has timed the same work lately"


def _listed(shares: Floats) -> list[float | None]:
    rounded = np.minimum(shares, 1).astype(float).round(3).astype(object)
    rounded[~np.isfinite(shares)] = None
    listed: list[float | None] = rounded.tolist()
    return listed


def score_recording(batches: Iterable[Batch], hosts: Mapping[int, str] | None = None) -> Scores:
    """The findings of a whole run, with the ranks' last scores. Batches come in their order."""
    recording = _Recording()
    generation = None
    enrolled: set[int] = set()
    heard: set[int] = set()
    rounds = waiting = due = 0
    for its_generation, rank, timings in batches:
        if its_generation != generation:
            recording.evaluate(final=True)
            recording.scorer.begin_generation()
            generation, enrolled, heard, due = its_generation, set(), set(), rounds
        if rank in heard:
            heard, rounds = set(), rounds + 1
            if rounds >= due or waiting >= min(_STEPS_AT_ONCE * len(enrolled), _STEPS_IN_ALL):
                recording.evaluate()
                waiting, due = 0, rounds + 1 + rounds // _ROUNDS_SINGLY
        if rank not in enrolled:
            enrolled.add(rank)
            recording.scorer.enroll(rank, rank, hosts.get(rank, "") if hosts else "")
        heard.add(rank)
        recording.scorer.add(rank, timings)
        if timings.steps:
            waiting += len(timings.steps)
            last = timings.steps[-1]
            recording.step = last.index if last.number is None else last.number
    recording.evaluate(final=True)
    return recording.conclusion()


class _FindingSpan(Struct):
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


class _Recording:
    def __init__(self) -> None:
        self.scorer = Scorer()
        self.step = 0
        self._scores = Scores()
        self._records: dict[object, _FindingSpan] = {}
        self._samples = 0

    def evaluate(self, final: bool = False) -> None:
        before = self.scorer.samples
        self._scores = self.scorer.evaluate({}, final)
        new = self.scorer.samples - before
        self._samples += new
        for finding in self._scores.findings:
            record = self._records.setdefault(_identity(finding), _FindingSpan(self.step))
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
        # The "r" keeps these ids apart from those that the run's collector gave out.
        findings = tuple(
            replace(finding, id=f"{finding.kind}-r{number}")
            for number, (_, finding) in enumerate(weighed[:_MOST_FINDINGS], 1)
        )
        return replace(self._scores, findings=findings, notes=tuple(notes))


def _identity(finding: Finding) -> object:
    return finding.kind, finding.ranks
