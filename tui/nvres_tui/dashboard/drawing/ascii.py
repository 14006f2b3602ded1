"""For --ascii: one filter on all that reaches the terminal, borders and a job's text included."""

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

_LOOKALIKES = {
    **dict(zip("▁▂▃▄▅▆▇█", "__.-=+*#", strict=True)),
    **dict(zip("▪░▒▓", ".:+*", strict=True)),
    **dict(zip("━╌─│┤▌▎▊", "#.-|||||", strict=True)),
    **dict(zip("▶▲▼●✓↑↓←→", ">^v*+^v<>", strict=True)),
    **dict(zip("…·–×≤≥÷°µ", "~--x<>/ u", strict=True)),
    **dict.fromkeys("╭╮╰╯┌┐└┘", "+"),
}


def to_ascii(text: str) -> str:
    """Just as wide as before."""
    if text.isascii():
        return text
    return "".join(c if c.isascii() else _LOOKALIKES.get(c) or "?" * cell_len(c) for c in text)


class AsciiFilter(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(to_ascii(text), style, control) for text, style, control in segments]
