"""The demo in plain text, which also serves to check an installation."""

import time

from msgspec.structs import replace

from nvres.wire.errors import NvresError
from nvres.wire.operator import GetSnapshot, RestartRequest, SnapshotAnswer, Verdict
from nvres.wire.views import Snapshot
from nvres_collector.views import worst_first
from nvres_tui.commands.output import print_lines
from nvres_tui.commands.wording import snapshot_lines
from nvres_tui.demo.stage import Stage

TOUR_SECONDS = 65.0
"""Long enough for the crash, the hang and its restart."""
_PATIENCE_SECONDS = 30.0
"""How much longer a busy machine gets to show a single further step."""
_POLL_SECONDS = 0.25
_PROGRESS_SECONDS = 5.0
_MOST_RANKS = 8


def narrate(stage: Stage, seconds: float) -> None:
    """Print the timeline, stand in for the operator, and raise unless the demo made its point."""
    began = time.monotonic()
    last_event, progress_at, slow_rank = 0, 0.0, stage.play.slow_rank
    first_step = stage.look().job.step
    trained, named = False, slow_rank is None
    while (elapsed := time.monotonic() - began) < seconds + (0 if trained else _PATIENCE_SECONDS):
        frame = stage.look()
        job = frame.job
        news = [event for event in frame.events or () if event.number > last_event]
        last_event = max([last_event, *(event.number for event in news)])
        lines = [event.text for event in news]
        if elapsed >= progress_at:
            progress_at += _PROGRESS_SECONDS
            lines.append(_progress(job))
        if lines:
            print_lines(f"{elapsed:5.1f} s  {line}" for line in lines)
        if job.state == "hung":
            _restart(stage, job)
        trained |= job.step not in (None, first_step)
        named |= any((f.kind, f.ranks) == ("slow_rank", (slow_rank,)) for f in job.findings)
        time.sleep(_POLL_SECONDS)

    snapshot = stage.client.ask(GetSnapshot(stage.run), SnapshotAnswer, 60).snapshot
    worst = tuple(worst_first(snapshot.ranks)[:_MOST_RANKS])
    print_lines(["", *snapshot_lines(replace(snapshot, ranks=worst), is_live=True)])
    if not trained:
        raise NvresError(f"the job stood still; `nvres events {stage.run}` may show why")
    if not named:
        raise NvresError(
            f"rank {slow_rank} was not named as slow in {seconds:g} s; give it more --seconds"
        )


def _progress(job: Snapshot) -> str:
    step = "" if job.step is None else f", step {job.step}"
    loss = "" if job.loss is None else f", loss {job.loss:.3f}"
    return f"{job.state}{' (simulated)' if job.simulated else ''}{step}{loss}"


def _restart(stage: Stage, job: Snapshot) -> None:
    request = RestartRequest(
        run=job.run,
        id=f"demo-{job.generation}",
        asked_by="the demo",
        reason="on the dashboard, this is R and then y",
        generation=job.generation,
    )
    stage.client.ask(request, Verdict)
