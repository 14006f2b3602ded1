"""The abort in two phases: no GPU's communicator is cut until every rank has closed its gate.

A cut ends the peers' collectives with garbage and no error. Behind a closed gate, a rank begins
no update, `atomic()` block or checkpoint, so the garbage reaches nothing that lasts.
"""

from nvres.wire.restarts import GateClosed
from nvres_collector.core.blame import amend
from nvres_collector.core.job import Closing, Job
from nvres_collector.core.state import Member

_USUAL_SECONDS = 0.5
"""A gate that is open for longer is most likely held by a save."""


def on_closed(job: Job, member: Member, closed: GateClosed) -> None:
    job.presence(member).closed = closed
    known = job.closing.generation if job.closing else job.cut
    if known is None or closed.generation > known:
        job.closing = Closing(closed.generation, job.now)


def advance(job: Job) -> None:
    if (closing := job.closing) is None:
        return
    generation = closing.generation
    if not job.waits_for(lambda member: is_open(job, member, generation), closing.awaited):
        job.cut, job.cut_at, job.closing = generation, job.now, None
        _note_step(job, generation)
        job.decided()
    elif not closing.is_slow and job.now - closing.began >= _USUAL_SECONDS:
        closing.is_slow = True
        job.decided()


def is_open(job: Job, member: Member, generation: int) -> bool:
    """Whether it may yet keep something of that generation. The deadlines end those who dawdle."""
    standing, presence = member.standing, job.presence(member)
    if member.exited or standing.stage not in ("ready", "running"):
        return False
    if standing.generation > generation:
        return False
    if presence.closed and presence.closed.generation >= generation:
        return False
    if member.out is None or job.reachable(member):
        return True
    # Silent and given up for lost. Where it can be ended, that comes first, since it may wake.
    killed = member.ending and job.since(presence.out_at) >= 2 * job.timeouts.grace
    return job.node_is_reachable(member) and not killed


def awaits_cut(job: Job, member: Member) -> bool:
    closed = job.presence(member).closed
    return closed is not None and (job.cut is None or closed.generation > job.cut)


def _note_step(job: Job, generation: int) -> None:
    """Pulses count the steps that the CPU has queued."""
    closed = (job.presence(member).closed for member in job.state.members.values())
    steps = [c.step for c in closed if c and c.generation == generation and c.step is not None]
    recovery = job.state.recovery
    if steps and recovery and recovery.record.generation == generation + 1:
        amend(job, step=max(steps))
