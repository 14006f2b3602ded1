"""Moves a job on as far as what is known allows."""

from nvres_collector.control import barrier, launchers, operators, restarts
from nvres_collector.control.blame import Trouble, add_the_others
from nvres_collector.control.job import Job


def settle(job: Job) -> None:
    add_the_others(job)
    while job.unsettled and job.state.phase != "ended":
        job.unsettled = False
        _step(job)
        add_the_others(job)


def _step(job: Job) -> None:
    state = job.state
    if _all_are_gone(job):
        restarts.end(job)
    elif state.launcher and not launchers.advance(job):
        return
    elif state.phase == "gathering" and _can_go_on(job):
        barrier.gather(job)
    elif state.phase == "running":
        barrier.finish_if_all_returned(job)
        _restart_if_store_is_unknown(job)
        _take_in_newcomers(job)
    if state.phase in ("open", "running"):
        operators.restart_if_saved(job)


def _all_are_gone(job: Job) -> bool:
    state, members = job.state, job.state.members.values()
    if state.launcher is None:
        if not all(member.out for member in members):
            return False
        # Ranks that have yet to say hello may just be slower than those that are done.
        return barrier.missing(state) <= 0 or job.over or job.since(state.started) > 5
    if state.phase == "launching" or not all(member.exited for member in members):
        return False
    return state.phase != "gathering" or not any(member.out == "lost" for member in members)


def _can_go_on(job: Job) -> bool:
    state = job.state
    if state.recovery is None or state.launcher or state.recovery.mended == state.serial:
        return True
    if keepers := [m for m in state.members.values() if m.out and m.traits.hosts_store]:
        restarts.stop(job, f"the application's store is gone with {restarts.who(keepers)}")
        return False
    state.recovery.mended = state.serial
    return True


def _restart_if_store_is_unknown(job: Job) -> None:
    """Then a rank that missed the last collector's order to run cannot be given it again."""
    state = job.state
    if state.phase != "running" or state.store is not None:
        return
    ready = (m for m in job.active() if m.placement and barrier.is_ready(state, m))
    if late := [member for member in ready if job.presence(member).has_stood]:
        restarts.restart(job, Trouble("membership", "missed the order to run", late))


def _take_in_newcomers(job: Job) -> None:
    state = job.state
    if state.phase != "running" or job.first_returned_at is not None:
        return
    newcomers = [member for member in job.live() if member.placement is None]
    if newcomers and all(barrier.is_ready(state, member) for member in newcomers):
        restarts.restart(job, Trouble("membership", "joined the job", newcomers))
