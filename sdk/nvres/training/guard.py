"""Keeps an abort from spoiling an update, and an update from using an aborted collective.

On a CPU a collective that returns has succeeded. On GPUs a vote has to pass first:
- with `undo`, at the boundary, since an update that was wrong can be taken back;
- else before the update, which the GPU skips if it can, and which otherwise the CPU waits with.
"""

from typing import Any

import torch
from torch.optim import Optimizer

from nvres import device
from nvres.inprocess.gate import GATE, PeerIsOut
from nvres.inprocess.interrupt import INTERRUPT
from nvres.inprocess.kept_models import RESUMED
from nvres.log import warn_once
from nvres.torch_private import nccl
from nvres.training.boundary import Boundary
from nvres.training.peers import Peers, default_group
from nvres.training.progress import Progress
from nvres.training.skipping import Skipping
from nvres.training.votes import MOST_AHEAD, Votes

# The rest of a step may hold a collective that an interrupted peer never joins.
_PATIENCE_SECONDS = 1.0


class Guard:
    """Holding off the interrupt only saves work. Whether the state is whole, `Boundary` knows."""

    def __init__(self, boundary: Boundary, objects: dict[str, Any]) -> None:
        self._boundary = boundary
        self._optimizers = [thing for thing in objects.values() if isinstance(thing, Optimizer)]
        self._hooks: list[Any] = []
        self._holding = False
        RESUMED.update(self._optimizers)

    def open(self) -> None:
        hook = torch.compiler.disable(self._before_update)
        self._hooks = [optimizer.register_step_pre_hook(hook) for optimizer in self._optimizers]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        # This may be a finalizer, which would swallow the interrupt.
        self._release(deliver=False)

    def mark(self, progress: Progress) -> None:
        GATE.wait_for_collectives()  # A script may begin to use its GPU only inside the loop.
        self._hold()
        self._boundary.mark(progress)
        self._release()

    def passed(self) -> int:
        """For `Boundary`, after an abort: how many votes."""
        return 0

    def _before_update(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._boundary.undoes:
            GATE.wait_for_collectives()
            self._hold()
        self._boundary.update_begins()

    def _is_worth_holding(self) -> bool:
        return True

    def _hold(self) -> None:
        if not self._holding:
            INTERRUPT.hold(_PATIENCE_SECONDS, self._is_worth_holding)
            self._holding = True

    def _release(self, *, deliver: bool = True) -> None:
        if self._holding:
            self._holding = False
            INTERRUPT.release(deliver=deliver)


class GpuGuard(Guard):
    def __init__(
        self, boundary: Boundary, objects: dict[str, Any], votes: Votes, *, may_skip: bool
    ) -> None:
        super().__init__(boundary, objects)
        self._votes = votes
        self._skipping: Skipping | None = None
        if may_skip and not boundary.undoes:
            self._skipping = Skipping.of(objects, boundary.parameters)
        self._voted_at: dict[str, int | None] | None = None
        """How many collectives had been queued at this step's last vote."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if any(group.get("capturable", True) for group in groups) and device.has_graphs():
            self._note_graph()
        GATE.queued.append(self)

    def open(self) -> None:
        super().open()
        if self._skipping:
            hook = torch.compiler.disable(self._after_update)
            self._hooks.append(self._optimizers[0].register_step_post_hook(hook))

    def close(self) -> None:
        self._end_failed_update()
        super().close()

    def mark(self, progress: Progress) -> None:
        boundary, votes = self._boundary, self._votes
        self._end_failed_update()
        self._hold()
        if self._voted_at is None:
            votes.cast()
        elif self._voted_at != device.collective_counts() or None in self._voted_at.values():
            GATE.wait()  # Not a vote, which ranks without such collectives would not join.
        unguarded = self._voted_at is None and not boundary.undoes
        votes.wait(MOST_AHEAD if boundary.is_light and not unguarded else 0)
        self.check()
        if self._skipping:
            self._skipping.note_boundary(votes.count)
        boundary.mark(progress, votes.count, votes.passed)
        self._voted_at = None
        self._release()

    def passed(self) -> int:
        device.wait_for_all_streams()
        passed = self._votes.passed
        if self._skipping and self._skipping.differs_from_boundary(passed):
            self._boundary.update_begins()
        return passed

    def stop(self) -> None:
        self._votes.close()

    def check(self) -> None:
        if self._votes.has_failed:
            raise PeerIsOut

    def completed_step(self) -> int | None:
        return self._boundary.step_after(self._votes.passed)

    def _before_update(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        votes, skipping = self._votes, self._skipping
        if self._boundary.undoes:
            return
        if votes.is_capturing:
            self._note_graph()
            return
        self._hold()
        if skipping and skipping.finds_other_changes():
            self._boundary.update_begins()
        # A closure computes its gradients only now, so the boundary needs a vote of its own.
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        passes = votes.cast()
        if skipping and skipping.is_possible and not has_closure:
            # Cut short, it would have counted the step and not yet taken that back.
            INTERRUPT.is_deferred = True
            skipping.begin(passes)
        else:
            votes.wait()
            self.check()
        self._boundary.update_begins(votes.count)
        self._voted_at = None if has_closure else device.collective_counts()

    def _after_update(self, *_: object) -> None:
        if self._skipping and not self._votes.is_capturing:
            self._skipping.end()
            self._skipping.note_update()
        INTERRUPT.is_deferred = False

    def _end_failed_update(self) -> None:
        """Torch calls no hook after an update that raised."""
        if self._skipping and self._skipping.is_on:
            self._skipping.end()
            self._boundary.update_begins()
        INTERRUPT.is_deferred = False

    def _is_worth_holding(self) -> bool:
        return self._votes.may_pass

    def _note_graph(self) -> None:
        if not self._boundary.undoes:
            self._boundary.sees_updates = False
            warn_once(
                "graphed update",
                "Resume cannot see an update that a CUDA graph replays, so a restart goes back to "
                "the last checkpoint; pass undo=True to go on from memory",
            )


def guard_for(boundary: Boundary, objects: dict[str, Any], peers: Peers, alike: bool) -> Guard:
    """Every rank calls it. `alike` says that all of them update the same objects at once."""
    index, world = device.index_for(boundary.parameters), default_group()
    together = alike and world is not None and nccl.backend_of(world) is not None
    apart = not together or peers.highest(int(index is None)) == [1]
    if index is None or not nccl.backends():
        return Guard(boundary, objects)
    # A GPU that skips an update goes on to send its peers gradients of the old weights, and only
    # a vote among them all keeps those from being used.
    return GpuGuard(boundary, objects, Votes(index, None if apart else world), may_skip=not apart)
