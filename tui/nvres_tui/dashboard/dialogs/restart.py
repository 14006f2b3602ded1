"""The restart dialog. Only `y`, or a click on Restart, sends an order."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from nvres.wire.operator import Frame
from nvres_tui.dashboard.actions import TABS
from nvres_tui.dashboard.dialogs.offer import CHOICES, Offer
from nvres_tui.dashboard.dialogs.progress import Progress
from nvres_tui.dashboard.dialogs.sheet import Sheet
from nvres_tui.dashboard.feed import Feed
from nvres_tui.dashboard.situation import Situation
from nvres_tui.sources.live import operator_name


class RestartDialog(ModalScreen[str | None], inherit_bindings=False):
    """Its result is the action of the job screen whose key closed it."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "confirm", priority=True),
        Binding("enter,escape,n", "dismiss", priority=True),
        Binding("q", "leave", priority=True),
        Binding("up,k", "move(-1)", priority=True),
        Binding("down,j", "move(1)", priority=True),
        Binding("R", "again", priority=True),
        *(Binding(str(n + 1), f"number({n})", priority=True) for n in range(len(TABS))),
    ]

    def __init__(self, situation: Situation, frame: Frame, feed: Feed) -> None:
        super().__init__()
        self._situation, self._feed = situation, feed
        self._offer = Offer(situation, frame, operator_name())
        self._progress: Progress | None = None
        self._sheet = Sheet("Restart", lambda width: (self._progress or self._offer).lines(width))

    def compose(self) -> ComposeResult:
        yield self._sheet

    def follow(self) -> None:
        """The situation has changed."""
        self._offer.update()
        if self._progress:
            self._progress.update()
            if self._progress.has_been_read and self.is_active:
                self.dismiss()
        self._sheet.redraw()

    def action_leave(self) -> None:
        """Cancels the offer. Once the order is given, it quits as it does elsewhere."""
        if self._progress:
            self.app.exit()
        else:
            self.dismiss()

    def action_again(self) -> None:
        if self._progress and self._progress.is_settled:
            self.dismiss("restart")

    def action_number(self, index: int) -> None:
        """A choice of the offer. Once the order is given, a view, as it is elsewhere."""
        if self._progress:
            self.dismiss(f"show('{list(TABS)[index]}')")
        elif index < len(CHOICES):
            self.action_choose(index)

    def action_move(self, rows: int) -> None:
        self.action_choose((CHOICES.index(self._offer.choice) + rows) % len(CHOICES))

    def action_choose(self, index: int) -> None:
        self._offer.choice = CHOICES[index]
        self.follow()

    def action_confirm(self) -> None:
        if self._progress is None and (order := self._offer.order()):
            progress = self._progress = Progress(self._situation)
            self._feed.call(
                lambda source: source.restart(order), progress.failed, progress.answered
            )
            self._feed.hurry()
            self.follow()
