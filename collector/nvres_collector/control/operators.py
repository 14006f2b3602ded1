"""Operators' restarts: refused with the reason before anything is interrupted, or carried out."""

from collections import Counter

from nvres.wire.operator import RestartRequest, Verdict
from nvres.wire.restarts import Policy
from nvres.wire.text import name_ranks
from nvres_collector.control import launchers, restarts, standstill
from nvres_collector.control.blame import Trouble
from nvres_collector.control.job import Job
from nvres_collector.control.state import Member

_KEPT_VERDICTS = 64
_SAVE_SKEW_SECONDS = 10.0
"""How long ranks that have saved wait for one that neither saves nor waits for them."""


def why_not_restartable(job: Job) -> str | None:
    state = job.state
    if job.over:
        return "the job has ended" if state.phase == "ended" else "the job is stopping"
    if state.phase in ("launching", "gathering") and not job.restarting:
        return "the job is still starting; try again when it runs"
    if state.phase == "open" and state.launcher is None:
        return (
            "the job cannot restart itself; start it with nvres-run, "
            "or wrap its training function in nvres.inprocess.Wrapper"
        )
    if state.launcher is None and any(member.traits.needs_new_process for member in job.live()):
        return "on its version of torch the job cannot restart in place; start it with nvres-run"
    limit = state.policy.max_iterations if state.policy else None
    iteration = state.generation - state.call_began + (not job.restarting)
    if limit is not None and iteration >= limit:
        return f"a restart would end the job, whose RetryController allows {limit} iterations"
    return None


def request_restart(job: Job, request: RestartRequest) -> Verdict:
    state = job.state
    if request.id not in state.verdicts:
        state.verdicts[request.id] = _decide(job, request)
        if len(state.verdicts) > _KEPT_VERDICTS:
            del state.verdicts[next(iter(state.verdicts))]
    return state.verdicts[request.id]


def restart_if_saved(job: Job) -> None:
    """Ranks that have saved stand still, so the others soon save too or wait for them."""
    request = job.state.pending
    if request is None or job.first_saved_at is None:
        return
    sightings = standstill.sight(job)
    standstill.compare(sightings)
    patient = job.since(job.first_saved_at) < _SAVE_SKEW_SECONDS
    for sighting in sightings:
        presence = job.presence(sighting.member)
        if presence.saved:
            continue
        if sighting.pulse.atomic or sighting.member.traits.saves_on_request:
            return
        settled = presence.pulsed > job.first_saved_at and sighting.waits and sighting.still > 0
        if patient and not settled:
            return
    if problem := why_refused(job, request):
        job.state.pending = None
        job.record("order", f"dropped the restart that {request.asked_by} asked for: {problem}")
        job.decided()
    else:
        _carry_out(job, request)


def _decide(job: Job, request: RestartRequest) -> Verdict:
    state = job.state
    if problem := why_refused(job, request):
        return Verdict("refused", problem, state.generation)
    if job.restarting:
        job.record("order", f"{request.asked_by} asked for a restart during this one")
        _carry_out(job, request)
        return Verdict("merged", "a restart is under way already", state.generation)
    if request.when == "now":
        _carry_out(job, request)
        return Verdict("accepted", "restarting now", state.generation)
    if state.pending is not None:
        if _left_out(request) not in ("", _left_out(state.pending)):
            problem = "another restart waits for the checkpoint; restart now to replace it"
            return Verdict("refused", problem, state.generation)
        return Verdict("merged", "a restart waits for the checkpoint already", state.generation + 1)
    state.pending = request
    job.record("order", f"{request.asked_by} asked for a restart after the next checkpoint")
    job.decided()
    return Verdict("accepted", "restarting after the next checkpoint", state.generation + 1)


def why_refused(job: Job, request: RestartRequest) -> str | None:
    state = job.state
    if problem := why_not_restartable(job):
        return problem
    # Numbers change only when a generation starts to run, so one that is aborting still counts.
    if request.generation not in (None, state.generation, state.generation - job.restarting):
        return f"the job has moved on to generation {state.generation}; look again, then ask again"
    live = job.live()
    if unknown := set(request.exclude_ranks) - {member.active_rank for member in live}:
        return f"the job has no active {name_ranks(unknown)}; see `nvres status`"
    hosts = {member.host for member in live} | {node.host for node in state.nodes.values()}
    if strangers := set(request.exclude_hosts) - hosts:
        return f"the job has no host {min(strangers)!r}; see `nvres status`"
    saves = any(member.traits.saves_on_request for member in live)
    if request.when == "checkpoint" and state.phase == "open" and not saves:
        return "nothing in the job reports checkpoints; restart now, or use nvres.Resume"
    leaving = _excluded(job, request)
    return _why_too_few(job, request, leaving) if leaving else None


def _why_too_few(job: Job, request: RestartRequest, leaving: list[Member]) -> str | None:
    state, policy = job.state, job.state.policy or Policy()
    if state.launcher is None and (keepers := [m for m in leaving if m.traits.hosts_store]):
        return f"{restarts.who(keepers)} hosts the application's store, so the job needs it"
    gone = {member.initial_rank for member in leaving}
    left = [member for member in job.live() if member.initial_rank not in gone]
    count = len(left) + launchers.stand_ins(job, request.exclude_hosts)
    if count == len(left):
        for column, least in enumerate(policy.group_sizes):
            sizes = Counter(member.standing.keys[column : column + 1] for member in left)
            left = [m for m in left if sizes[m.standing.keys[column : column + 1]] >= least]
        count = len(left)
    active = count - count % policy.divisible_by
    if count < policy.min_world_size or active < max(policy.min_active_world_size, 1):
        needed = max(policy.min_world_size, policy.min_active_world_size, policy.divisible_by)
        return f"that would leave {count} ranks, and the job needs at least {needed}"
    return None


def _excluded(job: Job, request: RestartRequest) -> list[Member]:
    ranks, hosts = set(request.exclude_ranks), set(request.exclude_hosts)
    return [m for m in job.live() if m.active_rank in ranks or m.host in hosts]


def _left_out(request: RestartRequest) -> str:
    names = [name_ranks(request.exclude_ranks)] if request.exclude_ranks else []
    return ", ".join([*names, *sorted(request.exclude_hosts)])


def _carry_out(job: Job, request: RestartRequest) -> None:
    leaving = _excluded(job, request)
    without = _left_out(request) and f"without {_left_out(request)}"
    detail = "; ".join(filter(None, (request.reason, without)))[:1000]
    restarts.restart(job, Trouble("operator", detail, leaving, asked_by=request.asked_by))
    why = f"left out by {request.asked_by}"
    for member in leaving:
        restarts.remove(job, member, "excluded", why)
    launchers.exclude(job, leaving, request.exclude_hosts, why)
    job.state.excluded_hosts = sorted({*job.state.excluded_hosts, *request.exclude_hosts})
