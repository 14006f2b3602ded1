"""The screen of one job. It arranges the views, and joins them to the feed and to the keys."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import ClassVar, cast

from msgspec.structs import replace
from textual import on
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Input, TabbedContent, TabPane

from nvres.wire.errors import NvresError
from nvres.wire.operator import Frame, Selection, Wanted
from nvres.wire.text import plain
from nvres_tui.dashboard.actions import (
    ACTIONS,
    TABS,
    HelpDialog,
    KeyFooter,
    View,
    bindings,
    perform,
)
from nvres_tui.dashboard.feed import Feed, ScreenState
from nvres_tui.dashboard.findings import FindingList
from nvres_tui.dashboard.header import WIDE, JobHeader
from nvres_tui.dashboard.heat_map import HeatMapPanel
from nvres_tui.dashboard.logs import LogsPanel
from nvres_tui.dashboard.profile import ProfileDialog
from nvres_tui.dashboard.rank_detail import RankPanel
from nvres_tui.dashboard.rank_table import FilterInput, RankTable
from nvres_tui.dashboard.replay_bar import ReplayBar
from nvres_tui.dashboard.restart import RestartDialog
from nvres_tui.dashboard.stacks import StacksPanel
from nvres_tui.dashboard.text import HEADING, line
from nvres_tui.dashboard.timeline import EventList, EventPanel
from nvres_tui.dashboard.widgets import Panel
from nvres_tui.sources import Playback, Source

_TALL = 26
_ROWS_SECONDS = 0.1
_LEAST_TIMELINE_LINES = 4
_MOST_RANKS_BESIDE_DETAIL = 2_048
"""A heat map of more ranks than this needs the whole width."""


class JobScreen(Screen[None], inherit_bindings=False):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [*bindings()]

    def __init__(self, source: Source, clock: Callable[[], float]) -> None:
        super().__init__()
        self.state = state = ScreenState(source.read_only, clock)
        self.view: View = "ranks"
        self._last_tab: View = "ranks"
        self._feed, self._live = Feed(source, self, self._warn), source.live
        self._header, self._tabs, self._filter = JobHeader(state), TabbedContent(), FilterInput()
        self._replay, self._footer = ReplayBar(state, self._feed), KeyFooter()
        self._table, self._heat = RankTable(state), HeatMapPanel(state)
        self._stacks, self._rank = StacksPanel(state), RankPanel(state)
        self._timeline, self._event = EventList(state), EventPanel(state)
        self._logs = LogsPanel(state, source)
        self._panels: dict[View, Panel] = {
            "ranks": self._table,
            "heat": self._heat,
            "findings": FindingList(state),
            "stacks": self._stacks,
            "timeline": self._timeline,
            "logs": self._logs,
            "rank": self._rank,
        }
        # These three fill the room that a view leaves.
        self._findings_below = FindingList(state, has_cursor=False)
        self._events_below = EventList(state, has_cursor=False)
        self._rank_beside = RankPanel(state, id="beside")
        self._shown: list[Panel] = []
        self._no_painting: ExitStack | None = None
        self._footer_actions: list[bool] = []

    def compose(self) -> ComposeResult:
        extras: dict[View, list[Panel]] = {
            "ranks": [self._findings_below, self._events_below],
            "timeline": [self._event],
        }
        yield self._header
        with Horizontal(id="body"):
            with self._tabs:
                for view, panel in self._panels.items():
                    yield TabPane(self._tab_label(view), panel, *extras.get(view, ()), id=view)
            yield self._rank_beside
        yield from (self._filter, self._replay, self._footer)

    def on_mount(self) -> None:
        self._tab_of = {view: self._tabs.get_tab(view) for view in self._panels}
        self._tab_of["rank"].add_class("only-while-active")
        self._update()
        self.run_worker(self._feed.run(self._on_frame, self._on_error))
        self.set_interval(1, self._update_status)

    async def on_unmount(self) -> None:
        self._paint_again()
        await self._feed.close()

    def on_resize(self) -> None:
        self.query_one("#timeline").set_class(self.app.size.width >= WIDE, "wide")
        self.refresh_bindings()
        self.call_after_refresh(self._update)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action != "perform":
            return True
        is_typing = self.focused is self._filter
        return not is_typing and ACTIONS[cast(int, parameters[0])].applies(self.view, self.state)

    async def action_perform(self, index: int, call: str) -> None:
        """Every key and palette command comes through here, once `check_action` has allowed it."""
        panel = self._panels[self.view]
        namespaces = {
            "panel": panel,
            "detail": self._event if self.view == "timeline" else panel,
            "table": self._table,
            "heat": self._heat,
            "replay": self._replay,
        }
        await self.run_action(call, namespaces)
        self._wait_for_rows()
        self._update()

    def action_show(self, view: View) -> None:
        state = self.state
        if view == "heat":
            self._heat.action_select(state.selected_rank if self._table.is_pinned else None)
        self._switch_to(view)
        is_stepping = state.frame and state.frame.job.state not in ("hung", "restarting")
        if view == "stacks" and is_stepping and not (state.playback or state.is_stale):
            self.action_ask_for_stacks()

    def action_next_view(self, step: int) -> None:
        tabs = list(TABS)
        self.action_show(tabs[(tabs.index(self._last_tab) + step) % len(tabs)])

    def action_open(self) -> None:
        if self.state.selected_rank is not None:
            self._rank.scroll_home(animate=False)
            self._switch_to("rank")

    def action_back(self) -> None:
        self._switch_to(self._last_tab)

    def action_reset(self) -> None:
        if self.view == "ranks":
            self._table.hold(None)
            self._table.select(Selection())
        self._switch_to("ranks")

    def action_filter(self) -> None:
        self._filter.open(self._table.selection.filter)

    def action_hold(self) -> None:
        if self._table.held:
            self._table.hold(None)
        else:
            wanted = Wanted(table=self._table.rows_to_hold())
            self._feed.call(lambda source: source.frame(wanted).table, self._table.hold)

    def action_ask_for_stacks(self) -> None:
        initial_rank = self.state.selected_rank if self.view == "rank" else None
        (self._stacks if initial_rank is None else self._rank).expect_stacks()
        self._feed.call(lambda source: source.want_stacks(initial_rank))
        self._feed.hurry()

    async def action_restart(self) -> None:
        if frame := self.state.frame:
            dialog = RestartDialog(self.state, frame, self._feed)
            await self.app.push_screen(dialog, self._pass_on)

    def action_explain_no_restart(self) -> None:
        self._warn(f"No restart: {self.state.why_no_restart}")

    async def action_profile(self) -> None:
        if self._live:
            await self.app.push_screen(ProfileDialog(self._live))

    def action_explain_no_profile(self) -> None:
        self._warn(f"No profile: {self.state.read_only}")

    def action_help(self) -> None:
        self.app.push_screen(HelpDialog(self.state))

    async def action_palette(self) -> None:
        commands = [
            (name, partial(self.run_action, perform(index, call)))
            for index, action in enumerate(ACTIONS)
            if action.applies(self.view, self.state)
            for name, call in action.commands
        ]
        await self.app.search_commands(commands)

    def on_tabbed_content_tab_activated(self) -> None:
        if self._tabs.active != self.view:
            self.action_show(cast(View, self._tabs.active))
            self._update()

    def on_panel_opened(self) -> None:
        self._update()
        self.action_open()
        self._update()

    def on_event_list_clicked(self, message: EventList.Clicked) -> None:
        self._timeline.pinned = message.number
        self._switch_to("timeline")

    def on_input_changed(self, message: Input.Changed) -> None:
        if message.value != self._table.selection.filter:
            self._table.select(replace(self._table.selection, filter=message.value))
            self._wait_for_rows()
            self._update()

    def _on_frame(self, frame: Frame, wanted: Wanted, playback: Playback | None) -> None:
        self.state.take(frame, playback)
        for panel in self._fed_panels():
            panel.take(frame, wanted)
        if not self._table.awaits_rows:
            self._paint_again()
        if self.view == "stacks" and self._stacks.should_ask:
            self.action_ask_for_stacks()
        self._update()

    def _wait_for_rows(self) -> None:
        """To paint the old rows first would take longer than the new ones take to come."""
        is_shown = self.view == "ranks" and self.is_current and not self.state.is_stale
        if not (is_shown and self._table.awaits_rows):
            self._paint_again()
        elif self._no_painting is None:
            self._no_painting = ExitStack()
            self._no_painting.enter_context(self.app.batch_update())
            self._no_painting.callback(self.set_timer(_ROWS_SECONDS, self._paint_again).stop)

    def _paint_again(self) -> None:
        if self._no_painting:
            self._no_painting.close()
            self._no_painting = None

    def _fed_panels(self) -> list[Panel]:
        """A job's collector exits soon after the job, so hidden views get their last data too."""
        hidden = (self._table, self._heat, self._timeline) if self.state.is_over else ()
        return [*self._shown, *(panel for panel in hidden if panel not in self._shown)]

    def _on_error(self, error: NvresError) -> None:
        self.state.error = str(error)
        self._update_status()

    @property
    def _dialog(self) -> RestartDialog | None:
        return next((s for s in self.app.screen_stack if isinstance(s, RestartDialog)), None)

    def _pass_on(self, key: str | None) -> None:
        if key:
            self.app.simulate_key(key)

    def _switch_to(self, view: View) -> None:
        self.view = self._tabs.active = view
        if view in TABS:
            self._last_tab = view

    @on(Panel.Moved)
    def _update(self) -> None:
        """Brings the layout, the visible panels and what the feed asks for up to date."""
        self._arrange()
        self._logs.set_shown(self.view == "logs")
        for panel in self._shown:
            panel.redraw()
        if not self._dialog:  # The dialog offers to leave out the rank that was selected.
            self.state.selected_rank = self._panels[self.view].cursor_rank()
        wanted = Wanted(rank=self.state.selected_rank, refusals=bool(self._dialog))
        for panel in self._fed_panels():
            wanted = panel.add_wants(wanted)
        self._feed.want(wanted)
        self._update_status()

    def _update_status(self) -> None:
        """Updates what changes with the clock, even when no frame comes."""
        self._header.redraw()
        self._replay.redraw()
        for view, tab in self._tab_of.items():
            if tab.label != (label := self._tab_label(view)):
                tab.label = label
        applying = [each.applies(self.view, self.state) for each in ACTIONS if each.footer]
        if applying != self._footer_actions:
            self._footer_actions = applying
            self._footer.bindings_changed(self)  # At once, so that one layout does for both.
        if self._dialog:
            self._dialog.redraw()

    def _tab_label(self, view: View) -> Content:
        if view not in TABS:
            return line(" Rank ")
        name, job = TABS[view], self.state.frame.job if self.state.frame else None
        if view == "findings" and job and job.findings:
            name += f" ({len(job.findings)})"
        if view == "stacks" and job and job.state == "hung":
            name = "Hang"
        return line((f" {list(TABS).index(view) + 1} ", HEADING), f"{name} ")

    def _arrange(self) -> None:
        view, frame = self.view, self.state.frame
        self._shown = [self._panels[view]]
        if view == "ranks":
            below, table_height = self._below_table()
            self._table.styles.height = table_height or "1fr"
            for panel in (self._findings_below, self._events_below):
                panel.display = panel in below
            self._shown += below
        elif view == "timeline":
            self._shown.append(self._event)
        is_large = frame and frame.job.world_size > _MOST_RANKS_BESIDE_DETAIL
        has_room = view in ("ranks", "findings") or (view == "heat" and not is_large)
        self._rank_beside.display = has_room and self.app.size.width >= WIDE
        if self._rank_beside.display:
            self._shown.append(self._rank_beside)

    def _below_table(self) -> tuple[list[Panel], int | None]:
        """Returns the panels that fit below the table, and the table's height if there are any."""
        bars = 3 if self.state.playback else 2  # The tabs, the footer and a replay's position.
        height, frame = self.size.height - self._header.outer_size.height - bars, self.state.frame
        needed = max(self._table.total, 1) + 3
        if height < _TALL:
            fits = needed + _LEAST_TIMELINE_LINES <= height
            return ([self._events_below], needed) if fits else ([], None)
        if needed <= height // 2 and frame and (frame.job.findings or frame.job.notes):
            return [self._findings_below, self._events_below], needed
        return [self._events_below], min(needed, height * 4 // 5)

    def _warn(self, why: object) -> None:
        self.app.clear_notifications()
        self.notify(plain(str(why)), severity="warning", timeout=8, markup=False)
