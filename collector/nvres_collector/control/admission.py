"""Which run a hello belongs to, and which place in it the process gets."""

from typing import Literal

from nvres.wire.nodes import NodeHello
from nvres.wire.restarts import Hello
from nvres.wire.session import Refused
from nvres_collector.control import launchers, restarts
from nvres_collector.control.blame import Trouble, amend
from nvres_collector.control.job import Job
from nvres_collector.control.state import JobState, Member, Node


def first_state(hello: Hello | NodeHello, run: str, now: float) -> JobState:
    state = JobState(run, hello.job, now, 0, 0, phase_began=now, succeeds=hello.run)
    if isinstance(hello, Hello):
        state.first_world_size = state.world_size = state.active_world_size = hello.world_size
    else:
        state.launcher, state.phase = hello.launcher, "launching"
    return state


def judge_newcomer(job: Job, hello: Hello | NodeHello) -> Literal["join", "new run"] | Refused:
    """A process that was in no run yet has the key of this one."""
    state = job.state
    if isinstance(hello, NodeHello):
        return "join" if state.launcher else "new run"
    holder = state.members.get(hello.initial_rank)
    if state.launcher or (holder and holder.incarnation == hello.incarnation):
        return "join"
    if state.phase == "ended":
        return "new run"
    if holder is None and hello.world_size == state.first_world_size and not job.over:
        return "join"
    patience = 3 * max(job.timeouts.heartbeat_interval, job.pace, 1.0)
    if all(job.silence(member) > patience for member in job.live()):
        return "new run"
    if holder and holder.out == "excluded":
        return Refused(f"rank {hello.initial_rank} was left out of this job: {holder.why}")
    vacant = holder and (
        holder.out == "lost" or (not holder.out and job.silence(holder) > patience)
    )
    if vacant and hello.world_size == state.first_world_size and not job.over:
        return "join"
    return Refused(
        f"rank {hello.initial_rank} of this job is taken; if two jobs are meant, "
        "give each its own MASTER_PORT",
        retry=True,
    )


def seat(job: Job, hello: Hello | NodeHello) -> Member | Node | None:
    """None for a process whose place has gone to another."""
    return _seat_rank(job, hello) if isinstance(hello, Hello) else _seat_node(job, hello)


def _seat_node(job: Job, hello: NodeHello) -> Node:
    state = job.state
    node = state.nodes.get(hello.node)
    if node is None:
        launcher = hello.launcher if state.launcher else None
        node = state.nodes[hello.node] = Node(hello.node, hello.host, launcher)
        if launcher:
            launchers.join(job, node, launcher)
    return node


def _seat_rank(job: Job, hello: Hello) -> Member | None:
    state = job.state
    holder = state.members.get(hello.initial_rank)
    if holder and holder.incarnation == hello.incarnation:
        if holder.pid not in (None, hello.pid):
            holder.seen = 0  # A worker that is a shell script has run Python once more.
        holder.pid, holder.born = hello.pid, hello.born
        return holder
    if state.launcher or (holder and hello.run) or hello.host in state.excluded_hosts:
        return None
    if hello.initial_rank >= state.first_world_size:
        return None
    member = Member(hello.incarnation, hello.initial_rank, hello.host, hello.node, hello.pid)
    member.born, member.started, member.rank = hello.born, job.now, hello.initial_rank
    if holder:
        restarts.lose(job, holder, Trouble("died", "came back as a new process", [holder]))
        member.rank, member.placement = holder.rank, holder.placement
        job.presences.pop(holder.incarnation, None)
        state.roster = None
        amend(job, how="replaced")
        job.decided()
    state.members[hello.initial_rank] = member
    if (
        holder
        and state.phase == "open"
        and not any(m.out == "lost" for m in state.members.values())
    ):
        state.recovery = None  # With no Wrapper, there is no more to recovering than this.
    job.tell_node(member.node)
    return member
