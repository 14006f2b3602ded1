"""State that outlives the wrapped function, from an abort until the next run has taken it up."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch import Tensor

from nvres.inprocess.observers import AFTER_CALL, BEFORE_RERUN
from nvres.log import log
from nvres.training.boundary import Boundary
from nvres.training.parts import State


@dataclass(frozen=True)
class Origin:
    """Where and when a state was last advanced."""

    generation: int
    rank: int
    world_size: int


@dataclass(frozen=True)
class Kept:
    state: State | None
    """None if it was lost."""
    step: int
    origin: Origin
    parameters: list[weakref.ref[Tensor]]
    """Tell whether the next run trains the very same objects."""


@dataclass
class Live:
    boundary: Boundary
    origin: Origin
    close: Callable[[], None]
    passed: Callable[[], int]
    """How many of its votes, once the device has come to rest."""


_live: dict[Hashable, Live] = {}
_kept: dict[Hashable, Kept] = {}


def kept(key: Hashable) -> Kept | None:
    return _kept.get(key)


def follow(key: Hashable, live: Live) -> None:
    """From now on the objects hold the state, and are where it is salvaged from."""
    _live[key] = live
    _kept.pop(key, None)


def _salvage() -> None:
    """Must precede the next run, whose `DDP(model)` overwrites the weights with rank 0's."""
    while _live:
        key, live = _live.popitem()
        live.close()
        state, passed = None, 0
        try:
            passed = live.passed()
            state = live.boundary.salvage(passed)
        except Exception as error:
            log.warning("this rank's state could not be kept for the restart: %s", error)
        step = live.boundary.step_after(passed)
        parameters = [weakref.ref(parameter) for parameter in live.boundary.parameters[:1]]
        _kept[key] = Kept(state, step, live.origin, parameters)


def _forget() -> None:
    while _live:
        _live.popitem()[1].close()
    _kept.clear()


BEFORE_RERUN.append(_salvage)
AFTER_CALL.append(_forget)
