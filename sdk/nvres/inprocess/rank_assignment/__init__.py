"""Policies that number the ranks after a fault, and choose which of them are spares.

Every rank runs the policy on the same input, so they agree without talking to each other.
"""

from nvres.inprocess.rank_assignment.base import (
    RankAssignment,
    RankAssignmentCtx,
    RankDiscarded,
    RankFilter,
)
from nvres.inprocess.rank_assignment.filters import (
    ActivateAllRanks,
    ActiveWorldSizeDivisibleBy,
    MaxActiveWorldSize,
)
from nvres.inprocess.rank_assignment.gaps import FillGaps, ShiftRanks
from nvres.inprocess.rank_assignment.keyed import FilterCountGroupedByKey
from nvres.inprocess.rank_assignment.placement import is_builtin as is_builtin
from nvres.inprocess.rank_assignment.placement import keys_of as keys_of
from nvres.inprocess.rank_assignment.placement import limits_of as limits_of
from nvres.inprocess.rank_assignment.placement import place as place
from nvres.inprocess.rank_assignment.tree import Layer, LayerFlag, Tree

__all__ = [
    "ActivateAllRanks",
    "ActiveWorldSizeDivisibleBy",
    "FillGaps",
    "FilterCountGroupedByKey",
    "Layer",
    "LayerFlag",
    "MaxActiveWorldSize",
    "RankAssignment",
    "RankAssignmentCtx",
    "RankDiscarded",
    "RankFilter",
    "ShiftRanks",
    "Tree",
]
