"""How the dashboard words and colours numbers, scores and the states of ranks."""

import time

from nvres.wire.views import Finding, RankView
from nvres_tui.dashboard.text import ACCENT, BAD, BAD_BOLD, DIM, FAIR, GOOD, WARN, WARN_BOLD, Styled

UNKNOWN = "–"
_SCORE_STYLES = ((0.95, GOOD), (0.85, FAIR), (0.7, WARN))
_STATE_STYLES = {
    "hung": BAD_BOLD,
    "lost": BAD,
    "unreachable": WARN,
    "waiting": FAIR,
    "starting": ACCENT,
}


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


def number(value: float | None, form: str = "") -> str:
    return UNKNOWN if value is None else format(value, form)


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


def finding_style(finding: Finding) -> str:
    return BAD if finding.kind in ("hang", "unhealthy") else WARN


def rank_name(view: RankView) -> str:
    return f"initial rank {view.initial_rank}" if view.rank is None else f"rank {view.rank}"


def slowest_section(view: RankView) -> str:
    """Empty for a rank that keeps up, whose slowest section is only noise."""
    is_behind = view.finding or score_style(view.score) not in (GOOD, DIM)
    return view.slowest_section or "" if is_behind else ""


def rank_state(view: RankView) -> Styled:
    """The rank's state, or the finding that blames it."""
    if view.state == "active" and view.finding:
        word = "slow" if view.finding == "slow_rank" else words(view.finding)
        return word.upper(), BAD_BOLD if view.finding == "unhealthy" else WARN_BOLD
    is_urgent = view.state in ("hung", "lost", "unreachable")
    return view.state.upper() if is_urgent else view.state, _STATE_STYLES.get(view.state, DIM)


def rank_health(view: RankView) -> Styled:
    if failed := [result.check for result in view.health if result.status == "fail"]:
        return f"FAIL {', '.join(failed)}", BAD_BOLD
    if view.gpu and (reasons := view.gpu.alarming_throttles):
        return ", ".join(reasons), WARN
    statuses = {result.status for result in view.health}
    if "unknown" in statuses:
        return "ok, some unknown" if "pass" in statuses else "unknown", DIM
    return ("ok", GOOD) if statuses else (UNKNOWN, DIM)
