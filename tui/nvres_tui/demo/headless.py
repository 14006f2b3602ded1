"""The demo in plain text, which also serves to check an installation."""

import time

from nvres.wire.errors import NvresError
from nvres.wire.operator import GetSnapshot, RestartRequest, SnapshotAnswer, Verdict
from nvres.wire.views import Snapshot
from nvres_tui.demo.processes import Demo
from nvres_tui.output import print_lines, snapshot_lines

TOUR_SECONDS = 65.0
"""Long enough for the crash, the hang and its restart."""
_PATIENCE_SECONDS = 30.0
"""How much longer a busy machine gets to take a further step, or to recover from a fault."""
_POLL_SECONDS = 0.25
_PROGRESS_SECONDS = 5.0
_MOST_RANKS = 8
_LAST_LINES = 30


class _Checklist:
    """What a demo of this length has to show."""

    def __init__(self, demo: Demo, seconds: float) -> None:
        self._run, self._seconds, self._slow_rank = demo.run, seconds, demo.scenario.slow_rank
        self._first_step = demo.frame().job.step
        self._trained, self._named = False, self._slow_rank is None
        self._faults = [fault for fault in demo.scenario.faults if fault.after < seconds]
        self._has_faults = bool(self._faults)

    def see(self, job: Snapshot) -> None:
        self._trained |= job.step not in (None, self._first_step)
        slow = ("slow_rank", (self._slow_rank,))
        self._named |= any((finding.kind, finding.ranks) == slow for finding in job.findings)
        recovered = {each.cause for each in job.restarts if each.phases.first_step is not None}
        self._faults = [fault for fault in self._faults if fault.cause not in recovered]

    @property
    def overtime(self) -> float:
        """A demo too short for its faults is not drawn out just to name the slow rank."""
        needs_more_time = self.failure and (self._has_faults or not self._trained)
        return _PATIENCE_SECONDS if needs_more_time else 0

    @property
    def failure(self) -> str | None:
        hint = f"`nvres events {self._run}` may show why"
        if not self._trained:
            return f"the job stood still; {hint}"
        if self._faults:
            return f"the job did not recover from its {self._faults[0].name}; {hint}"
        if not self._named:
            return (
                f"rank {self._slow_rank} was not named as slow in {self._seconds:g} s; "
                "give it more --seconds"
            )
        return None


def run_headless(demo: Demo, seconds: float) -> None:
    """Print the timeline, restart the job when it hangs, and raise if the checklist fails."""
    began, checklist = time.monotonic(), _Checklist(demo, seconds)
    last_event, progress_at = 0, 0.0
    while (elapsed := time.monotonic() - began) < seconds + checklist.overtime:
        frame = demo.frame()
        job = frame.job
        events = [event for event in frame.events or () if event.number > last_event]
        last_event = max([last_event, *(event.number for event in events)])
        lines = [event.text for event in events]
        if elapsed >= progress_at:
            progress_at += _PROGRESS_SECONDS
            lines.append(_progress(job))
        if lines:
            print_lines(f"{elapsed:5.1f} s  {line}" for line in lines)
        if job.state == "hung":
            _restart(demo, job)
        checklist.see(job)
        time.sleep(_POLL_SECONDS)

    snapshot = demo.client.ask(GetSnapshot(demo.run, _MOST_RANKS), SnapshotAnswer, 60).snapshot
    print_lines(["", *snapshot_lines(snapshot, is_live=True)])
    if failure := checklist.failure:
        if last_lines := demo.output.splitlines()[-_LAST_LINES:]:
            print_lines(["", "The end of the job's output:", *last_lines])
        raise NvresError(failure)


def _progress(job: Snapshot) -> str:
    step = "" if job.step is None else f", step {job.step}"
    loss = "" if job.loss is None else f", loss {job.loss:.3f}"
    return f"{job.state}{' (simulated)' if job.simulated else ''}{step}{loss}"


def _restart(demo: Demo, job: Snapshot) -> None:
    request = RestartRequest(
        run=job.run,
        id=f"demo-{job.generation}",
        asked_by="the demo",
        reason="on the dashboard, this is R and then y",
        generation=job.generation,
    )
    demo.client.ask(request, Verdict)
