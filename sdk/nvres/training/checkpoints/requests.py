"""Requests to save, from an operator or by SIGTERM, which each rank hears at its own moment."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

from nvres.log import log
from nvres.rank.progress import Progress
from nvres.rank.runtime import Runtime
from nvres.training.peers import Peers
from nvres.wire.restarts import Order

_SHARE_OF_TIME = 0.005
_MAX_SECONDS_APART = 1.0
_MAX_STEPS_APART = 32
_RESTART_WAIT_SECONDS = 120
_EXIT_CODE = 128 + signal.SIGTERM


def steps_between_polls(step_seconds: float, poll_seconds: float) -> int:
    seconds = min(poll_seconds / _SHARE_OF_TIME, _MAX_SECONDS_APART)
    return max(1, min(int(seconds / max(step_seconds, 1e-9)), _MAX_STEPS_APART))


class SavePoll:
    """Agrees on requests by one small all-reduce at each boundary, or fewer if steps are short."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._stride = 1
        self._steps = 0
        self._took = 0.0
        self._ended = time.monotonic()

    def any(self, *wishes: bool, now: bool = False) -> list[bool]:
        """Whether any rank has each wish, or all False between polls. All ranks agree on `now`."""
        self._steps += 1
        if self._steps < self._stride and not now:
            return [False] * len(wishes)
        began = time.monotonic()
        stride = steps_between_polls((began - self._ended) / self._steps, self._took)
        # Use the shortest stride: the rank that came last measured the poll without any waiting.
        *results, least = self._peers.maximum(*map(int, wishes), -stride)
        self._stride, self._steps, self._ended = -least, 0, time.monotonic()
        self._took = self._ended - began
        return [bool(result) for result in results]


@contextmanager
def not_a_hang(progress: Progress) -> Iterator[None]:
    """Suspends hang detection, for work whose length the storage decides."""
    progress.protections += 1
    try:
        yield
    finally:
        progress.protections = max(0, progress.protections - 1)


def await_restart(runtime: Runtime, peers: Peers, is_ending: Callable[[], bool] = bool) -> None:
    """Reports the checkpoint that an operator waits for, and then takes no step that would be lost.

    Every rank calls it, and none reports before all have, since one may write for all.
    Without a Wrapper the restart comes as SIGTERM. A caller that puts that off passes `is_ending`.
    """
    # An order without the request may be older than it, or may withdraw it. The peers know which.
    order = runtime.protocol.order
    [asked] = peers.maximum(_number(order) if order and order.save else -1)
    runtime.report_saved()
    deadline = time.monotonic() + _RESTART_WAIT_SECONDS
    with not_a_hang(runtime.progress):
        while time.monotonic() < deadline:
            order = runtime.protocol.order
            goes_on = order and order.action in ("run", "carry_on") and _number(order) > asked
            if is_ending() or (goes_on and not runtime.save_wanted):
                return
            time.sleep(0.02)
    log.warning("the restart that this checkpoint was saved for never came, so training goes on")


def _number(order: Order) -> int:
    """A later order has a higher one."""
    return order.term << 32 | order.serial


class DeferredSigterm:
    """Puts SIGTERM off until the state is saved, for at most `grace` seconds.

    It does nothing off the main thread, or where the signal is ignored.
    """

    _installed: ClassVar[list["DeferredSigterm"]] = []

    def __init__(self, grace: float) -> None:
        self.received = False
        self._grace = grace
        self._closed = threading.Event()
        self._previous: Any = signal.getsignal(signal.SIGTERM)
        on_main = threading.current_thread() is threading.main_thread()
        if not on_main or self._previous in (signal.SIG_IGN, None):
            return
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        threading.Thread(target=self._watch, args=(reader,), name="nvres-term", daemon=True).start()
        # Python's handler can't run while a collective blocks. This descriptor is written anyway.
        self._previous_descriptor = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if self._previous_descriptor != -1:
            signal.set_wakeup_fd(self._previous_descriptor)
        self._installed.append(self)
        signal.signal(signal.SIGTERM, self._note)

    def deliver(self) -> None:
        """Acts on the signal once the state is saved: exits, or calls the script's own handler."""
        if self.received:
            self.received = False
            if not callable(self._previous):
                raise SystemExit(_EXIT_CODE)
            self._previous(signal.SIGTERM, None)

    def close(self) -> None:
        """Removes the handler, and raises again a signal that came too late for a save."""
        if self in self._installed and threading.current_thread() is threading.main_thread():
            self._uninstall()
            self._closed.set()
            if self.received:
                for stream in (sys.stdout, sys.stderr):
                    with suppress(OSError, ValueError):
                        stream.flush()
                signal.raise_signal(signal.SIGTERM)

    def _note(self, *_: object) -> None:
        self.received = True
        with suppress(OSError):
            os.write(self._writer, bytes([signal.SIGTERM]))

    def _uninstall(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._previous)
        if (current := signal.set_wakeup_fd(-1)) not in (self._writer, -1):
            signal.set_wakeup_fd(current)
        self._installed.remove(self)
        os.close(self._writer)

    def _watch(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as signals:
            while numbers := signals.read(64):
                if signal.SIGTERM in numbers:
                    self._on_own_thread()

    def _on_own_thread(self) -> None:
        # A script with its own handler may not want to exit.
        if not callable(self._previous) and not self._closed.wait(self._grace):
            log.error("nothing was saved within %g s of SIGTERM; exiting", self._grace)
            os._exit(_EXIT_CODE)

    @classmethod
    def _after_fork(cls) -> None:
        for sigterm in reversed(cls._installed):
            sigterm._uninstall()


os.register_at_fork(after_in_child=DeferredSigterm._after_fork)
