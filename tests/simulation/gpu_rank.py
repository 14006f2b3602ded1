"""A rank on a GPU, which aborts in two phases as `nvres.inprocess.aborter` does.

Once any rank has cut its communicator, that generation's collectives end at once, with garbage.
A death only makes them wait. `Resume`'s votes are left out, so the gate has to be enough.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from nvres.inprocess import protocol
from nvres.inprocess.protocol import Move
from nvres.wire.restarts import Fault, GateClosed
from tests.simulation.job import TIMEOUTS
from tests.simulation.rank import Rank

_STUCK_SAVE_SECONDS = 1.0
_SAVES = ((0.2, None), (2, None), (14, "copying"), (14, "protected"))
"""The long ones outlast hard_timeout."""


@dataclass
class Save:
    """An `atomic()` block."""

    ends: float
    shows: str | None = None
    """A long one is "copying" or "protected"."""
    has_collective: bool = False
    """As its last act."""


class GpuRank(Rank):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gpu_hangs = self.has_run = self.aborting = self.leaving = self.has_failed = False
        self.is_terminated = False
        self.save = self.gate = None
        self.copied = 0
        self._is_out = False
        """Its main thread is out of the function, and does not wait for the device there."""

    @property
    def trains(self):
        return super().trains and not (self.aborting or self.save or self.gpu_hangs)

    @property
    def awaits_cut(self):
        return self.alive and self.aborting and self._is_closed

    @property
    def _is_closed(self):
        return self.gate is not None and self.gate.generation == self.generation

    def pulse(self):
        pulse, shows = super().pulse(), self.save and self.save.shows
        if shows == "copying" and self.world.now < self.save.ends:
            self.copied, self.moved_at = self.copied + 1, self.world.now
        device = None
        if self.gpu_hangs:
            device = "working"
        elif self.in_function:
            device = "idle" if self.hung or self.save else "waiting"
        return replace(
            pulse,
            device=device,
            collectives=device and {"0": int(device == "waiting")},
            in_collective=device == "waiting",
            atomic=self.save is not None,
            protected=pulse.protected or shows == "protected",
            recovering=pulse.recovering or (self._is_closed and self._is_out),
            copied=self.copied,
        )

    def welcomed(self):
        super().welcomed()
        if self.gate:
            self.post(self.gate)

    def begin_save(self, seconds, shows=None, *, has_collective=False):
        self.save = Save(self.world.now + seconds, shows, has_collective)
        self.world.after(seconds, self.think)

    def begin_any_save(self):
        seconds, shows = self.world.random.choice(_SAVES)
        self.begin_save(seconds, shows, has_collective=self.world.flip())

    def raise_(self, *, secondary=False):
        if not self.aborting:
            self.save = None
            super().raise_(secondary=secondary)

    def hang_gpu(self):
        self.gpu_hangs |= self.in_function and not (self.save or self.exits_with_0)

    def leave(self, ends=None):
        """By sys.exit(0), or by an error that ends the "rank" or the "job". A spare may too.

        Never by sys.exit(0) with a hung GPU: such a rank says that it has left before it aborts,
        so no deadline ends it, and the job does not end either.
        """
        if ends is None and self.gpu_hangs:
            return
        runs = self.has_run and self.standing.stage == "running"
        if self.acts and runs and not (self.busy or self.save):
            self.has_failed, self.exits_with_0 = True, ends is None
            if ends:
                cause = "unhealthy" if ends == "rank" else "membership"
                self.post(Fault(self.generation, cause, "it was given up", ends=ends))
            else:
                self.stand(protocol.left(self.standing))
            self.leaving = True
            self._abort()

    def terminate(self, grace):
        """TERM and CONT, then KILL. A script that handles TERM lives on in between."""
        if self.alive and not self.is_terminated:
            self.is_terminated = True
            if self.world.flip():
                self.exit(-15)
            else:
                self.frozen = False
                self.world.after(grace, self.exit, -9)

    def echo(self, generation):
        """NCCL gives no error."""

    def finish(self):
        self.has_run = False
        if self.job.is_called_again(self.order.finished):
            self.stand(protocol.outside(self.standing, self.order))
            self.call_again(self.world.random.random())
        else:
            super().finish()

    def think(self):
        if self.acts and self.aborting:
            self._go_on_saving()
            self._go_on_aborting()
        elif not self.aborting:
            super().think()

    def _run(self):
        self.has_run = True
        super()._run()

    def _train(self):
        self._go_on_saving()
        if self.in_function and self.trains and self.generation in self.job.cut_generations:
            if protocol.next_move(self.standing, self.order) is Move.WAIT:
                self.job.take_garbage(self, "an update")
            return
        steps, chance = self.steps, self.world.random
        super()._train()
        if self.steps > steps and self.trains and chance.random() < self.job.save_share:
            self.begin_any_save()

    def _go_on_saving(self):
        save, now = self.save, self.world.now
        if save is None or now < save.ends:
            return
        if save.has_collective and self.generation in self.job.cut_generations:
            self.job.take_garbage(self, "a save")
        elif save.has_collective and not self.job.is_whole(self.generation):
            if not self.aborting:
                save.shows = None  # Else no hang would be looked for, as the script has asked.
            is_stuck = now >= save.ends + _STUCK_SAVE_SECONDS
            if not (self.aborting and is_stuck and protocol.peer_is_out(self.order)):
                return
        self.save = None

    def _make(self, move):
        if move in (Move.LEAVE, Move.STOP) and self.has_run:
            self.leaving = True
            self._abort()
        else:
            super()._make(move)

    def _abort(self):
        self.aborting, self.busy, self._is_out = True, True, self.world.flip()
        self._go_on_aborting()

    def _go_on_aborting(self):
        if self.save:
            return
        if not self._is_closed:
            self.gate = GateClosed(self.generation, self.steps)
            self.post(self.gate)
        if protocol.may_cut(self.generation, self.order):
            self._cut()
        elif not self.connected and self.world.now - self.alone_since >= TIMEOUTS.barrier:
            self.exit(1)

    def _cut(self):
        if self.standing.placement.active_rank is not None:
            self.job.cut(self.generation)
        if self.gpu_hangs:
            return  # An abort waits for the kernel.
        self.aborting = self.has_run = False
        if self.leaving or protocol.next_move(self.standing, self.order) in (Move.LEAVE, Move.STOP):
            self.stand(protocol.left(self.standing))
            self._quit(int(not self.exits_with_0))
        else:
            super()._abort()
