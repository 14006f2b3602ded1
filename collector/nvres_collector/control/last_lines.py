"""Keeps a dead rank's last lines in its restart's record, and from keys that may not read them."""

from bisect import bisect_left
from collections.abc import Iterable

from msgspec.structs import replace

from nvres.wire.nodes import Exited
from nvres.wire.views import LastLines, Restart
from nvres_collector.control.job import Job
from nvres_collector.control.members import Member
from nvres_collector.control.status import ViewRequest

MOST_DEAD = 3
"""A restart's record has the last lines of so many ranks, and so has an answer."""


def note_last_lines(job: Job, member: Member, exited: Exited) -> None:
    """Call it once the exit has been blamed. Culprits displace ranks that only died with them."""
    restarts, last = job.restarts, job.restarts.last
    if not exited.last_lines:
        return
    new = LastLines(
        rank=member.label,
        initial_rank=member.initial_rank,
        host=member.host,
        incarnation=member.incarnation,
        lines=exited.last_lines,
    )
    if recovery := restarts.recovery:
        record, also = recovery.record, restarts.also_blamed
        kept = sorted(
            (*record.last_lines, new),
            key=lambda each: not (_blames(record, each.rank) or each.rank in also),
        )[:MOST_DEAD]
        if tuple(kept) != record.last_lines:
            restarts.amend(last_lines=tuple(kept))
    elif last and member.out == "lost" and member.out_at >= last.time:
        # The others have gone on already, without waiting for this process to exit.
        restarts.amend_past(restarts.count, last_lines=(*last.last_lines, new)[:MOST_DEAD])


def blamed(job: Job, members: Iterable[Member]) -> tuple[int, ...]:
    """The incarnations whose last lines are wanted even if they exit only as they were told to."""
    recovery = job.restarts.recovery
    ranks = recovery.record.ranks[:MOST_DEAD] if recovery else ()
    return tuple(member.incarnation for member in members if member.label in ranks)


def at_failure(job: Job) -> tuple[LastLines, ...]:
    outcome, recovery = job.lifecycle.outcome, job.restarts.recovery
    return recovery.record.last_lines if recovery and outcome and not outcome.ok else ()


def without_output(asked: ViewRequest) -> ViewRequest:
    """For a key that may not read it."""
    status = asked.status
    if not (status.last_lines or any(restart.last_lines for restart in status.restarts)):
        return asked
    restarts = tuple(replace(restart, last_lines=()) for restart in status.restarts)
    return replace(asked, status=replace(status, restarts=restarts, last_lines=()))


def _blames(record: Restart, rank: int) -> bool:
    """All of a large job's ranks may be listed, and each then dies, so this does not scan."""
    place = bisect_left(record.ranks, rank)
    return record.ranks[place : place + 1] == (rank,)
