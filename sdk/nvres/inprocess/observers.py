"""Lets other parts of the SDK take part in a Wrapper's call, without the Wrapper knowing them."""

from collections.abc import Callable

BEFORE_RERUN: list[Callable[[], None]] = []
"""Called on the main thread once the function is out and its communicators are aborted."""
AFTER_CALL: list[Callable[[], None]] = []
"""Called when a call of the Wrapper ends, however it does."""
