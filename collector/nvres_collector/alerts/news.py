"""Decides which of a job's findings, restarts and verdicts are news, and when to tell of them.

Two things keep a person from being flooded. A finding that comes back must stay away longer each
time before it counts as cleared. And after a few alerts on one topic, the next waits longer and
longer, and takes along all that has happened meanwhile.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby, takewhile

from msgspec.structs import replace

from nvres.wire.views import Event, Finding
from nvres_collector.alerts import wording
from nvres_collector.control.alert_log import ToldFinding
from nvres_collector.control.job import Job

_LEAST_COST = 0.05
_BURST_SECONDS = 1.0
_CLEARING_SECONDS = 5.0
"""Four times as long for each return."""
_SECONDS_TO_FIND_AGAIN = 30.0
"""After a restart, a finding about step time needs new steps."""
_MEMORY_SECONDS = 3600.0
_UNPACED_ALERTS = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 900.0
_SECONDS_FOR_OUTCOME = 60.0
_SIGNALLED_SECONDS = 5.0
"""A scheduler's KILL may come before the workers have gone, and end the collector too."""


class News:
    def __init__(self, job: Job) -> None:
        self._job, self._log = job, job.state.alerts
        self.findings = job.state.timeline.open_findings.findings
        """The latest analysis. The timeline has each one's cost only as it was at first."""
        self._waiting: dict[str, tuple[float, Finding]] = {}
        self._gone_since: dict[str, float] = {}
        self._verdicts: list[Event] = []
        self._event_seen = self._log.event

    def tell(self) -> None:
        """Adds the alerts that are due to the job's log. Call it in a decision."""
        # A hang keeps its id while its culprit goes round a loop, and so from line to line.
        known = {told.finding.id: key for key, told in self._log.findings.items()}
        known |= {finding.id: key for key, (_, finding) in self._waiting.items()}
        holding = {known.get(each.id) or _key(each): each for each in reversed(self.findings)}
        self._tell_findings(holding)
        self._tell_verdicts()
        self._tell_restarts()
        if not self._job.phase.is_over:
            self._tell_cleared(holding)
        self._tell_end()

    def _is_due(self, topic: str, since: float) -> bool:
        job = self._job
        recent = [at for at in self._log.times.get(topic, ()) if job.now - at < _MEMORY_SECONDS]
        due = since + _BURST_SECONDS
        if (too_many := len(recent) - _UNPACED_ALERTS) >= 0:
            due = max(due, recent[-1] + min(_FIRST_PAUSE * 2**too_many, _LONGEST_PAUSE))
        return job.phase.is_over or job.now >= due

    def _tell_findings(self, holding: Mapping[str, Finding]) -> None:
        job, log, hosts = self._job, self._log, _Hosts(self._job)
        for key, finding in holding.items():
            told = log.findings.get(key)
            is_verdict = job.phase.is_over and finding.kind == "hang"
            if (told is None or told.cleared_at) and _matters(finding) and not is_verdict:
                self._waiting[key] = self._waiting.get(key, (job.now,))[0], finding
        by_kind: dict[str, list[str]] = defaultdict(list)
        for key, (_, finding) in self._waiting.items():
            by_kind[finding.kind].append(key)
        for kind, keys in by_kind.items():
            since = self._waiting[keys[0]][0]
            if self._is_due(kind, since):
                new = [self._note(key, self._waiting.pop(key)[1], hosts) for key in keys]
                log.add(wording.found(job, _costliest_first(new)))
            elif job.now - since > _BURST_SECONDS:  # What passed during a pause is no news.
                for key in set(keys) - holding.keys():
                    del self._waiting[key]

    def _note(self, key: str, finding: Finding, hosts: "_Hosts") -> ToldFinding:
        now, before = self._job.now, self._log.findings.get(key)
        is_back = before and now - (before.cleared_at or 0) < _MEMORY_SECONDS
        returns = before.returns + 1 if before and is_back else 0
        told = ToldFinding(finding, hosts.of(finding.ranks), now, returns)
        self._log.note_finding(key, told)
        return told

    def _tell_cleared(self, holding: Mapping[str, Finding]) -> None:
        job, log = self._job, self._log
        still_open = {key: told for key, told in log.findings.items() if not told.cleared_at}
        # A restart hides findings, and has mended nothing until the job trains again.
        gone = [key for key in still_open if key not in holding and job.phase.trains]
        self._gone_since = {key: self._gone_since.get(key, job.now) for key in gone}
        due_at = {key: self._clears_at(still_open[key], self._gone_since[key]) for key in gone}
        for kind in sorted({still_open[k].finding.kind for k in gone if due_at[k] <= job.now}):
            of_kind = [key for key, told in still_open.items() if told.finding.kind == kind]
            keys = [k for k in of_kind if k in due_at and due_at[k] <= job.now + _BURST_SECONDS]
            for key in keys:
                log.note_finding(key, replace(still_open[key], cleared_at=job.now))
            over = _costliest_first(still_open[key] for key in keys)
            log.add(wording.cleared(job, over, is_last_of_kind=keys == of_kind))

    def _clears_at(self, told: ToldFinding, gone_since: float) -> float:
        at = gone_since + min(_CLEARING_SECONDS * 4.0**told.returns, _MEMORY_SECONDS)
        if self._job.restarts.count and told.finding.kind != "hang":
            return max(at, self._job.lifecycle.phase_began + _SECONDS_TO_FIND_AGAIN)
        return at

    def _tell_verdicts(self) -> None:
        job, log = self._job, self._log
        new = list(takewhile(lambda event: event.number > self._event_seen, reversed(job.events)))
        self._event_seen = new[0].number if new else self._event_seen
        self._verdicts += (e for e in reversed(new) if e.verdict in wording.VERDICT_ADVICE)
        if self._verdicts and self._is_due(str(self._verdicts[0].verdict), self._verdicts[0].time):
            events, self._verdicts = self._verdicts, []
            # In their order, since one may close the incident that another opens.
            for verdict, group in groupby(events, lambda event: event.verdict):
                alike = list(group)
                hosts = {host for event in alike for host in event.hosts}
                if verdict == "evicted":
                    log.note_evicted({*log.evicted, *hosts})
                elif verdict == "given_back":
                    log.note_evicted({*log.evicted} - hosts)
                log.add(wording.judged(job, alike))
            log.note_event(events[-1].number)

    def _tell_restarts(self) -> None:
        """Waits a while for what the last one cost. If it tells without that, it tells again."""
        job, log, last = self._job, self._log, self._job.restarts.last
        if last is None or (job.restarts.count == log.restarts and not log.owes_outcome):
            return
        # The end's alert tells of a restart that the job failed in.
        newest = job.restarts.count - (last.state == "failed")
        numbers = range(log.restarts + 1 - log.owes_outcome, newest + 1)
        restarts = [each for number in numbers if (each := job.restarts.by_number.get(number))]
        if not restarts:
            return
        is_pending = last.state == "restarting" or job.state.lost_steps.is_pending(last)
        is_open = is_pending and not job.phase.is_over
        is_sequel = newest == log.restarts
        since = restarts[0].time + (restarts[0].phases.detect or 0)
        if is_open and (is_sequel or job.now - since < _SECONDS_FOR_OUTCOME):
            return
        if self._is_due("restart", since):
            log.add(wording.restarted(job, restarts, len(numbers), is_sequel=is_sequel))
            log.note_restarts(newest, owes_outcome=is_open)

    def _tell_end(self) -> None:
        """A rank's late exit code may turn a job that had finished into one that failed."""
        job, log, outcome = self._job, self._log, self._job.lifecycle.outcome
        is_cut_short = job.lifecycle.signalled and job.seconds_in_phase >= _SIGNALLED_SECONDS
        if outcome is None or not (job.phase.is_final or is_cut_short):
            return
        if log.end is None or (log.end == "finished" and not outcome.ok):
            log.add(wording.ended(job, outcome))
            log.note_end("finished" if outcome.ok else "failed")


class _Hosts:
    """It looks at every rank, so only for a new finding, and once however many there are."""

    def __init__(self, job: Job) -> None:
        self._members = job.members

    def of(self, ranks: Iterable[int]) -> tuple[str, ...]:
        return tuple(sorted({self._by_rank[rank] for rank in ranks if rank in self._by_rank}))

    @cached_property
    def _by_rank(self) -> dict[int, str]:
        """A rank that is out may share its number with one that trains."""
        return {each.label: each.host for each in (*self._members, *self._members.active())}


def _matters(finding: Finding) -> bool:
    """A death is told with its restart, or with the job's end, as is a failed preflight."""
    is_told = finding.kind in ("death", "preflight")
    return not is_told and (finding.cost is None or finding.cost >= _LEAST_COST)


def _key(finding: Finding) -> str:
    """Unlike its id, this is the same when a finding comes back. It takes no time for each rank."""
    place = finding.location if finding.kind in ("hang", "stall") else None
    return f"{finding.kind} {finding.reason} {finding.ranks[:8]} {place}"


def _costliest_first(told: Iterable[ToldFinding]) -> list[ToldFinding]:
    return sorted(told, key=lambda each: (-(each.finding.cost or 0), each.finding.ranks[:1]))
