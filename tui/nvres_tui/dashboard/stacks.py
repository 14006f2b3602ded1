"""The view of all ranks' stacks, and how any stack or traceback is folded to what tells most."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

from msgspec.structs import replace
from textual.content import Content

from nvres.wire.operator import Frame, Wanted
from nvres.wire.text import counted, name_ranks
from nvres.wire.views import StackGroup
from nvres_tui.dashboard import text
from nvres_tui.dashboard.text import ACCENT, BAD_BOLD, BLANK, BOLD, DIM, HEADING, line, paragraph
from nvres_tui.dashboard.widgets import TextPanel

_FRAME = re.compile(r' *File "(.*)", line (\d+), in (.*)')
_LIBRARY = re.compile(r"-packages/|/lib/python|^<frozen |/nvres/\w+/")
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
        culprits = {rank for each in findings if each.kind == "hang" for rank in each.ranks}
        different = sum(group.text is not None for group in self._groups)
        old = f" from {text.age(self._age)} ago" if self._is_kept else ""
        self.set_title(f"{counted(different, 'stack')}{old} · odd one first · innermost frame last")
        if not self._groups:
            return [line((self._why_none(), DIM))]
        most_lines = max(_LEAST_LINES, (self.room.height + 1) // len(self._groups) - 2)
        lines: list[Content] = []
        for group in self._groups:
            lines += [_heading(group, culprits), *self._body(group, width, most_lines), BLANK]
        return lines[:-1]

    @property
    def _age(self) -> float:
        return self.state.clock() - self._asked_at

    @property
    def _is_kept(self) -> bool:
        return self._asked_in is not None and self._age > _KEPT_SECONDS

    def _why_none(self) -> str:
        if self.state.playback:
            return "The journal keeps stacks only while the job hangs."
        if self.state.frame and self.state.frame.job.state == "restarting":
            return "The job is restarting. Its ranks will be asked when they run again."
        return "Asking…" if self._age < _ANSWER_SECONDS else "No rank is running."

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


@lru_cache(maxsize=64)
def stack_lines(
    stack: str, width: int, whole: bool = False, most_lines: int | None = None
) -> Sequence[Content]:
    """Unless `whole`, a frame is one line, and a run of library frames shows only its innermost."""
    if whole:
        return _as_python_prints(stack, width)
    lines = []
    for in_library, run in groupby(_one_line_frames(stack, width - 2), lambda frame: frame[1]):
        frames = [frame for frame, _ in run]
        if in_library and len(frames) > 1:
            frames = [line((f"(+{len(frames) - 1}) ", DIM), frames[-1])]
        lines += frames
    if most_lines and len(lines) > most_lines:
        lines = [line(("…", DIM)), *lines[len(lines) - most_lines + 1 :]]
    return [line("  ", each) for each in lines]


def _as_python_prints(stack: str, width: int) -> list[Content]:
    """Frames of libraries are dimmed, so that the job's own stand out."""
    lines: list[Content] = []
    style = ""
    for part in stack.rstrip().split("\n"):
        body = part.lstrip(" ")
        if frame := _FRAME.fullmatch(part):
            style = DIM if _LIBRARY.search(frame[1]) else ""
        elif body == part:
            style = ""
        lines += paragraph(body, width, style, (" " * min(len(part) - len(body), width // 2), ""))
    return lines


def _one_line_frames(stack: str, width: int) -> list[tuple[Content, bool]]:
    """Returns each line, and whether it is a library's frame."""
    lines: list[tuple[Content, bool]] = []
    source_lines = None
    for part in stack.rstrip().split("\n"):
        if frame := _FRAME.fullmatch(part):
            in_library = bool(_LIBRARY.search(frame[1]))
            place = f"{frame[1].rpartition('/')[2]}:{frame[2]} ", DIM if in_library else ACCENT
            lines.append((line(place, (frame[3], DIM if in_library else BOLD)), in_library))
            source_lines = 0
        elif source_lines is not None and part.startswith("    "):
            if source_lines == 0:  # Later lines only continue the source, or point into it.
                start, in_library = lines[-1]
                lines[-1] = line(start, (f"  {part.strip()}", DIM * in_library)), in_library
            source_lines += 1
        else:
            lines += [(each, False) for each in paragraph(part, width)]
            source_lines = None
    return lines
