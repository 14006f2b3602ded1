"""What has been decided about a job's slow hosts. `stragglers.py` makes the decisions."""

from collections.abc import Iterable

from msgspec import Struct

from nvres_collector.control.changes import Part

ASKED_BY = "--evict-stragglers"
"""An eviction's restart is recorded as an order from this sender."""


class Eviction(Struct, frozen=True):
    """The slow nodes that one restart replaces, and what the job was like with them."""

    ranks: dict[str, tuple[int, ...]]
    """The slow ranks of each node, by its id."""
    why: str
    share: float
    """How much of each step their replacement is expected to win back."""
    step_seconds: float
    world_size: int


class Evictions(Part, frozen=True):
    startup_seconds: float | None = None
    """From starting the first workers until all had finished a step."""
    planned: Eviction | None = None
    """It counts only while its request waits for a checkpoint."""
    unchecked: Eviction | None = None
    """It has been carried out, and whether it helped is not known yet."""
    held_back: tuple[str, ...] = ()
    """The evicted nodes that are still out of the job."""
    slow_anywhere: tuple[int, ...] = ()
    """The ranks that another host did not help."""
    unsaved_in: int | None = None
    """The generation in which a request for a checkpoint gave none to go on from."""

    def note_startup(self, seconds: float) -> None:
        self._change(startup_seconds=seconds)

    def plan(self, eviction: Eviction) -> None:
        self._change(planned=eviction)

    def note_unsaved(self, generation: int) -> None:
        self._change(unsaved_in=generation)

    def begin(self, eviction: Eviction) -> None:
        self._change(planned=None, unchecked=eviction, held_back=(*self.held_back, *eviction.ranks))

    def end_check(self) -> None:
        self._change(unchecked=None)

    def release(self, node: str, slow_anywhere: Iterable[int] = ()) -> None:
        self._change(
            held_back=tuple(each for each in self.held_back if each != node),
            slow_anywhere=tuple(sorted({*self.slow_anywhere, *slow_anywhere})),
        )
