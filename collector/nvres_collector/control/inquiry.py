"""Asks the ranks for evidence when a job stands still or a collective fails, and has it diagnosed.

Whoever times out, loses a connection or is aborted first is seldom the cause. So no rank is ended
for such a failure before it has answered, or has had its time to.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from signal import Signals

from nvres.wire.hangs import Standstill
from nvres.wire.memory import MemoryGrowth
from nvres.wire.nodes import Exited, OutsideStacksWanted
from nvres.wire.restarts import Fault
from nvres.wire.stalls import Stalls
from nvres.wire.telemetry import StackWanted
from nvres.wire.views import Finding
from nvres_collector.control.hangs import JobProgress, RankProgress
from nvres_collector.control.job import Job
from nvres_collector.control.members import Member
from nvres_collector.control.restarts import Recovery, Trouble
from nvres_collector.control.status import Hang
from nvres_collector.diagnosis import deaths
from nvres_collector.diagnosis.hang_words import describe
from nvres_collector.diagnosis.hangs import blames_host, diagnose
from nvres_collector.diagnosis.ranks import RankState

ANSWER_SECONDS = 2.0
ASK_AGAIN_SECONDS = 10.0
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
_PLAIN_TO_SEE = ("mismatch", "left", "raised")
"""These reasons hold however briefly the job has stood still."""


def ask(job: Job, members: Iterable[Member], *, again_after: float = ASK_AGAIN_SECONDS) -> None:
    """A rank that does not answer is read from outside, by its agent."""
    contact, peers = job.contact, []
    unreached: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for member, presence, is_reached, _ in contact.survey(members):
        asked_at = presence.asked_at if is_reached else presence.read_at
        if member.pid is None or asked_at > max(presence.moved_at, job.now - again_after):
            continue
        if is_reached and presence.peer:
            presence.asked_at = presence.stack_asked = job.now
            peers.append(presence.peer)
        else:
            presence.read_at = job.now
            unreached[member.node].append((member.incarnation, member.pid))
    if peers:
        job.send(peers, StackWanted(with_evidence=True))
    for name, processes in unreached.items():
        if (node := job.nodes.by_id.get(name)) and (peer := contact.of(node).peer):
            job.send([peer], OutsideStacksWanted(tuple(processes)))


def is_open(job: Job, maybe_unanswered: list[Member]) -> bool:
    """Whether the cause of a failure is in doubt, and some rank may yet say more."""
    recovery = job.restarts.recovery
    if recovery is None or not recovery.needs_inquiry:
        return False
    if job.clock.since(recovery.noticed) >= ANSWER_SECONDS:
        return False

    def is_unanswered(member: Member) -> bool:
        is_asked = member.out is None and None not in (member.active_rank, member.pid)
        return is_asked and job.contact.of(member).answered_at < recovery.noticed

    return job.members.is_any(is_unanswered, maybe_unanswered)


def hang_of(job: Job, progress: JobProgress, suspects: list[RankProgress]) -> Hang:
    """For a job that stands still. `suspects` are those that the pulses alone point to."""
    states = _states(job, progress, suspects)
    finding = _explain(states)
    named = set(finding.ranks)
    if not named and not any(state.recording for state in states):
        named = {rank.member.label for rank in suspects}
    everyone = [rank.member for rank in progress.ranks]
    blamed = [member for member in job.members if member.label in named and member.rank is not None]
    culprits = tuple(member.initial_rank for member in blamed or everyone)
    waiting = frozenset(member.initial_rank for member in everyone).difference(culprits)
    return Hang(culprits, waiting, finding)


def is_known_stall(job: Job, hang: Hang, seconds: float) -> bool:
    """Whether its culprit has paused about as long on that line before, and then gone on."""
    member, line = job.members.get(hang.culprits[0]), hang.finding.location
    symptoms = job.contact.of(member).symptoms if member and line else ()
    stalls = (stall for each in symptoms if isinstance(each, Stalls) for stall in each.stalls)
    pauses = (pause for stall in stalls if stall.location == line for pause in stall.pauses)
    return any(seconds < 2 * pause.seconds for pause in pauses)


def trouble_of(job: Job, progress: JobProgress, stuck: list[RankProgress]) -> Trouble:
    """For a hang that has lasted its timeout."""
    hang = hang_of(job, progress, stuck)
    guilty = set(hang.culprits)
    first = next((rank for rank in progress.ranks if rank.member.initial_rank in guilty), stuck[0])
    stack = job.contact.of(first.member).stack or ""
    point = (first.pulse.step, first.pulse.collectives if first.pulse.step is None else None)
    line = stack.rstrip().rpartition('File "')[2].partition("\n")[0]
    where = first.where if first.member.initial_rank in guilty else "left the others waiting"
    return Trouble(
        "hang",
        f"{where}, with no progress for {stuck[0].idle:.0f} s",
        [member for member in job.members if member.initial_rank in guilty],
        traceback=stack,
        signature=f"hang at {line}, {point}",
        age=stuck[0].idle,
        finding=hang.finding,
        blames_host=blames_host(hang.finding),
    )


def cause_behind(job: Job, recovery: Recovery) -> Trouble | None:
    """After a collective's error or an abort: what had kept those ranks waiting, if anything."""
    members = [m for m in job.members if m.active_rank is not None and m.out != "excluded"]
    staying = (m for m in members if m.out == "lost" or not (m.out or job.contact.of(m).goodbye))
    progress = JobProgress.before_restart(job, staying)
    least = job.timeouts.heartbeat_interval
    suspects = progress.culprits(least)
    progress.compare_collectives()
    states = _states(job, progress, suspects, since=recovery.noticed - 1)
    finding = _explain(states)
    named = set(finding.ranks)
    if finding.reason not in _PLAIN_TO_SEE:
        # A rank that is merely at work on its step has kept nobody waiting.
        words = " ".join({recovery.record.detail, *(member.why for member in members)})
        have_stood = all(r.still >= least for r in progress.ranks if r.member.label in named)
        has_timed_out = bool(_TIMED_OUT.search(words)) and have_stood
        is_of_gpus = any(rank.pulse.device == "waiting" for rank in suspects)
        has_hung = suspects and (named or is_of_gpus)
        if finding.reason in ("all_stuck", None) or not (has_timed_out or has_hung):
            return None
    stack = next((state.stack for state in states if state.rank in named), None)
    return Trouble(
        "hang",
        finding.summary,
        [member for member in members if member.label in named],
        traceback=(stack or "") if named else recovery.record.traceback,
        doubtful=True,
        finding=finding,
        blames_host=blames_host(finding),
    )


def of_exit(job: Job, member: Member, exited: Exited) -> Trouble:
    peers = (other for other in job.members if other is not member)
    growth = _growth(job, member)
    peers_grow = growth is not None and any(_growth(job, other) for other in peers)
    death = deaths.of_exit(exited, growth, peers_grow=peers_grow)
    return Trouble(
        "died",
        death.detail,
        [member],
        exited.traceback,
        secondary=exited.secondary,
        doubtful=exited.aborted_waiting,
        finding=death.finding,
        blames_host=death.blames_host,
    )


def of_fault(job: Job, member: Member, fault: Fault) -> Trouble:
    members = [] if fault.of_peer else [member]
    trouble = Trouble(
        fault.cause, fault.summary, members, fault.traceback, fault.signature, fault.secondary
    )
    if fault.cause == "exception":
        growth = _growth(job, member)
        death = deaths.of_exception(fault.summary, fault.location, growth, is_echo=fault.secondary)
        trouble.finding, trouble.blames_host = death.finding, death.blames_host
    elif fault.cause == "died":
        terminated = Exited(member.incarnation, -Signals.SIGTERM)
        trouble.finding = deaths.of_exit(terminated, None, peers_grow=False).finding
    return trouble


def _growth(job: Job, member: Member) -> MemoryGrowth | None:
    reports = (each for each in job.contact.of(member).symptoms if isinstance(each, MemoryGrowth))
    return next((each for each in reports if each.grown), None)


def _explain(states: list[RankState]) -> Finding:
    """A restart must not depend on the diagnosis, whose evidence may be anything."""
    try:
        return describe(diagnose(states))
    except Exception as error:
        summary = f"the job stands still, and nvres ran into a bug explaining why: {error!r}"
        return Finding(kind="hang", cost=1.0, summary=summary, advice="See `nvres stacks`.")


def _states(
    job: Job, progress: JobProgress, suspects: list[RankProgress], since: float | None = None
) -> list[RankState]:
    """Evidence counts if it is newer than the rank's last progress, or than `since`."""
    suspected = {rank.member.initial_rank for rank in suspects}
    states = [_state(job, r, r.member.initial_rank in suspected, since) for r in progress.ranks]
    listed = {rank.member.initial_rank for rank in progress.ranks}
    for member in job.members:
        has_returned = member.out is None and member.status.stage == "returned"
        if member.initial_rank in listed or member.active_rank is None:
            continue
        presence = job.contact.of(member)
        state = RankState(member.label, departure=presence.departure)
        state.step = presence.pulse.step if presence.pulse else None
        goodbye = presence.goodbye if member.out is None else None
        if member.out == "done" or has_returned or (goodbye and goodbye.is_exiting):
            state.waits, state.standstill = False, Standstill("exiting")
            state.end = "left" if member.out else None
        elif goodbye:
            state.waits, state.where = False, "no longer monitored"
        states.append(state)
    return sorted(states, key=lambda state: state.rank)


def _state(job: Job, rank: RankProgress, is_suspect: bool, since: float | None) -> RankState:
    member, pulse, presence = rank.member, rank.pulse, job.contact.of(rank.member)
    oldest = presence.moved_at if since is None else min(since, presence.moved_at)
    standstill = presence.standstill if presence.standstill_at >= oldest else None
    state = RankState(
        member.label,
        standstill.recording if standstill else None,
        standstill,
        is_silent=rank.silent,
        on_device=pulse.device == "working" and not rank.silent,
        departure=standstill.departure if standstill else presence.departure,
        step=pulse.step,
        section=pulse.section,
        where=rank.where,
        stack=presence.stack,
    )
    if rank.silent and state.location:  # Its last pulse may be from several steps before.
        state.section, state.where = None, "unresponsive"
    if member.out == "lost":
        state.waits, state.end = True, "aborted" if presence.was_aborted else "failed"
        if presence.was_aborted:
            state.standstill = standstill or Standstill("waiting", presence.last_line)
    elif rank.silent or state.on_device:
        # A rank that waits for its GPU with the GIL held is silent, and innocent.
        state.recording, state.waits = None, False if is_suspect else None
    elif job.phase.at_barrier and presence.standstill_at > job.lifecycle.phase_began:
        state.standstill, state.waits = None, rank.waits or None  # It has left the function.
    elif standstill:
        is_in_call = standstill.activity in ("waiting", "creating_group")
        state.waits = (
            is_in_call or pulse.device == "waiting" or (rank.ahead and not state.recording)
        )
    elif rank.waits or is_suspect:
        state.waits = rank.waits
    return state
