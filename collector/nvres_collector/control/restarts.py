"""The ladder: rerun in place, restart all processes, or stop and name the first cause."""

from typing import Literal

from msgspec import msgpack
from msgspec.structs import replace

from nvres.wire.nodes import Outcome
from nvres.wire.text import name_ranks
from nvres_collector.control import gates
from nvres_collector.control.blame import Trouble, amend, blame, in_words
from nvres_collector.control.job import Job
from nvres_collector.control.state import Member, Recovery
from nvres_collector.control.status import NewGeneration

KEPT_RESTARTS = 200
_RESUMED = {
    "in_process": "restarted in place, running",
    "replaced": "replaced processes, running",
    "all_processes": "restarted all processes, starting",
}


def restart(job: Job, trouble: Trouble) -> None:
    """Start the cheapest restart that can work, or join the one under way."""
    state = job.state
    recovery = blame(job, trouble)
    if state.phase == "running":
        _next_generation(job, recovery)
        recovery.not_before = job.now + job.timeouts.last_call
        job.enter("gathering")
    elif state.launcher and not job.over and not recovery.begun:
        restart_all(job)


def restart_all(job: Job) -> None:
    """Have the launchers end every worker and start them anew."""
    state = job.state
    if state.recovery is None or not charge(job):
        stop(job, budget_spent(job))
        return
    if not state.recovery.begun:
        _next_generation(job, state.recovery)
    amend(job, how="all_processes")
    for member in state.members.values():
        member.ending = True
    state.master = None
    job.enter("launching")


def can_replace(job: Job) -> bool:
    """Whether --max-restarts allows new processes for this fault."""
    state, recovery = job.state, job.state.recovery
    if recovery is None or state.launcher is None:
        return False
    return recovery.charged or state.restarts_charged < state.launcher.max_restarts


def charge(job: Job) -> bool:
    """Count new processes against --max-restarts, once for each fault. False if it is spent."""
    state, recovery = job.state, job.state.recovery
    if recovery is None or state.launcher is None:
        return False
    must_leave = any(member.traits.needs_new_process for member in state.members.values())
    is_fault = recovery.peer_died and not must_leave
    chosen = recovery.record.cause in ("operator", "membership") and not is_fault
    if recovery.charged or chosen:
        return True
    if not can_replace(job):
        return False
    state.restarts_charged += 1
    recovery.charged = True
    return True


def budget_spent(job: Job) -> str:
    allowed = job.state.launcher.max_restarts if job.state.launcher else 0
    return f"new processes are needed, and --max-restarts={allowed} allows no more"


def lose(job: Job, member: Member, trouble: Trouble, *, end: bool = False) -> None:
    """Go on without a rank that died, failed a check or has to be ended."""
    state = job.state
    member.ending |= end
    if member.out not in (None, "done"):
        return
    had_part = member.out is None and member.active_rank is not None
    remove(job, member, "lost", trouble.detail, trouble.traceback)
    if state.phase == "ended":
        if state.outcome and state.outcome.ok:
            state.outcome = Outcome(
                False, f"rank {member.label} on {member.host}: {trouble.detail}"
            )
    elif had_part or state.phase in ("open", "stopping"):
        blame(job, trouble).peer_died = True
        restart(job, trouble)


def remove(
    job: Job,
    member: Member,
    out: Literal["done", "lost", "excluded"],
    why: str,
    detail: str = "",
) -> None:
    member.out, member.why = out, why
    job.presence(member).out_at = job.now
    if member.incarnation in job.state.roster_ranks:
        job.state.roster = None
    job.unsettled = True
    if out != "done" or job.state.phase in ("gathering", "running"):
        job.record("member", f"rank {member.label} on {member.host}: {why}", [member.label], detail)
        job.decided()


def end_lingerers(job: Job, patience: float) -> None:
    """A rank that is out and cannot leave the Wrapper would hold its allocation for ever."""
    for member in job.state.members.values():
        if member.out and not (member.exited or member.ending):
            inside = member.standing.stage not in ("outside", "left")
            presence = job.presence(member)
            if gates.awaits_cut(job, member) and job.reachable(member):
                continue
            began = max(presence.out_at, job.cut_at) if presence.closed else presence.out_at
            if inside and job.since(began) >= patience:
                member.ending = True
                job.decided()


def resume(job: Job) -> None:
    """The new generation is under way."""
    state = job.state
    job.actions.append(NewGeneration(state.run))
    for member in job.active():
        job.presence(member).saved = False
    if (recovery := state.recovery) and recovery.begun:
        phases = recovery.record.phases
        waited = max(0.0, job.now - recovery.noticed - (phases.abort or 0) - (phases.checks or 0))
        seconds = job.now - recovery.record.time
        amend(job, state="done", seconds=seconds, phases=replace(phases, barrier=waited))
        record = recovery.record
        text = (
            f"{_RESUMED[record.how]} after {seconds:.2f} s, "
            f"world size {state.active_world_size} ({in_words(record)})"
        )
        job.record("resumed", text, record.ranks, record.traceback)
        if record.how == "in_process" or not state.launcher:  # Launchers tell of new processes.
            what = "restarted in place" if record.how == "in_process" else "replaced processes"
            job.say(f"{what} for generation {record.generation}: {in_words(record)}")
    state.recovery = None


def note_first_steps(job: Job) -> None:
    """A restart is over when the last rank has finished a step."""
    state = job.state
    last = state.restarts[-1] if state.restarts else None
    if not last or last.generation != state.generation or last.seconds is None:
        return
    if last.phases.first_step is None:
        slowest = 0.0
        for member in job.active():
            if (pulse := job.pulse(member)) is None or pulse.first_step is None:
                return
            slowest = max(slowest, pulse.first_step)
        phases = replace(last.phases, first_step=slowest)
        state.restarts[-1] = replace(last, seconds=last.seconds + slowest, phases=phases)
        job.changed = True


def stop(job: Job, why: str) -> None:
    if not job.over:
        job.state.outcome = Outcome(False, why)
        job.state.pending = None
        job.state.teller = next((m.initial_rank for m in job.live() if job.reachable(m)), None)
        amend(job, state="failed")
        job.enter("stopping")


def conclusion(job: Job) -> Outcome:
    """The outcome with its first cause, which may still be corrected while the job stops."""
    outcome, recovery = job.state.outcome, job.state.recovery
    if job.state.phase == "ended" and outcome:
        return outcome
    if outcome is None:
        if recovery and recovery.peer_died:
            return Outcome(False, in_words(recovery.record), recovery.record.traceback)
        if any(member.out == "done" for member in job.state.members.values()):
            return Outcome(True)
        outcome = Outcome(False, "no rank is left")
    if recovery is None or job.state.signalled:
        return outcome
    code = f" (exit code {recovery.exit_code})" if (recovery.exit_code or 0) > 0 else ""
    summary = f"{in_words(recovery.record)}{code}\nThe job stopped because {outcome.summary}."
    return Outcome(False, summary, recovery.record.traceback)


def end(job: Job) -> None:
    state = job.state
    outcome = state.outcome = conclusion(job)
    if state.recovery and state.recovery.record.state == "restarting":
        amend(job, state="failed")
    end_lingerers(job, job.timeouts.grace)
    job.enter("ended")
    ranks = state.recovery.record.ranks if state.recovery and not outcome.ok else ()
    text = "finished" if outcome.ok else "failed: " + outcome.summary.replace("\n", ". ")
    job.record("job", text, ranks, outcome.traceback)


def abandon(job: Job, why: str) -> None:
    job.state.before_silence = msgpack.encode(job.state)
    stop(job, why)
    job.state.abandoned = True
    end(job)


def who(members: list[Member]) -> str:
    return name_ranks([member.label for member in members])


def _next_generation(job: Job, recovery: Recovery) -> None:
    state = job.state
    note_first_steps(job)
    state.generation += 1
    state.pending = None
    recovery.begun = True
    recovery.record = replace(recovery.record, generation=state.generation)
    state.restarts.append(recovery.record)
    state.restart_count += 1
    del state.restarts[:-KEPT_RESTARTS]
    record = recovery.record
    # The first news may be an echo; the event that ends the restart has the settled cause.
    cause = "a collective failed" if recovery.secondary else in_words(record)
    ranks = () if recovery.secondary else record.ranks
    job.record("restart", f"restarting: {cause}", ranks)
