"""The restart dialog: the choices and what each would do, then the order's progress.

Only `y`, or a click on Restart, sends an order.
"""

import uuid
from typing import ClassVar, get_args

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button

from nvres.wire.errors import NvresError
from nvres.wire.operator import Choice, Frame, RankDetail, RestartRequest, Verdict, orders_for
from nvres.wire.text import counted, name_ranks
from nvres.wire.views import ENDED_STATES, Restart, Snapshot
from nvres_tui.client import Refusal
from nvres_tui.dashboard import text
from nvres_tui.dashboard.actions import TABS
from nvres_tui.dashboard.feed import Feed, ScreenState
from nvres_tui.dashboard.text import BAD, DIM, GOOD, WARN, line, paragraph
from nvres_tui.dashboard.timeline import phase_bars, restart_duration
from nvres_tui.dashboard.widgets import CursorList, TextView
from nvres_tui.output import HOW_RESTARTED, cost_in_steps, why_restart_is_futile
from nvres_tui.sources.live import operator_name

_CHOICES: tuple[Choice, ...] = get_args(Choice)
_READING_SECONDS = 6
_WARNING_LINES = 4
_DONE, _BUSY, _FAILED = ("✓ ", GOOD), ("… ", WARN), ("▲ ", BAD)


class DialogButton(Button, can_focus=False, inherit_css=False):
    """Matching `Button`'s many default rules would noticeably delay the dialog."""


class RestartDialog(ModalScreen[str | None], inherit_bindings=False):
    """Its result is a key that closed it, for the job screen to act on."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "confirm", priority=True),
        Binding("enter,escape,n", "dismiss", priority=True),
        Binding("q", "leave", priority=True),
        Binding("up,k", "move(-1)", priority=True),
        Binding("down,j", "move(1)", priority=True),
        Binding("R", "again", priority=True),
        *(Binding(str(n), f"number({n})", priority=True) for n in range(1, len(TABS) + 1)),
    ]

    def __init__(self, state: ScreenState, frame: Frame, feed: Feed) -> None:
        super().__init__()
        self._state, self._feed = state, feed
        self._offer = offer = RestartOffer(state, frame)
        self._progress: RestartProgress | None = None
        self._top = TextView(lambda width: (self._progress or offer).lines(width))
        self._choices = CursorList()
        self._explanation = TextView(lambda width: offer.explain(self._choice, width))
        self._cancel = DialogButton("Cancel (Enter)", id="cancel", action="screen.dismiss")
        self._confirm = DialogButton(line(("y", text.HEADING), " Restart"), action="screen.confirm")

    @property
    def _choice(self) -> Choice:
        return _CHOICES[self._choices.index]

    def compose(self) -> ComposeResult:
        self.redraw()
        with VerticalScroll(classes="dialog", can_focus=False) as box:
            box.border_title = "Restart"
            yield from (self._top, self._choices, self._explanation)
            yield HorizontalGroup(self._cancel, self._confirm)

    @on(CursorList.Moved)
    def redraw(self) -> None:
        if self._progress:
            self._progress.update()
            if self._progress.has_been_read and self.is_active:
                self.dismiss()
        else:
            self._offer.update()
            self._choices.show({choice: self._offer.item(choice) for choice in _CHOICES})
            self._explanation.redraw()
            self._confirm.disabled = self._offer.order(self._choice) is None
        self._top.redraw()

    def action_move(self, rows: int) -> None:
        self._choices.go_to((self._choices.index + rows) % len(_CHOICES))
        self.redraw()

    def action_number(self, number: int) -> None:
        """A number picks a choice. Once the order is given, it shows a view, as elsewhere."""
        if self._progress:
            self.dismiss(str(number))
        elif number <= len(_CHOICES):
            self.action_move(number - 1 - self._choices.index)

    def action_leave(self) -> None:
        """`q` cancels the offer. Once the order is given, it quits as it does elsewhere."""
        self.dismiss("q" if self._progress else None)

    def action_again(self) -> None:
        if self._progress and self._progress.is_settled:
            self.dismiss("R")

    def action_confirm(self) -> None:
        if self._progress is None and (order := self._offer.order(self._choice)):
            progress = self._progress = RestartProgress(self._state)
            self._feed.call(lambda source: source.restart(order), progress.answer, progress.fail)
            self._feed.hurry()
            self._choices.display = self._explanation.display = self._confirm.display = False
            self._cancel.label = "Close (Enter)"
            self.redraw()


class RestartOffer:
    """It is about the job as it was when the dialog opened, and lapses if the job moves on."""

    def __init__(self, state: ScreenState, frame: Frame) -> None:
        self._state, self._job = state, frame.job
        self._initial_rank = state.selected_rank
        self._rank: RankDetail | None = None
        self._refusals: dict[Choice, str] = {}
        self._request = RestartRequest(
            frame.job.run, uuid.uuid4().hex, operator_name(), generation=frame.job.generation
        )

    def update(self) -> None:
        frame = self._state.frame
        if frame is None or frame.job.generation != self._job.generation:
            return
        if frame.rank and frame.rank.rank.initial_rank == self._initial_rank:
            self._rank = self._rank or frame.rank
        if frame.refusals is not None:
            self._refusals = frame.refusals

    def order(self, choice: Choice) -> RestartRequest | None:
        """None if the choice cannot be carried out."""
        return None if self._why_not(choice) else self._orders()[choice]

    def lines(self, width: int) -> list[Content]:
        job = self._job
        facts = f"  generation {job.generation} · {counted(job.world_size, 'rank')}"
        facts += "" if job.step is None else f" · step {job.step}"
        lines = [line((text.shorten(job.job, width - len(facts)), text.BOLD), facts)]
        if warning := why_restart_is_futile(job):
            lines += paragraph(warning, width, WARN, ("▲ ", WARN))[:_WARNING_LINES]
        return lines

    def item(self, choice: Choice) -> Content:
        view = self._rank.rank if self._rank else None
        label = {
            "now": "Now",
            "checkpoint": "After the next checkpoint",
            "without_rank": f"Now, without {text.rank_name(view) if view else 'this rank'}",
            "without_host": f"Now, without host {text.shorten(view.host, 36) if view else '–'}",
        }[choice]
        number = f" {_CHOICES.index(choice) + 1} ", text.HEADING
        is_off = self._why_not(choice)
        return CursorList.item(line(number, (f"{label} (not possible)", DIM) if is_off else label))

    def explain(self, choice: Choice, width: int) -> list[Content]:
        """At least three lines, so that the dialog keeps its size from one choice to the next."""
        if why := self._why_not(choice):
            lines = paragraph(f"Not possible: {why}.", width, WARN)
        else:
            lines = paragraph(self._consequence(choice), width)
        return [*lines, *[text.BLANK] * (3 - len(lines))]

    def _orders(self) -> dict[Choice, RestartRequest]:
        if self._rank is None:
            return orders_for(self._request)
        return orders_for(self._request, self._rank.rank.rank, self._rank.rank.host)

    def _why_not(self, choice: Choice) -> str | None:
        now = self._state.frame.job if self._state.frame else self._job
        if now.generation != self._job.generation:
            return f"the job has moved on to generation {now.generation}; cancel and look again"
        if why := self._state.why_no_restart:
            return why
        if choice not in self._orders():
            return "the cursor is on no rank that takes part"
        if choice == "without_rank" and self._job.state == "restarting":
            return "ranks may get new numbers in the restart under way; cancel and look again"
        return self._refusals.get(choice)

    def _consequence(self, choice: Choice) -> str:
        everyone = _everyone(self._job.world_size)
        lost = "Work that the job has not saved is lost."
        if choice == "checkpoint":
            return (
                f"{everyone} will train on until the next checkpoint is saved, and restart then. "
                "A job that hangs never gets that far."
            )
        if choice == "now" or self._rank is None:
            return f"{everyone} will be interrupted at once, and start again. {lost}"
        view = self._rank.rank
        leaving = [view.rank or 0] if choice == "without_rank" else self._rank.host_ranks
        return (
            f"{name_ranks(leaving).capitalize()} on {view.host} will leave the job for good, and "
            f"the others restart at once. Unless spares stand in, the job shrinks to "
            f"{counted(self._job.world_size - len(leaving), 'rank')}. {lost}"
        )


class RestartProgress:
    """Follows one order, from the collector's verdict until training goes on."""

    def __init__(self, state: ScreenState) -> None:
        self._state = state
        self._verdict: Verdict | None = None
        self._failure: str | None = None
        self._frame_before_verdict: Frame | None = None
        self._job: Snapshot | None = None
        """The last snapshot that is about this order. A later restart is not its outcome."""
        self._training_since: float | None = None

    @property
    def has_been_read(self) -> bool:
        """Whether all went well, and the dialog has said so for long enough."""
        since = self._training_since
        return since is not None and self._state.clock() - since > _READING_SECONDS

    @property
    def is_settled(self) -> bool:
        return bool(self._failure or (self._restart and self._restart.state != "restarting"))

    @property
    def _restart(self) -> Restart | None:
        if self._job is None or (verdict := self._verdict) is None:
            return None
        return next((r for r in self._job.restarts if r.generation >= verdict.generation), None)

    def answer(self, verdict: Verdict) -> None:
        self._verdict, self._frame_before_verdict = verdict, self._state.frame
        if verdict.verdict == "refused":
            self._failure = f"Refused: {verdict.reason}. The job was left alone."

    def fail(self, error: NvresError) -> None:
        if isinstance(error, Refusal):
            self._failure = f"Refused: {error}. The job was left alone."
        else:
            self._failure = f"{error}. The order may have arrived all the same; see the timeline."

    def update(self) -> None:
        frame = self._state.frame
        if not (frame and self._verdict) or frame is self._frame_before_verdict or self._failure:
            return
        job, known = self._job, self._restart
        is_complete = job and known and known.state == "done" and not job.steps_lost_is_pending
        if not (job and known and is_complete and frame.job.generation > known.generation):
            job = self._job = frame.job
        if (restart := self._restart) and self._training_since is None:
            is_over = restart.phases.first_step is not None or job is not frame.job
            # News of lost steps stays until the operator closes it.
            if is_over and not (restart.steps_lost or job.steps_lost_is_pending):
                self._training_since = self._state.clock()

    def lines(self, width: int) -> list[Content]:
        if self._failure:
            return [*paragraph(self._failure, width, BAD, _FAILED)]
        if (verdict := self._verdict) is None:
            return [line(_BUSY, "Sending the order")]
        lines = [*paragraph(f"{verdict.verdict.capitalize()}: {verdict.reason}", width, "", _DONE)]
        if self._job:
            lines += _outcome(self._job, self._restart, width)
        if self._state.is_stale and not self._state.is_over:
            lines.append(line(_BUSY, ("The collector does not answer.", WARN)))
        return lines


def _outcome(job: Snapshot, restart: Restart | None, width: int) -> list[Content]:
    if restart and restart.state == "done":
        return _finished(job, restart, width)
    if job.state in ENDED_STATES:
        ended = f"The job {job.state} before it ran again. {job.outcome or ''}"
        return [*paragraph(ended, width, BAD, _FAILED)]
    if restart:
        busy = f"Restarting for {text.age(job.time - restart.time)}"
        return [line(_BUSY, busy), *phase_bars(restart.phases, width)]
    if job.pending_restart:
        waits = "Waiting for the checkpoint. The order stands if you close this."
        return [*paragraph(waits, width, "", _BUSY)]
    dropped = "The job went on without the restart; the timeline says why."
    return [*paragraph(dropped, width, BAD, _FAILED)]


def _finished(job: Snapshot, restart: Restart, width: int) -> list[Content]:
    how, ranks = HOW_RESTARTED[restart.how], counted(job.world_size, "rank")
    restarted = f"Restarted {how}: generation {restart.generation}, {ranks}."
    lines = [*paragraph(restarted, width, f"{GOOD} bold", _DONE)]
    lines.append(line(f"  {restart_duration(restart)}"))
    cost = cost_in_steps(restart, is_numbered=job.steps_lost is not None)
    if job.steps_lost_is_pending:
        lines.append(line(_BUSY, "Waiting to hear which step it goes on from"))
    elif restart.steps_lost is None:
        lines += paragraph(cost, width, DIM, ("  ", ""))
    else:
        lines += paragraph(cost, width, *((BAD, _FAILED) if restart.steps_lost else ("", _DONE)))
    if restart.phases.first_step is None:
        lines.append(line(_BUSY, "No step has finished yet"))
    else:
        lines.append(line(_DONE, f"Training again, at step {text.number(job.step)}"))
    return [*lines, text.BLANK, *phase_bars(restart.phases, width)]


def _everyone(world_size: int) -> str:
    last = world_size - 1
    return f"Ranks 0-{last}" if last > 0 else name_ranks([0] * world_size).capitalize()
