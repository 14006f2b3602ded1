"""Hooks that run before each run of the function, once ranks are assigned."""

import abc

from nvres.inprocess.arguments import count, optional_count
from nvres.inprocess.exception import JobAbort
from nvres.inprocess.state import FrozenState

__all__ = ["Initialize", "RetryController"]


class Initialize(abc.ABC):
    """An `Exception` from it restarts the job; any other `BaseException` ends this rank."""

    @abc.abstractmethod
    def __call__(self, state: FrozenState) -> FrozenState: ...


class RetryController(Initialize):
    """Stops the job after `max_iterations` runs, or once too few ranks are left."""

    def __init__(
        self,
        max_iterations: int | None = None,
        min_world_size: int = 1,
        min_active_world_size: int = 1,
    ) -> None:
        self.max_iterations = optional_count("max_iterations", max_iterations)
        self.min_world_size = count("min_world_size", min_world_size)
        self.min_active_world_size = count("min_active_world_size", min_active_world_size)

    def __call__(self, state: FrozenState) -> FrozenState:
        active = state.world_size if state.active_world_size is None else state.active_world_size
        if self.max_iterations is not None and state.iteration >= self.max_iterations:
            raise JobAbort(f"the function has had its max_iterations={self.max_iterations} runs")
        if state.world_size < self.min_world_size:
            raise JobAbort(
                f"the world size is {state.world_size}, under min_world_size={self.min_world_size}"
            )
        if active < self.min_active_world_size:
            raise JobAbort(
                f"the active world size is {active}, "
                f"under min_active_world_size={self.min_active_world_size}"
            )
        return state
