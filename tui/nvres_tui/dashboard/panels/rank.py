"""One rank in detail."""

from itertools import zip_longest

from nvres.wire.operator import Frame, RankDetail, Wanted
from nvres_collector.views.selection import is_unhealthy
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.spans import Line, Span, fit
from nvres_tui.dashboard.panels import rank_parts
from nvres_tui.dashboard.panels.panel import Panel
from nvres_tui.dashboard.situation import Situation

_TWO_COLUMNS = 130
_FOLDED_LINES = 10
_ROOMY = 30


class RankPanel(Panel):
    def __init__(self, situation: Situation) -> None:
        super().__init__(situation, "rank")
        self._asked: int | None = None
        """The initial rank whose stack was last asked for. It is then shown first."""
        self._generation = 0

    def take(self, frame: Frame, wanted: Wanted) -> None:
        if frame.job.generation != self._generation:
            self._asked, self._generation = None, frame.job.generation

    def asked_for_stack(self) -> None:
        self._asked, self.top = self.situation.initial_rank, 0

    def write(self, width: int) -> list[Line]:
        frame = self.situation.frame
        if frame is None or (detail := frame.rank) is None:
            self.set_title("Rank")
            return [[Span("No rank is selected.", "dim")]]
        view = detail.rank
        self.set_title(f"{figures.rank_name(view).capitalize()} on {view.host}")
        two = width >= _TWO_COLUMNS
        each = (width - 4) // 2 if two else width
        blocks = [
            rank_parts.overview(view, each),
            rank_parts.step_parts(view, each),
            rank_parts.gpu_readings(view.gpu, each),
        ]
        history = rank_parts.plots(detail, each, self._plot_height(two))
        stack = self._stack(detail, each)
        if not two:
            blocks.insert(2, history)
        blocks.insert(1 if is_unhealthy(view) else len(blocks), rank_parts.checks(view, each))
        stack_first = self._asked == view.initial_rank or view.state == "hung"
        blocks.insert(1 if stack_first else len(blocks), stack)
        lines = [line for block in blocks if block for line in (*block, [])][:-1]
        return _side_by_side(lines, history, each) if two else lines

    def _plot_height(self, own_column: bool) -> int:
        height = self.size.height
        return (
            max(4, height // len(rank_parts.PLOTS) - 2)
            if own_column
            else 3
            if height > _ROOMY
            else 1
        )

    def _stack(self, detail: RankDetail, width: int) -> list[Line]:
        if detail.stack:
            return [
                rank_parts.heading("Stack, innermost frame last"),
                *self.stack_lines(detail.stack, width, _FOLDED_LINES),
            ]
        if self._asked == detail.rank.initial_rank:
            return [rank_parts.heading("Stack"), [Span("Asked; no answer so far.", "dim")]]
        return []


def _side_by_side(left: list[Line], right: list[Line], width: int) -> list[Line]:
    pairs = zip_longest(left, right, fillvalue=Line())
    return [[*fit(one, width), Span("    "), *other] for one, other in pairs]
