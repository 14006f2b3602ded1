"""Starting all workers, at first and anew, and those of a node that makes the job larger."""

from collections import Counter

from msgspec.structs import replace

from nvres.wire.nodes import PortOffer, Worker
from nvres.wire.restarts import StoreAddress
from nvres_collector.control import restarts
from nvres_collector.control.blame import Trouble, in_words
from nvres_collector.control.job import Job
from nvres_collector.control.launchers import fleet, membership
from nvres_collector.control.state import Member, Node

_LEAST_SECONDS_TO_JOIN = 60.0


def launch(job: Job) -> None:
    state = job.state
    if _awaits_first_round(job) or not membership.shun_bad_gpus(job):
        return
    for spare in fleet.spares(job)[: fleet.room(job)]:
        membership.activate(job, spare)
        if len(fleet.nodes(job, "active")) == 1:
            state.master = None
    if fleet.nodes(job, "leaving"):
        return  # What its workers are saving is what the next ones should load.
    if not fleet.has_enough(job):
        membership.await_node(job)
    elif state.master and all(member.exited for member in state.members.values()):
        _start_all(job)


def port_owner(job: Job) -> Node | None:
    """The node that is to offer a port now: the one that will have rank 0."""
    if job.state.phase != "launching" or job.state.master or _awaits_first_round(job):
        return None
    return next(iter(fleet.nodes(job, "active")), None)


def take_port(job: Job, node: Node, offer: PortOffer) -> None:
    if node is port_owner(job) and node.launcher and offer.launch == job.state.launches + 1:
        job.state.master = StoreAddress(node.launcher.address, offer.port)
        job.decided()


def grow(job: Job) -> None:
    state = job.state
    spares = fleet.spares(job)
    if not spares or not (spares := spares[: fleet.room(job)]):
        return
    finishing = job.first_returned_at is not None or any(
        member.out == "done" for member in state.members.values()
    )
    if finishing or state.recovery or fleet.nodes(job, "leaving"):
        return
    if state.phase == "running":
        # The job restarts once these workers are ready, not while they import.
        for spare in spares:
            membership.activate(job, spare)
        _add_workers(job, spares)
    elif state.finished_generation is None:
        restarts.restart(job, Trouble("membership", f"node {spares[0].host} joined"))


def start(job: Job, node: Node, like: Worker) -> Member:
    state = job.state
    state.incarnations += 1
    worker = replace(
        like,
        incarnation=state.incarnations,
        generation=state.generation,
        checkpoint=state.checkpoint,
    )
    member = Member(worker.incarnation, worker.rank, node.host, node.id, worker=worker)
    member.started = job.now
    state.members[worker.rank] = member
    job.decided()
    return member


def announce_restart(job: Job, what: str) -> None:
    state = job.state
    if state.recovery:
        what += f" for generation {state.generation}"
        if state.recovery.charged and state.restarts_charged:
            allowed = fleet.settings(job).max_restarts
            what += f" ({state.restarts_charged} of {allowed} restarts used)"
        membership.announce(job, f"{what}: {in_words(state.recovery.record)}")


def _awaits_first_round(job: Job) -> bool:
    """A node that met the others and then died must not hold them up for ever."""
    state = job.state
    patience = max(_LEAST_SECONDS_TO_JOIN, fleet.settings(job).node_timeout)
    if state.launches or job.since(state.started) >= patience:
        return False
    sizes = [node.launcher.first_size for node in state.nodes.values() if node.launcher]
    met = [size for size in sizes if size]
    return not met or len(met) < met[0]


def _start_all(job: Job) -> None:
    state = job.state
    announce_restart(job, "restarting all processes")
    for member in state.members.values():
        job.presences.pop(member.incarnation, None)
    state.members, state.roster, state.store, state.policy = {}, None, None, None
    state.finished_generation, state.launches = None, state.launches + 1
    for member in _add_workers(job, fleet.nodes(job, "active")):
        member.rank = member.initial_rank
    state.world_size = state.active_world_size = len(state.members)
    job.enter("open")
    restarts.resume(job)


def _add_workers(job: Job, new: list[Node]) -> list[Member]:
    state, added = job.state, []
    assert state.master is not None
    group_ranks = {node.id: rank for rank, node in enumerate(fleet.nodes(job, "active"))}
    size = len(state.members) + sum(len(fleet.slots(node)) for node in new)
    role_ranks = Counter(_role(state.nodes[member.node]) for member in state.members.values())
    role_sizes = role_ranks + Counter(_role(node) for node in new for _ in fleet.slots(node))
    for node in new:
        slots, role = tuple(fleet.slots(node)), _role(node)
        for local_rank in slots:
            worker = Worker(
                incarnation=0,
                local_rank=local_rank,
                rank=len(state.members),
                world_size=size,
                group_rank=group_ranks[node.id],
                group_world_size=len(group_ranks),
                master_addr=state.master.host,
                master_port=state.master.port,
                restart_count=state.launches - 1,
                generation=state.generation,
                role_rank=role_ranks[role],
                role_world_size=role_sizes[role],
                slots=slots if node.barred else (),
            )
            added.append(start(job, node, worker))
            role_ranks[role] += 1
    return added


def _role(node: Node) -> str:
    """torchrun's --role, which only numbers workers."""
    return node.launcher.role if node.launcher else ""
