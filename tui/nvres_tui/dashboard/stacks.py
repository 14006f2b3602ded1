"""The view of a hang and of all ranks' stacks, and how any stack or traceback is drawn."""

import math
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace
from textual.content import Content

from nvres.wire.operator import Frame, Wanted
from nvres.wire.text import (
    StackFrame,
    collective_words,
    counted,
    folded_frames,
    name_ranks,
    next_step,
    read_stack,
)
from nvres.wire.views import Finding, StackGroup
from nvres_tui.dashboard import text
from nvres_tui.dashboard.header import fits_headline
from nvres_tui.dashboard.text import ACCENT, BAD_BOLD, BLANK, BOLD, DIM, HEADING, line, paragraph
from nvres_tui.dashboard.widgets import TextPanel

_MOST_COLLECTIVES = 8
_LEAST_LINES = 4
_ANSWER_SECONDS = 3
_KEPT_SECONDS = 8
"""The collector soon forgets the stack of a rank that moves, so the panel then keeps its own."""


class StacksPanel(TextPanel):
    """Identical stacks are grouped, with the odd one first."""

    _groups: tuple[StackGroup, ...] = ()
    _asked_at = -math.inf
    _asked_in: int | None = None
    """The generation in which the running job was asked. A restart or a hang voids its answers."""

    @property
    def should_ask(self) -> bool:
        state = self.state
        if state.frame is None or state.playback or state.is_stale:
            return False
        return state.frame.job.state == "running" and state.frame.job.generation != self._asked_in

    def expect_stacks(self) -> None:
        frame = self.state.frame
        self._asked_at = self.state.clock()
        self._asked_in = frame.job.generation if frame and frame.job.state == "running" else None

    def add_wants(self, wanted: Wanted) -> Wanted:
        return replace(wanted, stacks=True)

    def take(self, frame: Frame, wanted: Wanted) -> None:
        if frame.job.state != "running":
            self._asked_in = None
        if frame.job.state == "restarting" or self.should_ask:
            self._groups = ()
        elif frame.stacks is not None and not self._is_kept:
            self._groups = frame.stacks

    def cursor_rank(self) -> int | None:
        """The rank that hangs, so that the restart dialog offers to leave it out."""
        frame = self.state.frame
        hung = frame.culprits[0] if frame and frame.culprits and frame.job.state == "hung" else None
        return super().cursor_rank() if hung is None else hung

    def write(self, width: int) -> list[Content]:
        findings = self.state.frame.job.findings if self.state.frame else ()
        hangs = [each for each in findings if each.kind == "hang"]
        culprits = {rank for hang in hangs for rank in hang.ranks}
        lines = self._hang_lines(hangs[0], width) if hangs else []
        different = sum(group.text is not None for group in self._groups)
        old = f" from {text.age(self._age)} ago" if self._is_kept else ""
        self.set_title(f"{counted(different, 'stack')}{old} · odd one first · innermost frame last")
        if not self._groups:
            return [*lines, line((self._why_none(), DIM))]
        room = self.room.height - len(lines)
        most_lines = max(_LEAST_LINES, (room + 1) // len(self._groups) - 2)
        for group in self._groups:
            lines += [_heading(group, culprits), *self._body(group, width, most_lines), BLANK]
        return lines[:-1]

    @property
    def _age(self) -> float:
        return self.state.clock() - self._asked_at

    @property
    def _is_kept(self) -> bool:
        return self._asked_in is not None and self._age > _KEPT_SECONDS

    def _hang_lines(self, hang: Finding, width: int) -> list[Content]:
        summary = text.sentence(hang.summary)
        is_in_header = fits_headline(summary, self.app.size.width) and not self.state.is_stale
        return [
            *(() if is_in_header else paragraph(summary, width, BOLD)),
            *collective_lines(hang, width),
            *paragraph(next_step(hang), width, lead=("→ ", DIM)),
            BLANK,
        ]

    def _why_none(self) -> str:
        if self.state.playback:
            return "The journal keeps stacks only while the job hangs."
        state = self.state.frame.job.state if self.state.frame else None
        if state == "restarting":
            return "The job is restarting. Its ranks will be asked when they run again."
        is_asking = state == "hung" or self._age < _ANSWER_SECONDS
        return "Asking…" if is_asking else "No rank is running."

    def _body(self, group: StackGroup, width: int, most_lines: int) -> Sequence[Content]:
        if group.text is not None:
            return stack_lines(group.text, width, self.is_unfolded, most_lines)
        why = "No answer. A rank that is stopped, cut off or holds the GIL cannot give one."
        return paragraph("Asking…" if self._age < _ANSWER_SECONDS else why, width, DIM, ("  ", ""))


def _heading(group: StackGroup, culprits: set[int]) -> Content:
    names = name_ranks(group.ranks).capitalize()
    amount = f"  ({len(group.ranks):,} ranks)" if len(group.ranks) > 1 else ""
    if culprits.intersection(group.ranks):
        return line((f"▲ {names}  HUNG", BAD_BOLD), (amount, DIM))
    return line((f"{names}{'  waiting' if culprits else ''}", HEADING), (amount, DIM))


def collective_lines(finding: Finding, width: int) -> list[Content]:
    """Who is in which collective, with the culprits marked."""
    shown, culprits = finding.collectives[:_MOST_COLLECTIVES], set(finding.ranks)
    names = [name_ranks(each.ranks, most_runs=3).capitalize() for each in shown]
    room = min(max(map(len, names), default=0), width // 2)
    lines: list[Content] = []
    for name, each in zip(names, shown, strict=True):
        mark, style = ("▲", BAD_BOLD) if culprits.issuperset(each.ranks) else (" ", HEADING)
        lead = f"{mark} {text.pad(name, room)}  ", style
        lines += paragraph(collective_words(each), width, lead=lead)
    if more := finding.collectives[_MOST_COLLECTIVES:]:
        lines.append(line((f"  `nvres explain --json` has {len(more):,} more", DIM)))
    return lines


@lru_cache(maxsize=64)
def stack_lines(
    stack: str, width: int, whole: bool = False, most_lines: int | None = None
) -> Sequence[Content]:
    """Unless `whole`, a frame is one line, and a run of library frames shows only its innermost."""
    if whole:
        return _as_python_prints(stack, width)
    lines: list[Content] = []
    for part in folded_frames(stack):
        lines += paragraph(part, width - 2) if isinstance(part, str) else [_one_line(part)]
    if most_lines and len(lines) > most_lines:
        lines = [line(("…", DIM)), *lines[len(lines) - most_lines + 1 :]]
    return [line("  ", each) for each in lines]


def _as_python_prints(stack: str, width: int) -> list[Content]:
    """Frames of libraries are dimmed, so that the job's own stand out."""
    lines: list[Content] = []
    for part in read_stack(stack):
        style, printed = (
            ("", [part]) if isinstance(part, str) else (DIM * part.is_foreign, part.lines)
        )
        for each in printed:
            body = each.lstrip(" ")
            lines += paragraph(
                body, width, style, (" " * min(len(each) - len(body), width // 2), "")
            )
    return lines


def _one_line(frame: StackFrame) -> Content:
    """Only the first line of its source is shown. Later ones continue it, or point into it."""
    where, is_dim = frame.location, frame.is_foreign
    return line(
        (f"(+{frame.hidden}) " if frame.hidden else "", DIM),
        (f"{where.file.rpartition('/')[2]}:{where.line} ", DIM if is_dim else ACCENT),
        (where.function, DIM if is_dim else BOLD),
        *((f"  {source.strip()}", DIM * is_dim) for source in frame.lines[1:2]),
    )
