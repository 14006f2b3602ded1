"""The screen of one job. It joins the feed to the panels, and has a method for each action."""

from collections.abc import Callable
from typing import ClassVar

from msgspec.structs import replace
from textual import on
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.screen import Screen

from nvres.wire import limits
from nvres.wire.errors import NvresError
from nvres.wire.operator import Frame, Selection, SortKey, Wanted
from nvres.wire.text import plain
from nvres_tui.dashboard.actions import ACTIONS, TABS, View, bindings
from nvres_tui.dashboard.bars import KeyBar, PlaybackBar, TabBar
from nvres_tui.dashboard.body import WIDE, Body
from nvres_tui.dashboard.dialogs.help import HelpDialog
from nvres_tui.dashboard.dialogs.restart import RestartDialog
from nvres_tui.dashboard.feed import Feed
from nvres_tui.dashboard.filter_box import FilterBox
from nvres_tui.dashboard.header import Header
from nvres_tui.dashboard.panels.panel import Panel
from nvres_tui.dashboard.player import Player
from nvres_tui.dashboard.situation import Situation
from nvres_tui.sources.base import Playback, Source


class JobScreen(Screen[None], inherit_bindings=False):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = bindings()

    def __init__(self, source: Source, clock: Callable[[], float]) -> None:
        super().__init__()
        self.situation = situation = Situation(source.read_only, clock)
        self.feed = Feed(source, self, self._take, self._fail)
        self.body, self._header, self._filter = Body(situation), Header(situation), FilterBox()
        self._tabs, self._keys = TabBar(situation, "tabs"), KeyBar(situation, "keys")
        self._playback = PlaybackBar(situation, "playback")
        self._player = Player(self._call)
        self._came_from: View = "ranks"
        self._dialog: RestartDialog | None = None

    def compose(self) -> ComposeResult:
        yield from (self._header, self._tabs, self.body, self._filter, self._playback, self._keys)

    def on_mount(self) -> None:
        self.body.fit_panels()
        self.feed.start(self.body.wanted())
        self.set_interval(1, self._show_status)

    async def on_unmount(self) -> None:
        await self.feed.close()

    def on_resize(self) -> None:
        self._header.set_class(self.app.size.width >= WIDE, "wide")
        self.call_after_refresh(self._sync)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action != "press" or not isinstance(index := parameters[0], int):
            return True
        # A restart that is off still answers its key, with the reason.
        known = ACTIONS[index].needs == "control"
        typing = self.focused is self._filter
        return not typing and (known or ACTIONS[index].applies(self.body.view, self.situation))

    async def action_press(self, index: int, call: str) -> None:
        await self.run_action(call)
        self._sync()

    def action_show(self, view: View) -> None:
        body, initial_rank = self.body, self.situation.initial_rank
        if view == "heat":
            body.heat.point_at(None if body.ranks.cursor.pinned is None else initial_rank)
        frame = self.situation.frame
        runs = frame and frame.job.state not in ("hung", "restarting")
        body.view = self._tabs.view = self._keys.view = view
        if view == "stacks" and runs and not (self.situation.playback or self.situation.is_stale):
            self.action_stacks()
        self._sync()

    def action_next_view(self, step: int) -> None:
        tabs, view = list(TABS), self.body.view
        here = tabs.index(self._came_from if view == "rank" else view)
        self.action_show(tabs[(here + step) % len(tabs)])

    def action_move(self, lines: int) -> None:
        self.body.lead.move(lines)

    def action_page(self, pages: int) -> None:
        self.body.lead.move(pages * max(1, self.body.lead.size.height - 2))

    def action_sideways(self, tiles: int) -> None:
        self.body.heat.sideways(tiles)

    def action_scroll_detail(self, direction: int) -> None:
        self.body.event.move(direction * max(1, self.body.event.size.height // 2))

    def action_open(self) -> None:
        if self.situation.initial_rank is not None and self.body.view != "rank":
            self._came_from, self.body.rank.top = self.body.view, 0
            self.action_show("rank")

    def action_back(self) -> None:
        self.body.view = self._tabs.view = self._keys.view = self._came_from
        self._sync()

    def action_reset(self) -> None:
        if self.body.view == "ranks":
            self.body.ranks.hold(None)
            self.body.ranks.choose(Selection())
        self.action_show("ranks")

    def action_filter(self) -> None:
        self._filter.open(self.body.ranks.selection.filter)

    def action_sort(self, by: SortKey | None = None) -> None:
        self.body.ranks.sort(by)

    def action_reverse(self) -> None:
        self.body.ranks.sort(self.body.ranks.selection.sort)

    def action_problems(self) -> None:
        ranks = self.body.ranks
        ranks.choose(replace(ranks.selection, problems_only=not ranks.selection.problems_only))

    def action_pause(self) -> None:
        ranks, everything = self.body.ranks, Wanted(table=Selection(count=limits.RANKS))
        if ranks.held:
            ranks.hold(None)
        else:
            self.feed.call(lambda source: source.frame(everything).table, self._warn, ranks.hold)

    def action_regroup(self) -> None:
        self.body.heat.regroup()
        self._sync()

    def action_worst(self) -> None:
        self.body.heat.point_at(None)
        self._sync()

    def action_unfold(self) -> None:
        panel = self.body.event if self.body.view == "timeline" else self.body.lead
        panel.unfolded = not panel.unfolded
        self._sync()

    def action_stacks(self) -> None:
        initial_rank = self.situation.initial_rank if self.body.view == "rank" else None
        if initial_rank is not None:
            self.body.rank.asked_for_stack()
        else:
            self.body.stacks.asked()
        self._call(lambda source: source.want_stacks(initial_rank))
        self.feed.hurry()

    def action_restart(self) -> None:
        if why := self.situation.why_no_orders:
            self._warn(f"No restart: {why}")
        elif self.situation.frame:
            self._dialog = RestartDialog(self.situation, self.situation.frame, self.feed)
            self.app.push_screen(self._dialog, self._after_dialog)

    def action_help(self) -> None:
        self.app.push_screen(HelpDialog(self.situation))

    def action_play(self) -> None:
        self._player.play_or_pause()

    def action_speed(self, factor: float) -> None:
        self._player.change_speed(factor)

    def action_wind(self, seconds: float) -> None:
        self._player.wind(seconds)

    def action_leap(self, share: float) -> None:
        self._player.leap(share)

    def on_playback_bar_sought(self, message: PlaybackBar.Sought) -> None:
        self._call(lambda source: source.seek(message.position))

    def on_panel_opened(self) -> None:
        self.action_open()

    def on_timeline_panel_picked(self) -> None:
        self.action_show("timeline")

    def on_input_changed(self, message: FilterBox.Changed) -> None:
        ranks = self.body.ranks
        if message.value != ranks.selection.filter:
            ranks.choose(replace(ranks.selection, filter=message.value))

    @on(Panel.Moved)
    def _sync(self) -> None:
        """Bring the layout, the drawing and what is asked of the source up to date."""
        self.body.fit_panels()
        if not self._asking:
            self.situation.initial_rank = self.body.lead.cursor_rank()
        self.feed.want(replace(self.body.wanted(), refusals=self._asking))
        self.body.redraw()
        self._show_status()

    async def _after_dialog(self, call: str | None) -> None:
        if call:
            await self.run_action(call)

    @property
    def _asking(self) -> bool:
        return self._dialog is not None and self._dialog in self.app.screen_stack

    def _show_status(self) -> None:
        for part in (self._header, self._tabs, self._keys, self._playback):
            part.redraw()
        if self._dialog and self._asking:
            self._dialog.follow()

    def _take(self, frame: Frame, wanted: Wanted, playback: Playback | None) -> None:
        self.situation.take(frame, playback)
        self._playback.display = playback is not None
        self.body.take(frame, wanted)
        if self.body.view == "stacks" and self.body.stacks.should_ask:
            self.action_stacks()
        self._sync()

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, NvresError):
            raise error
        self.situation.error = str(error)
        self._show_status()

    def _call(self, work: Callable[[Source], None]) -> None:
        self.feed.call(work, self._warn)

    def _warn(self, why: object) -> None:
        self.app.clear_notifications()
        self.notify(plain(str(why)), severity="warning", timeout=8, markup=False)
