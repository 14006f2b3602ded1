"""Sentinels and launchers that do what their orders say."""

from nvres.wire.nodes import Exited, Leaving, NodeHello, NodePulse, PortOffer
from nvres.wire.restarts import Hello
from tests.simulation.world import Party


class Node(Party):
    def __init__(self, job, name, launcher=None):
        super().__init__(job.world, NodeHello(job=job.ref, host=name, node=name, launcher=launcher))
        self.job, self.order, self.leaving = job, None, False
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
        self.ranks[incarnation] = self.job.rank_type(self.job, self, hello, generation)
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
                self.ranks[watch.incarnation].terminate(self.order.grace)
            if watch.incarnation in self._codes:
                self._say_once(Exited(watch.incarnation, self._codes[watch.incarnation]))

    def _launch(self):
        order = self.order
        wanted = {worker.incarnation for worker in order.workers}
        for incarnation, rank in list(self.ranks.items()):
            if incarnation not in wanted:
                rank.terminate(order.grace)
        for incarnation in order.ending:
            if incarnation not in self.ranks:
                self._codes.setdefault(incarnation, None)
        for worker in () if self.leaving else order.workers:
            if worker.incarnation not in self.ranks and worker.incarnation not in self._codes:
                self.start(worker.incarnation, worker.rank, worker.world_size, worker.generation)
        for incarnation, code in self._codes.items():
            self._say_once(Exited(incarnation, code))
        if order.offer_port is not None and self._offered != order.serial:
            self._offered = order.serial
            self.post(PortOffer(order.offer_port, 29500))

    _offered = None

    def signal(self):
        """A launcher passes it on. Its workers exit, at once or after a step, or are killed."""
        if self.acts and not self.leaving:
            self.leaving, grace = True, self.hello.launcher.shutdown_timeout
            self.post(Leaving("it got SIGTERM"))
            for rank in self.ranks.values():
                rank.terminate(grace)
                self.world.after(self.world.random.random(), rank.leave)
            self.world.every(0.5, self._go_when_alone)

    def _go_when_alone(self):
        if any(rank.alive for rank in self.ranks.values()):
            return True
        self.think()
        self.post(Leaving("it got SIGTERM", done=True))
        self.world.after(2, self.die)
        return False

    def die(self):
        self.alive = False
        for rank in self.ranks.values():
            rank.exit(-9)
