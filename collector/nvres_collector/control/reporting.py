"""Reports a job's status to analysis, and takes its conclusions back."""

import math
from itertools import starmap

from msgspec.structs import replace

from nvres.wire import views
from nvres.wire.operator import Choice, RestartRequest, Wanted, orders_for
from nvres.wire.session import Findings
from nvres.wire.telemetry import Pulse
from nvres.wire.text import finding_details, plain
from nvres_collector.control.job import Job, Presence
from nvres_collector.control.members import Member
from nvres_collector.control.operators import why_not_restartable, why_refused
from nvres_collector.control.status import Conclusions, JobStatus, ProcessStatus

_CONCLUDING_SECONDS = 10.0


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
    state, members, outcome = job.state, job.members.by_initial_rank, job.lifecycle.outcome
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
        ranks=tuple(starmap(_process, job.contact.survey(members[n] for n in sorted(members)))),
        hang=job.hang,
        restarts=tuple(job.restarts.history),
        restart_count=job.restarts.count,
        events=tuple(job.events),
        open_findings=state.timeline.open_findings,
        cannot_restart=why_not_restartable(job),
        pending_restart=_pending(job),
        outcome=outcome.summary if outcome else None,
        steps_lost=state.lost_steps.total,
        steps_lost_is_pending=not outcome and state.lost_steps.is_pending(job.restarts.last),
        verdict=_verdict(job),
    )


def refusals(job: Job, wanted: Wanted) -> dict[Choice, str]:
    """Why each restart that the dashboard offers would be refused, for those that would."""
    member = None if wanted.rank is None else job.members.get(wanted.rank)
    plain = RestartRequest(job.state.run, id="", asked_by="")
    orders = orders_for(plain, _rank(member), member.host) if member else orders_for(plain)
    return {choice: why for choice, order in orders.items() if (why := why_refused(job, order))}


def conclude(job: Job, conclusions: Conclusions) -> None:
    job.step_seconds = conclusions.step_seconds
    _record_findings(job, conclusions)
    _tell_rank_0(job)


def _verdict(job: Job) -> views.Finding | None:
    """The hang or the death that the job has failed of."""
    outcome, recovery = job.lifecycle.outcome, job.restarts.recovery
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
        if finding.kind in ("unhealthy", "death"):  # These have events of their own.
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
    if not job.nodes.has_log or (job.phase.is_over and finding.kind in ("hang", "death")):
        return
    heading = finding.kind.replace("_", " ")
    if finding.kind == "hang":
        pulses = map(job.contact.pulse, job.members)
        step = max((p.step for p in pulses if p and p.step is not None), default=None)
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


def _process(
    member: Member, presence: Presence, is_reached: bool, pulse: Pulse | None
) -> ProcessStatus:
    return ProcessStatus(
        member.initial_rank,
        _rank(member),
        member.host,
        member.pid,
        member.out,
        member.why,
        is_reached,
        presence.heard,
        pulse,
        presence.pulsed,
        presence.gpu,
        tuple(presence.health.values()),
        presence.stack,
        presence.symptoms,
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
