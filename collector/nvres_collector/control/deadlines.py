"""What happens when time passes in silence. Nothing else in the core acts on a timer."""

from nvres.wire.text import name_ranks
from nvres_collector.control import barrier, gates, restarts, standstill
from nvres_collector.control.blame import Trouble
from nvres_collector.control.job import Job
from nvres_collector.control.standstill import Sighting
from nvres_collector.control.state import Member, Node

GHOST_SECONDS = 120.0


def enforce(job: Job) -> None:
    state = job.state
    if state.phase in ("open", "running"):
        sightings = standstill.sight(job)
        job.hang = standstill.find_hang(job, sightings)
        _end_hang(job, sightings)
    if state.phase == "running" and not job.is_silent:
        _end_completion(job)
    elif state.phase == "gathering" and not job.is_silent:
        _end_gathering(job)
        if job.restarting:
            gates.note_deserted_save(job)
    elif state.phase == "stopping" and not state.launcher:
        _end_stopping(job)
    restarts.end_lingerers(job, job.timeouts.hard)
    if state.phase != "ended" and _is_ghost(job):
        restarts.abandon(job, f"nothing was heard from it for {GHOST_SECONDS:.0f} s")


def _end_hang(job: Job, sightings: list[Sighting]) -> None:
    state = job.state
    limit = job.timeouts.soft if state.phase == "running" else None
    if limit is None and state.launcher:
        limit = state.launcher.hang_timeout
    if limit is None or not (stuck := _hung(job, sightings, limit)):
        return
    first = stuck[0]
    stack = job.presence(first.member).stack or ""
    point = (first.pulse.step, first.pulse.collectives if first.pulse.step is None else None)
    line = stack.rstrip().rpartition('File "')[2].partition("\n")[0]
    trouble = Trouble(
        "hang",
        f"{standstill.where(first)}, with no progress for {first.idle:.0f} s",
        [s.member for s in stuck],
        traceback=stack,
        signature=f"hang at {line}, {point}",
        age=first.idle,
    )
    restarts.restart(job, trouble)


def _hung(job: Job, sightings: list[Sighting], limit: float) -> list[Sighting]:
    overdue = [s for s in sightings if s.idle >= limit]
    if not overdue:
        return []
    if len(overdue) == len(sightings):
        if standstill.is_heard(job, sightings):
            return standstill.culprits(sightings)
        return []
    # Someone is still at work, so only a rank that is evidently late for a collective is hung.
    standstill.compare(sightings)
    return [s for s in overdue if s.behind and not s.silent and not s.waits]


def _end_completion(job: Job) -> None:
    if job.first_returned_at is None:
        return
    if job.since(max(job.first_returned_at, job.protected_at)) >= job.timeouts.completion:
        late = [member for member in job.active() if not barrier.has_returned(job, member)]
        detail = "did not return within completion_timeout of the first rank"
        restarts.restart(job, Trouble("hang", detail, late, signature=detail))


def _end_gathering(job: Job) -> None:
    state, timeouts = job.state, job.timeouts
    awaited = [member for member in state.members.values() if barrier.is_awaited(state, member)]
    restarting = job.restarting
    # At the start, a rank may be busy for long before its Wrapper. That shrinks no job.
    unstarted = [] if restarting else [m for m in awaited if not _has_entered(job, m)]
    record = state.recovery.record if state.recovery else None
    hung = set(record.ranks) if record and record.cause == "hang" else set()
    hung_gpus = standstill.hung_gpus(job, hung) if awaited else set()
    for member in awaited:
        if not (restarting or _has_entered(job, member)):
            continue
        stuck_for = (record.phases.detect or 0) if record and member.label in hung else 0
        if why := _why_overdue(job, member, stuck_for, member.initial_rank in hung_gpus):
            restarts.lose(job, member, Trouble("hang", why, [member]), end=True)
    lacking = unstarted or barrier.missing(state) > 0
    if lacking and job.since(state.phase_began) >= timeouts.barrier:
        present = {member.initial_rank for member in state.members.values()}
        absent = {m.initial_rank for m in unstarted} | (set(range(state.world_size)) - present)
        restarts.stop(
            job,
            f"{name_ranks(absent)} did not reach the Wrapper within barrier_timeout "
            f"({timeouts.barrier:g} s)",
        )


def _has_entered(job: Job, member: Member) -> bool:
    standing = member.standing
    return standing.stage != "outside" and standing.generation >= job.state.call_began


def _why_overdue(job: Job, member: Member, stuck_for: float, gpu_hangs: bool) -> str | None:
    """`stuck_for` is how long it had been hung when the restart began."""
    state, timeouts = job.state, job.timeouts
    if member.standing.stage == "outside":
        if job.since(max(state.phase_began, member.started)) >= timeouts.barrier:
            return "did not reach the Wrapper within barrier_timeout"
        return None
    presence = job.presence(member)
    if presence.saving and job.node_is_reachable(member):
        presence.busy_at = job.now
        return None
    if not job.reachable(member):
        return _why_silence_is_too_long(job, member)
    allowed = timeouts.hard
    if barrier.is_ready(state, member) or state.recovery is None:
        waited = job.since(max(state.assigned, state.phase_began))
        return "did not finish rank assignment" if waited >= allowed else None
    if gates.awaits_cut(job, member):
        return None
    waited = job.since(max(state.phase_began, presence.busy_at, job.cut_at))
    if gpu_hangs and waited >= timeouts.grace:
        return "has a GPU kernel that does not end, and no abort can end it"
    if not presence.recovering:
        allowed = max(allowed - stuck_for, min(allowed, timeouts.grace))
    return "did not abort within hard_timeout" if waited >= allowed else None


def _why_silence_is_too_long(job: Job, member: Member) -> str | None:
    silence, timeouts = job.silence(member), job.timeouts
    if not job.node_is_reachable(member):
        return "did not respond within heartbeat_timeout" if silence >= timeouts.heartbeat else None
    # If it waits for its GPU with the GIL held, it can neither close its gate nor be freed.
    if (closing := job.closing) and gates.is_open(job, member, closing.generation):
        overdue = min(silence, job.since(closing.began)) >= timeouts.grace
        # A new collector has heard nobody yet.
        if overdue and silence >= job.reach_seconds and restarts.can_replace(job):
            return "is replaced, since it does not answer, as when a GPU call holds the GIL"
    return "did not respond within hard_timeout" if silence >= timeouts.hard else None


def _end_stopping(job: Job) -> None:
    """A rank that cannot obey the order to stop has to be ended."""
    if job.since(job.state.phase_began) < job.timeouts.hard:
        return
    for member in job.live():
        if gates.awaits_cut(job, member) and job.reachable(member):
            continue
        if not job.presence(member).closed or job.since(job.cut_at) >= job.timeouts.hard:
            member.ending = member.standing.stage != "outside"
            restarts.remove(job, member, "lost", "did not stop within hard_timeout")


def _is_ghost(job: Job) -> bool:
    """Spares don't count, and are not promoted: the silent ranks may be training all the same."""
    state = job.state
    if job.since(state.phase_began) < GHOST_SECONDS:
        return False
    voices: list[Member | Node] = [*job.active()] if state.phase == "running" else [*job.live()]
    hosts = {voice.node for voice in voices if isinstance(voice, Member)}
    any_host = not hosts and state.phase != "running"
    voices += [node for node in state.nodes.values() if node.id in hosts or any_host]
    return all(job.silence(voice) >= GHOST_SECONDS for voice in voices)
