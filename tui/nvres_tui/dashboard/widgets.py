"""The stock widgets that the views are built on, adapted to text that changes every second.

Each repaints only the text that has changed, since a repaint costs far more than the comparison.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any

from rich.segment import Segment
from rich.style import Style as RichStyle
from textual import events
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.style import Style
from textual.widget import Widget
from textual.widgets import OptionList, Static
from textual.widgets.option_list import Option

from nvres.wire.operator import Frame, Wanted
from nvres_tui.dashboard.feed import ScreenState
from nvres_tui.dashboard.text import ACCENT, BLANK, fit, line

TO_THE_END = 10**9
"""A move by this many lines reaches the end of any panel."""
CURSOR = "▶"
"""Marks the selected line, which a background alone would not do without colour."""


class TextView(Static):
    """Shows the lines that `write` returns for its width."""

    def __init__(self, write: Callable[[int], Sequence[Content]]) -> None:
        super().__init__()
        self._write = write
        self._text: Sequence[Content] = ()
        self._width = 0

    def redraw(self) -> None:
        if self._width:
            before, self._text = self._text, self._write(self._width)
            if len(self._text) != self.outer_size.height:
                self.refresh(layout=True)
            _repaint_changes(self, before, self._text)

    def on_resize(self) -> None:
        self._width = self.size.width or self._width  # A cached layout asks for no height.
        self.redraw()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        if width != self._width:
            self._width, self._text = width, self._write(width)
        return len(self._text)

    def render_line(self, y: int) -> Strip:
        """`Static` would render all the lines again for a change in one."""
        content = fit(self._text[y] if y < len(self._text) else BLANK, self._width)
        return Strip(content.render_segments(self.visual_style), self._width)


def _repaint_changes(widget: Widget, before: Sequence[Content], now: Sequence[Content]) -> None:
    pairs = enumerate(zip_longest(before, now, fillvalue=BLANK))
    if changed := [y for y, (old, new) in pairs if not old.is_same(new)]:
        width = widget.container_size.width
        widget.refresh(*(Region(0, y, width, 1) for y in changed))


class Panel(Widget):
    """What the job screen asks of each titled part of a view, while that part is visible."""

    state: ScreenState
    _title = ""

    class Moved(Message):
        """The mouse has moved the panel's cursor."""

    class Opened(Message):
        """The item under the cursor was double-clicked."""

    @property
    def room(self) -> Size:
        """The size of the content. Unlike `size`, it is still known while the panel is hidden."""
        width, height = self.container_size or self.app.size
        return Size(width - self.scrollbar_size_vertical, height)

    def add_wants(self, wanted: Wanted) -> Wanted:
        """Adds what the panel needs in the next frames."""
        return wanted

    def take(self, frame: Frame, wanted: Wanted) -> None:
        """Receives a frame. `wanted` is what it answers, which may be out of date."""

    def redraw(self) -> None:
        """Brings the content up to date with `state`."""

    def cursor_rank(self) -> int | None:
        """The initial rank that the cursor is on."""
        return self.state.selected_rank

    def action_move(self, lines: int) -> None:
        self.scroll_relative(y=lines, animate=False, immediate=True)

    def action_page(self, pages: float) -> None:
        self.action_move(round(pages * max(2, self.room.height - 2)))

    def set_title(self, title: str) -> None:
        if title != self._title:
            self._title, self.border_title = title, line(title)

    def on_resize(self, event: events.Resize) -> None:
        self.redraw()


class TextPanel(VerticalScroll, Panel, can_focus=False):
    """Text that scrolls."""

    is_unfolded = False
    """Whether stacks and tracebacks are shown whole."""

    def __init__(self, state: ScreenState, id: str | None = None) -> None:
        super().__init__(id=id, classes="panel")
        self.state = state
        self._view = TextView(self._fill)

    def write(self, width: int) -> Sequence[Content]:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield self._view

    def redraw(self) -> None:
        self._view.redraw()

    def action_unfold(self) -> None:
        self.is_unfolded = not self.is_unfolded

    def _fill(self, width: int) -> Sequence[Content]:
        """Text that keeps its height spares Textual a new layout of the whole screen."""
        lines = self.write(width)
        return [*lines, *[BLANK] * (self.container_size.height - len(lines))]


class CursorList(OptionList, Panel, can_focus=False):
    """A list whose cursor rests on the first item until it is moved, and then stays on its item."""

    has_cursor = True

    def __init__(self, classes: str | None = None) -> None:
        super().__init__(classes=classes)
        self.pinned: Hashable = None
        """The key of the item that the cursor was moved to."""
        self.keys: list[Hashable] = []
        self.starts = [0]
        """The first line of each item, and then the line after the last."""
        self._texts: list[Content] = []
        self._reported_size = Size(0, 0)

    @property
    def index(self) -> int:
        return self.keys.index(self.pinned) if self.pinned in self.keys else 0

    @staticmethod
    def item(*lines: Content) -> Content:
        """Puts a column for the cursor before the lines."""
        return Content("\n").join(line((" ", ACCENT), each) for each in lines)

    def show(self, items: Mapping[Any, Content], footnote: Content | None = None) -> None:
        texts = [*items.values(), *([footnote] if footnote else [])]
        self.keys = list(items)
        index = self.index if items and self.has_cursor else None
        if len(texts) == len(self._texts) and all(map(Content.is_same, texts, self._texts)):
            self.highlighted = index
            return
        cursor_y = self.starts[self.highlighted or 0] - self.scroll_y
        self._texts = texts
        self.starts = [0, *accumulate(text.plain.count("\n") + 1 for text in items.values())]
        self.set_options(Option(text, disabled=text is footnote) for text in texts)
        self.highlighted = index
        self.scroll_to(y=self.starts[index or 0] - cursor_y, animate=False, force=True)

    def go_to(self, index: int) -> None:
        if self.keys and self.has_cursor:
            self.highlighted = index = max(0, min(index, len(self.keys) - 1))
            self.pinned = self.keys[index]

    def action_move(self, lines: int) -> None:
        self.go_to(self.index + lines)

    def on_resize(self, event: events.Resize) -> None:
        if event.size == self._reported_size:  # It was only shown again, and needs no repaint.
            event.prevent_default()
        self._reported_size = event.size

    def on_option_list_option_selected(self, message: OptionList.OptionSelected) -> None:
        self.go_to(message.option_index)
        self.post_message(self.Moved())

    def render_line(self, y: int) -> Strip:
        strip = super().render_line(y)
        if self.highlighted is None or self.starts[self.highlighted] != y + self.scroll_offset.y:
            return strip
        cursor = [Segment(CURSOR, segment.style) for segment in strip.crop(0, 1)]
        return Strip([*cursor, *strip.crop(1)])


class ListPanel(CursorList):
    def __init__(self, state: ScreenState, has_cursor: bool = True) -> None:
        super().__init__(classes="panel")
        self.state, self.has_cursor = state, has_cursor


class DrawnPanel(ScrollView, Panel, can_focus=False):
    """For the rank table and the heat map, which are too large to repaint whole for each key."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(classes="panel")
        self.state = state
        self._visible: list[Content] = []
        self._drawn_size = Size(0, 0)
        self._rich_styles: dict[str | Style, RichStyle] = {}

    def draw(self, width: int, height: int) -> list[Content]:
        """Returns the visible lines."""
        raise NotImplementedError

    def clicked(self, x: int, y: int) -> bool:
        """Says whether the click selected a rank."""
        raise NotImplementedError

    def redraw(self) -> None:
        self._drawn_size = width, height = self.room
        before, self._visible = self._visible, self.draw(width, height)
        _repaint_changes(self, before, self._visible)

    def render_lines(self, crop: Region) -> list[Strip]:
        if self._drawn_size != self.room:  # Textual paints a new size before it reports it.
            self._drawn_size = self.room
            self._visible = self.draw(*self.room)
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        """Several times as fast as `Content`'s own rendering, since no spans overlap here."""
        content = self._visible[y] if y < len(self._visible) else BLANK
        text, plain_style = content.plain, self._rich_style("")
        segments, x = [], 0
        for start, end, style in content.spans:
            if start > x:
                segments.append(Segment(text[x:start], plain_style))
            segments.append(Segment(text[start:end], self._rich_style(style)))
            x = end
        strip = Strip([*segments, Segment(text[x:], plain_style)], content.cell_length)
        return strip.adjust_cell_length(self._drawn_size.width, plain_style)

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._rich_styles.clear()

    def _rich_style(self, style: str | Style) -> RichStyle:
        if style not in self._rich_styles:
            own = Style.parse(style) if isinstance(style, str) else style
            self._rich_styles[style] = (self.visual_style + own).rich_style
        return self._rich_styles[style]

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            is_on_rank = self.clicked(*offset)
            self.post_message(self.Opened() if is_on_rank and event.chain > 1 else self.Moved())
