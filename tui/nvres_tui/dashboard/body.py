"""The middle of the screen: which panels a view shows in the room there is."""

from textual.app import ComposeResult
from textual.containers import Container, Vertical

from nvres.wire.operator import Frame, Wanted
from nvres_tui.dashboard.actions import View
from nvres_tui.dashboard.panels.findings import FindingsPanel
from nvres_tui.dashboard.panels.heat import HeatPanel
from nvres_tui.dashboard.panels.panel import Panel
from nvres_tui.dashboard.panels.rank import RankPanel
from nvres_tui.dashboard.panels.ranks import RanksPanel
from nvres_tui.dashboard.panels.stacks import StacksPanel
from nvres_tui.dashboard.panels.timeline import EventPanel, TimelinePanel
from nvres_tui.dashboard.situation import Situation

WIDE = 160
_TALL = 26
_LEAST_TIMELINE = 4
_MAP_NEEDS_ALL_THE_WIDTH = 2_048


class Body(Container):
    def __init__(self, situation: Situation) -> None:
        super().__init__(id="body")
        self._situation = situation
        self.view: View = "ranks"
        self.ranks, self.heat = RanksPanel(situation), HeatPanel(situation)
        self.findings, self.stacks = FindingsPanel(situation), StacksPanel(situation)
        self.timeline, self.event = TimelinePanel(situation), EventPanel(situation)
        self.rank = RankPanel(situation)
        self._main: list[Panel] = [self.ranks, self.heat, self.findings, self.stacks, self.timeline]
        self._column = Vertical(*self._main, id="main")
        self._shown: list[Panel] = [self.ranks]
        self._arrangement: object = None

    def compose(self) -> ComposeResult:
        yield from (self._column, self.rank, self.event)

    @property
    def lead(self) -> Panel:
        """The panel that keys go to."""
        panel: Panel = getattr(self, self.view)
        return panel

    def wanted(self) -> Wanted:
        wanted = Wanted(rank=self._situation.initial_rank)
        for panel in self._shown:
            wanted = panel.add_wants(wanted)
        return wanted

    def take(self, frame: Frame, wanted: Wanted) -> None:
        for panel in self._shown:
            panel.take(frame, wanted)

    def redraw(self) -> None:
        for panel in self._shown:
            panel.redraw()

    def fit_panels(self) -> None:
        wide = self.app.size.width >= WIDE
        below, table_height = self._under_table() if self.view == "ranks" else ([], None)
        self._shown = [self.lead, *below, *self._beside(wide)]
        self.findings.has_cursor = self.view == "findings"
        self.timeline.has_cursor = self.view == "timeline"
        if self._arrangement == (arrangement := (self._shown, table_height, wide)):
            return
        self._arrangement = arrangement
        for panel in (*self._main, self.rank, self.event):
            panel.display = panel in self._shown
        self._column.display = self.view != "rank"
        self.ranks.styles.height = table_height or "1fr"
        self.styles.layout = "horizontal" if wide else "vertical"
        self.rank.set_class(self.view != "rank", "beside")
        self.event.set_class(wide, "beside")

    def _beside(self, wide: bool) -> list[Panel]:
        if self.view == "timeline":
            return [self.event]
        frame = self._situation.frame
        crowded = self.view == "heat" and frame and frame.job.world_size > _MAP_NEEDS_ALL_THE_WIDTH
        has_cursor = self.view in ("ranks", "heat", "findings")
        return [self.rank] if wide and has_cursor and not crowded else []

    def _under_table(self) -> tuple[list[Panel], int | None]:
        """What fills the room that the table leaves, and the table's own height."""
        height, frame = self.size.height, self._situation.frame
        needed = max(self.ranks.cursor.table.total, 1) + 3
        if height >= _TALL:
            if needed > height // 2:
                return [self.timeline], min(needed, height * 4 // 5)
            told = frame and (frame.job.findings or frame.job.notes)
            return ([self.findings, self.timeline] if told else [self.timeline]), needed
        return ([self.timeline], needed) if needed + _LEAST_TIMELINE <= height else ([], None)
