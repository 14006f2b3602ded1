"""Relays one profile at a time between its operator and the chosen ranks.

None of this is decided state. A collector that takes over knows of no profile, and says so.
"""

import math
from collections import deque
from dataclasses import dataclass

from nvres.wire import profiles
from nvres.wire.profiles import (
    DisturbedSteps,
    EndProfile,
    GetTrace,
    ProfileOrder,
    ProfileReport,
    ProfileStatus,
    RankProfile,
    StartProfile,
    TracePart,
    TraceWanted,
)
from nvres.wire.session import Refused
from nvres.wire.text import counted, name_ranks
from nvres_collector.control.job import Job
from nvres_collector.control.members import Member

_LEAD_SECONDS = 1.0
"""For all ranks to hear of the steps before they come to them."""
_SHORTEST_STEP = 1e-5
_STEPS_APART = 32
"""Ranks that wait for each other are no further apart, besides what they do in the lead."""
_BUSY_SECONDS = 120.0
"""For this long, a rank that starts or stops the profiler does not make its job count as hung."""
_STANDSTILL_SECONDS, _STANDSTILL_STEPS = 60.0, 10
_ENDINGS_KEPT = 16
_UNKNOWN = "the collector has been replaced, and the profile was lost with it; try again"


@dataclass
class _Chosen:
    member: Member
    moved_at: float
    """When it last ended a step or a stage."""
    report: ProfileReport | None = None
    first: int | None = None
    clock_ahead: tuple[float, float] | None = None
    part_asked_at: float = -math.inf

    def note(self, report: ProfileReport, now: float) -> None:
        last, self.report = self.report, report
        if last is None or (last.step_count, last.stage) != (report.step_count, report.stage):
            self.moved_at = now
        if report.clocks:
            # The rank read its clock between the order's sending and now, which bounds its offset.
            sent, clock = report.clocks
            least, most = self.clock_ahead or (-math.inf, math.inf)
            least, most = max(least, clock - now), min(most, clock - sent)
            has_jumped = least > most
            self.clock_ahead = (clock - now, clock - sent) if has_jumped else (least, most)


@dataclass
class _Profile:
    request: StartProfile
    chosen: dict[int, _Chosen]
    """By active rank."""
    asked_at: float
    awaited: tuple[bytes, GetTrace] | None = None
    """The operator's connection, while it waits for a part."""


class ProfileRelay:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._profile: _Profile | None = None
        self._endings: deque[tuple[str, str]] = deque(maxlen=_ENDINGS_KEPT)
        """The ids of earlier profiles, and why they ended."""
        self._busy: dict[int, tuple[int, float]] = {}
        """By a rank's incarnation: in which generation, and since when."""
        self._busy_at = -math.inf

    def answer(self, peer: bytes, request: profiles.Request) -> None:
        """For an operator who may control the job."""
        self.tick()
        if answer := self._answer(peer, request):
            self._job.send([peer], answer)

    def hear(self, member: Member, body: profiles.FromRank) -> None:
        job, profile = self._job, self._profile
        if isinstance(body, ProfileReport):
            if body.is_busy:
                self._busy.setdefault(member.incarnation, (job.generation, job.now))
            else:
                self._busy.pop(member.incarnation, None)
        if profile is None or body.id != profile.request.id:
            return
        # A restart may give new numbers to ranks whose traces are still being fetched.
        ranks = {each.member.incarnation: rank for rank, each in profile.chosen.items()}
        if (rank := ranks.get(member.incarnation)) is None:
            return
        if isinstance(body, TracePart):
            self._pass_on(profile, rank, body)
        elif body.stage == "failed":
            self._end(profile, self._why_not_training() or f"rank {rank} {body.problem}")
        else:
            profile.chosen[rank].note(body, job.now)
            if profile.chosen[rank].first is None:
                self._choose_steps(profile)

    def tick(self) -> None:
        job = self._job
        for key, (generation, since) in list(self._busy.items()):
            if generation != job.generation:
                del self._busy[key]
            elif job.clock.since(since) < _BUSY_SECONDS:
                job.contact.protected_at = self._busy_at = job.now
        if (profile := self._profile) and (problem := self._why_over(profile)):
            self._end(profile, problem)

    def _answer(self, peer: bytes, request: profiles.Request) -> ProfileStatus | Refused | None:
        ending = dict(self._endings).get(request.id)
        profile = (
            self._profile if self._profile and self._profile.request.id == request.id else None
        )
        if isinstance(request, EndProfile):
            if profile:
                self._end(profile, "the profile has ended")
            return ProfileStatus()
        if profile is None:
            if ending or not isinstance(request, StartProfile):
                return Refused(ending or _UNKNOWN)
            if isinstance(started := self._start(request), Refused):
                return started
            profile = started
        profile.asked_at = self._job.now
        if isinstance(request, GetTrace):
            return self._ask_for_part(profile, peer, request)
        self._send_orders(profile)
        return ProfileStatus(tuple(_view(rank, each) for rank, each in profile.chosen.items()))

    def _start(self, request: StartProfile) -> _Profile | Refused:
        job = self._job
        if self._profile:
            return Refused(
                f"{self._profile.request.asked_by} is profiling it; try again after that"
            )
        if problem := self._why_not_training():
            return Refused(problem)
        if request.generation != job.generation:
            return Refused("the job has just been restarted; try again")
        wanted = set(request.ranks)
        members = {m.label: m for m in job.members.active() if m.active_rank in wanted}
        if unknown := wanted - members.keys():
            return Refused(f"the job has no active {name_ranks(unknown)}; see `nvres status`")
        if silent := [rank for rank, each in members.items() if not job.contact.reaches(each)]:
            who = name_ranks(silent)
            return Refused(f"{who} cannot be reached, or may still be starting; see `nvres status`")
        what = f"{name_ranks(wanted)} for {counted(request.steps, 'step')}"
        with job.decision:
            job.record("order", f"{request.asked_by} asked to profile {what}")
            job.state.evictions.note_profiled(members.values())
        chosen = {rank: _Chosen(members[rank], job.now) for rank in request.ranks}
        self._profile = _Profile(request, chosen, job.now)
        return self._profile

    def _choose_steps(self, profile: _Profile) -> None:
        """Once all have said where they are. One step before the first warms the profiler up."""
        job = self._job
        reports = [each.report for each in profile.chosen.values() if each.report]
        if len(reports) < len(profile.chosen):
            return
        seconds = job.step_seconds or max(report.step_seconds for report in reports)
        notice = _LEAD_SECONDS + job.contact.inspection_seconds
        lead = 2 + math.ceil(notice / max(seconds, _SHORTEST_STEP))
        furthest = max(report.step_count for report in reports)
        for chosen, report in zip(profile.chosen.values(), reports, strict=True):
            # Ranks that never wait for each other drift apart, and are profiled at the same time.
            has_drifted = furthest - report.step_count > lead + _STEPS_APART
            chosen.first = (report.step_count if has_drifted else furthest) + lead
        disturbed = DisturbedSteps(job.generation, furthest + lead, profile.request.steps)
        job.send(job.contact.peers(job.members.active()), disturbed)
        self._send_orders(profile)

    def _send_orders(self, profile: _Profile, *, is_wanted: bool = True) -> None:
        job, request = self._job, profile.request
        for each in profile.chosen.values():
            if self._is_gone(each.member):
                continue
            order = ProfileOrder(
                request.id, request.generation, request.steps, job.now, each.first, is_wanted
            )
            job.send(job.contact.peers([each.member]), order)

    def _ask_for_part(self, profile: _Profile, peer: bytes, request: GetTrace) -> Refused | None:
        job, chosen = self._job, profile.chosen.get(request.rank)
        if not (chosen and chosen.report and chosen.report.stage == "done"):
            return Refused(f"rank {request.rank} has no trace")
        if job.now - chosen.part_asked_at < profiles.PART_SECONDS:
            return Refused("a trace was asked for too fast", retry=True)
        chosen.part_asked_at, profile.awaited = job.now, (peer, request)
        job.send(job.contact.peers([chosen.member]), TraceWanted(request.id, request.offset))
        return None

    def _pass_on(self, profile: _Profile, rank: int, part: TracePart) -> None:
        if profile.awaited:
            peer, asked = profile.awaited
            if (asked.rank, asked.offset) == (rank, part.offset):
                profile.awaited = None
                self._job.send([peer], part)

    def _why_not_training(self) -> str | None:
        job = self._job
        if job.phase.is_over:
            return "the job has ended"
        if job.restarts.under_way or not job.phase.trains:
            doing = "restarting" if job.restarts.under_way else "starting"
            return f"the job is {doing}; try again when it runs"
        return "the job hangs; `nvres explain` says where" if job.hang else None

    def _why_over(self, profile: _Profile) -> str | None:
        job, since = self._job, self._job.clock.since
        if since(profile.asked_at) >= profiles.PATIENCE_SECONDS:
            return f"nothing was heard from this command for {profiles.PATIENCE_SECONDS:g} s"
        is_recorded = all(c.report and c.report.stage == "done" for c in profile.chosen.values())
        if not is_recorded and (problem := self._why_not_training()):
            return problem
        if not is_recorded and job.generation != profile.request.generation:
            return "the job was restarted; try again"
        longest = max(_STANDSTILL_SECONDS, _STANDSTILL_STEPS * (job.step_seconds or 0))
        for rank, chosen in profile.chosen.items():
            if self._is_gone(chosen.member):
                return "the job has ended" if job.phase.is_over else f"rank {rank} has ended"
            if (report := chosen.report) is None:
                if since(chosen.moved_at) >= profiles.PATIENCE_SECONDS:
                    return f"rank {rank} does not answer; its nvres may be older than this one"
            elif report.stage != "done" and since(max(chosen.moved_at, self._busy_at)) >= longest:
                return f"rank {rank} has ended no step for {longest:.0f} s; try again later"
        return None

    def _is_gone(self, member: Member) -> bool:
        now = self._job.members.get(member.initial_rank)
        return now is None or now.incarnation != member.incarnation or now.out is not None

    def _end(self, profile: _Profile, why: str) -> None:
        self._profile = None
        self._endings.append((profile.request.id, why))
        self._send_orders(profile, is_wanted=False)
        if profile.awaited:
            self._job.send([profile.awaited[0]], Refused(why))


def _view(rank: int, chosen: _Chosen) -> RankProfile:
    if (report := chosen.report) is None:
        return RankProfile(rank)
    return RankProfile(rank, report.stage, report.recorded, report.size, chosen.clock_ahead)
