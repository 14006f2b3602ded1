"""Stacks and tracebacks, whole or folded to what tells the most."""

import re
from itertools import groupby
from typing import NamedTuple

from nvres_tui.dashboard.drawing.spans import Line, Span, paragraph

_CALL = re.compile(r' *File "(.*)", line (\d+), in (.*)')
_LIBRARY = re.compile(r"-packages/|/lib/python|^<frozen |/nvres/\w+/")


class _Entry(NamedTuple):
    line: Line
    in_library: bool = False


def whole(text: str, width: int) -> list[Line]:
    """As Python prints it. Frames of libraries recede, so that the job's own stand out."""
    lines: list[Line] = []
    tone = ""
    for part in text.rstrip().split("\n"):
        body = part.lstrip(" ")
        if call := _CALL.fullmatch(part):
            tone = "dim" if _LIBRARY.search(call[1]) else ""
        elif body == part:
            tone = ""
        lines += paragraph(body, width, tone, Span(" " * min(len(part) - len(body), width // 2)))
    return lines


def folded(text: str, width: int, most: int | None = None) -> list[Line]:
    """A line for each frame, only the innermost of each run of library frames, and the end."""
    lines = []
    for in_library, run in groupby(_entries(text, width), lambda entry: entry.in_library):
        entries = [entry.line for entry in run]
        if in_library and len(entries) > 1:
            lines.append([Span(f"(+{len(entries) - 1}) ", "dim"), *entries[-1]])
        else:
            lines += entries
    if most and len(lines) > most:
        lines = [[Span("…", "dim")], *lines[len(lines) - most + 1 :]]
    return [[Span("  "), *line] for line in lines]


def _entries(text: str, width: int) -> list[_Entry]:
    entries: list[_Entry] = []
    since_call = None
    for part in text.rstrip().split("\n"):
        if call := _CALL.fullmatch(part):
            library = bool(_LIBRARY.search(call[1]))
            place = Span(f"{call[1].rpartition('/')[2]}:{call[2]} ", "dim" if library else "accent")
            entries.append(_Entry([place, Span(call[3], "dim" if library else "strong")], library))
            since_call = 0
        elif since_call is not None and part.startswith("    "):
            if since_call == 0:  # Later lines only continue the source, or point into it.
                entries[-1].line.append(Span(f"  {part.strip()}", "dim" * entries[-1].in_library))
            since_call += 1
        else:
            entries += map(_Entry, paragraph(part, width - 2))
            since_call = None
    return entries
