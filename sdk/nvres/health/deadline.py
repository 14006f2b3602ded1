"""A call into a driver can hang and cannot be cancelled, so it gets a thread to be left in."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


class Lane:
    """Runs one call at a time. While one is stuck the next fails at once, so none pile up."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._turn = threading.Lock()
        self._overdue: threading.Thread | None = None

    def call(self, function: Callable[[], _T], seconds: float) -> _T:
        """The function's result or exception, or TimeoutError."""
        if self._overdue and self._overdue.is_alive():
            raise TimeoutError(f"{self._name} does not answer")
        outcome: Future[_T] = Future()

        def run() -> None:
            try:
                with self._turn:
                    outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, name=f"nvres-{self._name}", daemon=True)
        thread.start()
        thread.join(seconds)
        if not outcome.done():
            self._overdue = thread
            raise TimeoutError(f"{self._name} does not answer")
        return outcome.result()
