"""What an eviction would take: how long the job's restart lasts, and which steps it would lose."""

from itertools import chain
from statistics import median_low

from nvres.wire.fault_cost import FaultCost
from nvres_collector.control.evictions import Eviction
from nvres_collector.control.job import Job
from nvres_collector.control.members import Member
from nvres_collector.control.operators import why_not_restartable
from nvres_collector.control.status import EvictionTerms

_RESTARTS_AVERAGED = 5
NO_SPARE = "no spare node stands by"
_LOSS_UNKNOWN = (
    "nvres can neither have the script save nor tell which steps it would lose; "
    "use nvres.Resume, or save inside a Wrapper's atomic()"
)
NOT_SAVED = "the job was asked for a checkpoint, and saved none that it would go on from"


def note_startup(job: Job) -> None:
    """Measured as a restart is, for a job that has had none."""
    if job.state.evictions.startup_seconds is not None or job.generation or not job.phase.trains:
        return
    if job.step_seconds and (first_step := job.contact.slowest_first_step()) is not None:
        # Until the last worker had started, fork servers were importing what a spare's has already.
        began = max(job.contact.joined_at, job.state.started)
        to_wrapper = max(job.lifecycle.phase_began - began, 0)
        job.state.evictions.note_startup(min(to_wrapper + first_step, job.now - began))


def eviction_terms(job: Job) -> EvictionTerms:
    steps = 0 if saves_first(job) else _steps_at_risk(job)
    obstacle = ""
    if is_on(job):
        unsaved = job.state.evictions.unsaved_in == job.generation
        obstacle = (
            why_not_restartable(job)
            or (steps is None and (NOT_SAVED if unsaved else _LOSS_UNKNOWN))
            or ("" if job.contact.spare_nodes() else NO_SPARE)
        )
    slow_anywhere, profiled = job.state.evictions.slow_anywhere, profiled_ranks(job)
    return EvictionTerms(
        _restart_seconds(job), steps, is_on(job), obstacle, slow_anywhere, profiled
    )


def profiled_ranks(job: Job) -> frozenset[int]:
    """A restart in place keeps a process, and so what the profiler has left in it."""
    return frozenset(
        member.active_rank
        for number, incarnation in job.state.evictions.profiled.items()
        if (member := job.members.get(number)) and member.incarnation == incarnation
        if member.active_rank is not None and not member.out
    )


def is_on(job: Job) -> bool:
    return job.nodes.launcher is not None and job.nodes.launcher.evict_stragglers


def _restart_seconds(job: Job) -> float | None:
    """A spare needs new processes, so a restart in place counts only if nothing else is known."""
    anew: list[float] = []
    in_place: list[float] = []
    for restart in job.restarts.history:
        if restart.seconds is not None and restart.phases.first_step is not None:
            seconds = restart.seconds - (restart.phases.detect or 0)
            (in_place if restart.how == "in_process" else anew).append(seconds)
    if not anew and (startup := job.state.evictions.startup_seconds) is not None:
        return startup
    return median_low((anew or in_place)[-_RESTARTS_AVERAGED:]) if anew or in_place else None


# What a restart would lose


def _rank_0(job: Job) -> Member | None:
    """It is nearly always the first, and then no other is looked at."""
    members = chain(filter(None, [job.members.get(0)]), job.members)
    return next((member for member in members if member.active_rank == 0 and not member.out), None)


def _fault_cost(job: Job) -> FaultCost | None:
    """Only a job whose state nvres restores by itself reports one."""
    first = _rank_0(job)
    costs = (
        each
        for each in (job.contact.of(first).symptoms if first else ())
        if isinstance(each, FaultCost) and each.generation == job.generation
    )
    return next(costs, None)


def saves_first(job: Job) -> bool:
    """Whether the restart can wait for a checkpoint, and so lose no step."""
    first = _rank_0(job)
    if first is None or job.state.evictions.unsaved_in == job.generation:
        return False
    saves_by_itself = job.phase.in_wrapper and not first.capabilities.reports_resume
    return first.capabilities.saves_on_request or saves_by_itself


def _steps_at_risk(job: Job) -> int | None:
    """Without a checkpoint, the evicted node's state comes from its copy on another one."""
    first, cost = _rank_0(job), _fault_cost(job)
    if first is None or cost is None:
        return None
    # In a Wrapper the figure counts on survivors, and these jobs would have none.
    ends_all = first.capabilities.hosts_store or first.capabilities.needs_new_process
    return None if job.phase.in_wrapper and ends_all else cost.host


def is_trainer(job: Job) -> bool:
    """Whether a trainer decides what the next start loads, and not nvres or the script itself."""
    first = _rank_0(job)
    if first is None or first.capabilities.keeps_progress or _fault_cost(job):
        return False
    return first.capabilities.reports_resume


def has_usable_checkpoint(job: Job, eviction: Eviction) -> bool:
    """A trainer's checkpoint is named to the collector only if the next start will load it."""
    if (trained := job.state.lost_steps.trained) and trained.why_unsaved:
        return False
    return not eviction.is_trainer or bool(job.nodes.checkpoint.partition("\n")[0])
