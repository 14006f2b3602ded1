"""Sentinels and launchers that do what their orders say."""

from nvres.wire.nodes import Exited, NodeHello, NodePulse, PortOffer
from nvres.wire.restarts import Hello
from tests.simulation.rank import Rank
from tests.simulation.world import Party


class Node(Party):
    def __init__(self, job, name, launcher=None):
        super().__init__(job.world, NodeHello(job=job.ref, host=name, node=name, launcher=launcher))
        self.job, self.order = job, None
        self.ranks, self._codes, self._said = {}, {}, set()

    def pulse(self):
        return NodePulse()

    def start(self, incarnation, rank, size, generation=0):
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
        self.ranks[incarnation] = Rank(self.job, self, hello, generation)
        self.job.ranks.append(self.ranks[incarnation])

    def reap(self, rank, code):
        self._codes[rank.hello.incarnation] = code
        if self.acts:
            self.world.after(0.005, self.think)

    def think(self):
        if self.acts and self.order:
            self._launch() if self.hello.launcher else self._watch()

    def _say_once(self, event):
        if event not in self._said:
            self._said.add(event)
            self.post(event)

    def _watch(self):
        for watch in self.order.watch:
            if watch.end:
                self.ranks[watch.incarnation].exit(-15)
            if watch.incarnation in self._codes:
                self._say_once(Exited(watch.incarnation, self._codes[watch.incarnation]))

    def _launch(self):
        order = self.order
        wanted = {worker.incarnation for worker in order.workers}
        for incarnation, rank in list(self.ranks.items()):
            if incarnation not in wanted:
                rank.exit(-15)
        for incarnation in order.ending:
            self._codes.setdefault(incarnation, None)
        for worker in order.workers:
            if worker.incarnation not in self.ranks and worker.incarnation not in self._codes:
                self.start(worker.incarnation, worker.rank, worker.world_size, worker.generation)
        for incarnation, code in self._codes.items():
            self._say_once(Exited(incarnation, code))
        if order.offer_port is not None and self._offered != order.serial:
            self._offered = order.serial
            self.post(PortOffer(order.offer_port, 29500))

    _offered = None

    def die(self):
        self.alive = False
        for rank in self.ranks.values():
            rank.exit(-9)
