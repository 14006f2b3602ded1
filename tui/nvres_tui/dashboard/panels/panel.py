"""What the job screen asks of each of its panels."""

from textual.message import Message

from nvres.wire.operator import Frame, Wanted
from nvres_tui.dashboard.drawing import stack
from nvres_tui.dashboard.drawing.page import Page
from nvres_tui.dashboard.drawing.spans import Line
from nvres_tui.dashboard.situation import Situation


class Panel(Page):
    unfolded = False
    """Stacks and tracebacks are shown whole."""

    class Moved(Message):
        """Its cursor has moved, so it may want something else."""

    class Opened(Message):
        """What its cursor is on was clicked twice."""

    def __init__(self, situation: Situation, id: str) -> None:
        super().__init__(id)
        self.situation = situation

    def add_wants(self, wanted: Wanted) -> Wanted:
        return wanted

    def take(self, frame: Frame, wanted: Wanted) -> None:
        """A frame has come. `wanted` is what it answers, which may be out of date."""

    def cursor_rank(self) -> int | None:
        """The initial rank that the cursor is on."""
        return self.situation.initial_rank

    def stack_lines(self, text: str, width: int, most: int | None = None) -> list[Line]:
        return stack.whole(text, width) if self.unfolded else stack.folded(text, width, most)

    def moved(self) -> None:
        self.redraw()
        self.post_message(self.Moved())
