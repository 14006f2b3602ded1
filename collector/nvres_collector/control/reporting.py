"""Reports a job's status to analysis, and takes its conclusions back."""

import math
from functools import partial
from itertools import filterfalse

from msgspec.structs import replace

from nvres.wire import views
from nvres.wire.operator import (
    Choice,
    GetFrame,
    GetSnapshot,
    GetStacks,
    RestartRequest,
    Wanted,
    orders_for,
)
from nvres.wire.session import Findings
from nvres.wire.text import finding_details, plain
from nvres_collector.control import last_lines
from nvres_collector.control.eviction_terms import eviction_terms, note_startup
from nvres_collector.control.job import Job, Presence
from nvres_collector.control.members import Member
from nvres_collector.control.operators import why_not_restartable, why_refused
from nvres_collector.control.status import (
    Conclusions,
    JobStatus,
    ProcessStatus,
    UnreadRanks,
    ViewRequest,
)

LARGE = 8_192
"""Viewers of a job with more ranks are shown them as they were last scored."""
_RANKS_SCORED_PER_SECOND = 12_500
_FRAME_FRESH_SECONDS = 1.5
_CONCLUDING_SECONDS = 10.0


class Reporter:
    """A status costs time for each rank, so viewers share the last one while it is fresh."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._latest: JobStatus | None = None
        """That of a large job is kept without its ranks."""
        self._version = 0

    @property
    def scoring_seconds(self) -> float:
        return max(1.0, len(self._job.members) / _RANKS_SCORED_PER_SECOND)

    def status(self) -> JobStatus:
        new = status(self._job)
        self._latest, self._version = replace(new, unread=None), self._job.log.version
        return new

    def view_request(
        self, peer: bytes, request: GetSnapshot | GetFrame | GetStacks, *, is_busy: bool
    ) -> ViewRequest:
        """`is_busy` while a restart's orders and answers are on their way."""
        job, last = self._job, self._latest
        if isinstance(request, GetStacks):
            return ViewRequest(peer, request, status(job))
        wanted = request.wanted if isinstance(request, GetFrame) else None
        refused = refusals(job, wanted) if wanted and wanted.refusals else None
        if last is None:
            return ViewRequest(peer, request, self.status(), refused)
        age, is_unchanged = job.now - last.time, self._version == job.log.version
        if len(job.members) > LARGE:
            is_alike = (last.generation, last.state) == (job.generation, _run_state(job))
            if is_busy or (is_alike and age <= _FRAME_FRESH_SECONDS * self.scoring_seconds):
                return ViewRequest(peer, request, _without_ranks(job), refused, lacks_ranks=True)
        elif wanted and age <= _FRAME_FRESH_SECONDS and (is_busy or is_unchanged):
            return ViewRequest(peer, request, last, refused)
        return ViewRequest(peer, request, self.status(), refused)


def summary(job: Job) -> views.JobSummary:
    state = job.state
    return views.JobSummary(
        job=state.ref.name,
        run=state.run,
        started=state.started,
        state=_run_state(job),
        generation=job.generation,
        world_size=job.members.active_world_size,
    )


def status(job: Job) -> JobStatus:
    by_initial_rank = job.members.by_initial_rank
    members = [by_initial_rank[number] for number in sorted(by_initial_rank)]
    presences = list(map(job.contact.of, members))
    describe = partial(_process, job.generation, job.contact.cutoff)
    if len(members) <= LARGE:
        return replace(_without_ranks(job), ranks=tuple(map(describe, members, presences)))
    # Control goes on changing these, so the other thread gets copies.
    members, presences = (
        list(map(replace, members)),
        list(map(replace, presences)),
    )
    unread = UnreadRanks(len(members), lambda part: map(describe, members[part], presences[part]))
    return replace(_without_ranks(job), unread=unread)


def _without_ranks(job: Job) -> JobStatus:
    state, outcome = job.state, job.lifecycle.outcome
    return JobStatus(
        job=state.ref.name,
        run=state.run,
        simulated=state.ref.simulated,
        time=job.now,
        started=state.started,
        state=_run_state(job),
        is_final=job.phase.is_final,
        generation=job.generation,
        world_size=job.members.active_world_size,
        ranks=(),
        hang=job.hang,
        restarts=_restarts(job),
        restart_count=job.restarts.count,
        events=tuple(job.events),
        open_findings=state.timeline.open_findings,
        cannot_restart=why_not_restartable(job),
        pending_restart=_pending(job),
        outcome=outcome.summary if outcome else None,
        steps_lost=state.lost_steps.total,
        steps_lost_is_pending=not outcome and state.lost_steps.is_pending(job.restarts.last),
        verdict=_verdict(job),
        last_lines=last_lines.at_failure(job),
        eviction=eviction_terms(job),
    )


def refusals(job: Job, wanted: Wanted) -> dict[Choice, str]:
    """Why each restart that the dashboard offers would be refused, for those that would."""
    member = None if wanted.rank is None else job.members.get(wanted.rank)
    plain = RestartRequest(job.state.run, id="", asked_by="")
    orders = orders_for(plain, _rank(member), member.host) if member else orders_for(plain)
    return {choice: why for choice, order in orders.items() if (why := why_refused(job, order))}


def cost_of(request: object, ranks: int) -> int:
    """How many messages an operator's request about a job of this size counts as."""
    if not isinstance(request, GetFrame):
        return ranks // 20
    rows = min(request.wanted.table.count, ranks) if request.wanted.table else 0
    return ranks // 4_000 + rows // 20


def conclude(job: Job, conclusions: Conclusions) -> None:
    job.step_seconds = conclusions.step_seconds
    note_startup(job)
    _record_findings(job, conclusions)
    _tell_rank_0(job)


def _restarts(job: Job) -> tuple[views.Restart, ...]:
    """While its only known cause is an echo, the restart under way names no rank."""
    history, recovery = job.restarts.history, job.restarts.recovery
    if recovery and recovery.begun and recovery.secondary and not job.phase.is_over:
        detail = "a collective failed"
        if silent := next(filterfalse(job.contact.reaches, job.nodes.with_role("active")), None):
            timeout = job.nodes.settings.node_timeout
            detail += f"; {silent.host} is silent, and counts as lost after {timeout:g} s"
        history[-1] = replace(history[-1], ranks=(), hosts=(), detail=detail, finding=None)
    return tuple(history)


def _verdict(job: Job) -> views.Finding | None:
    """The hang, the death or the bad hosts that the job has failed of."""
    outcome, recovery = job.lifecycle.outcome, job.restarts.recovery
    if outcome and not job.nodes.launches and job.state.probes.finding:
        return job.state.probes.finding
    if outcome is None or outcome.ok or recovery is None or recovery.needs_inquiry:
        return None
    finding = recovery.record.finding
    are_alike = finding and len(finding.ranks) == job.members.active_world_size > 1
    return replace(finding, ranks=()) if finding and are_alike else finding


def _record_findings(job: Job, conclusions: Conclusions) -> None:
    """Puts findings that came or went on the timeline."""
    timeline = job.state.timeline
    before = {finding.id: finding for finding in timeline.open_findings.findings}
    now = {finding.id: finding for finding in conclusions.open_findings.findings}
    if now.keys() == before.keys():
        return
    timeline.note_findings(conclusions.open_findings)
    for id, finding in (now | before).items():
        if id not in before:
            _print_once(job, finding)
        if finding.kind in ("unhealthy", "death", "preflight"):  # They have events of their own.
            continue
        if id not in before:
            detail = "\n".join(finding_details(finding))
            job.record("finding", finding.summary, finding.ranks, detail=detail, finding=id)
        elif id not in now and not job.phase.is_over:
            job.record("cleared", f"no longer: {finding.summary}", finding.ranks, finding=id)
            if finding.kind == "hang" and job.nodes.has_log and _has_gone_on(job):
                timeline.say("that hang is over: the job has gone on by itself", job.now)


def _has_gone_on(job: Job) -> bool:
    """Rather than been restarted, or found to hang for another reason."""
    last = job.restarts.last
    noticed = last.time + (last.phases.detect or 0) if last else -math.inf
    return not (job.hang or job.restarts.recovery) and job.now - noticed > _CONCLUDING_SECONDS


def _print_once(job: Job, finding: views.Finding) -> None:
    """In the job's output. What ends a job is in its last lines anyway."""
    is_ending = job.phase.is_over and finding.kind in ("hang", "death", "preflight")
    if not job.nodes.has_log or is_ending:
        return
    heading = finding.kind.replace("_", " ")
    if finding.kind == "hang":
        step = job.contact.furthest_step()
        heading += "" if step is None or " step" in finding.summary else f" at step {step}"
    # A finding that clears and comes back is no news, but each hang is.
    key = f"{finding.kind} {finding.ranks[:8]} {finding.location}"
    if finding.kind == "hang" or job.state.timeline.is_first_mention(key):
        lines = f"{heading}: {finding.summary}.", finding.advice
        job.state.timeline.say("\n".join(map(plain, lines)), job.now)


def _tell_rank_0(job: Job) -> None:
    known = job.state.timeline.open_findings
    ranks_0 = (member for member in job.members if member.active_rank == 0 and not member.out)
    if known.ids_used and (first := next(ranks_0, None)):
        presence = job.contact.of(first)
        if presence.peer and presence.findings != known.findings:
            job.log.set(presence, None, {"findings": known.findings})
            job.send([presence.peer], Findings(known.findings))


def _run_state(job: Job) -> views.RunState:
    if outcome := job.lifecycle.outcome:
        return "finished" if outcome.ok else "failed"
    if (last := job.restarts.last) and last.state == "restarting":
        return "restarting"
    if job.hang:
        return "hung"
    arriving = len(job.members) < job.members.world_size and job.step_seconds is None
    return "starting" if arriving or job.phase.is_starting else "running"


def _rank(member: Member) -> int | None:
    return member.active_rank if member.out in (None, "done") else None


def _process(generation: int, cutoff: float, member: Member, presence: Presence) -> ProcessStatus:
    pulse = presence.pulse
    return ProcessStatus(
        member.initial_rank,
        _rank(member),
        member.host,
        member.pid,
        member.out,
        member.why,
        presence.peer is not None and presence.heard > cutoff,
        presence.heard,
        pulse if pulse and pulse.generation == generation else None,
        presence.pulsed,
        presence.gpu,
        tuple(presence.health.values()),
        presence.stack,
        presence.symptoms,
        member.node,
    )


def _pending(job: Job) -> views.PendingRestart | None:
    if (request := job.state.requests.pending) is None:
        return None
    return views.PendingRestart(
        asked_by=request.asked_by,
        reason=request.reason,
        exclude_ranks=request.exclude_ranks,
        exclude_hosts=request.exclude_hosts,
    )
