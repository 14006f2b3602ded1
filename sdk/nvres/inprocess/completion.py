"""The hook for a job that has finished."""

import abc

from nvres.inprocess.state import FrozenState

__all__ = ["Completion"]


class Completion(abc.ABC):
    """Runs once the function has returned on every active rank, before `Wrapper` returns."""

    @abc.abstractmethod
    def __call__(self, state: FrozenState) -> FrozenState: ...
