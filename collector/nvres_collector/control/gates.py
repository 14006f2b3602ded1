"""The abort in two phases: no GPU's communicator is cut until every rank has closed its gate.

A cut ends the peers' collectives with garbage and no error. Behind a closed gate, a rank begins
no update, `atomic()` block or checkpoint, so the garbage reaches nothing that lasts.
"""

from msgspec import field

from nvres.wire.restarts import GateClosed
from nvres_collector.control.changes import Part
from nvres_collector.control.job import Job
from nvres_collector.control.members import Member
from nvres_collector.control.nodes import Node

_USUAL_SECONDS = 0.5
"""A gate that is open for longer is most likely held by a save."""


class Gates(Part, frozen=True):
    """It is not journalled, because ranks tell a new collector of their gates again."""

    job: Job
    closing: int | None = None
    """The generation on which some ranks have closed their gates, and wait for the others to."""
    closing_since: float = 0
    is_slow: bool = False
    cut: int | None = None
    """The last generation of which all gates are closed."""
    cut_at: float = 0
    deserted_in: int | None = None
    """The restart, by its generation, that waits for an `atomic()` block which a rank has left."""
    _maybe_open: list[Member] = field(default_factory=list)

    @property
    def peer_waits(self) -> bool:
        job = self.job
        return self.is_slow or (self.deserted_in == job.generation and job.phase.at_barrier)

    def on_closed(self, member: Member, closed: GateClosed) -> None:
        self.job.contact.of(member).closed = closed
        known = self.cut if self.closing is None else self.closing
        if _leaves_as_spare(member):
            self.job.members.renew_order(member)
        elif known is None or closed.generation > known:
            self._change(closing=closed.generation, closing_since=self.job.now, is_slow=False)

    def advance(self) -> None:
        job, generation = self.job, self.closing
        if generation is None:
            return
        if not self._may_have_unknown_ranks() and not job.members.is_any(
            lambda member: self.is_open(member, generation), self._maybe_open
        ):
            self._change_orders(cut=generation, cut_at=job.now, closing=None, is_slow=False)
            self._note_step(generation)
        elif job.now - self.closing_since >= _USUAL_SECONDS:
            self._change_orders(is_slow=True)

    def note_deserted_save(self) -> None:
        """A rank that was left out may be gone before any word of its gate has arrived."""
        job, generation = self.job, self.job.generation - 1
        if self.closing is not None or self.cut == generation or self.peer_waits:
            return
        if any(job.contact.of(member).atomic for member in job.members.live()) and any(
            m.active_rank is not None and not self.is_open(m, generation) for m in job.members
        ):
            self._change_orders(deserted_in=job.generation)

    def note_endings(self) -> None:
        """A process's time to die runs from when its node has the order to end it."""
        job = self.job
        is_awaited = self.closing is not None or job.restarts.under_way
        for member in job.members.that_are("ending") if is_awaited else ():
            presence, node = job.contact.of(member), job.nodes.by_id.get(member.node)
            if presence.ending_at is None and node and self._has_its_order(node):
                presence.ending_at = job.now

    def _has_its_order(self, node: Node) -> bool:
        job, presence = self.job, self.job.contact.of(node)
        return presence.order >= (job.state.serials.term, presence.order_due)

    def is_open(self, member: Member, generation: int) -> bool:
        """Whether it may yet keep something of that generation. Deadlines end a rank that lags."""
        status, presence = member.status, self.job.contact.of(member)
        if member.exited or status.stage == "left" or status.generation > generation:
            return False
        # A rank that is out runs no generation after its own.
        last = status.generation if member.out and presence.status_is_current else generation
        if presence.closed and presence.closed.generation >= last:
            return False
        has_finished = status.policy is not None and status.generation == generation
        if status.stage in ("ready", "running"):
            if member.out is None:
                return True
        elif presence.status_is_current or member.pid is None or has_finished:
            return False
        # With the journal lost it may be in the function, so the barrier must give it up first.
        is_awaited = (
            member.out is None and self.job.state.predecessor and self.job.restarts.under_way
        )
        if is_awaited or self.job.contact.reaches(member):
            return True
        return not (self._is_killed(member) or self._is_cut_off(member))

    def awaits_cut(self, member: Member) -> bool:
        """Whether it is heard, and waits at its closed gate. That is no fault of its own."""
        contact, cut = self.job.contact, self.cut_for(member)
        closed = contact.of(member).closed
        is_waiting = closed is not None and (cut is None or closed.generation > cut)
        return is_waiting and contact.reaches(member)

    def has_missed_cut(self, member: Member) -> bool:
        """It was first heard after the cut of a generation that it runs, so it may hold garbage."""
        status = member.status
        was_cut = self.cut is not None and status.generation <= self.cut
        return was_cut and status.stage == "running" and member.started > self.cut_at

    def cut_for(self, member: Member) -> int | None:
        """A spare shares no communicator, and the job does not restart when one leaves."""
        if _leaves_as_spare(member) and (closed := self.job.contact.of(member).closed):
            return closed.generation
        return self.cut

    def cut_for_replaced(self) -> int | None:
        """For a process whose place has gone to another, and whose own word no longer arrives."""
        job = self.job
        return job.generation - 1 if job.phase.trains and job.generation > 0 else self.cut

    def _may_have_unknown_ranks(self) -> bool:
        """With the journal lost, a rank is known only once it has said hello again."""
        job, state = self.job, self.job.state
        is_short = bool(state.predecessor) and len(job.members) < job.members.first_world_size
        return is_short and job.clock.since(state.started) < job.timeouts.heartbeat

    def _is_killed(self, member: Member) -> bool:
        """KILL has been sent by now, though a process that is stuck in a driver does not exit."""
        job, launcher, grace = self.job, self.job.nodes.launcher, self.job.timeouts.grace
        node = job.nodes.by_id.get(member.node)
        is_shutting_down = job.phase.is_over or (node is not None and node.role == "leaving")
        allowed = launcher.shutdown_timeout if launcher and is_shutting_down else grace
        began = job.contact.of(member).ending_at
        return began is not None and job.now - began >= allowed + grace

    def _is_cut_off(self, member: Member) -> bool:
        """The one case in which a gate is given up while it may be open."""
        job, contact = self.job, self.job.contact
        silence = min(map(contact.silence, (member, job.nodes.by_id.get(member.node, member))))
        return silence >= job.timeouts.heartbeat and not contact.all_are_silent

    def _note_step(self, generation: int) -> None:
        """Gates count the steps that a GPU has completed, and pulses those that were queued."""
        job, recovery = self.job, self.job.restarts.recovery
        closed = (job.contact.of(member).closed for member in job.members)
        steps = [c.step for c in closed if c and c.generation == generation and c.step is not None]
        if steps and recovery and recovery.record.generation == generation + 1:
            job.restarts.amend(step=max(steps))


def _leaves_as_spare(member: Member) -> bool:
    placement = member.status.placement
    return member.out is not None and placement is not None and placement.active_rank is None
