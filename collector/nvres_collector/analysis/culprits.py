"""Tells the ranks that are slow from those that only look it because they wait."""

from dataclasses import dataclass

import numpy as np

from nvres_collector.analysis.arrays import Floats, Ints, mean, usual, zeroed
from nvres_collector.analysis.comparison import HISTORY, INPUT, UNTIMED, WORK, Aspect
from nvres_collector.analysis.outliers import TOLERATED
from nvres_collector.analysis.standing import Standing
from nvres_collector.analysis.suspects import Suspects
from nvres_collector.analysis.window import OUTSIDE

_LEAST_COST = 0.005
"""A gap in sections that fill next to none of the step is no finding."""


@dataclass
class Culprit:
    column: int
    aspect: Aspect
    slower: float
    """0.3 for 30%."""
    excess: float
    """Seconds a step."""
    gaps: Floats
    """Since it became slow."""
    named_for: int

    def slow_share(self) -> float:
        """Of the samples."""
        gaps = self.gaps[self.gaps == self.gaps]
        return float(mean(gaps > max(TOLERATED, np.log1p(self.slower) / 2)))


@dataclass
class Blame:
    culprits: list[Culprit]
    unclear: list[int]
    """Columns that spend their steps differently, where either side may be the one waiting."""


def assign(suspects: dict[Aspect, Suspects], standing: Standing, before: set[int]) -> Blame:
    """`before` holds the columns that were blamed last time."""
    named = {
        aspect: _describe(aspect, of, standing, before)
        for aspect, of in suspects.items()
        if of.named_for.any()
    }
    inputs = named.pop(INPUT, [])
    slow = {c.column: c for c in named.pop(WORK, []) if not _waits_for_input(c, inputs, standing)}
    for culprit in named.pop(HISTORY, []):
        slow.setdefault(culprit.column, culprit)
    for culprit in named.pop(UNTIMED, []):
        # A GPU that its CPU has left idle then waits for each launch, so its work looks slow too.
        at_work = slow.get(culprit.column)
        is_worse = at_work is None or culprit.excess > at_work.excess
        if is_worse and _waits_less(culprit, standing, before):
            slow[culprit.column] = culprit
    culprits = [*slow.values(), *inputs]

    # What is left stands out in one section. Those that wait for a culprit do that too.
    group_of, sizes = standing.peers.group_of, standing.peers.sizes
    explained = {group_of[culprit.column] for culprit in culprits}
    odd = {
        culprit.column: culprit
        for culprit in sorted((c for each in named.values() for c in each), key=lambda c: c.excess)
        if group_of[culprit.column] not in explained
    }
    odd_in_group = np.bincount(group_of[list(odd)])
    unclear = [column for column in odd if 2 * odd_in_group[group_of[column]] >= sizes[column]]
    culprits += [odd[column] for column in odd.keys() - set(unclear)]
    return Blame(sorted(culprits, key=lambda culprit: -culprit.excess), unclear)


def _describe(
    aspect: Aspect, suspects: Suspects, standing: Standing, before: set[int]
) -> list[Culprit]:
    columns = suspects.named()
    gaps = suspects.episode(columns)
    slower = np.fmax(usual(np.expm1(gaps)), 0)
    excess = zeroed(slower * _base(aspect, columns, slower, standing))
    least = _LEAST_COST * (standing.window.step_seconds() or 0)
    return [
        Culprit(column, aspect, float(slower[n]), float(excess[n]), gaps[:, n], named_for)
        for n, (column, named_for) in enumerate(
            zip(columns.tolist(), suspects.named_for[columns].tolist(), strict=True)
        )
        if excess[n] >= least or column in before
    ]


def _base(aspect: Aspect, columns: Ints, slower: Floats, standing: Standing) -> Floats:
    """The seconds that the aspect's gaps are a share of."""
    if aspect == HISTORY:
        return standing.working[columns] / (1 + slower)
    base = zeroed(standing.peer_working[columns])
    if aspect in (INPUT, UNTIMED):
        base = base + standing.total("input", standing.theirs[:, columns])
    return base + zeroed(standing.theirs[OUTSIDE, columns]) if aspect == UNTIMED else base


def _waits_for_input(culprit: Culprit, inputs: list[Culprit], standing: Standing) -> bool:
    """Its work sections are longer by what a peer's loader is late, so they hold the wait."""
    if not inputs or standing.has_waits:
        return False
    group_of = standing.peers.group_of
    return any(
        group_of[other.column] == group_of[culprit.column] and other.excess > culprit.excess / 2
        for other in inputs
    )


def _waits_less(culprit: Culprit, standing: Standing, before: set[int]) -> bool:
    """Time outside sections may be waiting too, unless the peers are seen to wait for it."""
    column = culprit.column
    lead = standing.total("wait", standing.theirs[:, column] - standing.own[:, column])
    untimed = standing.own[OUTSIDE, column] - standing.theirs[OUTSIDE, column]
    return column in before or bool(lead > max(untimed, 0) / 2)
