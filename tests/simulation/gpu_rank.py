"""The effects of a rank on a GPU: saves, a device that may hang, and collectives that end badly.

Once any rank has cut its communicator, that generation's collectives end at once, with garbage.
A death only makes them wait. `Resume`'s votes are left out, so the gate has to be enough.
"""

from dataclasses import dataclass
from signal import SIGCONT, SIGKILL

from msgspec.structs import replace

from nvres.rank.protocol import AbortStep
from nvres.wire.restarts import Fault
from tests.simulation.rank import Rank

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
    on_gpu = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gpu_hangs = self.has_failed = self.is_terminated = False
        self.save, self.copied = None, 0
        self._waits_for_device = False
        """Its main thread is in a call to the device, which no interrupt ends before the cut."""

    @property
    def trains(self):
        return super().trains and not (self.protocol.is_aborting or self.save or self.gpu_hangs)

    @property
    def awaits_cut(self):
        protocol = self.protocol
        return self.alive and protocol.is_aborting and protocol.is_gate_closed

    def pulse(self):
        pulse, shows = super().pulse(), self.save and self.save.shows
        if shows == "copying" and self.world.now < self.save.ends:
            self.copied, self.moved_at = self.copied + 1, self.world.now
        device = None
        if self.gpu_hangs:
            device = "working"
        elif self.in_function:
            device = "waiting" if pulse.in_collective and not self.save else "idle"
        return replace(
            pulse,
            device=device,
            collectives=device and {"0": self.collectives},
            in_collective=device == "waiting",
            atomic=self.save is not None,
            protected=pulse.protected or shows == "protected",
            recovering=pulse.recovering or (self.protocol.is_aborting and not self.in_function),
            copied=self.copied,
        )

    # What a schedule does to it.

    def begin_save(self, seconds, shows=None, *, has_collective=False):
        self.save = Save(self.world.now + seconds, shows, has_collective)
        self.world.after(seconds, self.think)

    def begin_any_save(self):
        seconds, shows = self.world.random.choice(_SAVES)
        self.begin_save(seconds, shows, has_collective=self.world.flip())

    def hang_gpu(self):
        self.gpu_hangs |= self.in_function and not self.save

    def leave(self, ends=None):
        """By sys.exit(0), or by an error that ends the "rank" or the "job". A spare may too."""
        runs = self.status.stage == "running" and not self.protocol.is_aborting
        if self.acts and runs and not (self.busy or self.save):
            self.has_failed, self.exits_with_0 = True, ends is None
            cause = "unhealthy" if ends == "rank" else "membership"
            self._leave_function()
            self.protocol.leaving(
                ends and Fault(self.generation, cause, "it was given up", ends=ends)
            )
            self.think()

    def on_signal(self, number):
        """A script that handles TERM lives on until KILL."""
        self.is_terminated |= self.alive
        if number == SIGCONT:
            self.frozen = False
        elif number == SIGKILL or self.world.flip():
            self.exit(-number)

    def finish(self):
        if self.order.finished is not None and self.job.is_called_again(self.order.finished):
            self.protocol.finished()
            self.call_again(self.world.random.random())
        else:
            super().finish()

    # The effects.

    def think(self):
        if self.save and self.acts:
            self._go_on_saving()
        super().think()

    def _go_on_saving(self):
        save = self.save
        if self.world.now < save.ends:
            return
        if save.has_collective and self.group.is_cut:
            self.job.take_garbage(self, "a save")
        elif save.has_collective and not self.job.is_whole(self.generation):
            if not self.protocol.is_aborting:
                save.shows = None  # Else no hang would be looked for, as the script has asked.
            return
        self.save = None

    def _begin(self, *place):
        super()._begin(*place)
        self._waits_for_device = self.world.flip()

    def _train(self):
        if self.trains and self.group.is_cut:
            self.job.take_garbage(self, "an update")
        else:
            super()._train()

    def _end_step(self):
        super()._end_step()
        if self.trains and self.world.random.random() < self.job.save_share:
            self.begin_any_save()

    @property
    def _is_interruptible(self):
        return not (self.save or self._waits_for_device)

    @property
    def _is_saving(self):
        return self.save is not None

    @property
    def _seconds_stuck(self):
        return self.world.now - self.save.ends if self.save else 0

    @property
    def _is_abort_over(self):
        return super()._is_abort_over and not self.gpu_hangs  # An abort waits for the kernel.

    def _take_abort_step(self, step):
        if step is AbortStep.BREAK_SAVE:
            self.save = None
        elif step is AbortStep.CLOSE_GATE:
            self.protocol.gate_closed(self.steps)
        elif step is AbortStep.EXIT:
            self.exit(1)
        else:
            self.has_cut = True
            if self.group:
                self.job.cut(self.generation)
            if self.in_function and not self.gpu_hangs:
                self._interrupt()

    def _leave_function(self):
        super()._leave_function()
        self.save = None

    def _close_sockets(self):
        """NCCL gives the peers no error."""
