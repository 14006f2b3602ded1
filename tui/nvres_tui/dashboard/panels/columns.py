"""The columns of the table of ranks, and which of them fit."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from nvres.wire.operator import Row, SortKey
from nvres.wire.telemetry import GpuReading
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.charts import bar, sparkline
from nvres_tui.dashboard.drawing.figures import UNKNOWN, number
from nvres_tui.dashboard.drawing.spans import Line, Span, fit, pad, pad_name

_ROOM_FOR_EXTRAS = 110


@dataclass(frozen=True, eq=False)
class Column:
    title: str
    cell: Callable[[Row, int], Line]
    least: int
    most: int
    importance: int
    """The least important are left out first."""
    sort: SortKey | None = None
    gpu: bool = False
    right: bool = False


Layout = tuple[tuple[Column, int], ...]


def _rank(row: Row, width: int) -> Line:
    view = row.rank
    if view.rank is None:
        return [Span(pad(f"({view.initial_rank})", width, right=True), "dim")]
    return [Span(pad(str(view.rank), width, right=True), "strong")]


def _score(row: Row, width: int) -> Line:
    view = row.rank
    if view.score is None:
        return [Span(pad(view.why or ("no data" if view.state == "active" else ""), width), "dim")]
    tone = figures.score_tone(view.score) if view.state in ("active", "done") else "dim"
    return [Span(f"{view.score:.2f} ", tone), *bar(view.score, width - 5, tone)]


def _trend(row: Row, width: int) -> Line:
    scores = [None if percent > 100 else percent for percent in row.trend]
    tone = figures.score_tone(row.rank.score)
    return [Span(sparkline(scores, width, (30, 100)), "faint" if tone == "good" else tone)]


def _section(row: Row, width: int) -> Line:
    view = row.rank
    if view.state in ("hung", "waiting") and view.section:
        return [Span(pad(f"in {view.section}", width))]
    return [Span(pad(figures.slowest(view), width))]


def _figure(text: Callable[[Row], str]) -> Callable[[Row, int], Line]:
    return lambda row, width: [Span(pad(text(row), width, right=True))]


def _reading(text: Callable[[GpuReading], str]) -> Callable[[Row, int], Line]:
    return _figure(lambda row: text(row.rank.gpu) if row.rank.gpu else UNKNOWN)


def _unit(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def _gpu(row: Row, width: int) -> Line:
    gpu = row.rank.gpu
    model = (gpu.name or "").removeprefix("NVIDIA ") if gpu and width > 6 else ""
    model = model if len(model) <= width - 2 else re.split("[ -]", model)[0]
    return [Span(pad(f"{number(gpu.index if gpu else None)} {model}".rstrip(), width))]


_temperature = _reading(lambda gpu: _unit(gpu.temperature_c, "°C"))
_clock = _reading(lambda gpu: number(gpu.sm_clock_mhz))
_power = _reading(lambda gpu: _unit(gpu.power_w, "W"))
_memory = _reading(lambda gpu: figures.gibibytes(gpu.memory_used, gpu.memory_total))
_wait = _figure(lambda row: figures.share(row.rank.wait_share))

COLUMNS = (
    Column("RANK", _rank, 5, 7, 9, "rank", right=True),
    Column("HOST", lambda row, width: [Span(pad_name(row.rank.host, width))], 8, 24, 9, "host"),
    Column("GPU", _gpu, 3, 8, 3, gpu=True),
    Column("STATE", lambda row, width: fit([figures.status(row.rank)], width), 11, 11, 9),
    Column("SCORE", _score, 11, 20, 9, "score"),
    Column("TREND", _trend, 6, 20, 6),
    Column("SLOWEST", _section, 9, 20, 8),
    Column("WAIT", _wait, 5, 5, 7, "wait", right=True),
    Column("STEP", _figure(lambda row: number(row.rank.step)), 7, 7, 0, right=True),
    Column("TEMP", _temperature, 5, 5, 5, "temperature", gpu=True, right=True),
    Column("MHZ", _clock, 5, 5, 4, "clock", gpu=True, right=True),
    Column("POWER", _power, 6, 6, 2, "power", gpu=True, right=True),
    Column("MEMORY", _memory, 8, 8, 1, "memory", gpu=True, right=True),
    Column("HEALTH", lambda row, width: fit([figures.health(row.rank)], width), 7, 18, 7),
)


def lay_out(width: int, has_gpus: bool, sort: SortKey, rows: Sequence[Row]) -> Layout:
    """The columns that fit, with their widths. Each is followed by a space, but for the last."""
    columns = [column for column in COLUMNS if has_gpus or not column.gpu]
    if width < _ROOM_FOR_EXTRAS:
        columns = [column for column in columns if column.importance]
    while len(columns) > 1 and sum(column.least + 1 for column in columns) - 1 > width:
        columns.remove(min(columns, key=lambda c: (c.sort == sort, c.importance)))
    most = {column.title: column.most for column in columns}
    longest_host = max((cell_len(row.rank.host) for row in rows), default=0)
    most["HOST"] = min(longest_host, most.get("HOST", 0))
    widths = [column.least for column in columns]
    spare = width - sum(widths) - len(columns) + 1
    for _ in range(max(most.values())):
        for n, column in enumerate(columns):
            if spare > 0 and widths[n] < most[column.title]:
                widths[n] += 1
                spare -= 1
    return tuple(zip(columns, widths, strict=True))
