"""What happens to launchers and their workers when time passes."""

from nvres_collector.control import restarts
from nvres_collector.control.deadlines import GHOST_SECONDS
from nvres_collector.control.job import Job
from nvres_collector.control.launchers import fleet, membership
from nvres_collector.control.state import Member, Node

LAST_CALL_SECONDS = 2.0
"""Before a failed job's workers are ended, so that the summary can name all that failed alike."""
_EXITING_SECONDS = 10.0
"""For a worker that has reported its own failure, and whose exit code is yet to come."""


def enforce_deadlines(job: Job) -> None:
    state = job.state
    for node in list(state.nodes.values()):
        if node.launcher is None:
            continue
        if job.silence(node) >= node.launcher.node_timeout:
            _give_up(job, node, f"its node was silent for {node.launcher.node_timeout:g} s")
        elif node.silent and job.reachable(node):
            node.role, node.why, node.silent = "spare", "", False
            node.written_off = False
            node.place = max(other.place for other in state.nodes.values()) + 1
            job.record("member", f"node {node.host} is back, as a spare")
            job.decided()
    if state.phase == "stopping" and not state.signalled:
        _end_workers(job)
    elif state.phase == "launching" and state.launches == 0 and not state.master:
        job.decided()  # The wait for the first round may be over, and a port be wanted.


def _end_workers(job: Job) -> None:
    waited = job.since(job.state.phase_began)
    for member in job.state.members.values():
        patience = _EXITING_SECONDS if member.out == "lost" else LAST_CALL_SECONDS
        if waited >= patience and not member.ending:
            member.ending = True
            job.decided()


def _give_up(job: Job, node: Node, why: str) -> None:
    if node.role == "retired" and node.written_off:
        return
    if job.is_silent and not job.over:
        _abandon_if_gone(job)
        return
    if node.role == "active" and job.state.phase in ("open", "running"):
        if not any(job.reachable(other) for other in fleet.nodes(job, "active")):
            _abandon_if_gone(job)
            return
        if _trains_on(job):
            return
    node.silent = node.role in ("active", "spare")
    membership.retire(job, node, why)
    membership.write_off(job, node)


def _trains_on(job: Job) -> bool:
    """Then a silent node is merely out of reach."""
    heard = any(job.reachable(m) or job.node_is_reachable(m) for m in job.active())
    return heard and job.hang is None


def _abandon_if_gone(job: Job) -> None:
    """It may be the collector that is cut off, so no spare is given a second copy of the job."""
    senders: list[Member | Node] = [*job.live(), *fleet.nodes(job, "active")]
    if not job.over and min(map(job.silence, senders), default=0) >= GHOST_SECONDS:
        restarts.abandon(job, f"nothing was heard from its nodes for {GHOST_SECONDS:.0f} s")
