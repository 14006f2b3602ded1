"""Keeps an abort from spoiling an update, and an update from using an aborted collective.

On a CPU, a collective that returns has succeeded. On GPUs a commit vote has to pass first:
- With `undo` the vote is at the boundary, since a wrong update can be taken back.
- Otherwise it precedes the update. The GPU skips the update if it can, or else the CPU waits.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

from nvres import api, device
from nvres.log import warn_once
from nvres.rank.errors import PeerIsOut
from nvres.rank.runtime import Runtime
from nvres.torch_private import nccl
from nvres.torch_private.groups import default_group
from nvres.training.memory.backups import History, PeerBackups
from nvres.training.memory.commit_votes import MAX_VOTES_AHEAD, CommitVotes, UpdateSkipper
from nvres.training.memory.own_state import OwnStateReader
from nvres.training.memory.rollback import Point, Rollback
from nvres.training.peers import Peers
from nvres.training.state.values import LoopState, Position, StateVersion

# A restart waits only this long, since the step may be stuck in a collective with a lost peer.
_HOLD_SECONDS = 1.0
_PEER_SECONDS = 2.0
ReadLoopState = Callable[[], LoopState]


class UpdateGuard:
    """Takes a savepoint at each boundary, and delays a restart from an update to the step's end.

    The delay only saves work: `Rollback` decides whether the state is consistent. A rank gives up
    the last boundary's weights only once the peers that it backs up have come as far. So if one of
    them is killed, this rank has the weights that go with that peer's last own state.
    """

    def __init__(
        self, rollback: Rollback, backups: PeerBackups, loop_state: ReadLoopState, runtime: Runtime
    ) -> None:
        self.backups, self._interrupt, self._gate = backups, runtime.interrupt, runtime.gate
        self._rollback, self._loop_state = rollback, loop_state
        self._optimizers = rollback.objects.stepping
        self._own_states = OwnStateReader(rollback)
        self._hooks: list[Any] = []
        self._holding = self._has_peers = False
        self._gate.resumed.update(self._optimizers)

    def begin(self, version: StateVersion, position: Position) -> None:
        self._first = self._observe(version, position)
        self._rollback.add_savepoint(self._first)

    def connect(self, peers: Peers) -> None:
        self.backups.connect(peers)
        self._has_peers = True
        # The first round shows which tensors differ between ranks, and the second sends those.
        for _ in range(2):
            self._send(self._first)
            self.backups.wait(self._first.version)
        del self._first

    def open(self) -> None:
        hook = torch.compiler.disable(self._before_update)
        self._hooks = [optimizer.register_step_pre_hook(hook) for optimizer in self._optimizers]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        # A generator's finalizer may be calling this, and would swallow the interrupt.
        self._release(deliver=False)

    def at_boundary(self, version: StateVersion, position: Position, *, ends_step: bool) -> None:
        self._gate.wait_for_collectives()  # A script may begin to use its GPU only inside the loop.
        can_go_back = self._rollback.undoes or not (ends_step or self._holding)
        if not can_go_back:
            self._hold()
        self._send(point := self._observe(version, position))
        if can_go_back:
            # Ranks whose epochs are of different lengths begin a loop at different steps.
            self._wait(version if ends_step else version._replace(step=0), ends_step)
            self._hold()
        self._rollback.add_savepoint(point)
        self._release()

    def skip_boundary(self, version: StateVersion) -> None:
        """Passes a boundary with no savepoint, as while gradients accumulate."""
        self._version = version

    def history(self) -> History:
        """Closes the backups after an abort, and returns the own states that this rank holds."""
        history = self.backups.close()
        own = history.get(self.backups.rank, [])
        if own and own[-1].version.update:
            with suppress(Exception):  # An object may be unable to give its state in mid-step.
                own[-1] = self._own_states.amended(self._observe(own[-1].version, self._position))
        return history

    def votes_passed(self) -> int:
        """How many commit votes have passed, once an abort has let the device finish."""
        return 0

    def _before_update(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._rollback.undoes:
            self._gate.wait_for_collectives()
            self._send_before_update()
            self._wait(self._version, is_in_step=True)
            self._rollback.update_begins()
            self._hold()

    def _observe(self, version: StateVersion, position: Position) -> Point:
        self._version, self._position = version, position
        return self._rollback.observe(version, position, self._loop_state())

    def _send_before_update(self) -> None:
        if self._has_peers:
            version = self._version._replace(update=self._version.update + 1)
            self._send(self._observe(version, self._position))

    def _send(self, point: Point) -> None:
        if self._has_peers:
            for ours, theirs in self.backups.pairs():
                self._own_states.compare(ours, theirs)
            self.backups.send(self._own_states.take(point))

    def _wait(self, version: StateVersion | None, is_in_step: bool) -> None:
        if self._has_peers:
            with api.section("checkpoint", kind="wait"):
                self.backups.wait(version, _PEER_SECONDS if is_in_step else math.inf)

    def _is_worth_holding(self) -> bool:
        return True

    def _hold(self) -> None:
        if not self._holding:
            self._interrupt.hold(_HOLD_SECONDS, self._is_worth_holding)
            self._holding = True

    def _release(self, *, deliver: bool = True) -> None:
        if self._holding:
            self._holding = False
            self._interrupt.release(deliver=deliver)


class GpuUpdateGuard(UpdateGuard):
    """Adds commit votes. Own state is sent before its vote, so a passed vote proves it was."""

    def __init__(
        self,
        rollback: Rollback,
        backups: PeerBackups,
        loop_state: ReadLoopState,
        runtime: Runtime,
        votes: CommitVotes,
    ) -> None:
        super().__init__(rollback, backups, loop_state, runtime)
        self._votes = votes
        self._skipper: UpdateSkipper | None = None
        # A GPU that skips an update goes on to send its peers gradients of the old weights, and
        # only a vote among them all keeps those from being used.
        if votes.group is not None and not rollback.undoes:
            self._skipper = UpdateSkipper.of(rollback.objects)
        self._voted_at: dict[str, int | None] | None = None
        """How many collectives had been queued at this step's last vote."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if any(group.get("capturable", True) for group in groups) and device.has_graphs():
            self._note_graph()
        self._gate.queued.append(self)

    def open(self) -> None:
        super().open()
        if self._skipper:
            hook = torch.compiler.disable(self._after_update)
            self._hooks.append(self._optimizers[0].register_step_post_hook(hook))

    def close(self) -> None:
        self._end_failed_update()
        super().close()

    def at_boundary(self, version: StateVersion, position: Position, *, ends_step: bool) -> None:
        rollback, votes = self._rollback, self._votes
        self._end_failed_update()
        self._hold()
        self._send(point := self._observe(version, position))
        if self._voted_at is None:
            self._wait(None, is_in_step=True)
            votes.cast()
        elif self._voted_at != device.collective_counts() or None in self._voted_at.values():
            self._gate.wait()  # Ranks without such collectives would not join a vote.
        unguarded = self._voted_at is None and not rollback.undoes
        votes.wait(MAX_VOTES_AHEAD if rollback.is_small and not unguarded else 0)
        self.check()
        if self._skipper:
            self._skipper.note_boundary()
        rollback.add_savepoint(point, votes.count, votes.passed)
        self._voted_at = None
        self._release()

    def votes_passed(self) -> int:
        device.wait_for_all_streams()
        return self._votes.passed

    def stop(self) -> None:
        self._votes.close()

    def check(self) -> None:
        if self._votes.has_failed:
            raise PeerIsOut

    def completed_step(self) -> int | None:
        return self._rollback.step_after(self._votes.passed)

    def _before_update(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        votes, skipper = self._votes, self._skipper
        if self._rollback.undoes:
            return
        if votes.is_capturing:
            self._note_graph()
            return
        self._send_before_update()
        self._wait(None, is_in_step=True)
        self._rollback.update_begins()
        self._hold()
        if skipper:
            skipper.look_for_other_changes()
        # A closure computes its gradients only now, so the boundary needs a vote of its own.
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        passes = votes.cast()
        if skipper and skipper.is_possible and not has_closure:
            # An interrupted optimizer could have counted a skipped step and not yet undone that.
            self._interrupt.is_deferred = True
            skipper.begin(passes)
        else:
            votes.wait()
            self.check()
        self._voted_at = None if has_closure else device.collective_counts()

    def _after_update(self, *_: object) -> None:
        if self._skipper and not self._votes.is_capturing:
            self._skipper.end()
            self._skipper.note_update()
        self._interrupt.is_deferred = False

    def _end_failed_update(self) -> None:
        """Torch calls no hook after an update that raised."""
        if self._skipper and self._skipper.is_on:
            self._skipper.end()
        self._interrupt.is_deferred = False

    def _is_worth_holding(self) -> bool:
        return self._votes.may_pass

    def _note_graph(self) -> None:
        self._rollback.objects.gradients.sees_updates = False
        if not self._rollback.undoes:
            self._rollback.sees_updates = False
            warn_once(
                "graphed update",
                "Resume cannot see an update that a CUDA graph replays, so a restart goes back to "
                "the last checkpoint; pass undo=True to go on from memory",
            )


def guard_for(
    rollback: Rollback, peers: Peers, history: History, loop_state: ReadLoopState, runtime: Runtime
) -> UpdateGuard:
    """Makes the guard that suits this rank's device. Every rank calls it."""
    backups = PeerBackups(peers.rank, history, runtime)
    index, world = device.index_for(rollback.objects.parameters), default_group()
    # Without `per_rank`, all ranks update the same objects at once.
    has_nccl = world is not None and nccl.backend_of(world) is not None
    together = has_nccl and not rollback.objects.per_rank
    votes_alone = not together or peers.maximum(int(index is None)) == [1]
    if index is None or not nccl.backends():
        return UpdateGuard(rollback, backups, loop_state, runtime)
    votes = CommitVotes(index, None if votes_alone else world)
    return GpuUpdateGuard(rollback, backups, loop_state, runtime, votes)
