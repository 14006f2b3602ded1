"""Restart a training function in place, in the vocabulary of nvidia-resiliency-ext."""

import importlib
from typing import TYPE_CHECKING, Any

from nvres.inprocess.compose import Compose
from nvres.inprocess.state import FrozenState, Mode, State

if TYPE_CHECKING:
    from nvres.inprocess import (
        abort,
        completion,
        exception,
        finalize,
        health_check,
        initialize,
        monitor_thread,
        nested_restarter,
        rank_assignment,
        state,
        terminate,
    )
    from nvres.inprocess.call_wrapper import CallWrapper
    from nvres.inprocess.wrapper import Wrapper

__all__ = [
    "CallWrapper",
    "Compose",
    "FrozenState",
    "Mode",
    "State",
    "Wrapper",
    "abort",
    "completion",
    "exception",
    "finalize",
    "health_check",
    "initialize",
    "monitor_thread",
    "nested_restarter",
    "rank_assignment",
    "state",
    "terminate",
]

_HOMES = {"CallWrapper": "call_wrapper", "Wrapper": "wrapper"}


def __getattr__(name: str) -> Any:
    # On demand, so that the pure parts of this package can be used without loading torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
