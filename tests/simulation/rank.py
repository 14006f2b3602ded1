"""Drives the real rank protocol and the real assignment policies, with simulated effects."""

from signal import SIGCONT

from msgspec.structs import replace

from nvres.inprocess.placement import is_builtin, keys_of, place
from nvres.inprocess.rank_assignment import RankDiscarded
from nvres.inprocess.state import State
from nvres.rank.protocol import (
    AbortStep,
    Assign,
    AwaitAbort,
    Finish,
    GetReady,
    Leave,
    RankProtocol,
    Recover,
    RunFunction,
)
from nvres.wire.restarts import Fault, Goodbye, Saved, StoreAddress
from nvres.wire.telemetry import Health, Pulse
from tests.simulation.world import Client


class Rank(Client):
    on_gpu = False
    exits_with_0 = False
    """From inside the function."""

    def __init__(self, job, node, hello, generation=0):
        super().__init__(job.world, hello)
        self.job, self.node, self.generation = job, node, generation
        self.protocol = RankProtocol()
        self.state = State(hello.initial_rank, hello.world_size)
        self.protected = self.hung = self.busy = self.saved = self.in_function = False
        self.group, self.has_cut = None, False
        self.steps = self.collectives = 0
        self.in_collective, self.moved_at = False, self.world.now
        self.check_seconds = 0.1
        self.alarms = []
        """The sequence number and name of each failed check that it reported."""
        self.later(0.3, self._enter)

    @property
    def status(self):
        return self.protocol.status

    @property
    def order(self):
        return self.protocol.order

    @order.setter
    def order(self, order):
        self.protocol.receive(order)

    @property
    def seconds_alone(self):
        return 0 if self.connected else self.world.now - self.alone_since

    @property
    def trains(self):
        return self.in_function and self.acts and not self.hung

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

    # What the link asks of it.

    def pulse(self):
        idle = self.world.now - self.moved_at
        return Pulse(
            self.generation,
            step=self.steps or None,
            still=idle,
            idle=idle,
            protected=self.protected,
            recovering=self.busy and not self.in_function,
            in_collective=self.in_collective and not self.hung,
            first_step=0.1 if self.steps else None,
        )

    def welcomed(self):
        if not self.node.hello.run and not self.node.hello.launcher:
            self.node.hello = replace(self.node.hello, run=self.hello.run)
        if self.job.capabilities:
            self.post(self.job.capabilities)
        self.protocol.welcomed()
        self._send_outgoing()

    # What a schedule does to it.

    def raise_(self, *, secondary=False):
        if self.acts and self.in_function:
            fault = Fault(self.generation, "exception", "Boom", secondary=secondary)
            if self.job.wrapped:
                self._leave_function()
                self.protocol.raised(fault)
                self.think()
            else:
                self.post(replace(fault, ends="rank"))
                self.exit(1)

    def raise_alarm(self):
        if self.acts and len(self.alarms) < 8:
            name = f"check-{self.hello.incarnation}-{len(self.alarms)}"
            self.post(Health(name, "fail"))
            self.alarms.append((self.outbox.wrap(self.status).sent, name))

    def exit(self, code):
        if self.alive:
            self.alive = False
            self.node.reap(self, code)
            if self.in_function:
                self._leave_function()
                self._close_sockets()

    def on_signal(self, number):
        if number != SIGCONT:
            self.exit(-number)

    def finish(self):
        self.protocol.finished()
        self._quit(0)

    def call_again(self, seconds):
        self.busy = True
        self.world.after(seconds, self.later, 0, self._enter)

    # The driver: both of its threads go on until they have to wait.

    def think(self):
        if not self.acts:
            return
        protocol = self.protocol
        if not self.in_function:
            self.moved_at = self.world.now
        elif not protocol.is_aborting:
            self._train()
            if not self.connected:
                protocol.look_for_own_hang(self.pulse(), self.seconds_alone)
        while self.acts:
            if protocol.is_aborting and not self.has_cut:
                self._go_on_aborting()
            if self.in_function or self.busy or not self.alive:
                break
            action = protocol.next_action(self.seconds_alone)
            if action is None or (isinstance(action, AwaitAbort) and not self._is_abort_over):
                break
            self._carry_out(action)
        self._send_outgoing()

    def _send_outgoing(self):
        while self.protocol.outgoing:
            self.post(self.protocol.outgoing.pop(0))

    def _carry_out(self, action):
        protocol = self.protocol
        match action:
            case GetReady():
                store = StoreAddress("", self.job.new_store(self)) if action.needs_store else None
                protocol.ready(action, keys_of(self.job.assignment, self.state), store)
            case Assign():
                self._assign(action)
            case RunFunction():
                protocol.started(action)
                self.generation, placement = action.generation, action.placement
                self._begin(placement.active_rank, placement.active_world_size, action.store)
            case AwaitAbort():
                protocol.aborted()
                if self.status.stage == "left":
                    self._quit(int(not self.exits_with_0))
            case Recover():
                self.later(self.check_seconds, protocol.recovered)
            case Finish():
                self.finish()
            case Leave():
                protocol.leaving(is_dismissed=True)

    def _enter(self):
        job = self.job
        if job.wrapped:
            keeps_placement = is_builtin(job.assignment)
            self.protocol.entered(job.policy, self.generation, keeps_placement=keeps_placement)
        else:
            self._begin(self.hello.initial_rank, self.hello.world_size)

    def _assign(self, action):
        try:
            placement = place(self.job.assignment, self.state, action.roster, action.rank)
        except RankDiscarded:
            generation = self.status.generation
            self.protocol.leaving(Fault(generation, "membership", "discarded", ends="rank"))
        else:
            self.protocol.placed(action, placement)

    def _go_on_aborting(self):
        if self.in_function and self._is_interruptible:
            self._interrupt()
        while self.alive and not self.has_cut:
            step = self.protocol.next_abort_step(
                on_gpu=self.on_gpu,
                is_saving=self._is_saving,
                seconds_stuck=self._seconds_stuck,
                seconds_alone=self.seconds_alone,
            )
            if step is AbortStep.WAIT:
                break
            self._take_abort_step(step)

    # The effects, on a CPU. A rank there is never in the middle of a save.

    _is_interruptible, _is_saving, _seconds_stuck = True, False, 0

    @property
    def _is_abort_over(self):
        return self.has_cut or not self.protocol.is_aborting

    def _take_abort_step(self, step):
        assert step is AbortStep.CUT
        self.has_cut = True
        self._close_sockets()

    def _begin(self, active_rank, size, store=None):
        self.steps = self.collectives = 0
        self.group, self.has_cut, self.moved_at = None, False, self.world.now
        if active_rank is not None:
            self.in_function = True
            self.group = self.job.began(self, active_rank, size, store)

    def _train(self):
        """Ends the step if its collective is complete, and works on until the next collective."""
        if self.saved:
            self.saved = self.connected and self.protocol.is_save_wanted(self.generation)
        if self.trains and self.in_collective and self.group.is_complete(self.collectives):
            self.in_collective = False
            self._end_step()
        if self.trains and not (self.in_collective or self.saved):
            self.collectives, self.in_collective = self.collectives + 1, True
            votes = ["stop"] if self.job.is_done else []
            if self.protocol.is_save_wanted(self.generation):
                votes.append("save")
            self.job.join(self, votes)

    def _end_step(self):
        self.steps, self.moved_at = self.steps + 1, self.world.now
        if self.group.has_vote(self.collectives, "stop"):
            self._leave_function()
            self.job.returned.add((self, self.generation))
            self.protocol.returned() if self.job.wrapped else self._quit(0)
        elif self.group.has_vote(self.collectives, "save"):
            self.saved = True
            self.post(Saved(self.generation))

    def _interrupt(self):
        self._leave_function()
        self.protocol.interrupted()

    def _leave_function(self):
        self.in_function = self.in_collective = self.hung = self.saved = False

    def _close_sockets(self):
        """Gloo then raises on some of the peers, and the others go on waiting."""
        for peer in self.group.ranks.values() if self.group else ():
            if peer.in_function and self.world.flip():
                self.world.after(self.world.random.random() / 20, peer.lose_peer, self.group)

    def lose_peer(self, group):
        if self.group is group and self.in_collective and not self.hung:
            self.raise_(secondary=True)

    def _quit(self, code):
        self._send_outgoing()
        self.post(Goodbye(code))
        self.later(0.2, self.exit, code)
