"""Wording that all parts share, and making a job's text safe to send and to print."""

import math
import re

from nvres.wire.views import Restart

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def clip(text: str, limit: int) -> str:
    """Make text encodable and at most `limit` characters long, keeping both its ends."""
    text = text.encode(errors="replace").decode()
    if len(text) <= limit:
        return text
    head = (limit - 3) // 2
    return f"{text[:head]}...{text[head + 3 - limit :]}"


def plain_lines(text: str) -> str:
    """Text that is safe on a terminal: no control character but the newline."""
    return _CONTROLS.sub("?", text.replace("\t", " "))


def plain(text: str) -> str:
    """One line that is safe on a terminal."""
    return plain_lines(text).replace("\n", " ")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_ranks(ranks: "tuple[int, ...] | list[int] | set[int]", most_runs: int = 6) -> str:
    """As in "rank 2" or "ranks 0-3, 7"."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    if not runs:
        return "no rank"
    words = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:most_runs])
    if rest := sum(b - a + 1 for a, b in runs[most_runs:]):
        words += f" and {rest} more"
    return f"rank {words}" if words.isdigit() else f"ranks {words}"


def what_was_lost(restart: Restart) -> str:
    """As in "went back to the checkpoint of step 10, and lost 7 steps: the reason"."""
    step, lost = restart.resumed_step, restart.steps_lost
    if step is None:
        return "lost no steps" if lost == 0 else "may have lost steps"
    place = f"{'the checkpoint of ' * (restart.resumed_from == 'checkpoint')}step {step}"
    if lost is None:
        return f"went on from {place}, and may have lost steps"
    if lost == 0:
        return f"went on from step {step}, and lost no steps"
    count = f"{'at least ' * restart.steps_lost_is_lower_bound}{counted(lost, 'step')}"
    return f"went back to {place}, and lost {count}: {restart.why_lost}"


def size(count: float) -> str:
    """As in "250 MB"."""
    for unit, power in (("TB", 12), ("GB", 9), ("MB", 6), ("kB", 3)):
        if count >= 0.9995 * 10**power:
            return f"{count / 10**power:.3g} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    if 0 < seconds < 0.0009995:
        return f"{seconds * 1e6:.3g} µs"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 99.5 or not math.isfinite(seconds):
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s"
