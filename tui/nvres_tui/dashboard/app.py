"""The application: its themes, the job picker, and the way to a job and to its next run."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup
from textual.content import Content
from textual.filter import LineFilter, NoColor
from textual.screen import ModalScreen
from textual.theme import Theme
from textual.widgets import Static

from nvres.wire.errors import NvresError
from nvres_tui.dashboard import text
from nvres_tui.dashboard.feed import in_background
from nvres_tui.dashboard.screen import JobScreen
from nvres_tui.dashboard.terminal import AsciiFilter
from nvres_tui.dashboard.text import DIM, HEADING, line, pad
from nvres_tui.dashboard.widgets import CursorList
from nvres_tui.live_jobs import LiveJob
from nvres_tui.output import local_time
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
_NAME_WIDTH = 21


@dataclass(frozen=True)
class JobDirectory:
    """How the dashboard finds jobs and connects to one."""

    known: Sequence[LiveJob]
    find: Callable[[], Sequence[LiveJob]]
    open: Callable[[LiveJob], Source]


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


class JobPicker(ModalScreen[LiveJob | None], inherit_bindings=False):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", priority=True),
        Binding("down,j", "move(1)", priority=True),
        Binding("enter", "pick", priority=True),
        Binding("escape", "dismiss", priority=True),
        Binding("q", "app.quit", priority=True),
    ]

    def __init__(self, directory: JobDirectory) -> None:
        super().__init__()
        self._directory, self._jobs = directory, directory.known
        self._list = CursorList()

    def compose(self) -> ComposeResult:
        heading = f"  {pad('JOB', _NAME_WIDTH)} {'STATE':10} {'RANKS':>6} {'STARTED':11} COLLECTOR"
        with VerticalGroup(classes="dialog") as box:
            box.border_title = "Choose a job"
            box.border_subtitle = line(("Enter", HEADING), " open  ", ("q", HEADING), " quit")
            yield Static(line((heading, f"{DIM} bold")))
            yield self._list

    def on_mount(self) -> None:
        self._show(self._jobs)
        self._keep_looking()

    def action_move(self, rows: int) -> None:
        self._list.action_move(rows)

    def action_pick(self) -> None:
        if self._jobs:
            self.dismiss(self._jobs[self._list.index])

    def on_panel_moved(self) -> None:
        self.action_pick()

    @work
    async def _keep_looking(self) -> None:
        while True:
            with suppress(NvresError):
                self._show(await in_background(self._directory.find))
            await asyncio.sleep(_LOOK_SECONDS)

    def _show(self, jobs: Sequence[LiveJob]) -> None:
        self._jobs = jobs
        nothing = None if jobs else line(("  Looking for running jobs…", DIM))
        self._list.show({(job.summary.job, job.summary.run): _item(job) for job in jobs}, nothing)
        self._list.go_to(self._list.index)  # A job that starts now must not take the cursor.


def _item(job: LiveJob) -> Content:
    summary = job.summary
    name = f" {pad(summary.job, _NAME_WIDTH)} ", text.BOLD
    state = pad(summary.state, 11), text.job_style(summary.state)
    rest = f"{summary.world_size:6} {local_time(summary.started)[5:-3]} {job.address}"
    return CursorList.item(line(name, state, rest))
