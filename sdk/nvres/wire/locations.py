"""Lines of code, and how the user's own are told from those of libraries."""

import re
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from nvres.wire import limits
from nvres.wire.base import Count, Line, Name

_FRAMEWORK = re.compile(
    r"^<|/lib(64)?/python3[^/]*/(?!(site|dist)-packages/)|/torch/|/torchinductor_|/bin/nvres-run$"
    r"|/nvres/(api\.py|(agent|auto|health|inprocess|launch|link|rank|straggler|torch_private"
    r"|training|wire)/)"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")


class Location(Struct, frozen=True, gc=False):
    """As JSON this is a public format."""

    file: Line
    line: Count
    function: Name

    def __str__(self) -> str:
        """As in "train.py:31 (main)"."""
        place = f"{self.file.rpartition('/')[2]}:{self.line}"
        return place if self.function == "<module>" else f"{place} ({self.function})"


def location(file: str, line: int | None, function: str) -> Location:
    """One that fits on the wire."""
    return Location(
        _fit(file, limits.LINE_CHARS), max(line or 0, 0), _fit(function, limits.NAME_CHARS)
    )


def _fit(text: str, limit: int) -> str:
    return text.encode(errors="replace").decode()[-limit:]


@lru_cache(maxsize=4096)
def is_framework(path: str) -> bool:
    """Whether the file is Python's, torch's or ours."""
    return bool(_FRAMEWORK.search(path))


@lru_cache(maxsize=4096)
def is_library(path: str) -> bool:
    return is_framework(path) or bool(_INSTALLED.search(path) and "/nvres/" not in path)


def own_line(stack: Sequence[Location]) -> Location | None:
    """The innermost frame of the user's code, in a stack that has its innermost frame last.

    A program that is installed as a package has only frames that look like a library's.
    """
    for is_foreign in (is_library, is_framework):
        for frame in reversed(stack):
            if not is_foreign(frame.file):
                return frame
    return None
