"""Keeps an abort from spoiling an update, and an update from using an aborted collective."""

from typing import Any

import torch
from torch.optim import Optimizer

from nvres import device
from nvres.inprocess.interrupt import INTERRUPT
from nvres.inprocess.monitor_thread import RankShouldRestart
from nvres.training.boundary import Boundary
from nvres.training.progress import Progress

# The rest of a step may hold a collective that an interrupted peer never joins.
_PATIENCE_SECONDS = 1.0


class Guard:
    """Holding off the interrupt only saves work. Whether the state is whole, `Boundary` knows."""

    def __init__(self, boundary: Boundary, objects: dict[str, Any]) -> None:
        self._boundary = boundary
        self._optimizers = [thing for thing in objects.values() if isinstance(thing, Optimizer)]
        self._hooks: list[Any] = []
        self._holding = self._checked = False

    def open(self) -> None:
        hook = torch.compiler.disable(self._before_update)
        self._hooks = [optimizer.register_step_pre_hook(hook) for optimizer in self._optimizers]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        # This may be a finalizer, which would swallow the interrupt.
        self._release(deliver=False)

    def mark(self, progress: Progress) -> None:
        if not self._checked:
            check_collectives()
        self._hold()
        self._boundary.mark(progress)
        self._checked = False
        self._release()

    def _before_update(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        check_collectives()
        if not self._boundary.undoes:
            self._hold()
        self._boundary.update_begins()
        # A closure computes its gradients only now, so the boundary has to check again.
        self._checked = not any(map(callable, (*args[1:], *kwargs.values())))

    def _hold(self) -> None:
        if not self._holding:
            INTERRUPT.hold(patience=_PATIENCE_SECONDS)
            self._holding = True

    def _release(self, *, deliver: bool = True) -> None:
        if self._holding:
            self._holding = False
            INTERRUPT.release(deliver=deliver)


def check_collectives() -> None:
    """An aborted NCCL collective ends with garbage and no error, long after the CPU queued it.

    `aborting` is set before any abort, so what finished while it was unset is sound.
    """
    device.wait()
    if INTERRUPT.aborting:
        raise RankShouldRestart
