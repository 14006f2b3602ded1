"""Operators' restarts: refused with the reason before anything is interrupted, or carried out."""

from collections import Counter

from nvres.wire.operator import RestartRequest, Verdict
from nvres.wire.restarts import Policy, Saved
from nvres.wire.text import name_ranks
from nvres_collector.control.evictions import ASKED_BY
from nvres_collector.control.hangs import JobProgress
from nvres_collector.control.job import Job, Presence
from nvres_collector.control.launchers import LauncherHandler
from nvres_collector.control.members import Member, name_members
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.control.reruns import EXEC_IS_AWAY
from nvres_collector.control.restarts import Trouble

_SAVE_SKEW_SECONDS = 10.0
"""How long ranks that have saved wait for one that neither saves nor waits for them."""
_RANKS_LOOKED_AT_PER_SECOND = 50_000
"""Each rank's save calls for another look at all of them."""


class OperatorHandler:
    def __init__(self, protocol: RestartProtocol, launchers: LauncherHandler) -> None:
        self._job, self._protocol, self._launchers = protocol.job, protocol, launchers
        self._requests = protocol.job.state.requests
        self._saved_in: int | None = None
        self._first_saved_at = self._look_at = 0.0

    def request_restart(self, request: RestartRequest) -> Verdict:
        if request.id not in self._requests.verdicts:
            self._requests.remember(request, self._decide(request))
        return self._requests.verdicts[request.id]

    def on_saved(self, presence: Presence, saved: Saved) -> None:
        job = self._job
        if saved.generation != job.generation or not self._requests.pending:
            return
        presence.saved_in = saved.generation
        if self._saved_in != saved.generation:
            self._saved_in, self._first_saved_at = saved.generation, job.now
        if saved.problem:
            job.state.lost_steps.note_unsaved(saved.problem)

    def defer(self, request: RestartRequest) -> None:
        """Has the ranks save. What they saved for a request that was dropped is old by now."""
        job = self._job
        if self._requests.pending is None and self._saved_in == job.generation:
            self._saved_in = None
            for member in job.members:
                job.contact.of(member).saved_in = None
        self._requests.defer(request)

    def is_saved(self) -> bool:
        """Ranks that have saved stand still, so the others soon save too or wait for them."""
        job = self._job
        if self._saved_in != job.generation or job.now < self._look_at:
            return False
        self._look_at = job.now + len(job.members) / _RANKS_LOOKED_AT_PER_SECOND
        progress = JobProgress.now(job)
        progress.compare_collectives()
        is_patient = job.clock.since(self._first_saved_at) < _SAVE_SKEW_SECONDS
        for rank in progress.ranks:
            presence = job.contact.of(rank.member)
            if presence.saved_in == job.generation:
                continue
            will_save = rank.pulse.atomic or rank.member.capabilities.saves_on_request
            waits = presence.pulsed > self._first_saved_at and rank.waits and rank.still > 0
            if will_save or (is_patient and not waits):
                return False
        return True

    def restart_after_checkpoint(self) -> None:
        job, request = self._job, self._requests.pending
        assert request
        if problem := why_refused(job, request):
            self._requests.drop_pending()
            job.record("order", f"dropped the restart that {request.asked_by} asked for: {problem}")
        else:
            self._carry_out(request)

    def _decide(self, request: RestartRequest) -> Verdict:
        job, pending = self._job, self._requests.pending
        if pending and pending.asked_by == ASKED_BY:
            pending = None  # An eviction gives way to an operator.
        if problem := why_refused(job, request):
            return Verdict("refused", problem, job.generation)
        if job.restarts.under_way:
            job.record("order", f"{request.asked_by} asked for a restart during this one")
            self._carry_out(request)
            return Verdict("merged", "a restart is under way already", job.generation)
        if request.when == "now":
            self._carry_out(request)
            return Verdict("accepted", "restarting now", job.generation)
        if pending and _left_out(request) not in ("", _left_out(pending)):
            problem = "another restart waits for the checkpoint; restart now to replace it"
            return Verdict("refused", problem, job.generation)
        if pending:
            why = "a restart waits for the checkpoint already"
            return Verdict("merged", why, job.generation + 1)
        self.defer(request)
        job.record("order", f"{request.asked_by} asked for a restart after the next checkpoint")
        return Verdict("accepted", "restarting after the next checkpoint", job.generation + 1)

    def _carry_out(self, request: RestartRequest) -> None:
        leaving = _excluded(self._job, request)
        without = _left_out(request) and f"without {_left_out(request)}"
        detail = "; ".join(filter(None, (request.reason, without)))[:1000]
        self._protocol.restart(Trouble("operator", detail, leaving, asked_by=request.asked_by))
        why = f"left out by {request.asked_by}"
        for member in leaving:
            self._protocol.remove(member, "excluded", why)
        self._launchers.exclude(leaving, request.exclude_hosts, why)
        self._job.members.exclude_hosts(request.exclude_hosts)


def why_not_restartable(job: Job) -> str | None:
    phase, policy, is_restarting = job.phase, job.members.policy, job.restarts.under_way
    if phase.is_over:
        return "the job has ended" if phase.is_final else "the job is stopping"
    if phase.is_starting and not is_restarting:
        return "the job is still starting; try again when it runs"
    if not phase.in_wrapper and (problem := _why_no_rerun(job)):
        return problem
    must_leave = job.members.that_are("needs_new_process")
    if not job.nodes.launcher and any(member.out is None for member in must_leave):
        return "on its version of torch the job cannot restart in place; start it with nvres-run"
    limit = policy.max_iterations if policy else None
    iteration = job.generation - job.lifecycle.call_began + (not is_restarting)
    if limit is not None and iteration >= limit:
        return f"a restart would end the job, whose RetryController allows {limit} iterations"
    return None


def _why_no_rerun(job: Job) -> str | None:
    if job.nodes.is_under_ray:
        return "Ray Train restarts its own workers; end one, with FailureConfig(max_failures=N) set"
    if (problem := job.why_no_new_processes()) or job.nodes.launcher:
        return problem
    node = job.nodes.exec_node
    return None if node and job.contact.reaches(node) else EXEC_IS_AWAY


def why_refused(job: Job, request: RestartRequest) -> str | None:
    if problem := why_not_restartable(job):
        return problem
    # Numbers change only when a generation starts to run, so one that is aborting still counts.
    if request.generation not in (None, job.generation, job.generation - job.restarts.under_way):
        return f"the job has moved on to generation {job.generation}; look again, then ask again"
    if problem := _why_unknown(job, request):
        return problem
    is_unwrapped = job.phase.trains and not job.phase.in_wrapper
    if request.when == "checkpoint" and is_unwrapped and not job.members.count("saves_on_request"):
        return "nothing in the job reports checkpoints; restart now, or use nvres.Resume"
    leaving = _excluded(job, request)
    if leaving and not (job.nodes.launcher or job.phase.in_wrapper):
        return "the command chooses its own ranks; to leave some out, launch with nvres-run"
    return _why_too_few(job, request, leaving) if leaving else None


def _why_unknown(job: Job, request: RestartRequest) -> str | None:
    live = job.members.live() if request.exclude_ranks or request.exclude_hosts else []
    if unknown := set(request.exclude_ranks).difference(member.active_rank for member in live):
        return f"the job has no active {name_ranks(unknown)}; see `nvres status`"
    if not request.exclude_hosts:
        return None
    hosts = {member.host for member in live} | {node.host for node in job.nodes}
    if strangers := set(request.exclude_hosts) - hosts:
        return f"the job has no host {min(strangers)!r}; see `nvres status`"
    return None


def _why_too_few(job: Job, request: RestartRequest, leaving: list[Member]) -> str | None:
    policy, hosts = job.members.policy or Policy(), set(request.exclude_hosts)
    if not job.nodes.launcher and (needed := [m for m in leaving if m.capabilities.hosts_store]):
        return f"{name_members(needed)} hosts the application's store, so the job needs it"
    gone = {member.initial_rank for member in leaving}
    left = [member for member in job.members.live() if member.initial_rank not in gone]
    vacancies = sum(node.host in hosts for node in job.nodes.with_role("active"))
    spares = [node for node in job.contact.spare_nodes() if node.host not in hosts][:vacancies]
    stand_ins = sum(len(node.slots) for node in spares)
    for column, least in enumerate(() if stand_ins else policy.group_sizes):
        sizes = Counter(member.status.keys[column : column + 1] for member in left)
        left = [m for m in left if sizes[m.status.keys[column : column + 1]] >= least]
    count = len(left) + stand_ins
    active = count - count % policy.divisible_by
    if count < policy.min_world_size or active < max(policy.min_active_world_size, 1):
        least = max(policy.min_world_size, policy.min_active_world_size, policy.divisible_by)
        return f"that would leave {count} ranks, and the job needs at least {least}"
    return None


def _excluded(job: Job, request: RestartRequest) -> list[Member]:
    ranks, hosts = set(request.exclude_ranks), set(request.exclude_hosts)
    live = job.members.live() if ranks or hosts else []
    return [m for m in live if m.active_rank in ranks or m.host in hosts]


def _left_out(request: RestartRequest) -> str:
    names = [name_ranks(request.exclude_ranks)] if request.exclude_ranks else []
    return ", ".join([*names, *sorted(request.exclude_hosts)])
