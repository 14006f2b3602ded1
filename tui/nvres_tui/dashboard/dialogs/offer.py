"""The restart dialog's first half: the choices, and what each would do."""

import uuid
from typing import get_args

from nvres.wire.operator import Choice, Frame, RankDetail, RestartRequest, orders_for
from nvres.wire.text import counted, name_ranks
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.spans import Line, Span, fit, paragraph, shorten, toned
from nvres_tui.dashboard.situation import Situation

CHOICES: tuple[Choice, ...] = get_args(Choice)
_EXPLANATION_LINES = 4


class Offer:
    """It is about the job as it was when the dialog opened, and lapses if the job moves on."""

    def __init__(self, situation: Situation, frame: Frame, asked_by: str) -> None:
        self._situation, self._job = situation, frame.job
        self._initial_rank = situation.initial_rank
        self._rank: RankDetail | None = None
        self._refusals: dict[Choice, str] = {}
        self._plain = RestartRequest(
            frame.job.run, uuid.uuid4().hex, asked_by, generation=frame.job.generation
        )
        self.choice: Choice = "now"
        self.update()

    def update(self) -> None:
        frame = self._situation.frame
        if frame is None or frame.job.generation != self._job.generation:
            return
        if frame.rank and frame.rank.rank.initial_rank == self._initial_rank:
            self._rank = self._rank or frame.rank
        if frame.refusals is not None:
            self._refusals = frame.refusals

    def order(self) -> RestartRequest | None:
        """None if the choice cannot be carried out."""
        return None if self._why_not(self.choice) else self._orders()[self.choice]

    def lines(self, width: int) -> list[Line]:
        job = self._job
        facts = f"  generation {job.generation} · {counted(job.world_size, 'rank')}"
        facts += "" if job.step is None else f" · step {job.step}"
        lines = [[Span(shorten(job.job, width - len(facts)), "strong"), Span(facts)], []]
        for number, choice in enumerate(CHOICES, 1):
            chosen, off = choice == self.choice, self._why_not(choice)
            action = f"choose({number - 1})"
            line = [
                Span(f"{'▶' if chosen else ' '} {number} ", "key", action),
                Span(self._label(choice), "dim" if off else "strong" if chosen else "", action),
                Span(" (not possible)" if off else "", "dim"),
            ]
            lines.append(toned(fit(line, width), "cursor") if chosen else line)
        if why := self._why_not(self.choice):
            explanation = paragraph(f"Not possible: {why}.", width, "warn")
        else:
            explanation = paragraph(self._consequence(), width)
        explanation += [[]] * (_EXPLANATION_LINES - len(explanation))
        buttons = [
            Span(" Cancel (Enter) ", "strong inverse", "dismiss"),
            Span("   "),
            Span(" y ", "dim" if why else "key", "confirm"),
            Span("Restart ", "dim" if why else "warn strong", "confirm"),
        ]
        return [*lines, [], *explanation, buttons]

    def _orders(self) -> dict[Choice, RestartRequest]:
        view = self._rank.rank if self._rank else None
        return orders_for(self._plain, view.rank, view.host) if view else orders_for(self._plain)

    def _why_not(self, choice: Choice) -> str | None:
        now = self._situation.frame.job if self._situation.frame else self._job
        if now.generation != self._job.generation:
            return f"the job has moved on to generation {now.generation}; cancel and look again"
        if why := self._situation.why_no_orders:
            return why
        if choice not in self._orders():
            return "the cursor is on no rank that takes part"
        if choice == "without_rank" and self._job.state == "restarting":
            return "ranks may get new numbers in the restart under way; cancel and look again"
        return self._refusals.get(choice)

    def _label(self, choice: Choice) -> str:
        view = self._rank.rank if self._rank else None
        return {
            "now": "Now",
            "checkpoint": "After the next checkpoint",
            "without_rank": f"Now, without {figures.rank_name(view) if view else 'this rank'}",
            "without_host": f"Now, without host {shorten(view.host, 36) if view else '–'}",
        }[choice]

    def _consequence(self) -> str:
        everyone = name_ranks(list(range(self._job.world_size))).capitalize()
        lost = "Work that the job has not saved is lost."
        if self.choice == "checkpoint":
            return (
                f"{everyone} will train on until the next checkpoint is saved, and restart then. "
                "A job that hangs never gets that far."
            )
        if self.choice == "now" or self._rank is None:
            return f"{everyone} will be interrupted at once, and start again. {lost}"
        view = self._rank.rank
        alone = self.choice == "without_rank" and view.rank is not None
        leaving = [view.rank or 0] if alone else self._rank.host_ranks
        return (
            f"{name_ranks(leaving).capitalize()} on {view.host} will leave the job for good, and "
            f"the others restart at once. Unless spares stand in, the job shrinks to "
            f"{counted(self._job.world_size - len(leaving), 'rank')}. {lost}"
        )
