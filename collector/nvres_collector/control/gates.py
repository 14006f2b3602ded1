"""The abort in two phases: no GPU's communicator is cut until every rank has closed its gate.

A cut ends the peers' collectives with garbage and no error. Behind a closed gate, a rank begins
no update, `atomic()` block or checkpoint, so the garbage reaches nothing that lasts.
"""

from nvres.wire.restarts import GateClosed
from nvres_collector.control.blame import amend
from nvres_collector.control.job import Closing, Job
from nvres_collector.control.state import Member

_USUAL_SECONDS = 0.5
"""A gate that is open for longer is most likely held by a save."""


def on_closed(job: Job, member: Member, closed: GateClosed) -> None:
    job.presence(member).closed = closed
    known = job.closing.generation if job.closing else job.cut
    if _leaves_as_spare(member):
        job.decided()
    elif known is None or closed.generation > known:
        job.closing = Closing(closed.generation, job.now)


def advance(job: Job) -> None:
    if (closing := job.closing) is None:
        return
    generation = closing.generation
    if not _may_have_unknown_ranks(job) and not job.waits_for(
        lambda member: is_open(job, member, generation), closing.awaited
    ):
        job.cut, job.cut_at, job.closing = generation, job.now, None
        _note_step(job, generation)
        job.decided()
    elif not closing.is_slow and job.now - closing.began >= _USUAL_SECONDS:
        closing.is_slow = True
        job.decided()


def note_deserted_save(job: Job) -> None:
    """A rank that was left out may be gone before any word of its gate has arrived."""
    state = job.state
    generation = state.generation - 1
    if job.closing or job.cut == generation or job.save_is_deserted:
        return
    members = state.members.values()
    if any(job.presence(member).atomic for member in job.live()) and any(
        m.active_rank is not None and not is_open(job, m, generation) for m in members
    ):
        job.save_is_deserted = True
        job.decided()


def note_endings(job: Job) -> None:
    """A process's time to die runs from when its node has the order to end it."""
    for member in job.state.members.values() if job.closing or job.restarting else ():
        if member.ending and (node := job.state.nodes.get(member.node)):
            presence = job.presence(member)
            if presence.ending_at is None and job.presence(node).order >= job.state.serial:
                presence.ending_at = job.now


def is_open(job: Job, member: Member, generation: int) -> bool:
    """Whether it may yet keep something of that generation. The deadlines end those who dawdle."""
    standing, presence = member.standing, job.presence(member)
    if member.exited or standing.stage == "left" or standing.generation > generation:
        return False
    # A rank that is out runs no generation after its own.
    last = standing.generation if member.out and presence.has_stood else generation
    if presence.closed and presence.closed.generation >= last:
        return False
    if standing.stage in ("ready", "running"):
        if member.out is None:
            return True
    elif presence.has_stood or member.pid is None or _has_finished(member, generation):
        return False
    return job.reachable(member) or not (_is_killed(job, member) or _is_cut_off(job, member))


def awaits_cut(job: Job, member: Member) -> bool:
    closed, cut = job.presence(member).closed, cut_for(job, member)
    return closed is not None and (cut is None or closed.generation > cut)


def cut_for(job: Job, member: Member) -> int | None:
    """A spare shares no communicator, and the job does not restart when one leaves."""
    if _leaves_as_spare(member) and (closed := job.presence(member).closed):
        return closed.generation
    return job.cut


def cut_for_replaced(job: Job) -> int | None:
    """For a process whose place has gone to another, and whose own word no longer arrives."""
    state = job.state
    has_moved_on = state.phase in ("open", "running") and state.generation > 0
    return state.generation - 1 if has_moved_on else job.cut


def _leaves_as_spare(member: Member) -> bool:
    placement = member.standing.placement
    return member.out is not None and placement is not None and placement.active_rank is None


def _has_finished(member: Member, generation: int) -> bool:
    return member.standing.policy is not None and member.standing.generation == generation


def _may_have_unknown_ranks(job: Job) -> bool:
    """With the journal lost, a rank is known only once it has said hello again."""
    state = job.state
    is_short = bool(state.succeeds) and len(state.members) < state.first_world_size
    return is_short and job.since(state.started) < job.timeouts.heartbeat


def _is_killed(job: Job, member: Member) -> bool:
    """KILL has been sent by now, though a process that is stuck in a driver does not exit."""
    began, launcher, grace = job.presence(member).ending_at, job.state.launcher, job.timeouts.grace
    allowed = launcher.shutdown_timeout if launcher and job.over else grace
    return began is not None and job.now - began >= allowed + grace


def _is_cut_off(job: Job, member: Member) -> bool:
    """The one case in which a gate is given up while it may be open."""
    node = job.state.nodes.get(member.node)
    silence = min(job.silence(member), job.silence(node)) if node else job.silence(member)
    return silence >= job.timeouts.heartbeat and not job.is_silent


def _note_step(job: Job, generation: int) -> None:
    """Pulses count the steps that the CPU has queued."""
    closed = (job.presence(member).closed for member in job.state.members.values())
    steps = [c.step for c in closed if c and c.generation == generation and c.step is not None]
    recovery = job.state.recovery
    if steps and recovery and recovery.record.generation == generation + 1:
        amend(job, step=max(steps))
