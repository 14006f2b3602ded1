"""The view of each rank."""

from nvres.wire.views import FindingKind, RankState, RankView, SectionView
from nvres_collector.analysis.results import RankScore
from nvres_collector.control.job import Job
from nvres_collector.control.state import Member
from nvres_collector.views.history import finite

UNSCORED = RankScore()


def view_ranks(job: Job) -> list[RankView]:
    """In the order of their initial ranks."""
    blamed = {rank: finding.kind for finding in reversed(job.findings) for rank in finding.ranks}
    members = job.state.members
    return [_view(job, members[initial_rank], blamed) for initial_rank in sorted(members)]


def sections_of(job: Job, view: RankView) -> tuple[SectionView, ...]:
    return tuple(
        SectionView(
            name=part.name,
            kind=part.kind,
            seconds=finite(part.seconds),
            peer_seconds=finite(part.peer_seconds),
        )
        for part in (() if view.rank is None else job.scorer.breakdown(view.rank))
    )


def rank_of(member: Member) -> int | None:
    return member.active_rank if member.out in (None, "done") else None


def _view(job: Job, member: Member, blamed: dict[int, FindingKind]) -> RankView:
    presence, pulse, rank = job.presence(member), job.pulse(member), rank_of(member)
    scored = UNSCORED if rank is None else job.scores.ranks.get(rank, UNSCORED)
    return RankView(
        rank=rank,
        initial_rank=member.initial_rank,
        host=member.host,
        pid=member.pid,
        state=_state(job, member),
        step=pulse.step if pulse else None,
        score=finite(scored.score),
        gpu=presence.gpu,
        health=tuple(presence.health.values()),
        finding=None if rank is None else blamed.get(rank),
        why=(member.why if rank is None else None) or scored.why_unscored,
        clock=scored.clock,
        group=scored.group,
        slowest_section=scored.slowest_section,
        wait_share=finite(scored.wait_share),
        section=pulse.section if pulse else None,
        silent_seconds=None if member.out else int((job.now - presence.heard) * 10) / 10,
    )


def _state(job: Job, member: Member) -> RankState:
    if member.out:
        return member.out
    if job.over:
        return "done"
    if job.hang and member.initial_rank in job.hang.culprits:
        return "hung"
    if not job.reachable(member):
        return "unreachable"
    if member.active_rank is None:
        return "spare"
    if job.hang and member.initial_rank in job.hang.waiting:
        return "waiting"
    return "active"
