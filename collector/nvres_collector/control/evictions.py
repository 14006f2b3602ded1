"""What has been decided about a job's slow hosts. `stragglers.py` makes the decisions."""

from collections.abc import Iterable

from msgspec import Struct, field

from nvres_collector.control.changes import Part
from nvres_collector.control.members import Member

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
    is_trainer: bool = False
    """A trainer saves its checkpoint, and may not be one that would load it."""


class Evictions(Part, frozen=True):
    startup_seconds: float | None = None
    """From the start of the first workers until all had finished a step."""
    planned: Eviction | None = None
    """It counts only while its request waits for a checkpoint."""
    untried: dict[str, str] = field(default_factory=dict)
    """The spare that each evicted node gave way to, until the job has finished a step again."""
    unchecked: Eviction | None = None
    """It has been carried out, and whether it helped is not known yet."""
    held_back: tuple[str, ...] = ()
    """The nodes that an eviction has put out of the job, and that may yet be needed."""
    slow_anywhere: tuple[int, ...] = ()
    """The ranks that another host did not help."""
    profiled: dict[int, int] = field(default_factory=dict)
    """By initial rank, the incarnation that was last profiled. CUPTI may leave it slower."""
    called_off_at: float | None = None
    unsaved_in: int | None = None
    """The generation in which a request for a checkpoint gave none to go on from."""

    def note_startup(self, seconds: float) -> None:
        self._change(startup_seconds=seconds)

    def note_profiled(self, members: Iterable[Member]) -> None:
        for member in members:
            self._put("profiled", member.initial_rank, member.incarnation)

    def plan(self, eviction: Eviction) -> None:
        self._change(planned=eviction)

    def call_off(self, now: float) -> None:
        self._change(planned=None, called_off_at=now)

    def note_unsaved(self, generation: int) -> None:
        self._change(unsaved_in=generation)

    def begin(self, eviction: Eviction, spares: dict[str, str]) -> None:
        self._change(planned=None, untried=spares, unchecked=eviction)

    def note_first_step(self) -> None:
        self._change(untried={})

    def end_check(self) -> None:
        self._change(untried={}, unchecked=None)

    def hold_back(self, node: str) -> None:
        self._change(held_back=(*self.held_back, node))

    def release(self, node: str, slow_anywhere: Iterable[int] = ()) -> None:
        self._change(
            held_back=tuple(each for each in self.held_back if each != node),
            slow_anywhere=tuple(sorted({*self.slow_anywhere, *slow_anywhere})),
        )
