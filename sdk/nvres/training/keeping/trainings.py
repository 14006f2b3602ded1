"""Tells a script's trainings apart, so that none is ever given another's checkpoint.

A restart runs the script from its top, and the script may then skip what it has finished. So only
the first training is known by its turn, which suits an output folder that has the time in its name.
"""

import functools
import sys
import weakref
from collections import Counter
from pathlib import Path

from nvres.rank.identity import digest

SAME_OUTPUT = (
    "a restart could take it for an earlier one; give each its own output_dir or default_root_dir"
)


class Trainings:
    """Those that this process has begun in one generation."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._models: dict[str, weakref.ref[object]] = {}

    def names_for_next(self, output: str, model: object) -> list[str]:
        """Its name is the first of these under which anything is kept, or else the last.

        There is none for another model under an earlier one's output, as the folds of a script are.
        """
        is_first = not self._counts
        self._counts[output] += 1
        if self._models.setdefault(output, weakref.ref(model))() is not model:
            return []
        by_output = digest(sys.argv, output, self._counts[output])[:8]
        return [by_output, digest(sys.argv)[:8]] if is_first else [by_output]

    def folder_for_next(self, root: Path, output: str, model: object) -> Path | None:
        folders = [root / name for name in self.names_for_next(output, model)]
        return next(filter(Path.exists, folders), folders[-1]) if folders else None


@functools.cache
def trainings_of(generation: int) -> Trainings:
    return Trainings()
