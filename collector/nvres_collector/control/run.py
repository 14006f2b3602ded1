"""One run of one job: hands each message to the part that understands it, and keeps the beat."""

from collections.abc import Iterable

from nvres.wire.codec import Packet
from nvres.wire.nodes import Exited, Leaving, PortOffer
from nvres.wire.operator import GetFrame, GetSnapshot, GetStacks
from nvres.wire.restarts import (
    Capabilities,
    Fault,
    GateClosed,
    Goodbye,
    LastCheckpoint,
    RankStatus,
    Resumed,
    Saved,
)
from nvres.wire.session import Ack, Notice
from nvres.wire.straggler import DetectorSummary
from nvres.wire.telemetry import Health, Pulse, Stack, StackWanted
from nvres_collector.control import (
    deadlines,
    gates,
    launchers,
    lost_steps,
    nodes,
    orders,
    ranks,
    reporting,
    restarts,
)
from nvres_collector.control.actions import SaveState, Send
from nvres_collector.control.job import Job, Presence
from nvres_collector.control.settle import settle
from nvres_collector.control.state import Member, Node
from nvres_collector.control.status import DetectorRequest, JobStatus, ViewRequest

_RANKS_INSPECTED_PER_SECOND = 4_000
_RANKS_SCORED_PER_SECOND = 8_000
_FRAME_FRESH_SECONDS = 1.5
_RANKS_REACHED_PER_SECOND = {"gathering": 1_000, "running": 8_000}
_MOST_SECONDS_IN_FLIGHT = 2.0
_NEED_NO_SAVE = frozenset((RankStatus, Capabilities, Health, Fault, GateClosed))
"""What is acknowledged must be journalled. These are said again, or see to it."""


class Run:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._behind: list[Member] = []
        self._inspect_at = self._score_at = 0.0
        self._reported_hang = False
        self._latest: tuple[object, JobStatus] | None = None
        """The last status and the version that it was of. Viewers share it while it is fresh."""

    def hear(self, sender: Member | Node, packet: Packet) -> None:
        job, body = self.job, packet.body
        presence = job.presence(sender)
        job.hear(presence)
        if packet.sequence:
            sender.seen = max(sender.seen, packet.acked)
            if packet.sequence != sender.seen + 1:
                return  # A repeat, or one that overtook another. Its sender keeps trying.
            sender.seen += 1
            job.changed |= type(body) not in _NEED_NO_SAVE
        elif (
            packet.order < job.state.serial
            or packet.sent > packet.acked
            or presence.pace != job.pace
        ) and not self._restart_in_flight():
            self.catch_up(sender, presence, packet)
        if isinstance(sender, Member):
            self._hear_rank(sender, presence, body)
        else:
            presence.order = max(presence.order, packet.order)
            self._hear_node(sender, body)

    def catch_up(self, sender: Member | Node, presence: Presence, packet: Packet) -> None:
        job = self.job
        if presence.peer and (packet.sent > packet.acked or presence.pace != job.pace):
            presence.pace = job.pace
            job.actions.append(Send([presence.peer], Ack(sender.seen, job.pace)))
        if packet.order < job.state.serial:
            if isinstance(sender, Node):
                job.nodes_to_tell.add(sender.id)
            else:
                self._behind.append(sender)

    def view_request(self, peer: bytes, request: GetSnapshot | GetFrame | GetStacks) -> ViewRequest:
        job = self.job
        if isinstance(request, GetStacks) and request.refresh:
            members = (m for m in job.live() if request.initial_rank in (None, m.initial_rank))
            self._ask_for_stacks(members, forget=True)
        if not isinstance(request, GetFrame):
            return ViewRequest(peer, request, self._status())
        version, status = self._latest or (None, self._status())
        if version != self._version() or job.now - status.time > _FRAME_FRESH_SECONDS:
            status = self._status()
        refusals = reporting.refusals(job, request.wanted) if request.wanted.refusals else None
        return ViewRequest(peer, request, status, refusals)

    def tick(self) -> None:
        job, state = self.job, self.job.state
        gates.note_endings(job)
        if state.phase == "ended":
            return
        size = len(state.members)
        job.unsettled |= state.phase != "running" or state.pending is not None
        if self._restart_in_flight():
            return
        if job.now >= self._inspect_at:
            self._inspect_at = job.now + max(0.2, size / _RANKS_INSPECTED_PER_SECOND)
            self._inspect()
        is_due = job.now >= self._score_at and state.phase != "gathering"
        if (is_due or self._reported_hang != bool(job.hang)) and not self._restart_in_flight():
            self._score_at = job.now + max(1.0, size / _RANKS_SCORED_PER_SECOND)
            self._reported_hang = bool(job.hang)
            job.actions.append(self._status())

    def flush(self) -> None:
        """Draw the consequences of what was heard, and say them."""
        job, state = self.job, self.job.state
        settle(job)
        gates.advance(job)
        if state.unsaid:
            self._send_notices()
        if job.changed:
            job.actions.append(SaveState(state))
            if state.phase == "ended":
                job.actions.append(self._status())
        if job.reordered or self._behind:
            orders.send_to_ranks(job, state.members.values() if job.reordered else self._behind)
        if job.reordered or job.nodes_to_tell:
            told = [n for n in state.nodes.values() if job.reordered or n.id in job.nodes_to_tell]
            nodes.send_to_nodes(job, filter(job.reachable, told) if state.abandoned else told)
        job.changed = job.reordered = False
        job.nodes_to_tell.clear()
        self._behind.clear()

    def _restart_in_flight(self) -> bool:
        """While a large job's orders and answers are on their way, all else can wait."""
        state = self.job.state
        if (rate := _RANKS_REACHED_PER_SECOND.get(state.phase)) is None:
            return False
        seconds = min(_MOST_SECONDS_IN_FLIGHT, len(state.members) / rate)
        return self.job.now - state.phase_began < seconds

    def _hear_rank(self, member: Member, presence: Presence, body: object) -> None:
        job = self.job
        match body:
            case Pulse():
                ranks.on_pulse(job, member, presence, body)
                lost_steps.on_steps(job, member, body.steps)
            case RankStatus():
                ranks.on_standing(job, member, body)
                lost_steps.on_steps(job, member, body.steps, is_last=True)
            case Fault():
                ranks.on_fault(job, member, body)
            case GateClosed():
                ranks.on_gate_closed(job, member, body)
            case Health():
                ranks.on_health(job, member, body)
            case Goodbye():
                ranks.on_goodbye(job, member, body)
            case Stack():
                presence.stack, self._latest = body.text, None
            case DetectorSummary() if body.generation == job.state.generation:
                if presence.peer and (rank := member.active_rank) is not None:
                    run, size = job.state.run, job.state.active_world_size
                    job.actions.append(DetectorRequest(run, presence.peer, rank, size, body))
            case _:
                self._hear_of_checkpoints(member, presence, body)

    def _hear_of_checkpoints(self, member: Member, presence: Presence, body: object) -> None:
        job, state = self.job, self.job.state
        match body:
            case Capabilities():
                member.traits = body
                if body.reports_resume:
                    lost_steps.expect_reports(job)
            case Resumed():
                lost_steps.on_resumed(job, body)
            case LastCheckpoint():
                state.checkpoint = body.path
            case Saved() if body.generation == state.generation and state.pending:
                presence.saved = job.unsettled = True
                job.first_saved_at = job.first_saved_at or job.now
                if body.problem and state.stretch:
                    state.stretch.unsaved = body.problem

    def _hear_node(self, node: Node, body: object) -> None:
        job = self.job
        match body:
            case Exited():
                nodes.on_exited(job, node, body)
            case PortOffer():
                launchers.take_port(job, node, body)
            case Leaving():
                launchers.leave(job, node, body)

    def _send_notices(self) -> None:
        job, state = self.job, self.job.state
        speakers: list[Node] | list[Member]
        if state.launcher:
            speakers = sorted(
                (node for node in state.nodes.values() if node.launcher),
                key=lambda node: (node.role != "active", node.place),
            )
        else:
            speakers = sorted(job.active(), key=lambda member: member.label)
        peers = (job.presence(speaker).peer for speaker in speakers if job.reachable(speaker))
        if peer := next(peers, None):
            job.actions += [Send([peer], Notice(text)) for text in state.unsaid]
            state.unsaid, job.changed = [], True

    def _inspect(self) -> None:
        job = self.job
        was_hung = job.hang is not None
        deadlines.enforce(job)
        if job.state.launcher and not job.state.abandoned:
            launchers.enforce_deadlines(job)
        if job.state.phase in ("open", "running"):
            restarts.note_first_steps(job)
        if job.hang and not was_hung:
            self._ask_for_stacks(job.live(), forget=False)

    def _status(self) -> JobStatus:
        self._latest = self._version(), reporting.status(self.job)
        return self._latest[1]

    def _version(self) -> object:
        state = self.job.state
        return state.serial, state.events, lost_steps.is_pending(state)

    def _ask_for_stacks(self, members: Iterable[Member], *, forget: bool) -> None:
        asked = list(members)
        for presence in map(self.job.presence, asked):
            presence.stack_asked = self.job.now
            if forget:
                presence.stack = None
        self.job.actions.append(Send(self._peers(asked), StackWanted()))

    def _peers(self, members: Iterable[Member]) -> list[bytes]:
        return [peer for member in members if (peer := self.job.presence(member).peer)]
