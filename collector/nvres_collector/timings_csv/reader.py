"""Reads a CSV of timings."""

from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import get_args

import numpy as np

from nvres.wire import limits
from nvres.wire.errors import UsageError
from nvres.wire.telemetry import SectionKind, Step, Timings
from nvres.wire.text import plain
from nvres_collector.analysis.inbox import UNMEASURED
from nvres_collector.analysis.recording import Batch
from nvres_collector.timings_csv.names import as_seen, kind_by_name, unguard
from nvres_collector.timings_csv.numbers import Decimals, whole_number
from nvres_collector.timings_csv.table import COLUMNS, BadLine, find_table, quote, read_text

_KINDS: dict[str, SectionKind] = {kind: kind for kind in get_args(SectionKind)}


def read_timings(path: Path | str) -> Iterator[Batch]:
    """The file's steps in order. All of it is checked first: a fault in it is a UsageError."""
    try:
        return _Sheet(read_text(Path(path))).batches()
    except BadLine as error:
        raise UsageError(f"{plain(str(path))}, {error}") from None
    except UsageError as error:
        raise UsageError(f"{plain(str(path))}: {error}") from None


class _Spellings:
    """Takes names with the same key for one name."""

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


class _Sheet:
    def __init__(self, text: str) -> None:
        header, rows = find_table(text)
        places = [header.place(column) for column in COLUMNS]
        self._sections: dict[str, tuple[int, SectionKind, int]] = {}
        """The place and kind of each, and the line that said so, under its first spelling."""
        self._section_names = _Spellings(lambda name: as_seen(name).casefold())
        self._group_names = _Spellings(as_seen)
        self._has_kinds = header.place("kind") is not None
        self._groups: dict[int, tuple[str, int]] = {}
        keys, seconds = array("q"), Decimals(header.separator)
        for line, cells in rows:
            step, rank, section, time, group, kind = ("" if p is None else cells[p] for p in places)
            its_rank = whole_number(rank, "rank", line)
            its_step = whole_number(step, "step", line)
            self._note_group(its_rank, self._group_names.first_of(group), line)
            place = self._place(self._section_names.first_of(section), kind, line)
            keys.extend((its_step, its_rank, place, line))
            seconds.add(time, line)
        if not keys:
            raise BadLine(header.line, "no timings follow the header")
        self._check_groups()
        table = np.frombuffer(keys, np.int64).reshape(-1, 4)
        order = np.lexsort(table.T[2::-1])
        self._keys, self._seconds = table[order], np.array(seconds.finish())[order]
        self._check_repeats()

    def batches(self) -> Iterator[Batch]:
        layout = tuple((unguard(name), kind) for name, (_, kind, _) in self._sections.items())
        groups = {rank: unguard(name) if name else None for rank, (name, _) in self._groups.items()}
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

    def _place(self, section: str, written: str, line: int) -> int:
        if not self._has_kinds and section in self._sections:
            return self._sections[section][0]
        if self._has_kinds:
            kind = _KINDS.get(written) or _KINDS.get(as_seen(written).casefold() or "work")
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
        place, first_kind, first_line = self._sections[section]
        if kind != first_kind:
            raise BadLine(
                line,
                f"section {self._section_names.describe(section)} is {kind} here and "
                f"{first_kind} on line {first_line}; give it one kind on every row",
            )
        return place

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
            if (other := spellings.setdefault(as_seen(group).casefold(), group)) != group:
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
            step, rank, place, line = keys[first + 1].tolist()
            section = self._section_names.describe(list(self._sections)[place])
            raise BadLine(
                line,
                f"step {step}, rank {rank}, section {section} is also on line {keys[first, 3]}; "
                "add them up, keep one, or rename one",
            )


def _check_name(column: str, name: str, line: int) -> None:
    if not name:
        raise BadLine(line, f"the {column} is empty; fill it in on every row")
    if len(unguard(name)) > limits.NAME_CHARS:
        raise BadLine(line, f"the {column} is longer than {limits.NAME_CHARS} characters")
