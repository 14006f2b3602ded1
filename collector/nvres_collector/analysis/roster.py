"""Who and what a job consists of: its ranks, section names and peer groups."""

from dataclasses import dataclass

import numpy as np

from nvres.wire import limits
from nvres.wire.telemetry import SectionKind
from nvres_collector.analysis.arrays import Ints

MOST_GROUPS = 256


@dataclass(slots=True)
class Seat:
    """An active rank of this generation."""

    rank: int
    initial_rank: int
    host: str
    column: int
    group: str | None = None
    group_refused: bool = False
    on_gpu: bool = False
    cpu_wait_share: float | None = None
    steps_without_gpu: int = 0
    batches: int = 0
    queued: int = 0


class Roster:
    def __init__(self) -> None:
        self.seats: list[Seat] = []
        self.by_rank: dict[int, Seat] = {}
        self.sections: dict[str, int] = {}
        """The place of each name."""
        self.kinds: list[SectionKind] = []
        self.too_many_sections = False
        self.mostly_on_gpu = False
        self.changed = False
        """Seats, groups or clocks are not as `take_origins` last found them."""
        self._groups: set[str | None] = {None}
        self._columns_before: dict[tuple[int, str], int] = {}

    def vacate(self) -> None:
        self.seats, self.by_rank, self._groups = [], {}, {None}

    def seat(self, rank: int, initial_rank: int, host: str) -> Seat:
        seat = self.by_rank.get(rank)
        if seat is None:
            seat = self.by_rank[rank] = Seat(rank, initial_rank, host, len(self.seats))
            self.seats.append(seat)
        seat.initial_rank, seat.host = initial_rank, host
        self.changed = True
        return seat

    def join(self, seat: Seat, group: str | None) -> None:
        if len(self._groups) <= MOST_GROUPS:
            self._groups.add(group)
        seat.group, seat.group_refused = group, group not in self._groups
        self.changed = True

    def section(self, name: str, kind: SectionKind) -> int | None:
        """Its place, or None beyond the cap. A name keeps the kind that it first had."""
        if name not in self.sections:
            if len(self.sections) == limits.SECTIONS:
                self.too_many_sections = True
                return None
            self.sections[name] = len(self.kinds)
            self.kinds.append(kind)
        return self.sections[name]

    def places(self, kind: SectionKind) -> list[int]:
        return [place for place, its_kind in enumerate(self.kinds) if its_kind == kind]

    def take_origins(self) -> Ints:
        """The column that each seat had at the last call, or -1, so that history can follow it."""
        before, identities = self._columns_before, [(s.initial_rank, s.host) for s in self.seats]
        self._columns_before = {identity: column for column, identity in enumerate(identities)}
        self.mostly_on_gpu = 2 * sum(seat.on_gpu for seat in self.seats) >= len(self.seats)
        self.changed = False
        return np.array([before.get(identity, -1) for identity in identities], np.intp)
