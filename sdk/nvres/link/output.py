"""Keeps the end of a rank's output in memory that outlives the rank, for its agent to read.

The rank's descriptors 1 and 2 lead to a copier (`output_copier.py`). Each is a terminal if it was
one before, and else a pipe. If both led to the same place they share one, which keeps their order.
"""

import atexit
import ctypes
import functools
import os
import signal
import subprocess
import sys
import termios
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from nvres.link import output_copier
from nvres.link.exec_socket import ExecSettings
from nvres.link.output_copier import ALL_CLOSED, CHUNK_BYTES, HEADER, RING_BYTES
from nvres.link.output_files import FilesBehindPipes
from nvres.log import log, warn_once
from nvres.wire.processes import birth_of, is_running

_NAME = "nvres-output"
COPIER = ["-I", "-S", "-", _NAME]
"""How a copier's command line goes on after the interpreter."""
DELIVERY_SECONDS = 10.0
"""How long an exit waits for a destination that takes no more. The copier goes on after that."""
_SOURCE = Path(output_copier.__file__).read_bytes()
"""Read now, since nvres may be reinstalled while a job runs."""
_MOST_REPLACEMENTS = 3
_CLOSE_ON_EXEC = 1
_OUTPUT_FLAGS = 1
"""Their place among a terminal's attributes."""
_libc = ctypes.CDLL(None, use_errno=True)


class Label(msgspec.Struct, frozen=True, array_like=True):
    """Whose output a ring holds. A rank that makes its own ring knows only the time."""

    started: float
    initial_rank: int = 0
    incarnation: int = 0


class Header(NamedTuple):
    """What a copier says of itself."""

    pid: int
    end: int
    is_waiting: int
    dropped: int
    """How many bytes the destinations have refused."""
    error: int
    """The errno of the last refusal."""
    closed: int
    """A bit for each stream that it has closed."""


class Ring:
    """The reading side of a copier's memory. Offsets count all bytes that there have been."""

    def __init__(self, descriptor: int, label: Label) -> None:
        self.descriptor, self.label = descriptor, label

    def __del__(self, close: object = os.close) -> None:
        close(self.descriptor)  # type: ignore[operator]

    @classmethod
    def create(cls, label: Label) -> "Ring":
        name = _NAME.encode() + msgspec.json.encode(label)
        # Some of conda's Pythons were built without os.memfd_create.
        if (descriptor := _libc.memfd_create(name, _CLOSE_ON_EXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        ring = cls(descriptor, label)
        os.ftruncate(descriptor, HEADER.size + RING_BYTES)
        return ring

    @classmethod
    def held_by(cls, pid: int) -> Iterator["Ring"]:
        with suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if (name := str(link.readlink())).startswith(prefix := f"/memfd:{_NAME}"):
                        text = name.removeprefix(prefix).removesuffix(" (deleted)")
                        yield cls(os.open(link, os.O_RDONLY), msgspec.json.decode(text, type=Label))

    @property
    def end(self) -> int:
        return self.header().end

    @property
    def has_lost_copier(self) -> bool:
        pid = self.header().pid
        return bool(pid) and birth_of(pid) is None and self.header().closed != ALL_CLOSED

    def read(self, start: int, most: int) -> tuple[int, bytes]:
        """Returns where the bytes begin, which is later than `start` if some were overwritten."""
        start = min(max(start, self._oldest()), end := self.end)
        place, count = start % RING_BYTES, min(end - start, most)
        data = os.pread(self.descriptor, count, HEADER.size + place)
        data += os.pread(self.descriptor, count - len(data), HEADER.size)
        overtaken = max(self._oldest() - start, 0)
        return start + overtaken, data[overtaken:]

    def await_copier(self, deadline: float) -> None:
        """Returns when all that has been written so far is in the ring and at its destination."""
        while time.monotonic() < deadline:
            pid = (header := self.header()).pid
            # A write makes a waiting copier runnable at once, however long it then lacks a CPU.
            is_idle = header.is_waiting and not is_running(pid) and self.header() == header
            if is_idle or (pid and birth_of(pid) is None):
                return
            time.sleep(0.001)

    def _oldest(self) -> int:
        return max(self.end + CHUNK_BYTES - RING_BYTES, 0)

    def header(self) -> Header:
        return Header(*HEADER.unpack(os.pread(self.descriptor, HEADER.size, 0)))


class Capture:
    """A rank's copier, as the process that has started it sees it."""

    def __init__(self, destinations: Sequence[int], label: Label, *, detach: bool = False) -> None:
        """Takes where 1 and 2 were to lead. What is written before the copier runs waits for it."""
        if os.path.sameopenfile(*destinations):
            destinations = destinations[:1]
        self.ring, self._replacements = Ring.create(label), 0
        self._streams: list[tuple[int, int]] = []
        """Each one's source and destination, which a new copier would need."""
        with ExitStack() as opened, ExitStack() as kept:
            inlets = []
            for destination in destinations:
                outlet, inlet = _terminal_like(destination) if os.isatty(destination) else os.pipe()
                opened.callback(os.close, inlet)
                kept.callback(os.close, outlet)
                kept.callback(os.close, copy := os.dup(destination))
                self._streams.append((outlet, copy))
                inlets.append(inlet)
            self.copier = self._start_copier("detached" if detach else "child")
            self.descriptors = os.dup(inlets[0]), os.dup(inlets[-1]), os.dup(self.ring.descriptor)
            """For `write_to`: the rank's new 1 and 2, and the ring. The caller closes these."""
            kept.pop_all()
        self._open = set(self._streams)

    def await_start(self) -> None:
        """Raises OSError, and closes all descriptors, if the copier can't run."""
        while (code := self.copier.poll()) is None and not self.ring.header().pid:
            time.sleep(0.001)
        if code:
            self.release()
            for descriptor in self.descriptors:
                os.close(descriptor)
            raise OSError(f"`{sys.executable} -I` exited with {code}")

    def tend(self) -> None:
        """Replaces a copier that has died. Call it often, or else call `release`."""
        code, closed = self.copier.poll(), self.ring.header().closed
        if not self._open:
            return
        # The rank learns that a destination has hung up only when we too have closed its pipe.
        self._close({each for place, each in enumerate(self._streams) if closed >> place & 1})
        if code is None:
            return
        if code and self._open:
            sequel = "Its next write will fail, by no fault of its own; try --no-logs."
            with suppress(OSError):
                if self._replacements < _MOST_REPLACEMENTS:
                    self._replace_copier()
                    sequel = "Another takes over, and a few lines may be missing."
            died = "the process that passes on the output of rank %d died (code %d). %s"
            log.warning(died, self.ring.label.initial_rank, code, sequel)
        if self.copier.returncode is not None:
            self.release()

    def release(self) -> None:
        """Leaves the pipes to the copier alone."""
        self._close(self._open)

    def _close(self, streams: set[tuple[int, int]]) -> None:
        for source, destination in streams & self._open:
            os.close(source)
            os.close(destination)
        self._open = self._open - streams

    def _replace_copier(self) -> None:
        self._replacements += 1
        self._streams = [each for each in self._streams if each in self._open]
        blank = self.ring.header()._replace(pid=0, is_waiting=False, closed=0)
        os.pwrite(self.ring.descriptor, HEADER.pack(*blank), 0)
        self.copier = self._start_copier("child")

    def _start_copier(self, how: str) -> "subprocess.Popen[bytes]":
        """It inherits blocked signals, since a scheduler sends its own to a job's every process."""
        descriptors = [self.ring.descriptor, *(end for each in self._streams for end in each)]
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            copier = subprocess.Popen(
                [sys.executable, *COPIER, how, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        assert copier.stdin is not None
        with suppress(BrokenPipeError), copier.stdin:  # Its exit code tells of that.
            copier.stdin.write(_SOURCE)
        return copier


def write_to(descriptors: Sequence[int]) -> None:
    """Makes a capture's descriptors this process's 1 and 2."""
    *inlets, memory = descriptors
    os.set_inheritable(memory, False)
    ring = Ring(memory, Label(0))
    files = FilesBehindPipes(lambda: ring.await_copier(time.monotonic() + DELIVERY_SECONDS))
    for number, inlet in enumerate(inlets, 1):
        files.add(number, inlet)
        os.dup2(inlet, number)
        os.close(inlet)
    files.install()


@functools.cache
def capture_under_exec() -> None:
    """For a rank that `nvres-run` has not started. Without `nvres exec`, it does nothing."""
    if (settings := ExecSettings.find()) is None or not settings.logs:
        return
    try:
        # DeepSpeed and Ray end a rank's whole tree, and the copier has to outlive the rank.
        capture = Capture((1, 2), Label(time.time()), detach=True)
        capture.copier.wait()
        capture.await_start()
    except OSError as error:
        warn_no_capture(error)
        return
    capture.release()
    write_to(capture.descriptors)
    atexit.register(lambda: capture.ring.await_copier(time.monotonic() + DELIVERY_SECONDS))


def warn_no_capture(error: OSError) -> None:
    warn_once("output", f"`nvres logs` will lack a rank's output: {error}. Training goes on.")


def _terminal_like(terminal: int) -> tuple[int, int]:
    attributes = termios.tcgetattr(terminal)
    attributes[_OUTPUT_FLAGS] &= ~termios.OPOST  # The real one turns "\n" into "\r\n".
    outlet, inlet = os.openpty()
    termios.tcsetattr(inlet, termios.TCSANOW, attributes)
    output_copier.copy_size(terminal, inlet)
    return outlet, inlet
