"""What counts as progress and as a hang, and which ranks the pulses point to in one.

A rank's progress is a step, a section, a ping, a collective, or a save or a compile that is getting
on. A job hangs when none of its ranks has made any for some time. Only that time differs between
reporting a hang, restarting for one, and finding one behind a collective's timeout.
"""

import math
from collections.abc import Iterable

from msgspec import Struct

from nvres.wire.telemetry import Pulse
from nvres_collector.control.job import Job
from nvres_collector.control.members import Member

_LEAST_SECONDS = 5.0
_USUAL_STEPS = 5
_PATIENT_SECONDS, _LONGEST_STEPS = 10.0, 1.5
"""For long steps, for a rank that runs Python, and at the start while nobody waits."""
_GPU_START_SECONDS, _START_SECONDS_PER_RANK = 30.0, 0.05
"""Ranks take long to connect, the more so the more they are."""
_EXIT_SECONDS = 60.0
"""After its script, a process may finish an upload, and is then silent while it frees memory."""


class RankProgress(Struct, gc=False):
    member: Member
    pulse: Pulse
    silent: bool
    still: float
    """Seconds since its last progress."""
    idle: float
    """The part of that which timeouts count: none while a rank is protected, and none while it
    runs Python without ever having marked progress."""
    ahead: bool = False
    """It has issued a collective that some peer has not."""
    behind: bool = False
    said_goodbye: bool = False
    has_pulse: bool = True
    """False if this collector has had none of this generation, and `pulse` is blank."""

    @property
    def waits(self) -> bool:
        if self.silent or self.pulse.device == "working":
            return False
        return self.ahead or self.pulse.in_collective

    @property
    def where(self) -> str:
        pulse = self.pulse
        if self.said_goodbye or pulse.exiting:
            return "stuck in its exit, after the end of the script"
        if pulse.device == "working" and not self.silent:
            queued = "" if pulse.step is None else f" that its CPU had queued by step {pulse.step}"
            return f"stuck in a GPU kernel{queued}"
        section = f" in {pulse.section}" if pulse.section else ""
        step = (
            ""
            if pulse.under_way or (self.silent and not self.has_pulse)
            else " before its first step"
        )
        if pulse.step is not None:
            step = f" after step {pulse.step}"
        return f"{'unresponsive' if self.silent else 'stuck'}{section}{step}"


def may_hang(job: Job, timeout: float | None, within: float) -> bool:
    """If not, `to_report(within)` and `to_restart_for(timeout)` are empty. It looks at no rank."""
    contact, timeout = job.contact, math.inf if timeout is None else timeout
    if job.lifecycle.first_returned_at is not None or contact.longest_idle >= timeout:
        return True
    still = job.now - contact.moved_at - contact.pace  # No pulse is due in between.
    return still >= min(_seconds_to_report(job) - within, timeout)


def _longest_step(job: Job) -> float:
    return max(_PATIENT_SECONDS, _LONGEST_STEPS * (job.step_seconds or 0))


def _seconds_to_report(job: Job) -> float:
    return min(max(_LEAST_SECONDS, _USUAL_STEPS * (job.step_seconds or 0)), _longest_step(job))


class JobProgress:
    """The progress of the ranks that have work to do, at one moment."""

    def __init__(self, job: Job, ranks: list[RankProgress]) -> None:
        self._job, self.ranks = job, ranks
        self._are_compared = False

    @classmethod
    def now(cls, job: Job) -> "JobProgress":
        contact, since = job.contact, job.clock.since
        active = list(contact.survey(job.members.active()))
        # A protected rank may hold the GIL for as long as it likes, and then sends no pulse.
        if any(p and p.protected and contact.reaches_node_of(m) for m, _, _, p in active):
            contact.protected_at = job.now
        ranks, nothing, unprotected = [], Pulse(job.generation), since(contact.protected_at)
        # Until a peer returned, a silent rank was evidently keeping up.
        most_unheard, wrapped = since(job.lifecycle.first_returned_at or 0), job.phase.in_wrapper
        for member, presence, is_reached, heard in active:
            # A worker that has never spoken may be any program.
            if member.pid is None or (wrapped and member.status.stage == "returned"):
                continue
            goodbye = presence.goodbye
            if goodbye and not (goodbye.is_exiting and contact.silence(member) >= _EXIT_SECONDS):
                continue
            pulse, silent = heard or nothing, not is_reached
            unheard = min(contact.silence(member), most_unheard) if silent else 0.0
            idle = min(pulse.idle + unheard, unprotected)
            still = pulse.still + unheard
            rank = RankProgress(member, pulse, silent, still, idle, said_goodbye=bool(goodbye))
            rank.has_pulse = heard is not None
            ranks.append(rank)
        return cls(job, ranks)

    @classmethod
    def before_restart(cls, job: Job, members: Iterable[Member]) -> "JobProgress":
        pulses = ((member, job.contact.of(member).pulse) for member in members)
        return cls(job, [RankProgress(m, p, False, p.still, p.idle) for m, p in pulses if p])

    def culprits(self, seconds: float) -> list[RankProgress]:
        """If the job has hung for that long, the ranks with the strongest evidence against them."""
        ranks = self.ranks
        if any(rank.still < seconds for rank in ranks) or not self._is_heard():
            return []
        self.compare_collectives()
        # A rank that waits for its GPU with the GIL held is silent, and innocent.
        on_gpus = [r for r in ranks if r.pulse.device and not (r.silent or r.waits)]
        silent = [r for r in ranks if r.silent]
        return (
            [r for r in on_gpus if r.behind and silent]
            or (silent and silent + [r for r in on_gpus if r.pulse.device == "working"])
            or [r for r in ranks if not r.waits]
            or [r for r in ranks if r.behind and not r.ahead]
            or [r for r in ranks if not r.pulse.in_collective]
            or ranks
        )

    def to_report(self, within: float = 0) -> list[RankProgress]:
        """The suspects of a hang that users are shown, now or `within` so many seconds."""
        job, ranks = self._job, self.ranks
        if job.restarts.recovery and job.nodes.launcher is None:
            return []  # A rank is gone, and the others only wait for it.
        longest, limit = _longest_step(job), _seconds_to_report(job) - within
        if job.clock.since(job.contact.protected_at) < limit or not (stuck := self.culprits(limit)):
            return []
        is_awaited = len(stuck) < len(ranks)
        has_steps = any(rank.pulse.step is not None for rank in ranks)
        still, idle = min(r.still for r in ranks), min(r.idle for r in stuck)
        if not is_awaited and all(rank.pulse.exiting for rank in ranks):
            is_due = idle >= _EXIT_SECONDS - within
        elif is_awaited and has_steps:  # One that runs Python may well come in a moment.
            is_due = idle >= limit or still >= longest - within
        elif is_awaited or has_steps:
            is_due = idle >= limit
        else:
            on_gpus = any(rank.pulse.device or rank.pulse.gpu for rank in ranks)
            patience = _GPU_START_SECONDS if on_gpus else longest
            is_due = idle >= patience + _START_SECONDS_PER_RANK * len(ranks) - within
        return stuck if is_due else []

    def to_restart_for(self, timeout: float) -> list[RankProgress]:
        stuck = [rank for rank in self.ranks if rank.idle >= timeout]
        if len(stuck) == len(self.ranks):
            return self.culprits(0)
        if stuck:
            # Some rank is still at work, so only one that is late for a collective is hung.
            self.compare_collectives()
        return [rank for rank in stuck if rank.behind and not (rank.silent or rank.waits)]

    def hung_gpus(self, blamed: set[int]) -> set[int]:
        """The initial ranks whose GPU stood short of where others waited."""
        if not any(rank.pulse.device == "waiting" for rank in self.ranks):
            return set()
        working = (rank for rank in self.ranks if rank.pulse.device == "working")
        hung = (r.member for r in working if r.member.label in blamed or r.still >= _LEAST_SECONDS)
        return {member.initial_rank for member in hung}

    def compare_collectives(self) -> None:
        """Works out which ranks are ahead, and which behind."""
        if self._are_compared:
            return
        self._are_compared = True
        least: dict[str, int] = {}
        most: dict[str, int] = {}
        for rank in self.ranks:
            # A silent rank's GPU has gone on since its last pulse, by itself.
            is_stale = rank.silent and rank.pulse.device is not None
            for group, count in (rank.pulse.collectives or {}).items():
                if not is_stale and count < least.get(group, math.inf):
                    least[group] = count
                if count > most.get(group, -1):
                    most[group] = count
        for rank in self.ranks:
            for group, count in (rank.pulse.collectives or {}).items():
                rank.ahead |= count > least.get(group, count)
                rank.behind |= count < most[group]

    def _is_heard(self) -> bool:
        """With all ranks silent, they are frozen only if all of their hosts can be reached."""
        contact, ranks = self._job.contact, self.ranks
        if not all(rank.silent for rank in ranks):
            return True
        return all(contact.reaches_node_of(r.member) and contact.of(r.member).peer for r in ranks)
