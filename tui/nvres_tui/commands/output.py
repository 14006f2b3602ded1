"""Plain text and JSON. All that is printed goes through here, so a job's text stays text."""

import json
import math
import time
from collections.abc import Iterable, Sequence

import click
import msgspec

from nvres.wire import text

UNKNOWN = "-"


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(text.plain(line).rstrip() for line in lines))


def print_note(note: str) -> None:
    """To standard error, so that it never mixes with data."""
    click.echo(f"nvres: {text.plain(note)}", err=True)


def print_json(value: object) -> None:
    """One line. msgspec makes NaN null, and `json` escapes whatever a terminal might obey."""
    click.echo(json.dumps(msgspec.json.decode(msgspec.json.encode(value))))


def indented(block: str, spaces: int = 4) -> list[str]:
    return [" " * spaces + line for line in text.plain_lines(block).rstrip().split("\n")]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """A column with nothing known in it is left out."""
    shown = [n for n in range(len(header)) if any(row[n] is not None for row in rows)]
    cells = [[UNKNOWN if row[n] is None else str(row[n]) for n in shown] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in cells]


def duration(seconds: float | None) -> str:
    return text.duration(seconds) if seconds is not None and math.isfinite(seconds) else UNKNOWN


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def moment(seconds: float) -> str:
    """In local time."""
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return UNKNOWN
