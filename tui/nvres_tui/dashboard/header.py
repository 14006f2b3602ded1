"""The top of the screen: is the job healthy, and if not, who, why, the cost and what to press."""

from typing import NamedTuple

from nvres.wire.operator import Frame
from nvres.wire.text import name_ranks
from nvres.wire.views import Finding, Snapshot
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.canvas import Canvas
from nvres_tui.dashboard.drawing.charts import sparkline
from nvres_tui.dashboard.drawing.spans import (
    Line,
    Span,
    labelled,
    paragraph,
    shorten,
    spread,
    width_of,
)
from nvres_tui.dashboard.situation import STALE_SECONDS, Situation

_STATE_TONES = {"running": "good", "finished": "good", "hung": "bad", "failed": "bad"}
_MARKS = {"good": "✓", "warn": "▲", "bad": "▲"}
_GAP = Span("  ")


class Headline(NamedTuple):
    tone: str
    sentence: str
    next_step: str = ""


class Header(Canvas):
    def __init__(self, situation: Situation) -> None:
        super().__init__("header")
        self._situation = situation

    def draw(self, width: int, height: int) -> list[Line]:
        situation, frame = self._situation, self._situation.frame
        if frame is None:
            return paragraph(situation.error or "Connecting…", width, "warn")
        tone, sentence, next_step = headline(situation, frame)
        mark, room = Span(f"{_MARKS.get(tone, '●')} ", tone), height - 3
        lines = paragraph(sentence, width, f"{tone} strong", mark)
        if len(lines) > room > 0:
            lines[room - 1][1] = lines[room - 1][1]._replace(
                text=shorten(f"{lines[room - 1][1].text} …", width - 2)
            )
        return [
            _identity(situation, frame.job, width),
            _figures(frame, width),
            *lines[:room],
            [_GAP, Span(next_step)],
        ]


def headline(situation: Situation, frame: Frame) -> Headline:
    job = frame.job
    last = job.restarts[-1] if job.restarts else None
    new_run = "A new run of this job has started. Press o to open it." * situation.has_new_run
    if situation.is_over:
        ended = f"The job {job.state}" + (f": {job.outcome}" if job.outcome else ".")
        return Headline(_STATE_TONES[job.state], ended, new_run or "Press 5 for the timeline.")
    if situation.is_stale:
        why = situation.error or "the collector does not answer"
        return Headline(
            "bad", f"No fresh data: {why}", new_run or "Actions are off. Trying again each second."
        )
    if job.state == "restarting" and last:
        who = f" on {name_ranks(last.ranks)}" if last.ranks else ""
        why = f"asked by {last.asked_by}" if last.asked_by else f"{last.cause}{who}"
        detail = f": {last.detail}" if last.detail else ""
        return Headline("warn", f"Restarting ({why}){detail}", "Press 5 for the timeline.")
    found = _verdict(situation, job)
    if pending := job.pending_restart:
        waits = f"A restart waits for the next checkpoint; {pending.asked_by} asked for it."
        return found._replace(next_step=waits)
    return found


def _verdict(situation: Situation, job: Snapshot) -> Headline:
    if job.findings:
        top = job.findings[0]
        return Headline(
            figures.finding_tone(top),
            figures.sentence(top.summary),
            _next_step(situation, job, top),
        )
    if job.state == "starting" or (job.step is None and not (job.alive or job.generation)):
        return Headline("accent", f"Starting: {job.alive:,} of {job.world_size:,} ranks are here.")
    if (missing := job.world_size - job.alive) > 0:
        absent = f"{missing:,} of {job.world_size:,} ranks are not reporting."
        return Headline("warn", absent, "Press 1, then p, to see which.")
    unjudged = f"Not judged: {job.notes[0]}" if job.notes else ""
    if not job.scored:
        why = job.notes[0] if job.notes else "no timings have arrived yet."
        return Headline("accent", f"No scores: {why}")
    if job.scored < job.alive or job.notes:
        partly = f"No findings so far; {job.scored:,} of {job.alive:,} ranks have a score."
        return Headline("accent", partly, unjudged)
    return Headline("good", "Healthy: no rank is holding the job back.")


def _next_step(situation: Situation, job: Snapshot, top: Finding) -> str:
    keys = ["4 for the stacks" if top.kind == "hang" else "3 for evidence and advice"]
    if (top.restart_helps or top.kind == "hang") and not situation.why_no_orders:
        keys.append("R to restart")
    cost = "" if top.cost is None else f"Costs {figures.share(top.cost)} of step time. "
    return f"{cost}Press {', '.join(keys)}."


def _identity(situation: Situation, job: Snapshot, width: int) -> Line:
    alive = "strong" if job.alive >= job.world_size or situation.is_over else "warn strong"
    spares = f" +{job.spares} spare" if job.spares else ""
    state = Span(f" {job.state.upper()} ", f"{_STATE_TONES.get(job.state, 'warn')} strong inverse")
    facts = [
        _GAP,
        state._replace(tone="dim") if situation.is_stale and not situation.is_over else state,
        *([Span(" "), Span(" SIMULATED ", "accent strong inverse")] if job.simulated else []),
        _GAP,
        *labelled("ranks", f"{job.alive}/{job.world_size}{spares}", alive),
        _GAP,
        *labelled("step", figures.number(job.step)),
    ]
    right = [_freshness(situation, job)]
    name = shorten(job.job, max(8, min(40, width - width_of(facts + right) - 1)))
    left = [Span(name, "strong"), *facts]
    for label, value in (
        ("generation", job.generation),
        ("up", figures.age(job.time - job.started)),
    ):
        extra = [_GAP, *labelled(label, str(value), "")]
        if width_of(left + extra + right) + 3 < width:
            left += extra
    return spread(left, right, width)


def _freshness(situation: Situation, job: Snapshot) -> Span:
    if situation.playback:
        return Span(f"REPLAY {figures.time_of_day(job.time)}", "accent strong")
    if situation.is_over:
        return Span(f"as of {figures.time_of_day(job.time)}", "dim")
    old = f"{figures.age(situation.age)} old"
    if situation.is_stale:
        return Span(f" STALE: {old} ", "bad strong inverse")
    return Span(f"data {old}", "warn strong" if situation.age > STALE_SECONDS else "dim")


def _figures(frame: Frame, width: int) -> Line:
    job = frame.job
    step_time = labelled("step time", figures.duration(job.step_seconds))
    loss = labelled("  loss", figures.number(job.loss, ".4g"))
    bound = "≤" if job.goodput_is_upper_bound and job.goodput is not None else ""
    rest = [
        *labelled("  restarts", str(job.restart_count)),
        *labelled("  goodput", bound + figures.share(job.goodput)),
    ]
    # The usual figures leave 56 columns taken; trends keep their width unless longer ones need it.
    room = max(0, min(40, (width - max(56, width_of(step_time + loss + rest))) // 2 - 1))

    def trend(values: tuple[float | None, ...]) -> Line:
        known = any(value is not None for value in values)
        return (
            [Span(f" {sparkline(values, min(room, len(values))).ljust(room)}", "accent")]
            if known
            else []
        )

    return [*step_time, *trend(frame.step_seconds), *loss, *trend(frame.loss), *rest]
