"""The box of a dialog, as tall as what it says."""

from collections.abc import Callable

from textual.geometry import Size

from nvres_tui.dashboard.drawing.page import Page
from nvres_tui.dashboard.drawing.spans import Line


class Sheet(Page):
    def __init__(self, title: str, text: Callable[[int], list[Line]]) -> None:
        super().__init__()
        self._text = text
        self._height = 0
        self.set_title(title)

    def write(self, width: int) -> list[Line]:
        lines = self._text(width)
        if len(lines) != self._height:
            self._height = len(lines)
            self.clear_cached_dimensions()
            self.refresh(layout=True)
        return lines

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        self._height = len(self._text(width))
        return self._height
