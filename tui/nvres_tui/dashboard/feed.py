"""Fetches frames from a source without blocking the screen, and keeps what they said."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

from textual.widget import Widget

from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError
from nvres.wire.operator import Frame, Wanted
from nvres.wire.views import ENDED_STATES, Event
from nvres_tui.dashboard import text
from nvres_tui.sources import Playback, Source

STALE_SECONDS = 4.0
_T = TypeVar("_T")
_OnError = Callable[[NvresError], None]
_EXIT_SECONDS = 0.25
"""How long a call that is stuck may delay quitting."""
_HURRIED_FRAMES = 10
_BURST_FRAMES = 5
_RANKS_PER_SECOND = 2_000_000
"""A frame costs the collector time for each rank, so this limits what a held key can ask for."""


@dataclass
class ScreenState:
    """What the widgets of one job's screen share: the last frame, and how far to trust it."""

    read_only: str | None
    clock: Callable[[], float]
    frame: Frame | None = None
    playback: Playback | None = None
    received: float = 0
    error: str | None = None
    """Why the last request for a frame failed."""
    events: tuple[Event, ...] = ()
    """From the last frame that had them, the newest first."""
    selected_rank: int | None = None
    """The initial rank that the cursor is on."""
    has_new_run: bool = False
    """A later run of the same job is under way."""

    def take(self, frame: Frame, playback: Playback | None) -> None:
        self.frame, self.playback, self.error, self.received = frame, playback, None, self.clock()
        if frame.events is not None:
            self.events = frame.events[::-1]

    @property
    def is_over(self) -> bool:
        return self.frame is not None and self.frame.job.state in ENDED_STATES

    @property
    def is_stale(self) -> bool:
        is_late = self.playback is None and self.clock() - self.received > STALE_SECONDS
        return self.frame is None or self.error is not None or is_late

    @property
    def age(self) -> float:
        """Seconds since any rank was last heard."""
        silent = self.frame.job.silent_seconds if self.frame else None
        return self.clock() - self.received + (silent or 0)

    @property
    def why_no_restart(self) -> str | None:
        if self.read_only:
            return self.read_only
        if self.frame is None:
            return "the collector has not answered yet"
        if self.is_over:
            return "the job has ended"
        if self.is_stale:
            return f"the data is {text.age(self.age)} old; wait for the collector"
        return self.frame.job.cannot_restart


async def in_background(function: Callable[[], _T]) -> _T:
    """For workers. Quitting would wait for a thread worker, and a collector may never answer."""
    call = BackgroundCall(function, "dashboard")
    while not call.is_done:
        await asyncio.to_thread(call.wait, _EXIT_SECONDS)
    return call.result()


class Feed:
    """Fetches a frame every `interval`, and at once when something else is wanted.

    It makes one call to the source at a time, in order. Callbacks run as messages of `owner`.
    """

    interval = 1.0

    def __init__(self, source: Source, owner: Widget, warn: _OnError) -> None:
        self._source, self._owner, self._warn = source, owner, warn
        self._source_lock = threading.Lock()
        self._wanted = Wanted()
        self._calls: deque[Callable[[Source], None]] = deque()
        self._wake = asyncio.Event()
        self._hurried_frames = 0

    def want(self, wanted: Wanted) -> None:
        if wanted != self._wanted:
            self._wanted = wanted
            self._wake.set()

    def hurry(self) -> None:
        """Fetches the next few frames quickly, since an answer is on its way."""
        self._hurried_frames = _HURRIED_FRAMES

    def call(
        self,
        work: Callable[[Source], _T],
        done: Callable[[_T], None] | None = None,
        failed: _OnError | None = None,
    ) -> None:
        """Queues `work`. A fresh frame follows it."""

        def attempt(source: Source) -> None:
            try:
                result = work(source)
            except NvresError as error:
                self._owner.call_later(failed or self._warn, error)
            else:
                if done:
                    self._owner.call_later(done, result)

        self._calls.append(attempt)
        self._wake.set()

    async def run(
        self, on_frame: Callable[[Frame, Wanted, Playback | None], None], on_error: _OnError
    ) -> None:
        """The body of a worker. `on_frame` also gets the `Wanted` that the frame answers."""
        fetched: deque[float] = deque(maxlen=_BURST_FRAMES)
        while True:
            self._wake.clear()
            try:
                frame, wanted, playback = await in_background(self._fetch)
            except NvresError as error:
                self._owner.call_later(on_error, error)
            else:
                self._owner.call_later(on_frame, frame, wanted, playback)
                fetched.append(now := time.monotonic())
                if len(fetched) == _BURST_FRAMES:
                    burst_seconds = _BURST_FRAMES * frame.job.world_size / _RANKS_PER_SECOND
                    await asyncio.sleep(fetched[0] + burst_seconds - now)
            self._hurried_frames = max(0, self._hurried_frames - 1)
            pause = self.interval / (5 if self._hurried_frames else 1)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), pause)

    async def close(self) -> None:
        def finish() -> None:
            with self._source_lock, closing(self._source):
                self._make_calls()  # A restart confirmed just before quitting still goes out.

        await asyncio.to_thread(BackgroundCall(finish, "dashboard").wait, 2 * _EXIT_SECONDS)

    def _fetch(self) -> tuple[Frame, Wanted, Playback | None]:
        with self._source_lock:
            self._make_calls()
            wanted = self._wanted
            return self._source.frame(wanted), wanted, self._source.playback()

    def _make_calls(self) -> None:
        while self._calls:
            self._calls.popleft()(self._source)
