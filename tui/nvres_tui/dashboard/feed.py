"""The one thread that talks to a source, so that the screen never waits for it."""

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from textual.message_pump import MessagePump

from nvres.wire.errors import NvresError
from nvres.wire.operator import Frame, Wanted
from nvres_tui.sources.base import Playback, Source

_T = TypeVar("_T")
_CLOSE_SECONDS = 0.5
_HURRIED_FRAMES = 10
_BURST = 5
_RANKS_PER_SECOND = 80_000
"""A frame costs the collector time for each rank, so a key that is held down gets fewer."""


class Feed:
    """Fetches a frame every `interval`, and at once when something else is wanted.

    The callbacks run on the thread of `owner`, between its other messages.
    """

    interval = 1.0

    def __init__(
        self,
        source: Source,
        owner: MessagePump,
        on_frame: Callable[[Frame, Wanted, Playback | None], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._source, self._on_frame, self._on_error = source, on_frame, on_error
        self._owner = owner
        self._wanted = Wanted()
        self._hurried = 0
        self._fetched: deque[float] = deque(maxlen=_BURST)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="nvres-feed", daemon=True)

    def start(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._thread.start()

    def want(self, wanted: Wanted) -> None:
        if wanted != self._wanted:
            self._wanted = wanted
            self._wake.set()

    def hurry(self) -> None:
        """The next few frames come quickly, since an answer is on its way."""
        self._hurried = _HURRIED_FRAMES

    def call(
        self,
        work: Callable[[Source], _T],
        failed: Callable[[NvresError], None],
        done: Callable[[_T], None] = lambda _: None,
    ) -> None:
        """Do `work` on the feed's thread. A fresh frame follows."""

        def attempt() -> None:
            try:
                self._deliver(partial(done, work(self._source)))
            except NvresError as error:
                self._deliver(partial(failed, error))

        self._calls.put(attempt)
        self._wake.set()

    async def close(self) -> None:
        self._closed = True
        self._wake.set()
        await asyncio.to_thread(self._thread.join, _CLOSE_SECONDS)

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                self._make_calls()
                wanted = self._wanted
                frame = self._source.frame(wanted)
                self._deliver(partial(self._on_frame, frame, wanted, self._source.playback()))
                self._keep_pace(frame.job.world_size)
            except Exception as error:
                self._deliver(partial(self._on_error, error))
            self._hurried = max(0, self._hurried - 1)
            self._wake.wait(self.interval / (5 if self._hurried else 1))
        with suppress(Exception):
            self._make_calls()  # An order that was confirmed just before quitting still goes out.
        self._source.close()

    def _keep_pace(self, ranks: int) -> None:
        self._fetched.append(now := time.monotonic())
        if len(self._fetched) == _BURST:
            time.sleep(max(0, self._fetched[0] + _BURST * ranks / _RANKS_PER_SECOND - now))

    def _make_calls(self) -> None:
        while not self._calls.empty():
            self._calls.get()()

    def _deliver(self, callback: Callable[[], None]) -> None:
        if not self._closed:
            self._owner.call_later(callback)
