"""The dialog that offers the jobs that are running."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from nvres.wire.errors import NvresError
from nvres_tui.dashboard import text
from nvres_tui.dashboard.feed import in_background
from nvres_tui.dashboard.text import DIM, HEADING, line, pad
from nvres_tui.dashboard.widgets import CursorList
from nvres_tui.live_jobs import LiveJob
from nvres_tui.output import local_time
from nvres_tui.sources import Source

_REFRESH_SECONDS = 3
_NAME_WIDTH = 21
_STATE_STYLES = {"running": text.GOOD, "hung": text.BAD_BOLD, "failed": text.BAD, "finished": DIM}


@dataclass(frozen=True)
class JobDirectory:
    """How the dashboard finds jobs and connects to one."""

    known: Sequence[LiveJob]
    find: Callable[[], Sequence[LiveJob]]
    open: Callable[[LiveJob], Source]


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
            await asyncio.sleep(_REFRESH_SECONDS)

    def _show(self, jobs: Sequence[LiveJob]) -> None:
        self._jobs = jobs
        nothing = None if jobs else line(("  Looking for running jobs…", DIM))
        self._list.show({(job.summary.job, job.summary.run): _item(job) for job in jobs}, nothing)
        self._list.go_to(self._list.index)  # A job that starts now must not take the cursor.


def _item(job: LiveJob) -> Content:
    summary = job.summary
    name = f" {pad(summary.job, _NAME_WIDTH)} ", text.BOLD
    state = pad(summary.state, 11), _STATE_STYLES.get(summary.state, text.WARN)
    rest = f"{summary.world_size:6} {local_time(summary.started)[5:-3]} {job.address}"
    return CursorList.item(line(name, state, rest))
