"""The view of the selected rank's output. It asks for it only while it is shown."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from functools import partial

from rich.cells import chop_cells
from textual.content import Content
from textual.geometry import Size

from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError
from nvres.wire.logs import GetLogs, Logs
from nvres.wire.operator import Frame, Wanted
from nvres_tui.dashboard import text
from nvres_tui.dashboard.feed import Feed, ScreenState, in_background
from nvres_tui.dashboard.text import DIM, WARN, line, paragraph
from nvres_tui.dashboard.widgets import DrawnPanel
from nvres_tui.live_jobs import LiveJob
from nvres_tui.logs import Line, RankLog, fetch, undated
from nvres_tui.sources import Source

_LAST_BYTES = 128 * 1024
_MOST_ROWS = 5_000
_LINE_CHARS = 2_000
_HURRIED_SECONDS = 0.05
_AS_EMOJI = "\ufe0f"
"""Terminals disagree on how wide this makes a character, and gloo's errors end in one."""


class LogsPanel(DrawnPanel):
    """It follows new lines for as long as it is scrolled to the end."""

    def __init__(self, state: ScreenState, source: Source) -> None:
        super().__init__(state)
        self._source = source
        self._log: RankLog | None = None
        self._lines: list[Line] = []
        self._rows: list[Content] = []
        self._width = 0
        """That for which `_rows` are wrapped."""
        self._problem = ""
        self._has_answer = self._is_reading = False
        self._follows = True
        self._highest_rank = 0

    def set_shown(self, is_shown: bool) -> None:
        """Call it whenever the view or the selected rank may have changed."""
        rank = self.state.selected_rank or 0
        if is_shown and (self._log is None or self._log.initial_rank != rank):
            self._begin(rank)
            self._is_reading = False
        if is_shown != self._is_reading:
            self._is_reading = is_shown
            self.workers.cancel_group(self, "logs")
            if is_shown and self._log and (job := self._source.live):
                self.run_worker(self._read(job, self._log), group="logs")

    def action_sideways(self, step: int) -> None:
        rank = (self.state.selected_rank or 0) + step
        self.state.selected_rank = rank % (max(self._highest_rank, rank - step) + 1)

    def cursor_rank(self) -> int:
        return self.state.selected_rank or 0

    def take(self, frame: Frame, wanted: Wanted) -> None:
        job = frame.job
        self._highest_rank = max(self._highest_rank, job.world_size + job.spares - 1)
        if self._log is None:
            return
        if self._source.live is None:
            self._problem = "A journal has only the last lines of ranks that died or were ended."
            self._add(self._log.take_last_lines(self._source.last_lines()))
        elif self.state.is_over:  # Its collector may be gone before it is asked again.
            self._add(self._log.take_last_lines(undated(job.last_lines)))

    def redraw(self) -> None:
        width, height = self.room
        self._wrap_for(width)
        count = len(self._rows) + len(self._last_rows())
        self.virtual_size = Size(0, count)
        if self._follows:
            self.scroll_to(y=max(count - height, 0), animate=False, force=True, immediate=True)
        self.set_title(self._heading())
        super().redraw()

    def draw(self, width: int, height: int) -> list[Content]:
        self._wrap_for(width)
        rows = self._rows + self._last_rows()
        top = max(len(rows) - height, 0) if self._follows else self.scroll_offset.y
        return rows[top : top + height]

    def clicked(self, x: int, y: int) -> bool:
        return False

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._follows = new_value >= self.max_scroll_y
        self.set_title(self._heading())
        super().redraw()

    def _begin(self, initial_rank: int) -> None:
        self._log, self._lines, self._rows = RankLog(initial_rank, _LAST_BYTES), [], []
        self._problem, self._has_answer, self._follows = "", False, True

    async def _read(self, job: LiveJob, log: RankLog) -> None:
        # The frames keep their own connection, so a host that does not answer holds none up.
        client, lock = job.client(), threading.Lock()

        def ask(request: GetLogs) -> Logs:
            with lock:
                return fetch(client, request)

        def close() -> None:
            with lock:
                client.close()

        try:
            while not log.is_over:
                request = log.request(job.summary.run)
                try:
                    self._add(log.take(await in_background(partial(ask, request))))
                    problem = log.problem
                except NvresError as error:
                    problem = "the job has ended" if self.state.is_over else str(error)
                self._problem, self._has_answer = problem and f"{text.sentence(problem)}.", True
                self.redraw()
                is_behind = log.has_more and not problem
                await asyncio.sleep(_HURRIED_SECONDS if is_behind else Feed.interval)
        finally:
            BackgroundCall(close, "dashboard")

    def _add(self, lines: Sequence[Line]) -> None:
        lines = lines[-_MOST_ROWS:]
        self._lines = [*self._lines, *lines][-_MOST_ROWS:]
        self._rows += self._wrapped(lines)
        if (extra := len(self._rows) - _MOST_ROWS) > 0:
            del self._rows[:extra]
            if not self._follows:
                self.scroll_relative(y=-extra, animate=False, immediate=True)

    def _wrap_for(self, width: int) -> None:
        if width != self._width:
            self._width = width
            self._rows = self._wrapped(self._lines)[-_MOST_ROWS:]

    def _wrapped(self, lines: Iterable[Line]) -> list[Content]:
        rows: list[Content] = []
        width = max(self._width - 1, 2)
        for each in lines:
            if each.is_note:
                rows.append(line((f" ── {each.host}: {each.text} ──", DIM)))
            else:
                shown = text.shorten(each.text.replace(_AS_EMOJI, ""), _LINE_CHARS)
                parts = chop_cells(shown, width) or [""]
                rows += (line(" ", part) for part in parts)
        return rows

    def _last_rows(self) -> list[Content]:
        """These are replaced, and not added to."""
        log = self._log
        rows = self._wrapped([Line(log.unfinished, "")]) if log and log.unfinished else []
        if self._problem:
            return [*rows, *paragraph(self._problem, self._width, WARN, (" ", ""))]
        if not (self._has_answer or self._lines):
            return [line((" Asking…", DIM))]
        return rows

    def _heading(self) -> str:
        detail = self.state.frame.rank if self.state.frame else None
        view = detail.rank if detail and detail.rank.initial_rank == self.cursor_rank() else None
        whose = f" of {text.rank_name(view)} on {view.host}" if view else ""
        return f"Output{whose} · {'newest last' if self._follows else 'End follows it again'}"
