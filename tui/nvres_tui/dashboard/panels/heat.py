"""The heat map: every rank on one screen."""

from bisect import bisect_right
from itertools import accumulate

from msgspec.structs import replace
from rich.cells import cell_len

from nvres.wire.operator import Cell, Frame, Grouping, HeatMap, Wanted
from nvres.wire.text import counted
from nvres_collector.views.frames import unpack
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.page import FAR
from nvres_tui.dashboard.drawing.spans import Line, Span, flow, pad_name
from nvres_tui.dashboard.panels.panel import Panel
from nvres_tui.dashboard.panels.rank_parts import identity
from nvres_tui.dashboard.panels.tiles import NUMBERED, Tile, Tiling, tile
from nvres_tui.dashboard.situation import Situation

_SHADES = ((95, "▪"), (85, "░"), (70, "▒"), (50, "▓"), (0, "█"))
_STATES: dict[int, Span] = {
    Cell.UNSCORED: Span("?", "dim"),
    Cell.WAITING: Span("w", "fair"),
    Cell.SPARE: Span("s", "dim"),
    Cell.DONE: Span("d", "dim"),
    Cell.EXCLUDED: Span("x", "dim"),
    Cell.LOST: Span("X", "bad strong"),
    Cell.UNREACHABLE: Span("U", "warn strong"),
    Cell.UNHEALTHY: Span("!", "bad strong"),
    Cell.HUNG: Span("H", "bad strong"),
}
_LOOKS = {
    score: Span(next(s for least, s in _SHADES if score >= least), figures.score_tone(score / 100))
    for score in range(101)
} | _STATES
_LOOKS |= dict.fromkeys(range(95, 101), Span(_SHADES[0][1], "calm"))
_BEST_TO_WORST = [
    Cell.EXCLUDED,
    *(Cell.SPARE, Cell.DONE, *range(100, 94, -1), Cell.UNSCORED, Cell.WAITING, *range(94, -1, -1)),
    *(Cell.LOST, Cell.UNREACHABLE, Cell.UNHEALTHY, Cell.HUNG),
]
_BADNESS = bytes(_BEST_TO_WORST.index(min(cell, Cell.HUNG)) for cell in range(256))
_WORDS: dict[int, str] = {
    Cell.WAITING: "wait",
    Cell.SPARE: "idle",
    Cell.DONE: "done",
    Cell.EXCLUDED: "out",
    Cell.LOST: "LOST",
    Cell.UNREACHABLE: "MUTE",
    Cell.UNHEALTHY: "FAIL",
    Cell.HUNG: "HUNG",
}
_MOST_LABEL_WIDTH = 12
_FOOT_LINES = 3


class HeatPanel(Panel):
    def __init__(self, situation: Situation) -> None:
        super().__init__(situation, "heat")
        self.grouping: Grouping = "host"
        self._map = HeatMap(
            grouping="host", names=(), sizes=(), cells=b"", initial_ranks=(), ranks=()
        )
        self._initial_ranks: list[int] = []
        self._ranks: list[int] = []
        self._ends: list[int] = []
        """Of each group's cells."""
        self._badness = b""
        self._chosen: int | None = None
        self._drawn: tuple[Tiling, list[Line]] | None = None

    def add_wants(self, wanted: Wanted) -> Wanted:
        return replace(wanted, heat=self.grouping)

    def take(self, frame: Frame, wanted: Wanted) -> None:
        if frame.heat and frame.heat != self._map:
            self._map, self._drawn = frame.heat, None
            self._badness = frame.heat.cells.translate(_BADNESS)
            self._initial_ranks = unpack(frame.heat.initial_ranks)
            self._ranks = unpack(frame.heat.ranks)
            self._ends = list(accumulate(frame.heat.sizes))

    def cursor_rank(self) -> int | None:
        return self._initial_ranks[self._cell()] if self._initial_ranks else self._chosen

    def point_at(self, initial_rank: int | None) -> None:
        """With None, the cursor follows the worst rank."""
        self._chosen = initial_rank

    def regroup(self) -> None:
        self.grouping = "group" if self.grouping == "host" else "host"

    def move(self, lines: int) -> None:
        if abs(lines) == FAR:
            self.sideways(lines)
        elif rows := self._tiling().rows:
            y, n = self._place()
            self._go_near(rows[y][n].x, max(0, min(y + lines, len(rows) - 1)))

    def sideways(self, tiles: int) -> None:
        if rows := self._tiling().rows:
            y, n = self._place()
            every = [each for row in rows for each in row]
            self._go(every[max(0, min(sum(map(len, rows[:y])) + n + tiles, len(every) - 1))])

    def clicked(self, x: int, y: int, twice: bool) -> None:
        tiling = self._tiling()
        if y < len(tiling.rows):
            self._go_near(x - self._label_width() - 1 - (tiling.tile_width - 1) // 2, y)
            if twice:
                self.post_message(self.Opened())

    def draw(self, width: int, height: int) -> list[Line]:
        tiling = self._tiling()
        folded = f" · each cell is the worst of {tiling.fold}" if tiling.fold > 1 else ""
        by = "host" if self._map.grouping == "host" else "peer group"
        self.set_title(f"{counted(len(self._map.cells), 'rank')} by {by}{folded}")
        if not tiling.rows:
            return []
        if self._drawn is None or self._drawn[0] is not tiling:
            self._drawn = tiling, [self._line(row, tiling, None) for row in tiling.rows]
        lines = list(self._drawn[1])
        y, n = self._place()
        lines[y] = self._line(tiling.rows[y], tiling, tiling.rows[y][n])
        foot = [self._under_cursor(), *flow(self._legend(tiling), width, gap=2)]
        return [*lines, *[[]] * (len(lines) + len(foot) < height), *foot]

    def _label_width(self) -> int:
        return min(_MOST_LABEL_WIDTH, max([3, *map(cell_len, self._map.names[-1:])]))

    def _tiling(self) -> Tiling:
        width, height = self.size
        return tile(self._map.sizes, width - self._label_width() - 1, height - _FOOT_LINES)

    def _worst(self, first: int, end: int) -> int:
        return self._badness.index(max(self._badness[first:end]), first)

    def _cell(self) -> int:
        if self._chosen is not None and self._chosen in self._initial_ranks:
            return self._initial_ranks.index(self._chosen)
        worst = self._worst(0, len(self._badness))
        return worst if self._badness[worst] > _BADNESS[Cell.WAITING] else 0

    def _place(self) -> tuple[int, int]:
        rows, cell = self._tiling().rows, self._cell()
        y = bisect_right(rows, cell, key=lambda row: row[0].first) - 1
        return y, bisect_right(rows[y], cell, key=lambda each: each.first) - 1

    def _go_near(self, x: int, y: int) -> None:
        self._go(min(self._tiling().rows[y], key=lambda each: abs(each.x - x)))

    def _go(self, to: Tile) -> None:
        self._chosen = self._initial_ranks[self._worst(to.first, to.end)]
        self.moved()

    def _line(self, row: list[Tile], tiling: Tiling, chosen: Tile | None) -> Line:
        label = pad_name(self._group_of(row[0].first), self._label_width())
        line = [Span(label, "strong" if chosen else "dim"), Span("▶" if chosen else " ", "accent")]
        x = 0
        for each in row:
            text, tone = _face(self._map.cells[self._worst(each.first, each.end)], tiling)
            gap, x = " " * (each.x - x), each.x + tiling.tile_width
            if each is chosen:
                line += [Span(gap), Span(text, f"{'' if tone == 'calm' else tone} strong inverse")]
            elif line[-1].tone == tone:
                line[-1] = Span(line[-1].text + gap + text, tone)
            else:
                line.append(Span(gap + text, tone))
        return line

    def _under_cursor(self) -> Line:
        detail = self.situation.frame.rank if self.situation.frame else None
        if detail and detail.rank.initial_rank == self.cursor_rank():
            return identity(detail.rank)
        cell = self._cell()  # Until the rest arrives, say what the map itself knows.
        rank, host = self._ranks[cell], self._map.grouping == "host"
        name = f"initial rank {self._initial_ranks[cell]}" if rank < 0 else f"rank {rank}"
        return [Span(name, "strong"), Span(f" on {self._group_of(cell)}" if host else "")]

    def _group_of(self, cell: int) -> str:
        return self._map.names[bisect_right(self._ends, cell)] or "all"

    def _legend(self, tiling: Tiling) -> list[Line]:
        entries = [(cell, Cell(cell).name.lower()) for cell in _STATES if cell in self._map.cells]
        hint = [[Span("1.00 keeps up with its peers; 0.50 is twice as slow", "dim")]]
        if tiling.tile_width != NUMBERED:
            entries[:0] = [(low, f"≥{low / 100:.2f}" if low else "lower") for low, _ in _SHADES]
            hint = []
        faces = ((*_face(cell, tiling), word) for cell, word in entries)
        return hint + [
            [Span(text.strip(), tone), Span(f" {word}", "dim")] for text, tone, word in faces
        ]


def _face(cell: int, tiling: Tiling) -> tuple[str, str]:
    glyph, tone, _ = _LOOKS.get(cell, _STATES[Cell.UNSCORED])
    if tiling.tile_width == NUMBERED:
        word = f"{cell / 100:.2f}" if cell <= 100 else _WORDS.get(cell, "  ? ")
        return f"{word} ", f"{tone} strong" if cell < 85 else tone
    return (glyph * 2 if cell < 95 else f"{glyph} ")[: tiling.tile_width], tone
