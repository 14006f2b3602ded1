"""The blocks that a rank's detail is made of."""

from collections.abc import Callable

from nvres.wire.operator import RankDetail
from nvres.wire.telemetry import GpuReading
from nvres.wire.views import RankView, SectionView
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.charts import Scale, bar, plot, sparkline
from nvres_tui.dashboard.drawing.figures import number
from nvres_tui.dashboard.drawing.spans import Line, Span, flow, labelled, pad, paragraph

PLOTS: dict[str, tuple[str, Callable[[float], str], Scale | None]] = {
    "score": ("score", "{:.2f}".format, (0, 1)),
    "wait_share": ("wait share", figures.share, (0, 1)),
    "temperature_c": ("temperature", "{:.0f}°C".format, None),
    "sm_clock_mhz": ("clock, MHz", "{:.0f}".format, None),
    "power_w": ("power", "{:.0f} W".format, None),
}
_CHECK_TONES = {"pass": "good", "fail": "bad strong", "unknown": "dim"}
_NOTABLY_SLOWER = 1.1
_NOTABLE_SHARE = 0.05


def identity(view: RankView) -> Line:
    """A rank in one line."""
    gpu = f" GPU {view.gpu.index}" if view.gpu and view.gpu.index is not None else ""
    return [
        Span(figures.rank_name(view), "strong"),
        Span(f" on {view.host}{gpu}  "),
        figures.status(view),
        *labelled("  score", number(view.score, ".2f"), figures.score_tone(view.score)),
        *(labelled("  slowest", figures.slowest(view), "") if figures.slowest(view) else ()),
    ]


def heading(text: str) -> Line:
    return [Span(text, "accent strong")]


def overview(view: RankView, width: int) -> list[Line]:
    score = labelled("score", number(view.score, ".2f"), figures.score_tone(view.score))
    clock = f" on {view.clock.upper()} time" if view.clock and view.score is not None else ""
    silent = view.silent_seconds or 0
    facts = {
        "step": view.step,
        "in": view.section if view.state in ("hung", "waiting") else None,
        "peer group": view.group,
        "initial rank": view.initial_rank if view.initial_rank != view.rank else None,
        "pid": view.pid,
        "last heard": f"{figures.age(silent)} ago" if silent >= 3 else None,
    }
    known = [labelled(name, str(value), "") for name, value in facts.items() if value is not None]
    lines = flow([[figures.status(view)], [*score, Span(clock, "dim")], *known], width)
    return lines + (paragraph(view.why, width, "dim") if view.why else [])


def step_parts(view: RankView, width: int) -> list[Line]:
    if view.sections is None:
        return paragraph("The journal keeps a step's parts for the worst ranks only.", width, "dim")
    if not view.sections:
        return []
    names = min(
        20, max(14, *(len(part.name) + 7 * (part.kind == "wait") for part in view.sections))
    )
    bars = max(3, min(24, (width - names - 24) // 2))
    longest = max(max(part.seconds or 0, part.peer_seconds or 0) for part in view.sections) or 1

    def amount(seconds: float | None, tone: str) -> Line:
        figure = Span(f" {pad(figures.duration(seconds), 7, right=True)} ", tone)
        return [figure, bar((seconds or 0) / longest, bars, tone or "accent")[0]]

    lines = [
        [
            Span(pad("Typical step", names), "accent strong"),
            Span(pad("  this rank", bars + 9), "dim"),
            Span("  typical peer", "dim"),
        ]
    ]
    for part in view.sections:
        excess = _excess(part, longest)
        own = amount(part.seconds, "warn" if excess else "")
        gap = Span(" " * (bars - len(own[1].text)))
        peer = amount(part.peer_seconds, "dim")
        name = (
            f"{part.name} (wait)" if part.kind == "wait" and "wait" not in part.name else part.name
        )
        tail = Span(f"{' ' * (bars - len(peer[1].text))} {excess}", "warn strong")
        lines.append([Span(pad(name, names)), *own, gap, *peer, tail])
    return lines


def _excess(part: SectionView, longest: float) -> str:
    if part.kind == "wait" or not part.seconds or not part.peer_seconds:
        return ""
    ratio = part.seconds / part.peer_seconds
    if ratio < _NOTABLY_SLOWER or part.seconds - part.peer_seconds < longest * _NOTABLE_SHARE:
        return ""
    return f"{ratio:.1f}×" if ratio < 10 else f"{min(ratio, 999):.0f}×"


def plots(detail: RankDetail, width: int, height: int) -> list[Line]:
    lines = []
    for name, (title, label, scale) in PLOTS.items():
        if not (values := detail.history.get(name)):
            continue
        now = figures.UNKNOWN if values[-1] is None else label(values[-1])
        if height > 1 and (name == "score" or height > 3):
            lines += [labelled(title, now), *plot(values, width, height, label, scale)]
        else:
            figure = [Span(pad(title, 12), "dim"), Span(f"{pad(now, 6, right=True)} ")]
            lines.append([*figure, Span(sparkline(values, width - 19, scale), "accent")])
    return [heading("History, newest on the right"), *lines] if lines else []


def gpu_readings(gpu: GpuReading | None, width: int) -> list[Line]:
    if gpu is None:
        return []

    def out_of(value: float | None, most: float | None, unit: str = "") -> str:
        limit = "" if most is None else f"/{most:.0f}"
        return figures.UNKNOWN if value is None else f"{value:.0f}{limit}{unit}"

    readings = {
        "busy": figures.share(gpu.utilization),
        "temperature": out_of(gpu.temperature_c, None, "°C"),
        "clock": out_of(gpu.sm_clock_mhz, gpu.max_sm_clock_mhz, " MHz"),
        "power": out_of(gpu.power_w, gpu.power_limit_w, " W"),
        "memory": figures.gibibytes(gpu.memory_used, gpu.memory_total),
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
    items = [labelled(name, text, "warn strong") for name, text in alarms.items() if text]
    items += [labelled(name, text, "") for name, text in readings.items()]
    title = heading(f"GPU {number(gpu.index)}: {gpu.name or 'unknown model'}")
    return [title, *flow([*items, [Span(gpu.uuid, "dim")]], width)]


def checks(view: RankView, width: int) -> list[Line]:
    lines = [heading("Health checks")] if view.health else []
    for result in sorted(view.health, key=lambda result: result.status != "fail"):
        word = "FAIL" if result.status == "fail" else result.status
        text = f"{result.check}: {result.detail}" if result.detail else result.check
        lines += paragraph(text, width, lead=Span(pad(word, 8), _CHECK_TONES[result.status]))
    return lines
