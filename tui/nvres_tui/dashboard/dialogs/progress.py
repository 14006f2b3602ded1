"""The restart dialog's second half: from the order to its outcome."""

from nvres.wire.errors import NvresError
from nvres.wire.operator import Verdict
from nvres.wire.text import counted
from nvres.wire.views import ENDED_STATES, Restart, Snapshot
from nvres_tui.client import Refusal
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.spans import Line, Span, paragraph
from nvres_tui.dashboard.panels.timeline import phase_lines
from nvres_tui.dashboard.situation import Situation
from nvres_tui.output import HOW_RESTARTED, cost_in_steps, measured_until

_READING_SECONDS = 6
_DONE, _BUSY, _FAILED = Span("✓ ", "good"), Span("… ", "warn"), Span("▲ ", "bad")


class Progress:
    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._verdict: Verdict | None = None
        self._failure: str | None = None
        self._before = situation.frame
        self._job: Snapshot | None = None
        """The last word on this order. A later restart is not its outcome."""
        self._training_since: float | None = None

    @property
    def has_been_read(self) -> bool:
        """All went well, and has been on show for long enough."""
        since = self._training_since
        return since is not None and self._situation.clock() - since > _READING_SECONDS

    @property
    def is_settled(self) -> bool:
        restart = self._job and self._verdict and _restart_of(self._job, self._verdict.generation)
        return bool(self._failure or (restart and restart.state != "restarting"))

    @property
    def _awaits_resume(self) -> bool:
        return self._job is not None and self._job.steps_lost_is_pending

    def update(self) -> None:
        frame, verdict = self._situation.frame, self._verdict
        if frame is None or frame is self._before or verdict is None or self._failure:
            return
        known = self._job and _restart_of(self._job, verdict.generation)
        is_told = known and known.state == "done" and not self._awaits_resume
        if not (known and is_told and frame.job.generation > known.generation):
            self._job = frame.job
        restart = self._job and _restart_of(self._job, verdict.generation)
        over = restart and (restart.phases.first_step is not None or self._job is not frame.job)
        # News of a loss stays until it is closed.
        is_good = restart and not (restart.steps_lost or self._awaits_resume)
        if over and is_good and self._training_since is None:
            self._training_since = self._situation.clock()

    def answered(self, verdict: Verdict) -> None:
        self._verdict, self._before = verdict, self._situation.frame
        if verdict.verdict == "refused":
            self._failure = f"Refused: {verdict.reason}. The job was left alone."

    def failed(self, error: NvresError) -> None:
        if isinstance(error, Refusal):
            self._failure = f"Refused: {error}. The job was left alone."
        else:
            self._failure = f"{error}. The order may have arrived all the same; see the timeline."

    def lines(self, width: int) -> list[Line]:
        verdict = self._verdict
        if self._failure:
            lines = paragraph(self._failure, width, "bad", _FAILED)
        elif verdict is None:
            lines = [[_BUSY, Span("Sending the order")]]
        else:
            lines = paragraph(f"{verdict.verdict.capitalize()}: {verdict.reason}", width, "", _DONE)
            if self._job:
                lines += _outcome(self._job, verdict.generation, width)
            if self._situation.is_stale and not self._situation.is_over:
                lines += paragraph("The collector does not answer.", width, "warn", _BUSY)
        return [*lines, [], [Span(" Close (Enter) ", "strong inverse", "dismiss")]]


def _restart_of(job: Snapshot, generation: int) -> Restart | None:
    return next((each for each in job.restarts if each.generation >= generation), None)


def _outcome(job: Snapshot, generation: int, width: int) -> list[Line]:
    restart = _restart_of(job, generation)
    if restart and restart.state == "done":
        return _done(job, restart, width)
    if job.state in ENDED_STATES:
        ended = f"The job {job.state} before it ran again. {job.outcome or ''}"
        return paragraph(ended, width, "bad", _FAILED)
    if restart:
        busy = f"Restarting for {figures.age(job.time - restart.time)}"
        return [[_BUSY, Span(busy)], *phase_lines(restart.phases, width)]
    if job.pending_restart:
        waits = "Waiting for the checkpoint. The order stands if you close this."
        return paragraph(waits, width, "", _BUSY)
    dropped = "The job went on without the restart; the timeline says why."
    return paragraph(dropped, width, "bad", _FAILED)


def _done(job: Snapshot, restart: Restart, width: int) -> list[Line]:
    text = (
        f"Restarted {HOW_RESTARTED[restart.how]}: generation {restart.generation}, "
        f"{counted(job.world_size, 'rank')}."
    )
    took = Span(f"  {figures.duration(restart.seconds)} {measured_until(restart)}")
    if restart.phases.first_step is None:
        stepping = [_BUSY, Span("No step has finished yet")]
    else:
        stepping = [_DONE, Span(f"Training again, at step {figures.number(job.step)}")]
    done = paragraph(text, width, "good strong", _DONE)
    cost = _cost(job, restart, width)
    return [*done, [took], *cost, stepping, [], *phase_lines(restart.phases, width)]


def _cost(job: Snapshot, restart: Restart, width: int) -> list[Line]:
    if job.steps_lost_is_pending:
        return [[_BUSY, Span("Waiting to hear which step it goes on from")]]
    text = cost_in_steps(restart, is_numbered=job.steps_lost is not None)
    if restart.steps_lost is None:
        return paragraph(text, width, "dim", Span("  "))
    return paragraph(text, width, *(("bad", _FAILED) if restart.steps_lost else ("", _DONE)))
