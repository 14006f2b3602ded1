"""Frees threads that are blocked in gloo, which none of torch's abort calls does.

Each gloo group has an event loop, whose epoll set holds exactly that group's sockets. Once they
read as closed, gloo fails whatever waits on them, except an operation that is half sent or half
received, or whose write fails: nothing ever wakes that. So a socket is cut only when it is quiet,
and a copy of it goes on taking what the peer sends, until the peer has had time to cut its own.
"""

import ctypes
import os
import re
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_BUILDER_NAME = "nvres-gloo"
_LOOP_NAMES = ("gloo_tcp_loop", _BUILDER_NAME)
_WATCHED = re.compile(r"^tfd:\s*(\d+)\s+events:\s*([0-9a-f]+).*\bino:([0-9a-f]+)", re.MULTILINE)
_LOOKS = 200
_LOOK_SECONDS = 0.001
_QUIET_SECONDS = 0.004
_BULK_BYTES, _QUIET_SECONDS_AFTER_BULK = 512 * 1024, 0.15
"""The sender of a large tensor may only have paused."""
_MOST_SECONDS_TO_QUIET = 10.0
_SECONDS_KEPT_OPEN = 1.0
"""No longer, because a peer inside `atomic()` may be waiting for this rank."""
_TCP_BYTES = struct.Struct("120xQQ")
_ATTACH_FILTER, _DETACH_FILTER = 26, 27
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
"""A socket filter of one instruction: return 0."""

_cutting = threading.Lock()
_cuts: list["_Cut"] = []


def mark_this_thread() -> None:
    """Before it builds a group. Not every build names its loop, which then inherits this name."""
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_text(_BUILDER_NAME)


def cut_connections() -> None:
    with _cutting:
        epolls = [epoll for loop in _loops() if (epoll := _epoll_of(loop))]
        done = {inode for cut in _cuts for inode in cut.copies}
        wanted = (watched for watched in _watched(epolls) if watched[2] not in done)
        copies = {inode: copy for fd, _, inode in wanted if (copy := _copy(fd, inode))}
        if copies:
            _cuts.append(_Cut(epolls, copies))


def let_go() -> None:
    """Close the copies now: all ranks have cut their sockets, or this one is leaving."""
    with _cutting:
        while _cuts:
            _cuts.pop().end()


class _Cut:
    def __init__(self, epolls: list[Path], copies: dict[int, socket.socket]) -> None:
        self.copies, self._epolls = copies, epolls
        self._ended = threading.Event()
        deadline = time.monotonic() + _MOST_SECONDS_TO_QUIET
        while True:
            moved = self._await_quiet(deadline)
            # From here until gloo has seen the end, no message may begin to arrive.
            for copy in copies.values():
                _drop_arrivals(copy)
            if (
                self._bytes_moved() == moved and not self._has_work()
            ) or time.monotonic() > deadline:
                break
            for copy in copies.values():
                _take_arrivals(copy)
        for copy in copies.values():
            with suppress(OSError):
                copy.shutdown(socket.SHUT_RD)
        self._thread = threading.Thread(target=self._drain, name="nvres-drain", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join()

    def _await_quiet(self, deadline: float) -> int:
        moved_at = time.monotonic()
        first = last = self._bytes_moved()
        while (now := time.monotonic()) < deadline:
            moved = self._bytes_moved()
            if moved != last or self._has_work():
                last, moved_at = moved, now
            bulk = moved - first >= _BULK_BYTES
            if now - moved_at >= (_QUIET_SECONDS_AFTER_BULK if bulk else _QUIET_SECONDS):
                break
            time.sleep(_QUIET_SECONDS / 2)
        return last

    def _bytes_moved(self) -> int:
        total = 0
        for copy in self.copies.values():
            with suppress(OSError, struct.error):
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size)
                total += sum(_TCP_BYTES.unpack(info))
        return total

    def _has_work(self) -> bool:
        """Whether gloo has something left to write, or something to read."""
        for _, events, inode in _watched(self._epolls):
            if copy := self.copies.get(inode):
                with suppress(OSError):
                    if events & select.EPOLLOUT or copy.recv(1, socket.MSG_PEEK):
                        return True
        return False

    def _drain(self) -> None:
        deadline = time.monotonic() + _SECONDS_KEPT_OPEN
        while not self._ended.wait(0.01) and time.monotonic() < deadline:
            still_read = {inode for _, _, inode in _watched(self._epolls)}
            for inode in self.copies.keys() - still_read:
                _take_arrivals(self.copies[inode])
                with suppress(OSError):
                    while self.copies[inode].recv(1 << 20):
                        deadline = time.monotonic() + _SECONDS_KEPT_OPEN
        for copy in self.copies.values():
            _take_arrivals(copy)
            copy.close()


def _drop_arrivals(connection: socket.socket) -> None:
    """TCP sends them again later."""
    with suppress(OSError):
        program = struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))
        connection.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)


def _take_arrivals(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, _DETACH_FILTER, 0)


def _copy(descriptor: int, inode: int) -> socket.socket | None:
    """None for a listener, and if the descriptor has since been closed or reused."""
    try:
        duplicate = os.dup(descriptor)
    except OSError:
        return None
    with suppress(OSError):
        if os.fstat(duplicate).st_ino == inode:
            copy = socket.socket(fileno=duplicate)
            if not copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                copy.setblocking(False)
                return copy
            copy.detach()
    os.close(duplicate)
    return None


def _watched(epolls: list[Path]) -> Iterator[tuple[int, int, int]]:
    """Descriptor, events and inode of each."""
    for epoll in epolls:
        with suppress(OSError):
            for descriptor, events, inode in _WATCHED.findall(epoll.read_text()):
                yield int(descriptor), int(events, 16), int(inode, 16)


def _loops() -> Iterator[Path]:
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (task / "comm").read_bytes().decode(errors="replace").strip() in _LOOP_NAMES:
                yield task


def _epoll_of(loop: Path) -> Path | None:
    """The loop shows its epoll descriptor only while it sleeps in that system call."""
    looks = _LOOKS
    while looks > 0:
        try:
            call = (loop / "syscall").read_text().split()
        except OSError:
            break
        with suppress(OSError, IndexError, ValueError):
            descriptor = int(call[1], 16)
            if "eventpoll" in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
                return Path(f"/proc/self/fdinfo/{descriptor}")
        looks -= 1 if call[:1] == ["running"] else _LOOKS // 10  # Asleep elsewhere: hardly a loop.
        time.sleep(_LOOK_SECONDS)
    return None
