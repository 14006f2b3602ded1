"""The table of ranks. It holds only a window of rows, which the collector sorts and filters."""

from functools import lru_cache
from itertools import accumulate
from typing import ClassVar, get_args

from msgspec.structs import replace
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.geometry import Size
from textual.widgets import Input

from nvres.wire import limits
from nvres.wire.operator import Frame, Row, Selection, SortKey, Table, Wanted
from nvres.wire.text import counted
from nvres_collector.views.selection import select
from nvres_tui.dashboard.columns import COLUMNS, Layout, lay_out, row_parts
from nvres_tui.dashboard.feed import ScreenState
from nvres_tui.dashboard.text import ACCENT, BLANK, DIM, HEADING, line, pad
from nvres_tui.dashboard.widgets import CURSOR, DrawnPanel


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


class RankTable(DrawnPanel):
    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self.selection = Selection()
        self.held: Table | None = None
        """While the table is held still, all rows as they were."""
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
        self._select_held_rows()

    def hold(self, table: Table | None) -> None:
        self.held = table
        self._select_held_rows()

    def action_move(self, lines: int) -> None:
        self._cursor.go_to(self._cursor.index + lines)
        self._select_held_rows()

    def action_sort(self) -> None:
        hidden = () if self._has_gpus else [column.sort for column in COLUMNS if column.gpu]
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
        self._columns = lay_out(width - 1, self._has_gpus, self.selection.sort, cursor.table.rows)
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
            trends = {row.rank.initial_rank: row.trend for row in self.held.rows}
            ranks = sorted((row.rank for row in self.held.rows), key=lambda v: v.initial_rank)
            self._take(select(ranks, self._window(), trends.__getitem__))

    def _take(self, table: Table) -> None:
        before, top = self._cursor.index, self.scroll_offset.y
        self._cursor.take(table)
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
            titles.append((f" {title}", HEADING if is_sorted else f"{DIM} bold"))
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
    (first, first_style), *parts = row_parts(row, layout)
    if not has_cursor:
        return line((first, first_style), *parts)
    parts = [(CURSOR, ACCENT), (first[1:], first_style), *parts, (" " * width, "")]
    return line(*((text, f"{style} on $panel") for text, style in parts))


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
