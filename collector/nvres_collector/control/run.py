"""One run of one job: hands each message to the part that understands it, and keeps the beat."""

from collections.abc import Iterable

from nvres.wire.codec import Packet
from nvres.wire.nodes import Exited, Leaving, PortOffer
from nvres.wire.operator import GetStacks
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
from nvres.wire.session import Ack, Findings, Notice
from nvres.wire.straggler import DetectorScores, DetectorSummary
from nvres.wire.telemetry import Health, Pulse, Stack, StackWanted
from nvres_collector.control import (
    deadlines,
    findings,
    gates,
    launchers,
    lost_steps,
    nodes,
    orders,
    ranks,
    restarts,
)
from nvres_collector.control.actions import SaveSnapshot, SaveState, Send
from nvres_collector.control.detector import DetectorRounds
from nvres_collector.control.job import Job, Presence
from nvres_collector.control.settle import settle
from nvres_collector.control.state import Member, Node
from nvres_collector.views import Board

_RANKS_INSPECTED_PER_SECOND = 4_000
_RANKS_SCORED_PER_SECOND = 8_000
_RANKS_PICTURED_PER_SECOND = 400
_RANKS_REACHED_PER_SECOND = {"gathering": 1_000, "running": 8_000}
_MOST_SECONDS_IN_FLIGHT = 2.0
_NEED_NO_SAVE = frozenset((RankStatus, Capabilities, Health, Fault, GateClosed))
"""What is acknowledged must be journalled. These are said again, or see to it."""


class Run:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.board = Board(job)
        self._rounds, self._rounds_generation = DetectorRounds(), job.state.generation
        self._behind: list[Member] = []
        self._inspect_at = self._score_at = self._picture_at = 0.0
        self._observed_serial = 0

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

    def ask_for_stacks(self, request: GetStacks) -> None:
        members = (m for m in self.job.live() if request.initial_rank in (None, m.initial_rank))
        self._ask_for_stacks(members, forget=True)

    def tick(self) -> None:
        job, state = self.job, self.job.state
        gates.note_endings(job)
        if state.phase == "ended":
            return
        size = len(state.members)
        job.unsettled |= state.phase != "running" or state.pending is not None
        restarting = state.phase == "gathering"
        if self._restart_in_flight():
            return
        if job.now >= self._inspect_at:
            self._inspect_at = job.now + max(0.2, size / _RANKS_INSPECTED_PER_SECOND)
            self._inspect()
        if job.now >= self._score_at and not restarting:
            self._score_at = job.now + max(1.0, size / _RANKS_SCORED_PER_SECOND)
            self._score()
        elif self._observed_serial != state.serial:
            self._observe()
        if job.now >= self._picture_at and not restarting:
            self._picture_at = job.now + max(1.0, size / _RANKS_PICTURED_PER_SECOND)
            job.actions.append(SaveSnapshot(self.board.snapshot()))
        self._send_scores(self._rounds.tick(job.findings, job.now))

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
                self._score(final=True)
                job.actions.append(SaveSnapshot(self.board.snapshot()))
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
                presence.stack = body.text
            case DetectorSummary() if body.generation == job.state.generation:
                self._summarize(member, body)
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
        if job.hang or was_hung:
            self._refresh_findings()

    def _score(self, *, final: bool = False) -> None:
        job = self.job
        gpus = {m.label: gpu for m in job.active() if (gpu := job.presence(m).gpu)}
        job.scores = job.scorer.evaluate(gpus, final=final)
        self._refresh_findings()
        self._observe()

    def _refresh_findings(self) -> None:
        job = self.job
        if findings.refresh(job):
            peers = self._peers(member for member in job.live() if member.active_rank == 0)
            job.actions.append(Send(peers, Findings(job.findings)))

    def _observe(self) -> None:
        self._observed_serial = self.job.state.serial
        self.board.observe()

    def _ask_for_stacks(self, members: Iterable[Member], *, forget: bool) -> None:
        asked = list(members)
        for presence in map(self.job.presence, asked):
            presence.stack_asked = self.job.now
            if forget:
                presence.stack = None
        self.job.actions.append(Send(self._peers(asked), StackWanted()))

    def _summarize(self, member: Member, summary: DetectorSummary) -> None:
        job, state = self.job, self.job.state
        if (rank := member.active_rank) is None:
            return
        if self._rounds_generation != state.generation:
            self._rounds, self._rounds_generation = DetectorRounds(), state.generation
        self._send_scores(self._rounds.add(rank, summary, state.active_world_size, job.now))

    def _send_scores(self, answers: list[tuple[list[int], DetectorScores]]) -> None:
        by_rank = {member.active_rank: member for member in self.job.live()} if answers else {}
        for receivers, scores in answers:
            members = (by_rank[rank] for rank in receivers if rank in by_rank)
            self.job.actions.append(Send(self._peers(members), scores))

    def _peers(self, members: Iterable[Member]) -> list[bytes]:
        return [peer for member in members if (peer := self.job.presence(member).peer)]
