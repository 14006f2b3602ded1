"""The ranks, sections and peer groups of a job, and their places in the scorer's arrays."""

from dataclasses import dataclass

import numpy as np

from nvres.wire import limits
from nvres.wire.telemetry import SectionKind
from nvres_collector.analysis.statistics import Ints

MOST_GROUPS = 256
_RANKS_ASKED = 32


@dataclass(slots=True)
class ScoredRank:
    """An active rank of this generation."""

    rank: int
    initial_rank: int
    host: str
    column: int
    group: str | None = None
    group_refused: bool = False
    layers: int | None = None
    """Equal for pipeline stages that are made of the same layers."""
    prefetches: bool = False
    """Its loader has workers."""
    on_gpu: bool = False
    cpu_wait_share: float | None = None
    has_reported: bool = False


def typical_cpu_wait(ranks: list[ScoredRank]) -> float:
    """The share of the time for which a rank is runnable but has no CPU, or 0 if none says."""
    asked = ranks[:: len(ranks) // _RANKS_ASKED + 1]
    return float(np.median([scored.cpu_wait_share or 0 for scored in asked] or [0]))


class JobLayout:
    """The ranks, section names and peer groups of a job, and their places in the arrays."""

    def __init__(self) -> None:
        self.ranks: list[ScoredRank] = []
        self.by_rank: dict[int, ScoredRank] = {}
        self.sections: dict[str, int] = {}
        """The index of each name, in the order in which they were first seen."""
        self.kinds: list[SectionKind] = []
        self.too_many_sections = False
        self.marks_steps = False
        """A step has ended. Until then, the runs of each section stand in for steps."""
        self.mostly_on_gpu = False
        self.changed = False
        """Ranks, groups or clocks have changed since the last `take_origins`."""
        self._groups: set[str | None] = {None}
        self._columns_before: dict[tuple[int, str], int] = {}

    def forget_ranks(self) -> None:
        self.ranks, self.by_rank, self._groups = [], {}, {None}

    def enroll(self, rank: int, initial_rank: int, host: str) -> ScoredRank:
        scored = self.by_rank.get(rank)
        if scored is None:
            scored = self.by_rank[rank] = ScoredRank(rank, initial_rank, host, len(self.ranks))
            # After a restart too, a GPU rank's first step has only the CPU's times.
            scored.on_gpu = self.mostly_on_gpu
            self.ranks.append(scored)
        scored.initial_rank, scored.host = initial_rank, host
        self.changed = True
        return scored

    def join(self, scored: ScoredRank, group: str | None) -> None:
        if len(self._groups) <= MOST_GROUPS:
            self._groups.add(group)
        scored.group, scored.group_refused = group, group not in self._groups
        self.changed = True

    def section(self, name: str, kind: SectionKind) -> int | None:
        """The section's index, or None beyond the cap. A name keeps the kind that it first had."""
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
        """The column that each rank had at the last call, or -1, so that its past can follow it."""
        before, identities = self._columns_before, [(s.initial_rank, s.host) for s in self.ranks]
        self._columns_before = {identity: column for column, identity in enumerate(identities)}
        self.mostly_on_gpu = 2 * sum(scored.on_gpu for scored in self.ranks) >= len(self.ranks)
        self.changed = False
        return np.array([before.get(identity, -1) for identity in identities], np.intp)
