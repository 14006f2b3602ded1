"""A line is a list of spans. Its text is never read as markup."""

from functools import lru_cache
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from nvres.wire.text import plain, plain_lines

TONES = (
    "faint",
    "dim",
    "strong",
    "calm",
    "good",
    "fair",
    "warn",
    "bad",
    "accent",
    "key",
    "cursor",
    "inverse",
)
_CONSOLE = Console(color_system=None)


class Span(NamedTuple):
    text: str
    tone: str = ""
    """Any of `TONES`, separated by spaces. The stylesheet says what they look like."""
    action: str | None = None
    """The screen's action that a click runs."""


Line = list[Span]


def width_of(line: Line) -> int:
    return sum(cell_len(plain(span.text)) for span in line)


def shorten(text: str, width: int) -> str:
    text = plain(text)
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…" if width > 0 else ""


def pad(text: str, width: int, right: bool = False) -> str:
    text = shorten(text, width)
    gap = " " * (width - cell_len(text))
    return gap + text if right else text + gap


def pad_name(name: str, width: int) -> str:
    """Hosts differ at the end of their first label, so that is the part to keep."""
    if cell_len(name) > width:
        name = name if name[0].isdigit() else name.partition(".")[0]
        name = name if len(name) <= width else "…" + name[len(name) - width + 1 :]
    return pad(name, width)


def fit(line: Line, width: int) -> Line:
    """Exactly this wide, with an ellipsis if anything was cut."""
    if (spare := width - width_of(line)) >= 0:
        return [*line, Span(" " * spare)] if spare else line
    fitted: Line = []
    for span in line:
        if (size := width_of([span])) >= width:
            return [*fitted, span._replace(text=pad(f"{span.text}…", max(width, 0)))]
        fitted.append(span)
        width -= size
    return fitted


def spread(left: Line, right: Line, width: int) -> Line:
    return [*fit(left, width - width_of(right) - 1), Span(" "), *right]


def toned(line: Line, tone: str) -> Line:
    return [span._replace(tone=f"{span.tone} {tone}") for span in line]


def paragraph(text: str, width: int, tone: str = "", lead: Span = Span("")) -> list[Line]:  # noqa: B008
    """Wrapped, with `lead` before the first line and the others indented to match."""
    indent = cell_len(lead.text)
    parts = _wrap(text, max(width - indent, 1))
    return [[Span(" " * indent) if n else lead, Span(part, tone)] for n, part in enumerate(parts)]


def flow(items: list[Line], width: int, gap: int = 3) -> list[Line]:
    """As many items on each line as fit."""
    lines: list[Line] = []
    for item in items:
        if lines and width_of(lines[-1]) + gap + width_of(item) <= width:
            lines[-1] += [Span(" " * gap), *item]
        else:
            lines.append(list(item))
    return lines


def labelled(label: str, value: str, tone: str = "strong") -> Line:
    return [Span(f"{label} ", "dim"), Span(value, tone)]


@lru_cache(maxsize=512)
def _wrap(text: str, width: int) -> tuple[str, ...]:
    return tuple(line.plain for line in Text(plain_lines(text).rstrip()).wrap(_CONSOLE, width))
