"""What is wrong, with evidence, cost and advice, and what could not be judged."""

from nvres.wire.text import counted, name_ranks
from nvres.wire.views import Finding
from nvres_tui.dashboard.drawing import figures, stack
from nvres_tui.dashboard.drawing.spans import Line, Span, paragraph
from nvres_tui.dashboard.panels.panel import Panel
from nvres_tui.dashboard.situation import Situation

_STACK_LINES = 4
_RESTART = {True: " A restart should help.", False: " A restart will not help.", None: ""}


class FindingsPanel(Panel):
    def __init__(self, situation: Situation) -> None:
        super().__init__(situation, "findings")
        self.has_cursor = False
        self._chosen: Finding | None = None
        self._starts: list[int] = []
        """The line on which each finding begins."""

    def cursor_rank(self) -> int | None:
        frame = self.situation.frame
        return frame.culprits[self._index()] if frame and frame.culprits else None

    def move(self, lines: int) -> None:
        """Scroll through a finding that is longer than the panel, and only then to the next."""
        index = self._index()
        if not self.has_cursor or index + 1 >= len(self._starts):
            super().move(lines)
            return
        begins, ends = self._starts[index : index + 2]
        hidden = ends - 1 > self.top + self.size.height if lines == 1 else begins < self.top
        last = index == len(self._findings()) - 1
        if (hidden and abs(lines) == 1) or (last and lines > 0):
            super().move(lines)
        else:
            self._choose(index + lines)

    def clicked(self, x: int, y: int, twice: bool) -> None:
        if self.has_cursor and self._findings():
            self._choose(sum(start <= self.top + y for start in self._starts) - 1)
            if twice:
                self.post_message(self.Opened())

    def write(self, width: int) -> list[Line]:
        findings, index = self._findings(), self._index()
        self.set_title(counted(len(findings), "finding") if findings else "Findings")
        lines: list[Line] = []
        self._starts = []
        for n, finding in enumerate(findings):
            self._starts.append(len(lines))
            lines += [*_finding(finding, width, self.has_cursor and n == index), []]
        self._starts.append(len(lines))
        if not findings:
            lines += [[Span("  None.", "dim")], []]
        notes = self.situation.frame.job.notes if self.situation.frame else ()
        for note in notes:
            lines += paragraph(note, width, lead=Span("  not judged  ", "dim"))
        return lines if notes else lines[:-1]

    def _findings(self) -> tuple[Finding, ...]:
        return self.situation.frame.job.findings if self.situation.frame else ()

    def _index(self) -> int:
        chosen = self._chosen and (self._chosen.kind, self._chosen.ranks)
        return next((n for n, f in enumerate(self._findings()) if (f.kind, f.ranks) == chosen), 0)

    def _choose(self, index: int) -> None:
        findings = self._findings()
        index = max(0, min(index, len(findings) - 1))
        self._chosen = findings[index]
        begins, ends = self._starts[index : index + 2]
        self.top = min(begins, max(self.top, ends - self.size.height))
        self.moved()


def _finding(finding: Finding, width: int, chosen: bool) -> list[Line]:
    facts = (
        name_ranks(finding.ranks) if finding.ranks else "whole job",
        finding.section,
        None if finding.cost is None else f"costs {figures.share(finding.cost)} of step time",
    )
    heading = [
        Span("▶ " if chosen else "  ", "accent"),
        Span(finding.kind.replace("_", " ").upper(), f"{figures.finding_tone(finding)} strong"),
        Span("  " + " · ".join(filter(None, facts)), "strong"),
    ]
    lines = [heading, *paragraph(figures.sentence(finding.summary), width, lead=Span("  "))]
    for n, evidence in enumerate(finding.evidence):
        if "\n" in evidence:
            lines += [
                [Span(" " * 11), *line] for line in stack.folded(evidence, width - 11, _STACK_LINES)
            ]
        else:
            lines += paragraph(
                evidence, width, lead=Span(f"  {'' if n else 'evidence':9}· ", "dim")
            )
    said = "restart" in finding.advice.lower()
    advice = finding.advice + ("" if said else _RESTART[finding.restart_helps])
    return lines + paragraph(advice, width, lead=Span("  advice   → ", "dim"))
