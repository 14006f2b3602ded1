"""Hooks that free this rank from its peers. They run on another thread than the function."""

import abc

from nvres.inprocess.state import FrozenState
from nvres.rank.restart.aborter import abort_communicators

__all__ = ["Abort", "AbortTorchDistributed"]


class Abort(abc.ABC):
    """An exception from it is logged, and the restart goes on."""

    @abc.abstractmethod
    def __call__(self, state: FrozenState) -> FrozenState: ...


class AbortTorchDistributed(Abort):
    """Makes every pending and later operation on torch's process groups fail at once."""

    def __call__(self, state: FrozenState) -> FrozenState:
        abort_communicators()
        return state
