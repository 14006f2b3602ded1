"""The heat map: every rank on one screen. When room runs out, a tile shows the worst of several."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, count
from typing import NamedTuple

from msgspec.structs import replace
from rich.cells import cell_len
from textual.content import Content

from nvres.wire.operator import Cell, Frame, Grouping, HeatMap, Runs, Wanted
from nvres.wire.text import counted
from nvres.wire.views import RankView
from nvres_tui.dashboard import text
from nvres_tui.dashboard.feed import ScreenState
from nvres_tui.dashboard.text import BOLD, DIM, Styled, flow, labelled, line, pad_host
from nvres_tui.dashboard.widgets import CURSOR, TO_THE_END, DrawnPanel

_SHADES = ((95, "▪"), (85, "░"), (70, "▒"), (50, "▓"), (0, "█"))
_STATES: dict[int, tuple[str, str, str]] = {
    # The sign, the word for a tile that has room for one, and the style.
    Cell.UNSCORED: ("?", "  ?", DIM),
    Cell.STARTING: ("^", "init", text.ACCENT),
    Cell.WAITING: ("w", "wait", text.FAIR),
    Cell.SPARE: ("s", "idle", DIM),
    Cell.DONE: ("d", "done", DIM),
    Cell.EXCLUDED: ("x", "out", DIM),
    Cell.LOST: ("X", "LOST", text.BAD_BOLD),
    Cell.UNREACHABLE: ("U", "MUTE", text.WARN_BOLD),
    Cell.UNHEALTHY: ("!", "FAIL", text.BAD_BOLD),
    Cell.HUNG: ("H", "HUNG", text.BAD_BOLD),
}
_BEST_TO_WORST = [
    *(Cell.EXCLUDED, Cell.SPARE, Cell.DONE, *range(100, 94, -1)),
    *(Cell.UNSCORED, Cell.STARTING, Cell.WAITING, *range(94, -1, -1)),
    *(Cell.LOST, Cell.UNREACHABLE, Cell.UNHEALTHY, Cell.HUNG),
]
_BADNESS = bytes(
    _BEST_TO_WORST.index(cell if cell in _BEST_TO_WORST else Cell.UNSCORED) for cell in range(256)
)
_NOTABLE = range(len(_BEST_TO_WORST) - 1, _BADNESS[Cell.WAITING], -1)
"""The badnesses that draw the cursor until it is moved, the worst first."""
_NUMBER_WIDTH = 5
"""The width of a tile that has room for its score."""
_MOST_LABEL_WIDTH = 12
_LEGEND_LINES = 3


class Tile(NamedTuple):
    x: int
    first: int
    end: int
    """The tile covers the map's cells from `first` to before `end`."""


@dataclass(frozen=True)
class Tiling:
    rows: list[list[Tile]]
    tile_width: int
    ranks_per_tile: int


@lru_cache(maxsize=4)
def tile(sizes: tuple[int, ...], width: int, height: int) -> Tiling:
    """Finds the largest tiles that fit. `sizes` are those of the groups, which gaps separate."""
    width, height = max(width, _NUMBER_WIDTH), max(height, 1)
    for groups, tile_width, ranks_per_tile in _attempts(sizes):
        if sum(groups) <= ranks_per_tile * (width // tile_width) * height:
            for one_per_row in (True, False):
                rows = _place(groups, tile_width, ranks_per_tile, width, one_per_row)
                if len(rows) <= height:
                    return Tiling(rows, tile_width, ranks_per_tile)
    raise AssertionError("a tile that holds all ranks always fits")


def _attempts(sizes: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Yields group sizes, tile width and ranks per tile, from the roomiest to the densest."""
    yield sizes, _NUMBER_WIDTH, 1
    yield sizes, 2, 1
    for ranks_per_tile in (2**power for power in count()):
        if ranks_per_tile < max(sizes, default=0):
            yield sizes, 1, ranks_per_tile
        else:
            yield (sum(sizes),), 1, ranks_per_tile


def _place(
    sizes: tuple[int, ...], tile_width: int, ranks_per_tile: int, width: int, one_per_row: bool
) -> list[list[Tile]]:
    rows: list[list[Tile]] = []
    x = width
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        firsts = range(end - size, end, ranks_per_tile)
        x = width if one_per_row or x + 1 + len(firsts) * tile_width > width else x + 1
        for first in firsts:
            if x + tile_width > width:
                rows.append([])
                x = 0
            rows[-1].append(Tile(x, first, min(first + ranks_per_tile, end)))
            x += tile_width
    return rows


class HeatMapPanel(DrawnPanel):
    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._grouping: Grouping = "host"
        self._map = HeatMap(
            grouping="host", names=(), sizes=(), cells=b"", initial_ranks=(), ranks=()
        )
        self._initial_ranks: list[int] = []
        self._ranks: list[int] = []
        self._cell_of: dict[int | None, int] = {}
        """By initial rank."""
        self._resting_cell = 0
        self._group_ends: list[int] = []
        self._badness = b""
        self._pinned: int | None = None
        self._drawn: tuple[Tiling, list[Content]] | None = None
        """The rows without a cursor, kept until the map or its tiling changes."""

    def add_wants(self, wanted: Wanted) -> Wanted:
        return replace(wanted, heat=self._grouping)

    def take(self, frame: Frame, wanted: Wanted) -> None:
        heat, before = frame.heat, self._map
        if heat is None or heat == before:
            return
        self._map, self._drawn = heat, None
        self._badness = heat.cells.translate(_BADNESS)
        self._group_ends = list(accumulate(heat.sizes))
        worst = next((bad for bad in _NOTABLE if bad in self._badness), None)
        self._resting_cell = 0 if worst is None else self._badness.index(worst)
        if (heat.initial_ranks, heat.ranks) != (before.initial_ranks, before.ranks):
            self._initial_ranks, self._ranks = _unpack(heat.initial_ranks), _unpack(heat.ranks)
            self._cell_of = {rank: cell for cell, rank in enumerate(self._initial_ranks)}

    def cursor_rank(self) -> int | None:
        return self._initial_ranks[self._cursor_cell()] if self._initial_ranks else self._pinned

    def action_select(self, initial_rank: int | None) -> None:
        """With None, the cursor follows the worst rank."""
        self._pinned = initial_rank

    def action_regroup(self) -> None:
        self._grouping = "group" if self._grouping == "host" else "host"

    def action_move(self, lines: int) -> None:
        if abs(lines) == TO_THE_END:
            self.action_sideways(lines)
        elif rows := self._tiling().rows:
            y, n = self._cursor_tile()
            self._go_near(rows[y][n].x, max(0, min(y + lines, len(rows) - 1)))

    def action_sideways(self, tiles: int) -> None:
        if rows := self._tiling().rows:
            y, n = self._cursor_tile()
            every = [each for row in rows for each in row]
            self._go_to(every[max(0, min(sum(map(len, rows[:y])) + n + tiles, len(every) - 1))])

    def clicked(self, x: int, y: int) -> bool:
        tiling = self._tiling()
        if is_on_map := y < len(tiling.rows):
            self._go_near(x - self._label_width() - 1 - (tiling.tile_width - 1) // 2, y)
        return is_on_map

    def draw(self, width: int, height: int) -> list[Content]:
        tiling = self._tiling()
        by = "host" if self._map.grouping == "host" else "peer group"
        shared = f" · each cell is the worst of {tiling.ranks_per_tile}"
        title = f"{counted(len(self._map.cells), 'rank')} by {by}"
        self.set_title(title + shared * (tiling.ranks_per_tile > 1))
        if not tiling.rows:
            return []
        if self._drawn is None or self._drawn[0] is not tiling:
            self._drawn = tiling, [self._row(row, tiling.tile_width) for row in tiling.rows]
        lines = list(self._drawn[1])
        y, n = self._cursor_tile()
        lines[y] = self._row(tiling.rows[y], tiling.tile_width, tiling.rows[y][n])
        below = [self._describe_cursor(), *flow(self._legend(tiling.tile_width), width, gap=2)]
        return [*lines, *[text.BLANK] * (len(lines) + len(below) < height), *below]

    def _label_width(self) -> int:
        return min(_MOST_LABEL_WIDTH, max([3, *map(cell_len, self._map.names[-1:])]))

    def _tiling(self) -> Tiling:
        width, height = self.room
        return tile(self._map.sizes, width - self._label_width() - 1, height - _LEGEND_LINES)

    def _worst_cell(self, first: int, end: int) -> int:
        return self._badness.index(max(self._badness[first:end]), first)

    def _group_of(self, cell: int) -> str:
        return self._map.names[bisect_right(self._group_ends, cell)] or "all"

    def _cursor_cell(self) -> int:
        return self._cell_of.get(self._pinned, self._resting_cell)

    def _cursor_tile(self) -> tuple[int, int]:
        """The cursor's row, and its tile's index in that row."""
        rows, cell = self._tiling().rows, self._cursor_cell()
        y = bisect_right(rows, cell, key=lambda row: row[0].first) - 1
        return y, bisect_right(rows[y], cell, key=lambda each: each.first) - 1

    def _go_near(self, x: int, y: int) -> None:
        self._go_to(min(self._tiling().rows[y], key=lambda each: abs(each.x - x)))

    def _go_to(self, target: Tile) -> None:
        self._pinned = self._initial_ranks[self._worst_cell(target.first, target.end)]

    def _row(self, tiles: list[Tile], tile_width: int, cursor: Tile | None = None) -> Content:
        label = pad_host(self._group_of(tiles[0].first), self._label_width())
        parts = [(label, BOLD), (CURSOR, text.ACCENT)] if cursor else [(f"{label} ", DIM)]
        x = 0
        for each in tiles:
            cell = each.first if each.end == each.first + 1 else self._worst_cell(*each[1:])
            face, style = _face(self._map.cells[cell], tile_width)
            gap, x = " " * (each.x - x), each.x + tile_width
            if each is cursor:
                parts += [(gap, ""), (face, f"{'' if style == text.CALM else style} bold reverse")]
            elif parts[-1][1] == style:
                parts[-1] = parts[-1][0] + gap + face, style
            else:
                parts.append((gap + face, style))
        return line(*parts)

    def _describe_cursor(self) -> Content:
        detail = self.state.frame.rank if self.state.frame else None
        if detail and detail.rank.initial_rank == self.cursor_rank():
            return _describe(detail.rank)
        cell = self._cursor_cell()  # Until the detail arrives, say what the map itself knows.
        rank = self._ranks[cell]
        name = f"initial rank {self._initial_ranks[cell]}" if rank < 0 else f"rank {rank}"
        return line((name, BOLD), f" on {self._group_of(cell)}" * (self._map.grouping == "host"))

    def _legend(self, tile_width: int) -> Iterator[Content]:
        entries = [(cell, Cell(cell).name.lower()) for cell in _STATES if cell in self._map.cells]
        if tile_width == _NUMBER_WIDTH:
            yield line(("1.00 keeps up with its peers; 0.50 is twice as slow", DIM))
        else:
            entries[:0] = [(low, f"≥{low / 100:.2f}" if low else "lower") for low, _ in _SHADES]
        for cell, meaning in entries:
            face, style = _face(cell, tile_width)
            yield line((face.strip(), style), (f" {meaning}", DIM))


def _unpack(runs: Runs) -> list[int]:
    return [number for first, length in runs for number in range(first, first + length)]


@lru_cache(maxsize=1024)
def _face(cell: int, tile_width: int) -> Styled:
    if cell > 100:
        sign, word, style = _STATES.get(cell, _STATES[Cell.UNSCORED])
    else:
        sign, word = next(sign for least, sign in _SHADES if cell >= least), f"{cell / 100:.2f}"
        style = text.CALM if cell >= 95 else text.score_style(cell / 100)
    if tile_width == _NUMBER_WIDTH:
        return word.ljust(tile_width), f"{style} bold" if cell < 85 else style
    return (sign * 2 if cell < 95 else f"{sign} ")[:tile_width], style


def _describe(view: RankView) -> Content:
    gpu = f" GPU {view.gpu.index}" if view.gpu and view.gpu.index is not None else ""
    slowest = text.slowest_section(view)
    return line(
        (text.rank_name(view), BOLD),
        f" on {view.host}{gpu}  ",
        text.rank_state(view),
        labelled("  score", text.number(view.score, ".2f"), text.score_style(view.score)),
        labelled("  slowest", slowest) if slowest else "",
    )
