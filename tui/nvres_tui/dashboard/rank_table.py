"""The table of ranks. It holds only a window of rows, which the collector sorts and filters."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import ClassVar, get_args

from msgspec.structs import replace
from rich.cells import cell_len
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.geometry import Size
from textual.widgets import Input

from nvres.wire import limits
from nvres.wire.operator import Frame, Row, Selection, SortKey, Table, Wanted
from nvres.wire.telemetry import GpuReading
from nvres.wire.text import counted
from nvres_collector.views.columns import RankColumns
from nvres_collector.views.selection import Selector
from nvres_tui.dashboard import text
from nvres_tui.dashboard.feed import ScreenState
from nvres_tui.dashboard.text import BLANK, DIM, UNKNOWN, Styled, line, number, pad
from nvres_tui.dashboard.widgets import CURSOR, DrawnPanel

_ROOM_FOR_EXTRAS = 110
"""A narrower table leaves out the columns of importance 0, so that the others can be wider."""

_MOST_HELD_ROWS = 4096

_Cell = Callable[[Row, int], Styled | list[Styled]]


@dataclass(frozen=True, eq=False)
class Column:
    title: str
    cell: _Cell
    """Takes a row and the column's width. A list of parts has to fill it, and the space before."""
    least: int
    most: int
    importance: int
    """The least important columns are left out first."""
    sort: SortKey | None = None
    gpu: bool = False
    right: bool = False


Layout = tuple[tuple[Column, int], ...]


def _rank(row: Row, width: int) -> Styled:
    view = row.rank
    return (f"({view.initial_rank})", DIM) if view.rank is None else (str(view.rank), text.BOLD)


def _gpu(row: Row, width: int) -> Styled:
    gpu = row.rank.gpu
    model = (gpu.name or "").removeprefix("NVIDIA ") if gpu and width > 6 else ""
    model = model if len(model) <= width - 2 else re.split("[ -]", model)[0]
    return f"{number(gpu.index if gpu else None)} {model}".rstrip(), ""


def _score(row: Row, width: int) -> Styled | list[Styled]:
    view = row.rank
    if view.score is None:
        return view.why or ("no data" if view.state == "active" else ""), DIM
    style = text.score_style(view.score) if view.state in ("active", "done") else DIM
    return [(f" {view.score:.2f} ", style), *text.bar(view.score, width - 5, style)]


def _trend(row: Row, width: int) -> Styled:
    scores = [None if percent > 100 else percent for percent in row.trend]
    style = text.score_style(row.rank.score)
    return text.sparkline(scores, width, (30, 100)), text.FAINT if style == text.GOOD else style


def _section(row: Row, width: int) -> Styled:
    view = row.rank
    is_stuck = view.state in ("hung", "waiting") and view.section
    return f"in {view.section}" if is_stuck else text.slowest_section(view), ""


def _reading(read: Callable[[GpuReading], str]) -> _Cell:
    return lambda row, _: (read(row.rank.gpu) if row.rank.gpu else UNKNOWN, "")


def _wait(row: Row, width: int) -> Styled:
    return text.percent(row.rank.wait_share), ""


_temperature = _reading(lambda gpu: number(gpu.temperature_c, ".0f", "°C"))
_clock = _reading(lambda gpu: number(gpu.sm_clock_mhz))
_power = _reading(lambda gpu: number(gpu.power_w, ".0f", "W"))
_memory = _reading(lambda gpu: text.gibibytes(gpu.memory_used, gpu.memory_total))

_COLUMNS = (
    Column("RANK", _rank, 5, 7, 9, "rank", right=True),
    Column("HOST", lambda row, width: (text.pad_host(row.rank.host, width), ""), 8, 24, 9, "host"),
    Column("GPU", _gpu, 3, 8, 3, gpu=True),
    Column("STATE", lambda row, _: text.rank_state(row.rank), 11, 11, 9),
    Column("SCORE", _score, 11, 20, 9, "score"),
    Column("TREND", _trend, 6, 20, 6),
    Column("SLOWEST", _section, 9, 20, 8),
    Column("WAIT", _wait, 5, 5, 7, "wait", right=True),
    Column("STEP", lambda row, _: (number(row.rank.step), ""), 7, 7, 0, right=True),
    Column("TEMP", _temperature, 5, 5, 5, "temperature", gpu=True, right=True),
    Column("MHZ", _clock, 5, 5, 4, "clock", gpu=True, right=True),
    Column("POWER", _power, 6, 6, 2, "power", gpu=True, right=True),
    Column("MEMORY", _memory, 8, 8, 1, "memory", gpu=True, right=True),
    Column("HEALTH", lambda row, _: text.rank_health(row.rank), 7, 18, 7),
)


def _lay_out(width: int, has_gpus: bool, sort: SortKey, rows: Sequence[Row]) -> Layout:
    """Returns the columns that fit, with their widths. One space separates them."""
    columns = [column for column in _COLUMNS if has_gpus or not column.gpu]
    if width < _ROOM_FOR_EXTRAS:
        columns = [column for column in columns if column.importance]
    while len(columns) > 1 and sum(column.least + 1 for column in columns) - 1 > width:
        columns.remove(min(columns, key=lambda c: (c.sort == sort, c.importance)))
    most = {column.title: column.most for column in columns}
    longest_host = max((cell_len(row.rank.host) for row in rows), default=0)
    most["HOST"] = min(longest_host, most.get("HOST", 0))
    widths = [column.least for column in columns]
    spare = width - sum(widths) - len(columns) + 1
    for _ in range(max(most.values())):
        for n, column in enumerate(columns):
            if spare > 0 and widths[n] < most[column.title]:
                widths[n] += 1
                spare -= 1
    return tuple(zip(columns, widths, strict=True))


class Cursor:
    """It rests on the first row until it is moved. From then on it stays with its rank."""

    def __init__(self) -> None:
        self.table = Table()
        self.index = 0
        """Its row in the whole table. After a long jump, that row has yet to arrive."""
        self.pinned: int | None = None
        """The initial rank that it stays with."""
        self._is_jumping = False

    def row_at(self, index: int) -> Row | None:
        index -= self.table.first
        return self.table.rows[index] if 0 <= index < len(self.table.rows) else None

    def window(self, selection: Selection, height: int) -> Selection:
        """The rows to ask for: a page to either side, so that a key need not wait for them."""
        first = max(0, self.index - height) if self._is_jumping else 0
        return replace(selection, first=first, count=2 * height + 1, follow=self.pinned)

    def go_to(self, index: int) -> None:
        self.index = max(0, min(index, self.table.matching - 1))
        row = self.row_at(self.index)
        self.pinned = row.rank.initial_rank if row else None
        self._is_jumping = row is None and self.index > 0

    def unpin(self) -> None:
        self.index, self.pinned, self._is_jumping = 0, None, False

    def take(self, table: Table) -> None:
        """`table` answers the current `window`."""
        self.table = table
        initial_ranks = [row.rank.initial_rank for row in table.rows]
        if self._is_jumping:
            self.go_to(self.index)
        elif self.pinned is not None and self.pinned in initial_ranks:
            self.index = table.first + initial_ranks.index(self.pinned)
        else:
            self.unpin()


class HeldTable:
    """The rows as they were when the table was held still."""

    def __init__(self, table: Table) -> None:
        self._total = table.total
        self._trends = {row.rank.initial_rank: row.trend for row in table.rows}
        ranks = sorted((row.rank for row in table.rows), key=lambda view: view.initial_rank)
        self._selector = Selector(RankColumns.of(ranks))

    def select(self, selection: Selection) -> Table:
        return replace(
            self._selector.select(selection, self._trends.__getitem__), total=self._total
        )


class RankTable(DrawnPanel):
    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self.selection = Selection()
        self.held: HeldTable | None = None
        self.awaits_rows = False
        """The last key has asked for rows that have yet to come."""
        self._cursor = Cursor()
        self._columns: Layout = ()

    @property
    def total(self) -> int:
        return self._cursor.table.total

    @property
    def is_pinned(self) -> bool:
        return self._cursor.pinned is not None

    def add_wants(self, wanted: Wanted) -> Wanted:
        return wanted if self.held else replace(wanted, table=self._window())

    def take(self, frame: Frame, wanted: Wanted) -> None:
        if frame.table and not self.held and wanted.table == self._window():
            self._take(frame.table)

    def cursor_rank(self) -> int | None:
        row = self._cursor.row_at(self._cursor.index)
        return row.rank.initial_rank if row else None

    def select(self, selection: Selection) -> None:
        """Shows another choice or order of ranks, from its top."""
        self.selection = selection
        self._cursor.unpin()
        self.awaits_rows = True
        self._select_held_rows()

    def rows_to_hold(self) -> Selection:
        """All of them, or in a large job those round the cursor."""
        if self.total <= _MOST_HELD_ROWS:
            return Selection(count=_MOST_HELD_ROWS)
        return replace(self.selection, count=_MOST_HELD_ROWS, follow=self.cursor_rank())

    def hold(self, table: Table | None) -> None:
        self.held = HeldTable(table) if table else None
        self._select_held_rows()

    def action_move(self, lines: int) -> None:
        self._cursor.go_to(self._cursor.index + lines)
        self.awaits_rows = self.cursor_rank() is None
        self._select_held_rows()

    def action_sort(self) -> None:
        hidden = () if self._has_gpus else [column.sort for column in _COLUMNS if column.gpu]
        keys = [key for key in get_args(SortKey) if key not in hidden]
        after = keys.index(self.selection.sort) + 1 if self.selection.sort in keys else 0
        self._sort_by(keys[after % len(keys)])

    def action_reverse(self) -> None:
        self._sort_by(self.selection.sort)

    def action_problems(self) -> None:
        self.select(replace(self.selection, problems_only=not self.selection.problems_only))

    def clicked(self, x: int, y: int) -> bool:
        if y == 0:
            edges = accumulate(width + 1 for _, width in self._columns)
            under = (each for (each, _), edge in zip(self._columns, edges, strict=True) if x < edge)
            if (column := next(under, None)) and column.sort:
                self._sort_by(column.sort)
        elif self._cursor.row_at(index := self.scroll_offset.y + y - 1):
            self.action_move(index - self._cursor.index)
            return True
        return False

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        """The wheel and the scrollbar drag the cursor along, since rows are fetched around it."""
        super().watch_scroll_y(old_value, new_value)
        top, index = round(new_value), self._cursor.index
        if lines := max(top, min(index, top + self._page_rows - 1)) - index:
            self.action_move(lines)
        if top != round(old_value):
            self.post_message(self.Moved())

    def redraw(self) -> None:
        index, top = self._cursor.index, self.scroll_offset.y
        self._scroll_rows(max(min(top, index), index - self._page_rows + 1))
        self.set_title(self._describe())
        super().redraw()

    def draw(self, width: int, height: int) -> list[Content]:
        cursor, top = self._cursor, self.scroll_offset.y
        self._columns = _lay_out(width - 1, self._has_gpus, self.selection.sort, cursor.table.rows)
        lines = [self._heading()]
        for index in range(top, min(top + height - 1, cursor.table.matching)):
            row = cursor.row_at(index)
            lines.append(_row(row, self._columns, width, index == cursor.index) if row else BLANK)
        if self.state.frame and not cursor.table.matching:
            lines.append(line((f" {self._why_empty()}", DIM)))
        return lines

    @property
    def _has_gpus(self) -> bool:
        return self.state.frame is not None and self.state.frame.has_gpus

    @property
    def _page_rows(self) -> int:
        return max(1, self.room.height - 1)

    def _window(self) -> Selection:
        return self._cursor.window(self.selection, self.app.size.height)

    def _sort_by(self, key: SortKey) -> None:
        reverse = key == self.selection.sort and not self.selection.reverse
        self.select(replace(self.selection, sort=key, reverse=reverse))

    def _select_held_rows(self) -> None:
        """Does the collector's sorting and filtering, while the table is held still."""
        if self.held:
            self._take(self.held.select(self._window()))

    def _take(self, table: Table) -> None:
        before, top = self._cursor.index, self.scroll_offset.y
        self._cursor.take(table)
        self.awaits_rows = False
        self.virtual_size = Size(0, table.matching + 1)
        if (
            moved := self._cursor.index - before
        ) and not 0 <= before + moved - top < self._page_rows:
            self._scroll_rows(top + moved)  # The cursor's rank stays on the same line.

    def _scroll_rows(self, top: int) -> None:
        if top != self.scroll_offset.y:
            self.scroll_to(y=top, animate=False, force=True)

    def _heading(self) -> Content:
        titles = []
        for column, width in self._columns:
            is_sorted = column.sort == self.selection.sort
            title = pad(column.title + "▼" * is_sorted, width, column.right)
            titles.append((f" {title}", text.HEADING if is_sorted else f"{DIM} bold"))
        return line(*titles)

    def _describe(self) -> str:
        selection, table, frame = self.selection, self._cursor.table, self.state.frame
        amount = counted(table.total, "rank")
        order = "worst first" if selection.sort == "worst" else f"by {selection.sort}"
        clocks = " and ".join(frame.clocks).upper() if frame else ""
        parts = (
            self.held and "PAUSED",
            amount if table.matching == table.total else f"{table.matching:,} of {amount}",
            selection.problems_only and "problems only",
            selection.filter and f"/{selection.filter}",
            f"{order}, reversed" if selection.reverse else order,
            table.matching > self._page_rows and f"row {self._cursor.index + 1:,}",
            clocks and f"scored on {clocks} time",
        )
        return " · ".join(part for part in parts if isinstance(part, str) and part)

    def _why_empty(self) -> str:
        if not self.total:
            return "No rank has connected yet."
        if self.selection.filter:
            return "No rank matches. Esc shows them all."
        return "No rank has a problem. p shows them all."


@lru_cache(maxsize=256)
def _row(row: Row, layout: Layout, width: int, has_cursor: bool) -> Content:
    """Each cell includes the space before it, since Textual's work grows with every part."""
    parts: list[Styled] = []
    for column, size in layout:
        cell = column.cell(row, size)
        if isinstance(cell, tuple):
            cell = [(f" {pad(cell[0], size, column.right)}", cell[1])]
        parts += cell
    if not has_cursor:
        return line(*parts)
    parts = [(CURSOR, text.ACCENT), (parts[0][0][1:], parts[0][1]), *parts[1:], (" " * width, "")]
    return line(*((cell, f"{style} on $panel") for cell, style in parts))


class FilterInput(Input):
    """The line that opens on `/`. The table follows each key that is typed."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "close"),
        Binding("escape", "discard"),
    ]

    def __init__(self) -> None:
        hint = "Filter: a rank, 8-15, a host, a state or a section. Enter keeps it, Esc drops it."
        super().__init__(placeholder=hint, max_length=limits.NAME_CHARS, compact=True)
        self.cursor_blink = False

    def open(self, text: str) -> None:
        self.value, self.display = text, True
        self.screen.set_focus(self)

    def on_blur(self) -> None:
        if self.app.app_focus and self.screen.focused is not self:
            self.display = False

    def action_close(self) -> None:
        self.display = False
        self.screen.set_focus(None)

    def action_discard(self) -> None:
        self.value = ""
        self.action_close()
