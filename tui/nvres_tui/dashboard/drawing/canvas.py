"""The widget under every part of the screen. It repaints only the lines that changed."""

from itertools import zip_longest
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.content import Content
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from nvres.wire.text import plain
from nvres_tui.dashboard.drawing.spans import TONES, Line, fit, width_of


class Canvas(Widget):
    ALLOW_SELECT = False
    COMPONENT_CLASSES: ClassVar[set[str]] = {f"tone-{tone}" for tone in TONES}

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self._lines: list[Line] = []
        self._tones: dict[str, Style] = {}
        self._title = ""

    def draw(self, width: int, height: int) -> list[Line]:
        """The visible lines."""
        raise NotImplementedError

    def clicked(self, x: int, y: int, twice: bool) -> None:
        """A click on something that has no action of its own."""

    def redraw(self) -> None:
        width, height = self.size
        if not (self.display and width and height):
            return
        before, self._lines = self._lines, self.draw(width, height)[:height]
        pairs = enumerate(zip_longest(before, self._lines))
        if changed := [Region(0, y, width, 1) for y, (old, new) in pairs if old != new]:
            self.refresh(*changed)

    def set_title(self, title: str) -> None:
        if title != self._title:
            self._title = title
            self.border_title = Content(plain(title))

    def render_lines(self, crop: Region) -> list[Strip]:
        if self.size.area and not self._lines:  # Its first paint comes before its first resize.
            self._lines = self.draw(*self.size)[: self.size.height]
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        width = self.size.width
        line = fit(self._lines[y] if y < len(self._lines) else [], width)
        return Strip(
            [Segment(plain(text), self._style(tone)) for text, tone in _merged(line)], width
        )

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._tones.clear()

    def on_resize(self) -> None:
        self.redraw()

    async def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None:
            return
        edge = 0
        for span in self._lines[offset.y] if offset.y < len(self._lines) else ():
            edge += width_of([span])
            if offset.x < edge:
                if span.action:
                    await self.screen.run_action(span.action)
                    return
                break
        self.clicked(offset.x, offset.y, event.chain > 1)

    def _style(self, tone: str) -> Style:
        if tone not in self._tones:
            parts = (self.get_component_rich_style(f"tone-{t}", partial=True) for t in tone.split())
            self._tones[tone] = sum(parts, self.rich_style)
        return self._tones[tone]


def _merged(line: Line) -> list[tuple[str, str]]:
    """Textual's work grows with the number of segments, and a gap can join the one before it."""
    merged: list[tuple[str, str]] = []
    for text, tone, _ in line:
        if merged and (tone == merged[-1][1] or (not text.strip() and _alike(tone, merged[-1][1]))):
            merged[-1] = merged[-1][0] + text, merged[-1][1]
        else:
            merged.append((text, tone))
    return merged


def _alike(one: str, other: str) -> bool:
    """Whether a space looks the same in both tones."""
    return ("cursor" in one) == ("cursor" in other) and "inverse" not in one + other
