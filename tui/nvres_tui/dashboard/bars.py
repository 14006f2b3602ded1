"""The one-line strips of the job screen: tabs, keys and the replay's position."""

from textual.message import Message

from nvres_tui.dashboard.actions import ACTIONS, TABS, Action, View
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.drawing.canvas import Canvas
from nvres_tui.dashboard.drawing.charts import bar
from nvres_tui.dashboard.drawing.spans import Line, Span, fit, pad, spread, width_of
from nvres_tui.dashboard.situation import Situation


class Bar(Canvas):
    view: View = "ranks"

    def __init__(self, situation: Situation, id: str) -> None:
        super().__init__(id)
        self.situation = situation


class TabBar(Bar):
    def draw(self, width: int, height: int) -> list[Line]:
        job = self.situation.frame.job if self.situation.frame else None
        names = dict(TABS)
        if job and job.findings:
            names["findings"] += f" ({len(job.findings)})"
        if job and job.state == "hung":
            names["stacks"] = "Hang"
        line = []
        for number, (view, name) in enumerate(names.items(), 1):
            tone, action = "accent strong inverse" if view == self.view else "", f"show('{view}')"
            line += [Span(f" {number} ", tone or "key", action), Span(f"{name} ", tone, action)]
            line.append(Span(" "))
        read_only = self.situation.read_only and not self.situation.playback
        return [spread(line, [Span("read-only", "dim")] if read_only else [], width)]


class KeyBar(Bar):
    def draw(self, width: int, height: int) -> list[Line]:
        offered = [a for a in ACTIONS if a.label and a.applies(self.view, self.situation)]
        *others, help_key, quit_key = map(self._key, offered)
        right = [*help_key, quit_key[0], quit_key[1]._replace(text=quit_key[1].text.rstrip())]
        left: Line = []
        for key in others:
            if width_of(left + key + right) <= width:
                left += key
        return [[*fit(left, width - width_of(right)), *right]]

    def _key(self, action: Action) -> Line:
        off = action.needs == "control" and self.situation.why_no_orders
        call = next(iter(action.calls.values()))
        return [
            Span(f"{action.shown} ", "dim" if off else "key", call),
            Span(f"{action.label}{' (off)' if off else ''}  ", "dim" if off else "", call),
        ]


class PlaybackBar(Bar):
    _LEFT, _RIGHT = 19, 9

    class Sought(Message):
        def __init__(self, position: float) -> None:
            super().__init__()
            self.position = position

    def draw(self, width: int, height: int) -> list[Line]:
        if (playback := self.situation.playback) is None:
            return []
        done = (playback.position - playback.start) / ((playback.end - playback.start) or 1)
        state = f"▶ {playback.speed:g}×" if playback.speed else "PAUSED"
        line = [
            Span(pad("END" if playback.position >= playback.end else state, 10), "strong", "play"),
            Span(f"{figures.time_of_day(playback.start)} ", "dim"),
            *bar(done, max(1, width - self._LEFT - self._RIGHT), "accent"),
            Span(f" {figures.time_of_day(playback.end)}", "dim"),
        ]
        return [line]

    def clicked(self, x: int, y: int, twice: bool) -> None:
        if playback := self.situation.playback:
            share = (x - self._LEFT) / max(1, self.size.width - self._LEFT - self._RIGHT - 1)
            self.post_message(self.Sought(playback.start + share * (playback.end - playback.start)))
