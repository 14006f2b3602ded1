"""A canvas that scrolls through more lines than it has room for."""

from nvres_tui.dashboard.drawing.canvas import Canvas
from nvres_tui.dashboard.drawing.spans import Line, Span

FAR = 10**9
"""A move that reaches either end of anything."""
_WHEEL_LINES = 3


class Page(Canvas):
    top = 0

    def write(self, width: int) -> list[Line]:
        """All the lines."""
        raise NotImplementedError

    def draw(self, width: int, height: int) -> list[Line]:
        lines = self.write(width)
        self.top = max(0, min(self.top, len(lines) - height))
        visible = lines[self.top : self.top + height]
        if (below := len(lines) - self.top - height) > 0:
            visible[-1] = [Span(f" ↓ {below + 1} more lines", "dim")]
        return visible

    def move(self, lines: int) -> None:
        self.top += lines
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.move(_WHEEL_LINES)

    def on_mouse_scroll_up(self) -> None:
        self.move(-_WHEEL_LINES)
