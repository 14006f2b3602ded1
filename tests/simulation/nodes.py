"""Drives the agent's real supervisor, with simulated processes and a simulated launcher."""

from signal import Signals

from nvres.agent import supervisor
from nvres.agent.supervisor import RankSupervisor, WorkerSupervisor
from nvres.link.outbox import Outbox
from nvres.wire.nodes import Exited, Leaving, NodeHello, NodePulse, PortOffer
from nvres.wire.restarts import Hello
from tests.simulation.world import Client


class Node(Client):
    side = 0
    """Nodes on different sides of a partition share no collective."""

    def __init__(self, job, name, launcher=None):
        super().__init__(job.world, NodeHello(job=job.ref, host=name, node=name, launcher=launcher))
        self.job, self.leaving, self.ranks = job, False, {}
        self._codes = {}
        """Of the processes that have exited."""
        self.supervisor = RankSupervisor(self.world.now)
        if launcher:
            self.supervisor = WorkerSupervisor(name, launcher, (Signals.SIGTERM,))
            self._tell(supervisor.ForkServerReady())

    @property
    def order(self):
        return self.supervisor.order

    @order.setter
    def order(self, order):
        self._tell(order)

    def pulse(self):
        return NodePulse()

    def start(self, incarnation, rank, size, generation=0):
        assert incarnation not in self.ranks, "a worker was started twice"
        hello = Hello(
            job=self.job.ref,
            host=self.hello.host,
            node=self.hello.node,
            incarnation=incarnation,
            initial_rank=rank,
            world_size=size,
            pid=incarnation,
            launched=self.hello.launcher is not None,
        )
        self.ranks[incarnation] = self.job.rank_type(self.job, self, hello, generation)
        self.job.ranks.append(self.ranks[incarnation])

    def reap(self, rank, code):
        self._codes[rank.hello.incarnation] = code
        if self.acts:
            self.world.after(0.005, self.think)

    def think(self):
        if not self.acts:
            return
        for incarnation in self._codes.keys() & self.supervisor.processes.keys():
            self._tell(Exited(incarnation, self._codes[incarnation]))
        for action in self.supervisor.advance(self.world.now, self.outage()):
            self._perform(action)
        if self.hello.launcher and self.supervisor.is_done:
            self.world.after(2, self.die)

    def outage(self):
        seconds = self.world.now - self.alone_since
        return None if self.connected else supervisor.Outage(seconds, "it is away")

    def _perform(self, action):
        match action:
            case supervisor.StartWorker(worker):
                self.start(worker.incarnation, worker.rank, worker.world_size, worker.generation)
                self._tell(supervisor.WorkerStarted(worker.incarnation, worker.incarnation, 0))
            case supervisor.SendSignal(process, number):
                self.ranks[process.incarnation].on_signal(number)
                if number is Signals.SIGTERM:
                    kill_at = self.supervisor.terminations[process.incarnation].kill_at
                    self.world.after(kill_at - self.world.now + 0.001, self.think)
            case supervisor.OfferPort(launch):
                self.post(PortOffer(launch, 29500))
            case Exited() | Leaving():
                self.post(action)

    def _tell(self, event):
        self.supervisor.handle(event, self.world.now)

    def signal(self):
        """The launcher gets SIGTERM. Its workers exit, at once or after a step, or are killed."""
        if self.acts and not self.leaving:
            self.leaving = True
            self._tell(supervisor.LauncherSignalled(Signals.SIGTERM))
            self.think()
            for rank in self.ranks.values():
                self.world.after(self.world.random.random(), rank.leave)

    def replace_agent(self):
        """The agent dies with all that it had yet to deliver, and a new one takes its place."""
        self.disconnect()
        if self.hello.launcher:
            self.supervisor.resume()
        else:
            self.supervisor = RankSupervisor(self.world.now)
        self.outbox, self.alone_since = Outbox(), self.world.now
        self.outbox.take_over(self.world.now, self.order)

    def die(self):
        self.alive = False
        for rank in self.ranks.values():
            rank.exit(-9)
