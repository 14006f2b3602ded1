"""Questions about a job's nodes. Nothing here changes anything."""

from collections.abc import Sequence

from nvres.wire.nodes import Launcher
from nvres_collector.control.job import Job
from nvres_collector.control.state import Member, Node, Role


def settings(job: Job) -> Launcher:
    assert job.state.launcher is not None
    return job.state.launcher


def nodes(job: Job, role: Role) -> list[Node]:
    found = (node for node in job.state.nodes.values() if node.launcher and node.role == role)
    return sorted(found, key=lambda node: node.place)


def spares(job: Job) -> list[Node]:
    return [node for node in nodes(job, "spare") if job.reachable(node)]


def slots(node: Node) -> list[int]:
    """The local ranks that it may use."""
    workers = node.launcher.workers if node.launcher else 0
    return [local_rank for local_rank in range(workers) if local_rank not in node.barred]


def members_on(job: Job, node: Node) -> list[Member]:
    return [member for member in job.state.members.values() if member.node == node.id]


def room(job: Job) -> int:
    return max(0, settings(job).max_nodes - len(nodes(job, "active")))


def has_enough(job: Job, without: int = 0) -> bool:
    least = settings(job).min_nodes - job.state.nodes_excluded
    return len(nodes(job, "active")) - without >= max(least, 1)


def may_shrink(job: Job) -> bool:
    """The script chose a rank assignment."""
    return job.state.policy is not None and job.state.policy.may_shrink


def stand_ins(job: Job, hosts: Sequence[str]) -> int:
    """How many ranks spare nodes would bring, were these hosts left out."""
    leaving = [node for node in nodes(job, "active") if node.host in hosts]
    others = [node for node in spares(job) if node.host not in hosts]
    return sum(len(slots(node)) for node in others[: len(leaving)])
