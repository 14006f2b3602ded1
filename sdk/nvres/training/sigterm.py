"""Puts SIGTERM off until the state is saved, but never for good."""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, ClassVar

from nvres.log import log

_EXIT_CODE = 128 + signal.SIGTERM


class Sigterm:
    """Does nothing off the main thread, or where the signal is ignored."""

    _installed: ClassVar[list["Sigterm"]] = []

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

    def obey(self) -> None:
        """The state is saved. A handler that the script had set decides what follows."""
        if self.received:
            self.received = False
            if not callable(self._previous):
                raise SystemExit(_EXIT_CODE)
            self._previous(signal.SIGTERM, None)

    def close(self) -> None:
        """A signal that found no boundary to save at now does what it would have done."""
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
                # A script with a handler of its own may mean to live on.
                fatal = signal.SIGTERM in numbers and not callable(self._previous)
                if fatal and not self._closed.wait(self._grace):
                    log.error("nothing was saved within %g s of SIGTERM; exiting", self._grace)
                    os._exit(_EXIT_CODE)

    @classmethod
    def _after_fork(cls) -> None:
        for sigterm in reversed(cls._installed):
            sigterm._uninstall()


os.register_at_fork(after_in_child=Sigterm._after_fork)


def outlive_sigterm() -> None:
    """For a loader's worker, whose death would raise in its rank before that could save.

    Schedulers signal every process of a job. The worker still obeys its own parent.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_parent, name="nvres-term", daemon=True).start()
