"""All runs of one collector: who is on each connection, and which run a hello belongs to."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import get_args

from msgspec.structs import replace

from nvres.wire import limits, logs, operator, profiles
from nvres.wire.codec import FromCollector, FromOperator, Packet
from nvres.wire.failover import StoreSpec
from nvres.wire.merged import Merged, ids_in, split
from nvres.wire.nodes import NodeHello
from nvres.wire.restarts import Hello
from nvres.wire.session import HelloWanted, Refused
from nvres.wire.views import Event
from nvres_collector.control import reporting
from nvres_collector.control.hosts import HostRanks
from nvres_collector.control.job import Job
from nvres_collector.control.last_lines import without_output
from nvres_collector.control.logs import NOT_SHARED
from nvres_collector.control.members import Member
from nvres_collector.control.nodes import Node
from nvres_collector.control.run import Run, sender_of
from nvres_collector.control.state import Action, Epoch, JobState, Send
from nvres_collector.control.status import Conclusions, RunForgotten

ENDED_RUNS_KEPT_SECONDS = 60.0
REQUEST_FAILED = Refused("the request ran into a bug in nvres; see the collector's log", retry=True)
_DEAF_SECONDS = 2.0
_OPENERS = frozenset(get_args(Hello | NodeHello | FromOperator))
_NO_EPOCH = Epoch()
_JOURNAL_LOST = "the job's journal is lost or has a gap, and nvres-run cannot restart without it"
_CANNOT_MOVE = (
    "this job's collector was started by another job and cannot move, so its node is a single "
    "point of failure; give each job its own port in NVRES_COLLECTOR"
)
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
        self.store: StoreSpec | None = None
        """Operators are told of it, so that they can find a successor."""
        self._name = name
        """Makes this collector's run ids differ from any other's."""
        self._standalone, self._only, self._epoch = standalone, only, epoch
        self._now = self._ticked = now
        self._actions: list[Action] = []
        self._senders: dict[bytes, tuple[Run, Member | Node]] = {}
        self._hosts: dict[bytes, tuple[Run, HostRanks]] = {}
        """By the senders of a merged message."""
        self._latest: dict[str, Run] = {}
        """By job key."""
        self._runs_begun = 0
        self._abandoned: dict[str, tuple[JobState, Sequence[Event]]] = {}
        """The latest runs that were given up for their silence. They may only be suspended."""

    @property
    def connections(self) -> int:
        return len(self._senders)

    def job_of(self, peer: bytes) -> Job | None:
        """None for an operator, and for a process that has not been admitted."""
        known = self._senders.get(peer)
        return known[0].job if known else None

    def recover(self, state: JobState, events: Sequence[Event] = (), moved_to: str = "") -> None:
        """Carries on with a run from the journal. An abandoned one waits until it is heard."""
        if state.lifecycle.before_silence:
            self._set_aside(state, events)
        elif state.has_ended and self.store:  # Its nodes may have yet to be told.
            job = self._add(state, self._skew(state, events)).job
            job.events.extend(events)
            with job.decision:
                job.state.serials.outrank(state.serials.term)
        elif not state.has_ended:
            news = "the collector was started again, and carries on from its journal"
            if moved_to:
                news = f"the collector was lost or cut off, and has moved to {moved_to}"
            job = self._take_over(state, state.serials.term, events, news, state.serials.newest)
            if moved_to:
                with job.decision:
                    job.state.timeline.say(news, job.now)

    def lacks(self, hello: Hello | NodeHello) -> bool:
        """Whether the hello is of a run that is unknown here, and that a journal might bring."""
        if not hello.run or hello.run in self.runs or hello.run in self._abandoned:
            return False
        return self._only in (None, hello.job.key) and not self._has_successor(hello)

    def receive(self, peer: bytes, packet: Packet, now: float, *, may_control: bool) -> int:
        """Returns how many messages this one counts as."""
        self._now, body = now, packet.body
        if may_control and (known := self._senders.get(peer)) and type(body) not in _OPENERS:
            known[0].job.clock.set(now)
            known[0].hear(known[1], packet)
        elif isinstance(body, FromOperator):
            try:
                return self._answer(peer, body, may_control)
            except Exception:
                self._send(peer, REQUEST_FAILED)
                raise
        elif not may_control:
            self.refuse(peer, "view_only", _VIEW_ONLY)
        elif isinstance(body, Hello | NodeHello):
            self._greet(peer, body, packet)
        else:
            self._send(peer, HelloWanted())
        return 1

    def receive_merged(
        self, peers: bytes, merged: Merged, now: float, *, may_control: bool
    ) -> None:
        self._now = now
        if not may_control:
            self.refuse(peers, "view_only", _VIEW_ONLY)
            return
        known = self._hosts.get(peers)
        if not (known and known[1].version == known[0].job.members.version):
            known = self._find_host(peers)
        if known:
            known[0].job.clock.set(now)
            if known[0].hear_merged(known[1], merged):
                return
        for peer, packet in split(ids_in(peers), merged):
            with self.guard():
                self.receive(peer, packet, now, may_control=True)

    def conclude(self, conclusions: Conclusions, now: float) -> None:
        self._now = now
        if run := self.runs.get(conclusions.run):
            run.job.clock.set(now)
            with run.job.decision:
                reporting.conclude(run.job, conclusions)
            with run.job.decision:
                run.stragglers.conclude(conclusions.stragglers)

    def skip(self, peer: bytes, sequence: int) -> bool:
        """Passes over an event that cannot be read. False if it is none of a known sender."""
        if known := self._senders.get(peer):
            known[0].skip(known[1], sequence)
        return known is not None

    def refuse(self, peer: bytes, kind: str, reason: str, *, retry: bool = False) -> None:
        self.refusals[kind] += 1
        self._send(peer, Refused(reason, retry))

    def tick(self, now: float) -> None:
        away, self._now, self._ticked = now - self._ticked, now, now
        for run in list(self.runs.values()):
            job = run.job
            job.clock.set(now)
            job.contact.pace = self.pace
            if away > _DEAF_SECONDS:
                run.note_absence(away - _DEAF_SECONDS)
            if job.phase.is_final and job.now - job.lifecycle.phase_began > ENDED_RUNS_KEPT_SECONDS:
                self._forget(run)
            else:
                with self.guard():
                    run.tick()

    def flush(self) -> list[Action]:
        for run in list(self.runs.values()):
            job = run.job
            job.clock.set(self._now)
            with self.guard():
                run.settle()
            if job.lifecycle.before_silence:
                self._forget(run)
                self._set_aside(job.state, list(job.events))
            else:
                self._actions += run.take_actions()
        actions, self._actions = self._actions, []
        return actions

    def _find_host(self, peers: bytes) -> tuple[Run, HostRanks] | None:
        """None unless they are all live ranks of one run."""
        ids, members, runs = ids_in(peers), [], set()
        for peer in ids:
            run, sender = self._senders.get(peer, (None, None))
            if run is None or not isinstance(sender, Member):
                return None
            runs.add(run)
            members.append(sender)
        run = runs.pop()
        if runs or (host := HostRanks.of(run.job, ids, members)) is None:
            return None
        if len(self._hosts) > len(self._senders):
            self._hosts.clear()  # Most are of some ranks that once happened to speak together.
        self._hosts[peers] = run, host
        return run, host

    def _answer(self, peer: bytes, request: FromOperator, may_control: bool) -> int:
        if isinstance(request, operator.ListJobs):
            jobs = tuple(reporting.summary(run.job) for run in self.runs.values())
            self._send(peer, operator.Jobs(jobs, may_control, self.store))
            return 1 + len(jobs) // 10
        if (run := self.runs.get(request.run)) is None:
            self.refuse(peer, "unknown_run", "the collector has no such job; see `nvres jobs`")
            return 1
        job = run.job
        job.clock.set(self._now)
        if isinstance(request, profiles.Request):
            if may_control:
                run.profiles.answer(peer, request)
            else:
                self.refuse(peer, "view_only", _VIEW_ONLY)
            return 4
        may_read_output = may_control or job.state.ref.shares_logs
        if isinstance(request, logs.Request):
            if may_read_output:
                return run.logs.answer(peer, request)
            self.refuse(peer, "view_only", NOT_SHARED)
            return 4
        if isinstance(request, operator.GetEvents):
            events = (event for event in job.events if event.number > request.after)
            job.send([peer], operator.Events(tuple(events)))
        elif not isinstance(request, operator.RestartRequest):
            asked = run.view_request(peer, request)
            job.actions.append(asked if may_read_output else without_output(asked))
        elif may_control:
            job.send([peer], run.request_restart(request))
        else:
            self.refuse(peer, "view_only", _VIEW_ONLY)
        return 4 + reporting.cost_of(request, len(job.members))

    def _greet(self, peer: bytes, hello: Hello | NodeHello, packet: Packet) -> None:
        run = self._turn_away(peer, hello) or self._find_run(hello, packet)
        if isinstance(run, Refused):
            self.refusals["hello"] += not run.retry
            self._send(peer, run)
            return
        run.job.clock.set(self._now)
        sender, old_peer = run.greet(peer, hello, packet, standalone=self._standalone)
        if sender:
            if self._senders.pop(old_peer or b"", None):
                self._hosts.clear()
            self._senders[peer] = run, sender

    def _turn_away(self, peer: bytes, hello: Hello | NodeHello) -> Refused | None:
        if self._only not in (None, hello.job.key):
            return Refused("the collector at that address is another job's", retry=True)
        if len(self._senders) >= limits.PROCESSES:
            return Refused(f"the collector serves {limits.PROCESSES} processes; start another")
        if isinstance(hello, Hello) and hello.initial_rank >= hello.world_size:
            return Refused("its rank is not below its world size")
        if known := self._senders.get(peer):
            run, sender = known
            was = sender.incarnation if isinstance(sender, Member) else sender.id
            if (run.job.state.ref.key, was) != (hello.job.key, sender_of(hello)):
                return Refused("a connection speaks for one process")
        return None

    def _find_run(self, hello: Hello | NodeHello, packet: Packet) -> Run | Refused:
        self._bring_up_to_date(hello, packet)
        latest = self._latest.get(hello.job.key)
        if run := self.runs.get(hello.run):
            return run if run.job.state.ref.key == hello.job.key else Refused("it is another job's")
        if latest and hello.run and latest.job.state.predecessor == hello.run:
            return latest
        if isinstance(hello, NodeHello) and hello.launcher is None:
            if latest and hello.runs_command and not hello.run and latest.awaits_exec(hello.node):
                return latest
            return Refused("its run is not known here", retry=True)
        if latest and hello.run and not latest.job.phase.is_final:
            return Refused("the job has been started again without this process")
        if hello.run in self._abandoned:
            return Refused("the job was given up for its silence")
        if latest and not hello.run:
            latest.job.clock.set(self._now)
            if isinstance(hello, NodeHello) and latest.job.nodes.launcher:
                return latest
            if isinstance(hello, Hello) and latest.reruns.is_next_attempt(hello):
                return latest
            if (
                isinstance(hello, Hello)
                and (verdict := latest.ranks.judge_newcomer(hello)) != "new run"
            ):
                return latest if verdict == "join" else verdict
            with latest.job.decision:
                latest.protocol.give_up("it was started again")
        return self._begin_run(hello)

    def _bring_up_to_date(self, hello: Hello | NodeHello, packet: Packet) -> None:
        """A hello may show that its run is alive after all, or has got further than was saved."""
        if hello.run in self._abandoned:
            state, events = self._abandoned[hello.run]
            # Spares, which could still be heard, were let go.
            was_let_go = (packet.term, packet.order) >= state.serials.newest
            if state.ref.key == hello.job.key and not (was_let_go or self._has_successor(hello)):
                del self._abandoned[hello.run]
                news = "heard again after it was given up; it carries on"
                self._take_over(state.before_silence(), state.serials.term, events, news)
            return
        run = self.runs.get(hello.run)
        if not (run and run.job.state.ref.key == hello.job.key and run.shows_gap(hello, packet)):
            return
        job, state = run.job, run.job.state
        job.clock.set(self._now)
        if job.nodes.launcher:
            with job.decision:
                run.protocol.give_up("its journal has a gap; it may be training on, unwatched")
        self._forget(run)  # Nobody is sent an order from this state.
        if not job.nodes.launcher:
            news = "its journal has a gap, so its ranks say where it stands"
            self._take_over(state.only_history(job.now), state.serials.term, list(job.events), news)

    def _has_successor(self, hello: Hello | NodeHello) -> bool:
        latest = self._latest.get(hello.job.key)
        state = latest.job.state if latest else None
        return state is not None and (not state.has_ended or state.predecessor == hello.run)

    def _begin_run(self, hello: Hello | NodeHello) -> Run | Refused:
        if hello.run and (isinstance(hello, NodeHello) or hello.launched):
            return Refused(_JOURNAL_LOST)
        if isinstance(hello, Hello) and hello.launched:
            return Refused("its launcher is not known here", retry=True)
        if len(self.runs) >= limits.JOBS:
            ended = (run for run in self.runs.values() if run.job.phase.is_final)
            if (oldest := next(ended, None)) is None:
                return Refused(f"the collector serves {limits.JOBS} jobs; start another")
            self._forget(oldest)
        self._runs_begun += 1
        label = re.sub(r"[^A-Za-z0-9]+", "-", hello.job.name)[:32].strip("-") or "job"
        run = self._add(
            JobState.first(hello, f"{label}-{self._name}-{self._runs_begun}", self._now)
        )
        job, size = run.job, run.job.members.world_size
        with job.decision:
            job.record("job", "picked up while running" if hello.run else "started")
            is_multi_node = job.nodes.launcher and job.nodes.launcher.max_nodes > 1
            if is_multi_node and self.store and self.store.job_key != hello.job.key:
                job.state.timeline.say(_CANNOT_MOVE, job.now)
            if size > self.most_connections and not hello.job.simulated:
                job.record(
                    "job",
                    f"the collector may open only {self.most_connections} connections, too few for "
                    f"{size} ranks; raise the hard limit (ulimit -Hn) where it runs",
                )
        return run

    def _take_over(
        self,
        state: JobState,
        last_term: int,
        events: Sequence[Event],
        news: str,
        journalled: tuple[int, int] | None = None,
    ) -> Job:
        job = self._add(state, self._skew(state, events), journalled).job
        job.events.extend(events)
        with job.decision:
            job.state.serials.outrank(last_term)
            job.record("job", news)
        return job

    def _skew(self, state: JobState, events: Sequence[Event]) -> float:
        """What to add to this collector's time, so that the run's goes on without a jump."""
        if self._epoch.boot and self._epoch.boot == state.epoch.boot:
            return state.epoch.offset - self._epoch.offset
        # Only the wall clock links two hosts or two boots, but time must not go back.
        last = max(state.lifecycle.phase_began, events[-1].time if events else 0)
        return max(0.0, last - self._now)

    def _set_aside(self, state: JobState, events: Sequence[Event]) -> None:
        self._abandoned[state.run] = state, events
        if len(self._abandoned) > limits.JOBS:
            del self._abandoned[next(iter(self._abandoned))]

    def _add(
        self, state: JobState, skew: float = 0, journalled: tuple[int, int] | None = None
    ) -> Run:
        state = replace(state, epoch=Epoch(self._epoch.boot, self._epoch.offset + skew))
        run = Run(Job(state, self._now, skew), journalled, lambda: self.guard())
        self.runs[state.run] = self._latest[state.ref.key] = run
        return run

    def _forget(self, run: Run) -> None:
        state = run.job.state
        self._actions += [*run.take_actions(is_last=True), RunForgotten(state.run)]
        del self.runs[state.run]
        self._hosts.clear()
        if self._latest.get(state.ref.key) is run:
            del self._latest[state.ref.key]
        self._senders = {
            peer: known for peer, known in self._senders.items() if known[0] is not run
        }

    def _send(self, peer: bytes, message: FromCollector) -> None:
        self._actions.append(Send([peer], message))
