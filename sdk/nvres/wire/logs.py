"""Ranks' output: the messages that fetch it from their agents, and how its bytes become lines.

Nothing is sent while nobody reads. A request goes through the collector to one agent, and its
answer comes back the same way, so that the collector keeps nothing.
"""

import re
from typing import Annotated

from msgspec import Meta

from nvres.wire import limits
from nvres.wire.base import Count, Line, Message, Name, Rank, Record
from nvres.wire.text import clip, plain_lines
from nvres.wire.views import LastLines

PIECE_BYTES = 64 * 1024
_LAST_LINE_CHARS = 400
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[ -/]*[0-~])")
_Peer = Annotated[bytes, Meta(max_length=256)]


class Cursor(Record, frozen=True):
    incarnation: Count
    offset: Count
    """Counts all bytes that the process has written, also those that are no longer kept."""


class ChooseLogs(Message, frozen=True):
    run: Name
    rank: Rank | None = None
    """With None, the collector chooses a few."""


class ChosenRank(Record, frozen=True):
    initial_rank: Rank
    rank: Rank
    """The number that people know it by."""


class ChosenLogs(Message, frozen=True):
    ranks: tuple[ChosenRank, ...]
    total: Count


class GetLogs(Message, frozen=True):
    """The output of an initial rank's processes on its present host, the oldest first."""

    run: Name
    initial_rank: Rank
    after: Cursor | None = None
    last_bytes: Count | None = None
    """Without a cursor, begin only this far before the end."""


class Piece(Record, frozen=True):
    start: Cursor
    data: Annotated[bytes, Meta(max_length=PIECE_BYTES)]
    started: float
    """When the process began to be captured, by its host's clock."""
    has_more: bool = False
    kept: Annotated[tuple[Count, ...], Meta(max_length=4 * limits.WORKERS_PER_NODE)] = ()
    """The rank's incarnations whose output this host has."""


class Logs(Message, frozen=True):
    host: Name
    piece: Piece | None = None
    problem: str = ""
    """Why there is no piece."""
    last_lines: tuple[LastLines, ...] = ()
    """Of the rank's dead processes whose output is out of reach."""
    is_over: bool = False


class OutputWanted(Message, frozen=True):
    """To an agent."""

    peer: _Peer
    request: GetLogs


class Output(Message, frozen=True):
    wanted: OutputWanted
    piece: Piece | None = None


class OutputLost(Message, frozen=True):
    """From an agent whose ranks' output has not all reached its destination."""

    text: Line


Request = ChooseLogs | GetLogs
FromCollector = ChosenLogs | Logs | OutputWanted


def line_of(data: bytes) -> str:
    """What a terminal would show in the end: no escapes, and of a progress bar its last state."""
    states = _ESCAPES.sub("", data.decode(errors="replace")).split("\r")
    last = next((state for state in reversed(states) if state.strip()), "")
    return plain_lines(clip(last.expandtabs().rstrip(), limits.TEXT_CHARS))


def last_lines(data: bytes) -> tuple[str, ...]:
    lines: list[str] = []
    room = limits.LAST_LINES_CHARS
    for raw in reversed(data.rstrip().split(b"\n")[-limits.LAST_LINES :]):
        line = clip(line_of(raw), _LAST_LINE_CHARS)
        if (room := room - len(line) - 1) < 0:
            break
        lines.append(line)
    return tuple(reversed(lines)) if any(lines) else ()
