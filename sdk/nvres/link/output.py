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
from dataclasses import dataclass
from pathlib import Path

import msgspec

from nvres.link import output_copier
from nvres.link.exec_socket import ExecSettings
from nvres.link.output_copier import CHUNK_BYTES, HEADER, RING_BYTES
from nvres.log import warn_once
from nvres.wire.processes import birth_of, is_running

_NAME = "nvres-output"
COPIER = ["-S", "-", _NAME]
"""How a copier's command line goes on after the interpreter."""
DELIVERY_SECONDS = 10.0
"""How long an exit waits for a destination that takes no more. The copier goes on after that."""
_SOURCE = Path(output_copier.__file__).read_bytes()
"""Read now, since nvres may be reinstalled while a job runs."""
_CLOSE_ON_EXEC = 1
_OUTPUT_FLAGS = 1
"""Their place among a terminal's attributes."""
_libc = ctypes.CDLL(None, use_errno=True)


class Label(msgspec.Struct, frozen=True, array_like=True):
    """Whose output a ring holds. A rank that makes its own ring knows only the time."""

    started: float
    initial_rank: int = 0
    incarnation: int = 0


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
        return self._header()[1]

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
            header = pid, _, is_waiting = self._header()
            # A write makes a waiting copier runnable at once, however long it then lacks a CPU.
            is_idle = is_waiting and not is_running(pid) and self._header() == header
            if is_idle or (pid and birth_of(pid) is None):
                return
            time.sleep(0.001)

    def _oldest(self) -> int:
        return max(self.end + CHUNK_BYTES - RING_BYTES, 0)

    def _header(self) -> tuple[int, int, int]:
        return HEADER.unpack(os.pread(self.descriptor, HEADER.size, 0))


@dataclass(frozen=True)
class Capture:
    ring: Ring
    copier: "subprocess.Popen[bytes]"
    descriptors: tuple[int, int]
    """The rank's new 1 and 2. The caller closes these."""

    @classmethod
    def start(cls, destinations: Sequence[int], label: Label, *, detach: bool = False) -> "Capture":
        """Takes where 1 and 2 were to lead. What is written before the copier runs waits for it."""
        if os.path.sameopenfile(*destinations):
            destinations = destinations[:1]
        ring, ends, inlets = Ring.create(label), [], []
        with ExitStack() as opened:
            for destination in destinations:
                outlet, inlet = _terminal_like(destination) if os.isatty(destination) else os.pipe()
                opened.callback(os.close, outlet)
                opened.callback(os.close, inlet)
                opened.callback(os.close, copy := os.dup(destination))
                ends += [outlet, copy]
                inlets.append(inlet)
            copier = _start_copier("detached" if detach else "child", [ring.descriptor, *ends])
            return cls(ring, copier, (os.dup(inlets[0]), os.dup(inlets[-1])))


def write_to(descriptors: Sequence[int]) -> None:
    """Makes a capture's descriptors this process's 1 and 2."""
    for number, descriptor in enumerate(descriptors, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)


@functools.cache
def capture_under_exec() -> None:
    """For a rank that `nvres-run` has not started. Without `nvres exec`, it does nothing."""
    if (settings := ExecSettings.find()) is None or not settings.logs:
        return
    try:
        # DeepSpeed and Ray end a rank's whole tree, and the copier has to outlive the rank.
        capture = Capture.start((1, 2), Label(time.time()), detach=True)
        if capture.copier.wait() != 0:
            for descriptor in capture.descriptors:
                os.close(descriptor)
            raise OSError(f"{sys.executable} exited with {capture.copier.returncode}")
    except OSError as error:
        warn_no_capture(error)
        return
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


def _start_copier(how: str, descriptors: list[int]) -> "subprocess.Popen[bytes]":
    """It inherits blocked signals, since a scheduler sends its own to every process of a job."""
    source, writer = os.pipe()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        os.write(writer, _SOURCE)
        return subprocess.Popen(
            [sys.executable, *COPIER, how, *map(str, descriptors)],
            stdin=source,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        )
    finally:
        os.close(source)
        os.close(writer)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
