"""All jobs of one collector: who is on each connection, and what each may do."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import get_args

from nvres.wire import limits, operator
from nvres.wire.codec import FromCollector, FromOperator, Packet
from nvres.wire.nodes import NodeHello
from nvres.wire.restarts import Hello, Order
from nvres.wire.session import HelloWanted, Refused, Welcome
from nvres.wire.views import Event
from nvres_collector.control import admission, gates, operators, reporting, restarts, takeover
from nvres_collector.control.actions import Action, SaveState, Send
from nvres_collector.control.job import Job
from nvres_collector.control.run import Run
from nvres_collector.control.state import Epoch, JobState, Member, Node
from nvres_collector.control.status import Conclusions, RunForgotten

ENDED_RUNS_KEPT_SECONDS = 60.0
_DEAF_SECONDS = 2.0
_SERIAL_LEAP = 1_000_000
"""Beyond any serial that the collector before this one gave out and did not journal."""
_MOST_SERIAL = 2**52
_OPENERS = frozenset(get_args(Hello | NodeHello | FromOperator))
_NO_EPOCH = Epoch()
_JOURNAL_LOST = "the job's journal is lost or has a gap, and nvres-run cannot restart without it"
_VIEW_ONLY = "this key is view-only; use the one that `nvres key` prints"


class Collector:
    """`receive` and `tick` take what happened; `flush` gives what to do about it."""

    def __init__(
        self,
        name: str,
        now: float,
        *,
        standalone: bool,
        only: str | None = None,
        epoch: Epoch = _NO_EPOCH,
    ) -> None:
        self.runs: dict[str, Run] = {}
        self.refusals: Counter[str] = Counter()
        self.pace = 0.0
        self.guard: Callable[[], AbstractContextManager[object]] = nullcontext
        """The shell's way to keep an error in one job from reaching the others."""
        self.most_connections = limits.PROCESSES
        self._name = name
        """Makes this collector's run ids differ from any other's."""
        self._standalone = standalone
        self._only = only
        self._now = self._ticked = now
        self._actions: list[Action] = []
        self._senders: dict[bytes, tuple[Run, Member | Node]] = {}
        self._latest: dict[str, Run] = {}
        """By job key."""
        self._runs_begun = 0
        self._epoch = epoch
        self._abandoned: dict[str, tuple[JobState, Sequence[Event]]] = {}
        """The latest runs that were given up for their silence. They may only be suspended."""
        self._gap_checks: dict[str, takeover.GapCheck] = {}

    @property
    def connections(self) -> int:
        return len(self._senders)

    def recover(self, state: JobState, events: Sequence[Event] = ()) -> None:
        """Carry on with a run from the journal. An abandoned one waits until it is heard."""
        if state.before_silence:
            self._set_aside(state, events)
        elif state.phase != "ended":
            self._gap_checks[state.run] = takeover.GapCheck(state)
            news = "the collector was started again, and carries on from its journal"
            self._carry_on(state, events, news)

    def lacks(self, hello: Hello | NodeHello) -> bool:
        """Whether the hello is of a run that is unknown here, and that a journal might bring."""
        if not hello.run or hello.run in self.runs or hello.run in self._abandoned:
            return False
        return self._only in (None, hello.job.key) and not self._has_successor(hello)

    def receive(self, peer: bytes, packet: Packet, now: float, *, may_control: bool) -> int:
        """Returns how many messages this one counts as."""
        self._now, body = now, packet.body
        if may_control and (known := self._senders.get(peer)) and type(body) not in _OPENERS:
            known[0].job.set_time(now)
            known[0].hear(known[1], packet)
        elif isinstance(body, FromOperator):
            return self._answer(peer, body, may_control)
        elif not may_control:
            self.refuse(peer, "view_only", _VIEW_ONLY)
        elif isinstance(body, Hello | NodeHello):
            self._greet(peer, body, packet)
        else:
            self._send(peer, HelloWanted())
        return 1

    def conclude(self, conclusions: Conclusions, now: float) -> None:
        self._now = now
        if run := self.runs.get(conclusions.run):
            run.job.set_time(now)
            reporting.conclude(run.job, conclusions)

    def skip(self, peer: bytes, sequence: int) -> bool:
        """Pass over an event that cannot be read. False if it is none of a known sender."""
        known = self._senders.get(peer)
        if known and sequence == known[1].seen + 1:
            known[1].seen = sequence
        return known is not None

    def refuse(self, peer: bytes, kind: str, reason: str, *, retry: bool = False) -> None:
        self.refusals[kind] += 1
        self._send(peer, Refused(reason, retry))

    def tick(self, now: float) -> None:
        was_deaf, self._now, self._ticked = now - self._ticked > _DEAF_SECONDS, now, now
        for run in list(self.runs.values()):
            job, state = run.job, run.job.state
            job.set_time(now)
            job.pace = self.pace
            if was_deaf:
                job.listening_since = job.now
            is_old = job.now - state.phase_began > ENDED_RUNS_KEPT_SECONDS
            if state.phase == "ended" and is_old and not job.changed:
                self._forget(run)
            else:
                with self.guard():
                    run.tick()

    def flush(self) -> list[Action]:
        for run in list(self.runs.values()):
            run.job.set_time(self._now)
            with self.guard():
                run.flush()
            if run.job.state.abandoned:
                self._forget(run)
                self._set_aside(run.job.state, list(run.job.events))
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _answer(self, peer: bytes, request: FromOperator, may_control: bool) -> int:
        if isinstance(request, operator.ListJobs):
            jobs = tuple(reporting.summary(run.job) for run in self.runs.values())
            self._send(peer, operator.Jobs(jobs, may_control))
            return 1 + len(jobs) // 10
        if (run := self.runs.get(request.run)) is None:
            self.refuse(peer, "unknown_run", "the collector has no such job; see `nvres jobs`")
            return 1
        run.job.set_time(self._now)
        if isinstance(request, operator.GetEvents):
            events = (event for event in run.job.events if event.number > request.after)
            self._send(peer, operator.Events(tuple(events)))
        elif not isinstance(request, operator.RestartRequest):
            self._actions.append(run.view_request(peer, request))
        elif may_control:
            self._send(peer, operators.request_restart(run.job, request))
        else:
            self.refuse(peer, "view_only", _VIEW_ONLY)
        ranks_per_message = 200 if isinstance(request, operator.GetFrame) else 20
        return 4 + len(run.job.state.members) // ranks_per_message

    def _greet(self, peer: bytes, hello: Hello | NodeHello, packet: Packet) -> None:
        found = self._find_run(peer, hello, packet.order)
        if isinstance(found, Refused):
            self.refusals["hello"] += not found.retry
            self._send(peer, found)
            return
        job, state = found.job, found.job.state
        job.set_time(self._now)
        if state.serial < packet.order < _MOST_SERIAL:
            state.serial, job.changed = packet.order + _SERIAL_LEAP, True
        if check := self._gap_checks.get(state.run):
            check.note_welcome(hello)
        sender = admission.seat(job, hello)
        self._send(peer, Welcome(state.run, state.generation, self._standalone))
        if sender is None:
            reason = "its place in the job has gone to another process"
            cut = gates.cut_for_replaced(job)
            self._send(peer, Order(state.serial, state.generation, "leave", reason=reason, cut=cut))
            return
        presence = job.presence(sender)
        if presence.peer != peer:
            self._senders.pop(presence.peer or b"", None)
            # The sender resends all that is unacknowledged; a new process counts from the start.
            sender.seen = min(max(sender.seen, packet.acked), packet.sent)
            presence.backlog = packet.sent
        presence.peer = peer
        job.hear(presence)
        self._senders[peer] = found, sender
        job.unsettled = True
        found.catch_up(sender, presence, packet)

    def _find_run(self, peer: bytes, hello: Hello | NodeHello, order: int) -> Run | Refused:
        if refusal := self._turn_away(peer, hello):
            return refusal
        self._bring_up_to_date(hello, order)
        latest = self._latest.get(hello.job.key)
        if run := self.runs.get(hello.run):
            return run if run.job.state.ref.key == hello.job.key else Refused("it is another job's")
        if latest and hello.run and latest.job.state.succeeds == hello.run:
            return latest
        if isinstance(hello, NodeHello) and hello.launcher is None:
            return Refused("its run is not known here", retry=True)
        if latest and hello.run and latest.job.state.phase != "ended":
            return Refused("the job has been started again without this process")
        if hello.run in self._abandoned:
            return Refused("the job was given up for its silence")
        if latest and not hello.run:
            latest.job.set_time(self._now)
            verdict = admission.judge_newcomer(latest.job, hello)
            if verdict != "new run":
                return latest if verdict == "join" else verdict
            if latest.job.state.phase != "ended":
                restarts.stop(latest.job, "it was started again")
                restarts.end(latest.job)
        return self._begin_run(hello)

    def _bring_up_to_date(self, hello: Hello | NodeHello, order: int) -> None:
        """A hello may show that its run is alive after all, or has got further than was saved."""
        if hello.run in self._abandoned:
            state, events = self._abandoned[hello.run]
            was_let_go = order >= state.serial  # As spares are, which could still be heard.
            if state.ref.key == hello.job.key and not (was_let_go or self._has_successor(hello)):
                del self._abandoned[hello.run]
                news = "heard again after it was given up; it carries on"
                self._carry_on(takeover.awakened(state), events, news)
        elif check := self._gap_checks.get(hello.run):
            run = self.runs[hello.run]
            if run.job.state.ref.key == hello.job.key and check.finds_gap(hello, order):
                self._drop_outdated(run)

    def _has_successor(self, hello: Hello | NodeHello) -> bool:
        latest = self._latest.get(hello.job.key)
        state = latest.job.state if latest else None
        return state is not None and (state.phase != "ended" or state.succeeds == hello.run)

    def _drop_outdated(self, run: Run) -> None:
        job, state = run.job, run.job.state
        job.set_time(self._now)
        self._forget(run)  # So nobody is sent an order from this state.
        if state.launcher:
            restarts.stop(job, "its journal has a gap; it may be training on, unwatched")
            restarts.end(job)
            self._actions.append(SaveState(state))
        else:
            news = "its journal has a gap, so its ranks say where it stands"
            self._carry_on(takeover.history_of(state, job.now), list(job.events), news)

    def _turn_away(self, peer: bytes, hello: Hello | NodeHello) -> Refused | None:
        if self._only not in (None, hello.job.key):
            return Refused("the collector at that address is another job's", retry=True)
        if len(self._senders) >= limits.PROCESSES:
            return Refused(f"the collector serves {limits.PROCESSES} processes; start another")
        if isinstance(hello, Hello) and hello.initial_rank >= hello.world_size:
            return Refused("its rank is not below its world size")
        if known := self._senders.get(peer):
            sender = known[1]
            was = sender.incarnation if isinstance(sender, Member) else sender.id
            now = hello.incarnation if isinstance(hello, Hello) else hello.node
            if (known[0].job.state.ref.key, was) != (hello.job.key, now):
                return Refused("a connection speaks for one process")
        return None

    def _begin_run(self, hello: Hello | NodeHello) -> Run | Refused:
        if hello.run and (isinstance(hello, NodeHello) or hello.launched):
            return Refused(_JOURNAL_LOST)
        if isinstance(hello, Hello) and hello.launched:
            return Refused("its launcher is not known here", retry=True)
        if len(self.runs) >= limits.JOBS:
            ended = (run for run in self.runs.values() if run.job.state.phase == "ended")
            if (oldest := next((run for run in ended if not run.job.changed), None)) is None:
                return Refused(f"the collector serves {limits.JOBS} jobs; start another")
            self._forget(oldest)
        self._runs_begun += 1
        label = re.sub(r"[^A-Za-z0-9]+", "-", hello.job.name)[:32].strip("-") or "job"
        state = admission.first_state(hello, f"{label}-{self._name}-{self._runs_begun}", self._now)
        run = self._add(state)
        run.job.record("job", "started" if not hello.run else "picked up while running")
        if state.world_size > self.most_connections:
            run.job.record(
                "job",
                f"the collector may open only {self.most_connections} connections, too few for "
                f"{state.world_size} ranks; raise the hard limit (ulimit -Hn) where it runs",
            )
        run.job.changed = True
        return run

    def _carry_on(self, state: JobState, events: Sequence[Event], news: str) -> None:
        job = self._add(state, takeover.skew(state, events, self._epoch, self._now)).job
        job.events.extend(events)
        state.events = max([state.events, *(event.number for event in job.events)])
        state.serial += _SERIAL_LEAP
        job.record("job", news)
        job.decided()

    def _set_aside(self, state: JobState, events: Sequence[Event]) -> None:
        self._abandoned[state.run] = state, events
        if len(self._abandoned) > limits.JOBS:
            del self._abandoned[next(iter(self._abandoned))]

    def _add(self, state: JobState, skew: float = 0) -> Run:
        state.epoch = Epoch(self._epoch.boot, self._epoch.offset + skew)
        run = Run(Job(state, self._now, self._actions, skew))
        self.runs[state.run] = self._latest[state.ref.key] = run
        return run

    def _forget(self, run: Run) -> None:
        state = run.job.state
        del self.runs[state.run]
        self._actions.append(RunForgotten(state.run))
        self._gap_checks.pop(state.run, None)
        if self._latest.get(state.ref.key) is run:
            del self._latest[state.ref.key]
        self._senders = {
            peer: known for peer, known in self._senders.items() if known[0] is not run
        }

    def _send(self, peer: bytes, message: FromCollector) -> None:
        self._actions.append(Send([peer], message))
