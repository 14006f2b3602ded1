"""Keeps an abort from spoiling an update, and an update from using an aborted collective.

On a CPU a collective that returns has succeeded. On GPUs a vote has to pass first:
- with `undo`, at the boundary, since an update that was wrong can be taken back;
- else before the update, which the GPU skips if it can, and which otherwise the CPU waits with.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

import nvres
from nvres import device
from nvres.inprocess.gate import GATE, PeerIsOut
from nvres.inprocess.kept_models import RESUMED
from nvres.log import warn_once
from nvres.rank.runtime import get_runtime
from nvres.torch_private import nccl
from nvres.training.boundary import Boundary, Point
from nvres.training.mirror import History, Mirror
from nvres.training.objects import Objects
from nvres.training.parts import Notes
from nvres.training.peers import Peers, default_group
from nvres.training.progress import Age, Progress
from nvres.training.skipping import Skipping
from nvres.training.snapshots import Snapshots
from nvres.training.votes import MOST_AHEAD, Votes

# The rest of a step may hold a collective that an interrupted peer never joins.
_PATIENCE_SECONDS = 1.0
_PEER_SECONDS = 2.0


class Guard:
    """Holding off the interrupt only saves work. Whether the state is whole, `Boundary` knows.

    A rank gives up the last boundary's weights only once the peers whose snapshots it keeps have
    come as far. So if one of them is killed, this rank has weights to go with its last snapshot.
    """

    def __init__(
        self, boundary: Boundary, objects: Objects, mirror: Mirror, notes: Callable[[], Notes]
    ) -> None:
        self.mirror = mirror
        self._boundary, self._optimizers, self._notes = boundary, objects.stepping, notes
        self._snapshots = Snapshots(boundary, objects.buffers)
        self._hooks: list[Any] = []
        self._holding = self._has_peers = False
        RESUMED.update(self._optimizers)

    def begin(self, age: Age, progress: Progress) -> None:
        self._first = self._observe(age, progress)
        self._boundary.mark(self._first)

    def connect(self, peers: Peers) -> None:
        self.mirror.connect(peers)
        self._has_peers = True
        # The first round shows which tensors differ between ranks, and the second sends those.
        for _ in range(2):
            self._send(self._first)
            self.mirror.wait(self._first.age)
        del self._first

    def open(self) -> None:
        hook = torch.compiler.disable(self._before_update)
        self._hooks = [optimizer.register_step_pre_hook(hook) for optimizer in self._optimizers]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        # This may be a finalizer, which would swallow the interrupt.
        self._release(deliver=False)

    def mark(self, age: Age, progress: Progress, *, ends_step: bool) -> None:
        GATE.wait_for_collectives()  # A script may begin to use its GPU only inside the loop.
        can_go_back = self._boundary.undoes or not (ends_step or self._holding)
        if not can_go_back:
            self._hold()
        self._send(point := self._observe(age, progress))
        if can_go_back:
            # Ranks whose epochs are of different lengths begin a loop at different steps.
            self._wait(age if ends_step else age._replace(step=0), ends_step)
            self._hold()
        self._boundary.mark(point)
        self._release()

    def pass_by(self, age: Age) -> None:
        """For a boundary that gets no mark."""
        self._age = age

    def history(self) -> History:
        """After an abort."""
        history = self.mirror.close()
        own = history.get(self.mirror.rank, [])
        if own and own[-1].age.update:
            with suppress(Exception):  # An object may be unable to give its state in mid-step.
                own[-1] = self._snapshots.amended(self._observe(own[-1].age, self._progress))
        return history

    def passed(self) -> int:
        """For `Boundary`, after an abort: how many votes."""
        return 0

    def _before_update(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._boundary.undoes:
            GATE.wait_for_collectives()
            self._send_before_update()
            self._wait(self._age, is_in_step=True)
            self._boundary.update_begins()
            self._hold()

    def _observe(self, age: Age, progress: Progress) -> Point:
        self._age, self._progress = age, progress
        return self._boundary.observe(age, progress, self._notes())

    def _send_before_update(self) -> None:
        if self._has_peers:
            age = self._age._replace(update=self._age.update + 1)
            self._send(self._observe(age, self._progress))

    def _send(self, point: Point) -> None:
        if self._has_peers:
            for ours, theirs in self.mirror.pairs():
                self._snapshots.compare(ours, theirs)
            self.mirror.send(self._snapshots.take(point))

    def _wait(self, age: Age | None, is_in_step: bool) -> None:
        if self._has_peers:
            with nvres.section("checkpoint", kind="wait"):
                self.mirror.wait(age, _PEER_SECONDS if is_in_step else math.inf)

    def _is_worth_holding(self) -> bool:
        return True

    def _hold(self) -> None:
        if not self._holding:
            get_runtime().interrupt.hold(_PATIENCE_SECONDS, self._is_worth_holding)
            self._holding = True

    def _release(self, *, deliver: bool = True) -> None:
        if self._holding:
            self._holding = False
            get_runtime().interrupt.release(deliver=deliver)


class GpuGuard(Guard):
    """A snapshot goes out before its vote, so a vote that has passed proves that it has."""

    def __init__(
        self,
        boundary: Boundary,
        objects: Objects,
        mirror: Mirror,
        notes: Callable[[], Notes],
        votes: Votes,
        *,
        may_skip: bool,
    ) -> None:
        super().__init__(boundary, objects, mirror, notes)
        self._votes, self._gradients = votes, objects.gradients
        self._skipping: Skipping | None = None
        if may_skip and not boundary.undoes:
            self._skipping = Skipping.of(objects.scripts, boundary.parameters)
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

    def mark(self, age: Age, progress: Progress, *, ends_step: bool) -> None:
        boundary, votes = self._boundary, self._votes
        self._end_failed_update()
        self._hold()
        self._send(point := self._observe(age, progress))
        if self._voted_at is None:
            self._wait(None, is_in_step=True)
            votes.cast()
        elif self._voted_at != device.collective_counts() or None in self._voted_at.values():
            GATE.wait()  # Not a vote, which ranks without such collectives would not join.
        unguarded = self._voted_at is None and not boundary.undoes
        votes.wait(MOST_AHEAD if boundary.is_light and not unguarded else 0)
        self.check()
        if self._skipping:
            self._skipping.note_boundary()
        boundary.mark(point, votes.count, votes.passed)
        self._voted_at = None
        self._release()

    def passed(self) -> int:
        device.wait_for_all_streams()
        return self._votes.passed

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
        self._send_before_update()
        self._wait(None, is_in_step=True)
        self._boundary.update_begins()
        self._hold()
        if skipping:
            skipping.look_for_other_changes()
        # A closure computes its gradients only now, so the boundary needs a vote of its own.
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        passes = votes.cast()
        if skipping and skipping.is_possible and not has_closure:
            # Cut short, it would have counted the step and not yet taken that back.
            get_runtime().interrupt.is_deferred = True
            skipping.begin(passes)
        else:
            votes.wait()
            self.check()
        self._voted_at = None if has_closure else device.collective_counts()

    def _after_update(self, *_: object) -> None:
        if self._skipping and not self._votes.is_capturing:
            self._skipping.end()
            self._skipping.note_update()
        get_runtime().interrupt.is_deferred = False

    def _end_failed_update(self) -> None:
        """Torch calls no hook after an update that raised."""
        if self._skipping and self._skipping.is_on:
            self._skipping.end()
        get_runtime().interrupt.is_deferred = False

    def _is_worth_holding(self) -> bool:
        return self._votes.may_pass

    def _note_graph(self) -> None:
        self._gradients.sees_updates = False
        if not self._boundary.undoes:
            self._boundary.sees_updates = False
            warn_once(
                "graphed update",
                "Resume cannot see an update that a CUDA graph replays, so a restart goes back to "
                "the last checkpoint; pass undo=True to go on from memory",
            )


def guard_for(
    boundary: Boundary, objects: Objects, peers: Peers, mirror: Mirror, notes: Callable[[], Notes]
) -> Guard:
    """Every rank calls it."""
    index, world = device.index_for(boundary.parameters), default_group()
    # Without `per_rank`, all ranks update the same objects at once.
    together = not objects.per_rank and world is not None and nccl.backend_of(world) is not None
    apart = not together or peers.highest(int(index is None)) == [1]
    if index is None or not nccl.backends():
        return Guard(boundary, objects, mirror, notes)
    # A GPU that skips an update goes on to send its peers gradients of the old weights, and only
    # a vote among them all keeps those from being used.
    votes = Votes(index, None if apart else world)
    return GpuGuard(boundary, objects, mirror, notes, votes, may_skip=not apart)
