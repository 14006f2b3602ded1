"""Reads the pulses of a job that stands still: who waits, and for whom."""

from msgspec import Struct

from nvres.wire.telemetry import Pulse
from nvres_collector.control.job import Job
from nvres_collector.control.state import Member
from nvres_collector.control.status import Hang

LEAST_SECONDS = 5.0
_USUAL_STEPS = 5
_LEAST_SECONDS_UNAWAITED = 30.0
"""Before the first step and with nobody waiting, it may just be a large file being read."""


class Sighting(Struct, gc=False):
    member: Member
    pulse: Pulse
    silent: bool
    idle: float
    still: float
    ahead: bool = False
    """It has issued a collective that some peer has not."""
    behind: bool = False

    @property
    def waits(self) -> bool:
        if self.silent or self.pulse.device == "working":
            return False
        return self.ahead or self.pulse.in_collective


def sight(job: Job) -> list[Sighting]:
    """The active ranks that still have work to do."""
    sightings = []
    nothing = Pulse(job.state.generation)
    active = job.active()
    # A protected rank may hold the GIL for as long as it likes, and then sends no pulse.
    if any((p := job.pulse(m)) and p.protected and job.node_is_reachable(m) for m in active):
        job.protected_at = job.now
    for member in active:
        if job.state.phase == "running" and member.standing.stage == "returned":
            continue
        if member.pid is None:
            continue  # A worker that has never spoken may be any program.
        pulse, silent = job.pulse(member) or nothing, not job.reachable(member)
        # Until a peer returned, it was evidently keeping up.
        gap = min(job.silence(member), job.since(job.first_returned_at or 0)) if silent else 0.0
        idle = min(pulse.idle + gap, job.since(job.protected_at))
        sightings.append(Sighting(member, pulse, silent, idle, pulse.still + gap))
    return sightings


def compare(sightings: list[Sighting]) -> None:
    least: dict[str, int] = {}
    most: dict[str, int] = {}
    for sighting in sightings:
        # A silent rank's GPU has gone on since its last pulse, by itself.
        is_stale = sighting.silent and sighting.pulse.device is not None
        for group, count in (sighting.pulse.collectives or {}).items():
            if not is_stale:
                least[group] = min(count, least.get(group, count))
            most[group] = max(count, most.get(group, count))
    for sighting in sightings:
        counts = (sighting.pulse.collectives or {}).items()
        sighting.ahead = any(count > least.get(group, count) for group, count in counts)
        sighting.behind = any(count < most[group] for group, count in counts)


def culprits(sightings: list[Sighting]) -> list[Sighting]:
    """Of ranks that all stand still, by the strongest evidence there is."""
    compare(sightings)
    # A rank that waits for its GPU with the GIL held is silent, and innocent.
    on_gpus = [s for s in sightings if s.pulse.device and not (s.silent or s.waits)]
    silent = [s for s in sightings if s.silent]
    return (
        [s for s in on_gpus if s.behind and silent]
        or (silent and silent + [s for s in on_gpus if s.pulse.device == "working"])
        or [s for s in sightings if not s.waits]
        or [s for s in sightings if s.behind and not s.ahead]
        or [s for s in sightings if not s.pulse.in_collective]
        or sightings
    )


def hung_gpus(job: Job, blamed: set[int]) -> set[int]:
    """The initial ranks whose GPU, before the restart, stood short of where others waited."""
    pulses = [(member, pulse) for member in job.live() if (pulse := job.presence(member).pulse)]
    if not any(pulse.device == "waiting" for _, pulse in pulses):
        return set()
    return {
        member.initial_rank
        for member, pulse in pulses
        if pulse.device == "working" and (member.label in blamed or pulse.still >= LEAST_SECONDS)
    }


def is_heard(job: Job, sightings: list[Sighting]) -> bool:
    """With all ranks silent, they are frozen only if their hosts could all be reached."""
    if not all(s.silent for s in sightings):
        return True
    return all(job.node_is_reachable(s.member) and job.presence(s.member).peer for s in sightings)


def late_for_collective(job: Job) -> list[Member]:
    """After a collective's error with no other cause: who had been keeping the others waiting."""
    pulses = ((member, job.presence(member).pulse) for member in job.active())
    sightings = [Sighting(m, p, False, p.idle, p.still) for m, p in pulses if p]
    if not sightings or min(s.still for s in sightings) < job.timeouts.heartbeat_interval:
        return []
    late = culprits(sightings)
    return [s.member for s in late] if len(late) < len(sightings) else []


def find_hang(job: Job, sightings: list[Sighting]) -> Hang | None:
    if job.state.recovery is not None and job.state.launcher is None:
        return None  # A rank is gone, and the others only wait for it.
    usual = job.step_seconds
    limit = max(LEAST_SECONDS, _USUAL_STEPS * (usual or 0))
    still = min((s.still for s in sightings), default=0.0)
    if min(still, job.since(job.protected_at)) < limit or not is_heard(job, sightings):
        return None
    stuck = culprits(sightings)
    awaited, idle = len(stuck) < len(sightings), min(s.idle for s in stuck)
    stepping = any(s.pulse.step is not None for s in sightings)
    if not (awaited and stepping):
        patience = limit if awaited or stepping else _LEAST_SECONDS_UNAWAITED
        if idle < patience:
            return None
    guilty = tuple(s.member.initial_rank for s in stuck)
    waiting = frozenset(s.member.initial_rank for s in sightings).difference(guilty)
    return Hang(guilty, waiting, still, where(stuck[0]), stuck[0].behind)


def where(sighting: Sighting) -> str:
    pulse = sighting.pulse
    section = f" in {pulse.section}" if pulse.section else ""
    step = "" if pulse.under_way else " before its first step"
    if pulse.step is not None:
        step = f" after step {pulse.step}"
    if pulse.device == "working" and not sighting.silent:
        queued = "" if pulse.step is None else f" that its CPU had queued by step {pulse.step}"
        return f"stuck in a GPU kernel{queued}"
    return f"{'unresponsive' if sighting.silent else 'stuck'}{section}{step}"
