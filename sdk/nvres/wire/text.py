"""Wording that all parts share, and making a job's text safe to send and to print."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from nvres.wire.locations import Location, is_framework, is_library
from nvres.wire.views import CollectiveView, Finding, Restart

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FRAME = re.compile(r' *File "(.*)", line (\d{1,9}),? in (.*)')
"""faulthandler leaves out the second comma."""
_LIBRARY_FOLDER = re.compile(r"^.*/((site|dist)-packages|python3[^/]*)/")
_PHASE = re.compile(r"evaluate|predict|_run_evaluate|_evaluation_step|_?save_(checkpoint|model)")
_MOST_SHAPES = 3
_MOST_COLLECTIVES = 8
_RESTART_HELPS = {True: " A restart should help.", False: " A restart will not help.", None: ""}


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


def listing(items: Sequence[str], most: int = 4) -> str:
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")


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


def full_location(location: Location) -> str:
    """As in "/data/train.py:31 (main)"."""
    folder, slash, _ = location.file.rpartition("/")
    return f"{folder}{slash}{location}"


def shapes(collective: CollectiveView) -> str:
    """As in "[8, 16], [4]"."""
    shown = ", ".join(str(list(shape)) for shape in collective.sizes[:_MOST_SHAPES])
    more = len(collective.sizes) - _MOST_SHAPES
    return f"{shown} and {more:,} more" if more > 0 else shown


def collective_words(collective: CollectiveView) -> str:
    """As in "all_reduce of [68] at train.py:31 (main), waiting for rank 2"."""
    parts = (
        collective.name,
        collective.sizes and f" of {shapes(collective)}",
        collective.group not in (None, "", "default_pg") and f" in group {collective.group}",
        collective.location and f" at {collective.location}",
        collective.missing and f", waiting for {name_ranks(collective.missing)}",
    )
    return "".join(part for part in parts if part)


def finding_details(finding: Finding) -> list[str]:
    """The reason, the line, who is in which collective, and then the evidence."""
    lines = [f"Reason: {finding.reason}"] if finding.reason else []
    if finding.location:
        lines.append(f"Line: {full_location(finding.location)}")
    for each in finding.collectives[:_MOST_COLLECTIVES]:
        lines.append(f"{name_ranks(each.ranks)}: {collective_words(each)}")
    if more := finding.collectives[_MOST_COLLECTIVES:]:
        lines.append(f"and {counted(len(more), 'more collective')}")
    return [*lines, *finding.evidence]


def step_cost(finding: Finding) -> str:
    """Empty if it is unknown, or if the job takes no steps."""
    if finding.cost is None or finding.kind in ("hang", "death"):
        return ""
    return f"costs {finding.cost:.0%} of step time"


def next_step(finding: Finding) -> str:
    """The advice, and whether a restart helps unless the advice speaks of that itself."""
    if "restart" in finding.advice.lower():
        return finding.advice
    return (finding.advice + _RESTART_HELPS[finding.restart_helps]).strip()


@dataclass
class StackFrame:
    """A frame of a printed stack or traceback."""

    location: Location
    lines: list[str]
    """The line that names the frame, and then those that show its source."""
    is_foreign: bool = False
    hidden: int = 0
    """How many more frames of libraries this one stands for."""


def read_stack(text: str) -> list[StackFrame | str]:
    """The frames, and the lines between them that belong to none."""
    parts: list[StackFrame | str] = []
    for line in text.rstrip().split("\n"):
        if found := _FRAME.fullmatch(line):
            parts.append(StackFrame(Location(found[1], int(found[2]), found[3]), [line]))
        elif parts and isinstance(parts[-1], StackFrame) and line.startswith("    "):
            parts[-1].lines.append(line)
        else:
            parts.append(line)
    frames = [part for part in parts if isinstance(part, StackFrame)]
    # A program that is installed as a package has only frames that look like a library's.
    is_installed = all(is_library(frame.location.file) for frame in frames)
    for frame in frames:
        frame.is_foreign = (is_framework if is_installed else is_library)(frame.location.file)
    return parts


def folded_frames(text: str) -> list[StackFrame | str]:
    """Keeps all of the user's frames, and of each run of a library's only the innermost."""
    kept: list[StackFrame | str] = []
    runs = groupby(read_stack(text), lambda part: isinstance(part, StackFrame) and part.is_foreign)
    for is_foreign, run in runs:
        kept += _stand_ins([e for e in run if isinstance(e, StackFrame)]) if is_foreign else run
    return kept


def _stand_ins(frames: list[StackFrame]) -> list[StackFrame]:
    """Under a trainer the user's only frame is `train()`, so its phase is kept too."""
    is_phase = (n for n, frame in enumerate(frames) if _PHASE.fullmatch(frame.location.function))
    cut = next(is_phase, -1) + 1
    return [_stand_in(part) for part in (frames[:cut], frames[cut:]) if part]


def _stand_in(frames: list[StackFrame]) -> StackFrame:
    """Our own wrappers of torch's calls say less than the frame that called them."""
    telling = [frame for frame in frames if "/nvres/torch_private/" not in frame.location.file]
    is_reversed = ", in " not in frames[0].lines[0]  # faulthandler begins with the innermost.
    return replace((telling or frames)[0 if is_reversed else -1], hidden=len(frames) - 1)


def fold_stack(text: str) -> str:
    """A stack or a traceback for people, with one short line for each run of library frames."""
    lines = []
    for part in folded_frames(text):
        if isinstance(part, str):
            lines.append(part)
        elif part.is_foreign:
            path = _LIBRARY_FOLDER.sub("", part.location.file)
            more = f"{counted(part.hidden, 'library frame')}, then " if part.hidden else ""
            lines.append(f"  [{more}{path}:{part.location.line} in {part.location.function}]")
        else:
            lines += part.lines
    return "\n".join(lines)
