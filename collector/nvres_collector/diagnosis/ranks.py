"""What a diagnosis of a hang is made from, and what it finds."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from nvres.wire.hangs import Activity, Departure, Recording, Standstill
from nvres.wire.locations import Location
from nvres_collector.diagnosis.matching import Matching, Wait

Reason = Literal[
    "absent",
    "mismatch",
    "left",
    "raised",
    "loader",
    "never_joined",
    "all_stuck",
    "in_flight",
    "debugger",
]


class RankState(Struct, gc=False):
    """Of a dump, only the first two fields are known."""

    rank: int
    recording: Recording | None = None
    standstill: Standstill | None = None
    waits: bool | None = None
    """Whether it is seen to wait for other ranks. None if nothing current is known of it."""
    is_silent: bool = False
    on_device: bool = False
    """Its GPU is still at the work that comes before the collective."""
    end: Literal["left", "failed", "aborted"] | None = None
    """It has exited: with code 0, of a collective's error, or by SIGABRT inside a collective."""
    departure: Departure | None = None
    step: int | None = None
    section: str | None = None
    where: str = "not heard from"
    """As in "stuck in data after step 7"."""
    stack: str | None = None

    @property
    def activity(self) -> Activity | None:
        return self.standstill.activity if self.standstill else None

    @property
    def raised(self) -> str:
        return self.standstill.raised if self.standstill else ""

    @property
    def location(self) -> Location | None:
        return self.standstill.location if self.standstill else None


@dataclass
class Diagnosis:
    reason: Reason
    culprits: list[RankState]
    """Empty if all ranks are alike, or none can be singled out."""
    example: RankState | None
    """The first culprit, or one of the ranks that are all alike."""
    states: dict[int, RankState]
    matching: Matching
    circle: list[Wait]
    """The waits that lead back to themselves, if that is the cause."""
