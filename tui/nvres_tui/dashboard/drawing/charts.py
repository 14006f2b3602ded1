"""Bars, sparklines and plots out of block characters. A gap is an unknown value."""

from collections.abc import Callable, Sequence

from nvres_tui.dashboard.drawing.spans import Line, Span, pad

_LEVELS = " ▁▂▃▄▅▆▇█"
_AXIS_WIDTH = 8
_LEAST_SPREAD = 0.25
"""Of the highest value, so that noise does not look like a trend."""

Values = Sequence[float | None]
Scale = tuple[float, float]


def bar(share: float, width: int, tone: str) -> Line:
    filled = max(0, min(width, round(share * width)))
    return [Span("━" * filled, tone), Span("╌" * (width - filled), "faint")]


def sparkline(values: Values, width: int, scale: Scale | None = None) -> str:
    """Never the full block, so that those of neighbouring rows do not touch."""
    values = values[-width:] if width > 0 else ()
    heights = _heights(values, 7, scale or _scale(values))
    return "".join(_LEVELS[height] for height in heights).rjust(width)


def plot(
    values: Values,
    width: int,
    height: int,
    label: Callable[[float], str],
    scale: Scale | None = None,
) -> list[Line]:
    room = max(width - _AXIS_WIDTH - 1, 1)
    values = values[-room:]
    low, high = scale = scale or _scale(values)
    heights = _heights(values, 8 * height, scale)
    lines = []
    for row in reversed(range(height)):
        mark = label(high) if row == height - 1 else label(low) if row == 0 else ""
        blocks = "".join(_LEVELS[max(0, min(8, each - 8 * row))] for each in heights)
        axis = Span(f"{pad(mark, _AXIS_WIDTH - 1, right=True)} {'┤' if mark else '│'}", "dim")
        lines.append([axis, Span(blocks.rjust(room), "accent")])
    return lines


def _scale(values: Values) -> Scale:
    known = [value for value in values if value is not None] or [0]
    low, high = min(known), max(known)
    margin = max(0, abs(high) * _LEAST_SPREAD - (high - low)) / 2
    return low - margin, high + margin


def _heights(values: Values, levels: int, scale: Scale) -> list[int]:
    # Halved first, since the spread of two finite numbers can overflow.
    low, spread = scale[0] / 2, (scale[1] / 2 - scale[0] / 2) or 1
    return [
        0 if value is None else 1 + round(max(0, min(1, (value / 2 - low) / spread)) * (levels - 1))
        for value in values
    ]
