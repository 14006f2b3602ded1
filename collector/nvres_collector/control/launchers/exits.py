"""What a worker's exit says about the cause of a restart."""

from signal import Signals

from nvres.wire.nodes import Exited
from nvres_collector.control import ranks, restarts
from nvres_collector.control.blame import Trouble, blame
from nvres_collector.control.job import Job
from nvres_collector.control.launchers import membership
from nvres_collector.control.state import Member, Node

_AS_ASKED = (None, 0, -Signals.SIGTERM, 128 + Signals.SIGTERM)


def note_exit(job: Job, node: Node, member: Member, exited: Exited) -> None:
    recovery = job.state.recovery
    trouble = Trouble(
        "died", exited.in_words(), [member], exited.traceback, secondary=exited.secondary
    )
    if member.out in ("lost", "excluded"):
        if recovery and member.label in recovery.record.ranks and exited.code not in _AS_ASKED:
            recovery.exit_code = recovery.exit_code or exited.code
    elif node.role == "leaving":
        membership.lose_all(job, [member], Trouble("membership", node.why, [member]))
    elif member.ending or _was_told_to_stop(job, member, exited):
        # An echo can be heard before the death that caused it, and get the dead worker "ended".
        if recovery and (recovery.secondary or job.over) and _died_by_itself(job, member, exited):
            blame(job, trouble)
        member.out = "done"
    elif exited.secondary:
        restarts.lose(job, member, trouble)
    else:
        ranks.on_exit(job, member, exited)


def _was_told_to_stop(job: Job, member: Member, exited: Exited) -> bool:
    if not job.over:
        return False
    return job.state.recovery is None or (member.standing.stage != "outside" and exited.code == 1)


def _died_by_itself(job: Job, member: Member, exited: Exited) -> bool:
    if not member.ending:
        return False
    if exited.code == -Signals.SIGKILL:
        return job.since(job.state.phase_began) < job.timeouts.grace
    return bool(exited.traceback) or exited.code not in _AS_ASKED
