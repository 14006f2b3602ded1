"""The one way to wait for a call that may never return.

A call into a driver, a collective or a name look-up cannot be cancelled. It runs on a daemon
thread instead, which the caller abandons when it runs out of patience or is interrupted.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class BackgroundCall(Generic[_T]):
    """Starts `function` at once. `name` labels its thread and its TimeoutError.

    Only `result` shows an exception, so a function that is merely waited for must log its own.
    """

    _value: _T

    def __init__(self, function: Callable[[], _T], name: str) -> None:
        self.is_done = False
        self._name = name
        self._error: BaseException | None = None
        # A restart's interrupt can safely land in the wait for a bare lock. In an Event or a
        # Future it could leave their inner lock held.
        self._running = threading.Lock()
        self._running.acquire()
        self.thread = threading.Thread(
            target=self._run, args=(function,), name=f"nvres-{name}", daemon=True
        )
        self.thread.start()

    def wait(self, seconds: float | None = None) -> bool:
        """Says whether the call ended within `seconds`. None waits for as long as it takes."""
        timeout = -1 if seconds is None else max(0.0, seconds)
        if not self.is_done and self._running.acquire(timeout=timeout):
            self._running.release()
        return self.is_done

    def result(self, seconds: float | None = None) -> _T:
        """Returns or raises what the call did, or raises TimeoutError after `seconds`."""
        if not self.wait(seconds):
            raise TimeoutError(f"{self._name} does not answer")
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, function: Callable[[], _T]) -> None:
        try:
            self._value = function()
        except BaseException as error:
            self._error = error
        self.is_done = True
        self._running.release()
