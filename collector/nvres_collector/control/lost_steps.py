"""What each restart cost: how far training had got before it, and where it went on from."""

from msgspec.structs import replace

from nvres.wire.restarts import Resumed
from nvres.wire.telemetry import StepRange
from nvres.wire.text import what_was_lost
from nvres.wire.views import Restart
from nvres_collector.control.job import Job
from nvres_collector.control.state import JobState, Member, Stretch


def is_pending(state: JobState) -> bool:
    """The job has been restarted, and is sure to say where it goes on from."""
    if state.outcome or not state.restarts or state.steps_lost is None:
        return False
    return state.stretch is None or state.stretch.generation < state.restarts[-1].generation


def expect_reports(job: Job) -> None:
    job.state.steps_lost = job.state.steps_lost or 0


def on_resumed(job: Job, resumed: Resumed) -> None:
    state, stretch = job.state, job.state.stretch
    if resumed.generation > state.generation:
        return
    if stretch is None or resumed.generation > stretch.generation:
        reached, is_exact = _reached_before(state, resumed)
        _begin_stretch(job, resumed, reached, is_exact).report = resumed
    elif resumed.generation == stretch.generation and resumed != stretch.report:
        # A script with several loops restores each in turn, and any may be the one that lost.
        if resumed.reached is not None and resumed.reached > resumed.step:
            _charge(job, resumed, resumed.reached, is_exact=True)
        state.stretch = Stretch(resumed.generation, resumed.step, resumed.step, report=resumed)


def on_steps(job: Job, member: Member, steps: StepRange | None, *, is_last: bool = False) -> None:
    """`is_last` if the rank will take no further step in that generation."""
    state, stretch = job.state, job.state.stretch
    if steps is None or steps.generation > state.generation or member.active_rank is None:
        return
    if steps.first is None or steps.last is None:
        if is_last:
            _on_no_steps(state, member, steps.generation)
        return
    if stretch is None or steps.generation > stretch.generation:
        if member.traits.reports_resume and not is_last:
            return  # Rank 0's report is on its way, and has the reason.
        stretch = _begin_from_numbers(job, steps.generation, steps.first)
    if steps.generation == stretch.generation:
        stretch.heard = max(stretch.heard, steps.last)
        if is_last and state.recovery:
            stretch.final = max(stretch.final or 0, steps.last)


def _on_no_steps(state: JobState, member: Member, generation: int) -> None:
    """Only a rank that numbers all of its steps can vouch that there were none."""
    if (stretch := state.stretch) is None:
        state.had_no_steps = True
    elif generation == stretch.generation and member.traits.reports_resume:
        stretch.final = max(stretch.final or 0, stretch.start)


def _begin_from_numbers(job: Job, generation: int, first: int) -> Stretch:
    """For a script that resumes by itself. Its first step may be number 0, which follows -1."""
    state, before = job.state, job.state.stretch
    resumed = Resumed(generation, first - 1, "", reason="the script's own step numbers went back")
    if before:
        return _begin_stretch(job, resumed, before.reached, before.final is not None)
    return _begin_stretch(job, resumed, resumed.step if state.had_no_steps else None, True)


def _reached_before(state: JobState, resumed: Resumed) -> tuple[int | None, bool]:
    """The furthest step before a restart, and whether that is more than a lower bound."""
    before, reached = state.stretch, resumed.reached
    if before is None:
        # Reports are never lost, but with a journal. So there was no training to lose.
        return (resumed.step if reached is None and not state.succeeds else reached), True
    is_exact = before.final is not None
    if reached is None:
        # A script may save a step before it numbers it. Any further, and this is another loop.
        is_comparable = not is_exact or resumed.step <= before.reached + 1
        return (before.reached if is_comparable else None), is_exact
    if before.report and before.report.reached == reached and before.reached == before.start:
        return before.start, True  # A rank that was cut short still tells of the last loss.
    if resumed.generation > before.generation + 1 and is_exact:
        return max(reached, before.reached), True  # Ranks may have gone back without a report.
    return reached, True


def _begin_stretch(job: Job, resumed: Resumed, reached: int | None, is_exact: bool) -> Stretch:
    state, before = job.state, job.state.stretch
    expect_reports(job)
    if before and before.unsaved:
        resumed = replace(resumed, reason=before.unsaved)
    if reached is not None:
        # Restarts that were cut short by the next one lost nothing of their own.
        since = before.generation if before else 0
        state.restarts[:] = [
            replace(each, steps_lost=0) if since < each.generation < resumed.generation else each
            for each in state.restarts
        ]
    if before or reached is not None:
        _charge(job, resumed, reached, is_exact)
    stretch = state.stretch = Stretch(resumed.generation, resumed.step, resumed.step)
    job.changed = True
    return stretch


def _charge(job: Job, resumed: Resumed, reached: int | None, is_exact: bool) -> None:
    state = job.state
    index = next(
        (n for n, each in enumerate(state.restarts) if each.generation == resumed.generation), None
    )
    # A first start is no restart, and nor is a second call of a Wrapper.
    if index is None or (restart := state.restarts[index]).steps_lost:
        return
    lost = None if reached is None else max(0, reached - resumed.step)
    if not (lost or is_exact):
        lost = None
    restart = state.restarts[index] = replace(
        restart,
        step=restart.step if lost is None else max(reached or 0, 0),
        steps_lost=lost,
        steps_lost_is_lower_bound=lost is not None and not is_exact,
        resumed_step=max(resumed.step, 0),
        resumed_from=resumed.source or None,
        why_lost=(resumed.reason or _usual_reason(restart, resumed)) if lost else "",
    )
    state.steps_lost = (state.steps_lost or 0) + (lost or 0)
    if lost != 0:
        job.record("lost", what_was_lost(restart), restart=restart)
        job.say(what_was_lost(restart))


def _usual_reason(restart: Restart, resumed: Resumed) -> str:
    anew = restart.how == "all_processes" or resumed.reached is None
    reason = "all processes were started anew" if anew else "no rank had a later state"
    return f"{reason}, and there was no checkpoint" if resumed.source == "fresh" else reason
