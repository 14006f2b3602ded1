"""Fits any number of ranks on one screen. When cells run out, each stands for several ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, count
from typing import NamedTuple

NUMBERED = 5
"""The width of a tile that has room for its score."""


class Tile(NamedTuple):
    x: int
    first: int
    end: int
    """It covers the heat map's cells from `first` to before `end`."""


@dataclass(frozen=True)
class Tiling:
    rows: list[list[Tile]]
    tile_width: int
    fold: int
    """The most ranks in one tile."""


@lru_cache(maxsize=4)
def tile(sizes: tuple[int, ...], width: int, height: int) -> Tiling:
    """The largest tiles that fit. `sizes` are those of the groups, which gaps keep apart."""
    width, height = max(width, NUMBERED), max(height, 1)
    for groups, tile_width, fold in _attempts(sizes):
        if sum(groups) <= fold * (width // tile_width) * height:
            for row_each in (True, False):
                rows = _place(groups, tile_width, fold, width, row_each)
                if len(rows) <= height:
                    return Tiling(rows, tile_width, fold)
    raise AssertionError("folding further always fits")


def _attempts(sizes: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], int, int]]:
    yield sizes, NUMBERED, 1
    yield sizes, 2, 1
    for fold in (2**power for power in count()):
        if fold < max(sizes, default=0):
            yield sizes, 1, fold
        else:
            yield (sum(sizes),), 1, fold


def _place(
    sizes: tuple[int, ...], tile_width: int, fold: int, width: int, row_each: bool
) -> list[list[Tile]]:
    rows: list[list[Tile]] = []
    x = width
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        firsts = range(end - size, end, fold)
        x = width if row_each or x + 1 + len(firsts) * tile_width > width else x + 1
        for first in firsts:
            if x + tile_width > width:
                rows.append([])
                x = 0
            rows[-1].append(Tile(x, first, min(first + fold, end)))
            x += tile_width
    return rows
