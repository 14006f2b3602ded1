"""Runs analysis and views on what control observes. The server calls it on a thread of its own."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import msgpack
from msgspec.structs import replace

from nvres_collector.analysis.findings import NO_HOOKS, AnalysisHooks, FindingIds
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.analysis.scorer import Scorer
from nvres_collector.analysis.slow_hosts import SlowHostTracker
from nvres_collector.analysis.straggler_reports import Answers, StragglerReports
from nvres_collector.control.state import SaveSnapshot, Send
from nvres_collector.control.status import (
    Conclusions,
    DetectorRequest,
    HostTimings,
    JobStatus,
    NewGeneration,
    RankTimings,
    RunForgotten,
    ViewRequest,
)
from nvres_collector.views.job import JobView

Result = Conclusions | SaveSnapshot | Send

_RANKS_SAVED_PER_SECOND = 400
_MOST_SECONDS_UNSAVED = 60.0
"""A large job's snapshots are journalled less often than once a second."""


class Monitor:
    """Follows all runs. `load_ledger` gives the ledger that an earlier collector kept of a run."""

    def __init__(
        self,
        load_ledger: Callable[[str], Ledger] = lambda run: Ledger(),
        hooks: AnalysisHooks = NO_HOOKS,
    ) -> None:
        self._load_ledger, self._hooks = load_ledger, hooks
        self._runs: dict[str, _RunMonitor] = {}

    def apply(self, actions: Iterable[object], now: float) -> list[Result]:
        """Takes control's actions in their order, and ignores those that are no observations."""
        return list(self.results(actions, now))

    def results(self, actions: Iterable[object], now: float) -> Iterator[Result]:
        """Gives each before the next pause, so that no frame shows a finding's id before that."""
        for action in actions:
            match action:
                case HostTimings():
                    self._of(action.run).add_host_timings(action)
                case RankTimings():
                    self._of(action.run).add_timings(action)
                case JobStatus():
                    yield from self._of(action.run).analyse(action.read(self._hooks.pause))
                case NewGeneration():
                    self._of(action.run).scorer.begin_generation()
                case DetectorRequest():
                    yield from self._of(action.run).gather(action, now)
                case ViewRequest():
                    asked = replace(action, status=action.status.read(self._hooks.pause))
                    yield Send([asked.peer], self._of(asked.status.run).view.answer(asked))
                case RunForgotten():
                    self._runs.pop(action.run, None)

    def tick(self, now: float) -> list[Result]:
        """Answers the `straggler.Detector` reports that have waited long enough for late ranks."""
        return [send for run in self._runs.values() for send in run.answer_overdue(now)]

    def _of(self, run: str) -> "_RunMonitor":
        if run not in self._runs:
            self._runs[run] = _RunMonitor(self._load_ledger(run), self._hooks)
        return self._runs[run]


class _RunMonitor:
    def __init__(self, ledger: Ledger, hooks: AnalysisHooks) -> None:
        self.scorer, self._pause, self._guard = Scorer(hooks), hooks.pause, hooks.guard
        self._slow_hosts = SlowHostTracker()
        self.view = JobView(ledger, self.scorer.breakdown, hooks.pause)
        self._ledger = ledger
        self._ids: FindingIds | None = None
        self._save_at = 0.0
        self._reports, self._reports_generation = StragglerReports(), 0
        self._peers: dict[int, bytes] = {}
        """The connection of each rank that has sent a part of a report."""

    def add_timings(self, batch: RankTimings) -> None:
        self.scorer.add(batch.rank, batch.timings)
        if not self._ledger.repeats.step_seconds:
            self._ledger.repeats.note_step_length(batch.timings)

    def add_host_timings(self, report: HostTimings) -> None:
        self.scorer.add_packed(report.ranks, report.timings)
        self.view.last_timings.add(report)

    def analyse(self, status: JobStatus) -> Iterator[Result]:
        if not self._ledger.repeats.step_seconds:
            for timings in self.view.last_timings.newest():
                self._ledger.repeats.note_step_length(timings)
        scores = self.scorer.evaluate_live(status)
        self._ids = self._ids or FindingIds(status.open_findings, status.time)
        stragglers, found = None, scores.findings
        with self._guard():
            stragglers, found = self._slow_hosts.judge(status, self.scorer.evidence, found)
        findings = self._ids.assign(found, status.time, self.scorer.samples)
        self._pause()
        self.view.update(status, scores, findings)
        yield Conclusions(status.run, scores.step_seconds, self._ids.open, stragglers)
        if status.is_final or status.time >= self._save_at:
            interval = min(len(status.ranks) / _RANKS_SAVED_PER_SECOND, _MOST_SECONDS_UNSAVED)
            self._save_at = status.time + interval
            self._pause()
            yield SaveSnapshot(self.view.snapshot(status), msgpack.encode(self._ledger))

    def gather(self, request: DetectorRequest, now: float) -> list[Send]:
        if (generation := request.summary.generation) != self._reports_generation:
            self._reports, self._reports_generation = StragglerReports(), generation
        self._peers[request.rank] = request.peer
        return self._send(self._reports.add(request.rank, request.summary, request.world_size, now))

    def answer_overdue(self, now: float) -> list[Send]:
        return self._send(self._reports.tick(self.view.findings, now))

    def _send(self, answers: Answers) -> list[Send]:
        return [Send([self._peers[rank] for rank in ranks], scores) for ranks, scores in answers]
