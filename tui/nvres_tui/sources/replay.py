"""Plays a journal through the screens of the live dashboard."""

import time
from bisect import bisect_right
from collections.abc import Callable

from nvres.wire.operator import Frame, Wanted
from nvres.wire.views import LastLines
from nvres_collector.journal import Journal
from nvres_collector.views.columns import RankColumns
from nvres_collector.views.frames import Composer
from nvres_collector.views.history import SAMPLES, History
from nvres_tui.logs import deaths_in
from nvres_tui.sources import Playback, Source

_RANKS_PER_SEEK = 32_768
"""Bounds how many earlier snapshots are read to draw the trends."""


class Replay(Source):
    """It owns the journal. A run that is still being written is played as far as it had got."""

    read_only = "this is a replay"

    def __init__(self, journal: Journal, clock: Callable[[], float] = time.monotonic) -> None:
        self._journal, self._clock = journal, clock
        try:
            journal.check()
            self._last = journal.last_snapshot()
            self._times = [at for at in journal.snapshot_times() if at < self._last.time]
            self._events = list(journal.events())
        except BaseException:
            journal.close()
            raise
        self._times.append(self._last.time)
        self._event_times = [event.time for event in self._events]
        end = max([self._last.time, *self._event_times])
        self._playback = Playback(self._times[0], end, self._times[0], speed=1)
        self._moved: float | None = None
        """The clock starts with the first frame."""
        self._index, self._snapshot, self._history = -1, self._last, History()
        self._composer = Composer(RankColumns.of(()))

    def frame(self, wanted: Wanted) -> Frame:
        position = self._advance()
        self._show(max(bisect_right(self._times, position) - 1, 0))
        events = self._events[: bisect_right(self._event_times, position)]
        return self._composer.frame(self._snapshot, self._history, events, wanted)

    def last_lines(self) -> dict[LastLines, str]:
        return deaths_in(self._snapshot)

    def playback(self) -> Playback:
        return self._playback

    def seek(self, position: float) -> None:
        self._move(position, self._playback.speed)

    def set_speed(self, speed: float) -> None:
        self._move(self._advance(), speed)

    def close(self) -> None:
        self._journal.close()

    def _advance(self) -> float:
        now = self._playback
        passed = 0 if self._moved is None else self._clock() - self._moved
        self._move(now.position + passed * now.speed, now.speed)
        return self._playback.position

    def _move(self, position: float, speed: float) -> None:
        start, end = self._playback.start, self._playback.end
        self._playback = Playback(start, end, min(max(position, start), end), max(speed, 0))
        self._moved = self._clock()

    def _show(self, index: int) -> None:
        """Playing on adds to the trends; after a jump they are built anew."""
        depth = min(SAMPLES, max(1, _RANKS_PER_SEEK // max(len(self._last.ranks), 1)))
        if not 0 <= index - self._index <= depth:
            self._index, self._history = max(index - depth, -1), History()
        while self._index < index:
            at = self._times[self._index + 1]
            recorded = self._last if at == self._last.time else self._journal.snapshot(at)
            self._snapshot = recorded or self._snapshot
            ranks = RankColumns.of(self._snapshot.ranks)
            self._composer = Composer(ranks)
            self._history.add(self._snapshot, ranks)
            self._index += 1
