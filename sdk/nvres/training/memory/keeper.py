"""Follows a loop's boundaries, and after an abort leaves the state that outlives the function."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from nvres.rank.runtime import Runtime
from nvres.training.memory.backups import History, PeerBackups
from nvres.training.memory.guard import guard_for
from nvres.training.memory.rollback import Rollback, StateLost
from nvres.training.peers import Peers
from nvres.training.state.objects import AsBuilt, Objects
from nvres.training.state.values import LoopState, Position, StateVersion, TrainingState


@dataclass(frozen=True)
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


class StateKeeper:
    """Gives each boundary its version. Every rank makes one at the same point."""

    def __init__(
        self,
        rollback: Rollback,
        objects: Objects,
        peers: Peers,
        history: History,
        loop_state: Callable[[], LoopState],
        runtime: Runtime,
    ) -> None:
        self._rollback, self._objects, self._peers = rollback, objects, peers
        self._generation, self._loops, self._completed = runtime.generation, 0, 0
        runtime.gate.wait()  # DDP's broadcast of the weights may still be queued.
        objects.gradients.note_boundary(ends_step=False)
        backups = PeerBackups(peers.rank, history, runtime)
        self.guard = guard_for(rollback, objects, peers, backups, loop_state, runtime)

    def begin(self, version: StateVersion | None, position: Position) -> None:
        """Takes the first savepoint. State that came from memory keeps its `version`."""
        self._completed = position.step
        self.guard.begin(version or StateVersion(self._generation, 0, position.step), position)

    def at_boundary(self, position: Position, *, ends_step: bool) -> None:
        self._loops += not ends_step
        version = StateVersion(self._generation, self._loops, position.step)
        # While gradients accumulate, the weights are still those of the last savepoint.
        if self._objects.gradients.are_accumulating:
            self.guard.skip_boundary(version)
        else:
            self.guard.at_boundary(version, position, ends_step=ends_step)
        self._completed = position.step

    def keep(self, history: History, as_built: AsBuilt) -> KeptState:
        """Rolls the objects back after an abort, and copies their state to host memory."""
        rollback, peers = self._rollback, self._peers
        version, state, why_lost, passed = None, None, "", 0
        try:
            passed = self.guard.votes_passed()
            version, state = self._roll_back(passed, as_built)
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
            [weakref.ref(each) for each in rollback.parameters],
            as_built,
            rollback.changed_early,
        )

    def _roll_back(self, passed: int, as_built: AsBuilt) -> tuple[StateVersion, TrainingState]:
        version, state = self._rollback.roll_back(passed)
        if non_finite := as_built.non_finite(state.objects.items()):
            raise StateLost(f"after {version.step} steps, {non_finite}")
        objects = {
            name: replace(each, layout=as_built.layout(name, each, self._objects))
            for name, each in state.objects.items()
        }
        return version, replace(state, objects=objects)
