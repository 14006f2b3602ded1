"""The table of ranks."""

from functools import lru_cache
from typing import get_args

from msgspec.structs import replace

from nvres.wire.operator import Frame, Row, Selection, SortKey, Table, Wanted
from nvres.wire.text import counted
from nvres_collector.views import select
from nvres_tui.dashboard.drawing.spans import Line, Span, fit, pad, toned
from nvres_tui.dashboard.panels.columns import COLUMNS, Layout, lay_out
from nvres_tui.dashboard.panels.cursor import Cursor
from nvres_tui.dashboard.panels.panel import Panel
from nvres_tui.dashboard.situation import Situation


class RanksPanel(Panel):
    def __init__(self, situation: Situation) -> None:
        super().__init__(situation, "ranks")
        self.selection = Selection()
        self.cursor = Cursor()
        self.held: Table | None = None
        """While paused, all ranks as they were."""

    def add_wants(self, wanted: Wanted) -> Wanted:
        return wanted if self.held else replace(wanted, table=self._window())

    def take(self, frame: Frame, wanted: Wanted) -> None:
        if frame.table and not self.held and wanted.table == self._window():
            self._take(frame.table)

    def cursor_rank(self) -> int | None:
        if self.cursor.pinned is not None:
            return self.cursor.pinned
        return self.cursor.row.rank.initial_rank if self.cursor.row else None

    def move(self, lines: int) -> None:
        self.cursor.go_to(self.cursor.place + lines)
        self.moved()

    def clicked(self, x: int, y: int, twice: bool) -> None:
        if y and self.cursor.row_at(self.top + y - 1):
            self.cursor.go_to(self.top + y - 1)
            self.moved()
            if twice:
                self.post_message(self.Opened())

    def choose(self, selection: Selection) -> None:
        """Show another choice or order of ranks, from its top."""
        self.selection = selection
        self.cursor.pin(None)
        self.moved()

    def sort(self, by: SortKey | None) -> None:
        """By this, reversing it if it is the order already; or else by the next column."""
        if by is None:
            hidden = () if self._has_gpus else [column.sort for column in COLUMNS if column.gpu]
            keys = [key for key in get_args(SortKey) if key not in hidden]
            after = keys.index(self.selection.sort) + 1 if self.selection.sort in keys else 0
            by = keys[after % len(keys)]
        reverse = by == self.selection.sort and not self.selection.reverse
        self.choose(replace(self.selection, sort=by, reverse=reverse))

    def hold(self, table: Table | None) -> None:
        self.held = table
        self.moved()

    def moved(self) -> None:
        if self.held:
            trends = {row.rank.initial_rank: row.trend for row in self.held.rows}
            ranks = sorted((row.rank for row in self.held.rows), key=lambda v: v.initial_rank)
            self._take(select(ranks, self._window(), trends.__getitem__))
        super().moved()

    def draw(self, width: int, height: int) -> list[Line]:
        cursor, room = self.cursor, height - 1
        self.top = min(self.top, cursor.place, cursor.table.matching - room)
        self.top = max(self.top, cursor.place - room + 1, 0)
        self.set_title(self._describe(room))
        columns = lay_out(width - 1, self._has_gpus, self.selection.sort, cursor.table.rows)
        lines = [self._heading(columns)]
        for place in range(self.top, min(self.top + room, cursor.table.matching)):
            row = cursor.row_at(place)
            lines.append(_line(row, columns, width, place == cursor.place) if row else [])
        if self.situation.frame and not cursor.table.matching:
            lines.append([Span(f" {self._why_empty()}", "dim")])
        return lines

    @property
    def _has_gpus(self) -> bool:
        return self.situation.frame is not None and self.situation.frame.has_gpus

    def _window(self) -> Selection:
        return self.cursor.window(self.selection, self.app.size.height)

    def _take(self, table: Table) -> None:
        before = self.cursor.place
        self.cursor.take(table)
        if not self.top <= self.cursor.place < self.top + self.size.height - 1:
            self.top += self.cursor.place - before

    def _heading(self, columns: Layout) -> Line:
        line = []
        for column, width in columns:
            chosen = column.sort == self.selection.sort
            title = pad(column.title + ("▼" if chosen else ""), width, column.right)
            action = f"sort('{column.sort}')" if column.sort else None
            line.append(Span(f" {title}", "accent strong" if chosen else "dim strong", action))
        return line

    def _describe(self, room: int) -> str:
        selection, table, frame = self.selection, self.cursor.table, self.situation.frame
        amount = counted(table.total, "rank")
        order = "worst first" if selection.sort == "worst" else f"by {selection.sort}"
        clocks = " and ".join(frame.clocks).upper() if frame else ""
        parts = (
            self.held and "PAUSED",
            amount if table.matching == table.total else f"{table.matching:,} of {amount}",
            selection.problems_only and "problems only",
            selection.filter and f"/{selection.filter}",
            f"{order}, reversed" if selection.reverse else order,
            table.matching > room and f"row {self.cursor.place + 1:,}",
            clocks and f"scored on {clocks} time",
        )
        return " · ".join(part for part in parts if isinstance(part, str) and part)

    def _why_empty(self) -> str:
        if not self.cursor.table.total:
            return "No rank has connected yet."
        if self.selection.filter:
            return "No rank matches. Esc shows them all."
        return "No rank has a problem. p shows them all."


@lru_cache(maxsize=256)
def _line(row: Row, columns: Layout, width: int, chosen: bool) -> Line:
    line: Line = []
    for column, size in columns:
        line += [Span(" "), *column.cell(row, size)]
    return toned(fit([Span("▶", "accent"), *line[1:]], width), "cursor") if chosen else line
