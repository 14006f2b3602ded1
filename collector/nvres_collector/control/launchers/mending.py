"""Inside a Wrapper: filling the gaps that workers and nodes leave, while the survivors wait."""

from msgspec.structs import replace

from nvres_collector.control import barrier, gates, restarts
from nvres_collector.control.blame import amend
from nvres_collector.control.job import Job
from nvres_collector.control.launchers import fleet, launching, membership
from nvres_collector.control.state import Member, Node, Recovery


def mend(job: Job) -> bool:
    """True once nothing more can be done for the ranks that are out."""
    state, recovery = job.state, job.state.recovery
    if not recovery or recovery.mended == state.serial:
        return True
    if not membership.shun_bad_gpus(job) or fleet.nodes(job, "leaving"):
        return False
    gaps = [m for m in state.members.values() if m.out and m.rank is not None]
    if _needs_all_anew(job, recovery, gaps):
        restarts.restart_all(job)
        return False
    by_node: dict[str, list[Member]] = {}
    for member in gaps:
        by_node.setdefault(member.node, []).append(member)
    done = True
    for node_id, members in by_node.items():
        node = state.nodes[node_id]
        if node.role == "active":
            done &= all([_mend_worker(job, node, member) for member in members])  # noqa: C419
        else:
            done &= _mend_node(job, node, members)
        if state.phase != "gathering":
            return False
    if done:
        recovery.mended = state.serial
    return done


def _needs_all_anew(job: Job, recovery: Recovery, gaps: list[Member]) -> bool:
    if any(member.traits.hosts_store for member in gaps):
        return True
    # A replacement that never got going: perhaps it needs its peers before the Wrapper.
    generation = job.state.generation
    if not any(m.out == "lost" and m.worker and m.worker.generation == generation for m in gaps):
        return False
    if not recovery.begun:
        return False
    recovery.charged = False
    return restarts.charge(job) or not fleet.may_shrink(job)


def _mend_node(job: Job, node: Node, gaps: list[Member]) -> bool:
    spare = next((n for n in fleet.spares(job) if len(fleet.slots(n)) >= len(gaps)), None)
    can_do_without = fleet.has_enough(job) or fleet.may_shrink(job)
    if can_do_without and job.live() and not (spare and restarts.charge(job)):
        return True
    if not restarts.charge(job):
        restarts.stop(job, restarts.budget_spent(job))
    elif spare and _may_take_in_garbage(job, gaps):
        return False
    elif spare:
        membership.activate(job, spare)
        spare.place = node.place
        job.record("member", f"node {spare.host} takes over from {node.host}")
        for member, local_rank in zip(gaps, fleet.slots(spare), strict=False):
            _replace(job, member, spare, local_rank)
        return True
    elif fleet.spares(job) or can_do_without:
        restarts.restart_all(job)  # The nodes at hand have another shape.
    else:
        membership.await_node(job)
    return False


def _may_take_in_garbage(job: Job, gaps: list[Member]) -> bool:
    """Once they are replaced, nothing waits for their gates."""
    state = job.state
    if not any(gates.is_open(job, member, state.generation - 1) for member in gaps):
        return False
    return job.closing is not None or not all(barrier.is_ready(state, m) for m in job.live())


def _mend_worker(job: Job, node: Node, member: Member) -> bool:
    if member.out == "excluded":
        return True
    if member.out == "done":
        return fleet.may_shrink(job) or _stop_if_others_stay(job, member)
    assert member.worker is not None
    if member.worker.local_rank in node.barred or not restarts.charge(job):
        if not fleet.may_shrink(job) or not job.live():
            _blame_unless_a_fault_came_first(job, member)
            restarts.stop(job, restarts.budget_spent(job))
        return True
    if member.exited:  # Only then is its GPU's memory free.
        _replace(job, member, node, member.worker.local_rank)
        return True
    if not member.ending:
        member.ending = True
        job.decided()
    return False


def _blame_unless_a_fault_came_first(job: Job, member: Member) -> None:
    """An order, or a node that joined, is not what ended the job."""
    recovery = job.state.recovery
    if recovery and recovery.record.cause in ("operator", "membership"):
        amend(job, cause="died", ranks=(member.label,), hosts=(member.host,), detail=member.why)


def _stop_if_others_stay(job: Job, member: Member) -> bool:
    live = job.live()
    if live and all(barrier.is_ready(job.state, other) for other in live):
        why = f"rank {member.label} exited inside the Wrapper, and only a rank_assignment"
        restarts.stop(job, f"{why} lets the others go on without it")
    return False


def _replace(job: Job, old: Member, node: Node, local_rank: int) -> None:
    assert old.worker is not None
    like = old.worker
    if node.id != old.node:
        slots = tuple(fleet.slots(node)) if node.barred else ()
        like = replace(like, local_rank=local_rank, slots=slots)
    new = launching.start(job, node, like)
    new.rank, new.placement = old.rank, old.placement
    job.presences.pop(old.incarnation, None)
    amend(job, how="replaced")
    launching.announce_restart(job, "replacing processes")
