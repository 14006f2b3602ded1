"""What happens when time passes in silence. The table of phases says which deadlines run when."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

from nvres.wire.text import name_ranks
from nvres_collector.control import inquiry
from nvres_collector.control.hangs import JobProgress, RankProgress, may_hang
from nvres_collector.control.job import Job
from nvres_collector.control.launchers import LauncherHandler
from nvres_collector.control.members import Member
from nvres_collector.control.nodes import Node
from nvres_collector.control.phases import Deadline
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.control.restarts import Trouble
from nvres_collector.control.status import Hang

_ANSWERS_PER_SECOND = 2_000
"""While a job hangs, its evidence is renewed no faster than this."""
_ABANDON_SECONDS = 120.0
_LAST_CALL_SECONDS = 2.0
"""Before a failed job's workers are ended, so that the summary can name all that failed alike."""
_EXITING_SECONDS = 10.0
"""For a worker that has reported its own failure, and whose exit code is yet to come."""


class Deadlines:
    def __init__(self, protocol: RestartProtocol, launchers: LauncherHandler) -> None:
        self._job, self._protocol, self._launchers = protocol.job, protocol, launchers
        self._diagnosed: tuple[object, Hang] | None = None
        """The last hang, after what it was diagnosed from. A large job's takes long."""

    def checks(self) -> Iterator[Callable[[], None]]:
        """Each is a decision of its own, and must be made before the next one is taken."""
        job = self._job
        checks: dict[Deadline, Callable[[], None]] = {
            "hang": self._check_hang,
            "completion": self._check_completion,
            "barrier": self._check_barrier,
            "exit": self._end_workers if self._must_end_workers() else self._end_ranks,
            "rendezvous": self._check_rendezvous,
        }
        for deadline, check in checks.items():
            if deadline in job.phase.deadlines:
                yield check
        # These run in every phase.
        yield partial(self._protocol.end_lingerers, job.timeouts.hard)
        yield self._check_vanished
        yield self._launchers.preflight.check_deadlines
        reach = _Reach(job)
        for node in list(job.nodes) if job.nodes.launcher else ():
            if node.launcher is None or job.phase.is_final:
                continue
            if job.contact.silence(node) >= (timeout := node.launcher.node_timeout):
                yield partial(self._check_node, node, timeout, reach)
            elif node.may_return and job.contact.reaches(node):
                yield partial(self._take_back, node)

    def _check_hang(self) -> None:
        job, timeout = self._job, self._job.nodes.hang_timeout
        if job.phase.in_wrapper:
            timeout = job.timeouts.soft
        elif timeout and job.why_no_new_processes():
            timeout = None
        # The evidence is asked for early, so that the first word of a hang is the right one.
        ahead = inquiry.ANSWER_SECONDS
        near = None if timeout is None else max(timeout - ahead, timeout / 2)
        if not may_hang(job, near, within=ahead):
            self._diagnosed = job.hang = None
            return
        progress = JobProgress.now(job)
        is_near = near is not None and progress.to_restart_for(near)
        if is_near or progress.to_report(within=ahead):
            again = max(inquiry.ASK_AGAIN_SECONDS, len(job.members) / _ANSWERS_PER_SECOND)
            inquiry.ask(job, job.members.live(), again_after=again)
        suspects = progress.to_report()
        self._diagnosed = self._diagnosed if suspects else None
        hang = self._diagnose(progress, suspects) if suspects else None
        is_stall = hang and inquiry.is_known_stall(job, hang, min(r.still for r in suspects))
        job.hang = None if is_stall else hang
        if timeout is not None and (stuck := progress.to_restart_for(timeout)):
            self._protocol.restart(inquiry.trouble_of(job, progress, stuck))

    def _diagnose(self, progress: JobProgress, suspects: list[RankProgress]) -> Hang:
        numbers = [rank.member.initial_rank for rank in suspects]
        key = self._job.contact.evidence_count, len(progress.ranks), numbers
        if self._diagnosed is None or self._diagnosed[0] != key:
            self._diagnosed = key, inquiry.hang_of(self._job, progress, suspects)
        return self._diagnosed[1]

    def _check_completion(self) -> None:
        job, first = self._job, self._job.lifecycle.first_returned_at
        if first is None or job.contact.all_are_silent:
            return
        if job.clock.since(max(first, job.contact.protected_at)) >= job.timeouts.completion:
            late = [m for m in job.members.active() if not m.has_returned(job.generation)]
            detail = "did not return within completion_timeout of the first rank"
            self._protocol.restart(Trouble("hang", detail, late, signature=detail))

    def _check_barrier(self) -> None:
        job, members, recovery = self._job, self._job.members, self._job.restarts.recovery
        if job.contact.all_are_silent:
            return
        awaited = [member for member in members if members.is_awaited(job.generation, member)]
        # At the start, a rank may be busy for long before its Wrapper. That shrinks no job.
        absent = {m.initial_rank for m in awaited if not self._is_expected(m)}
        hang = recovery.record if recovery and recovery.record.cause == "hang" else None
        hung = set(hang.ranks if hang else ())
        # This decodes every rank's pulse, so it is left out while they only take new numbers.
        is_aborting = recovery and not all(m.is_ready(job.generation) for m in awaited)
        may_be_late = is_aborting and job.seconds_in_phase >= job.timeouts.grace
        before = JobProgress.before_restart(job, members.live() if may_be_late else ())
        hung_gpus = before.hung_gpus(hung)
        for member in (member for member in awaited if member.initial_rank not in absent):
            stuck_for = (hang.phases.detect or 0) if hang and member.label in hung else 0
            if why := self._why_overdue(member, stuck_for, member.initial_rank in hung_gpus):
                is_heard = job.contact.reaches(member) or job.contact.reaches_node_of(member)
                trouble = Trouble("hang", why, [member], is_host_silent=not is_heard)
                self._protocol.lose(member, trouble, end=True)
        if (absent or members.missing() > 0) and job.seconds_in_phase >= job.timeouts.barrier:
            absent |= set(range(members.world_size)) - members.by_initial_rank.keys()
            why = f"{name_ranks(absent)} did not reach the Wrapper within barrier_timeout"
            self._protocol.stop(f"{why} ({job.timeouts.barrier:g} s)")
        if job.restarts.under_way:
            self._protocol.gates.note_deserted_save()

    def _is_expected(self, member: Member) -> bool:
        job, status = self._job, member.status
        has_entered = status.stage != "outside" and status.generation >= job.lifecycle.call_began
        return has_entered or job.restarts.under_way

    def _why_overdue(self, member: Member, stuck_for: float, gpu_hangs: bool) -> str | None:
        """`stuck_for` is how long it had been hung when the restart began."""
        job, gates, timeouts = self._job, self._protocol.gates, self._job.timeouts
        presence, since, began = job.contact.of(member), job.clock.since, job.lifecycle.phase_began
        if member.status.stage == "outside":
            # With the journal lost, one that has only said hello may well be in the function.
            is_unknown = job.state.predecessor and not presence.status_is_current
            if is_unknown and job.restarts.under_way and not job.contact.reaches(member):
                return self._why_silent_too_long(member)
            is_late = since(max(began, member.started)) >= timeouts.barrier
            return "did not reach the Wrapper within barrier_timeout" if is_late else None
        if presence.saving and job.contact.reaches_node_of(member):
            presence.busy_at = job.now
            return None
        if not job.contact.reaches(member):
            return self._why_silent_too_long(member)
        allowed = timeouts.hard
        if member.is_ready(job.generation) or job.restarts.recovery is None:
            waited = since(max(began, job.members.assigned_at))
            return "did not finish rank assignment" if waited >= allowed else None
        if gates.awaits_cut(member):
            return None
        waited = since(max(began, presence.busy_at, gates.cut_at))
        if gpu_hangs and waited >= timeouts.grace:
            return "has a GPU kernel that does not end, and no abort can end it"
        if stuck_for and not presence.recovering:
            allowed = max(allowed - stuck_for, min(allowed, timeouts.grace))
        return "did not abort within hard_timeout" if waited >= allowed else None

    def _why_silent_too_long(self, member: Member) -> str | None:
        job, gates, timeouts = self._job, self._protocol.gates, self._job.timeouts
        silence = job.contact.silence(member)
        if not job.contact.reaches_node_of(member):
            is_late = silence >= timeouts.heartbeat
            return "did not respond within heartbeat_timeout" if is_late else None
        # If it waits for its GPU with the GIL held, it can neither close its gate nor be freed.
        if gates.closing is not None and gates.is_open(member, gates.closing):
            is_late = min(silence, job.clock.since(gates.closing_since)) >= timeouts.grace
            # A new collector has heard nobody yet.
            if is_late and silence >= job.contact.reach_seconds and self._protocol.can_replace():
                return "is replaced, since it does not answer, as when a GPU call holds the GIL"
        return "did not respond within hard_timeout" if silence >= timeouts.hard else None

    def _end_ranks(self) -> None:
        """A rank that cannot obey the order to stop has to be ended."""
        job, gates, hard = self._job, self._protocol.gates, self._job.timeouts.hard
        for member in job.members.live() if job.seconds_in_phase >= hard else ():
            was_just_cut = job.contact.of(member).closed and job.clock.since(gates.cut_at) < hard
            if not (was_just_cut or gates.awaits_cut(member)):
                if member.status.stage != "outside":
                    job.members.end(member)
                self._protocol.remove(member, "lost", "did not stop within hard_timeout")

    def _must_end_workers(self) -> bool:
        """Under `nvres exec` that is the command's business, unless --hang-timeout has passed."""
        nodes, recovery = self._job.nodes, self._job.restarts.recovery
        has_hung = nodes.hang_timeout and recovery and recovery.record.cause == "hang"
        return bool(nodes.launcher or has_hung)

    def _end_workers(self) -> None:
        job, waited = self._job, self._job.seconds_in_phase
        for member in () if job.lifecycle.signalled or self._protocol.is_keeping() else job.members:
            if waited >= (_EXITING_SECONDS if member.out == "lost" else _LAST_CALL_SECONDS):
                job.members.end(member)

    def _check_rendezvous(self) -> None:
        """When the wait for the first nodes is over, one of them is asked for a port."""
        if self._job.nodes.launches == 0 and self._launchers.port_owner():
            self._job.log.renew_orders()

    def _take_back(self, node: Node) -> None:
        self._job.nodes.take_back(node)
        self._job.record("member", f"node {node.host} is back, as a spare")

    def _check_node(self, node: Node, timeout: float, reach: "_Reach") -> None:
        """It has been silent for that long."""
        job = self._job
        if node.role == "retired" and node.written_off:
            return
        is_training = node.role == "active" and job.phase.trains
        if (job.contact.all_are_silent and not job.phase.is_over) or (
            is_training and not reach.any_of_the_training
        ):
            # It may be the collector that is cut off, so no spare gets a second copy of the job.
            if reach.shortest_silence >= _ABANDON_SECONDS:
                self._abandon("its nodes")
        # While the job trains on, a silent node is merely out of reach.
        elif not (is_training and job.hang is None and reach.any_active_rank):
            self._launchers.write_off(
                node, f"its node was silent for {timeout:g} s", is_silent=True
            )

    def _check_vanished(self) -> None:
        """Spares don't count, and are not promoted: the silent ranks may be training on."""
        job, is_running = self._job, self._job.phase.runs_function
        if job.seconds_in_phase < _ABANDON_SECONDS:
            return
        members = job.members.active() if is_running else job.members.live()
        hosts = {member.node for member in members}
        nodes = [node for node in job.nodes if node.id in hosts or not (hosts or is_running)]
        senders: list[Member | Node] = [*members, *nodes]
        if all(job.contact.silence(sender) >= _ABANDON_SECONDS for sender in senders):
            self._abandon("it")

    def _abandon(self, whom: str) -> None:
        why = f"nothing was heard from {whom} for {_ABANDON_SECONDS:.0f} s"
        self._protocol.give_up(why, may_wake=True)


class _Reach:
    """Who can be heard. It is worked out once, however many nodes are silent."""

    def __init__(self, job: Job) -> None:
        self._job, self._contact = job, job.contact

    @cached_property
    def any_of_the_training(self) -> bool:
        """A node that has only spare ranks says nothing of those that train."""
        job = self._job
        any_node = any(map(self._contact.reaches, job.nodes.with_role("active")))
        return any_node and (self.any_active_rank or not job.members.active())

    @cached_property
    def any_active_rank(self) -> bool:
        """Or its node."""
        contact, active = self._contact, self._job.members.active()
        return any(contact.reaches(member) or contact.reaches_node_of(member) for member in active)

    @cached_property
    def shortest_silence(self) -> float:
        job = self._job
        senders: list[Member | Node] = [*job.members.live(), *job.nodes.with_role("active")]
        return min(map(self._contact.silence, senders), default=0)
