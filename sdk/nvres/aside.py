"""Runs a call that nothing can wake on a thread of its own, so that the caller can leave it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Aside(Generic[_T]):
    """Starts at once. The caller waits on a plain lock, where a restart's interrupt can land."""

    def __init__(self, work: Callable[[], _T], name: str) -> None:
        self._outcome: Future[_T] = Future()
        self._running = threading.Lock()
        self._running.acquire()
        threading.Thread(target=self._run, args=(work,), name=name, daemon=True).start()

    def ends_within(self, seconds: float) -> bool:
        return self._outcome.done() or self._running.acquire(timeout=seconds)

    def result(self) -> _T:
        """Waits for it, and raises what it raised."""
        if not self._outcome.done():
            self._running.acquire()
        return self._outcome.result()

    def _run(self, work: Callable[[], _T]) -> None:
        try:
            self._outcome.set_result(work())
        except BaseException as error:
            self._outcome.set_exception(error)
        self._running.release()
