"""The application: its themes, and the way from the job picker to a job and to its next run."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import ClassVar

from textual import work
from textual.app import App
from textual.binding import Binding, BindingType
from textual.filter import LineFilter, NoColor
from textual.theme import Theme

from nvres.wire.errors import NvresError
from nvres_tui.dashboard.feed import in_background
from nvres_tui.dashboard.picker import JobDirectory, JobPicker
from nvres_tui.dashboard.screen import JobScreen
from nvres_tui.dashboard.terminal import AsciiFilter
from nvres_tui.live_jobs import LiveJob
from nvres_tui.sources import Source

_LOOK_SECONDS = 2
# These colours stay apart on a terminal that has only sixteen.
_DARK = Theme(
    name="nvres-dark",
    dark=True,
    background="#101318",
    surface="#181c24",
    panel="#283246",
    foreground="#d8dee9",
    primary="#5fc9f0",
    secondary="#8b95a7",
    accent="#e0d070",
    success="#55d070",
    warning="#ffb030",
    error="#ff5555",
    variables={"faint": "#4c566a", "calm": "#2f8a48"},
)
_LIGHT = Theme(
    name="nvres-light",
    dark=False,
    background="#fcfcfa",
    surface="#f0f1f2",
    panel="#d8e4f4",
    foreground="#20242c",
    primary="#0a62b0",
    secondary="#667080",
    accent="#80720a",
    success="#12802c",
    warning="#b45a00",
    error="#cc1820",
    variables={"faint": "#b8c0cc", "calm": "#5cb070"},
)


class Dashboard(App[None], inherit_bindings=False):
    """Opens on `source`, or without one, on the job picker."""

    TITLE = "nvres-top"
    CSS_PATH = "dashboard.tcss"
    ALLOW_SELECT = False
    ENABLE_COMMAND_PALETTE = False  # The job screen opens it, with only the commands that apply.
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c,ctrl+q", "quit", priority=True)]

    def __init__(
        self,
        source: Source | None,
        directory: JobDirectory | None = None,
        *,
        ascii_only: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__()
        self._source, self._directory, self._clock = source, directory, clock
        self._line_filters: list[LineFilter] = [AsciiFilter()] if ascii_only else []
        if self.no_color:
            self._line_filters.append(NoColor())
        self.animation_level = "none"
        for theme in (_DARK, _LIGHT):
            self.register_theme(theme)
        self.theme = _DARK.name

    def get_line_filters(self) -> Sequence[LineFilter]:
        """Textual's own filters are left out: one only costs time, and one turns colours grey."""
        return self._line_filters

    async def on_mount(self) -> None:
        if self._directory:
            self._watch_for_new_run(self._directory)
        if self._source:
            await self.push_screen(JobScreen(self._source, self._clock))
        else:
            await self.action_pick_job()

    def action_switch_theme(self) -> None:
        self.theme = _LIGHT.name if self.theme == _DARK.name else _DARK.name

    async def action_pick_job(self) -> None:
        if self._directory:
            await self.push_screen(JobPicker(self._directory), self._open)

    async def _open(self, job: LiveJob | None) -> None:
        has_job = isinstance(self.screen, JobScreen)
        if job and self._directory:
            screen = JobScreen(self._directory.open(job), self._clock)
            await (self.switch_screen(screen) if has_job else self.push_screen(screen))
        elif not has_job:
            self.exit()

    @work
    async def _watch_for_new_run(self, directory: JobDirectory) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            screen = self.screen
            if isinstance(screen, JobScreen) and (screen.state.is_over or screen.state.is_stale):
                with suppress(NvresError):
                    self.call_later(self._follow, screen, await in_background(directory.find))

    async def _follow(self, screen: JobScreen, jobs: Sequence[LiveJob]) -> None:
        """Opens a new run, unless the old one may yet answer or its ending is being read."""
        state = screen.state
        if screen is not self.screen or state.frame is None:
            return
        old = state.frame.job
        same_name = (live for live in jobs if live.summary.job == old.job and not live.is_over)
        later = [live for live in same_name if live.summary.started > old.started]
        state.has_new_run = bool(later)
        if len(later) == 1 and state.is_over and screen.view in ("ranks", "heat"):
            await self._open(later[0])
            self.notify("Following a new run of this job.")
