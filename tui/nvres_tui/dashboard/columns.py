"""The columns of the rank table, and which of them fit."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from nvres.wire.operator import Row, SortKey
from nvres.wire.telemetry import GpuReading
from nvres_tui.dashboard import wording
from nvres_tui.dashboard.text import (
    BOLD,
    DIM,
    FAINT,
    GOOD,
    Styled,
    bar,
    pad,
    pad_host,
    sparkline,
)
from nvres_tui.dashboard.wording import UNKNOWN, number

_ROOM_FOR_EXTRAS = 110
"""A narrower table leaves out the columns of importance 0, so that the others can be wider."""

_Cell = Callable[[Row, int], Styled | list[Styled]]


@dataclass(frozen=True, eq=False)
class Column:
    title: str
    cell: _Cell
    """Takes a row and the column's width. A list of parts has to fill it, and the space before."""
    least: int
    most: int
    importance: int
    """The least important columns are left out first."""
    sort: SortKey | None = None
    gpu: bool = False
    right: bool = False


Layout = tuple[tuple[Column, int], ...]


def _rank(row: Row, width: int) -> Styled:
    view = row.rank
    return (f"({view.initial_rank})", DIM) if view.rank is None else (str(view.rank), BOLD)


def _gpu(row: Row, width: int) -> Styled:
    gpu = row.rank.gpu
    model = (gpu.name or "").removeprefix("NVIDIA ") if gpu and width > 6 else ""
    model = model if len(model) <= width - 2 else re.split("[ -]", model)[0]
    return f"{number(gpu.index if gpu else None)} {model}".rstrip(), ""


def _score(row: Row, width: int) -> Styled | list[Styled]:
    view = row.rank
    if view.score is None:
        return view.why or ("no data" if view.state == "active" else ""), DIM
    style = wording.score_style(view.score) if view.state in ("active", "done") else DIM
    return [(f" {view.score:.2f} ", style), *bar(view.score, width - 5, style)]


def _trend(row: Row, width: int) -> Styled:
    scores = [None if percent > 100 else percent for percent in row.trend]
    style = wording.score_style(row.rank.score)
    return sparkline(scores, width, (30, 100)), FAINT if style == GOOD else style


def _section(row: Row, width: int) -> Styled:
    view = row.rank
    is_stuck = view.state in ("hung", "waiting") and view.section
    return f"in {view.section}" if is_stuck else wording.slowest_section(view), ""


def _reading(text: Callable[[GpuReading], str]) -> _Cell:
    return lambda row, _: (text(row.rank.gpu) if row.rank.gpu else UNKNOWN, "")


def _unit(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def _wait(row: Row, width: int) -> Styled:
    return wording.percent(row.rank.wait_share), ""


_temperature = _reading(lambda gpu: _unit(gpu.temperature_c, "°C"))
_clock = _reading(lambda gpu: number(gpu.sm_clock_mhz))
_power = _reading(lambda gpu: _unit(gpu.power_w, "W"))
_memory = _reading(lambda gpu: wording.gibibytes(gpu.memory_used, gpu.memory_total))

COLUMNS = (
    Column("RANK", _rank, 5, 7, 9, "rank", right=True),
    Column("HOST", lambda row, width: (pad_host(row.rank.host, width), ""), 8, 24, 9, "host"),
    Column("GPU", _gpu, 3, 8, 3, gpu=True),
    Column("STATE", lambda row, _: wording.rank_state(row.rank), 11, 11, 9),
    Column("SCORE", _score, 11, 20, 9, "score"),
    Column("TREND", _trend, 6, 20, 6),
    Column("SLOWEST", _section, 9, 20, 8),
    Column("WAIT", _wait, 5, 5, 7, "wait", right=True),
    Column("STEP", lambda row, _: (number(row.rank.step), ""), 7, 7, 0, right=True),
    Column("TEMP", _temperature, 5, 5, 5, "temperature", gpu=True, right=True),
    Column("MHZ", _clock, 5, 5, 4, "clock", gpu=True, right=True),
    Column("POWER", _power, 6, 6, 2, "power", gpu=True, right=True),
    Column("MEMORY", _memory, 8, 8, 1, "memory", gpu=True, right=True),
    Column("HEALTH", lambda row, _: wording.rank_health(row.rank), 7, 18, 7),
)


def row_parts(row: Row, layout: Layout) -> list[Styled]:
    """Each cell includes the space before it, since Textual's work grows with every part."""
    parts: list[Styled] = []
    for column, width in layout:
        cell = column.cell(row, width)
        if isinstance(cell, tuple):
            cell = [(f" {pad(cell[0], width, column.right)}", cell[1])]
        parts += cell
    return parts


def lay_out(width: int, has_gpus: bool, sort: SortKey, rows: Sequence[Row]) -> Layout:
    """Returns the columns that fit, with their widths. One space separates them."""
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
