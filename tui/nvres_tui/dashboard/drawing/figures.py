"""Numbers and states in words."""

import time

from nvres.wire.views import Finding, RankView
from nvres_tui.dashboard.drawing.spans import Span

UNKNOWN = "–"
_SCORE_TONES = ((0.95, "good"), (0.85, "fair"), (0.7, "warn"))
_STATE_TONES = {"hung": "bad strong", "lost": "bad", "unreachable": "warn", "waiting": "fair"}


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


def date_and_time(epoch: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(epoch))


def number(value: float | None, form: str = "") -> str:
    return UNKNOWN if value is None else format(value, form)


def share(value: float | None) -> str:
    return number(value, ".0%")


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def gibibytes(used: int | None, total: int | None) -> str:
    if used is None:
        return UNKNOWN
    return f"{used / 2**30:.0f}G" if total is None else f"{used / 2**30:.0f}/{total / 2**30:.0f}G"


def score_tone(score: float | None) -> str:
    if score is None:
        return "dim"
    return next((tone for least, tone in _SCORE_TONES if round(score, 2) >= least), "bad")


def finding_tone(finding: Finding) -> str:
    return "bad" if finding.kind in ("hang", "unhealthy") else "warn"


def rank_name(view: RankView) -> str:
    return f"initial rank {view.initial_rank}" if view.rank is None else f"rank {view.rank}"


def slowest(view: RankView) -> str:
    """For a rank that keeps up, its slowest section is only noise."""
    behind = view.finding or score_tone(view.score) not in ("good", "dim")
    return view.slowest_section or "" if behind else ""


def status(view: RankView) -> Span:
    """Its state, or what it is blamed for."""
    if view.state == "active" and view.finding:
        word = "slow" if view.finding == "slow_rank" else view.finding.replace("_", " ")
        return Span(word.upper(), "bad strong" if view.finding == "unhealthy" else "warn strong")
    urgent = view.state in ("hung", "lost", "unreachable")
    return Span(view.state.upper() if urgent else view.state, _STATE_TONES.get(view.state, "dim"))


def health(view: RankView) -> Span:
    if failed := [result.check for result in view.health if result.status == "fail"]:
        return Span(f"FAIL {', '.join(failed)}", "bad strong")
    if view.gpu and (reasons := view.gpu.alarming_throttles):
        return Span(", ".join(reasons), "warn")
    statuses = {result.status for result in view.health}
    if "unknown" in statuses:
        return Span("ok, some unknown" if "pass" in statuses else "unknown", "dim")
    return Span("ok", "good") if statuses else Span(UNKNOWN, "dim")
