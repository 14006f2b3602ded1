"""How the agent, the launcher and the fork server handle the signals that a job gets."""

import ctypes
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from signal import Signals
from types import FrameType
from typing import Any

from nvres.agent.supervisor import SendSignal
from nvres.wire.processes import ProcessHandle

STOPPING = (Signals.SIGTERM, Signals.SIGINT, Signals.SIGHUP, Signals.SIGQUIT)
FORWARDED = (Signals.SIGUSR1, Signals.SIGUSR2)
SET_PARENT_DEATH_SIGNAL, SET_NAME, SET_CHILD_SUBREAPER = 1, 15, 36
prctl = ctypes.CDLL(None).prctl


def dying_with_this_process() -> Callable[[], None]:
    """Returns what a child calls to have the kernel kill it when its parent is gone."""
    parent = os.getpid()

    def in_child() -> None:
        prctl(SET_PARENT_DEATH_SIGNAL, int(Signals.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    return in_child


@contextmanager
def handled(numbers: Iterable[Signals], handler: Callable[[Signals], None]) -> Iterator[None]:
    """Off the main thread, where Python allows no handler, this does nothing."""
    with ExitStack() as stack:
        for number in (
            _heeded(numbers) if threading.current_thread() is threading.main_thread() else ()
        ):
            before = signal.signal(number, lambda got, _: handler(Signals(got)))
            stack.callback(signal.signal, number, before)
        yield


def exit_on(stopping: Iterable[Signals]) -> None:
    """For a launcher that has no workers yet, and so has nothing to wait for or to forward to."""

    def leave(number: int, frame: FrameType | None) -> None:
        with suppress(OSError):
            os.write(2, f"nvres: stopped by {Signals(number).name}\n".encode())
        os._exit(1)

    for number in FORWARDED:
        signal.signal(number, lambda *_: None)
    for number in _heeded(stopping):
        signal.signal(number, leave)


def stop_ignoring(stopping: Iterable[Signals]) -> None:
    """A script's `&` ignores SIGINT and SIGQUIT, but workers must heed what is passed to them."""
    for number in _heeded(stopping):
        if signal.getsignal(number) is signal.SIG_IGN:
            usual = signal.default_int_handler if number is Signals.SIGINT else signal.SIG_DFL
            signal.signal(number, usual)


def send(action: SendSignal) -> None:
    process = ProcessHandle(action.process.pid, action.process.born or None)
    process.send_signal(action.signal, to_group=action.to_group)


def from_scheduler(received: list[Signals]) -> list[Signals]:
    """For the agent and the fork server. Only Slurm signals them, along with every worker."""
    return [n for n in received if n is not Signals.SIGCHLD and "SLURM_JOB_ID" in os.environ]


class SignalQueue:
    """Queues signals for a loop that waits on `fileno()`, and lets threads wake that loop."""

    def __init__(self, numbers: Iterable[Signals]) -> None:
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._received: deque[Signals] = deque()
        self._before: dict[Signals, Any] = {}
        self.add(numbers)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)

    def add(self, numbers: Iterable[Signals]) -> None:
        for number in _heeded(numbers):
            self._before.setdefault(number, signal.signal(number, self._note))

    def fileno(self) -> int:
        return self._reader

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._writer, b"\0")

    def take(self) -> list[Signals]:
        with suppress(BlockingIOError):
            os.read(self._reader, 65536)
        return [self._received.popleft() for _ in range(len(self._received))]

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._before.items():
            signal.signal(number, handler)
        os.close(self._reader)
        os.close(self._writer)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received.append(Signals(number))


def _heeded(numbers: Iterable[Signals]) -> set[Signals]:
    under_nohup = signal.getsignal(Signals.SIGHUP) is signal.SIG_IGN
    return set(numbers) - ({Signals.SIGHUP} if under_nohup else set())
