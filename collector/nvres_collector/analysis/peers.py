"""Peers are ranks that do the same work, timed on the same clock."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from nvres_collector.analysis.arrays import Floats, Ints, median, pick, unknown


class Peers:
    def __init__(self, keys: Iterable[Hashable | None]) -> None:
        """Columns with equal keys are peers. None has no peers."""
        members: dict[Hashable, list[int]] = defaultdict(list)
        for column, key in enumerate(keys):
            members[column if key is None else (key,)].append(column)
        self.groups: list[Ints] = [np.array(columns) for columns in members.values()]
        self.group_of: Ints = np.empty(sum(map(len, self.groups)), np.intp)
        by_size: dict[int, list[Ints]] = defaultdict(list)
        for number, columns in enumerate(self.groups):
            self.group_of[columns] = number
            by_size[len(columns)].append(columns)
        self.sizes: Ints = np.bincount(self.group_of)[self.group_of]
        """Of each column's group."""
        self._stacks = [np.stack(groups) for groups in by_size.values()]

    def of(self, column: int) -> Ints:
        """Its group, itself included."""
        return self.groups[int(self.group_of[column])]

    def others(self, values: Floats) -> Floats:
        """For each rank, the median of its peers. Leaving it out lets a pair be compared."""
        result = unknown(*values.shape)
        for stack in self._stacks:
            if stack.shape[1] > 1:
                result[..., stack] = _median_of_others(values.take(stack, -1))
        return result

    def typical(self, values: Floats) -> Floats:
        """For each rank, the lower median of its whole group."""
        result = unknown(*values.shape)
        for stack in self._stacks:
            result[..., stack] = median(values.take(stack, -1), low=True)[..., None]
        return result


def _median_of_others(values: Floats) -> Floats:
    ordered = np.sort(values)
    known = values == values
    count = known.sum(-1, keepdims=True)

    def without_own(place: Ints) -> Floats:
        here = pick(ordered, place)
        return np.where(values <= here, pick(ordered, place + 1), here)

    middle = (without_own((count - 2) // 2) + without_own((count - 1) // 2)) / 2
    if known.all():
        return middle
    whole = (pick(ordered, (count - 1) // 2) + pick(ordered, count // 2)) / 2
    return np.where(known, middle, whole)
