"""The line that opens on `/`. The table follows each key typed."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input

from nvres.wire import limits


class FilterBox(Input):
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
