"""Groups the ranks' pauses by their place in the code, and decides which are worth a finding."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median_low

from nvres.wire.locations import Location
from nvres.wire.stalls import Pause, Stall, Stalls
from nvres.wire.views import Finding

_LEAST_COST = {False: 0.05, True: 0.03}
_LEAST_SECONDS = {"gc": 0.08, "loader": 0.15, "other": 0.15, "save": 0.3}
"""The mean length of a pause, less the time for which a busy host gave the rank no CPU."""
_HELD = 0.6
"""A finding that holds already needs only this share of those."""
_FEWEST_PAUSES = 3
_LONG_SECONDS = 2.0
"""Two pauses are enough if both are this long."""
_USUAL_WORKERS = 16
_LOOK_BACK_SECONDS = 60.0
_RANKS_ASKED = 64
_MOST_FINDINGS = 4


@dataclass
class Case:
    """The ranks that pause in one place."""

    by_rank: dict[int, Stall]

    @cached_property
    def worst(self) -> Stall:
        return max(self.by_rank.values(), key=_seconds)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        least = _seconds(self.worst) / 3
        return tuple(sorted(rank for rank, each in self.by_rank.items() if _seconds(each) >= least))

    @cached_property
    def pauses(self) -> Sequence[Pause]:
        """Of the worst rank, without any that came long before the rest."""
        pauses = self.worst.pauses
        gaps = [later.at - earlier.at for earlier, later in pairwise(pauses)]
        usual = median_low(gaps or [0])
        while len(pauses) > _FEWEST_PAUSES and pauses[1].at - pauses[0].at > 5 * usual:
            pauses = pauses[1:]
        return pauses

    @cached_property
    def delays(self) -> dict[int, float]:
        """The seconds that each step lost, by its index. A step waits for the longest pause."""
        delays: dict[int, float] = defaultdict(float)
        for stall in (self.worst, *(self.by_rank[rank] for rank in self.ranks[:_RANKS_ASKED])):
            for pause in stall.pauses:
                delays[pause.step] = max(delays[pause.step], pause.seconds)
        return delays

    @property
    def length(self) -> float:
        return fmean(pause.seconds for pause in self.pauses)

    @property
    def period(self) -> float:
        return (self.pauses[-1].at - self.pauses[0].at) / (len(self.pauses) - 1)

    @property
    def cost(self) -> float:
        """Over whole periods, so that it does not rise and fall with each pause."""
        first, last = self.pauses[0], self.pauses[-1]
        lost = sum(s for step, s in self.delays.items() if first.step < step <= last.step)
        return round(min(lost / max(last.at - first.at, 1e-9), 0.99), 4)

    @property
    def location(self) -> Location | None:
        lines = Counter(self.by_rank[rank].location for rank in self.ranks[:_RANKS_ASKED])
        [(line, count)] = lines.most_common(1)
        return line if 2 * count > lines.total() else None

    @property
    def is_short_of_input(self) -> bool:
        """Workers that can't keep up deliver together, with one long wait in each round."""
        stall, pauses = self.worst, self.pauses
        awaits_workers = stall.cause == "loader" and stall.inside and not stall.at_new_epoch
        steps = pauses[-1].step - pauses[0].step
        return bool(awaits_workers) and steps <= _USUAL_WORKERS * (len(pauses) - 1)

    def is_costly(self, held: bool) -> bool:
        pauses = self.pauses
        is_long = len(pauses) > 1 and min(pause.seconds for pause in pauses) >= _LONG_SECONDS
        if (len(pauses) < _FEWEST_PAUSES and not is_long) or self.is_short_of_input:
            return False
        net = fmean(pause.seconds * (1 - pause.starved) for pause in pauses)
        # A few short pauses close together say little about the rest of a run.
        lately = sum(self.delays.values()) / max(min(pauses[-1].at, _LOOK_BACK_SECONDS), 1e-9)
        return (
            net >= _LEAST_SECONDS[self.worst.cause] * (_HELD if held else 1)
            and self.cost >= _LEAST_COST[held]
            and (held or lately >= _LEAST_COST[True] or len(pauses) > 2 * _FEWEST_PAUSES)
        )

    def hides(self, other: "Case") -> bool:
        """Whether the other's ranks would wait for these anyway, or perhaps do only that."""
        shared = other.delays.keys() & self.delays.keys()
        if 3 * len(shared) < 2 * len(other.delays) or set(self.ranks) & set(other.ranks):
            return False
        ratio = sum(map(self.delays.__getitem__, shared)) / max(
            sum(map(other.delays.__getitem__, shared)), 1e-9
        )
        return ratio > 1.5 or (ratio > 1 / 1.5 and len(self.ranks) < len(other.ranks))


def without_echoes(findings: Sequence[Finding]) -> list[Finding]:
    """Leaves out the findings that only see a stall's pauses, averaged over all steps."""
    stalls = [each for each in findings if each.kind == "stall"]
    return [each for each in findings if not any(_echoes(each, stall) for stall in stalls)]


def _echoes(finding: Finding, stall: Finding) -> bool:
    has_same_ranks = set(finding.ranks) <= set(stall.ranks)
    has_same_cause = {
        "slow_rank": has_same_ranks,
        "slow_input": has_same_ranks and stall.section == "data",
        "input_bound": stall.section == "data",
        "uneven_work": stall.section == "gc",
    }
    is_no_costlier = (finding.cost or 0) <= 1.2 * (stall.cost or 0)
    return has_same_cause.get(finding.kind, False) and is_no_costlier


def costly_cases(symptoms: Mapping[int, Stalls], findings: Sequence[Finding]) -> list[Case]:
    """The costliest first. `findings` are those that hold already."""
    places: dict[object, dict[int, Stall]] = defaultdict(dict)
    for rank, symptom in symptoms.items():
        for stall in (each for each in symptom.stalls if each.pauses):
            places[stall.cause, None if stall.cause == "gc" else stall.location][rank] = stall
    held = {each.location for each in findings if each.kind == "stall"}
    cases = [case for case in map(Case, places.values()) if case.is_costly(case.location in held)]
    cases = sorted(cases, key=lambda case: -case.cost)[: 2 * _MOST_FINDINGS]
    return [case for case in cases if not any(each.hides(case) for each in cases)][:_MOST_FINDINGS]


def _seconds(stall: Stall) -> float:
    return sum(pause.seconds for pause in stall.pauses)
