"""The controls of a replay."""

from collections.abc import Callable

from nvres_tui.sources.base import Playback, Source

_SLOWEST, _FASTEST = 0.25, 1024


class Player:
    """Each control reads the position on the feed's thread, so quick presses add up."""

    def __init__(self, call: Callable[[Callable[[Source], None]], None]) -> None:
        self._call = call
        self._speed = 1.0
        """To play on with after a pause."""

    def play_or_pause(self) -> None:
        def toggle(source: Source, playback: Playback) -> None:
            ended = playback.position >= playback.end
            if ended:
                source.seek(playback.start)
            self._speed = playback.speed or self._speed
            source.set_speed(0 if playback.speed and not ended else self._speed)

        self._control(toggle)

    def change_speed(self, factor: float) -> None:
        def change(source: Source, playback: Playback) -> None:
            self._speed = max(_SLOWEST, min((playback.speed or self._speed) * factor, _FASTEST))
            source.set_speed(self._speed)

        self._control(change)

    def wind(self, seconds: float) -> None:
        self._control(lambda source, playback: source.seek(playback.position + seconds))

    def leap(self, share: float) -> None:
        self._control(lambda source, at: source.seek(at.position + share * (at.end - at.start)))

    def _control(self, control: Callable[[Source, Playback], None]) -> None:
        def work(source: Source) -> None:
            if playback := source.playback():
                control(source, playback)

        self._call(work)
