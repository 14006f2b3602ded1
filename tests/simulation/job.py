"""A simulated job, its operator, and the checks on what its ranks do."""

from nvres.inprocess.placement import limits_of
from nvres.wire.codec import Packet
from nvres.wire.nodes import Launcher
from nvres.wire.operator import RestartRequest, Verdict
from nvres.wire.restarts import Policy, Timeouts
from nvres.wire.session import JobRef
from tests.simulation.collectives import ProcessGroup
from tests.simulation.nodes import Node
from tests.simulation.rank import Rank

TIMEOUTS = Timeouts(soft=6, hard=10, grace=1, heartbeat=8, barrier=40, completion=15)


class Job:
    rank_type = Rank
    capabilities = None
    """What its ranks declare, if anything."""

    def __init__(self, world, hosts=2, each=2, assignment=None, launcher=None, wrapped=True):
        """`launcher` holds Launcher's fields; hosts beyond its min_nodes come late."""
        self.world, self.assignment, self.wrapped = world, assignment, wrapped
        self.ref = JobRef("key", "simulated")
        limits = limits_of(assignment)._asdict()
        self.policy = Policy(TIMEOUTS, may_shrink=assignment is not None, **limits)
        self.is_done = False
        self.ranks, self.nodes, self.returned = [], [], set()
        self.groups, self.runners = {}, {}
        """By generation: its process group, and the process of each active rank."""
        self._stores, self._served, self._banned, self._late_joins = [], {}, {}, {}
        self.has_journal = True
        for host in range(hosts):
            self._add_node(host, each, hosts, launcher)

    def _add_node(self, host, each, hosts, launcher):
        if launcher is None:
            self.nodes.append(node := Node(self, f"host{host}"))
            for rank in range(host * each, (host + 1) * each):
                node.start(100 + rank, rank, hosts * each)
        else:
            first = launcher["min_nodes"]
            place = {"first_rank": host, "first_size": first} if host < first else {}
            asked = Launcher(
                each, address="here", node_timeout=8, hang_timeout=6, **launcher, **place
            )
            self.nodes.append((self.world.node_type or Node)(self, f"host{host}", asked))

    def new_store(self, rank):
        self._stores.append(rank)
        return len(self._stores)

    def is_stepping(self, generation):
        runners = self.runners.get(generation)
        is_full = runners is not None and len(runners) == self.groups[generation].size
        return is_full and all(
            (rank, generation) in self.returned or (rank.generation == generation and rank.trains)
            for rank in runners.values()
        )

    def began(self, process, rank, size, store=None):
        """Returns the process group that it has joined."""
        generation = process.generation
        # Only the journal knew of a generation that its few ranks have left without a step.
        is_forgotten = (old := self.groups.get(generation)) and not self.has_journal
        if is_forgotten and not any(r.in_function or r.steps for r in old.ranks.values()):
            self.groups[generation] = old if old.size == size else ProcessGroup(size)
        group = self.groups.setdefault(generation, ProcessGroup(size))
        runners = self.runners[generation] = group.ranks
        assert runners.setdefault(rank, process) is process, f"two ranks {rank} in {generation}"
        assert group.size == size, f"two sizes in {generation}"
        assert rank < size
        assert generation > getattr(process, "last_began", -1), "a generation went back"
        process.last_began = generation
        for key in (process, process.hello.host):
            assert generation < self._banned.get(key, generation + 1), "an excluded rank returned"
        if store:
            host = self._stores[store.port - 1]
            assert rank != 0 or host is process, "the store is not rank 0's"
            assert self._served.setdefault(store.port, generation) == generation, (
                "a store served two generations"
            )
        return group

    def join(self, process, votes):
        """A collective that all ranks begin after a later generation has is a second copy's."""
        group, number = process.group, process.collectives
        if process.generation < max(self.groups):
            late = self._late_joins[group, number] = self._late_joins.get((group, number), 0) + 1
            is_replaced = not set(group.ranks.values()) & set(
                self.runners[max(self.groups)].values()
            )
            is_second = late == group.size and is_replaced and self.world.node_type
            assert not is_second, "two halves of the job both train"
        group.join(number, votes)

    def ban(self, request, generation):
        if not self.has_journal:
            return
        # An order that joins a restart speaks of the numbers from before it.
        numbered_in = generation - 1
        if request.generation is not None:
            numbered_in = min(numbered_in, request.generation)
        for rank in request.exclude_ranks:
            if process := self.runners.get(numbered_in, {}).get(rank):
                self._banned.setdefault(process, generation)
        for host in request.exclude_hosts:
            self._banned.setdefault(host, generation)

    def order_restart(self, **options):
        return Operator(self, options)

    def living(self):
        return [rank for rank in self.ranks if rank.alive]

    def lose_journal(self, seconds):
        """Exclusions and acknowledged alarms go with it.

        Only once: a rank that missed the run in between would be refused by the one after.
        """
        if not self.has_journal:
            return
        self.world.states, self.world.events = {}, []
        self.world.crash_collector(seconds)
        self._banned, self.has_journal = {}, False
        for rank in self.ranks:
            rank.alarms.clear()

    def check_journal(self):
        states = self.world.replay()
        assert len(states) == 1 or not self.world.node_type, "the run did not stay one run"
        told = {event.text.partition("check ")[2].split(" ")[0] for _, event in self.world.events}
        for rank in () if self.world.may_have_gap else self.ranks:
            acked = rank.outbox.wrap(rank.status).acked
            lost = [name for number, name in rank.alarms if number <= acked and name not in told]
            assert not lost, f"acknowledged, but not in the journal: {lost}"


class Operator:
    """Asks until it is answered."""

    def __init__(self, job, options):
        self.job, self.world, self.verdict = job, job.world, None
        run = next(iter(self.world.states), "none")
        number = f"order-{self.world.random.random()}"
        self.request = RestartRequest(run, number, "operator", **options)
        self._peer, self._tries = None, 0
        self._ask()

    def _ask(self):
        self._tries += 1
        if self.verdict is None and self._tries < 5:
            if self._peer is None and self.world.is_listening():
                self._peer = self.world.connect(self)
            self.world.to_collector(self._peer, Packet(self.request))
            self.world.after(1, self._ask)

    def disconnect(self):
        self._peer = None

    def arrive(self, peer, message):
        if isinstance(message, Verdict) and self.verdict is None:
            self.verdict = message
            if message.verdict != "refused" and self.request.when == "now":
                self.job.ban(self.request, message.generation)
