"""Everything that operators can ask about one live job."""

from msgspec.structs import replace

from nvres.wire import operator
from nvres.wire.operator import Choice, Frame, Wanted
from nvres.wire.views import JobState, JobSummary, PendingRestart, RankView, Snapshot
from nvres_collector.control import lost_steps
from nvres_collector.control.job import Job
from nvres_collector.control.operators import why_not_restartable, why_refused
from nvres_collector.views.choices import orders_for
from nvres_collector.views.frames import compose
from nvres_collector.views.history import finite
from nvres_collector.views.ranks import sections_of, view_ranks
from nvres_collector.views.selection import worst_first
from nvres_collector.views.stacks import group_stacks
from nvres_collector.views.tracker import Tracker

Request = operator.GetSnapshot | operator.GetFrame | operator.GetEvents | operator.GetStacks
Answer = operator.SnapshotAnswer | operator.FrameAnswer | operator.Events | operator.Stacks

_DETAILED_RANKS = 32
_MOST_STACKS = 32
_FRESH_SECONDS = 1.5


class Board:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._tracker = Tracker(job)
        self._latest: Snapshot | None = None
        """Shared by all viewers until the next observation or decision."""
        self._serial = 0

    def observe(self) -> None:
        """Call after each scoring pass and each decision."""
        self._latest = None
        self._tracker.observe()

    def summary(self) -> JobSummary:
        state = self._job.state
        return JobSummary(
            job=state.ref.name,
            run=state.run,
            started=state.started,
            state=_job_state(self._job),
            generation=state.generation,
            world_size=state.active_world_size,
        )

    def snapshot(self) -> Snapshot:
        job = self._job
        snapshot = self._refresh()
        worst = {view.initial_rank for view in worst_first(snapshot.ranks)[:_DETAILED_RANKS]}
        ranks = tuple(
            replace(view, sections=sections_of(job, view)) if view.initial_rank in worst else view
            for view in snapshot.ranks
        )
        return replace(snapshot, ranks=ranks)

    def answer(self, request: Request) -> Answer:
        if isinstance(request, operator.GetFrame):
            return operator.FrameAnswer(self._frame(request.wanted))
        if isinstance(request, operator.GetEvents):
            return operator.Events(tuple(e for e in self._job.events if e.number > request.after))
        if isinstance(request, operator.GetStacks):
            return operator.Stacks(group_stacks(self._job, request.initial_rank))
        return operator.SnapshotAnswer(self.snapshot())

    def _frame(self, wanted: Wanted) -> Frame:
        job = self._job
        latest = self._latest if self._serial == job.state.serial else None
        if (
            latest is None
            or job.now - latest.time > _FRESH_SECONDS
            or latest.steps_lost_is_pending != lost_steps.is_pending(job.state)
        ):
            latest = self._refresh()
        frame = compose(latest, self._tracker.history, job.events, wanted)
        if frame.rank:
            view = frame.rank.rank
            member = job.state.members.get(view.initial_rank)
            detail = replace(
                frame.rank,
                rank=replace(view, sections=sections_of(job, view)),
                stack=job.presence(member).stack if member else None,
            )
            frame = replace(frame, rank=detail)
        if wanted.refusals:
            frame = replace(frame, refusals=_refusals(job, frame.rank.rank if frame.rank else None))
        return replace(frame, stacks=group_stacks(job)[:_MOST_STACKS]) if wanted.stacks else frame

    def _refresh(self) -> Snapshot:
        self._latest, self._serial = self._without_sections(), self._job.state.serial
        return self._latest

    def _without_sections(self) -> Snapshot:
        job, state, tracker = self._job, self._job.state, self._tracker
        ranks = view_ranks(job)
        silences = [view.silent_seconds for view in ranks if view.silent_seconds is not None]
        return Snapshot(
            job=state.ref.name,
            run=state.run,
            time=job.now,
            started=state.started,
            state=_job_state(job),
            generation=state.generation,
            world_size=state.active_world_size,
            simulated=state.ref.simulated,
            ranks=tuple(ranks),
            findings=job.findings,
            restarts=tuple(state.restarts),
            restart_count=state.restart_count,
            alive=sum(view.state in ("active", "waiting", "hung") for view in ranks),
            spares=sum(view.state == "spare" for view in ranks),
            scored=sum(view.score is not None for view in ranks),
            step=max((view.step for view in ranks if view.step is not None), default=tracker.step),
            step_seconds=finite(job.scores.step_seconds),
            loss=finite(job.scores.loss),
            goodput=tracker.goodput_share,
            goodput_is_upper_bound=tracker.goodput.is_upper_bound,
            silent_seconds=min(silences, default=None),
            notes=job.scores.notes,
            stacks=group_stacks(job)[:_MOST_STACKS] if job.hang else (),
            cannot_restart=why_not_restartable(job),
            pending_restart=_pending(job),
            outcome=state.outcome.summary if state.outcome else None,
            steps_lost=state.steps_lost,
            steps_lost_is_pending=lost_steps.is_pending(state),
        )


def _job_state(job: Job) -> JobState:
    state = job.state
    if state.outcome:
        return "finished" if state.outcome.ok else "failed"
    if state.restarts and state.restarts[-1].state == "restarting":
        return "restarting"
    if job.hang:
        return "hung"
    arriving = len(state.members) < state.world_size and job.scores.step_seconds is None
    return "starting" if arriving or state.phase in ("launching", "gathering") else "running"


def _refusals(job: Job, rank: RankView | None) -> dict[Choice, str]:
    orders = orders_for(operator.RestartRequest(job.state.run, id="", asked_by=""), rank)
    return {choice: why for choice, order in orders.items() if (why := why_refused(job, order))}


def _pending(job: Job) -> PendingRestart | None:
    if (request := job.state.pending) is None:
        return None
    return PendingRestart(
        asked_by=request.asked_by,
        reason=request.reason,
        exclude_ranks=request.exclude_ranks,
        exclude_hosts=request.exclude_hosts,
    )
