"""Styled lines as Textual's `Content`, small charts, and the words for numbers and states.

Every string enters through `line`, which parses no markup and replaces control characters, so
nothing that a job says can style the screen or reach the terminal as an escape sequence.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from rich.cells import cell_len, set_cell_size
from textual.content import Content

from nvres.wire.text import plain, plain_lines
from nvres.wire.views import Finding, RankView, RunState

# Styles are Textual's, and their colours are the theme's.
FAINT, DIM, ACCENT = "$faint", "$secondary", "$primary"
CALM, GOOD, FAIR, WARN, BAD = "$calm", "$success", "$accent", "$warning", "$error"
BOLD, HEADING, WARN_BOLD, BAD_BOLD = "bold", f"{ACCENT} bold", f"{WARN} bold", f"{BAD} bold"

UNKNOWN = "–"
_SCORE_STYLES = ((0.95, GOOD), (0.85, FAIR), (0.7, WARN))
_RANK_STATE_STYLES = {
    "hung": BAD_BOLD,
    "lost": BAD,
    "unreachable": WARN,
    "waiting": FAIR,
    "starting": ACCENT,
}
_JOB_STATE_STYLES = {"running": GOOD, "finished": GOOD, "hung": BAD, "failed": BAD}
_GRAVE_KINDS = ("hang", "death", "preflight", "unhealthy", "bad_numbers", "diverged")
_SHORT_KINDS = {"slow_rank": "slow", "memory_growth": "memory"}
"""For the rank table's narrow column."""
BLANK = Content()
_BLOCKS = " ▁▂▃▄▅▆▇█"
_AXIS_WIDTH = 8
_LEAST_SPREAD = 0.25
"""A chart spans at least this share of its highest value, so that noise is not seen as a trend."""

Styled = tuple[str, str]
"""Text and its style."""
Values = Sequence[float | None]
Scale = tuple[float, float]


def line(*parts: str | Styled | Content) -> Content:
    return Content.assemble(*map(_made_safe, parts), strip_control_codes=False)


def _made_safe(part: str | Styled | Content) -> str | Styled | Content:
    if isinstance(part, tuple):
        return part if part[0].isprintable() else (plain(part[0]), part[1])
    return plain(part) if isinstance(part, str) and not part.isprintable() else part


def labelled(label: str, value: object, style: str = "") -> Content:
    return line((f"{label} ", DIM), (str(value), style))


def fit(content: Content, width: int) -> Content:
    """Pads `content` to `width`, or cuts it with an ellipsis."""
    return content.truncate(max(width, 0), ellipsis=True, pad=True)


def spread(left: Content, right: Content, width: int) -> Content:
    return line(fit(left, width - right.cell_length - 1), " ", right)


def shorten(text: str, width: int) -> str:
    text = text if text.isprintable() else plain(text)
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…" if width > 0 else ""


def pad(text: str, width: int, right: bool = False) -> str:
    text = shorten(text, width)
    gap = " " * (width - cell_len(text))
    return gap + text if right else text + gap


def pad_host(name: str, width: int) -> str:
    """Host names differ at the end of their first label, so a long one keeps that part."""
    if cell_len(name) > width:
        name = name if name[0].isdigit() else name.partition(".")[0]
        name = name if len(name) <= width else "…" + name[len(name) - width + 1 :]
    return pad(name, width)


@lru_cache(maxsize=512)
def paragraph(text: str, width: int, style: str = "", lead: Styled = ("", "")) -> Sequence[Content]:
    """Wraps `text`, with `lead` before the first line and the others indented to match."""
    indent = cell_len(lead[0])
    parts = Content(plain_lines(text).rstrip()).wrap(max(width - indent, 1))
    return tuple(
        line(" " * indent if n else lead, (part.plain, style)) for n, part in enumerate(parts)
    )


def flow(items: Iterable[Content], width: int, gap: int = 3) -> list[Content]:
    """Puts as many whole items on each line as fit."""
    lines: list[Content] = []
    for item in items:
        if lines and lines[-1].cell_length + gap + item.cell_length <= width:
            lines[-1] = line(lines[-1], " " * gap, item)
        else:
            lines.append(item)
    return lines


def bar(share: float, width: int, style: str, track: str = "╌") -> list[Styled]:
    """Unlike Textual's `ProgressBar`, its filled part differs in shape, and so needs no colour."""
    filled = max(0, min(width, round(share * width)))
    return [("━" * filled, style), (track * (width - filled), FAINT)]


def sparkline(values: Values, width: int, scale: Scale | None = None) -> str:
    """Unlike Textual's `Sparkline`, it takes a fixed scale and leaves gaps for unknown values.

    It never uses the full block, so that the sparklines of neighbouring rows do not touch.
    """
    values = values[-width:] if width > 0 else ()
    heights = _heights(values, 7, scale or _scale(values))
    return "".join(_BLOCKS[height] for height in heights).rjust(width)


def plot(
    values: Values,
    width: int,
    height: int,
    label: Callable[[float], str],
    scale: Scale | None = None,
) -> list[Content]:
    room = max(width - _AXIS_WIDTH - 1, 1)
    values = values[-room:]
    low, high = scale = scale or _scale(values)
    heights = _heights(values, 8 * height, scale)
    lines = []
    for row in reversed(range(height)):
        mark = label(high) if row == height - 1 else label(low) if row == 0 else ""
        axis = f"{pad(mark, _AXIS_WIDTH - 1, right=True)} {'┤' if mark else '│'}"
        blocks = "".join(_BLOCKS[max(0, min(8, each - 8 * row))] for each in heights)
        lines.append(line((axis, DIM), (blocks.rjust(room), ACCENT)))
    return lines


def _scale(values: Values) -> Scale:
    known = [value for value in values if value is not None] or [0]
    low, high = min(known), max(known)
    margin = max(0, abs(high) * _LEAST_SPREAD - (high - low)) / 2
    return low - margin, high + margin


def _heights(values: Values, levels: int, scale: Scale) -> list[int]:
    # Everything is halved first, since the difference of two finite numbers can overflow.
    low, span = scale[0] / 2, (scale[1] / 2 - scale[0] / 2) or 1
    return [
        0 if value is None else 1 + round(max(0, min(1, (value / 2 - low) / span)) * (levels - 1))
        for value in values
    ]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.9995:
        return f"{seconds * 1000:.1f} ms" if 0 < seconds < 0.00995 else f"{seconds * 1000:.0f} ms"
    return f"{seconds:.3g} s" if seconds < 100 else age(seconds)


def age(seconds: float) -> str:
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if seconds < 100:
        return f"{max(seconds, 0):.0f} s"
    if hours < 1:
        return f"{minutes} min"
    return f"{hours} h {minutes % 60:02} min" if hours < 48 else f"{hours // 24} days"


def time_of_day(epoch: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(epoch))


def number(value: float | None, form: str = "", unit: str = "") -> str:
    return UNKNOWN if value is None else format(value, form) + unit


def percent(value: float | None) -> str:
    return number(value, ".0%")


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def gibibytes(used: int | None, total: int | None) -> str:
    if used is None:
        return UNKNOWN
    return f"{used / 2**30:.0f}G" if total is None else f"{used / 2**30:.0f}/{total / 2**30:.0f}G"


def words(identifier: str) -> str:
    """Kinds of finding and causes of restart are shown by name, so a new one needs no edit here."""
    return identifier.replace("_", " ")


def score_style(score: float | None) -> str:
    if score is None:
        return DIM
    return next((style for least, style in _SCORE_STYLES if round(score, 2) >= least), BAD)


def job_style(state: RunState) -> str:
    return _JOB_STATE_STYLES.get(state, WARN)


def finding_style(finding: Finding) -> str:
    return BAD if finding.kind in _GRAVE_KINDS else WARN


def rank_name(view: RankView) -> str:
    return f"initial rank {view.initial_rank}" if view.rank is None else f"rank {view.rank}"


def slowest_section(view: RankView) -> str:
    """Empty for a rank that keeps up, whose slowest section is only noise."""
    is_behind = view.finding or score_style(view.score) not in (GOOD, DIM)
    return view.slowest_section or "" if is_behind else ""


def rank_state(view: RankView) -> Styled:
    """The rank's state, or the finding that blames it."""
    if view.state == "active" and view.finding:
        word = _SHORT_KINDS.get(view.finding) or words(view.finding)
        return word.upper(), BAD_BOLD if view.finding in _GRAVE_KINDS else WARN_BOLD
    is_urgent = view.state in ("hung", "lost", "unreachable")
    return view.state.upper() if is_urgent else view.state, _RANK_STATE_STYLES.get(view.state, DIM)


def rank_health(view: RankView) -> Styled:
    if failed := [result.check for result in view.health if result.status == "fail"]:
        return f"FAIL {', '.join(failed)}", BAD_BOLD
    if view.gpu and (reasons := view.gpu.alarming_throttles):
        return ", ".join(reasons), WARN
    statuses = {result.status for result in view.health}
    if "unknown" in statuses:
        return "ok, some unknown" if "pass" in statuses else "unknown", DIM
    return ("ok", GOOD) if statuses else (UNKNOWN, DIM)
