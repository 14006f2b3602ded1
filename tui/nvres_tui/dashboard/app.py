"""The application: themes, filters, and the way from the job picker to a job."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import Thread
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType
from textual.filter import LineFilter, NoColor

from nvres.wire.errors import NvresError
from nvres_tui.dashboard.dialogs.picker import JobPicker
from nvres_tui.dashboard.drawing.ascii import AsciiFilter
from nvres_tui.dashboard.job_screen import JobScreen
from nvres_tui.dashboard.themes import DARK, LIGHT
from nvres_tui.live_jobs import LiveJob
from nvres_tui.sources.base import Source

_LOOK_SECONDS = 2


@dataclass(frozen=True)
class Directory:
    """The jobs that the picker offers."""

    known: Sequence[LiveJob]
    find: Callable[[], Sequence[LiveJob]]
    open: Callable[[LiveJob], Source]


class Dashboard(App[None], inherit_bindings=False):
    """Opens on `source`, or without one, on the picker."""

    TITLE = "nvres-top"
    CSS_PATH = "dashboard.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c,ctrl+q", "quit", priority=True)]

    def __init__(
        self,
        source: Source | None,
        directory: Directory | None = None,
        *,
        ascii_only: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__()
        self._source, self._directory, self._clock = source, directory, clock
        self._looking: Thread | None = None
        self._own_filters: list[LineFilter] = [AsciiFilter()] if ascii_only else []
        if self.no_color:
            self._own_filters.append(NoColor())
        for theme in (DARK, LIGHT):
            self.register_theme(theme)
        self.theme = DARK.name

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._own_filters]

    def on_mount(self) -> None:
        if self._source:
            self.push_screen(JobScreen(self._source, self._clock))
        else:
            self.action_pick_job()
        self.set_interval(_LOOK_SECONDS, self._look_for_new_run)

    def action_switch_theme(self) -> None:
        self.theme = LIGHT.name if self.theme == DARK.name else DARK.name

    def action_pick_job(self) -> None:
        if directory := self._directory:
            self.push_screen(JobPicker(directory.known, directory.find), self._open)

    def _look_for_new_run(self) -> None:
        screen, directory = self.screen, self._directory
        if not (directory and isinstance(screen, JobScreen)):
            return

        def look() -> None:
            with suppress(NvresError):
                self.call_later(self._follow, screen, directory.find())

        is_gone = screen.situation.is_over or screen.situation.is_stale
        if is_gone and not (self._looking and self._looking.is_alive()):
            self._looking = Thread(target=look, daemon=True)
            self._looking.start()

    def _follow(self, screen: JobScreen, jobs: Sequence[LiveJob]) -> None:
        """Whoever reads why the old run ended, or may yet hear from it, is only told."""
        situation = screen.situation
        if screen is not self.screen or situation.frame is None:
            return
        old = situation.frame.job
        namesakes = (live for live in jobs if live.summary.job == old.job and not live.is_over)
        later = [live for live in namesakes if live.summary.started > old.started]
        situation.has_new_run = bool(later)
        if len(later) == 1 and situation.is_over and screen.body.view in ("ranks", "heat"):
            self._open(later[0])
            self.notify("Following a new run of this job.")

    def _open(self, job: LiveJob | None) -> None:
        showing = isinstance(self.screen, JobScreen)
        if job and self._directory:
            screen = JobScreen(self._directory.open(job), self._clock)
            if showing:
                self.switch_screen(screen)
            else:
                self.push_screen(screen)
        elif not showing:
            self.exit()
