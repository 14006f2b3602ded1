"""Hooks that free this rank from its peers. They run on another thread than the function."""

import abc

from nvres import device
from nvres.inprocess.state import FrozenState
from nvres.torch_private import gloo, group_restart

__all__ = ["Abort", "AbortTorchDistributed"]

_NCCL_SECONDS = 60.0


class Abort(abc.ABC):
    """An exception from it is logged, and the restart goes on."""

    @abc.abstractmethod
    def __call__(self, state: FrozenState) -> FrozenState: ...


class AbortTorchDistributed(Abort):
    """Makes every pending and later operation on torch's process groups fail at once."""

    def __call__(self, state: FrozenState) -> FrozenState:
        abort_communicators()
        return state


def abort_communicators() -> None:
    gloo.cut_connections()
    try:
        device.abort_collectives(_NCCL_SECONDS)
    finally:
        group_restart.cut_store_connections()
