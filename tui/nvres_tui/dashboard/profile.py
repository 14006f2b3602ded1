"""The profile dialog: what it would do, then its progress, then where the slow rank loses time.

Only `y` starts a profile, and closing the dialog ends it.
"""

import os
import time
from itertools import count
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen

from nvres.wire.errors import NvresError
from nvres_tui.dashboard.feed import in_background
from nvres_tui.dashboard.text import BAD, BLANK, DIM, HEADING, WARN, line, paragraph, sentence
from nvres_tui.dashboard.widgets import TextView
from nvres_tui.live_jobs import LiveJob
from nvres_tui.profiling.capture import DEFAULT_STEPS, take_profile
from nvres_tui.profiling.summary import Summary, summary_lines

_FIGURES_WIDTH = 40


def unused_path(stem: str) -> Path:
    names = (f"{stem}-{n}.json" if n > 1 else f"{stem}.json" for n in count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))


class ProfileDialog(ModalScreen[None], inherit_bindings=False):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "start", priority=True),
        Binding("enter,escape,n,q", "dismiss", priority=True),
        Binding("down,j,pagedown", "move(5)", priority=True),
        Binding("up,k,pageup", "move(-5)", priority=True),
    ]

    def __init__(self, live: LiveJob) -> None:
        super().__init__()
        self._live = live
        self._output = unused_path(f"profile-{time.strftime('%Y%m%d-%H%M%S')}")
        self._doing: str | None = None
        """None until it is confirmed. The profile's thread writes it."""
        self._outcome: Summary | NvresError | None = None
        self._was_closed = False
        self._text = TextView(self._write)
        self._box = VerticalScroll(self._text, classes="dialog", can_focus=False)
        self._box.border_title = "Profile · Esc closes"

    def compose(self) -> ComposeResult:
        yield self._box

    def on_unmount(self) -> None:
        self._was_closed = True

    def action_move(self, lines: int) -> None:
        self._box.scroll_relative(y=lines)

    def action_start(self) -> None:
        if self._doing is None:
            self._doing = "choosing the ranks"
            self.run_worker(self._profile())
            self.set_interval(0.2, self._text.redraw)
            self._text.redraw()

    async def _profile(self) -> None:
        try:
            self._outcome = await in_background(
                lambda: take_profile(self._live, (), DEFAULT_STEPS, self._output, self._tell)
            )
        except NvresError as error:
            self._outcome = error
        self._text.redraw()

    def _tell(self, doing: str) -> None:
        if self._was_closed:
            raise NvresError("the dialog was closed")
        self._doing = doing

    def _write(self, width: int) -> list[Content]:
        if isinstance(self._outcome, NvresError):
            return [*paragraph(str(self._outcome), width, lead=("▲ ", BAD))]
        if self._outcome:
            lines = summary_lines(self._outcome, max(width - _FIGURES_WIDTH, 16))
            wrapped = (
                paragraph(each, width) if len(each) > width else [line(each)] for each in lines
            )
            return [each for some in wrapped for each in some]
        if self._doing:
            doing = paragraph(sentence(self._doing), width, lead=("… ", WARN))
            return [*doing, BLANK, line(("Closing this stops the profile.", DIM))]
        offer = (
            f"Run torch's profiler on the worst rank and a typical peer for {DEFAULT_STEPS} steps, "
            f"and write {self._output} in this folder? The job pauses while the traces are saved."
        )
        keys = line(("y", HEADING), " Profile   ", ("Enter", HEADING), " Cancel")
        return [*paragraph(offer, width), BLANK, keys]
