"""One run of one job. Each message, deadline and step towards the next phase is one decision."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from nvres.wire.codec import Packet
from nvres.wire.logs import Output, OutputLost
from nvres.wire.merged import Merged, MergedPulses
from nvres.wire.nodes import NodeHello, NodePulse
from nvres.wire.operator import GetFrame, GetSnapshot, GetStacks, RestartRequest, Verdict
from nvres.wire.profiles import ProfileReport, TracePart
from nvres.wire.restarts import Hello, Saved
from nvres.wire.session import Ack, NoticeSeen, Welcome
from nvres.wire.telemetry import Pulse, StackWanted
from nvres_collector.control import inquiry, reporting
from nvres_collector.control.deadlines import Deadlines
from nvres_collector.control.hosts import HostHandler, HostRanks
from nvres_collector.control.job import Job, Presence
from nvres_collector.control.launchers import LauncherHandler
from nvres_collector.control.logs import LogRelay
from nvres_collector.control.members import Member
from nvres_collector.control.nodes import Node
from nvres_collector.control.operators import OperatorHandler
from nvres_collector.control.orders import OrderSender
from nvres_collector.control.profiles import ProfileRelay
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.control.ranks import RankHandler
from nvres_collector.control.reruns import RerunHandler
from nvres_collector.control.state import Action, SaveEvent, SaveState, Send
from nvres_collector.control.status import ViewRequest
from nvres_collector.control.stragglers import StragglerHandler

_MOST_SECONDS_IN_FLIGHT = 2.0
_MOST_SECONDS_UNSAVED = 0.1
_MOST_TRIES = 3
"""An event whose decision raises this often is passed over, or it would hold up all later ones."""
_MOST_STEPS = 100
"""In a row. Only a bug takes more, and it must not hang the collector of every job."""
_MOST_TERM = 2**20
"""Only a damaged hello has a higher one, and roster numbers could not hold it."""


class Run:
    def __init__(
        self,
        job: Job,
        journalled: tuple[int, int] | None = None,
        guard: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`journalled` is the term and the serial that the run was recovered at, if it was.

        `guard` keeps a decision that raises from cancelling those after it.
        """
        self.job, self._journalled, self._guard = job, journalled, guard
        self.protocol = RestartProtocol(job)
        self.ranks = RankHandler(self.protocol)
        self._hosts = HostHandler(self.protocol, self.ranks)
        self._launchers = LauncherHandler(self.protocol, self.ranks)
        self.reruns = RerunHandler(self.protocol)
        self._operators = OperatorHandler(self.protocol, self._launchers)
        self.profiles = ProfileRelay(job)
        self.logs = LogRelay(job)
        self.stragglers = StragglerHandler(self.protocol, self._launchers, self._operators)
        self._deadlines = Deadlines(self.protocol, self._launchers)
        self._orders = OrderSender(self.protocol, self._launchers)
        self._greeted: set[int | str] = set()
        self._settled_version = self._saves = 0
        self._inspect_at = self._score_at = self._report_end_at = 0.0
        self._saved_at: float | None = None
        self._reported_hang = self._has_unreported_end = False
        self._reporter = reporting.Reporter(job)

    def shows_gap(self, hello: Hello | NodeHello, packet: Packet) -> bool:
        """Whether a process's first hello shows an order that was given and never journalled.

        That happens on a full disk. To act on such a state would end processes that are healthy.
        """
        if self._journalled is None or sender_of(hello) in self._greeted:
            return False
        return (packet.term, packet.order) > self._journalled

    def awaits_exec(self, id: str) -> bool:
        """Once that has joined and the run has ended, its next hello is for another job."""
        job = self.job
        is_done = job.phase.is_final and job.nodes.exec_node is not None
        return not is_done and any(member.starter == id for member in job.members)

    def greet(
        self, peer: bytes, hello: Hello | NodeHello, packet: Packet, *, standalone: bool
    ) -> tuple[Member | Node | None, bytes | None]:
        """Returns the sender, unless it has no place in the job, and its connection until now."""
        job, serials, old_peer = self.job, self.job.state.serials, None
        serial = serials.serial
        sender: Member | Node | None
        with job.decision:
            # A term that this collector did not give out is that of one whose journal is lost.
            is_own = packet.term == serials.term and sender_of(hello) in self._greeted
            if packet.term < _MOST_TERM and not is_own:
                serials.outrank(packet.term)
            if isinstance(hello, Hello):
                if not hello.run and self.reruns.is_next_attempt(hello):
                    self.reruns.begin_attempt(hello, self._report_status)
                if sender := self.ranks.admit(hello):
                    job.state.versions.note(hello.host, hello.versions)
            else:
                sender = self._launchers.admit(hello)
            welcome = Welcome(job.state.run, job.generation, standalone, job.nodes.checkpoint)
            job.send([peer], welcome)
            if sender is None:
                job.send([peer], self._orders.dismissal())
            elif (presence := job.contact.of(sender)).peer != peer:
                old_peer = presence.peer
                # The sender repeats all that is unacknowledged; a new process counts from 1.
                self._note_seen(sender, min(max(sender.seen, packet.acked), packet.sent))
                job.log.set(presence, None, {"peer": peer, "backlog": packet.sent})
        if sender:
            if serials.serial > serial:  # A rank has joined, which its node has to watch.
                self._orders.repeat_to_node(hello.node)
            presence = job.contact.hear(sender)
            if hello.run:  # What was sent to it before may be lost.
                presence.findings = None
            elif isinstance(sender, Member):
                job.contact.joined_at = job.now
            self._catch_up(sender, presence, packet)
        self._greeted.add(sender_of(hello))
        return sender, old_peer

    def hear(self, sender: Member | Node, packet: Packet) -> None:
        job, presence = self.job, self.job.contact.hear(sender)
        if not packet.sequence:
            self._catch_up(sender, presence, packet, can_wait=True)
        elif packet.sequence != sender.seen + 1:
            with job.decision:
                self._note_seen(sender, max(sender.seen, packet.acked))
            if packet.sequence != sender.seen + 1:
                return  # It is a repeat, or overtook another. Its sender keeps trying.
        if type(body := packet.body) is Pulse and type(sender) is Member:
            is_routine = self.ranks.note_pulse(sender, presence, body)
            if is_routine and not packet.sequence:
                return
        elif type(sender) is Node:
            presence.order = max(presence.order, (packet.term, packet.order))
            if type(body) is NodePulse and not packet.sequence:
                return
        try:
            with job.decision:
                self._decide(sender, presence, packet)
        except Exception:
            self._note_failure(sender, presence, packet)
            raise

    def hear_merged(self, host: HostRanks, merged: Merged) -> bool:
        """False if each rank's part has to be heard by itself."""
        self.job.contact.hear_all(host.members, host.presences)
        if not isinstance(merged, MergedPulses):
            with self._guard():
                return self._hosts.take_events(host, merged)
            return False  # Each part then shows whether it is the one that raises.
        if host.ranks:
            self._catch_up_host(host, merged)
            self._hosts.note_pulses(host, merged)
        return bool(host.ranks)

    def skip(self, sender: Member | Node, sequence: int) -> None:
        if sequence == sender.seen + 1:
            with self.job.decision:
                self._note_seen(sender, sequence)

    def request_restart(self, request: RestartRequest) -> Verdict:
        with self.job.decision:
            return self._operators.request_restart(request)

    def view_request(self, peer: bytes, request: GetSnapshot | GetFrame | GetStacks) -> ViewRequest:
        job = self.job
        if isinstance(request, GetStacks) and request.refresh:
            asked = (
                m for m in job.members.live() if request.initial_rank in (None, m.initial_rank)
            )
            self._ask_for_stacks(asked)
        return self._reporter.view_request(peer, request, is_busy=self._restart_in_flight())

    def note_absence(self, seconds: float) -> None:
        """The collector has heard nothing for too long, by so much.

        A large job's own inspection may take that long. If it started the timers again each time,
        no hang would ever be due. It is enough then to read what has come before the next one.
        """
        job = self.job
        if seconds > job.contact.inspection_seconds:
            job.clock.restart_timers()
        else:
            self._inspect_at = job.now + job.contact.inspection_seconds

    def tick(self) -> None:
        job = self.job
        self.protocol.gates.note_endings()
        self.profiles.tick()
        if job.phase.is_final:
            return
        is_due = job.now >= self._inspect_at and not self._restart_in_flight()
        if is_due:
            self._inspect_at = job.now + max(0.2, job.contact.inspection_seconds)
            self._inspect()
        is_scored = job.now >= self._score_at and not job.phase.at_barrier
        if (is_scored or self._reported_hang != bool(job.hang)) and not self._restart_in_flight():
            self._score_at = job.now + self._reporter.scoring_seconds
            self._reported_hang = bool(job.hang)
            job.actions.append(self._reporter.status())
        if not job.phase.runs_function or job.state.requests.pending:
            self._step()  # It may be waiting for a time to pass.

    def settle(self) -> None:
        """Moves the job on as far as what is known allows, and sends the orders for that."""
        job, gates = self.job, self.protocol.gates
        if self._settled_version != job.log.version:
            with self._guard():
                self._step_until_settled()
        if gates.closing is not None:
            with self._guard(), job.decision:
                gates.advance()
        self._orders.send()

    def take_actions(self, *, is_last: bool = False) -> list[Action]:
        """Changes are saved before anything is sent. Until then they may wait a little."""
        job = self.job
        actions = job.actions.copy()
        job.actions.clear()
        if save := self._take_save(actions, is_last=is_last):
            actions.append(save)
            self._has_unreported_end = job.phase.is_final
        # Each rank's exit may come after the end, and a status takes time for each rank.
        if self._has_unreported_end and (is_last or job.now >= self._report_end_at):
            self._has_unreported_end = False
            self._report_end_at = job.now + max(0.2, job.contact.inspection_seconds)
            with self._guard():
                actions.append(self._reporter.status())
        return actions

    def _take_save(self, actions: list[Action], *, is_last: bool) -> SaveState | None:
        job = self.job
        if self._saved_at is None:
            save = SaveState(job.state)
        elif job.log.unsaved and (
            is_last
            or job.must_save
            or job.now - self._saved_at >= _MOST_SECONDS_UNSAVED
            or any(type(action) in (Send, SaveEvent) for action in actions)
        ):
            save = SaveState(job.state, job.log.unsaved, self._saves)
        else:
            return None
        self._saved_at, job.log.unsaved, job.must_save = job.now, [], False
        self._saves += 1
        return save

    def _decide(self, sender: Member | Node, presence: Presence, packet: Packet) -> None:
        job, body = self.job, packet.body
        if packet.sequence:
            self._note_seen(sender, packet.sequence)
        if isinstance(body, NoticeSeen):
            job.state.timeline.note_said(body.notice)
        elif isinstance(body, Output):
            self.logs.hear(body)
        elif isinstance(body, OutputLost):
            self.logs.note_loss(sender.host, body)
        elif sender is job.nodes.exec_node:
            self.reruns.hear(body)
        elif isinstance(sender, Node):
            self._launchers.hear(sender, body)
        elif isinstance(body, ProfileReport | TracePart):
            self.profiles.hear(sender, body)
        elif isinstance(body, Saved):
            self._operators.on_saved(presence, body)
        else:
            self.ranks.hear(sender, presence, body)

    def _step_until_settled(self) -> None:
        job = self.job
        for _ in range(_MOST_STEPS):
            self._settled_version = job.log.version
            self._step()
            if self._settled_version == job.log.version:
                return
        self._settled_version = job.log.version
        raise RuntimeError(f"the job does not settle while it is {job.lifecycle.phase}")

    def _step(self) -> None:
        """Looks for the event that the phase is waiting for."""
        job, protocol, launchers = self.job, self.protocol, self._launchers
        can, is_launched = job.lifecycle.can, job.nodes.launcher is not None
        with job.decision:
            job.restarts.merge_blame()
            if not job.phase.in_wrapper:
                protocol.inquire()
            self.stragglers.recall_if_needed()
            if can("all_gone") and protocol.all_are_gone():
                protocol.end()
            elif can("workers_started") and is_launched:
                launchers.launch(self._report_status)
            elif can("workers_started"):
                self.reruns.launch()
            elif can("all_ready"):
                if not is_launched or launchers.fill_gaps():
                    protocol.gather()
            elif job.phase.trains:
                if is_launched:
                    launchers.grow()
                if can("all_returned"):
                    protocol.finish_if_all_returned()
                    protocol.restart_if_ranks_wait()
            if job.state.requests.pending and job.phase.trains and self._operators.is_saved():
                if self.stragglers.awaits_checkpoint:
                    self.stragglers.evict_after_checkpoint()
                else:
                    self._operators.restart_after_checkpoint()

    def _inspect(self) -> None:
        job = self.job
        for check in self._deadlines.checks():
            with self._guard(), job.decision:
                check()
        if job.phase.trains:
            with self._guard(), job.decision:
                self.protocol.note_first_steps()

    def _catch_up(
        self, sender: Member | Node, presence: Presence, packet: Packet, *, can_wait: bool = False
    ) -> None:
        job, orders, pace = self.job, self._orders, self.job.contact.pace
        needs_ack = packet.sent > packet.acked or presence.pace != pace
        lacks = orders.node_lacks_order if type(sender) is Node else orders.rank_lacks_order
        is_behind = lacks(presence.order_due, packet.term, packet.order)
        if not (needs_ack or is_behind) or (can_wait and self._restart_in_flight()):
            return
        if needs_ack and presence.peer:
            presence.pace = pace
            job.send([presence.peer], Ack(sender.seen, pace))
        if is_behind and isinstance(sender, Node):
            self._orders.repeat_to_node(sender.id)
        elif is_behind and isinstance(sender, Member):
            self._orders.repeat_to_rank(sender)
            presence.findings = None

    def _catch_up_host(self, host: HostRanks, merged: MergedPulses) -> None:
        """A rank passes over what it has already, so all get what any of them lacks."""
        job, pace, due = self.job, self.job.contact.pace, 0
        needs_ack = merged.wants_ack
        for presence in host.presences:
            needs_ack |= presence.pace != pace
            if presence.order_due > due:
                due = presence.order_due
        is_behind = self._orders.rank_lacks_order(due, merged.term, merged.order)
        if not (needs_ack or is_behind) or self._restart_in_flight():
            return
        # While the collector is behind, each old pulse would call for the same answer again.
        first, patience = host.presences[0], job.contact.inspection_seconds
        told_at = max(self._orders.told_all_at, first.repeated_at)
        is_behind &= job.now - told_at >= patience * max(1, pace)
        needs_ack &= job.now - first.acked_at >= patience
        first.acked_at = job.now if needs_ack else first.acked_at
        first.repeated_at = job.now if is_behind else first.repeated_at
        by_seen: dict[int, list[bytes]] = {}
        for peer, member, presence in zip(host.peers, host.members, host.presences, strict=True):
            if needs_ack:
                presence.pace = pace
                by_seen.setdefault(member.seen, []).append(peer)
            if is_behind:
                self._orders.repeat_to_rank(member)
                presence.findings = None
        for seen, peers in by_seen.items():
            job.send(peers, Ack(seen, pace))

    def _note_seen(self, sender: Member | Node, seen: int) -> None:
        if isinstance(sender, Member):
            self.job.members.note_seen(sender, seen)
        else:
            self.job.nodes.note_seen(sender, seen)

    def _note_failure(self, sender: Member | Node, presence: Presence, packet: Packet) -> None:
        """An event that was not taken is not acknowledged either, so it comes again."""
        if not packet.sequence:
            return
        sequence, tries = presence.failed
        tries = tries + 1 if sequence == packet.sequence else 1
        presence.failed = packet.sequence, tries
        if tries >= _MOST_TRIES:
            with self.job.decision:
                self._note_seen(sender, packet.sequence)
                what = f"a {type(packet.body).__name__} message from {sender.host}"
                self.job.record("job", f"passed over {what}, which ran into a bug in nvres")

    def _restart_in_flight(self) -> bool:
        """While a large job's orders and answers are on their way, all else can wait."""
        job = self.job
        if (rate := job.phase.ranks_per_second) is None:
            return False
        most = max(_MOST_SECONDS_IN_FLIGHT, job.contact.inspection_seconds)
        ordered_at = max(job.lifecycle.phase_began, job.members.assigned_at)
        return job.now - ordered_at < min(most, len(job.members) / rate)

    def _report_status(self) -> None:
        self.job.actions.append(self._reporter.status())

    def _ask_for_stacks(self, members: Iterable[Member]) -> None:
        job, asked = self.job, list(members)
        for presence in map(job.contact.of, asked):
            presence.stack_asked, presence.stack = job.now, None
        heard = [member for member in asked if job.contact.reaches(member)]
        if job.hang:
            inquiry.ask(job, asked, again_after=0)
        else:
            job.send(job.contact.peers(heard), StackWanted())
            inquiry.ask(job, (m for m in asked if not job.contact.reaches(m)), again_after=0)


def sender_of(hello: Hello | NodeHello) -> int | str:
    return hello.incarnation if isinstance(hello, Hello) else hello.node
