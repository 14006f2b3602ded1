"""Who a rank is in the current run of the wrapped function."""

import enum
from dataclasses import dataclass

__all__ = ["FrozenState", "Mode", "State"]


class Mode(enum.Enum):
    INITIALIZED = enum.auto()
    """No rank assignment has run yet."""
    ACTIVE = enum.auto()
    """Runs the function."""
    INACTIVE = enum.auto()
    """A spare."""
    TERMINATED = enum.auto()
    """Has left the job."""


@dataclass
class State:
    """What a rank assignment policy reads and changes. `FrozenState` describes the fields."""

    rank: int
    world_size: int
    active_rank: int | None = None
    active_world_size: int | None = None
    initial_rank: int | None = None
    initial_world_size: int | None = None
    iteration: int = 0
    mode: Mode = Mode.INITIALIZED
    fn_exception: BaseException | None = None

    def __post_init__(self) -> None:
        _default_to_current(self)

    def freeze(self) -> "FrozenState":
        # Not dataclasses.asdict, which copies deeply: many exceptions cannot be copied.
        return FrozenState(**{name: getattr(self, name) for name in State.__dataclass_fields__})


@dataclass(frozen=True)
class FrozenState:
    """What a hook is given.

    Attributes:
        rank, world_size: Among all ranks that are still in the job, spares included.
        active_rank, active_world_size: RANK and WORLD_SIZE as the function sees them.
            `active_rank` is None on a spare.
        initial_rank, initial_world_size: Those at launch, which no restart changes.
        iteration: The number of restarts so far.
        mode: INITIALIZED, ACTIVE, INACTIVE (a spare) or TERMINATED.
        fn_exception: The fault, only on the rank that caused it.
    """

    rank: int
    world_size: int
    active_rank: int | None = None
    active_world_size: int | None = None
    initial_rank: int | None = None
    initial_world_size: int | None = None
    iteration: int = 0
    mode: Mode = Mode.INITIALIZED
    fn_exception: BaseException | None = None

    def __post_init__(self) -> None:
        _default_to_current(self)


def _default_to_current(state: State | FrozenState) -> None:
    if state.initial_rank is None:
        object.__setattr__(state, "initial_rank", state.rank)
    if state.initial_world_size is None:
        object.__setattr__(state, "initial_world_size", state.world_size)
