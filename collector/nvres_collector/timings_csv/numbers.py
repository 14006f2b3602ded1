"""Numbers as people write them. What could be read two ways is refused."""

import re
from math import nan

from nvres_collector.timings_csv.table import BadLine, quote

_MISSING = {"", "nan", "na", "n/a", "null", "none", "-"}
_INFINITE = {"inf", "+inf", "-inf", "infinity", "-infinity"}
_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(?!\d))")
_PLAIN = re.compile(r"[+-]?(?:\d+([.,]?)\d*|([.,])\d+)(?:[eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?", re.ASCII)
_WHOLE = re.compile(r"\+?(\d+)(?:[.,]0*)?", re.ASCII)
_OTHER = {".": ",", ",": "."}
_LONGEST = 40
_HIGHEST = 2**53


def whole_number(cell: str, column: str, line: int) -> int:
    digits = cell
    if not (cell.isascii() and cell.isdigit()) and len(cell) < _LONGEST:
        digits = _SPACES.sub("", cell)
        grouped, whole = _GROUPED.fullmatch(digits), _WHOLE.fullmatch(digits)
        if grouped and whole:
            raise BadLine(line, f"{column} {quote(cell)} can be read two ways; write digits alone")
        if grouped:
            whole = _WHOLE.fullmatch(digits.replace(grouped[1], ""))
        digits = whole[1] if whole else ""
    if not digits or len(digits) >= _LONGEST or int(digits) > _HIGHEST:
        raise BadLine(line, f"{column} {quote(cell)} is not a whole number from 0 to 2^53")
    return int(digits)


class Decimals:
    """Reads a column. The first value that can mean only one thing settles its decimal mark."""

    def __init__(self, separator: str) -> None:
        self.values: list[float] = []
        self._mark: tuple[str, int] | None = None
        self._separator = separator
        self._doubtful: list[tuple[int, int, str]] = []

    def add(self, cell: str, line: int) -> None:
        text = cell if cell.isascii() else cell.replace("\u2212", "-")
        found = _PLAIN.fullmatch(text) if len(cell) < _LONGEST else None
        if found is None:
            self.values.append(self._unusual(_SPACES.sub("", text[:_LONGEST]), cell, line))
        elif text[-4:-3] in _OTHER and _GROUPED.fullmatch(text):
            self._doubtful.append((len(self.values), line, text))
            self.values.append(nan)
        else:
            if mark := found[1] or found[2]:
                self._settle(mark, cell, line)
            self.values.append(float(text.replace(",", ".")))

    def finish(self) -> list[float]:
        """A value like 1,234 is taken only if the other values, or the separator, bear it out."""
        for place, line, text in self._doubtful:
            if self._mark is None and (self._separator == ";") != ("," in text):
                raise BadLine(
                    line,
                    f"seconds {quote(text)} may have a decimal or a thousands mark; "
                    "write more or fewer decimals",
                )
            self._settle(text[-4], text, line)
            self.values[place] = float(text.replace(",", "."))
        return self.values

    def _unusual(self, text: str, cell: str, line: int) -> float:
        if text.casefold() in _MISSING | _INFINITE | _SPREADSHEET_ERRORS:
            return nan
        if len(cell) < _LONGEST:
            if grouped := _GROUPED.fullmatch(text):
                self._settle(_OTHER[grouped[1]], cell, line)
                text = text.replace(grouped[1], "")
            if found := _PLAIN.fullmatch(text):
                if mark := found[1] or found[2]:
                    self._settle(mark, cell, line)
                return float(text.replace(",", "."))
        raise BadLine(line, f"seconds {quote(cell)} is not a number; write digits alone")

    def _settle(self, mark: str, cell: str, line: int) -> None:
        if self._mark is None:
            self._mark = mark, line
        elif self._mark[0] != mark:
            raise BadLine(
                line,
                f"seconds {quote(cell)} and line {self._mark[1]} use different decimal marks; "
                "use one throughout",
            )
