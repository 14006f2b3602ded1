"""What a process keeps of its training state from an abort until the next run has recovered."""

import weakref
from dataclasses import dataclass, replace

from torch import Tensor

from nvres.rank.runtime import Runtime
from nvres.training.memory.backups import History
from nvres.training.memory.guard import ReadLoopState, guard_for
from nvres.training.memory.rollback import Rollback, StateLost
from nvres.training.peers import Peers
from nvres.training.state.objects import AsBuilt
from nvres.training.state.values import Position, StateVersion, TrainingState


@dataclass
class KeptState:
    """What a process holds from an abort until the next run has recovered."""

    version: StateVersion | None
    state: TrainingState | None
    """None, like `version`, if the state was lost. `why_lost` then says why."""
    why_lost: str
    generation: int
    rank: int
    world_size: int
    history: History
    reached: int
    """How many steps this rank had completed."""
    parameters: list[weakref.ref[Tensor]]
    """These show whether the next run trains the very same objects."""
    as_built: AsBuilt
    changed_early: set[int]
    saved: int | None = None
    """The step of the newest checkpoint."""

    def settle(self) -> None:
        """Secures the state against the next run. Call it once the last run's objects are freed."""

    def take_up(self) -> None:
        """Call this as a recovery begins, before reading `version` or `state`."""

    def move_to_host(self) -> None:
        """Frees the device's memory for another state, and keeps this one."""

    def make_room(self) -> None:
        """Frees memory for a state that replaces this one. A large state may be lost by that."""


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
        self._rollback, self._peers = rollback, peers
        self._generation, self._loops, self._completed = runtime.generation, 0, 0
        runtime.gate.wait()  # DDP's broadcast of the weights may still be queued.
        rollback.objects.gradients.note_boundary(ends_step=False)
        self.guard = guard_for(rollback, peers, history, loop_state, runtime)

    def begin(self, version: StateVersion | None, position: Position) -> None:
        """Takes the first savepoint. State that came from memory keeps its `version`."""
        self._completed = position.step
        self.guard.begin(version or StateVersion(self._generation, 0, position.step), position)

    def at_boundary(self, position: Position, *, ends_step: bool) -> None:
        self._loops += not ends_step
        version = StateVersion(self._generation, self._loops, position.step)
        # While gradients accumulate, the weights are still those of the last savepoint.
        if self._rollback.objects.gradients.are_accumulating:
            self.guard.skip_boundary(version)
        else:
            self.guard.at_boundary(version, position, ends_step=ends_step)
        self._completed = position.step

    def keep(self, history: History) -> KeptState:
        """Rolls the objects back after an abort, and copies their state to host memory."""
        rollback, objects, peers = self._rollback, self._rollback.objects, self._peers
        version, state, why_lost, passed = None, None, "", 0
        try:
            passed = self.guard.votes_passed()
            reached, found = rollback.roll_back(passed)
            if non_finite := objects.as_built.non_finite(found.objects):
                raise StateLost(f"after {reached.step} steps, {non_finite}")
            states = {n: replace(s, layout=objects.layout(n, s)) for n, s in found.objects.items()}
            version, state = reached, replace(found, objects=states)
        except StateLost as problem:
            why_lost = str(problem)
        except Exception as error:
            why_lost = f"rank {peers.rank} could not keep its state ({error})"
        return KeptState(
            version,
            state,
            why_lost,
            self._generation,
            peers.rank,
            peers.size,
            history,
            max(rollback.step_after(passed), self._completed if rollback.is_last(passed) else 0),
            [weakref.ref(each) for each in objects.parameters],
            objects.as_built,
            rollback.changed_early,
        )
