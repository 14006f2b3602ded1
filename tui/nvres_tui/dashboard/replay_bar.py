"""The position and the controls of a replay."""

from collections.abc import Callable

from textual import events
from textual.content import Content

from nvres_tui.dashboard.feed import Feed, ScreenState
from nvres_tui.dashboard.text import ACCENT, BOLD, DIM, bar, line, pad, time_of_day
from nvres_tui.dashboard.widgets import TextView
from nvres_tui.sources import Playback, Source

_SLOWEST, _FASTEST = 0.25, 1024
_STATE_WIDTH, _TIME_WIDTH = 10, 9


class ReplayBar(TextView):
    """Each control reads the position when the feed runs it, so that quick presses add up."""

    def __init__(self, state: ScreenState, feed: Feed) -> None:
        super().__init__(self._lines)
        self._state, self._feed = state, feed
        self._speed = 1.0
        """The speed to play on with after a pause."""

    def redraw(self) -> None:
        self.display = self._state.playback is not None
        super().redraw()

    def action_play(self) -> None:
        def play_or_pause(source: Source, now: Playback) -> None:
            if has_ended := now.position >= now.end:
                source.seek(now.start)
            self._speed = now.speed or self._speed
            source.set_speed(0 if now.speed and not has_ended else self._speed)

        self._control(play_or_pause)

    def action_speed(self, factor: float) -> None:
        def change(source: Source, now: Playback) -> None:
            self._speed = max(_SLOWEST, min((now.speed or self._speed) * factor, _FASTEST))
            source.set_speed(self._speed)

        self._control(change)

    def action_wind(self, seconds: float) -> None:
        self._control(lambda source, now: source.seek(now.position + seconds))

    def action_leap(self, share: float) -> None:
        self._control(lambda source, now: source.seek(now.position + share * now.length))

    def on_click(self, event: events.Click) -> None:
        x = event.get_content_offset_capture(self).x - _STATE_WIDTH
        if x < 0:
            self.action_play()
        else:
            share = (x - _TIME_WIDTH) / max(1, _bar_width(self.size.width) - 1)
            self._control(lambda source, now: source.seek(now.start + share * now.length))

    def _control(self, control: Callable[[Source, Playback], None]) -> None:
        self._feed.call(lambda source: (now := source.playback()) and control(source, now))

    def _lines(self, width: int) -> list[Content]:
        if (now := self._state.playback) is None:
            return []
        state = "END" if now.position >= now.end else f"▶ {now.speed:g}×" if now.speed else "PAUSED"
        played = bar((now.position - now.start) / (now.length or 1), _bar_width(width), ACCENT)
        start, end = (f"{time_of_day(now.start)} ", DIM), (f" {time_of_day(now.end)}", DIM)
        return [line((pad(state, _STATE_WIDTH), BOLD), start, *played, end)]


def _bar_width(width: int) -> int:
    return max(1, width - _STATE_WIDTH - 2 * _TIME_WIDTH)
