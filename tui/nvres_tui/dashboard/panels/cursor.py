"""A cursor in a table of which only a window is at hand, and whose rows change places."""

from msgspec.structs import replace

from nvres.wire.operator import Row, Selection, Table


class Cursor:
    """It rests on the first row until it is moved. From then on it stays with its rank."""

    def __init__(self) -> None:
        self.table = Table()
        self.place = 0
        """In the whole table. After a long jump, this row has yet to arrive."""
        self.pinned: int | None = None
        self._jumping = False

    @property
    def row(self) -> Row | None:
        return self.row_at(self.place)

    def row_at(self, place: int) -> Row | None:
        index = place - self.table.first
        return self.table.rows[index] if 0 <= index < len(self.table.rows) else None

    def window(self, selection: Selection, height: int) -> Selection:
        """A page to either side, so that a key is answered from what is at hand."""
        first = max(0, self.place - height) if self._jumping else 0
        return replace(selection, first=first, count=2 * height + 1, follow=self.pinned)

    def go_to(self, place: int) -> None:
        self.place = max(0, min(place, self.table.matching - 1))
        row = self.row
        self.pinned = row.rank.initial_rank if row else None
        self._jumping = row is None and self.place > 0

    def pin(self, initial_rank: int | None) -> None:
        """With None, it rests on the first row again."""
        self.pinned, self._jumping = initial_rank, False
        if initial_rank is None:
            self.place = 0

    def take(self, table: Table) -> None:
        """`table` answers the current `window`."""
        self.table = table
        initial_ranks = [row.rank.initial_rank for row in table.rows]
        if self._jumping:
            self.go_to(self.place)
        elif self.pinned is not None and self.pinned in initial_ranks:
            self.place = table.first + initial_ranks.index(self.pinned)
        else:
            self.pin(None)
