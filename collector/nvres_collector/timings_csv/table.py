"""Finds the table in a file as people save them: any encoding, separator and title."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nvres.wire.errors import UsageError
from nvres.wire.text import clip, plain

MOST_BYTES = 64 * 1024 * 1024
REQUIRED = ("step", "rank", "section", "seconds")
COLUMNS = (*REQUIRED, "group", "kind")
_TITLE_LINES = 50
_SEPARATORS = ",;\t|"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def quote(cell: str) -> str:
    return f'"{plain(clip(cell, 40))}"'


@dataclass
class Header:
    line: int
    separator: str
    labels: list[str]

    def place(self, column: str) -> int | None:
        return self.labels.index(column) if column in self.labels else None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"can't be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"over the limit of {MOST_BYTES >> 20} MiB; keep fewer steps or ranks")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # What spreadsheets on Windows write. Only names can be affected.
        text = data.decode("cp1252" if encoding == "utf-8-sig" else encoding, errors="replace")
    if "\0" in text or data.startswith((b"PK\3\4", b"\x1f\x8b")):
        raise UsageError("not text; unpack it, or save it as CSV in UTF-8")
    return text.rstrip("\x1a")


def find_table(text: str) -> tuple[Header, Iterator[tuple[int, list[str]]]]:
    """The header, and each row below it that holds something, with its line."""
    lines = io.StringIO(text, newline="")
    closest = Header(1, ",", [])
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        for separator in _SEPARATORS:
            header = Header(number, separator, _labels(line, separator))
            if len(_missing(header)) < len(_missing(closest)):
                closest = header
        if not _missing(closest):
            if twice := [column for column in COLUMNS if closest.labels.count(column) > 1]:
                raise BadLine(number, f"two columns are called {twice[0]}; keep one")
            return closest, _rows(lines, closest)
    needed = f"the columns {', '.join(REQUIRED)}"
    if not text.strip():
        raise UsageError(f"empty; it needs {needed}")
    if closest.labels:
        raise BadLine(
            closest.line, f"the header lacks {', '.join(_missing(closest))}; it needs {needed}"
        )
    raise BadLine(1, f"no header in the first {_TITLE_LINES} lines names {needed}")


def _label(cell: str) -> str:
    return re.sub(r"^[\s\ufeff\u200b#'\"]+|[\s\u200b:'\"]+$", "", cell[:200]).casefold()


def _labels(line: str, separator: str) -> list[str]:
    try:
        return list(
            map(_label, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        )
    except csv.Error:
        return []


def _missing(header: Header) -> list[str]:
    return [column for column in REQUIRED if column not in header.labels]


def _rows(lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
    width, line = len(header.labels), header.line + 1
    needed = max(header.labels.index(column) for column in COLUMNS if column in header.labels) + 1
    rank = header.labels.index("rank")
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if reader.line_num + header.line > line and any(_holds_rows(c, header) for c in cells):
                raise BadLine(line, "a quotation mark is opened here and not closed")
            if any(cells) and not cells[0].startswith(("# ", "```")):
                if len(cells) < needed or any(cells[width:]):
                    hint = "; is a decimal comma unquoted?" * (len(cells) > width)
                    raise BadLine(line, f"{len(cells)} cells, but the header has {width}{hint}")
                # Files joined end to end repeat their header.
                if cells[rank].isdigit() or list(map(_label, cells)) != header.labels:
                    yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"not CSV: {error}") from None


def _holds_rows(cell: str, header: Header) -> bool:
    return "\n" in cell.replace("\r", "\n") and cell.count(header.separator) >= len(REQUIRED) - 1
