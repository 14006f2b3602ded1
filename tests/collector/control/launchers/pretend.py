"""The real core among pretend launchers and workers, with no socket and a clock of its own."""

import itertools
from signal import SIGTERM

import msgspec
from msgspec.structs import replace

from nvres.agent import supervisor
from nvres.rank import protocol
from nvres.wire.codec import Packet
from nvres.wire.nodes import (
    Exited,
    Launcher,
    Leaving,
    NodeHello,
    NodeOrder,
    NodePulse,
    PortOffer,
)
from nvres.wire.operator import RestartRequest
from nvres.wire.restarts import Hello, Order, Placement, StoreAddress
from nvres.wire.session import HelloWanted, JobRef, Notice, NoticeSeen, Welcome
from nvres.wire.telemetry import Pulse
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import Send

JOB = JobRef("key", "job")
TERMINATED = -15


class Client:
    def __init__(self, site, hello):
        self.site, self.order, self.cut = site, None, False
        self.peer = str(len(site.clients)).encode()
        site.clients[self.peer] = self
        self.hello = hello
        self.say(hello)

    def say(self, body):
        if not self.cut:
            order = self.order or NodeOrder(0)
            packet = Packet(body, order=order.serial, term=order.term)
            self.site.core.receive(self.peer, packet, self.site.now, may_control=True)


class Process(Client):
    """A worker. With a policy it is inside a Wrapper that closes gaps in order."""

    def __init__(self, node, worker):
        self.node, self.worker = node, worker
        place = {"initial_rank": worker.rank, "world_size": worker.world_size}
        who = {"job": JOB, "host": node.host, "node": node.id, "incarnation": worker.incarnation}
        super().__init__(node.site, Hello(**who, **place, pid=1, launched=True))
        self.protocol = protocol.RankProtocol()
        if self.site.policy and not self.site.imports_forever:
            self.protocol.entered(self.site.policy, worker.generation, keeps_placement=False)
            self.obey()

    def obey(self):
        rank = self.protocol
        if self.order:
            rank.receive(self.order)
        while action := rank.next_action():
            match action:
                case protocol.GetReady():
                    rank.ready(action, (), StoreAddress("", 1) if action.needs_store else None)
                case protocol.Assign():
                    gaps = action.roster.terminated
                    number = action.rank - sum(gap < action.rank for gap in gaps)
                    size = action.roster.world_size - len(gaps)
                    rank.placed(action, Placement(number, size, number, size))
                case protocol.RunFunction():
                    rank.started(action)
                case protocol.AwaitAbort():
                    rank.aborted()
                case protocol.Recover():
                    rank.recovered()
                case protocol.Finish():
                    rank.finished()
                case protocol.Leave():
                    break
        while rank.outgoing:
            self.say(rank.outgoing.pop(0))
        if action or (rank.status.policy and rank.status.stage == "outside"):
            self.exit(1 if action else 0)

    def pulse(self):
        stalled = self.site.stalled_since
        still = 0 if stalled is None else self.site.now - stalled
        generation = max(self.protocol.status.generation, self.worker.generation)
        self.say(Pulse(generation, 1, still=still, idle=still, in_collective=still > 0))

    def finish(self):
        if self.site.policy:
            self.protocol.returned()
            self.obey()
        else:
            self.exit(0)

    def exit(self, code, **last_words):
        self.cut = True
        del self.node.processes[self.worker.incarnation]
        self.node.tell(Exited(self.worker.incarnation, code, **last_words))


class Node(Client):
    """An agent with its real supervisor. Its workers start at once, and exit at once on TERM."""

    def __init__(self, site, host, launcher):
        self.host, self.id = host, f"id{len(site.clients)}"
        self.processes, self.started, self.is_leaving = {}, set(), False
        self.supervisor = supervisor.WorkerSupervisor(host, launcher, (SIGTERM,))
        super().__init__(site, NodeHello(job=JOB, host=host, node=self.id, launcher=launcher))
        self.tell(supervisor.ForkServerReady())

    def obey(self):
        self.tell(self.order)

    def tell(self, event):
        self.supervisor.handle(event, self.site.now)
        for action in self.supervisor.advance(self.site.now):
            match action:
                case supervisor.StartWorker(worker):
                    self.started.add(worker.incarnation)
                    self.processes[worker.incarnation] = Process(self, worker)
                    self.supervisor.handle(
                        supervisor.WorkerStarted(worker.incarnation, 1, 0), self.site.now
                    )
                case supervisor.SendSignal(watch) if not self.is_leaving:
                    if process := self.processes.get(watch.incarnation):
                        process.exit(TERMINATED)
                case supervisor.OfferPort(launch):
                    self.say(PortOffer(launch, 1000 + launch))
                case Exited() | Leaving():
                    self.say(action)

    def pulse(self):
        self.say(NodePulse())

    def begin_leaving(self, fault=False):
        """Its workers then take their time, until `leave`."""
        self.is_leaving = True
        self.tell(supervisor.LauncherKilled() if fault else supervisor.LauncherSignalled(SIGTERM))

    def leave(self, fault=False):
        if not self.is_leaving:
            self.begin_leaving(fault)
        for process in list(self.processes.values()):
            process.exit(TERMINATED)
        self.cut = True

    def partition(self, cut=True):
        for client in (self, *self.processes.values()):
            client.cut = cut


class Site:
    """Starts the first round: `nodes` hosts, called n0, n1 and so on, of two workers each."""

    def __init__(self, nodes, least=None, most=None, policy=None, absent=0, **settings):
        self.now, self.clients, self.policy = 0.0, {}, policy
        self.stalled_since, self.imports_forever = None, False
        self.core = Collector("test", self.now, standalone=False)
        self._names = (f"n{number}" for number in itertools.count())
        self._launcher = Launcher(2, least or nodes, most or nodes, "", **settings)
        ranks = range(nodes - absent)
        self.nodes = [self.join(first_rank=rank, first_size=nodes) for rank in ranks]
        self.wait(0)

    def join(self, host=None, **place):
        host = host or next(self._names)
        return Node(self, host, replace(self._launcher, address=host, **place))

    def wait(self, seconds=3):
        self._deliver()
        for _ in range(seconds):
            self.now += 1
            for client in list(self.clients.values()):
                client.pulse()
            generation = self.state.lifecycle.generation
            self.core.tick(self.now)
            self._deliver()
            if self.state.lifecycle.generation != generation:
                self.stalled_since = None

    def restart(self, **details):
        request = RestartRequest(self.state.run, f"{self.now}", "operator", **details)
        self.core.receive(b"operator", Packet(request), self.now, may_control=True)
        self.wait(1)

    def finish(self):
        for process in self.processes():
            process.finish()
        self.wait()
        return self.state.lifecycle.outcome

    @property
    def state(self):
        if self.core.runs:
            [self._run] = self.core.runs.values()
        return self._run.job.state

    def processes(self):
        nodes = (client for client in self.clients.values() if isinstance(client, Node))
        found = (process for node in nodes for process in node.processes.values())
        return sorted((p for p in found if not p.cut), key=lambda process: process.worker.rank)

    def hosts(self):
        """Of each rank."""
        return [process.node.host for process in self.processes()]

    def _deliver(self):
        for _ in range(200):
            sends = [action for action in self.core.flush() if isinstance(action, Send)]
            if not sends:
                return
            for send in sends:
                message = msgspec.convert(msgspec.to_builtins(send.message), type(send.message))
                for client in filter(None, map(self.clients.get, send.peers)):
                    if isinstance(message, Order | NodeOrder) and not client.cut:
                        client.order = message
                        client.obey()
                    elif isinstance(message, Notice):
                        client.say(NoticeSeen(message))
                    elif isinstance(message, Welcome):
                        client.hello = replace(client.hello, run=message.run)
                    elif isinstance(message, HelloWanted):
                        client.say(client.hello)
        raise AssertionError("the core does not settle")
