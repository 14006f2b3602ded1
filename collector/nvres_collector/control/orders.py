"""What each rank should be doing, read off the job's state."""

from collections.abc import Iterable

from msgspec.structs import replace

from nvres.wire.restarts import Order
from nvres_collector.control import gates, restarts
from nvres_collector.control.actions import Send
from nvres_collector.control.job import Job
from nvres_collector.control.state import Member


def send_to_ranks(job: Job, members: Iterable[Member]) -> None:
    common, alike = _common_order(job), []
    for member in members:
        peer = job.presence(member).peer
        # An abandoned job may only be suspended, and must not wake up to an order to stop.
        if peer is None or member.exited or (job.state.abandoned and not job.reachable(member)):
            continue
        own = _own_order(job, member, common)
        if member.out and (cut := gates.cut_for(job, member)) != common.cut:
            own = replace(own or common, cut=cut)
        if own:
            job.actions.append(Send([peer], own))
        else:
            alike.append(peer)
    if alike:
        job.actions.append(Send(alike, common))


def _common_order(job: Job) -> Order:
    state = job.state
    order = Order(
        state.serial,
        state.generation,
        "carry_on",
        call_began=state.call_began,
        finished=state.finished_generation,
        save=state.pending is not None,
        cut=job.cut,
        peer_waits=job.save_is_deserted or (job.closing is not None and job.closing.is_slow),
    )
    if state.outcome and not state.outcome.ok and not state.signalled:
        return replace(order, action="stop", reason=restarts.conclusion(job).summary)
    if state.phase == "running":
        return replace(order, action="run", store=state.store)
    if state.phase == "gathering":
        died = state.recovery is not None and state.recovery.peer_died
        return replace(order, action="gather", peer_died=died)
    return order


def _own_order(job: Job, member: Member, common: Order) -> Order | None:
    state = job.state
    if common.action == "stop":
        # One rank shows the traceback, unless a launcher will.
        if state.launcher is None and member.initial_rank == state.teller:
            return replace(common, detail=restarts.conclusion(job).traceback)
        return None
    if member.out in ("lost", "excluded"):
        return replace(common, action="leave", reason=member.why, store=None)
    if common.action == "run" and member.placement is None:
        return replace(common, action="gather", store=None)
    assigning = common.action == "gather" and state.roster_generation == state.generation
    rank = state.roster_ranks.get(member.incarnation)
    if assigning and state.roster and rank is not None:
        return replace(common, action="assign", roster=state.roster, rank=rank)
    return None
