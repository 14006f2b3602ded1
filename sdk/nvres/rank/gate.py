"""What every update, `atomic()` block and checkpoint passes on its way from the GPU.

An aborted NCCL collective ends with garbage and no error, long after the CPU queued it, and on the
peers too. Every rank closes its gate before any rank aborts, so what the device has finished while
the gate is open is sound.
"""

import weakref
from typing import Protocol

from nvres import device
from nvres.rank.errors import RankShouldRestart


class QueuedWork(Protocol):
    """Steps that have passed the gate on the CPU, and that the device has yet to reach."""

    def stop(self) -> None:
        """Has the device skip their updates. Any thread may call it, and it never waits."""

    def check(self) -> None:
        """Raises PeerIsOut if the device has left one of them undone."""

    def completed_step(self) -> int | None: ...


class Gate:
    def __init__(self) -> None:
        self.resumed: weakref.WeakSet[object] = weakref.WeakSet()
        """The optimizers whose updates a `Resume` takes through the gate."""
        self.reset()

    def reset(self) -> None:
        self.is_closed = False
        self.queued: list[QueuedWork] = []
        self.checked_counts: dict[str, int | None] = {}
        """How many collectives had been queued when the device was last waited for."""

    def wait(self) -> None:
        """Waits for all that this thread has queued, and raises unless its results are sound."""
        device.wait()
        self.checked_counts = device.collective_counts()
        self.check()

    def wait_for_collectives(self) -> None:
        """Like `wait`, but a job that has no collectives on a GPU is not held up."""
        if device.initialized() and device.collective_counts():
            self.wait()

    def check(self) -> None:
        if self.is_closed:
            raise RankShouldRestart
        for work in self.queued:
            work.check()
