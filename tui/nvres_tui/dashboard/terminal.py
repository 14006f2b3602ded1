"""Copes with terminals that go away, and with those that show only ASCII."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from typing import Any, TextIO

from rich.cells import cell_len
from rich.segment import Segment
from textual.app import App
from textual.color import Color
from textual.filter import LineFilter

_CHECK_SECONDS = 0.5
_SIGNALS = (signal.SIGHUP, signal.SIGTERM)
_LOOKALIKES = {
    **dict(zip("▁▂▃▄▅▆▇█", "__.-=+*#", strict=True)),
    **dict(zip("▪░▒▓", ".:+*", strict=True)),
    **dict(zip("━╌─▔│┤▌▎▊", "#.--|||||", strict=True)),
    **dict(zip("▶▲▼●✓↑↓←→", ">^v*+^v<>", strict=True)),
    **dict(zip("…·–×≤≥÷°µ", "~--x<>/ u", strict=True)),
    **dict.fromkeys("╭╮╰╯┌┐└┘", "+"),
}


def run_until_hangup(app: App[None]) -> None:
    """Runs the app, and returns normally if the terminal closes, so that the caller can clean up.

    Textual alone would spin on the dead terminal's input, or block on its output.
    """
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    output = sys.__stderr__
    had_terminal = os.isatty(0)
    try:
        sys.__stderr__ = _IgnoreWriteErrors(output) if output else None  # type: ignore[misc, assignment]
        asyncio.run(_run(app, had_terminal))
    finally:
        sys.__stderr__ = output  # type: ignore[misc]
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if had_terminal and not os.isatty(0):
            _discard_output()


async def _run(app: App[None], had_terminal: bool) -> None:
    loop = asyncio.get_running_loop()

    def leave() -> None:
        app.call_later(app.exit)

    def check() -> None:
        if not os.isatty(0):
            leave()
        loop.call_later(_CHECK_SECONDS, check)

    for number in _SIGNALS:
        loop.add_signal_handler(number, leave)
    if had_terminal:
        check()
    await app.run_async()


def _discard_output() -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    os.close(nowhere)


class _IgnoreWriteErrors:
    """Textual's writer thread dies of the first error, and its queue then blocks the app."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def to_ascii(text: str) -> str:
    """The result is as wide as `text`."""
    if text.isascii():
        return text
    return "".join(c if c.isascii() else _LOOKALIKES.get(c) or "?" * cell_len(c) for c in text)


class AsciiFilter(LineFilter):
    """Filters all that reaches the terminal, including borders and a job's own text."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(to_ascii(text), style, control) for text, style, control in segments]
