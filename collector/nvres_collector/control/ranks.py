"""What each message from a rank means for its job."""

from nvres.wire import limits
from nvres.wire.nodes import Exited
from nvres.wire.restarts import Fault, GateClosed, Goodbye, RankStatus
from nvres.wire.telemetry import Health, Pulse
from nvres_collector.control import gates, restarts
from nvres_collector.control.blame import Trouble, blame
from nvres_collector.control.job import Job, Presence
from nvres_collector.control.state import Member, Recovery
from nvres_collector.control.status import RankTimings

_MOST_HEALTH_EVENTS = 500
"""For one process. A check that flaps beyond this still shows, but no longer on the timeline."""


def on_pulse(job: Job, member: Member, presence: Presence, pulse: Pulse) -> None:
    state = job.state
    presence.recovering, presence.saving = pulse.recovering, pulse.atomic and pulse.protected
    presence.atomic = pulse.atomic
    if pulse.copied > presence.copied:
        presence.copied, presence.busy_at = pulse.copied, job.now
    if pulse.gpu is not None:
        presence.gpu = pulse.gpu
    if pulse.generation != state.generation or member.out is not None:
        return
    if pulse.still == 0 and job.now - presence.stack_asked > 10:
        presence.stack = None
    presence.pulse, presence.pulsed = pulse, job.now
    if pulse.protected:
        job.protected_at = job.now
    if pulse.timings is not None and (rank := member.active_rank) is not None:
        job.actions.append(RankTimings(state.run, state.generation, rank, pulse.timings))


def on_standing(job: Job, member: Member, standing: RankStatus) -> None:
    state = job.state
    member.standing, presence = standing, job.presence(member)
    presence.has_stood |= member.seen > presence.backlog
    if member.out is not None or standing.stage == "outside":
        return
    job.unsettled = True
    state.policy = standing.policy or state.policy
    if standing.stage == "left":
        _leave(job, member)
        return
    if state.succeeds and not job.over:
        if _is_left_behind(job, member):
            _drop_if_left_behind(job, member)
            return
        _adopt(job, member, standing)
    _catch_up(job, standing)
    if standing.stage == "returned" and standing.generation == state.generation:
        job.first_returned_at = job.first_returned_at or job.now
    elif standing.stage == "ready" and state.phase == "open":
        _begin_call(job, standing)
    elif state.phase == "running" and standing.generation > state.generation:
        restarts.restart(job, Trouble("exception", "left the function", [member], secondary=True))


def on_gate_closed(job: Job, member: Member, closed: GateClosed) -> None:
    state = job.state
    gates.on_closed(job, member, closed)
    # Its fault went with the journal, or it gave up a hang while it had no collector.
    if member.out is None and state.phase == "running" and closed.generation == state.generation:
        restarts.restart(job, Trouble("exception", "left the function", [member], secondary=True))


def on_fault(job: Job, member: Member, fault: Fault) -> None:
    state = job.state
    if member.out is not None:
        return
    trouble = Trouble(
        fault.cause,
        fault.summary,
        [] if fault.of_peer else [member],
        fault.traceback,
        fault.signature,
        fault.secondary,
    )
    if fault.ends == "job":
        if not job.over and state.restarts and state.recovery is None:
            _blame_last_restart(job)
        restarts.stop(job, fault.summary)
    elif fault.ends == "rank" and fault.cause == "membership":
        restarts.remove(job, member, "excluded", fault.summary)
    elif fault.ends == "rank":
        restarts.lose(job, member, trouble)
    elif fault.generation == state.generation and state.phase == "running":
        restarts.restart(job, trouble)
    elif state.recovery and fault.generation + 1 == state.recovery.record.generation:
        blame(job, trouble)


def on_goodbye(job: Job, member: Member, goodbye: Goodbye) -> None:
    if member.worker is None:  # A launcher knows better how its workers end.
        on_exit(job, member, Exited(member.incarnation, goodbye.code))


def on_exit(job: Job, member: Member, exited: Exited) -> None:
    if member.out == "done" and job.state.outcome and not job.state.outcome.ok:
        return  # It did as it was told.
    # One that cannot reach the collector finishes on its own.
    finished_alone = job.first_returned_at is not None and not job.reachable(member)
    inside = member.standing.stage in ("ready", "running") and not (job.over or finished_alone)
    if exited.code == 0 and not inside:
        if member.out is None:
            restarts.remove(job, member, "done", "exited")
    elif exited.code is not None or member.out is None:
        restarts.lose(job, member, Trouble("died", exited.in_words(), [member], exited.traceback))


def on_health(job: Job, member: Member, health: Health) -> None:
    known = job.presence(member).health
    before = known.get(health.check)
    if before == health or (before is None and len(known) >= limits.HEALTH_CHECKS):
        return
    known[health.check] = health
    if health.status == "fail" and health.broken == "hardware":
        member.bad_hardware = job.changed = True
    presence = job.presence(member)
    if "fail" in (health.status, before and before.status):
        presence.health_events += 1
        if presence.health_events > _MOST_HEALTH_EVENTS:
            return
        result = {"pass": "passes", "fail": "failed", "unknown": "is unknown"}[health.status]
        detail = f": {health.detail}" if health.detail else ""
        text = f"rank {member.label} on {member.host}: check {health.check} {result}{detail}"
        job.record("health", text, [member.label])


def _leave(job: Job, member: Member) -> None:
    """It left the Wrapper, and no fault of its own is known."""
    state = job.state
    was_running = state.phase == "running" and member.active_rank is not None
    # Its fault, or the order that sent it away, may have gone with the journal.
    is_lost = member.standing.forced_out and not job.over
    restarts.remove(job, member, "lost" if is_lost else "done", "left the job")
    if was_running:
        restarts.restart(job, Trouble("membership", "left the job", [member]))


def _begin_call(job: Job, standing: RankStatus) -> None:
    state = job.state
    if state.finished_generation == state.generation:
        if standing.generation <= state.generation:
            return  # A spare that has yet to hear of the finish.
        state.generation += 1
        state.call_began = state.generation
    state.roster = None
    job.enter("gathering")


def _adopt(job: Job, member: Member, standing: RankStatus) -> None:
    """With no journal to go by, take the ranks' word for where the job stands."""
    state, placement = job.state, standing.placement
    # What a rank said first may be an old event that it sent again, with an earlier numbering.
    is_current = standing.stage != "ready" and standing.generation >= state.generation
    if (member.placement and not is_current) or placement is None or state.store is not None:
        return
    if standing.stage == "ready" and standing.generation == 0:
        return  # Nothing has run, and its placement may never have been agreed on.
    member.placement, member.rank = placement, placement.rank
    state.world_size, state.active_world_size = placement.world_size, placement.active_world_size
    if state.phase == "open":
        ran = standing.generation - (standing.stage == "ready")
        state.generation, state.call_began = ran, standing.call_began
        job.enter("running")


def _is_left_behind(job: Job, member: Member) -> bool:
    """No generation runs until all of its members are ready for it."""
    state, standing = job.state, member.standing
    ran = state.generation - (state.phase == "gathering")
    return standing.placement is not None and standing.generation < ran


def _drop_if_left_behind(job: Job, member: Member) -> None:
    """Only the journal knew that it was out. An old event that it sends again proves nothing."""
    if job.presence(member).has_stood and _is_left_behind(job, member):
        restarts.remove(job, member, "lost", "the job has gone on without it")
        member.rank = member.placement = None


def _catch_up(job: Job, standing: RankStatus) -> None:
    """A journal that could not be written is behind the ranks, and generations never go back."""
    state = job.state
    ran = standing.generation - (standing.stage == "ready")
    overtaken = ran > state.generation or (ran == state.generation and state.phase == "gathering")
    if overtaken and standing.placement and not job.over:
        state.generation, state.call_began = ran, standing.call_began
        state.roster, state.pending = None, None
        job.enter("running")
        for member in job.live() if state.succeeds else ():
            _drop_if_left_behind(job, member)
        restarts.resume(job)


def _blame_last_restart(job: Job) -> None:
    """A limit that ends the job just after a restart was reached because of that restart."""
    last = job.state.restarts[-1]
    if last.generation == job.state.generation:
        job.state.recovery = Recovery(last, job.now)
