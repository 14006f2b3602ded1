"""One rank in detail: its step beside a peer's, its history, its GPU, its checks and its stack."""

from collections.abc import Callable
from itertools import zip_longest

from textual.content import Content

from nvres.wire.operator import Frame, RankDetail, Wanted
from nvres.wire.telemetry import GpuReading
from nvres.wire.views import RankView, SectionView
from nvres_collector.views.columns import is_unhealthy
from nvres_tui.dashboard import text
from nvres_tui.dashboard.stacks import stack_lines
from nvres_tui.dashboard.text import (
    BLANK,
    DIM,
    HEADING,
    flow,
    labelled,
    line,
    number,
    pad,
    paragraph,
)
from nvres_tui.dashboard.widgets import TextPanel

_PLOTS: dict[str, tuple[str, Callable[[float], str], text.Scale | None]] = {
    "score": ("score", "{:.2f}".format, (0, 1)),
    "wait_share": ("wait share", text.percent, (0, 1)),
    "temperature_c": ("temperature", "{:.0f}°C".format, None),
    "sm_clock_mhz": ("clock, MHz", "{:.0f}".format, None),
    "power_w": ("power", "{:.0f} W".format, None),
}
_CHECK_STYLES = {"pass": text.GOOD, "fail": text.BAD_BOLD, "unknown": DIM}
_NOTABLY_SLOWER = 1.1
_NOTABLE_SHARE = 0.05
_TWO_COLUMN_WIDTH = 130
_TALL_PLOT_HEIGHT = 30
_FOLDED_LINES = 10


class RankPanel(TextPanel):
    _asked: int | None = None
    """The initial rank whose stack was last asked for. Its stack is then shown first."""
    _generation = 0
    _drawn: object = None

    def take(self, frame: Frame, wanted: Wanted) -> None:
        if frame.job.generation != self._generation:
            self._asked, self._generation = None, frame.job.generation

    def expect_stacks(self) -> None:
        self._asked = self.state.selected_rank
        self.scroll_home(animate=False)

    def redraw(self) -> None:
        """Most keys change nothing here, and writing it anew would delay them."""
        inputs = (
            self.state.frame and self.state.frame.rank,
            self._asked,
            self.is_unfolded,
            self.room,
        )
        if inputs != self._drawn:
            self._drawn = inputs
            super().redraw()

    def write(self, width: int) -> list[Content]:
        if self.state.frame is None or (detail := self.state.frame.rank) is None:
            self.set_title("Rank")
            return [line(("No rank is selected.", DIM))]
        view, height = detail.rank, self.room.height
        self.set_title(f"{text.rank_name(view).capitalize()} on {view.host}")
        if width < _TWO_COLUMN_WIDTH:
            history = _history(detail, width, 3 if height > _TALL_PLOT_HEIGHT else 1)
            return self._column(detail, width, history)
        width = (width - 4) // 2
        history = _history(detail, width, max(4, height // len(_PLOTS) - 2))
        pairs = zip_longest(self._column(detail, width, []), history, fillvalue=BLANK)
        return [line(text.fit(left, width), "    ", right) for left, right in pairs]

    def _column(self, detail: RankDetail, width: int, history: list[Content]) -> list[Content]:
        """Failed checks, and a stack that is hung or was asked for, move up to be seen first."""
        view = detail.rank
        blocks = [
            _overview(view, width),
            _step(view, width),
            history,
            gpu_readings(view.gpu, width),
        ]
        blocks.insert(1 if is_unhealthy(view) else len(blocks), _checks(view, width))
        is_stack_first = self._asked == view.initial_rank or view.state == "hung"
        blocks.insert(1 if is_stack_first else len(blocks), self._stack(detail, width))
        return [each for block in blocks if block for each in (*block, BLANK)][:-1]

    def _stack(self, detail: RankDetail, width: int) -> list[Content]:
        if detail.stack:
            frames = stack_lines(detail.stack, width, self.is_unfolded, _FOLDED_LINES)
            return [line(("Stack, innermost frame last", HEADING)), *frames]
        if self._asked == detail.rank.initial_rank:
            return [line(("Stack", HEADING)), line(("Asked; no answer so far.", DIM))]
        return []


def _overview(view: RankView, width: int) -> list[Content]:
    score = labelled("score", number(view.score, ".2f"), text.score_style(view.score))
    clock = f" on {view.clock.upper()} time" if view.clock and view.score is not None else ""
    silent = view.silent_seconds or 0
    facts = {
        "step": view.step,
        "in": view.section if view.state in ("hung", "waiting") else None,
        "peer group": view.group,
        "initial rank": view.initial_rank if view.initial_rank != view.rank else None,
        "pid": view.pid,
        "last heard": f"{text.age(silent)} ago" if silent >= 3 else None,
    }
    known = [labelled(name, value) for name, value in facts.items() if value is not None]
    lines = flow([line(text.rank_state(view)), line(score, (clock, DIM)), *known], width)
    return [*lines, *paragraph(view.why, width, DIM)] if view.why else lines


def _step(view: RankView, width: int) -> list[Content]:
    if (parts := view.sections) is None:
        return [
            *paragraph("The journal keeps a step's parts for the worst ranks only.", width, DIM)
        ]
    if not parts:
        return []
    name_width = min(20, max(14, *(len(part.name) + 7 * (part.kind == "wait") for part in parts)))
    bar_width = max(3, min(24, (width - name_width - 24) // 2))
    longest = max(max(part.seconds or 0, part.peer_seconds or 0) for part in parts) or 1

    def amount(seconds: float | None, style: str) -> Content:
        figure = f" {pad(text.duration(seconds), 7, right=True)} "
        share = (seconds or 0) / longest
        return line((figure, style), *text.bar(share, bar_width, style or text.ACCENT, track=" "))

    headings = f"{pad('  this rank', bar_width + 9)}  typical peer"
    lines = [line((pad("Typical step", name_width), HEADING), (headings, DIM))]
    for part in parts:
        excess = _excess(part, longest)
        name = part.name + " (wait)" * (part.kind == "wait" and "wait" not in part.name)
        own, peer = (
            amount(part.seconds, text.WARN if excess else ""),
            amount(part.peer_seconds, DIM),
        )
        lines.append(line(pad(name, name_width), own, peer, (f" {excess}", text.WARN_BOLD)))
    return lines


def _excess(part: SectionView, longest: float) -> str:
    """Says how many times slower than its peers the rank is in `part`, if that matters."""
    if part.kind == "wait" or not part.seconds or not part.peer_seconds:
        return ""
    ratio = part.seconds / part.peer_seconds
    if ratio < _NOTABLY_SLOWER or part.seconds - part.peer_seconds < longest * _NOTABLE_SHARE:
        return ""
    return f"{ratio:.1f}×" if ratio < 10 else f"{min(ratio, 999):.0f}×"


def _history(detail: RankDetail, width: int, plot_height: int) -> list[Content]:
    lines = []
    for name, (title, label, scale) in _PLOTS.items():
        if not (values := detail.history.get(name)):
            continue
        now = text.UNKNOWN if values[-1] is None else label(values[-1])
        if plot_height > 1 and (name == "score" or plot_height > 3):
            lines.append(labelled(title, now, text.BOLD))
            lines += text.plot(values, width, plot_height, label, scale)
        else:
            marks = text.sparkline(values, width - 19, scale), text.ACCENT
            lines.append(line((pad(title, 12), DIM), f"{pad(now, 6, right=True)} ", marks))
    return [line(("History, newest on the right", HEADING)), *lines] if lines else []


def gpu_readings(gpu: GpuReading | None, width: int) -> list[Content]:
    if gpu is None:
        return []

    def out_of(value: float | None, most: float | None, unit: str = "") -> str:
        return number(value, ".0f", unit if most is None else f"/{most:.0f}{unit}")

    readings = {
        "busy": text.percent(gpu.utilization),
        "temperature": out_of(gpu.temperature_c, None, "°C"),
        "clock": out_of(gpu.sm_clock_mhz, gpu.max_sm_clock_mhz, " MHz"),
        "power": out_of(gpu.power_w, gpu.power_limit_w, " W"),
        "memory": text.gibibytes(gpu.memory_used, gpu.memory_total),
        "PCIe lanes": out_of(gpu.pcie_width, gpu.max_pcie_width),
        "NVLinks": out_of(gpu.nvlinks_up, gpu.nvlinks_expected),
        "ECC errors": number(gpu.uncorrected_ecc_errors),
        "remapped rows": number(gpu.remapped_rows),
    }
    if routine := gpu.routine_throttles:
        readings["clock held by"] = ", ".join(routine)
    alarms = {
        "throttled by": ", ".join(gpu.alarming_throttles),
        "row remapping": "failed" if gpu.remap_failed else "pending" if gpu.remap_pending else "",
        "Xid": ", ".join(map(str, gpu.xids)),
        "recovery": "" if gpu.recovery_action == "none" else gpu.recovery_action,
    }
    items = [labelled(name, value, text.WARN_BOLD) for name, value in alarms.items() if value]
    items += [labelled(name, value) for name, value in readings.items()]
    title = line((f"GPU {number(gpu.index)}: {gpu.name or 'unknown model'}", HEADING))
    return [title, *flow([*items, line((gpu.uuid, DIM))], width)]


def _checks(view: RankView, width: int) -> list[Content]:
    lines = [line(("Health checks", HEADING))] if view.health else []
    for result in sorted(view.health, key=lambda result: result.status != "fail"):
        word = "FAIL" if result.status == "fail" else result.status
        said = f"{result.check}: {result.detail}" if result.detail else result.check
        lines += paragraph(said, width, lead=(pad(word, 8), _CHECK_STYLES[result.status]))
    return lines
