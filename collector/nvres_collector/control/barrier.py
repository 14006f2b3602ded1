"""Inside a Wrapper: from everyone being ready, through rank assignment, to go and to finish."""

from msgspec.structs import replace

from nvres.wire.restarts import Roster
from nvres_collector.control import restarts, standstill
from nvres_collector.control.blame import Trouble, amend, blame
from nvres_collector.control.job import Job
from nvres_collector.control.state import JobState, Member

_PAUSES_BEFORE_REPEATS = (0.0, 0.0, 0.5, 1.0, 2.0)
"""A fault that comes straight back may be a file server's bad moment."""


def is_ready(state: JobState, member: Member) -> bool:
    standing = member.standing
    return standing.stage == "ready" and standing.generation == state.generation


def is_awaited(state: JobState, member: Member) -> bool:
    if member.out is not None:
        return False
    assigning = state.roster is not None and state.roster_generation == state.generation
    assigning = assigning and member.incarnation in state.roster_ranks
    return not is_ready(state, member) or (assigning and not _is_placed(state, member))


def missing(state: JobState) -> int:
    """How many ranks have never said hello."""
    return state.world_size - sum(member.rank is not None for member in state.members.values())


def gather(job: Job) -> None:
    state = job.state
    if job.waits_for(lambda member: is_awaited(state, member), job.awaited) or missing(state) > 0:
        return
    live = job.live()
    if not _judge_recovery(job):
        return
    if state.roster is None or not all(_is_placed(state, member) for member in live):
        _assign(job, live)
    elif problem := _disagreement(live):
        restarts.stop(job, problem)
    else:
        _go(job, live)


def finish_if_all_returned(job: Job) -> None:
    if job.first_returned_at is None:
        return
    if not job.waits_for(lambda member: _is_at_work(job, member), job.awaited):
        job.state.finished_generation = job.state.generation
        job.state.pending = None
        restarts.note_first_steps(job)
        job.enter("open")


def has_returned(job: Job, member: Member) -> bool:
    standing = member.standing
    return standing.stage == "returned" and standing.generation == job.state.generation


def _is_at_work(job: Job, member: Member) -> bool:
    return member.out is None and member.active_rank is not None and not has_returned(job, member)


def _is_placed(state: JobState, member: Member) -> bool:
    standing, roster = member.standing, state.roster
    answered = roster is not None and standing.roster == roster.number
    return answered and standing.placement is not None and member.incarnation in state.roster_ranks


def _judge_recovery(job: Job) -> bool:
    """Settle the cause now that all have spoken. False while the job must not go on."""
    state, recovery = job.state, job.state.recovery
    if recovery is None or not recovery.begun:
        return True
    if not recovery.judged:
        recovery.judged = True
        if recovery.secondary and (late := standstill.late_for_collective(job)):
            blame(job, Trouble("hang", "never reached a collective that timed out", late))
        same = bool(recovery.signature) and recovery.signature == state.last_signature
        same = same and not any(member.standing.checkpointed for member in job.live())
        state.repeats = state.repeats + 1 if same else 0
        state.last_signature = recovery.signature
        pause = _PAUSES_BEFORE_REPEATS[min(state.repeats, len(_PAUSES_BEFORE_REPEATS) - 1)]
        recovery.not_before = max(recovery.not_before, recovery.noticed + pause)
        if (
            state.policy
            and recovery.signature
            and state.repeats >= state.policy.max_repeated_faults
        ):
            restarts.stop(
                job,
                f"the same fault came {state.repeats + 1} times at the same point "
                "(see max_repeated_faults)",
            )
            return False
    return job.now >= recovery.not_before


def _assign(job: Job, live: list[Member]) -> None:
    state = job.state
    numbered = {m.rank: m for m in state.members.values() if m.rank is not None}
    newcomers = [member for member in live if member.rank is None]
    numbered.update(enumerate(newcomers, start=state.world_size))
    size = state.world_size + len(newcomers)
    if sorted(numbered) != list(range(size)):
        restarts.stop(job, "its ranks disagree on their numbers")
        return
    in_order = [numbered[rank] for rank in range(size)]
    job.decided()
    state.roster_generation, state.assigned = state.generation, job.now
    state.roster_ranks = {m.incarnation: rank for rank, m in enumerate(in_order) if m.out is None}
    state.roster = Roster(
        number=state.serial,
        world_size=size,
        active_world_size=state.active_world_size if state.store else 0,
        terminated=tuple(rank for rank, member in enumerate(in_order) if member.out),
        groups=_key_columns(in_order),
    )


def _key_columns(members: list[Member]) -> tuple[tuple[int, ...], ...]:
    columns = []
    for column in range(max(len(member.standing.keys) for member in members)):
        numbers: dict[tuple[str, ...], int] = {}
        keys = (member.standing.keys[column : column + 1] for member in members)
        columns.append(tuple(numbers.setdefault(key, len(numbers)) for key in keys))
    return tuple(columns)


def _disagreement(live: list[Member]) -> str | None:
    placements = [m.standing.placement for m in live if m.standing.placement]
    active = sorted(p.active_rank for p in placements if p.active_rank is not None)
    if not active:
        return "rank assignment leaves none of the ranks active; its limits need more of them"
    sizes = {(p.world_size, p.active_world_size) for p in placements}
    numbered = sorted(p.rank for p in placements) == list(range(len(live)))
    if numbered and active == list(range(len(active))) and sizes == {(len(live), len(active))}:
        return None
    return "rank_assignment did not give the ranks consecutive numbers and one world size"


def _go(job: Job, live: list[Member]) -> None:
    state = job.state
    for member in state.members.values():
        member.placement = placement = None if member.out else member.standing.placement
        member.rank = placement.rank if placement else None
        if placement and placement.active_rank == 0:
            state.store = member.standing.store
            state.world_size = placement.world_size
            state.active_world_size = placement.active_world_size
    if state.recovery:
        phases = replace(
            state.recovery.record.phases,
            abort=max(member.standing.abort_seconds for member in live),
            checks=max(member.standing.checks_seconds for member in live),
        )
        amend(job, phases=phases)
    job.enter("running")
    restarts.resume(job)
