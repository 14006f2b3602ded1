"""The restart protocol. Every event in the table of phases is fired from this file.

Trouble starts the cheapest restart that can work: in place, then with some processes replaced,
then with all of them new. If none can, the job stops and names the first cause.

A restart in place goes: `restart` orders the ranks to gather; `gather` waits until all are ready,
has them assign their numbers if the members have changed, and orders them to run; and
`finish_if_all_returned` lets them out of the Wrapper.
"""

from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from nvres.wire.nodes import Outcome
from nvres.wire.restarts import RankStatus
from nvres.wire.views import HostVerdict, Restart
from nvres_collector.control import inquiry
from nvres_collector.control.gates import Gates
from nvres_collector.control.job import Job
from nvres_collector.control.members import Member, Out, name_members
from nvres_collector.control.restarts import Recovery, Trouble, in_words
from nvres_collector.control.status import NewGeneration

_SECONDS_TO_SAY_HELLO = 5.0
_SECONDS_TO_EXIT = 5.0
"""From a rank's goodbye until its exit code, which may yet show a failure."""
_SECONDS_TO_BEGIN_KEEPING = 5.0
_RANKS_ASKED_PER_SECOND = 100_000
_RAY_GIVES_UP = "Ray's max_failures allows no further restart"
_RESUMED = {
    "in_process": "restarted in place, running",
    "replaced": "replaced processes, running",
    "all_processes": "restarted all processes, starting",
}


class RestartProtocol:
    def __init__(self, job: Job) -> None:
        self.job, self.gates = job, Gates(job)
        self.gates.attach(job.log)
        self._maybe_awaited: list[Member] = []
        self._maybe_keeping: list[Member] = []
        self._maybe_starting: list[Member] = []
        self._maybe_unanswered: list[Member] = []
        self._ask_at = 0.0

    # Starting a restart

    def restart(self, trouble: Trouble) -> None:
        """Starts the cheapest restart that can work, or joins the one under way."""
        job = self.job
        self.blame(trouble)
        if job.lifecycle.can("restart_in_place"):
            self._begin_generation()
            job.restarts.note(not_before=job.now + job.timeouts.last_call)
            job.fire("restart_in_place")
        elif not (job.phase.is_over or job.restarts.under_way or job.why_no_new_processes()):
            self.restart_all()

    def restart_all(self) -> None:
        """Has the launchers end every worker, and then start new ones."""
        job = self.job
        if not self.charge():
            self.stop(_RAY_GIVES_UP if job.nodes.is_under_ray else job.state.budget.why_spent)
            return
        if not job.restarts.under_way:
            self._begin_generation()
        job.restarts.amend(how="all_processes")
        job.nodes.choose_master(None)
        job.fire("restart_all")
        self.end_old_workers()

    def announce_restart(self, what: str) -> None:
        """In the log of whoever starts the new processes."""
        job = self.job
        if recovery := job.restarts.recovery:
            used = job.state.budget.in_words() if recovery.charged else ""
            what += f" for generation {job.generation}{used}"
            job.nodes.announce(f"{what}: {in_words(recovery.record)}")

    def end_old_workers(self) -> None:
        """For a new launch, once they have given their evidence and kept their progress."""
        job, recovery = self.job, self.job.restarts.recovery
        if job.members.count("not_ending") and not (
            (recovery and recovery.needs_inquiry) or job.nodes.is_under_ray or self.is_keeping()
        ):
            for member in job.members.that_are("not_ending"):
                job.members.end(member)

    def is_keeping(self) -> bool:
        """Whether a rank is still writing the trainer's state. None is ended until it is done."""
        job = self.job
        has_just_heard = job.seconds_in_phase < _SECONDS_TO_BEGIN_KEEPING

        def is_writing(member: Member) -> bool:
            if member.out or not member.capabilities.keeps_progress:
                return False
            presence = job.contact.of(member)
            is_due = not presence.has_kept_progress and (has_just_heard or presence.saving)
            return is_due and job.contact.reaches(member)

        has_keepers = job.members.count("keeps_progress") > 0
        return has_keepers and job.members.is_any(is_writing, self._maybe_keeping)

    def inquire(self) -> None:
        """Outside a Wrapper, looks for the cause behind a collective's error or an abort."""
        job, recovery = self.job, self.job.restarts.recovery
        if recovery is None or not recovery.needs_inquiry:
            return
        if not inquiry.is_open(job, self._maybe_unanswered):
            self.settle_cause()
        else:
            self.ask_for_evidence(again_after=job.now - recovery.noticed + 1e-6)

    def ask_for_evidence(self, again_after: float = inquiry.ASK_AGAIN_SECONDS) -> None:
        """Thousands of messages may call for this, so a large job's ranks are looked at rarely."""
        job = self.job
        if job.now >= self._ask_at:
            job.log.undo.append((setattr, self, "_ask_at", self._ask_at))
            self._ask_at = job.now + len(job.members) / _RANKS_ASKED_PER_SECOND
            inquiry.ask(job, job.members.active(), again_after=again_after)

    def settle_cause(self) -> None:
        """Ends the inquiry, if one is needed, with the evidence that there is."""
        if (recovery := self.job.restarts.recovery) and recovery.needs_inquiry:
            if cause := inquiry.cause_behind(self.job, recovery):
                self.job.restarts.replace_cause(cause)
            self.job.restarts.note(inquired=True)

    def blame(self, trouble: Trouble) -> None:
        job = self.job
        if job.restarts.recovery:
            job.restarts.blame(trouble)
            return
        job.restarts.notice(trouble, job.generation + 1, job.contact.furthest_step(), job.now)
        job.state.lost_steps.keep_heard()

    def lose(self, member: Member, trouble: Trouble, *, end: bool = False) -> None:
        """Goes on without a rank that died, failed a check or has to be ended."""
        job, phase, outcome = self.job, self.job.phase, self.job.lifecycle.outcome
        if end:
            job.members.end(member)
        if member.out not in (None, "done"):
            return
        had_part = member.out is None and member.active_rank is not None
        verdict: HostVerdict | None = "fell_silent" if trouble.is_host_silent else None
        recovery = job.restarts.recovery
        is_planned = recovery and not recovery.is_fault and recovery.record.how == "all_processes"
        if trouble.secondary and is_planned:  # Its peers were ended first, and it was to follow.
            job.members.remove(member, "lost", "stopped for the restart", job.now, quietly=False)
            job.contact.forget_progress()
        else:
            self.remove(member, "lost", trouble.detail, trouble.traceback, verdict)
        if phase.is_final:
            if outcome and outcome.ok:
                why = f"rank {member.label} on {member.host}: {trouble.detail}"
                job.lifecycle.conclude(Outcome(False, why))
        elif had_part or not (phase.in_wrapper or phase.launches):
            self.blame(trouble)
            job.restarts.note(peer_died=True)
            self.restart(trouble)

    def remove(
        self,
        member: Member,
        out: Out,
        why: str,
        detail: str = "",
        verdict: HostVerdict | None = None,
    ) -> None:
        job = self.job
        # At a job's end all ranks exit, and to tell all of each would take quadratic time.
        is_routine = out == "done" and not job.phase.in_wrapper
        job.members.remove(member, out, why, job.now, quietly=is_routine)
        job.contact.forget_progress()
        if not is_routine:
            text = f"rank {member.label} on {member.host}: {why}"
            hosts = (member.host,) if verdict else ()
            job.record("member", text, [member.label], detail=detail, hosts=hosts, verdict=verdict)

    def can_replace(self) -> bool:
        """Whether --max-restarts allows new processes for this fault."""
        recovery = self.job.restarts.recovery
        if recovery is None or self.job.nodes.launcher is None:
            return False
        return recovery.charged or not self.job.state.budget.is_spent

    def charge(self) -> bool:
        """Counts new processes against --max-restarts, once a fault. False if it is spent."""
        job, recovery = self.job, self.job.restarts.recovery
        if recovery is None or job.why_no_new_processes():
            return False
        if recovery.charged:
            return True
        must_leave = job.members.count("needs_new_process")
        if not (recovery.is_fault or (recovery.peer_died and not must_leave)):
            return True
        # A spare's fault before its first step is its eviction's, which is then undone.
        if not (job.state.evictions.untried and recovery.is_fault) or recovery.spares_cleared:
            if job.state.budget.is_spent:
                return False
            job.state.budget.spend()
        job.restarts.note(charged=True)
        return True

    def _begin_generation(self) -> None:
        job = self.job
        self.note_first_steps()
        job.lifecycle.begin_generation(job.generation + 1, job.lifecycle.call_began)
        job.state.requests.drop_pending()
        recovery = job.restarts.begin(job.generation)
        # The first news may be an echo; the event that ends the restart has the settled cause.
        if recovery.secondary:
            job.record("restart", "restarting: a collective failed")
        else:
            job.record("restart", f"restarting: {in_words(recovery.record)}", recovery.record.ranks)

    # The barrier

    def begin_call(self, status: RankStatus) -> None:
        """A rank has entered a Wrapper. A call after one that finished takes a new generation."""
        job = self.job
        if job.lifecycle.finished_generation == job.generation:
            if status.generation <= job.generation:
                return  # It is a spare that has yet to hear of the finish.
            job.lifecycle.begin_generation(job.generation + 1, job.generation + 1)
        job.members.drop_roster()
        job.fire("wrapper_entered")

    def gather(self) -> None:
        job, members, generation = self.job, self.job.members, self.job.generation
        is_awaited = partial(members.is_awaited, generation)
        if self._has_lost_store() or members.is_any(is_awaited, self._maybe_awaited):
            return
        if members.missing() > 0 or not self._may_run_again():
            return
        live = members.live()
        if members.roster is None or not all(map(members.is_placed, live)):
            # With the term in its number, no rank can mistake it for another collector's roster.
            term, serial = job.state.serials.newest
            if not members.propose(term << 32 | serial, generation, job.now):
                self.stop("its ranks disagree on their numbers")
        elif problem := members.why_not_agreed():
            self.stop(problem)
        else:
            members.agree()
            if recovery := job.restarts.recovery:
                abort = max(member.status.abort_seconds for member in live)
                checks = max(member.status.checks_seconds for member in live)
                job.restarts.amend(
                    phases=replace(recovery.record.phases, abort=abort, checks=checks)
                )
            job.fire("all_ready")
            self._resume()

    def _has_lost_store(self) -> bool:
        """Stops a job whose own store is gone, unless a launcher can start it all again."""
        job, recovery, serial = self.job, self.job.restarts.recovery, self.job.state.serials.serial
        if recovery is None or job.nodes.launcher or recovery.gaps_checked == serial:
            return False
        if hosts := [m for m in job.members.that_are("out") if m.capabilities.hosts_store]:
            self.stop(f"the application's store is gone with {name_members(hosts)}")
        job.restarts.note(gaps_checked=serial)
        return bool(hosts)

    def _may_run_again(self) -> bool:
        job = self.job
        if (recovery := job.restarts.recovery) and recovery.begun and not recovery.judged:
            self._judge(recovery)
        recovery = job.restarts.recovery
        is_due = not (recovery and recovery.begun) or job.now >= recovery.not_before
        return is_due and not job.phase.is_over

    def _judge(self, recovery: Recovery) -> None:
        """Settles the cause now that all ranks have spoken, and compares it with the last one."""
        job, budget, policy = self.job, self.job.state.budget, self.job.members.policy
        self.settle_cause()
        signature = (job.restarts.recovery or recovery).signature
        has_saved = any(member.status.checkpointed for member in job.members.live())
        earliest = recovery.noticed + budget.count_fault(signature, has_moved_on=has_saved)
        job.restarts.note(judged=True, not_before=max(recovery.not_before, earliest))
        if policy and signature and budget.repeats >= policy.max_repeated_faults:
            why = f"the same fault came {budget.repeats + 1} times at the same point"
            self.stop(f"{why} (see max_repeated_faults)")

    # Running

    def start_workers(self) -> None:
        self.job.fire("workers_started")
        self._resume()

    def follow_ranks(self, generation: int, call_began: int, *, has_restarted: bool) -> None:
        """Takes the ranks' word that they run a generation, since the journal does not show it."""
        job = self.job
        job.lifecycle.begin_generation(generation, call_began)
        job.fire("ranks_ahead")
        if has_restarted:
            job.members.drop_roster()
            job.state.requests.drop_pending()
            self._resume()

    def _resume(self) -> None:
        """The new generation is under way."""
        job = self.job
        job.actions.append(NewGeneration(job.state.run))
        if (recovery := job.restarts.recovery) and recovery.begun:
            record, phases = recovery.record, recovery.record.phases
            waited = max(
                0.0, job.now - recovery.noticed - (phases.abort or 0) - (phases.checks or 0)
            )
            seconds = job.now - record.time
            job.restarts.amend(
                state="done", seconds=seconds, phases=replace(phases, barrier=waited)
            )
            text = (
                f"{_RESUMED[record.how]} after {seconds:.2f} s, "
                f"world size {job.members.active_world_size} ({in_words(record)})"
            )
            job.record("resumed", text, record.ranks, detail=record.traceback)
            # Whoever starts new processes on our order tells of them itself.
            if record.how == "in_process" or not (job.nodes.launcher or job.nodes.exec_node):
                what = _RESUMED[record.how].partition(",")[0]
                job.state.timeline.say(
                    f"{what} for generation {record.generation}: {in_words(record)}", job.now
                )
        job.restarts.finish()

    def note_first_steps(self) -> None:
        """A restart is over when the last rank has finished a step."""
        job, last = self.job, self.job.restarts.last
        if not last or last.generation != job.generation or last.seconds is None:
            return
        if last.phases.first_step is not None:
            return
        if (slowest := job.contact.slowest_first_step()) is not None:
            phases = replace(last.phases, first_step=slowest)
            job.restarts.amend_past(
                job.restarts.count, seconds=last.seconds + slowest, phases=phases
            )

    def finish_if_all_returned(self) -> None:
        job, generation = self.job, self.job.generation

        def is_at_work(member: Member) -> bool:
            is_active = member.out is None and member.active_rank is not None
            return is_active and not member.has_returned(generation)

        has_begun = job.lifecycle.first_returned_at is not None
        if has_begun and not job.members.is_any(is_at_work, self._maybe_awaited):
            job.state.requests.drop_pending()
            self.note_first_steps()
            job.fire("all_returned")

    def restart_if_ranks_wait(self) -> None:
        """A rank that is ready while the others run can join them only in a new generation."""
        job, members, generation = self.job, self.job.members, self.job.generation
        if job.phase.runs_function and members.store is None:
            # The store's address went with the journal, so the order to run cannot be repeated.
            ready = (m for m in members.active() if m.placement and m.is_ready(generation))
            if late := [m for m in ready if job.contact.of(m).status_is_current]:
                self.restart(Trouble("membership", "missed the order to run", late))
        if job.phase.runs_function and job.lifecycle.first_returned_at is None:

            def is_starting(member: Member) -> bool:
                return not (member.placement or member.out or member.is_ready(generation))

            if members.count("unplaced") and not members.is_any(is_starting, self._maybe_starting):
                self.restart(Trouble("membership", "joined the job", members.that_are("unplaced")))

    # The end

    def stop(self, why: str, *, advice: str = "", signalled: bool = False) -> None:
        job = self.job
        if job.lifecycle.can("stop"):
            reachable = (m.initial_rank for m in job.members.live() if job.contact.reaches(m))
            job.lifecycle.fail(why, advice, next(reachable, None), signalled=signalled)
            job.state.requests.drop_pending()
            job.restarts.amend(state="failed")
            job.fire("stop")

    def conclusion(self) -> Outcome:
        """The outcome with its first cause, which may still be corrected while the job stops."""
        job, outcome, recovery = self.job, self.job.lifecycle.outcome, self.job.restarts.recovery
        if job.phase.is_final and outcome:
            return outcome
        if outcome is None:
            if recovery and recovery.peer_died:
                return _failure(recovery.record)
            if any(member.out == "done" for member in job.members):
                return Outcome(True)
            outcome = Outcome(False, "no rank is left")
        if recovery is None or job.lifecycle.signalled:
            return outcome
        code = f" (exit code {recovery.exit_code})" if (recovery.exit_code or 0) > 0 else ""
        return _failure(recovery.record, code, outcome.summary)

    def all_are_gone(self) -> bool:
        job, members = self.job, self.job.members
        if job.nodes.launcher is None:
            if job.phase.launches or members.count("live"):
                return False
            if job.nodes.command and job.nodes.command.code is not None:
                return True
            exiting = members.that_are("present") if job.nodes.exec_node else ()
            if any(job.clock.since(member.out_at) < _SECONDS_TO_EXIT for member in exiting):
                return False
            # Ranks that have yet to say hello may just be slower than those that are done.
            began = job.lifecycle.phase_began if job.nodes.starter else job.state.started
            has_waited = job.clock.since(began) > _SECONDS_TO_SAY_HELLO
            return members.missing() <= 0 or job.phase.is_over or has_waited
        if job.phase.launches or members.count("present"):
            return False
        # A lost worker is yet to be replaced, unless it has no number to pass on.
        lost = (m for m in members if m.out == "lost" and m.rank is not None)
        return not (job.phase.at_barrier and any(lost))

    def end(self) -> None:
        self.settle_cause()
        job, outcome, recovery = self.job, self.conclusion(), self.job.restarts.recovery
        job.lifecycle.conclude(outcome)
        if recovery and recovery.record.state == "restarting":
            job.restarts.amend(state="failed")
        self.end_lingerers(job.timeouts.grace)
        job.fire("all_gone")
        ranks = recovery.record.ranks if recovery and not outcome.ok else ()
        text = "finished" if outcome.ok else "failed: " + outcome.summary.replace("\n", ". ")
        job.record("job", text, ranks, detail=outcome.traceback)

    def give_up(self, why: str, *, may_wake: bool = False) -> None:
        """Ends the run without waiting for its processes."""
        job = self.job
        if may_wake:
            job.lifecycle.abandon(msgpack.encode(job.state))
        if not job.phase.is_final:
            self.stop(why)
            self.end()

    def end_lingerers(self, patience: float) -> None:
        """A rank that is out and cannot leave the Wrapper would hold its allocation for ever."""
        job, gates = self.job, self.gates
        for member in job.members.that_are("out"):
            if member.exited or member.ending or gates.awaits_cut(member):
                continue
            began = max(member.out_at, gates.cut_at if job.contact.of(member).closed else 0)
            is_inside = member.status.stage not in ("outside", "left") or member.status.is_aborting
            if is_inside and job.clock.since(began) >= patience:
                job.members.end(member)


def _failure(record: Restart, code: str = "", why_stopped: str = "") -> Outcome:
    cause, finding = in_words(record) + code, record.finding
    if finding and finding.location and not record.traceback and str(finding.location) not in cause:
        cause += f", at {finding.location}"
    summary = f"{cause}\nThe job stopped because {why_stopped}." if why_stopped else cause
    return Outcome(False, summary, record.traceback, finding.advice if finding else "")
