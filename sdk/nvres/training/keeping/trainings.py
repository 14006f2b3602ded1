"""Tells a script's trainings apart, so that none is ever given another's checkpoint.

A restart runs the script from its top, and the script may then skip what it has finished. So only
the first training is known by its turn, which suits an output folder that has the time in its name.
"""

import sys
import weakref
from collections import Counter
from pathlib import Path

from nvres.rank.identity import digest


class Trainings:
    """Those that this process has begun in one generation."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._models: dict[str, weakref.ref[object]] = {}

    def folder_for_next(self, root: Path, output: str, model: object) -> Path | None:
        """None for another model under an earlier one's output, as the folds of one script are."""
        is_first = not self._counts
        self._counts[output] += 1
        if self._models.setdefault(output, weakref.ref(model))() is not model:
            return None
        by_output = root / digest(sys.argv, output, self._counts[output])[:8]
        return root / digest(sys.argv)[:8] if is_first and not by_output.exists() else by_output
