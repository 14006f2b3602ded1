"""The hang view: identical stacks grouped, with the odd one first."""

import math

from msgspec.structs import replace

from nvres.wire.operator import Frame, Wanted
from nvres.wire.text import counted, name_ranks
from nvres.wire.views import StackGroup
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.spans import Line, Span, paragraph
from nvres_tui.dashboard.panels.panel import Panel
from nvres_tui.dashboard.situation import Situation

_LEAST_LINES = 4
_ANSWER_SECONDS = 3
_KEPT_SECONDS = 8
"""The collector soon forgets the stack of a rank that moves, so the panel keeps what came."""


class StacksPanel(Panel):
    def __init__(self, situation: Situation) -> None:
        super().__init__(situation, "stacks")
        self._groups: tuple[StackGroup, ...] = ()
        self._asked_at: float | None = None
        self._asked_in: int | None = None
        """A generation. Stacks from before a restart, or from a hang that is over, are void."""

    @property
    def should_ask(self) -> bool:
        situation = self.situation
        if situation.frame is None or situation.playback or situation.is_stale:
            return False
        job = situation.frame.job
        return job.state == "running" and job.generation != self._asked_in

    def asked(self) -> None:
        frame = self.situation.frame
        self._asked_at = self.situation.clock()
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
        """The rank that hangs, for the restart dialog to offer to leave out."""
        frame = self.situation.frame
        hung = frame.culprits[0] if frame and frame.culprits and frame.job.state == "hung" else None
        return super().cursor_rank() if hung is None else hung

    def write(self, width: int) -> list[Line]:
        findings = self.situation.frame.job.findings if self.situation.frame else ()
        culprits = {rank for each in findings if each.kind == "hang" for rank in each.ranks}
        different = sum(group.text is not None for group in self._groups)
        old = f" from {figures.age(self._age)} ago" if self._is_kept else ""
        self.set_title(f"{counted(different, 'stack')}{old} · odd one first · innermost frame last")
        if not self._groups:
            return [[Span(self._why_none(), "dim")]]
        room = max(_LEAST_LINES, (self.size.height + 1) // len(self._groups) - 2)
        lines: list[Line] = []
        for group in self._groups:
            lines += [_heading(group, culprits), *self._body(group, width, room), []]
        return lines[:-1]

    @property
    def _age(self) -> float:
        return math.inf if self._asked_at is None else self.situation.clock() - self._asked_at

    @property
    def _is_kept(self) -> bool:
        return self._asked_in is not None and self._age > _KEPT_SECONDS

    def _why_none(self) -> str:
        frame = self.situation.frame
        if self.situation.playback:
            return "The journal keeps stacks only while the job hangs."
        if frame and frame.job.state == "restarting":
            return "The job is restarting. Its ranks will be asked when they run again."
        return "Asking…" if self._age < _ANSWER_SECONDS else "No rank is running."

    def _body(self, group: StackGroup, width: int, room: int) -> list[Line]:
        if group.text is None:
            asking = self._age < _ANSWER_SECONDS
            why = "No answer. A rank that is stopped, cut off or holds the GIL cannot give one."
            return paragraph("Asking…" if asking else why, width, "dim", Span("  "))
        return self.stack_lines(group.text, width, room)


def _heading(group: StackGroup, culprits: set[int]) -> Line:
    names = name_ranks(group.ranks).capitalize()
    amount = f"  ({len(group.ranks):,} ranks)" if len(group.ranks) > 1 else ""
    if culprits.intersection(group.ranks):
        return [Span(f"▲ {names}  HUNG", "bad strong"), Span(amount, "dim")]
    return [Span(f"{names}{'  waiting' if culprits else ''}", "accent strong"), Span(amount, "dim")]
