"""A rank that follows the real protocol and the real assignment policies, and trains nothing."""

from msgspec.structs import replace

from nvres.inprocess import protocol
from nvres.inprocess.protocol import Move
from nvres.inprocess.rank_assignment import RankDiscarded, is_builtin, keys_of, place
from nvres.inprocess.state import State
from nvres.wire.restarts import Fault, Goodbye, RankStatus, Saved, StoreAddress
from nvres.wire.telemetry import Health, Pulse
from tests.simulation.world import Party


class Rank(Party):
    exits_with_0 = False
    """From inside the function."""

    def __init__(self, job, node, hello, generation=0):
        super().__init__(job.world, hello)
        self.job, self.node, self.order = job, node, None
        self.standing, self.generation = RankStatus(), generation
        self.state = State(hello.initial_rank, hello.world_size)
        self.protected = self.hung = self.busy = self.saved = self.in_function = False
        self.steps, self.moved_at = 0, self.world.now
        self.check_seconds = 0.1
        self.alarms = []
        """The sequence number and name of each failed check that it reported."""
        self.later(0.3, self._enter)

    def later(self, most_seconds, action, *arguments):
        """The main thread is busy until then."""

        def act():
            if self.acts:
                self.busy = False
                action(*arguments)
                self.think()
            elif self.alive:
                self.world.after(0.5, act)

        self.busy = True
        self.world.after(self.world.random.random() * most_seconds, act)

    @property
    def trains(self):
        return self.in_function and self.acts and not self.hung

    def pulse(self):
        idle = self.world.now - self.moved_at
        return Pulse(
            self.generation,
            step=self.steps or None,
            still=idle,
            idle=idle,
            protected=self.protected,
            recovering=self.busy and not self.in_function,
            in_collective=self.in_function and not self.hung,
            first_step=0.1 if self.steps else None,
        )

    def welcomed(self):
        if not self.node.hello.run and not self.node.hello.launcher:
            self.node.hello = replace(self.node.hello, run=self.hello.run)
        self.post(self.standing)

    def stand(self, standing):
        self.standing = standing
        self.post(standing)

    def raise_(self, *, secondary=False):
        if self.acts and self.in_function and not self.busy:
            if not self.job.wrapped:
                self.post(
                    Fault(self.generation, "exception", "Boom", secondary=secondary, ends="rank")
                )
                self.exit(1)
                return
            self.post(Fault(self.generation, "exception", "Boom", secondary=secondary))
            self._abort()

    def raise_alarm(self):
        if self.acts and len(self.alarms) < 8:
            name = f"check-{self.hello.incarnation}-{len(self.alarms)}"
            self.post(Health(name, "fail"))
            self.alarms.append((self.outbox.wrap(self.standing).sent, name))

    def exit(self, code):
        if self.alive:
            self.alive = False
            self.node.reap(self, code)
            self._leave_function()

    def terminate(self, grace):
        self.exit(-15)

    def finish(self):
        self.stand(protocol.outside(self.standing, self.order))
        self._quit(0)

    def call_again(self, seconds):
        self.busy = True
        self.world.after(seconds, self.later, 0, self._enter)

    def think(self):
        if self.busy or not self.acts:
            return
        self._train()
        while self.job.wrapped and self.acts and not self.busy:
            move = protocol.next_move(self.standing, self.order)
            if move is Move.WAIT:
                return
            self._make(move)

    def _enter(self):
        if self.job.wrapped:
            self._get_ready(protocol.entered(self.standing, self.generation, self.job.policy))
        else:
            self.in_function = True
            self.job.began(self, self.hello.initial_rank, self.hello.world_size)

    def _train(self):
        if not self.in_function:
            self.moved_at = self.world.now
        elif self.job.is_stepping(self.generation) and not self.saved:
            self.steps, self.moved_at = self.steps + 1, self.world.now
            if self.job.is_done:
                self.in_function = False
                self.job.returned.add((self, self.generation))
                self.stand(protocol.returned(self.standing)) if self.job.wrapped else self._quit(0)
            elif self.order and self.order.save and self.order.generation == self.generation:
                self.saved = True
                self.post(Saved(self.generation))
        elif self.saved and not (self.connected and self.order.save):
            self.saved = False

    def _make(self, move):
        if move is Move.RUN:
            self._run()
        elif move is Move.ABORT:
            self._abort()
        elif move is Move.GET_READY:
            self._get_ready_again()
        elif move is Move.ASSIGN:
            self._assign()
        elif move is Move.FINISH:
            self.finish()
        else:
            self.stand(protocol.left(self.standing))
            self._quit(1)

    def _assign(self):
        try:
            placement = place(self.job.assignment, self.state, self.order.roster, self.order.rank)
        except RankDiscarded:
            self.post(Fault(self.generation, "membership", "discarded", ends="rank"))
            self._quit(1)
        else:
            self._get_ready(protocol.placed(self.standing, self.order, placement))

    def _get_ready_again(self):
        reusable = is_builtin(self.job.assignment)
        self._get_ready(protocol.ready(self.standing, self.order, keeps_placement=reusable))

    def _get_ready(self, standing):
        standing = replace(standing, keys=keys_of(self.job.assignment, self.state))
        if protocol.must_offer_store(standing):
            standing = protocol.offering(standing, StoreAddress("", self.job.new_store(self)))
        self.stand(standing)

    def _run(self):
        placement = self.standing.placement
        self.standing = protocol.running(self.standing, self.order)
        self.generation, self.steps, self.moved_at = self.order.generation, 0, self.world.now
        if placement.active_rank is not None:
            self.in_function = True
            self.job.began(
                self, placement.active_rank, placement.active_world_size, self.order.store
            )

    def _abort(self):
        self._leave_function()
        self.later(self.check_seconds, self._get_ready_again)

    def _leave_function(self):
        was_in, self.in_function, self.hung, self.saved = self.in_function, False, False, False
        for peer in self.job.runners.get(self.generation, {}).values() if was_in else ():
            if self.world.flip():  # As gloo's errors echo a fault, and NCCL's may not.
                self.world.after(self.world.random.random() / 20, peer.echo, self.generation)

    def echo(self, generation):
        if self.generation == generation and not self.hung:
            self.raise_(secondary=True)

    def _quit(self, code):
        self._leave_function()
        self.post(Goodbye(code))
        self.later(0.2, self.exit, code)
