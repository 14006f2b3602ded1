"""What sentinels and launchers say of their processes, and what they are told."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from nvres.wire.nodes import Exited, NodeOrder, Watch
from nvres_collector.control import launchers, lost_steps, ranks
from nvres_collector.control.actions import Send
from nvres_collector.control.job import Job
from nvres_collector.control.state import Member, Node


def on_exited(job: Job, node: Node, exited: Exited) -> None:
    member = job.member_of(exited.incarnation)
    if member is None or member.node != node.id or member.exited:
        return
    member.exited = job.unsettled = True
    if node.launcher:
        launchers.note_exit(job, node, member, exited)
        lost_steps.on_steps(job, member, exited.steps, is_last=True)
    elif member.ending:
        member.out = member.out or "done"  # We ended it, so its exit is no cause of anything.
    else:
        ranks.on_exit(job, member, exited)


def send_to_nodes(job: Job, nodes: Iterable[Node]) -> None:
    state = job.state
    minded: dict[str, list[Member]] = defaultdict(list)
    for member in state.members.values():
        if not member.exited:
            minded[member.node].append(member)
    blank = NodeOrder(state.serial, grace=job.timeouts.grace)
    if state.phase == "ended":
        blank = replace(blank, outcome=state.outcome)
    for_launchers = launchers.Orders(job, blank) if state.launcher else None
    for node in nodes:
        if (peer := job.presence(node).peer) is None:
            continue
        members = minded[node.id]
        if for_launchers and node.launcher:
            order = for_launchers.of(node, members)
        else:
            watch = (Watch(m.incarnation, m.pid or 0, m.born, m.ending) for m in members)
            order = replace(blank, watch=tuple(watch))
        job.actions.append(Send([peer], order))
