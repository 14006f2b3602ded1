"""Nodes that come, leave, or are put out of the job."""

from collections.abc import Sequence

from nvres.wire import limits
from nvres.wire.nodes import Launcher, Leaving
from nvres_collector.control import restarts
from nvres_collector.control.blame import Trouble, blame
from nvres_collector.control.job import Job
from nvres_collector.control.launchers import fleet
from nvres_collector.control.state import Member, Node


def join(job: Job, node: Node, launcher: Launcher) -> None:
    state = job.state
    node.place = len(state.nodes) + limits.RANKS
    if node.host in state.excluded_hosts:
        node.role, node.why = "retired", "an operator left this host out"
    elif node.host in state.bad_hosts:
        node.role, node.why = "retired", "a GPU of this host was found bad"
    elif launcher.first_rank is not None and state.launches == 0 and fleet.room(job):
        node.role, node.place = "active", launcher.first_rank
        state.master = None
    else:
        job.record("member", f"node {node.host} joined")
    job.decided()


def activate(job: Job, spare: Node) -> None:
    spare.role = "active"
    job.state.nodes_excluded = max(0, job.state.nodes_excluded - 1)
    job.decided()


def leave(job: Job, node: Node, leaving: Leaving) -> None:
    """Its workers get their time to save. The job goes on without it once they are gone."""
    state = job.state
    if node.role == "active":
        node.role, node.why = "leaving", leaving.reason
        if state.phase == "launching":
            state.master = None
        job.decided()
    elif node.role == "spare":
        retire(job, node, leaving.reason)
    if not job.over and not fleet.nodes(job, "active") and not fleet.spares(job):
        state.signalled = True
        restarts.stop(job, leaving.reason)
    if node.role == "leaving":
        _blame_departure(job, node, leaving)
    if leaving.done:
        retire(job, node, leaving.reason)
        write_off(job, node)


def _blame_departure(job: Job, node: Node, leaving: Leaving) -> None:
    """Before the errors that it will cause are taken for a fault."""
    live = [member for member in fleet.members_on(job, node) if member.out is None]
    if job.over or not live:
        return
    if leaving.fault:
        lose_all(job, live, Trouble("died", leaving.reason, live))
    elif job.state.recovery is None:
        # A node that is asked to go is no fault, so --max-restarts has nothing to count.
        blame(job, Trouble("membership", leaving.reason, live)).charged = True


def exclude(job: Job, members: list[Member], hosts: Sequence[str], why: str) -> None:
    for member in members:
        _bar(job, member)
    for node in job.state.nodes.values():
        if node.launcher and (node.host in hosts or not fleet.slots(node)):
            job.state.nodes_excluded += node.role == "active"
            node.silent = False
            retire(job, node, why)


def retire(job: Job, node: Node, why: str) -> None:
    if node.role == "retired":
        return
    if node.role != "spare":
        job.state.node_lost_at = job.now
        if job.state.phase == "launching":
            job.state.master = None
    node.role, node.why = "retired", why
    job.record("member", f"node {node.host} is out: {why}")
    job.decided()
    members = fleet.members_on(job, node)
    for member in members:
        member.ending = True
    live = [member for member in members if member.out is None]
    lose_all(job, live, Trouble("died", why, live))


def write_off(job: Job, node: Node) -> None:
    """No more will be heard of its workers."""
    node.written_off = True
    for member in fleet.members_on(job, node):
        member.exited = job.unsettled = job.changed = True


def lose_all(job: Job, members: list[Member], trouble: Trouble) -> None:
    for member in members:
        if job.over and (job.state.signalled or job.state.recovery is None):
            member.out = "done"  # The job's end has its cause already.
        else:
            restarts.lose(job, member, trouble)


def shun_bad_gpus(job: Job) -> bool:
    """Do without the node, else without the GPU. False if the job can do neither."""
    state = job.state
    for member in list(state.members.values()):
        node = state.nodes[member.node]
        if not member.bad_hardware or node.role != "active":
            continue
        why = f"the GPU of rank {member.label} on {member.host} is bad"
        if node.host not in state.bad_hosts:
            state.bad_hosts.append(node.host)
        if fleet.spares(job) or fleet.has_enough(job, without=1):
            retire(job, node, why)
        elif fleet.may_shrink(job):
            _bar(job, member)
            restarts.lose(job, member, Trouble("unhealthy", "its GPU is bad", [member]), end=True)
        else:
            restarts.stop(job, f"{why}, and there is no spare node")
    return not job.over


def await_node(job: Job) -> None:
    """With too few nodes, give one that is starting or coming back its time, then stop."""
    settings, left = fleet.settings(job), len(fleet.nodes(job, "active"))
    problem = f"--nnodes asks for {settings.min_nodes} nodes, and the job has {left}"
    if job.since(job.state.node_lost_at) >= settings.node_timeout:
        restarts.stop(job, problem)
    else:
        announce(job, f"{problem}; waiting up to {settings.node_timeout:g} s for another")


def announce(job: Job, notice: str) -> None:
    if job.state.notice != notice:
        job.state.notice = notice
        job.decided()


def _bar(job: Job, member: Member) -> None:
    node = job.state.nodes.get(member.node)
    if node and member.worker and member.worker.local_rank not in node.barred:
        node.barred.append(member.worker.local_rank)
