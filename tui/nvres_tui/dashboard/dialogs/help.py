"""The keys, and what the figures mean."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from nvres_tui.dashboard.actions import ACTIONS
from nvres_tui.dashboard.dialogs.sheet import Sheet
from nvres_tui.dashboard.drawing.spans import Line, Span, fit, flow, pad, paragraph
from nvres_tui.dashboard.situation import Situation

_KEY_WIDTH, _ENTRY_WIDTH = 10, 36
_MEANINGS = {
    "score": "Peers' working time ÷ this rank's; 0.50 is twice as slow.",
    "slowest": "The section in which it loses most time to its peers.",
    "wait": "The share of a step spent waiting. A culprit waits least.",
    "goodput": "The share of wall time spent on steps that were kept.",
    "–": "Unknown, which is not the same as healthy.",
}


class HelpDialog(ModalScreen[None], inherit_bindings=False):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,question_mark,q,enter", "dismiss", priority=True),
        Binding("down,j,pagedown", "move(5)"),
        Binding("up,k,pageup", "move(-5)"),
    ]

    def __init__(self, situation: Situation) -> None:
        super().__init__()
        self._situation = situation
        self._sheet = Sheet("Help · Esc closes", self._write)

    def compose(self) -> ComposeResult:
        yield self._sheet

    def action_move(self, lines: int) -> None:
        self._sheet.move(lines)

    def on_click(self) -> None:
        self.dismiss()

    def _write(self, width: int) -> list[Line]:
        entries = [
            fit([Span(pad(action.shown, _KEY_WIDTH), "key"), Span(action.help)], _ENTRY_WIDTH)
            for action in ACTIONS
            if action.offered(self._situation)
        ]
        lines = [*flow(entries, width, gap=2), []]
        for word, meaning in _MEANINGS.items():
            lines += paragraph(meaning, width, lead=Span(pad(word, _KEY_WIDTH), "strong"))
        if why := self._situation.read_only:
            lines += paragraph(f"Restarts are off: {why}.", width, "dim")
        return lines
