"""The top of the screen: whether the job is healthy, and if not, who, why and what to press."""

from typing import NamedTuple

from textual.content import Content

from nvres.wire.operator import Frame
from nvres.wire.text import name_ranks, step_cost
from nvres.wire.views import Finding, Snapshot
from nvres_tui.dashboard import text
from nvres_tui.dashboard.feed import STALE_SECONDS, ScreenState
from nvres_tui.dashboard.text import ACCENT, BAD, BOLD, DIM, GOOD, WARN, labelled, line
from nvres_tui.dashboard.widgets import TextView

WIDE = 160
"""From this many columns, the headline needs one line and panels stand side by side."""
_MARKS = {GOOD: "✓", WARN: "▲", BAD: "▲"}
_HIGH_COST_SECONDS = 60


class Headline(NamedTuple):
    style: str
    sentence: str
    next_step: str = ""


class JobHeader(TextView):
    def __init__(self, state: ScreenState) -> None:
        super().__init__(self._lines)
        self._state = state

    def _lines(self, width: int) -> list[Content]:
        state, frame = self._state, self._state.frame
        height = _height(self.app.size.width)
        if frame is None:
            lines = [*text.paragraph(state.error or "Connecting…", width, WARN)]
        else:
            style, sentence, next_step = _headline(state, frame.job)
            mark, room = (f"{_MARKS.get(style, '●')} ", style), height - 3
            headline = [*text.paragraph(sentence, width, f"{style} bold", mark)]
            if len(headline) > room:
                headline[room - 1 :] = [line(headline[room - 1], (" …", style))]
            lines = [_title(state, frame.job, width), _figures(frame, width), *headline]
            lines.append(line(f"  {next_step}"))
        lines = (lines + [text.BLANK] * height)[:height]
        if state.read_only and not state.playback:
            lines[-1] = text.spread(lines[-1], line(("read-only", DIM)), width)
        return lines


def _height(screen_width: int) -> int:
    return 4 if screen_width >= WIDE else 5


def fits_headline(sentence: str, screen_width: int) -> bool:
    """Its mark and the padding take four columns, and the rest of the header three lines."""
    return len(text.paragraph(sentence, screen_width - 4)) <= _height(screen_width) - 3


def _title(state: ScreenState, job: Snapshot, width: int) -> Content:
    badge = f"{text.job_style(job.state)} bold reverse"
    ranks = f"{job.alive}/{job.world_size}" + (f" +{job.spares} spare" if job.spares else "")
    facts = line(
        "  ",
        (f" {job.state.upper()} ", DIM if state.is_stale and not state.is_over else badge),
        line(" ", (" SIMULATED ", f"{text.HEADING} reverse")) if job.simulated else "",
        labelled("  ranks", ranks, text.WARN_BOLD if _missing(job) and not state.is_over else BOLD),
        labelled("  step", text.number(job.step), BOLD),
        _at_risk(job),
    )
    right = line(_freshness(state, job))
    room = width - right.cell_length
    left = line((text.shorten(job.job, max(8, min(40, room - facts.cell_length - 1))), BOLD), facts)
    up = text.age(job.time - job.started)
    for extra in (labelled("  generation", job.generation), labelled("  up", up)):
        if left.cell_length + extra.cell_length + 3 < room:
            left = line(left, extra)
    return text.spread(left, right, width)


def _at_risk(job: Snapshot) -> Content:
    """The steps that the costliest fault would lose."""
    if (cost := job.fault_cost) is None:
        return text.BLANK
    steps = max(cost.rank, cost.all_ranks, cost.host or 0)
    # No setting brings the cost below one step, however long that takes.
    if steps > 1 and steps * (job.step_seconds or 0) > _HIGH_COST_SECONDS:
        return labelled("  at risk", f"{_MARKS[WARN]}{text.number(steps)}", text.WARN_BOLD)
    return labelled("  at risk", text.number(steps), BOLD)


def _missing(job: Snapshot) -> int:
    """How many ranks do not report, not counting those that are still starting."""
    return max(0, job.world_size - job.alive - job.starting)


def _freshness(state: ScreenState, job: Snapshot) -> text.Styled:
    if state.playback:
        return f"REPLAY {text.time_of_day(job.time)}", text.HEADING
    if state.is_over:
        return f"as of {text.time_of_day(job.time)}", DIM
    old = f"{text.age(state.age)} old"
    if state.is_stale:
        return f" STALE: {old} ", f"{text.BAD_BOLD} reverse"
    return f"data {old}", text.WARN_BOLD if state.age > STALE_SECONDS else DIM


def _figures(frame: Frame, width: int) -> Content:
    job = frame.job
    bound = "≤" if job.goodput_is_upper_bound and job.goodput is not None else ""
    step_time = labelled("step time", text.duration(job.step_seconds), BOLD)
    loss = labelled("  loss", text.number(job.loss, ".4g"), BOLD)
    rest = line(
        labelled("  restarts", job.restart_count, BOLD),
        labelled("  goodput", bound + text.percent(job.goodput), BOLD),
    )
    # The usual figures take 56 columns. Trends keep their width unless longer figures need it.
    taken = max(56, step_time.cell_length + loss.cell_length + rest.cell_length)
    room = max(0, min(40, (width - taken) // 2 - 1))

    def trend(values: text.Values) -> text.Styled:
        marks = text.sparkline(values, min(room, len(values)))
        return f" {marks.ljust(room)}" if marks.strip() else "", ACCENT

    return line(step_time, trend(frame.step_seconds), loss, trend(frame.loss), rest)


def _headline(state: ScreenState, job: Snapshot) -> Headline:
    new_run = "A new run of this job has started. Press o to open it." * state.has_new_run
    if state.is_over:
        ended = f"The job {job.state}" + (f": {job.outcome}" if job.outcome else ".")
        return Headline(text.job_style(job.state), ended, new_run or "Press 5 for the timeline.")
    if state.is_stale:
        why = state.error or "the collector does not answer"
        next_step = new_run or "Actions are off. Trying again each second."
        return Headline(BAD, f"No fresh data: {why}", next_step)
    if job.state == "restarting" and job.restarts:
        last = job.restarts[-1]
        who = f" on {name_ranks(last.ranks)}" if last.ranks else ""
        why = f"asked by {last.asked_by}" if last.asked_by else text.words(last.cause) + who
        detail = f": {last.detail}" if last.detail else ""
        return Headline(WARN, f"Restarting ({why}){detail}", "Press 5 for the timeline.")
    headline = _finding_headline(state, job.findings[0]) if job.findings else _calm_headline(job)
    if pending := job.pending_restart:
        waits = f"A restart waits for the next checkpoint; {pending.asked_by} asked for it."
        return headline._replace(next_step=waits)
    return headline


def _finding_headline(state: ScreenState, finding: Finding) -> Headline:
    is_hang = finding.kind == "hang"
    keys = "4 for the stacks" if is_hang else "3 for evidence and advice"
    may_help = is_hang if finding.restart_helps is None else finding.restart_helps
    if may_help and not state.why_no_restart:
        keys += ", R to restart"
    remark = "a restart will not help" if is_hang and not may_help else step_cost(finding)
    next_step = f"{text.sentence(remark)}. " * bool(remark) + f"Press {keys}."
    return Headline(text.finding_style(finding), text.sentence(finding.summary), next_step)


def _calm_headline(job: Snapshot) -> Headline:
    """Without findings, the job is healthy only if every rank reports and was judged."""
    of_all = f"of {job.world_size:,} ranks"
    if job.state == "starting" or (job.step is None and not (job.alive or job.generation)):
        return Headline(ACCENT, f"Starting: {job.alive:,} {of_all} are here.")
    if missing := _missing(job):
        absent = f"{missing:,} {of_all} are not reporting."
        return Headline(WARN, absent, "Press 1, then p, to see which.")
    if job.alive < job.world_size:
        return Headline(ACCENT, f"{job.world_size - job.alive:,} {of_all} are still starting.")
    if not job.scored:
        why = job.notes[0] if job.notes else "no timings have arrived yet."
        return Headline(ACCENT, f"No scores: {why}")
    if job.scored < job.alive or job.notes:
        partly = f"No findings so far; {job.scored:,} of {job.alive:,} ranks have a score."
        return Headline(ACCENT, partly, f"Not judged: {job.notes[0]}" if job.notes else "")
    return Headline(GOOD, "Healthy: no rank is holding the job back.")
