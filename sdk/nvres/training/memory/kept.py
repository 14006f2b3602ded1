"""What a process keeps of its training state from an abort until the next run has recovered."""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from nvres.rank.runtime import Runtime
from nvres.training.memory.backups import History
from nvres.training.memory.guard import ReadLoopState, guard_for
from nvres.training.memory.rollback import Rollback, StateLost
from nvres.training.peers import Peers
from nvres.training.state.holding import HeldState
from nvres.training.state.values import (
    MAX_COPY_BYTES,
    ObjectState,
    Position,
    StateVersion,
    TrainingState,
    is_dense,
    size_in_bytes,
)

TensorKey = tuple[str, str]
"""An object's name, and the path of a tensor in its state."""


class KeptState:
    """What a process holds from an abort until the next run has recovered.

    The tensors of `state` stay on their device, and are those that were trained wherever nothing
    else can reach them. So whoever loads them may keep them, but must not write to them before the
    recovery is complete.
    """

    def __init__(
        self, rollback: Rollback, peers: Peers, history: History, runtime: Runtime, generation: int
    ) -> None:
        objects = rollback.objects
        self.version: StateVersion | None = None
        self.state: TrainingState | None = None
        """None, like `version`, if the state was lost. `why_lost` then says why."""
        self.why_lost = ""
        self.digests: dict[TensorKey, Hashable] = {}
        """For the weights in `state`. They are equal on ranks that hold a tensor alike."""
        self.generation, self.rank, self.world_size = generation, peers.rank, peers.size
        self.history = history
        self.reached = 0
        """How many steps this rank had completed."""
        self.saved: int | None = None
        """The step of the newest checkpoint."""
        self.parameters = [weakref.ref(each) for each in objects.parameters]
        """These show whether the next run trains the very same objects."""
        self.as_built, self.changed_early = objects.as_built, rollback.changed_early
        self._optimizers = weakref.WeakSet(objects.optimizers)
        self._runtime = runtime
        self._held: HeldState | None = None

    def fill(self, rollback: Rollback, passed: int) -> None:
        """Takes the state that the objects had when that many commit votes had passed."""
        objects = rollback.objects
        version, found = rollback.roll_back(passed)
        if non_finite := objects.as_built.non_finite(found.objects):
            raise StateLost(f"after {version.step} steps, {non_finite}")
        known = rollback.digests_by_address(passed)
        self.digests = {
            (name, path): (tensor.shape, tensor.dtype, known[tensor.data_ptr()])
            for name, each in found.objects.items()
            for path, tensor in each.tensors.items()
            if is_dense(tensor) and tensor.data_ptr() in known
        }
        states = {n: replace(s, layout=objects.layout(n, s)) for n, s in found.objects.items()}
        self._held = HeldState(states, objects)
        self.version, self.state = version, replace(found, objects=states)

    @contextmanager
    def lost_on_error(self) -> Iterator[None]:
        try:
            yield
        except StateLost as problem:
            self._drop(str(problem))
        except Exception as error:
            self._drop(f"rank {self.rank} could not keep its state ({error})")

    def settle(self) -> None:
        """Secures the state against the next run. Call it once the last run's objects are freed."""
        if self._runtime.generation != self.generation:
            # A run has failed before it took this up, perhaps for lack of the device's memory.
            self.move_to_host()
        if self._held:
            with self.lost_on_error():
                self._held.secure()

    def take_up(self) -> None:
        """Call this as a recovery begins, before reading `state`."""
        if self._held:
            self._held.release()

    def move_to_host(self) -> None:
        """Frees the device's memory for another state, and keeps this one."""
        if self._held:
            with self.lost_on_error():
                self._held.move_to_host()

    def make_room(self) -> None:
        """Frees memory for a state that replaces this one. A large state is lost by that."""
        if self._held and self._held.size > MAX_COPY_BYTES:
            self._drop(f"rank {self.rank} had given up its state to make room for another")
        for optimizer in self._optimizers:  # These have outlived the function.
            if size_in_bytes(ObjectState.of(optimizer).tensors.values()) > MAX_COPY_BYTES:
                optimizer.state.clear()

    def _drop(self, why: str) -> None:
        self.version = self.state = self._held = None
        self.why_lost = why


class StateKeeper:
    """Gives each boundary its version. Every rank makes one at the same point."""

    def __init__(
        self,
        rollback: Rollback,
        peers: Peers,
        history: History,
        loop_state: ReadLoopState,
        runtime: Runtime,
    ) -> None:
        self._rollback, self._peers, self._runtime = rollback, peers, runtime
        self._generation, self._loops, self._completed = runtime.generation, 0, 0
        self.version: StateVersion | None = None
        """That of the last boundary."""
        runtime.gate.wait()  # DDP's broadcast of the weights may still be queued.
        rollback.objects.gradients.note_boundary(ends_step=False)
        self.guard = guard_for(rollback, peers, history, loop_state, runtime)

    def begin(self, version: StateVersion | None, position: Position) -> None:
        """Takes the first savepoint. State that came from memory keeps its `version`."""
        self._completed = position.step
        self.guard.begin(version or StateVersion(self._generation, 0, position.step), position)

    def at_boundary(self, position: Position, *, ends_step: bool) -> None:
        self._loops += not ends_step
        version = self.version = StateVersion(self._generation, self._loops, position.step)
        # While gradients accumulate, the weights are still those of the last savepoint.
        if self._rollback.objects.gradients.are_accumulating:
            self.guard.skip_boundary(version)
        else:
            self.guard.at_boundary(version, position, ends_step=ends_step)
        self._completed = position.step

    def keep(self, history: History) -> KeptState:
        """Rolls the objects back after an abort, and holds on to their state."""
        rollback, passed = self._rollback, 0
        kept = KeptState(rollback, self._peers, history, self._runtime, self._generation)
        with kept.lost_on_error():
            passed = self.guard.votes_passed()
            kept.fill(rollback, passed)
        completed = self._completed if rollback.is_last(passed) else 0
        kept.reached = max(rollback.step_after(passed), completed)
        rollback.objects.gradients.drop()  # A model that outlives the function would keep them.
        return kept
