"""Drives the real dashboard through Textual's pilot, and reads its screen as text."""

import asyncio
import time
from contextlib import asynccontextmanager

from textual._context import visible_screen_stack
from textual.events import Key
from textual.keys import _character_to_key

from nvres_tui.dashboard.app import Dashboard
from nvres_tui.dashboard.feed import Feed

SMALL, LARGE = (80, 24), (200, 50)


class Viewer:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def strips(self):
        # As a real refresh does. A dialog would else cache a blank where the screen behind it is.
        visible_screen_stack.set(self.app._background_screens)
        return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        with self.app._context():
            return "".join(f"{strip.text.rstrip()}\n" for strip in self.strips)

    @property
    def words(self):
        """The text with its wrapping undone."""
        return " ".join(self.text.replace("│", " ").split())

    @property
    def cursor(self):
        """The words of the first line that has the cursor."""
        line = next((line for line in self.text.split("\n") if "▶" in line), "")
        return line.replace("▶", " ").split()

    async def press(self, *keys):
        """The pilot's own `press` sleeps for at least 40 ms after each key."""
        for key in keys:
            event = Key(_character_to_key(key), key) if len(key) == 1 else Key(key, None)
            self.app.post_message(event)
            await self.pilot.pause(0)

    async def click(self, text, times=1):
        await self.sees(text)
        y, line = next((y, line) for y, line in enumerate(self.text.split("\n")) if text in line)
        await self.pilot.click(offset=(line.index(text), y), times=times)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.words for text in texts), texts)

    async def loses(self, text):
        await self.until(lambda: text not in self.words, f"the end of {text!r}")

    async def on_rank(self, rank):
        await self.until(lambda: self.cursor[:1] == [str(rank)], f"the cursor on rank {rank}")

    async def until(self, condition, what="the condition", seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}:\n{self.text}"
            await asyncio.sleep(0.03)


@asynccontextmanager
async def viewing(source, size=SMALL, directory=None, **options):
    interval, Feed.interval = Feed.interval, 0.2
    try:
        app = Dashboard(source, directory, **options)
        async with app.run_test(size=size, notifications=True) as pilot:
            yield Viewer(pilot)
    finally:
        Feed.interval = interval
