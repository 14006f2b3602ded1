"""Reads a rank's output piece by piece, as lines. `nvres logs` and the dashboard share this."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile

from nvres.wire import text
from nvres.wire.logs import Cursor, GetLogs, Logs, Piece, line_of
from nvres.wire.views import LastLines, Snapshot
from nvres_tui.client import Absent, Client, Unreachable
from nvres_tui.output import local_time, restart_cause

_AGENT_SECONDS = 3.5
"""After this long the collector knows that an agent is silent, and says so when asked again."""
_UNFINISHED_BYTES = 64 * 1024
_OUTCOME_CHARS = 120


@dataclass(frozen=True)
class Line:
    text: str
    host: str
    is_note: bool = False
    """nvres says this, and not the rank."""


class RankLog:
    """Says what to ask for next, and turns each answer into the lines that are new."""

    def __init__(self, initial_rank: int, last_bytes: int | None = None) -> None:
        self.initial_rank, self._last_bytes = initial_rank, last_bytes
        self.host = self.problem = ""
        self.has_more, self.is_over = True, False
        self._cursor: Cursor | None = None
        self._unfinished = b""
        self._is_mid_line = False
        self._dead_shown: set[int] = set()
        self._last_shown = ""

    @property
    def unfinished(self) -> str:
        """A prompt or a progress bar, which no newline has followed yet."""
        return line_of(self._unfinished)

    def request(self, run: str) -> GetLogs:
        return GetLogs(run, self.initial_rank, self._cursor, self._last_bytes)

    def take(self, answer: Logs) -> list[Line]:
        lines = self.take_last_lines(undated(answer.last_lines))
        self.problem, self.is_over = answer.problem, answer.is_over
        self.has_more = bool(answer.piece and answer.piece.has_more)
        if answer.piece:
            lines += self._take_piece(answer.piece, answer.host)
        self.host = answer.host
        return lines

    def take_last_lines(self, recorded: Mapping[LastLines, str]) -> list[Line]:
        """Those that have not been read from the rank's host already."""
        lines: list[Line] = []
        for dead, heading in recorded.items():
            if dead.initial_rank != self.initial_rank or dead.incarnation in self._dead_shown:
                continue
            self._dead_shown.add(dead.incarnation)
            is_followed = self._cursor is not None and self._cursor.incarnation == dead.incarnation
            if is_followed and self._last_shown in dead.lines:
                self._unfinished = b""
                rest = dead.lines[len(dead.lines) - dead.lines[::-1].index(self._last_shown) :]
            else:
                lines += [*self.finish(), Line(heading, dead.host, True)]
                rest = dead.lines
            lines += [Line(line, dead.host) for line in rest]
        return lines

    def finish(self) -> list[Line]:
        """Gives up waiting for the rest of the line."""
        last, self._unfinished = self.unfinished, b""
        return [Line(last, self.host)] if last else []

    def _take_piece(self, piece: Piece, host: str) -> Iterator[Line]:
        before, start = self._cursor, piece.start
        if before is None or before.incarnation != start.incarnation:
            yield from self.finish()
            passed = takewhile(lambda each: each != start.incarnation, piece.kept)
            self._dead_shown.update(passed, [before.incarnation] if before else [])
            what = "a new process" if before else "output"
            yield Line(f"{what} since {local_time(piece.started)}", host, True)
            self._is_mid_line, before = False, Cursor(start.incarnation, 0)
        if missed := max(start.offset - before.offset, 0):
            yield from self.finish()
            self._is_mid_line = True
            if self._cursor or self._last_bytes is None:
                yield Line(f"{text.size(missed)} of output is no longer kept", host, True)
        self._cursor = Cursor(start.incarnation, start.offset + len(piece.data))
        *whole, rest = (self._unfinished + piece.data).split(b"\n")
        if whole and self._is_mid_line:
            # Of a progress bar, the last state is whole.
            if b"\r" not in whole[0].rstrip():
                del whole[0]
            self._is_mid_line = False
        if len(rest) > 2 * _UNFINISHED_BYTES:
            rest = rest[:_UNFINISHED_BYTES] + rest[-_UNFINISHED_BYTES:]
        self._unfinished = rest
        for raw in whole:
            yield Line(line := line_of(raw), host)
            self._last_shown = line or self._last_shown


def fetch(client: Client, request: GetLogs) -> Logs:
    try:
        return client.ask(request, Logs, _AGENT_SECONDS)
    except Absent:
        raise
    except Unreachable:
        return client.ask(request, Logs)


def deaths_in(snapshot: Snapshot) -> dict[LastLines, str]:
    """Each with its heading. The oldest come first, and a fault's culprit after its peers."""
    headings: dict[LastLines, str] = {}
    for restart in snapshot.restarts:
        when = f"the restart to generation {restart.generation} at {local_time(restart.time)}"
        culprits_first = sorted(restart.last_lines, key=lambda e: e.rank not in restart.ranks)
        for dead in reversed(culprits_first):
            headings[dead] = f"its last lines before {when} ({restart_cause(restart)})"
    why = text.clip((snapshot.outcome or "it failed").partition("\n")[0], _OUTCOME_CHARS)
    for dead in reversed(snapshot.last_lines):  # The collector puts culprits first.
        when = f"the job ended in generation {snapshot.generation}"
        headings.setdefault(dead, f"its last lines before {when} ({why})")
    return headings


def undated(recorded: Iterable[LastLines]) -> dict[LastLines, str]:
    """Headings for last lines that come without their restarts."""
    return {dead: f"the last lines of incarnation {dead.incarnation}" for dead in recorded}
