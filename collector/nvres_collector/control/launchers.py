"""Jobs under `nvres-run`: which nodes take part, and which workers each should have."""

from collections import Counter
from collections.abc import Callable, Sequence
from signal import Signals

from msgspec.structs import replace

from nvres.wire.nodes import Exited, Leaving, NodeHello, OutsideStack, PortOffer, Worker
from nvres.wire.preflight import HostChecked, LinkTested
from nvres.wire.restarts import StoreAddress
from nvres.wire.views import HostVerdict
from nvres_collector.control import inquiry, last_lines
from nvres_collector.control.members import Member
from nvres_collector.control.nodes import Node
from nvres_collector.control.preflight import Preflight
from nvres_collector.control.protocol import RestartProtocol
from nvres_collector.control.ranks import RankHandler
from nvres_collector.control.restarts import Recovery, Trouble

_LEAST_SECONDS_TO_JOIN = 60.0
_AS_ASKED = (None, 0, -Signals.SIGTERM, 128 + Signals.SIGTERM)
"""The exit codes of a worker that was ended, and had no trouble of its own."""


class LauncherHandler:
    def __init__(self, protocol: RestartProtocol, ranks: RankHandler) -> None:
        self._job, self._protocol, self._ranks = protocol.job, protocol, ranks
        self._maybe_unready: list[Member] = []
        self.preflight = Preflight(protocol, self._retire)

    # Nodes that come and go

    def admit(self, hello: NodeHello) -> Node:
        job, nodes = self._job, self._job.nodes
        if (node := nodes.by_id.get(hello.node)) is None:
            launcher = hello.launcher if nodes.launcher else None
            is_excluded = hello.host in job.members.excluded_hosts
            node = nodes.add(hello.node, hello.host, launcher, is_excluded=is_excluded)
            if launcher and node.role == "spare":
                job.record("member", f"node {node.host} joined")
            self.preflight.admit(node)
        return node

    def hear(self, node: Node, body: object) -> None:
        job = self._job
        match body:
            case Exited():
                if (member := job.members.find(node, body.incarnation)) and not member.exited:
                    self._on_exit(node, member, body)
            case PortOffer() if node.launcher and body.launch == job.nodes.launches + 1:
                if node is self.port_owner():
                    job.nodes.choose_master(StoreAddress(node.launcher.address, body.port))
            case OutsideStack():
                if member := job.members.find(node, body.incarnation):
                    self._ranks.on_outside_stack(member, body)
            case Leaving():
                self._on_leaving(node, body)
            case HostChecked() | LinkTested():
                self.preflight.hear(node, body)

    def exclude(self, members: list[Member], hosts: Sequence[str], why: str) -> None:
        nodes, left_out = self._job.nodes, set(hosts)
        for member in members:
            nodes.bar(member.node, member.worker)
        for node in nodes:
            if node.launcher and (node.host in left_out or not node.slots):
                nodes.note_exclusion(node)
                self._retire(node, why)

    def evict(self, node: Node, spare: Node, why: str) -> None:
        """In a restart that has begun. The node stands by, and can be taken back."""
        self._job.nodes.choose_next_spare(spare, node.place)
        self._retire(node, why)

    def write_off(self, node: Node, why: str, *, is_silent: bool = False) -> None:
        """No more will be heard of the node's workers."""
        self._job.nodes.write_off(node, is_silent=is_silent)
        self._retire(node, why, "fell_silent" if is_silent else None)
        for member in self._job.members.on(node):
            self._job.members.note_exit(member)

    def _retire(self, node: Node, why: str, verdict: HostVerdict | None = None) -> None:
        job = self._job
        if node.role == "retired":
            return
        if node.role != "spare" and job.phase.launches:
            job.nodes.choose_master(None)
        job.nodes.retire(node, why, job.now)
        hosts = (node.host,) if verdict else ()
        job.record("member", f"node {node.host} is out: {why}", hosts=hosts, verdict=verdict)
        members = job.members.on(node)
        for member in members:
            job.members.end(member)
        live = [member for member in members if member.out is None]
        self._lose_all(Trouble("died", why, live))

    def _on_leaving(self, node: Node, leaving: Leaving) -> None:
        """Its workers get their time to save. The job goes on without it once they are gone."""
        job, nodes = self._job, self._job.nodes
        if node.role == "active":
            nodes.note_leaving(node, leaving.reason)
            if job.phase.launches:
                nodes.choose_master(None)
        elif node.role == "spare":
            self._retire(node, leaving.reason)
        if not (nodes.count("active") or job.contact.spare_nodes()):
            self._protocol.stop(leaving.reason, signalled=True)
        # The departure is blamed now, before the errors that it causes are taken for a fault.
        live = [member for member in job.members.on(node) if member.out is None]
        if node.role == "leaving" and live and not job.phase.is_over:
            if leaving.fault:
                self._lose_all(Trouble("died", leaving.reason, live))
            elif job.restarts.recovery is None:
                self._protocol.blame(Trouble("membership", leaving.reason, live))
                job.restarts.note(charged=True)  # A node that is asked to go is no fault.
        if leaving.done:
            self.write_off(node, leaving.reason)

    def _lose_all(self, trouble: Trouble) -> None:
        job = self._job
        for member in trouble.members:
            if job.phase.is_over and (job.lifecycle.signalled or job.restarts.recovery is None):
                job.members.note_done(member)  # The job's end has its cause already.
            else:
                self._protocol.lose(member, trouble)

    def _on_exit(self, node: Node, member: Member, exited: Exited) -> None:
        self._job.members.note_exit(member)
        if node.launcher:
            self._on_worker_exit(node, member, exited)
        else:
            self._ranks.on_exit_without_launcher(member, exited)
        self._ranks.on_steps(member, exited.steps, is_last=True)
        last_lines.note_last_lines(self._job, member, exited)

    def _on_worker_exit(self, node: Node, member: Member, exited: Exited) -> None:
        job, recovery, is_over = self._job, self._job.restarts.recovery, self._job.phase.is_over
        pulse = job.contact.pulse(member)
        # NCCL's watchdog aborts a rank on whichever line it waits for its GPU.
        if exited.code == -Signals.SIGABRT and pulse and pulse.device == "waiting" and pulse.still:
            exited = replace(exited, aborted_waiting=True)
        if exited.aborted_waiting:
            fields = {"was_aborted": True, "last_line": exited.location}
            job.log.set(job.contact.of(member), None, fields)
        obeyed_stop = not recovery or (member.status.stage != "outside" and exited.code == 1)
        if member.out in ("lost", "excluded"):
            if recovery and exited.code not in _AS_ASKED and member.label in recovery.record.ranks:
                job.restarts.note(exit_code=recovery.exit_code or exited.code)
        elif node.role == "leaving":
            self._lose_all(Trouble("membership", node.why, [member]))
        elif member.ending or (is_over and obeyed_stop):
            # An echo can be heard before the death that caused it, and get the dead worker ended.
            is_unsure = recovery and (recovery.secondary or recovery.doubtful or is_over)
            if is_unsure and self._died_unasked(member, exited):
                self._protocol.blame(inquiry.of_exit(job, member, exited))
            job.members.note_done(member)
        elif exited.secondary:
            self._protocol.lose(member, inquiry.of_exit(job, member, exited))
        else:
            self._ranks.on_exit(member, exited)

    def _died_unasked(self, member: Member, exited: Exited) -> bool:
        if exited.code == -Signals.SIGKILL:
            return member.ending and self._job.seconds_in_phase < self._job.timeouts.grace
        return member.ending and (bool(exited.traceback) or exited.code not in _AS_ASKED)

    # Starting all workers, and adding nodes

    def launch(self, before_restart: Callable[[], None]) -> None:
        """Calls back just before all that was heard from the old workers is forgotten."""
        job, nodes = self._job, self._job.nodes
        self._protocol.end_old_workers()
        if self._awaits_rendezvous() or not (self.preflight.advance() and self._avoid_bad_gpus()):
            return
        for spare in self._spares_that_fit():
            nodes.activate(spare)
            if nodes.count("active") == 1:
                nodes.choose_master(None)
        if nodes.count("leaving"):
            return  # What its workers are saving is what the next ones should load.
        if not nodes.has_enough():
            self._await_node()
        elif nodes.master and not job.members.count("present"):
            self._protocol.announce_restart("restarting all processes")
            before_restart()
            for member in job.members:
                job.contact.forget(member)
            nodes.begin_launch()
            workers = self._new_workers(nodes.with_role("active"), beside=[])
            job.members.start_over([replace(m, rank=m.initial_rank) for m in workers], len(workers))
            self._protocol.start_workers()

    def port_owner(self) -> Node | None:
        """The node that is to offer a port now: the one that will have rank 0."""
        job, nodes = self._job, self._job.nodes
        if not (nodes.launcher and job.phase.launches) or nodes.master or self._awaits_rendezvous():
            return None
        return nodes.first_active()

    def grow(self) -> None:
        job, nodes = self._job, self._job.nodes
        if not (spares := self._spares_that_fit()):
            return
        if job.is_finishing or job.restarts.recovery or nodes.count("leaving"):
            return
        if job.phase.in_wrapper:
            # The job restarts once these workers are ready, not while they import.
            for spare in spares:
                nodes.activate(spare)
            for member in self._new_workers(spares, beside=list(job.members)):
                job.members.add(member)
        elif job.lifecycle.finished_generation is None:
            self._protocol.restart(Trouble("membership", f"node {spares[0].host} joined"))

    def _spares_that_fit(self) -> list[Node]:
        room = self._job.nodes.room()
        return self._job.contact.spare_nodes()[:room] if room else []

    def _awaits_rendezvous(self) -> bool:
        """A node that met the others and then died must not hold them up for ever."""
        job, nodes = self._job, self._job.nodes
        patience = max(_LEAST_SECONDS_TO_JOIN, nodes.settings.node_timeout)
        if nodes.launches or job.clock.since(job.state.started) >= patience:
            return False
        return not nodes.have_all_met()

    def _new_workers(self, new: list[Node], beside: list[Member]) -> list[Member]:
        nodes, master = self._job.nodes, self._job.nodes.master
        assert master is not None
        # torchrun's --role only numbers workers.
        roles = {node.id: node.launcher.role for node in nodes if node.launcher}
        group_ranks = {node.id: rank for rank, node in enumerate(nodes.with_role("active"))}
        places = [(node, local_rank) for node in new for local_rank in node.slots]
        role_ranks = Counter(roles[member.node] for member in beside)
        role_sizes = role_ranks + Counter(roles[node.id] for node, _ in places)
        added = []
        for rank, (node, local_rank) in enumerate(places, start=len(beside)):
            worker = Worker(
                incarnation=0,
                local_rank=local_rank,
                rank=rank,
                world_size=len(beside) + len(places),
                group_rank=group_ranks[node.id],
                group_world_size=len(group_ranks),
                master_addr=master.host,
                master_port=master.port,
                restart_count=nodes.launches - 1,
                generation=0,
                role_rank=role_ranks[roles[node.id]],
                role_world_size=role_sizes[roles[node.id]],
                slots=node.slots if node.barred else (),
            )
            added.append(self._new_member(node, worker))
            role_ranks[roles[node.id]] += 1
        return added

    def _new_member(self, node: Node, like: Worker) -> Member:
        job, number = self._job, self._job.nodes.next_incarnation()
        worker = replace(
            like, incarnation=number, generation=job.generation, checkpoint=job.nodes.checkpoint
        )
        return Member(number, worker.rank, node.host, node.id, started=job.now, worker=worker)

    def _avoid_bad_gpus(self) -> bool:
        """Does without the node, else without the GPU. False if the job can do neither."""
        job, nodes = self._job, self._job.nodes
        for member in job.members.that_are("bad_hardware"):
            if (node := nodes.by_id[member.node]).role != "active":
                continue
            why = f"the GPU of rank {member.label} on {member.host} is bad"
            nodes.note_bad_host(node.host)
            if job.contact.spare_nodes() or nodes.has_enough(without=1):
                self._retire(node, why)
            elif job.members.may_shrink:
                nodes.bar(member.node, member.worker)
                trouble = Trouble("unhealthy", "its GPU is bad", [member])
                self._protocol.lose(member, trouble, end=True)
            else:
                self._protocol.stop(f"{why}, and there is no spare node")
        return not job.phase.is_over

    def _await_node(self) -> None:
        """With too few nodes, gives one that is starting or coming back its time, then stops."""
        nodes, settings = self._job.nodes, self._job.nodes.settings
        left = nodes.count("active")
        problem = f"--nnodes asks for {settings.min_nodes} nodes, and the job has {left}"
        if self.preflight.stop_without_spare(problem):
            return
        if self._job.clock.since(nodes.lost_at) >= settings.node_timeout:
            self._protocol.stop(problem)
        else:
            nodes.announce(f"{problem}; waiting up to {settings.node_timeout:g} s for another")

    # Replacing workers inside a Wrapper, while the survivors wait at the barrier

    def fill_gaps(self) -> bool:
        """True once nothing more can be done for the ranks that are out."""
        job, recovery = self._job, self._job.restarts.recovery
        if not recovery or recovery.gaps_checked == job.state.serials.serial:
            return True
        if not self._avoid_bad_gpus() or job.nodes.count("leaving") or not job.phase.at_barrier:
            return False
        gaps = [member for member in job.members.that_are("out") if member.rank is not None]
        if self._needs_all_new(recovery, gaps):
            self._protocol.restart_all()
            return False
        started = job.nodes.incarnations
        done = self._fill(gaps)
        if job.nodes.incarnations > started and job.phase.at_barrier:
            job.restarts.amend(how="replaced")
            self._protocol.announce_restart("replacing processes")
        if done:
            job.restarts.note(gaps_checked=job.state.serials.serial)
        return done

    def _fill(self, gaps: list[Member]) -> bool:
        job, done = self._job, True
        by_node: dict[str, list[Member]] = {}
        for member in gaps:
            by_node.setdefault(member.node, []).append(member)
        spares = job.contact.spare_nodes() if gaps else []
        for name, members in by_node.items():
            if (node := job.nodes.by_id[name]).role == "active":
                for member in members:
                    done &= self._replace_worker(node, member)
            else:
                done &= self._replace_node(node, members, spares)
            if not job.phase.at_barrier:
                return False
        return done

    def _needs_all_new(self, recovery: Recovery, gaps: list[Member]) -> bool:
        job = self._job
        if any(member.capabilities.hosts_store for member in gaps):
            return True
        # A replacement that never got going may need its peers before it reaches the Wrapper.
        lost = (member.worker for member in gaps if member.out == "lost" and member.worker)
        if not (recovery.begun and any(worker.generation == job.generation for worker in lost)):
            return False
        job.restarts.note(charged=False)
        return self._protocol.charge() or not job.members.may_shrink

    def _replace_node(self, node: Node, gaps: list[Member], spares: list[Node]) -> bool:
        """Takes the spare that it uses out of `spares`."""
        job, protocol = self._job, self._protocol
        spare = next((other for other in spares if len(other.slots) >= len(gaps)), None)
        can_do_without = job.nodes.has_enough() or job.members.may_shrink
        if can_do_without and job.members.count("live") and not (spare and protocol.charge()):
            return True
        if not protocol.charge():
            protocol.stop(job.state.budget.why_spent)
        elif spare and self._may_take_in_garbage(gaps):
            return False
        elif spare:
            spares.remove(spare)
            job.nodes.activate(spare, node.place)
            job.record("member", f"node {spare.host} takes over from {node.host}")
            for member, local_rank in zip(gaps, spare.slots, strict=False):
                assert member.worker is not None
                slots = spare.slots if spare.barred else ()
                self._replace(
                    member, spare, replace(member.worker, local_rank=local_rank, slots=slots)
                )
            return True
        elif spares or can_do_without:
            protocol.restart_all()  # The nodes at hand have another shape.
        else:
            self._await_node()
        return False

    def _may_take_in_garbage(self, gaps: list[Member]) -> bool:
        """Once they are replaced, nothing waits for their gates."""
        job, gates = self._job, self._protocol.gates
        if not any(gates.is_open(member, job.generation - 1) for member in gaps):
            return False
        return gates.closing is not None or not self._all_are_ready()

    def _replace_worker(self, node: Node, member: Member) -> bool:
        job, protocol, members = self._job, self._protocol, self._job.members
        if member.out == "excluded":
            return True
        if member.out == "done":
            if not members.may_shrink and members.count("live") and self._all_are_ready():
                why = f"rank {member.label} exited inside the Wrapper, and only a rank_assignment"
                protocol.stop(f"{why} lets the others go on without it")
            return members.may_shrink
        assert member.worker is not None
        if member.worker.local_rank in node.barred or not protocol.charge():
            if not (members.may_shrink and members.count("live")):
                # An order, or a node that joined, is not what ended the job.
                if job.restarts.recovery and not job.restarts.recovery.is_fault:
                    who = {"ranks": (member.label,), "hosts": (member.host,)}
                    job.restarts.amend(cause="died", detail=member.why, **who)
                protocol.stop(job.state.budget.why_spent)
            return True
        if member.exited:  # Only then is its GPU's memory free.
            self._replace(member, node, member.worker)
        else:
            members.end(member)
        return member.exited

    def _all_are_ready(self) -> bool:
        generation = self._job.generation
        return not self._job.members.is_any(
            lambda member: not (member.out or member.is_ready(generation)), self._maybe_unready
        )

    def _replace(self, old: Member, node: Node, like: Worker) -> None:
        job = self._job
        job.members.add(
            replace(self._new_member(node, like), rank=old.rank, placement=old.placement)
        )
        job.contact.forget(old)
