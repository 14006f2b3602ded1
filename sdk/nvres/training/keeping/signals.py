"""Lets neither a signal nor its handler cut short the writing of the state."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nvres.training.checkpoints.requests import DeferredSigterm


class KeepOnSigterm(DeferredSigterm):
    """Has SIGTERM do what it would have, but lets it kill only once the state is written."""

    def __init__(self, keep: Callable[[], None]) -> None:
        self.was_sent, self._keep = False, keep
        super().__init__(grace=0)

    def _note(self, *_: object) -> None:
        self.was_sent = True
        super()._note()
        if callable(self._previous):
            self.deliver()

    def _on_own_thread(self) -> None:
        self._keep()
        if not callable(self._previous):
            # Python lets only the main thread put the default back, and that may be stuck.
            ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
            os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def handlers_put_off() -> Iterator[None]:
    """A handler may raise into the main thread, as Lightning's does once a peer is dead.

    Ctrl-C is not put off.
    """
    on_main = threading.current_thread() is threading.main_thread()
    numbers = signal.valid_signals() - {signal.SIGINT} if on_main else ()
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    received: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: received.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in received:
            signal.raise_signal(each)
