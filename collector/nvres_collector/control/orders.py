"""What each rank and each node should be doing, read off the job's state."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TypeVar

from msgspec.structs import replace

from nvres.wire.nodes import NodeOrder, Watch
from nvres.wire.restarts import Order, Roster
from nvres.wire.session import Notice
from nvres_collector.control import last_lines
from nvres_collector.control.launchers import LauncherHandler
from nvres_collector.control.members import Member
from nvres_collector.control.nodes import Node, Role
from nvres_collector.control.protocol import RestartProtocol

_Receiver = TypeVar("_Receiver", Member, Node)
_NOTICE_REPEAT_SECONDS = 1.0


class OrderSender:
    """Sends an order to those for whom a decision has changed it, and to any that lack theirs."""

    def __init__(self, protocol: RestartProtocol, launchers: LauncherHandler) -> None:
        self._job, self._protocol, self._launchers = protocol.job, protocol, launchers
        self._renewed = 0
        self._ranks_share: object = None
        self._nodes_share: object = None
        """What all of their orders were last made from."""
        self._ranks_due = 0
        """The serial at which all ranks' orders last changed."""
        self.told_all_at = -math.inf
        self._singled_out: list[Node | None] = []
        self._notices_sent: tuple[Notice, ...] = ()
        self._repeat_notices_at = 0.0
        self._ranks_behind: dict[int, Member] = {}
        self._nodes_behind: set[str] = set()

    def rank_lacks_order(self, due: int, term: int, serial: int) -> bool:
        """`due` is its `Presence.order_due`, and the rest is the order that it has."""
        return (term, serial) < (self._job.state.serials.term, max(self._ranks_due, due))

    def node_lacks_order(self, due: int, term: int, serial: int) -> bool:
        return (term, serial) < (self._job.state.serials.term, due)

    def repeat_to_rank(self, member: Member) -> None:
        self._ranks_behind[member.incarnation] = member

    def repeat_to_node(self, name: str) -> None:
        self._nodes_behind.add(name)

    def send(self) -> None:
        job, for_all = self._job, self._job.state.serials.for_all
        is_new, unsaid = for_all > self._renewed, job.state.timeline.unsaid
        if unsaid and unsaid[-1] in self._notices_sent and job.now < self._repeat_notices_at:
            unsaid = ()
        if not (is_new or unsaid or self._ranks_behind or self._nodes_behind):
            return
        with job.decision:
            if unsaid:
                self._send_notices()
            if is_new or self._ranks_behind:
                self._order_ranks(is_new)
            if is_new or self._nodes_behind:
                self._order_nodes(is_new)
        if is_new:
            self._renewed = for_all
            for changed in (job.members.changed, job.members.changed_nodes, job.nodes.changed):
                changed.clear()
        self._ranks_behind.clear()
        self._nodes_behind.clear()

    def dismissal(self) -> Order:
        """For a process that has no place in the job."""
        job, cut = self._job, self._protocol.gates.cut_for_replaced()
        term, serial = job.state.serials.newest
        reason = "its place in the job has gone to another process"
        return Order(serial, job.generation, "leave", reason=reason, cut=cut, term=term)

    def _note(self, name: str, value: object) -> bool:
        """Sets an attribute unless the decision is undone. Returns whether the value is new."""
        self._job.log.undo.append((setattr, self, name, old := getattr(self, name)))
        setattr(self, name, value)
        return bool(old != value)

    def _reachable(self, receivers: Iterable[_Receiver]) -> Iterable[_Receiver]:
        """An abandoned job may only be suspended, and must not wake up to an order to stop."""
        job = self._job
        return filter(job.contact.reaches, receivers) if job.lifecycle.before_silence else receivers

    def _order_ranks(self, is_new: bool) -> None:
        job, members, common = self._job, self._job.members, self._common_order()
        # The reason for a stop grows with each rank that fails alike. Any one version will do.
        roster = members.roster.number if members.roster and members.planner is None else None
        shared = replace(common, serial=0, reason=""), job.lifecycle.phase, roster
        if is_new and self._note("_ranks_share", shared):
            self._note("_ranks_due", common.serial)
            self._note("told_all_at", job.now)
            self._send_to_ranks(members, common)
            return
        changed = [m for m in members.changed.values() if members.holds(m)] if is_new else []
        for member in changed:
            job.contact.of(member).order_due = common.serial
        self._send_to_ranks(
            ({member.incarnation: member for member in changed} | self._ranks_behind).values(),
            common,
        )

    def _send_to_ranks(self, members: Iterable[Member], common: Order) -> None:
        job, alike, presence_of = self._job, [], self._job.contact.of
        # In most restarts, every rank that still takes part gets the same order.
        is_plain = common.action != "stop" and (
            common.action != "gather" or job.members.roster_generation != common.generation
        )
        for member in self._reachable(members):
            if member.exited or not (peer := presence_of(member).peer):
                continue
            is_usual = is_plain and member.out is None and member.placement is not None
            own = common if is_usual else self._own_order(member, common)
            if member.out and (cut := self._protocol.gates.cut_for(member)) != common.cut:
                own = replace(own, cut=cut)
            if own is common:
                alike.append(peer)
            else:
                job.send([peer], own)
        if alike:
            job.send(alike, common)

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
        if common.action == "stop" and member.discarded:
            return replace(common, reason=member.why, discarded=True)
        if common.action == "stop":
            # One rank shows the traceback, unless a launcher will.
            if job.nodes.launcher is None and member.initial_rank == job.lifecycle.reporter:
                return replace(common, detail=self._protocol.conclusion().traceback)
        elif member.out in ("lost", "excluded"):
            leave = replace(common, action="leave", reason=member.why, store=None)
            return replace(leave, discarded=member.discarded)
        elif common.action == "run" and member.placement is None:
            return replace(common, action="gather", store=None)
        elif common.action == "gather" and job.members.roster_generation == common.generation:
            return self._assignment(member, common)
        return common

    def _assignment(self, member: Member, common: Order) -> Order:
        members = self._job.members
        roster, rank, planner = members.roster, members.rank_in_roster(member), members.planner
        if roster is None or rank is None or planner not in (None, member.incarnation):
            return common
        placement = members.placement_in_numbering(rank) if planner is None else None
        if placement:
            roster = Roster(roster.number, roster.world_size, roster.active_world_size)
        return replace(common, action="assign", roster=roster, rank=rank, placement=placement)

    def _order_nodes(self, is_new: bool) -> None:
        job, nodes, (term, serial) = self._job, self._job.nodes, self._job.state.serials.newest
        outcome = job.lifecycle.outcome if job.phase.is_final else None
        blank = NodeOrder(serial, grace=job.timeouts.grace, outcome=outcome, term=term)
        port_owner = self._launchers.port_owner()
        first = nodes.first_active() if nodes.notice else None
        names = set(self._nodes_behind)
        if is_new:
            shared = replace(blank, serial=0), job.phase.is_over, nodes.launches
            singled_out = [port_owner, first, nodes.exec_node]
            names |= job.members.changed_nodes | nodes.changed
            names.update(node.id for node in singled_out + self._singled_out if node)
            names.update(nodes.by_id if self._note("_nodes_share", shared) else ())
            self._note("_singled_out", singled_out)
        receivers = [nodes.by_id[name] for name in sorted(names) if name in nodes.by_id]
        for node in receivers:
            job.contact.of(node).order_due = serial
        for node in self._reachable(receivers):
            if peer := job.contact.of(node).peer:
                job.send([peer], self._node_order(node, blank, port_owner, first))

    def _node_order(
        self, node: Node, blank: NodeOrder, port_owner: Node | None, first: Node | None
    ) -> NodeOrder:
        job = self._job
        if node is job.nodes.exec_node:
            order = replace(blank, generation=job.generation, rerun=job.nodes.rerun)
            return replace(order, awaits_ranks=job.phase.launches, notice=job.nodes.notice)
        members = [member for member in job.members.on(node) if not member.exited]
        if blamed := last_lines.blamed(job, members):
            blank = replace(blank, blamed=blamed)
        if node.launcher is None:
            watch = (
                Watch(m.incarnation, m.pid or 0, m.born, m.ending, m.initial_rank) for m in members
            )
            return replace(blank, watch=tuple(watch))
        return replace(
            blank,
            workers=tuple(m.worker for m in members if m.worker and not m.ending),
            ending=tuple(m.incarnation for m in members if m.ending),
            grace=node.launcher.shutdown_timeout if job.phase.is_over else blank.grace,
            offer_port=job.nodes.launches + 1 if node is port_owner else None,
            notice=job.nodes.notice if node is first else self._why_idle(node),
            probe=self._launchers.preflight.probe_for(node),
        )

    def _why_idle(self, node: Node) -> str:
        if node.role == "retired":
            # It stays, because a scheduler may end the whole job when one of its tasks exits.
            return f"this node is out of the job, and stands by until its end: {node.why}"
        is_spare = node.role == "spare" and self._job.nodes.launches
        return "this node stands by as a spare" if is_spare else ""

    def _send_notices(self) -> None:
        """The first launcher prints them, or else `nvres exec`, or else the first rank."""
        job = self._job
        speakers: Iterable[Node | Member]
        if job.nodes.launcher:
            roles: tuple[Role, ...] = ("active", "leaving", "spare", "retired")
            speakers = chain.from_iterable(map(job.nodes.with_role, roles))
        else:
            speakers = chain(filter(None, [job.nodes.exec_node]), self._ranks_in_order())
        peers = (job.contact.of(each).peer for each in speakers if job.contact.reaches(each))
        if peer := next(peers, None):
            self._notices_sent = job.state.timeline.unsaid
            self._repeat_notices_at = job.now + _NOTICE_REPEAT_SECONDS
            for notice in self._notices_sent:
                job.send([peer], notice)

    def _ranks_in_order(self) -> Iterator[Member]:
        """Rank 0 is nearly always the one, and then the others need not be sorted."""
        members = self._job.members
        if (first := members.get(0)) and first.out is None and first.active_rank == 0:
            yield first
        yield from sorted(members.active(), key=lambda member: member.label)
