"""Takes an agent's merged messages whole. The outcome is that of taking each rank's by itself."""

from msgspec import Struct

from nvres.wire.merged import HostPulses, MergedEvents, MergedPulses
from nvres.wire.restarts import GateClosed, RankStatus
from nvres_collector.control.job import Job, Presence
from nvres_collector.control.members import Member
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.control.ranks import RankHandler
from nvres_collector.control.status import HostTimings


class HostRanks(Struct, gc=False):
    """The senders of a merged message, all of which take part in the job."""

    peers: list[bytes]
    members: list[Member]
    presences: list[Presence]
    ranks: tuple[int, ...]
    """Their active ranks. Empty if one is a spare."""
    version: int
    """Of the membership. This holds until that changes."""

    @classmethod
    def of(cls, job: Job, peers: list[bytes], members: list[Member]) -> "HostRanks | None":
        if len(set(peers)) < len(peers) or any(m.out or not job.members.holds(m) for m in members):
            return None
        ranks = tuple(rank for member in members if (rank := member.active_rank) is not None)
        presences = [job.contact.of(member) for member in members]
        active = ranks if len(ranks) == len(members) else ()
        return cls(peers, members, presences, active, job.members.version)


class HostHandler:
    def __init__(self, protocol: RestartProtocol, ranks: RankHandler) -> None:
        self._job, self._ranks = protocol.job, ranks

    def note_pulses(self, host: HostRanks, merged: MergedPulses) -> None:
        """For a host without a spare. This is the collector's hottest path."""
        job, pulses, now = self._job, HostPulses(host.peers, merged), self._job.clock.now
        if merged.copied:
            for presence, copied in zip(host.presences, merged.copied, strict=False):
                presence.note_copied(copied, now)
        if is_current := merged.generation == job.lifecycle.generation:
            for presence in host.presences:
                presence.latest = presence.current = pulses
                presence.pulsed = now
                if presence.stack and merged.still == 0:
                    presence.forget_old_stack(now)
            job.contact.note_progress(merged)
            if merged.timings:
                self._pass_on_timings(host, merged)
        else:
            for presence in host.presences:
                presence.latest = pulses
        if (steps := merged.steps) is None:
            return
        if not (is_current and job.state.lost_steps.hear(steps)) or job.restarts.recovery:
            with job.decision:
                self._ranks.on_steps(host.members[0], steps, is_last=False)

    def take_events(self, host: HostRanks, merged: MergedEvents) -> bool:
        """False unless they are the answers that a restart waits for, and come in turn."""
        job, body, members = self._job, merged.body, host.members
        if not job.phase.at_barrier or job.state.predecessor:
            return False
        if [member.seen + 1 for member in members] != list(merged.sequences):
            return False
        if isinstance(body, GateClosed):
            with job.decision:
                job.members.note_all_seen(members, merged.sequences)
                for member, presence in zip(members, host.presences, strict=True):
                    self._ranks.hear(member, presence, body)
            return True
        is_ready = (body.stage, body.generation) == ("ready", job.generation)
        if is_ready and len(merged.placements) == len(members):
            with job.decision:
                job.members.note_all_seen(members, merged.sequences)
                job.members.note_statuses(members, body, merged.placements)
                self._on_ready(host, body)
            return True
        return False

    def _on_ready(self, host: HostRanks, status: RankStatus) -> None:
        for member, presence in zip(host.members, host.presences, strict=True):
            if not presence.status_is_current:
                self._ranks.note_status_is_current(member, presence)
        if status.steps:
            active = (member for member in host.members if member.active_rank is not None)
            for member in {m.capabilities.reports_resume: m for m in active}.values():
                self._ranks.on_steps(member, status.steps, is_last=True)

    def _pass_on_timings(self, host: HostRanks, merged: MergedPulses) -> None:
        assert merged.timings
        job, ranks = self._job, host.ranks
        if merged.timed is not None:
            ranks = tuple(ranks[place] if place < len(ranks) else -1 for place in merged.timed)
        job.actions.append(
            HostTimings(job.state.run, merged.generation, ranks, merged.timings, job.clock.now)
        )
