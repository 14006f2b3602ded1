"""--evict-stragglers: replaces slow nodes with spares when that pays, and checks that it helped.

Nobody knows how long a host will stay slow. Waiting until it has cost as much as a restart never
loses more than twice what knowing would have.
"""

from functools import partial

from nvres.wire.operator import RestartRequest
from nvres.wire.text import counted, duration, name_ranks, plain
from nvres.wire.views import HostVerdict
from nvres_collector.control.eviction_terms import (
    NO_SPARE,
    NOT_SAVED,
    eviction_terms,
    has_usable_checkpoint,
    is_on,
    is_trainer,
    profiled_ranks,
    saves_first,
)
from nvres_collector.control.evictions import ASKED_BY, Eviction
from nvres_collector.control.launchers import LauncherHandler
from nvres_collector.control.members import Member
from nvres_collector.control.nodes import Node
from nvres_collector.control.operators import OperatorHandler, why_not_restartable
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.control.restarts import Trouble
from nvres_collector.control.status import SlowHosts, Stragglers

_ENOUGH_OF_THE_GAIN = 0.5
"""An eviction has helped if it wins this share of what was expected."""
_SECONDS_BETWEEN_REQUESTS = 60.0
"""A host that comes and goes must not have the job save again and again."""
_NO_SPARE_FITS = "too few spare nodes have as many workers, and the same --role"


class StragglerHandler:
    def __init__(
        self, protocol: RestartProtocol, launchers: LauncherHandler, operators: OperatorHandler
    ) -> None:
        self._job, self._protocol = protocol.job, protocol
        self._launchers, self._operators = launchers, operators
        self._evictions = protocol.job.state.evictions
        self._maybe_awaited: list[Member] = []

    @property
    def awaits_checkpoint(self) -> bool:
        pending = self._job.state.requests.pending
        return bool(pending and pending.asked_by == ASKED_BY and self._evictions.planned)

    def conclude(self, found: Stragglers | None) -> None:
        job, evictions = self._job, self._evictions
        if not (is_on(job) and job.phase.trains) or job.restarts.recovery:
            return
        if evictions.untried and job.contact.slowest_first_step() is not None:
            evictions.note_first_step()
        if found is None or found.generation != job.generation:
            return
        if evictions.unchecked:
            if found.is_settled:
                self._check(evictions.unchecked, found)
        elif evictions.planned and self.awaits_checkpoint:
            if any(map(found.slow_ranks.isdisjoint, evictions.planned.ranks.values())):
                self._call_off(evictions.planned, "the slowness is gone")
        elif found.choices and not job.state.requests.pending:
            last = evictions.called_off_at
            if last is None or job.now - last >= _SECONDS_BETWEEN_REQUESTS:
                self._consider(found)

    def evict_after_checkpoint(self) -> None:
        job, eviction = self._job, self._evictions.planned
        assert eviction
        if not has_usable_checkpoint(job, eviction):
            self._evictions.note_unsaved(job.generation)
            self._call_off(eviction, NOT_SAVED)
        elif problem := why_not_restartable(job) or self._why_unsettled(eviction.ranks):
            self._call_off(eviction, problem)
        elif spares := self._spares_for(eviction.ranks):
            self._evict(eviction, spares)
        else:
            self._call_off(eviction, NO_SPARE)

    def recall_if_needed(self) -> None:
        """A slow node is better than one that fails, or none."""
        job, evictions = self._job, self._evictions
        if job.phase.is_starting and evictions.untried and (failed := self._judge_spares()):
            self._undo(failed)
        elif job.phase.is_starting and evictions.held_back and self._lacks_node():
            held_back = map(job.nodes.by_id.__getitem__, evictions.held_back)
            if node := next(filter(self._can_step_in, held_back), None):
                evictions.end_check()
                self._recall(node, "no other spare is left")

    # Deciding

    def _consider(self, found: Stragglers) -> None:
        job, terms = self._job, eviction_terms(self._job)
        if (cost := terms.cost(found.step_seconds)) is None:
            return
        due = [each for each in found.choices if each.lost_seconds > cost]
        if not (due := [each for each in due if not self._why_unsettled(each.ranks)]):
            return
        saves = saves_first(job)
        # Without a checkpoint, the only copy of one node's state may be on another that leaves.
        possible = [c for c in due if (saves or len(c.ranks) == 1) and self._spares_for(c.ranks)]
        if terms.obstacle or not possible:
            has_fit = saves or len(due[0].ranks) == 1
            lack = _NO_SPARE_FITS if has_fit else "without a checkpoint only one node can leave"
            self._decline(due[0], terms.obstacle or lack)
            return
        slow = possible[-1]
        why = (
            f"{self._name(slow.ranks)} cost {slow.share:.0%} of each step and "
            f"{duration(slow.lost_seconds)} so far, and a restart costs about {duration(cost)}"
        )
        if terms.steps_again:
            why += f", with up to {counted(terms.steps_again, 'step')} done again"
        size = job.members.active_world_size
        eviction = Eviction(slow.ranks, why, slow.share, found.step_seconds, size, is_trainer(job))
        if saves:
            self._evictions.plan(eviction)
            self._operators.defer(RestartRequest(job.state.run, "", ASKED_BY, "checkpoint"))
            asked = job.members.count("saves_on_request")
            when = "a checkpoint" if asked else "the script's next atomic() block"
            self._tell(f"{self._name(slow.ranks)} will be evicted after {when}", self._nodes(slow))
        else:
            self._evict(eviction, self._spares_for(slow.ranks))

    def _why_unsettled(self, slow: dict[str, tuple[int, ...]]) -> str | None:
        """A job that is ending, or about to restart anyway, is left alone."""
        job, nodes = self._job, self._job.nodes
        if job.is_finishing:
            return "the job is finishing"
        are_active = all(
            name in nodes.by_id and nodes.by_id[name].role == "active" for name in slow
        )
        if job.restarts.recovery or nodes.count("leaving") or not are_active:
            return "the job's nodes are changing"
        return None

    def _spares_for(self, slow: dict[str, tuple[int, ...]]) -> dict[str, Node]:
        """For each of these nodes a spare that can run the same ranks, or else none at all."""
        chosen, free = {}, self._job.contact.spare_nodes()
        for node in map(self._job.nodes.by_id.__getitem__, slow):
            fitting = [spare for spare in free if _shape(spare) == _shape(node)]
            if not fitting:
                return {}
            chosen[node.id] = next((s for s in fitting if s.host != node.host), fitting[0])
            free.remove(chosen[node.id])
        return chosen

    def _decline(self, slow: SlowHosts, why: str) -> None:
        if self._job.state.timeline.is_first_mention(f"not evicted {sorted(slow.ranks)} {why}"):
            cost = f"{self._name(slow.ranks)} cost {slow.share:.0%} of each step"
            self._tell(f"no eviction, although {cost}: {why}", self._nodes(slow))

    def _call_off(self, eviction: Eviction, why: str) -> None:
        self._job.state.requests.drop_pending()
        self._evictions.call_off(self._job.now)
        self._tell(f"the eviction is called off: {why}", self._nodes(eviction))

    def _evict(self, eviction: Eviction, spares: dict[str, Node]) -> None:
        job, nodes = self._job, self._nodes(eviction)
        leaving = [member for node in nodes for member in job.members.on(node) if not member.out]
        for node in nodes:
            text = f"evicting {node.host}, for the spare {spares[node.id].host}: {eviction.why}"
            self._tell(text, [node], eviction.ranks[node.id], "evicted")
        self._protocol.restart(Trouble("operator", eviction.why, leaving, asked_by=ASKED_BY))
        job.restarts.note(charged=True)  # Even if a survivor fails to abort, and is replaced too.
        for member in leaving:
            self._protocol.remove(member, "excluded", "evicted with its slow host")
        for node in nodes:
            why = f"it was evicted for being slow, and {spares[node.id].host} takes over"
            self._launchers.evict(node, spares[node.id], why)
            self._evictions.hold_back(node.id)
        self._evictions.begin(eviction, {name: spare.id for name, spare in spares.items()})

    # Taking a node back

    def _judge_spares(self) -> set[str]:
        """Returns those that the job has failed to start with. Any other fault counts as usual."""
        job, spares = self._job, set(self._evictions.untried.values())
        if not self._is_cause_settled():
            return set()
        recovery = job.restarts.recovery
        if not (recovery and recovery.is_fault):
            return {member.node for member in self._lost_on_spares()}
        if recovery.secondary or not (named := set(recovery.record.ranks)):
            return spares
        on_spares = (m for name in spares for m in job.members.on(job.nodes.by_id[name]))
        failed = {member.node for member in on_spares if member.label in named}
        if not (failed or recovery.spares_cleared):
            job.restarts.note(spares_cleared=True, charged=False)
            if recovery.charged and not self._protocol.charge():
                self._protocol.stop(job.state.budget.why_spent)
        return failed

    def _is_cause_settled(self) -> bool:
        """A collective's error is often heard before the fault that it echoes."""
        job, recovery = self._job, self._job.restarts.recovery
        if not (recovery and recovery.needs_inquiry):
            return True
        is_awaited = partial(job.members.is_awaited, job.generation)
        if not job.phase.at_barrier or job.members.is_any(is_awaited, self._maybe_awaited):
            return False
        self._protocol.settle_cause()
        return True

    def _lost_on_spares(self) -> list[Member]:
        spares = self._evictions.untried.values()
        return [
            m for m in self._job.members.that_are("out") if m.out == "lost" and m.node in spares
        ]

    def _undo(self, failed: set[str]) -> None:
        """Goes back to the nodes that are known to work, at no charge to --max-restarts."""
        job, by_id = self._job, self._job.nodes.by_id
        pairs = [(by_id[old], by_id[new]) for old, new in self._evictions.untried.items()]
        workers = (member.worker for member in self._lost_on_spares() if member.worker)
        job.restarts.note(charged=True)
        # As for any replacement that never reached the Wrapper: it may need its peers to.
        if job.phase.at_barrier and any(each.generation == job.generation for each in workers):
            self._protocol.restart_all()
        self._evictions.end_check()
        for node, spare in pairs:
            if spare.id in failed and self._can_step_in(node):
                why = f"the job failed before its first step with {spare.host}"
                self._recall(node, why)
                if spare.role == "active":
                    self._launchers.evict(spare, node, why)
                    self._evictions.hold_back(spare.id)

    def _lacks_node(self) -> bool:
        job, nodes = self._job, self._job.nodes
        bad = {member.node for member in job.members.that_are("bad_hardware")}
        doomed = sum(nodes.by_id[name].role == "active" for name in bad)
        return not nodes.has_enough(without=doomed - len(job.contact.spare_nodes()))

    def _recall(self, node: Node, why: str) -> None:
        self._job.nodes.take_back(node)
        self._evictions.release(node.id)
        self._tell(f"{node.host} is taken back, since {why}", [node])

    def _can_step_in(self, node: Node) -> bool:
        return self._may_return(node) and self._job.contact.reaches(node)

    def _may_return(self, node: Node) -> bool:
        barred = (*self._job.members.excluded_hosts, *self._job.nodes.bad_hosts)
        return node.role == "retired" and not node.written_off and node.host not in barred

    # Checking

    def _check(self, eviction: Eviction, found: Stragglers) -> None:
        before, after = eviction.step_seconds, found.step_seconds
        won = 1 - after / before
        steps = f"a step takes {duration(after)}, and took {duration(before)}"
        is_comparable = eviction.world_size == self._job.members.active_world_size
        self._evictions.end_check()
        for node in self._nodes(eviction):
            ranks, stays_out = eviction.ranks[node.id], f"{node.host} stays out"
            has_stayed = not found.slow_ranks.isdisjoint(ranks)
            if not is_comparable:
                text = f"{stays_out}, unchecked, since the job's size has changed"
            elif has_stayed and not profiled_ranks(self._job).isdisjoint(ranks):
                text = f"{stays_out}, unchecked, since its successor has been profiled"
            elif won >= _ENOUGH_OF_THE_GAIN * eviction.share:
                text = f"the eviction has won back {won:.0%} of each step: {steps}; {stays_out}"
            elif found.slow_ranks and not has_stayed:
                others = name_ranks(set(found.slow_ranks))
                text = f"{stays_out}, but {others} became slow since: {steps}"
            else:
                self._give_back(node, ranks, steps, has_stayed=has_stayed)
                continue
            self._tell(text, [node])

    def _give_back(
        self, node: Node, ranks: tuple[int, ...], steps: str, *, has_stayed: bool
    ) -> None:
        who = name_ranks(ranks)
        what = f"the slowness stayed with {who}" if has_stayed else "the eviction did not help"
        text = f"{what}: {steps}. {node.host} was not at fault"
        if self._may_return(node):
            self._job.nodes.take_back(node)
            text += ", and is given back as a spare"
        self._evictions.release(node.id, ranks)
        self._tell(f"{text}; no other host will be evicted for {who}", [node], ranks, "given_back")

    # Words

    def _nodes(self, slow: Eviction | SlowHosts) -> list[Node]:
        return [self._job.nodes.by_id[name] for name in slow.ranks]

    def _name(self, slow: dict[str, tuple[int, ...]]) -> str:
        """As in "slow ranks 2-3 on n1"."""
        hosts = sorted({self._job.nodes.by_id[name].host for name in slow})
        ranks = [rank for each in slow.values() for rank in each]
        return f"slow {name_ranks(ranks)} on {', '.join(hosts)}"

    def _tell(
        self,
        text: str,
        nodes: list[Node],
        ranks: tuple[int, ...] = (),
        verdict: HostVerdict | None = None,
    ) -> None:
        job, hosts = self._job, tuple(sorted({node.host for node in nodes}))
        job.record("member", text, ranks, hosts=hosts, verdict=verdict)
        job.state.timeline.say(plain(text), job.now)


def _shape(node: Node) -> tuple[int, str]:
    return len(node.slots), node.launcher.role if node.launcher else ""
