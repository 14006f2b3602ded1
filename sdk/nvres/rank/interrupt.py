"""Raises RankShouldRestart on the main thread, wherever it is, unless that is held off.

It is a signal, because that also ends sleeps and waits on locks and queues.
"""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NamedTuple

from nvres.rank.errors import RankShouldRestart

_SIGNAL = signal.SIGRTMIN + 6


class Hold(NamedTuple):
    patience: float
    is_needed: Callable[[], bool]


class Interrupt:
    def __init__(self) -> None:
        self.armed = False
        """The main thread is in code that may be interrupted."""
        self.is_deferred = False
        """Delays only the exception. A hold also delays the cut of the communicators."""
        self._aborted_at: float | None = None
        self._holds: list[Hold] = []

    @property
    def aborting(self) -> bool:
        return self._aborted_at is not None

    @property
    def is_held(self) -> bool:
        waited = 0.0 if self._aborted_at is None else time.monotonic() - self._aborted_at
        return any(waited < hold.patience and hold.is_needed() for hold in self._holds)

    @contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("a Wrapper must be called on the main thread, to be interruptible")
        before = signal.signal(_SIGNAL, self._on_signal)
        try:
            yield
        finally:
            self.reset()
            # Ignoring the signal discards a pending one, which would otherwise kill the process.
            signal.signal(_SIGNAL, signal.SIG_IGN)
            signal.signal(_SIGNAL, before or signal.SIG_DFL)

    def run_armed(self, work: Callable[[], None]) -> BaseException | None:
        """Runs `work` so that it can be interrupted, and returns what it raised."""
        try:
            try:
                self.armed = True
                self._deliver()
                work()
            finally:
                self.armed = False
        except BaseException as error:
            self.armed = False
            return error
        return None

    def reset(self) -> None:
        self.armed, self.is_deferred, self._aborted_at, self._holds = False, False, None, []

    def begin_abort(self) -> None:
        self._aborted_at = self._aborted_at or time.monotonic()

    def send(self) -> None:
        """The caller has to repeat this, since an exception raised inside `__del__` is lost."""
        if self.armed and not self.is_held:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def hold(
        self, patience: float = math.inf, is_needed: Callable[[], bool] = lambda: True
    ) -> Hold:
        """Hold off an abort until `release`, or until it is `patience` seconds old."""
        outermost = not self._holds
        self._holds.append(hold := Hold(patience, is_needed))
        if outermost and self.aborting and self.armed:
            self.release(deliver=False)
            raise RankShouldRestart
        return hold

    def break_holds(self) -> None:
        """Ends all holds, and interrupts the main thread as soon as its blocking call returns."""
        self._holds = []
        self.send()

    def release(self, *, deliver: bool = True) -> None:
        """End the last hold."""
        del self._holds[-1:]
        if deliver:
            self._deliver_here()

    @contextmanager
    def held(self, patience: float = math.inf) -> Iterator[None]:
        hold = self.hold(patience)
        try:
            yield
        finally:
            # A hold that began inside the block may outlast it, so this one need not be the last.
            with suppress(ValueError):
                self._holds.remove(hold)
        self._deliver_here()

    def _deliver_here(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._deliver()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not _is_bad_moment(frame):
            self._deliver()

    def _deliver(self) -> None:
        is_due = self.armed and self.aborting and not (self.is_held or self.is_deferred)
        if is_due and not _is_unwinding():
            raise RankShouldRestart


def _is_unwinding() -> bool:
    """Whether the function is cleaning up after an interrupt, which it is left to finish."""
    error = sys.exc_info()[1]
    if isinstance(error, GeneratorExit):
        return True
    for _ in range(32):
        if error is None or isinstance(error, RankShouldRestart):
            break
        error = error.__context__
    return isinstance(error, RankShouldRestart)


def _is_bad_moment(frame: FrameType | None) -> bool:
    """A module that was interrupted half way often cannot be imported again.

    A loader that is being freed would print the interrupt, and leave its workers running.
    """
    while frame is not None and frame.f_code is not Interrupt.run_armed.__code__:
        code = frame.f_code
        is_ending_workers = code.co_name == "__del__" and code.co_filename.endswith("dataloader.py")
        if is_ending_workers or code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
