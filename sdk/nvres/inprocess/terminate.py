"""The hook for a rank that is leaving the job early."""

import abc

from nvres.inprocess.state import FrozenState

__all__ = ["Terminate"]


class Terminate(abc.ABC):
    """Runs just before `Wrapper` raises the exception that ends this rank."""

    @abc.abstractmethod
    def __call__(self, state: FrozenState) -> FrozenState: ...
