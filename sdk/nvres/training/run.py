"""A `Resume` within one generation: it recovers the state, then sees each step to its end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nvres.inprocess.gate import GATE
from nvres.inprocess.interrupt import INTERRUPT
from nvres.link.session import SESSION
from nvres.timing.process import RECORDER
from nvres.training import memory
from nvres.training.boundary import Boundary
from nvres.training.disk.folder import Folder
from nvres.training.guard import Guard, guard_for
from nvres.training.parts import parameters_of
from nvres.training.peers import Peers, default_group
from nvres.training.progress import Progress, derive_seed, seed_generators
from nvres.training.recovery import Recovery
from nvres.training.requests import not_a_hang
from nvres.training.saving import Saving
from nvres.training.settings import Settings


class Run:
    def __init__(self, settings: Settings, objects: dict[str, Any]) -> None:
        self._group = default_group()
        self._ended = self._open = False
        folder = Folder(settings.directory) if settings.directory else None
        key = (settings.directory, tuple(sorted(objects)))
        with not_a_hang():
            self.peers = peers = Peers()
            found = Recovery(objects, settings.per_rank, folder, peers).run(memory.kept(key))
        self.progress, self.source = found.progress, found.source
        # Objects that outlive the function still hold what the aborted backward pass left.
        for thing in objects.values():
            for parameter in parameters_of(thing):
                parameter.grad = None
        self._saving = folder and Saving(folder, settings, objects, peers, found.saved)
        self._origin = memory.Origin(SESSION.activity.generation, peers.rank, peers.size)
        self._guard: Guard | None = None
        self._unfinished: Progress | None = None
        if INTERRUPT.armed:
            boundary = Boundary(objects, settings.undo)
            GATE.wait()  # For the weights that DDP has broadcast.
            boundary.mark(self.progress)
            self._guard = guard_for(boundary, objects, peers, alike=not settings.per_rank)
            origin = self._origin
            if found.generation is not None:
                origin = replace(origin, generation=found.generation)
            self._live = memory.Live(boundary, origin, self._end, self._guard.passed)
            memory.follow(key, self._live)

    @property
    def is_current(self) -> bool:
        return not self._ended and self._group is default_group()

    @contextmanager
    def looping(self) -> Iterator[None]:
        """Hooks and the signal handler are in place only while a loop runs. Loops may nest."""
        self.settle()
        if self._open:
            yield
            return
        self._open = True
        try:
            if self._guard:
                self._guard.open()
            if self._saving:
                self._saving.open()
            yield
            if self._guard:
                GATE.wait()  # What follows the loop may count on all of its updates.
            if self._saving:
                self._saving.at_end(self.progress)
        finally:
            self._close()

    def seed(self) -> None:
        progress = self.progress
        seed_generators(derive_seed(progress.seed, "step", progress.step, self.peers.rank))

    def begin_step(self, *, took_batch: bool = False) -> None:
        now = self.progress
        batches = now.batches + (self.peers.size if took_batch else 0)
        self._unfinished = replace(now, step=now.step + 1, batches=batches)

    def settle(self) -> None:
        """End the step that was begun, if any. One left by `break` counts when a loop goes on."""
        if self._unfinished:
            progress, self._unfinished = self._unfinished, None
            self._advance(progress)
            RECORDER.number_step(progress.step)
            if self._saving:
                self._saving.after_step(progress)

    def end_epoch(self) -> None:
        self.settle()
        self._advance(replace(self.progress, epoch=self.progress.epoch + 1, batches=0))

    def _advance(self, progress: Progress) -> None:
        self.progress = progress
        if self._guard:
            self._live.origin = self._origin
            self._guard.mark(progress)

    def _close(self) -> None:
        self._open = False
        if self._guard:
            self._guard.close()
        if self._saving:
            self._saving.close()

    def _end(self) -> None:
        self._ended = True
        self._close()
        if self._saving:
            self._saving.abandon()
        # A Resume that outlives the function must not keep the old groups or copies alive.
        self._saving = self._guard = self._group = self.peers.group = None
        del self._live
