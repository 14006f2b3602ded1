"""Keeps the first cause of a restart, however the news of it is ordered."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from nvres.wire.text import name_ranks
from nvres.wire.views import Cause, Phases, Restart
from nvres_collector.control.job import Job
from nvres_collector.control.state import Member, Recovery

_MOST_HOSTS = 16


class Trouble(Struct):
    """A reason to restart."""

    cause: Cause
    detail: str
    members: Sequence[Member] = ()
    traceback: str = ""
    signature: str = ""
    secondary: bool = False
    age: float = 0
    asked_by: str | None = None


def blame(job: Job, trouble: Trouble) -> Recovery:
    """Take a trouble as the cause, add its ranks to the same cause, or let the first stand."""
    state, recovery = job.state, job.state.recovery
    ranks = tuple(sorted(member.label for member in trouble.members))
    hosts = tuple(sorted({member.host for member in trouble.members}))[:_MOST_HOSTS]
    facts: dict[str, Any] = {
        "cause": trouble.cause,
        "ranks": ranks,
        "hosts": hosts,
        "detail": trouble.detail,
        "traceback": trouble.traceback,
        "asked_by": trouble.asked_by,
    }
    if recovery is None:
        record = Restart(
            generation=state.generation + 1,
            time=job.now - trouble.age,
            phases=Phases(detect=trouble.age),
            step=_furthest_step(job),
            **facts,
        )
        recovery = state.recovery = Recovery(record, job.now)
    elif recovery.secondary and not trouble.secondary and trouble.cause != "operator":
        amend(job, **facts)
    else:
        record = recovery.record
        if (record.cause, record.detail) == (trouble.cause, trouble.detail):
            job.also_blamed += trouble.members
        return recovery
    job.also_blamed.clear()
    recovery.secondary, recovery.signature = trouble.secondary, trouble.signature
    job.changed = True
    return recovery


def add_the_others(job: Job) -> None:
    """Once for a batch of messages, since thousands of ranks may fail alike."""
    others, job.also_blamed = job.also_blamed, []
    if others and (recovery := job.state.recovery):
        ranks = {*recovery.record.ranks, *(member.label for member in others)}
        hosts = {*recovery.record.hosts, *(member.host for member in others)}
        amend(job, ranks=tuple(sorted(ranks)), hosts=tuple(sorted(hosts))[:_MOST_HOSTS])
        job.changed |= not recovery.secondary


def amend(job: Job, **changes: Any) -> None:
    """Change the record of the restart under way."""
    if recovery := job.state.recovery:
        recovery.record = replace(recovery.record, **changes)
        if recovery.begun:
            job.state.restarts[-1] = recovery.record


def in_words(record: Restart) -> str:
    if record.cause == "operator":
        return f"asked by {record.asked_by}" + (f": {record.detail}" if record.detail else "")
    if not record.ranks:
        return record.detail
    return f"{name_ranks(record.ranks)} on {', '.join(record.hosts)}: {record.detail}"


def _furthest_step(job: Job) -> int | None:
    pulses = (job.pulse(member) for member in job.state.members.values())
    return max((pulse.step for pulse in pulses if pulse and pulse.step is not None), default=None)
