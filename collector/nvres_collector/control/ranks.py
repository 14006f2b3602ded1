"""What a rank's hello, its messages and its exit mean for its job."""

from typing import Literal

from msgspec.structs import replace

from nvres.wire import limits
from nvres.wire.base import Symptom
from nvres.wire.hangs import Standstill
from nvres.wire.nodes import Exited, OutsideStack
from nvres.wire.restarts import (
    Capabilities,
    Fault,
    GateClosed,
    Goodbye,
    Hello,
    LastCheckpoint,
    Numbering,
    ProgressKept,
    RankStatus,
    Resumed,
    no_place_for,
)
from nvres.wire.session import Refused
from nvres.wire.straggler import DetectorSummary
from nvres.wire.telemetry import Health, Pulse, Stack, StepRange
from nvres.wire.text import what_was_lost
from nvres.wire.views import HostVerdict, Restart
from nvres_collector.control import inquiry
from nvres_collector.control.job import Presence
from nvres_collector.control.members import Member
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.control.restarts import Trouble
from nvres_collector.control.status import DetectorRequest, RankTimings

_MOST_HEALTH_EVENTS = 500
"""For one process. A check that flaps beyond this still shows, but no longer on the timeline."""
_MOST_GENERATION = 2**32
"""Only a damaged message has a higher one, and the job could not count on from the highest."""


def _host_verdict(before: Health | None, now: Health) -> HostVerdict | None:
    """The other checks are of the process, or are the script's own."""
    if now.check not in ("gpu", "nvlink", "nic"):
        return None
    was_bad, is_bad = before is not None and before.status == "fail", now.status == "fail"
    if is_bad and not was_bad:
        return "failed_check"
    return "passed_check" if was_bad and now.status == "pass" else None


class RankHandler:
    def __init__(self, protocol: RestartProtocol) -> None:
        self._job, self._protocol = protocol.job, protocol

    def judge_newcomer(self, hello: Hello) -> Literal["join", "new run"] | Refused:
        """A process that was in no run yet has the key of this one."""
        job, members, contact = self._job, self._job.members, self._job.contact
        holder = members.get(hello.initial_rank)
        if job.nodes.launcher or (holder and holder.incarnation == hello.incarnation):
            return "join"
        if job.phase.is_final:
            return "new run"
        fits = hello.world_size == members.first_world_size and not job.phase.is_over
        if holder is None and fits:
            return "join"
        if all(
            contact.silence(member) > contact.reach_seconds for member in members if not member.out
        ):
            return "new run"
        if holder and holder.out == "excluded":
            return Refused(f"rank {hello.initial_rank} was left out of this job: {holder.why}")
        is_silent = holder and not holder.out and contact.silence(holder) > contact.reach_seconds
        if fits and holder and (holder.out == "lost" or is_silent):
            return "join"
        return Refused(
            f"rank {hello.initial_rank} of this job is taken; if two jobs are meant, "
            "give each its own MASTER_PORT",
            retry=True,
        )

    def admit(self, hello: Hello) -> Member | None:
        """Returns None for a process whose place has gone to another."""
        job, members = self._job, self._job.members
        holder = members.get(hello.initial_rank)
        if holder and holder.incarnation == hello.incarnation:
            members.note_process(holder, hello.pid, hello.born)
            job.log.set(job.contact.of(holder), None, {"goodbye": None})
            return holder
        is_barred = hello.host in members.excluded_hosts or (holder and hello.run)
        if is_barred or job.nodes.launcher or job.phase.launches:
            return None
        if hello.initial_rank >= members.first_world_size:
            return None
        if holder:
            self._protocol.lose(holder, Trouble("died", "came back as a new process", [holder]))
            job.contact.forget(holder)
            job.restarts.amend(how="replaced")
        member = Member(
            hello.incarnation,
            hello.initial_rank,
            hello.host,
            hello.node,
            hello.pid,
            hello.born,
            started=job.now,
            rank=holder.rank if holder else hello.initial_rank,
            placement=holder.placement if holder else None,
            starter=hello.starter.id if hello.starter else "",
        )
        members.add(member)
        if holder:
            members.drop_roster()
            is_unwrapped = job.phase.trains and not job.phase.in_wrapper
            if is_unwrapped and not any(other.out == "lost" for other in members.that_are("out")):
                job.restarts.finish()  # With no Wrapper, there is no more to recovering than this.
        # Its node's order lists it now. No other order has changed.
        job.state.serials.advance(for_all=False)
        return member

    def note_pulse(self, member: Member, presence: Presence, pulse: Pulse) -> bool:
        """Returns whether that leaves nothing to decide, as it does for nearly every pulse."""
        job, now, steps = self._job, self._job.clock.now, pulse.steps
        presence.latest = pulse
        presence.note_copied(pulse.copied, now)
        if pulse.generation != job.lifecycle.generation or member.out is not None:
            return steps is None
        presence.current, presence.pulsed = pulse, now
        if presence.stack:
            presence.forget_old_stack(now)
        if (rank := member.active_rank) is None:
            job.contact.protected_at = now if pulse.protected else job.contact.protected_at
            return True
        job.contact.note_progress(pulse)
        if pulse.timings is not None:
            job.actions.append(RankTimings(job.state.run, pulse.generation, rank, pulse.timings))
        return steps is None or (job.state.lost_steps.hear(steps) and not job.restarts.recovery)

    def hear(self, member: Member, presence: Presence, body: object) -> None:
        match body:
            case RankStatus():
                self._on_status(member, presence, body)
                self.on_steps(member, body.steps, is_last=True)
            case Numbering():
                self._on_numbering(member, body)
            case GateClosed():
                self._on_gate_closed(member, body)
            case Pulse():
                self.on_steps(member, body.steps, is_last=False)
            case Fault() if member.out is None and not self._is_told_to_end(member):
                self._on_fault(member, body)
            case Health():
                self._on_health(member, presence, body)
            case Goodbye():
                self._job.log.set(presence, None, {"goodbye": body})
                self._job.contact.forget_progress()
                if member.worker is None:  # A launcher knows better how workers end.
                    self.on_exit_without_launcher(member, Exited(member.incarnation, body.code))
            case _:
                self._on_report(member, presence, body)

    def on_exit_without_launcher(self, member: Member, exited: Exited) -> None:
        """Other launchers end the survivors of a fault, and that is no fault of those."""
        job, recovery = self._job, self._job.restarts.recovery
        has_cause = recovery and not (recovery.secondary or recovery.doubtful)
        is_by_launcher = exited.code is None or exited.code < 0
        if (
            self._is_told_to_end(member)
            or (member.out and job.nodes.is_under_ray)
            or (has_cause and is_by_launcher and not job.phase.in_wrapper)
        ):
            job.members.note_done(member)
        else:
            self.on_exit(member, exited)

    def _is_told_to_end(self, member: Member) -> bool:
        """What goes wrong in it from then on is the cause of nothing."""
        return self._job.lifecycle.signalled or (member.ending and member.worker is None)

    def on_exit(self, member: Member, exited: Exited) -> None:
        job, outcome = self._job, self._job.lifecycle.outcome
        if member.out == "done" and outcome and not outcome.ok:
            return  # It did as it was told.
        # A rank that cannot reach the collector finishes on its own.
        is_finishing = job.lifecycle.first_returned_at is not None
        may_exit = job.phase.is_over or (is_finishing and not job.contact.reaches(member))
        if exited.code == 0 and (may_exit or member.status.stage not in ("ready", "running")):
            if member.out is None:
                self._protocol.remove(member, "done", "exited")
        elif exited.code is not None or member.out is None:
            departure = job.contact.of(member).departure
            if departure and departure.batches is None and exited.location is None:
                exited = replace(exited, location=departure.location)
            self._protocol.lose(member, inquiry.of_exit(job, member, exited))
            if exited.aborted_waiting and job.phase.at_barrier:
                self._protocol.ask_for_evidence()  # Their recorders outlast the abort.

    def on_outside_stack(self, member: Member, read: OutsideStack) -> None:
        presence = self._job.contact.of(member)
        fields: dict[str, object] = {"standstill_at": self._job.now}
        if read.stack:
            fields |= {"stack": read.stack.text, "standstill": read.stack.standstill}
        else:
            fields["standstill"] = Standstill("blocked", problem=read.problem)
        self._note_evidence(presence, fields)

    def _on_stack(self, presence: Presence, stack: Stack) -> None:
        """One that a rank sends unasked tells less, so it replaces no answer that still holds."""
        job, standstill = self._job, stack.standstill
        fields: dict[str, object] = {"stack": stack.text}
        if stack.has_evidence:
            fields["answered_at"] = job.now
        elif presence.answered_at > presence.moved_at and presence.stack:
            return
        if standstill and (stack.has_evidence or not job.phase.at_barrier):
            fields |= {"standstill": standstill, "standstill_at": job.now}
        self._note_evidence(presence, fields)

    def _note_evidence(self, presence: Presence, fields: dict[str, object]) -> None:
        self._job.log.set(presence, None, fields)
        self._job.contact.evidence_count += 1

    def on_steps(self, member: Member, steps: StepRange | None, *, is_last: bool) -> None:
        job = self._job
        if steps and steps.generation <= job.generation and member.active_rank is not None:
            self._tell_loss(
                job.state.lost_steps.on_steps(member, steps, job.restarts, is_last=is_last)
            )

    def note_status_is_current(self, member: Member, presence: Presence) -> None:
        """Unless the event that brought it was posted before its sender's hello."""
        if not presence.status_is_current and member.seen > presence.backlog:
            self._job.log.set(presence, None, {"status_is_current": True})

    def _on_status(self, member: Member, presence: Presence, status: RankStatus) -> None:
        job, lifecycle = self._job, self._job.lifecycle
        job.members.note_status(member, status)
        self.note_status_is_current(member, presence)
        if member.out is not None and job.state.predecessor:
            self._drop_if_left_behind(member)  # Its old number may be another's by now.
        if member.out is not None or status.stage == "outside":
            return
        if status.stage == "left":
            self._on_leaving(member)
            return
        is_usual = member.is_ready(lifecycle.generation) and not job.state.predecessor
        if status.placement and not (is_usual or job.phase.is_over or self._learn_from(member)):
            return
        if status.stage == "returned" and status.generation == lifecycle.generation:
            lifecycle.note_return(job.now)
        elif status.stage == "ready" and lifecycle.can("wrapper_entered"):
            self._protocol.begin_call(status)
        elif status.generation > lifecycle.generation or (
            status.is_aborting and status.generation == lifecycle.generation
        ):
            self._on_leaving_function(member)
        if job.state.predecessor and status.stage == "ready":
            self._follow_later_call(status.call_began)

    def _on_numbering(self, member: Member, part: Numbering) -> None:
        """If it leaves ranks out, those go, and the rest are numbered again."""
        job, members = self._job, self._job.members
        is_wanted = members.roster and members.roster.number == part.roster
        if is_wanted and member.incarnation == members.planner and job.phase.at_barrier:
            members.note_numbering(part, job.now)
            for other, rank in members.without_place():
                members.note_discarded(other)
                self._protocol.remove(other, "excluded", no_place_for(rank))

    def _on_gate_closed(self, member: Member, closed: GateClosed) -> None:
        self._protocol.gates.on_closed(member, closed)
        if member.out is None and closed.generation == self._job.generation:
            self._on_leaving_function(member)

    def _on_leaving_function(self, member: Member) -> None:
        """Its fault went with the journal, or it gave up a hang while it had no collector."""
        if self._job.phase.runs_function:
            trouble = Trouble("exception", "left the function", [member], secondary=True)
            self._protocol.restart(trouble)

    def _on_leaving(self, member: Member) -> None:
        """It has left the Wrapper, and no fault of its own is known."""
        job = self._job
        was_running = job.phase.runs_function and member.active_rank is not None
        # Its fault, or the order that sent it away, may have gone with the journal.
        is_lost = member.status.forced_out and not job.phase.is_over
        self._protocol.remove(member, "lost" if is_lost else "done", "left the job")
        if was_running:
            self._protocol.restart(Trouble("membership", "left the job", [member]))

    def _on_fault(self, member: Member, fault: Fault) -> None:
        job, protocol = self._job, self._protocol
        recovery, last = job.restarts.recovery, job.restarts.last
        trouble = inquiry.of_fault(job, member, fault)
        if fault.ends == "job":
            # A limit that ends the job just after a restart was reached because of that restart.
            if last and last.generation == job.generation and not (recovery or job.phase.is_over):
                job.restarts.blame_last(job.now)
            protocol.stop(fault.summary)
        elif fault.ends == "rank" and fault.cause == "membership":
            protocol.remove(member, "excluded", fault.summary)
        elif fault.ends == "rank":
            protocol.lose(member, trouble)
        elif fault.generation == job.generation and job.phase.runs_function:
            protocol.restart(trouble)
        elif recovery and fault.generation + 1 == recovery.record.generation:
            protocol.blame(trouble)

    def _on_health(self, member: Member, presence: Presence, health: Health) -> None:
        job, before = self._job, presence.health.get(health.check)
        if before == health or (before is None and len(presence.health) >= limits.HEALTH_CHECKS):
            return
        job.log.put(presence.health, None, health.check, health)
        if health.status == "fail" and health.broken == "hardware":
            job.members.note_bad_hardware(member)
        is_news = "fail" in (health.status, before and before.status)
        if is_news and presence.health_events < _MOST_HEALTH_EVENTS:
            job.log.set(presence, None, {"health_events": presence.health_events + 1})
            result = {"pass": "passes", "fail": "failed", "unknown": "is unknown"}[health.status]
            detail = f": {health.detail}" if health.detail else ""
            text = f"rank {member.label} on {member.host}: check {health.check} {result}{detail}"
            verdict = _host_verdict(before, health)
            job.record("health", text, [member.label], hosts=(member.host,), verdict=verdict)

    def _on_report(self, member: Member, presence: Presence, body: object) -> None:
        job, state = self._job, self._job.state
        match body:
            case Capabilities():
                if body.keeps_progress and not member.capabilities.keeps_progress:
                    job.log.set(presence, None, {"has_kept_progress": False})  # Another training.
                job.members.note_capabilities(member, body)
                if body.reports_resume:
                    state.lost_steps.expect_reports()
            case Resumed() if body.generation <= job.generation:
                knows_all = not state.predecessor
                self._tell_loss(
                    state.lost_steps.on_resumed(body, job.restarts, knows_all=knows_all)
                )
            case ProgressKept():
                job.log.set(presence, None, {"has_kept_progress": True})
                if body.problem:
                    state.lost_steps.note_unsaved(body.problem)
            case LastCheckpoint():
                job.nodes.note_checkpoint(body.path)
            case Stack():
                self._on_stack(presence, body)
            case Symptom():
                others = (each for each in presence.symptoms if type(each) is not type(body))
                job.log.set(presence, None, {"symptoms": (*others, body)})
            case DetectorSummary() if body.generation == job.generation:
                if presence.peer and (rank := member.active_rank) is not None:
                    size = job.members.active_world_size
                    job.actions.append(DetectorRequest(state.run, presence.peer, rank, size, body))

    def _tell_loss(self, restart: Restart | None) -> None:
        if restart:
            self._job.state.timeline.say(what_was_lost(restart), self._job.now)
            self._job.record(
                "lost",
                what_was_lost(restart),
                generation=restart.generation,
                steps_lost=restart.steps_lost,
                resumed_step=restart.resumed_step,
                why_lost=restart.why_lost,
            )

    # When the journal was lost, or is behind the ranks

    def _learn_from(self, member: Member) -> bool:
        """Catches up with a rank that has a placement. False if the job has gone on without it."""
        job, status = self._job, member.status
        ran = status.generation - (status.stage == "ready")
        if ran > _MOST_GENERATION:
            return False
        if job.state.predecessor:
            if self._drop_if_left_behind(member):
                return False
            self._adopt_placement(member, ran)
            if self._protocol.gates.has_missed_cut(member):
                why = "did not respond within heartbeat_timeout"
                self._protocol.lose(member, Trouble("hang", why, [member]), end=True)
                return False
        if ran > job.generation - job.phase.at_barrier:  # Generations never go back.
            self._protocol.follow_ranks(ran, status.call_began, has_restarted=True)
            for other in job.members if job.state.predecessor else ():
                self._drop_if_left_behind(other)
        return True

    def _follow_later_call(self, began: int) -> None:
        """A rank that has entered another call of the Wrapper has no placement to learn from."""
        job = self._job
        if job.phase.at_barrier and job.generation < began <= _MOST_GENERATION:
            job.lifecycle.begin_generation(began, began)
            job.members.drop_roster()

    def _adopt_placement(self, member: Member, ran: int) -> None:
        job, status = self._job, member.status
        # What a rank said first may be an old event that it sent again, with an earlier numbering.
        is_current = status.stage != "ready" and status.generation >= job.generation
        # Before anything has run, a placement may never have been agreed on.
        if ran >= 0 and job.members.store is None and (is_current or not member.placement):
            job.members.place(member, status.placement)
            if job.lifecycle.can("wrapper_entered"):
                self._protocol.follow_ranks(ran, status.call_began, has_restarted=False)

    def _drop_if_left_behind(self, member: Member) -> bool:
        """No generation runs until all its members are ready, so one in an older one is out."""
        job, status = self._job, member.status
        if status.placement is None or status.generation >= job.generation - job.phase.at_barrier:
            return False
        if job.contact.of(member).status_is_current:  # An old event proves nothing.
            if member.out is None:
                self._protocol.remove(member, "lost", "the job has gone on without it")
            job.members.place(member, None)
        return True
