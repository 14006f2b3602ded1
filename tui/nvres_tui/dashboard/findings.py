"""What is wrong, with evidence and advice; what was not judged; and what a fault would cost."""

from functools import lru_cache

from textual import events
from textual.content import Content

from nvres.wire.text import counted, full_location, name_ranks, next_step, step_cost
from nvres.wire.views import Finding
from nvres_tui.dashboard import text
from nvres_tui.dashboard.stacks import collective_lines, stack_lines
from nvres_tui.dashboard.text import BLANK, BOLD, DIM, line, paragraph
from nvres_tui.dashboard.widgets import CursorList, ListPanel
from nvres_tui.output import fault_cost_line

_STACK_LINES = 4


class FindingList(ListPanel):
    def cursor_rank(self) -> int | None:
        frame = self.state.frame
        return frame.culprits[self.index] if frame and frame.culprits else None

    def action_move(self, lines: int) -> None:
        """Scrolls through a finding that does not fit, and only then moves to the next."""
        index, top = self.index, self.scroll_offset.y
        if index + 1 >= len(self.keys) and lines > 0:
            should_scroll = True  # The notes follow the last finding.
        elif lines == 1:
            should_scroll = self.starts[index + 1] - 1 > top + self.room.height
        else:
            should_scroll = not self.keys or (lines == -1 and self.starts[index] < top)
        if should_scroll:
            self.scroll_relative(y=lines, animate=False)
        else:
            self.go_to(index + lines)

    def on_click(self, event: events.Click) -> None:
        if event.chain > 1 and self.has_cursor:
            self.post_message(self.Opened())

    def redraw(self) -> None:
        job, width = self.state.frame.job if self.state.frame else None, self.room.width - 1
        findings = job.findings if job else ()
        self.set_title(counted(len(findings), "finding") if findings else "Findings")
        notes = [] if findings else [line((" None.", DIM)), BLANK]
        for note in job.notes if job else ():
            notes += paragraph(note, width, lead=(" not judged  ", DIM))
        if job and job.fault_cost:
            notes += paragraph(fault_cost_line(job.fault_cost), width, lead=(" at risk     ", DIM))
        # A finding in an old journal has no id.
        items = {each.id or n: _item(each, width) for n, each in enumerate(findings)}
        self.show(items, self.item(*notes))


@lru_cache(maxsize=256)
def _item(finding: Finding, width: int) -> Content:
    facts = (
        finding.reason and text.words(finding.reason),
        name_ranks(finding.ranks) if finding.ranks else "whole job",
        finding.section,
        step_cost(finding),
    )
    kind = f" {text.words(finding.kind).upper()}", f"{text.finding_style(finding)} bold"
    lines = [line(kind, ("  " + " · ".join(filter(None, facts)), BOLD))]
    lines += paragraph(text.sentence(finding.summary), width, lead=(" ", ""))
    if finding.location:
        lines += paragraph(full_location(finding.location), width, lead=(" line       ", DIM))
    for n, each in enumerate(collective_lines(finding, width - 10)):
        lines.append(line((f" {'' if n else 'who':9}", DIM), each))
    for n, evidence in enumerate(finding.evidence):
        if "\n" in evidence:
            frames = stack_lines(evidence, width - 10, most_lines=_STACK_LINES)
            lines += [line(" " * 10, frame) for frame in frames]
        else:
            lines += paragraph(evidence, width, lead=(f" {'' if n else 'evidence':9}· ", DIM))
    advice = paragraph(next_step(finding), width, lead=(" advice   → ", DIM))
    return CursorList.item(*lines, *advice, BLANK)
