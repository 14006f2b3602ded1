"""Reports a job's status to analysis, and takes its conclusions back."""

from nvres.wire import views
from nvres.wire.operator import Choice, RestartRequest, Wanted, orders_for
from nvres.wire.session import Findings
from nvres_collector.control import lost_steps
from nvres_collector.control.actions import Send
from nvres_collector.control.job import Job
from nvres_collector.control.operators import why_not_restartable, why_refused
from nvres_collector.control.state import Member
from nvres_collector.control.status import Conclusions, JobStatus, RankStatus


def summary(job: Job) -> views.JobSummary:
    state = job.state
    return views.JobSummary(
        job=state.ref.name,
        run=state.run,
        started=state.started,
        state=_job_state(job),
        generation=state.generation,
        world_size=state.active_world_size,
    )


def status(job: Job) -> JobStatus:
    state = job.state
    return JobStatus(
        job=state.ref.name,
        run=state.run,
        simulated=state.ref.simulated,
        time=job.now,
        started=state.started,
        state=_job_state(job),
        is_final=state.phase == "ended",
        generation=state.generation,
        world_size=state.active_world_size,
        ranks=tuple(_rank_status(job, state.members[each]) for each in sorted(state.members)),
        hang=job.hang,
        restarts=tuple(state.restarts),
        restart_count=state.restart_count,
        events=tuple(job.events),
        open_findings=state.open_findings,
        cannot_restart=why_not_restartable(job),
        pending_restart=_pending(job),
        outcome=state.outcome.summary if state.outcome else None,
        steps_lost=state.steps_lost,
        steps_lost_is_pending=lost_steps.is_pending(state),
    )


def refusals(job: Job, wanted: Wanted) -> dict[Choice, str]:
    """Why each restart that the dashboard offers would be refused, for those that would."""
    member = None if wanted.rank is None else job.state.members.get(wanted.rank)
    plain = RestartRequest(job.state.run, id="", asked_by="")
    orders = orders_for(plain, _rank(member), member.host) if member else orders_for(plain)
    return {choice: why for choice, order in orders.items() if (why := why_refused(job, order))}


def conclude(job: Job, conclusions: Conclusions) -> None:
    """Put findings that came or went on the timeline, and tell rank 0."""
    state, job.step_seconds = job.state, conclusions.step_seconds
    before = {finding.id: finding for finding in state.open_findings.findings}
    now = {finding.id: finding for finding in conclusions.open_findings.findings}
    if now.keys() == before.keys():
        return
    state.open_findings, job.changed = conclusions.open_findings, True
    for id, finding in (now | before).items():
        if finding.kind == "unhealthy":  # Health has events of its own.
            continue
        if id not in before:
            detail = "\n".join(finding.evidence)
            job.record("finding", finding.summary, finding.ranks, detail, finding=id)
        elif id not in now and not job.over:
            job.record("cleared", f"no longer: {finding.summary}", finding.ranks, finding=id)
    first = (job.presence(member).peer for member in job.live() if member.active_rank == 0)
    job.actions.append(Send([peer for peer in first if peer], Findings(tuple(now.values()))))


def _job_state(job: Job) -> views.JobState:
    state = job.state
    if state.outcome:
        return "finished" if state.outcome.ok else "failed"
    if state.restarts and state.restarts[-1].state == "restarting":
        return "restarting"
    if job.hang:
        return "hung"
    arriving = len(state.members) < state.world_size and job.step_seconds is None
    return "starting" if arriving or state.phase in ("launching", "gathering") else "running"


def _rank(member: Member) -> int | None:
    return member.active_rank if member.out in (None, "done") else None


def _rank_status(job: Job, member: Member) -> RankStatus:
    presence = job.presence(member)
    return RankStatus(
        member.initial_rank,
        _rank(member),
        member.host,
        member.pid,
        member.out,
        member.why,
        job.reachable(member),
        presence.heard,
        job.pulse(member),
        presence.pulsed,
        presence.gpu,
        tuple(presence.health.values()),
        presence.stack,
    )


def _pending(job: Job) -> views.PendingRestart | None:
    if (request := job.state.pending) is None:
        return None
    return views.PendingRestart(
        asked_by=request.asked_by,
        reason=request.reason,
        exclude_ranks=request.exclude_ranks,
        exclude_hosts=request.exclude_hosts,
    )
