"""What each rank and each node should be doing, read off the job's state."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from nvres.wire.nodes import NodeOrder, Watch
from nvres.wire.restarts import Order
from nvres.wire.session import Notice
from nvres_collector.control.launchers import LauncherHandler
from nvres_collector.control.members import Member, Node
from nvres_collector.control.protocol import RestartProtocol

_Receiver = TypeVar("_Receiver", Member, Node)
_NOTICE_REPEAT_SECONDS = 1.0


class OrderSender:
    """Sends the newest order to all when a decision renews it, and to any process that lacks it."""

    def __init__(self, protocol: RestartProtocol, launchers: LauncherHandler) -> None:
        self._job, self._protocol, self._launchers = protocol.job, protocol, launchers
        self._sent_to_all = 0
        self._notices_sent: tuple[Notice, ...] = ()
        self._repeat_notices_at = 0.0
        self._ranks_behind: list[Member] = []
        self._nodes_behind: set[str] = set()

    def repeat_to_rank(self, member: Member) -> None:
        self._ranks_behind.append(member)

    def repeat_to_node(self, name: str) -> None:
        self._nodes_behind.add(name)

    def send(self) -> None:
        job, for_all = self._job, self._job.state.serials.for_all
        is_new, unsaid = for_all > self._sent_to_all, job.state.timeline.unsaid
        if unsaid and unsaid[-1] in self._notices_sent and job.now < self._repeat_notices_at:
            unsaid = ()
        if not (is_new or unsaid or self._ranks_behind or self._nodes_behind):
            return
        with job.decision:
            if unsaid:
                self._send_notices()
            if is_new or self._ranks_behind:
                self._send_to_ranks(job.members if is_new else self._ranks_behind)
            if is_new or self._nodes_behind:
                self._send_to_nodes(n for n in job.nodes if is_new or n.id in self._nodes_behind)
        self._sent_to_all = for_all
        self._ranks_behind.clear()
        self._nodes_behind.clear()

    def dismissal(self) -> Order:
        """For a process that has no place in the job."""
        job, cut = self._job, self._protocol.gates.cut_for_replaced()
        term, serial = job.state.serials.newest
        reason = "its place in the job has gone to another process"
        return Order(serial, job.generation, "leave", reason=reason, cut=cut, term=term)

    def _with_peers(self, receivers: Iterable[_Receiver]) -> list[tuple[_Receiver, bytes]]:
        contact = self._job.contact
        # An abandoned job may only be suspended, and must not wake up to an order to stop.
        if self._job.lifecycle.before_silence:
            receivers = filter(contact.reaches, receivers)
        return [(each, peer) for each in receivers if (peer := contact.of(each).peer)]

    def _send_to_ranks(self, members: Iterable[Member]) -> None:
        common, alike, made_for = self._common_order(), [], self._job.members.roster_generation
        # In most restarts, every rank that still takes part gets the same order.
        is_plain = common.action != "stop" and made_for != common.generation
        for member, peer in self._with_peers(member for member in members if not member.exited):
            is_usual = is_plain and member.out is None and member.placement is not None
            own = common if is_usual else self._own_order(member, common)
            if member.out and (cut := self._protocol.gates.cut_for(member)) != common.cut:
                own = replace(own, cut=cut)
            if own is common:
                alike.append(peer)
            else:
                self._job.send([peer], own)
        if alike:
            self._job.send(alike, common)

    def _common_order(self) -> Order:
        job, lifecycle, gates = self._job, self._job.lifecycle, self._protocol.gates
        action, recovery, outcome = job.phase.order, job.restarts.recovery, lifecycle.outcome
        if outcome and (outcome.ok or lifecycle.signalled):
            action = "carry_on"
        return Order(
            job.state.serials.serial,
            lifecycle.generation,
            action,
            call_began=lifecycle.call_began,
            finished=lifecycle.finished_generation,
            store=job.members.store if action == "run" else None,
            save=job.state.requests.pending is not None,
            peer_died=action == "gather" and recovery is not None and recovery.peer_died,
            reason=self._protocol.conclusion().summary if action == "stop" else "",
            cut=gates.cut,
            peer_waits=gates.peer_waits,
            term=job.state.serials.term,
        )

    def _own_order(self, member: Member, common: Order) -> Order:
        job = self._job
        if common.action == "stop":
            # One rank shows the traceback, unless a launcher will.
            if job.nodes.launcher is None and member.initial_rank == job.lifecycle.reporter:
                return replace(common, detail=self._protocol.conclusion().traceback)
        elif member.out in ("lost", "excluded"):
            return replace(common, action="leave", reason=member.why, store=None)
        elif common.action == "run" and member.placement is None:
            return replace(common, action="gather", store=None)
        elif common.action == "gather" and job.members.roster_generation == common.generation:
            rank = job.members.rank_in_roster(member)
            if rank is not None:
                return replace(common, action="assign", roster=job.members.roster, rank=rank)
        return common

    def _send_to_nodes(self, nodes: Iterable[Node]) -> None:
        job, (term, serial) = self._job, self._job.state.serials.newest
        processes: dict[str, list[Member]] = defaultdict(list)
        for member in job.members:
            if not member.exited:
                processes[member.node].append(member)
        outcome = job.lifecycle.outcome if job.phase.is_final else None
        blank = NodeOrder(serial, grace=job.timeouts.grace, outcome=outcome, term=term)
        port_owner = self._launchers.port_owner()
        first = next(iter(job.nodes.with_role("active")), None)
        for node, peer in self._with_peers(nodes):
            members = processes[node.id]
            if node is job.nodes.exec_node:
                order = replace(blank, generation=job.generation, rerun=job.nodes.rerun)
                order = replace(order, awaits_ranks=job.phase.launches, notice=job.nodes.notice)
                job.send([peer], order)
                continue
            if node.launcher is None:
                watch = (Watch(m.incarnation, m.pid or 0, m.born, m.ending) for m in members)
                job.send([peer], replace(blank, watch=tuple(watch)))
                continue
            order = replace(
                blank,
                workers=tuple(m.worker for m in members if m.worker and not m.ending),
                ending=tuple(m.incarnation for m in members if m.ending),
                grace=node.launcher.shutdown_timeout if job.phase.is_over else blank.grace,
                offer_port=job.nodes.launches + 1 if node is port_owner else None,
                notice=job.nodes.notice if node is first else self._why_idle(node),
            )
            job.send([peer], order)

    def _why_idle(self, node: Node) -> str:
        if node.role == "retired":
            # It stays, because a scheduler may end the whole job when one of its tasks exits.
            return f"this node is out of the job, and stands by until its end: {node.why}"
        is_spare = node.role == "spare" and self._job.nodes.launches
        return "this node stands by as a spare" if is_spare else ""

    def _send_notices(self) -> None:
        """The first launcher prints them, or else `nvres exec`, or else the first rank."""
        job = self._job
        speakers: Sequence[Node | Member]
        if job.nodes.launcher:
            launchers = (node for node in job.nodes if node.launcher)
            speakers = sorted(launchers, key=lambda node: (node.role != "active", node.place))
        else:
            ranks = sorted(job.members.active(), key=lambda member: member.label)
            speakers = [job.nodes.exec_node, *ranks] if job.nodes.exec_node else ranks
        peers = (job.contact.of(each).peer for each in speakers if job.contact.reaches(each))
        if peer := next(peers, None):
            self._notices_sent = job.state.timeline.unsaid
            self._repeat_notices_at = job.now + _NOTICE_REPEAT_SECONDS
            for notice in self._notices_sent:
                job.send([peer], notice)
