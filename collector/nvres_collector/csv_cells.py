"""Numbers and names in CSV cells, as people write them. What could be read two ways is refused."""

import re
import unicodedata
from math import nan

from nvres.wire.telemetry import SectionKind
from nvres.wire.text import clip, plain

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

_NEEDS_ESCAPE = re.compile(r"['\s]*[=+\-@＝＋－＠]|['\s]")  # noqa: RUF001
_COLLECTIVE = re.compile(
    r"(?<![a-z])(all.?(reduce|gather|to.?all)|reduce.?scatter|broadcast|barrier|collective|nccl"
    r"|send|recv|wait)"
)
_LOADING = re.compile(r"data|load|input|batch")


class BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def quote(cell: str) -> str:
    return f'"{plain(clip(cell, 40))}"'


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


class DecimalColumn:
    """Reads a column. The first value that can mean only one thing settles its decimal mark."""

    def __init__(self, separator: str) -> None:
        self.values: list[float] = []
        self._mark: tuple[str, int] | None = None
        self._separator = separator
        self._ambiguous: list[tuple[int, int, str]] = []

    def add(self, cell: str, line: int) -> None:
        text = cell if cell.isascii() else cell.replace("\u2212", "-")
        found = _PLAIN.fullmatch(text) if len(cell) < _LONGEST else None
        if found is None:
            self.values.append(self._parse_unusual(_SPACES.sub("", text[:_LONGEST]), cell, line))
        elif text[-4:-3] in _OTHER and _GROUPED.fullmatch(text):
            self._ambiguous.append((len(self.values), line, text))
            self.values.append(nan)
        else:
            if mark := found[1] or found[2]:
                self._note_mark(mark, cell, line)
            self.values.append(float(text.replace(",", ".")))

    def finish(self) -> list[float]:
        """A value like 1,234 is taken only if the other values, or the separator, confirm it."""
        for place, line, text in self._ambiguous:
            if self._mark is None and (self._separator == ";") != ("," in text):
                raise BadLine(
                    line,
                    f"seconds {quote(text)} may have a decimal or a thousands mark; "
                    "write more or fewer decimals",
                )
            self._note_mark(text[-4], text, line)
            self.values[place] = float(text.replace(",", "."))
        return self.values

    def _parse_unusual(self, text: str, cell: str, line: int) -> float:
        if text.casefold() in _MISSING | _INFINITE | _SPREADSHEET_ERRORS:
            return nan
        if len(cell) < _LONGEST:
            if grouped := _GROUPED.fullmatch(text):
                self._note_mark(_OTHER[grouped[1]], cell, line)
                text = text.replace(grouped[1], "")
            if found := _PLAIN.fullmatch(text):
                if mark := found[1] or found[2]:
                    self._note_mark(mark, cell, line)
                return float(text.replace(",", "."))
        raise BadLine(line, f"seconds {quote(cell)} is not a number; write digits alone")

    def _note_mark(self, mark: str, cell: str, line: int) -> None:
        if self._mark is None:
            self._mark = mark, line
        elif self._mark[0] != mark:
            raise BadLine(
                line,
                f"seconds {quote(cell)} and line {self._mark[1]} use different decimal marks; "
                "use one throughout",
            )


def escape_name(name: str) -> str:
    """Puts an apostrophe before a name that a spreadsheet would run as a formula."""
    name = plain(name)
    name = name.rstrip().ljust(len(name), "_")  # Readers drop spaces at the end.
    return f"'{name}" if _NEEDS_ESCAPE.match(name) or not name else name


def unescape_name(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape_name(cell[1:]) == cell else cell


def normalize_name(cell: str) -> str:
    """Gives one text for names that differ only in spaces, invisible characters or Unicode form."""
    shown = "".join(each for each in unescape_name(cell) if unicodedata.category(each) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", shown).split())


def kind_by_name(section: str) -> SectionKind:
    """For a file without kinds. If a collective counted as work, waiting ranks would look slow."""
    name = normalize_name(section).casefold()
    return "wait" if _COLLECTIVE.search(name) and not _LOADING.search(name) else "work"
