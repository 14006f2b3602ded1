"""Reads and writes timings as CSV, with one row for each step, rank and section.

It reads files as people save them: with any usual separator, and with lines above the header.
"""

import csv
import io
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO, get_args

import charset_normalizer
import numpy as np

from nvres.wire import limits
from nvres.wire.errors import UsageError
from nvres.wire.telemetry import SectionKind, Step, Timings
from nvres.wire.text import plain
from nvres_collector.analysis.intake import UNMEASURED
from nvres_collector.analysis.scorer import Batch
from nvres_collector.csv_cells import (
    BadLine,
    DecimalColumn,
    escape_name,
    kind_by_name,
    normalize_name,
    quote,
    unescape_name,
    whole_number,
)

MOST_BYTES = 64 * 1024 * 1024
_REQUIRED = ("step", "rank", "section", "seconds")
_COLUMNS = (*_REQUIRED, "group", "kind")
_TITLE_LINES = 50
_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
"""Other code pages, such as Windows-1251, can't be told from the last, and come out garbled."""
_KINDS: dict[str, SectionKind] = {kind: kind for kind in get_args(SectionKind)}


def read_timings(path: Path | str, on_note: Callable[[str], None] | None = None) -> Iterator[Batch]:
    """Gives the file's steps in order. It checks all of the file first, and raises UsageError."""
    try:
        text, encoding = _read_text(Path(path))
        batches = _Table(text).batches()
    except BadLine as error:
        raise UsageError(f"{plain(str(path))}, {error}") from None
    except UsageError as error:
        raise UsageError(f"{plain(str(path))}: {error}") from None
    if on_note and encoding == "cp1252":
        on_note(f"{path} was read as Windows-1252; if names look wrong, save it as CSV in UTF-8")
    return batches


@dataclass
class _Header:
    line: int
    separator: str
    labels: list[str]

    @property
    def missing(self) -> list[str]:
        return [column for column in _REQUIRED if column not in self.labels]


def _read_text(path: Path) -> tuple[str, str]:
    """Returns the text and the name of its encoding."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"can't be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"over the limit of {MOST_BYTES >> 20} MiB; keep fewer steps or ranks")
    # The library's guess by language garbles small files. With no chunk to judge, it takes the
    # byte-order mark's encoding, or else the first in which all the bytes are valid.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise UsageError("not text in a known encoding; unpack it, or save it as CSV in UTF-8")
    return text.rstrip("\x1a"), match.encoding  # DOS ended its files with this character.


def _find_table(text: str) -> tuple[_Header, Iterator[tuple[int, list[str]]]]:
    """Returns the header, and each row below it that holds something, with its line number."""
    lines = io.StringIO(text, newline="")
    closest = _Header(1, ",", [])
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        for separator in _SEPARATORS:
            header = _Header(number, separator, _labels(line, separator))
            if len(header.missing) < len(closest.missing):
                closest = header
        if not closest.missing:
            if twice := [column for column in _COLUMNS if closest.labels.count(column) > 1]:
                raise BadLine(number, f"two columns are called {twice[0]}; keep one")
            return closest, _rows(lines, closest)
    needed = f"the columns {', '.join(_REQUIRED)}"
    if not text.strip():
        raise UsageError(f"empty; it needs {needed}")
    if closest.labels:
        raise BadLine(
            closest.line, f"the header lacks {', '.join(closest.missing)}; it needs {needed}"
        )
    raise BadLine(1, f"no header in the first {_TITLE_LINES} lines names {needed}")


def _label(cell: str) -> str:
    return re.sub(r"^[\s\ufeff\u200b#'\"]+|[\s\u200b:'\"]+$", "", cell[:200]).casefold()


def _labels(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [_label(cell) for cell in cells]


def _rows(lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
    width, line = len(header.labels), header.line + 1
    needed = max(header.labels.index(column) for column in _COLUMNS if column in header.labels) + 1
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


def _holds_rows(cell: str, header: _Header) -> bool:
    return "\n" in cell.replace("\r", "\n") and cell.count(header.separator) >= len(_REQUIRED) - 1


class _Spellings:
    """Treats names that have the same key as one name, spelled as it first was."""

    def __init__(self, key: Callable[[str], str]) -> None:
        self._key = key
        self._by_key: dict[str, str] = {}
        self._first: dict[str, str] = {}

    def first_of(self, name: str) -> str:
        if name not in self._first:
            self._first[name] = self._by_key.setdefault(self._key(name), name)
        return self._first[name]

    def describe(self, name: str) -> str:
        other = next((it for it, first in self._first.items() if it != first == name), None)
        return quote(name) if other is None else f"{quote(name)} (or {quote(other)})"


class _Table:
    """Checks all rows of a file, and holds them sorted by step, rank and section."""

    def __init__(self, text: str) -> None:
        header, rows = _find_table(text)
        indices = [header.labels.index(it) if it in header.labels else None for it in _COLUMNS]
        self._sections: dict[str, tuple[int, SectionKind, int]] = {}
        """The index, the kind and the first line of each section, under its first spelling."""
        self._section_names = _Spellings(lambda name: normalize_name(name).casefold())
        self._group_names = _Spellings(normalize_name)
        self._has_kinds = "kind" in header.labels
        self._groups: dict[int, tuple[str, int]] = {}
        keys, seconds = array("q"), DecimalColumn(header.separator)
        for line, cells in rows:
            step, rank, section, time, group, kind = (
                "" if i is None else cells[i] for i in indices
            )
            rank_number = whole_number(rank, "rank", line)
            step_number = whole_number(step, "step", line)
            self._note_group(rank_number, self._group_names.first_of(group), line)
            index = self._section_index(self._section_names.first_of(section), kind, line)
            keys.extend((step_number, rank_number, index, line))
            seconds.add(time, line)
        if not keys:
            raise BadLine(header.line, "no timings follow the header")
        self._check_groups()
        table = np.frombuffer(keys, np.int64).reshape(-1, 4)
        order = np.lexsort(table.T[2::-1])
        self._keys, self._seconds = table[order], np.array(seconds.finish())[order]
        self._check_repeats()

    def batches(self) -> Iterator[Batch]:
        layout = tuple((unescape_name(name), kind) for name, (_, kind, _) in self._sections.items())
        groups = {
            rank: unescape_name(name) if name else None for rank, (name, _) in self._groups.items()
        }
        keys = self._keys
        ends = np.flatnonzero((keys[1:, :2] != keys[:-1, :2]).any(1)) + 1
        start = 0
        for end in (*ends.tolist(), len(keys)):
            seconds: list[float | None] = [None] * len(layout)
            rows = keys[start:end].tolist()
            for row, time in zip(rows, self._seconds[start:end].tolist(), strict=True):
                seconds[row[2]] = time
            (step, rank, *_), start = rows[0], end
            yield 0, rank, Timings(layout, (Step(step, tuple(seconds), UNMEASURED),), groups[rank])

    def _section_index(self, section: str, written: str, line: int) -> int:
        if not self._has_kinds and section in self._sections:
            return self._sections[section][0]
        if self._has_kinds:
            kind = _KINDS.get(written) or _KINDS.get(normalize_name(written).casefold() or "work")
        else:
            kind = kind_by_name(section)
        if kind is None:
            raise BadLine(line, f"kind {quote(written)} is not work, input or wait")
        if section not in self._sections:
            _check_name("section", section, line)
            if len(self._sections) == limits.SECTIONS:
                raise BadLine(
                    line,
                    f"{quote(section)} is one more than the {limits.SECTIONS} section names "
                    "allowed; keep step numbers and the like out of names",
                )
            self._sections[section] = len(self._sections), kind, line
        index, first_kind, first_line = self._sections[section]
        if kind != first_kind:
            raise BadLine(
                line,
                f"section {self._section_names.describe(section)} is {kind} here and "
                f"{first_kind} on line {first_line}; give it one kind on every row",
            )
        return index

    def _note_group(self, rank: int, group: str, line: int) -> None:
        if rank not in self._groups:
            if group:
                _check_name("group", group, line)
            if len(self._groups) == limits.RANKS:
                raise BadLine(line, f"more than {limits.RANKS} ranks; keep fewer")
            self._groups[rank] = group, line
        first, first_line = self._groups[rank]
        if group != first:
            raise BadLine(
                line,
                f"rank {rank} is in group {quote(group)} here and {quote(first)} on line "
                f"{first_line}; give it one group on every row",
            )

    def _check_groups(self) -> None:
        spellings: dict[str, str] = {}
        for group, line in self._groups.values():
            if (other := spellings.setdefault(normalize_name(group).casefold(), group)) != group:
                raise BadLine(
                    line,
                    f"groups {quote(group)} and {quote(other)} differ only in case; "
                    "spell them alike, or rename one",
                )

    def _check_repeats(self) -> None:
        keys = self._keys
        repeats = np.flatnonzero((keys[1:, :3] == keys[:-1, :3]).all(1))
        if len(repeats):
            first = repeats[keys[repeats + 1, 3].argmin()]
            step, rank, index, line = keys[first + 1].tolist()
            section = self._section_names.describe(list(self._sections)[index])
            raise BadLine(
                line,
                f"step {step}, rank {rank}, section {section} is also on line {keys[first, 3]}; "
                "add them up, keep one, or rename one",
            )


def _check_name(column: str, name: str, line: int) -> None:
    if not name:
        raise BadLine(line, f"the {column} is empty; fill it in on every row")
    if len(unescape_name(name)) > limits.NAME_CHARS:
        raise BadLine(line, f"the {column} is longer than {limits.NAME_CHARS} characters")


class CsvRow(NamedTuple):
    step: int
    rank: int
    section: str
    seconds: float
    group: str | None = None
    kind: SectionKind = "work"


def rows_of(batches: Iterable[Batch]) -> Iterator[CsvRow]:
    """Steps count on through restarts, and no step, rank and section comes twice."""
    generation, first, end = None, 0, 0
    latest: dict[tuple[int, str], int] = {}
    on_gpu: set[int] = set()
    for its_generation, rank, timings in batches:
        if its_generation != generation:
            generation, first, latest, on_gpu = its_generation, end, {}, set()
        for step in timings.steps:
            if step.gpu_seconds is not None:
                on_gpu.add(rank)
            elif rank in on_gpu:
                continue  # Its CPU time would pass for a quick step.
            end = max(end, first + step.index + 1)
            for (section, kind), seconds in zip(timings.sections, _seconds(step), strict=False):
                if seconds is not None and step.index > latest.get((rank, section), -1):
                    latest[rank, section] = step.index
                    yield CsvRow(first + step.index, rank, section, seconds, timings.group, kind)


def _seconds(step: Step) -> Iterable[float | None]:
    """Prefers each section's GPU time to its CPU time."""
    if step.gpu_seconds is None:
        return step.seconds
    return (c if g is None else g for g, c in zip(step.gpu_seconds, step.seconds, strict=False))


def write_timings(rows: Iterable[CsvRow], stream: TextIO) -> None:
    # Names are always quoted: a spreadsheet that splits at semicolons would find a cell in "a;=b".
    stream.write(",".join(CsvRow._fields) + "\n")
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    escaped = lru_cache(1024)(escape_name)
    writer.writerows(
        (step, rank, escaped(section), seconds, "" if group is None else escaped(group), kind)
        for step, rank, section, seconds, group, kind in rows
    )
