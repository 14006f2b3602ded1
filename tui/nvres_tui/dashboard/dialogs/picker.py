"""A choice among the jobs that are running."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Thread
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from nvres.wire.errors import NvresError
from nvres_tui.dashboard.dialogs.sheet import Sheet
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.spans import Line, Span, fit, pad, toned
from nvres_tui.live_jobs import LiveJob

_REFRESH_SECONDS = 3
_TONES = {"running": "good", "hung": "bad strong", "failed": "bad", "finished": "dim"}


class JobPicker(ModalScreen[LiveJob | None], inherit_bindings=False):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", priority=True),
        Binding("down,j", "move(1)", priority=True),
        Binding("enter", "pick", priority=True),
        Binding("escape", "dismiss", priority=True),
        Binding("q", "app.quit", priority=True),
    ]

    def __init__(self, jobs: Sequence[LiveJob], find: Callable[[], Sequence[LiveJob]]) -> None:
        super().__init__()
        self._jobs, self._find = jobs, find
        self._index = 0
        self._looking: Thread | None = None
        self._sheet = Sheet("Choose a job", self._write)

    def compose(self) -> ComposeResult:
        yield self._sheet

    def on_mount(self) -> None:
        self._look()
        self.set_interval(_REFRESH_SECONDS, self._look)

    def action_move(self, rows: int) -> None:
        self._index = max(0, min(self._index + rows, len(self._jobs) - 1))
        self._sheet.redraw()

    def action_pick(self, index: int | None = None) -> None:
        if self._jobs:
            self.dismiss(self._jobs[self._index if index is None else index])

    def _look(self) -> None:
        def look() -> None:
            with suppress(NvresError):
                self.call_later(self._take, self._find())

        if not (self._looking and self._looking.is_alive()):
            self._looking = Thread(target=look, daemon=True)
            self._looking.start()

    def _take(self, jobs: Sequence[LiveJob]) -> None:
        run = self._jobs[self._index].summary.run if self._jobs else None
        self._jobs = jobs
        self._index = next((n for n, job in enumerate(jobs) if job.summary.run == run), 0)
        self._sheet.redraw()

    def _write(self, width: int) -> list[Line]:
        room = max(1, self.app.size.height - 6)
        first = max(0, self._index - room + 1)
        name = max(8, (width - 32) // 2)
        heading = f" {pad('JOB', name)} {'STATE':10} {'RANKS':>6} {'STARTED':11} COLLECTOR"
        lines = [[Span(heading, "dim strong")]]
        for index, job in enumerate(self._jobs[first : first + room], first):
            summary, chosen = job.summary, index == self._index
            started = figures.date_and_time(summary.started)[5:-3]
            line = [
                Span("▶" if chosen else " ", "accent"),
                Span(f"{pad(summary.job, name)} ", "strong"),
                Span(pad(summary.state, 11), _TONES.get(summary.state, "warn")),
                Span(f"{summary.world_size:6} {started} {job.address}"),
            ]
            line = [span._replace(action=f"pick({index})") for span in fit(line, width)]
            lines.append(toned(line, "cursor") if chosen else line)
        if not self._jobs:
            lines.append([Span(" Looking for running jobs…", "dim")])
        keys = [Span("Enter ", "key"), Span("open  "), Span("q ", "key"), Span("quit")]
        return [*lines, [], keys]
