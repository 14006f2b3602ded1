"""Frees threads that are blocked in gloo, which none of torch's abort calls does.

Each gloo group has an event loop, whose epoll set holds exactly that group's sockets. Once they
read as closed, gloo fails whatever waits on them, except an operation that is half sent or half
received, or whose write fails: nothing ever wakes that. So a socket is cut only when it is quiet,
and a copy of it goes on taking what the peer sends, until the peer has had time to cut its own.

Where `/proc` does not show epoll sets, as under gVisor, gloo's sockets are known by their options.
"""

import ctypes
import os
import re
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nvres import descriptors

UNSEEN = (
    "/proc does not show what gloo waits on, as under gVisor, so a rank that is in the middle of a "
    "transfer may not be freed, and is then ended at hard_timeout"
)
_BUILDER_NAME = "nvres-gloo"
_LOOP_NAMES = ("gloo_tcp_loop", _BUILDER_NAME)
_WATCHED = re.compile(r"^tfd:\s*(\d+)\s+events:\s*([0-9a-f]+).*\bino:([0-9a-f]+)", re.MULTILINE)
_LOOKS = 200
_LOOK_SECONDS = 0.001
_QUIET_SECONDS = 0.004
_BULK_BYTES, _QUIET_SECONDS_AFTER_BULK = 512 * 1024, 0.15
"""After a large transfer the wait is longer, since the sender may only have paused."""
_MOST_SECONDS_TO_QUIET = 10.0
_MOST_MS_UNREAD = 500
"""Gloo never reads what comes for an operation that has failed, so that is not waited for."""
_SECONDS_KEPT_OPEN = 1.0
"""It is short, because a peer inside `atomic()` may be waiting for this rank."""
_TCP_INFO = struct.Struct("52xI64xQQ")
_ATTACH_FILTER, _DETACH_FILTER = 26, 27
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
"""A socket filter of one instruction: return 0."""

_Watch = Callable[[], Iterator[tuple[int, int, int]]]
"""Gives the descriptor, the awaited events and the inode of each of gloo's sockets."""


class _Traffic(NamedTuple):
    """What `_TCP_INFO` takes from the kernel's `tcp_info`."""

    ms_since_arrival: int
    acknowledged: int
    received: int


_cutting = threading.Lock()
_cuts: list["_Cut"] = []


def mark_this_thread() -> None:
    """Call before building a group. Gloo's loop inherits this name if gloo gives it none."""
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_text(_BUILDER_NAME)


def waits_are_shown() -> bool:
    """Whether `/proc` has a thread's system call and the members of an epoll set."""
    with suppress(OSError), select.epoll() as epoll, socket.socket() as member:
        epoll.register(member)
        Path("/proc/thread-self/syscall").read_bytes()
        return any(_watched([Path(f"/proc/self/fdinfo/{epoll.fileno()}")]))
    return False


def cut_connections() -> None:
    with _cutting:
        if waits_are_shown():
            epolls = [epoll for loop in _loops() if (epoll := _epoll_of(loop))]
            watch, quiet = partial(_watched, epolls), _QUIET_SECONDS
        else:
            # Such a kernel may not count bytes either, so any transfer could be a large one.
            watch, quiet = partial(_still_open, _by_options()), _QUIET_SECONDS_AFTER_BULK
        done = {inode for cut in _cuts for inode in cut.copies}
        wanted = (watched for watched in watch() if watched[2] not in done)
        copies = {inode: copy for fd, _, inode in wanted if (copy := _copy(fd, inode))}
        if copies:
            _cuts.append(_Cut(watch, copies, quiet))


def close_cut_connections() -> None:
    """Closes the copies. Call once all ranks have cut their sockets, or this one is leaving."""
    with _cutting:
        while _cuts:
            _cuts.pop().end()


class _Cut:
    """Shuts sockets down for reading once they are quiet, and then drains their copies."""

    def __init__(self, watch: _Watch, copies: dict[int, socket.socket], quiet: float) -> None:
        self.copies, self._watch, self._quiet_seconds = copies, watch, quiet
        self._ended = threading.Event()
        deadline = time.monotonic() + _MOST_SECONDS_TO_QUIET
        while True:
            moved = self._await_quiet(deadline)
            # From here until gloo has seen the end, no message may begin to arrive.
            for copy in copies.values():
                _drop_arrivals(copy)
            is_still_quiet = self._bytes_moved() == moved and not self._has_work()
            if is_still_quiet or time.monotonic() > deadline:
                break
            for copy in copies.values():
                _accept_arrivals(copy)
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
            is_paused = any(map(_may_have_paused, self.copies.values()))
            if moved != last or is_paused or self._has_work():
                last, moved_at = moved, now
            bulk = moved - first >= _BULK_BYTES
            if now - moved_at >= (_QUIET_SECONDS_AFTER_BULK if bulk else self._quiet_seconds):
                break
            time.sleep(_QUIET_SECONDS / 2)
        return last

    def _bytes_moved(self) -> int:
        return sum(
            each.acknowledged + each.received for each in map(_traffic, self.copies.values())
        )

    def _has_work(self) -> bool:
        """Whether gloo has something left to write, or something to read."""
        for _, events, inode in self._watch():
            if copy := self.copies.get(inode):
                is_recent = _traffic(copy).ms_since_arrival < _MOST_MS_UNREAD
                with suppress(OSError):
                    if events & select.EPOLLOUT or (is_recent and copy.recv(1, socket.MSG_PEEK)):
                        return True
        return False

    def _drain(self) -> None:
        deadline = time.monotonic() + _SECONDS_KEPT_OPEN
        while not self._ended.wait(0.01) and time.monotonic() < deadline:
            still_read = {inode for _, _, inode in self._watch()}
            for inode in self.copies.keys() - still_read:
                _accept_arrivals(self.copies[inode])
                with suppress(OSError):
                    while self.copies[inode].recv(1 << 20):
                        deadline = time.monotonic() + _SECONDS_KEPT_OPEN
        for copy in self.copies.values():
            _accept_arrivals(copy)
            copy.close()


def _traffic(connection: socket.socket) -> _Traffic:
    with suppress(OSError, struct.error):
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        return _Traffic(*_TCP_INFO.unpack(info))
    return _Traffic(0, 0, 0)


def _may_have_paused(connection: socket.socket) -> bool:
    """Whether the peer may be waiting for a core, halfway through a message that is too large for
    its socket's buffer. Only this host's cores can be seen."""
    traffic = _traffic(connection)
    is_recent = traffic.ms_since_arrival < 1000 * _QUIET_SECONDS_AFTER_BULK
    if is_recent and traffic.received >= _BULK_BYTES:
        with suppress(OSError):
            is_local = connection.getpeername()[0] == connection.getsockname()[0]
            return not is_local or _runnable_threads() > len(os.sched_getaffinity(0))
    return False


def _runnable_threads() -> int:
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])


def _drop_arrivals(connection: socket.socket) -> None:
    """Discards incoming packets, which the peer's TCP sends again later."""
    with suppress(OSError):
        program = struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))
        connection.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)


def _accept_arrivals(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, _DETACH_FILTER, 0)


def _copy(descriptor: int, inode: int) -> socket.socket | None:
    """Duplicates a socket. None for a listener, or if the descriptor was closed or reused."""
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
    for epoll in epolls:
        with suppress(OSError):
            for descriptor, events, inode in _WATCHED.findall(epoll.read_text()):
                yield int(descriptor), int(events, 16), int(inode, 16)


def _by_options() -> list[tuple[int, int]]:
    """Gloo gives its sockets timeouts and then makes them non-blocking, which nobody else has a
    reason to do. Returns the descriptor and inode of each."""
    found = []
    for descriptor, inode in descriptors.sockets():
        option = partial(descriptors.option, descriptor)
        receiving = option(socket.SOL_SOCKET, socket.SO_RCVTIMEO)
        has_timeouts = any(receiving) and receiving == option(socket.SOL_SOCKET, socket.SO_SNDTIMEO)
        with suppress(OSError):
            has_no_delay = any(option(socket.IPPROTO_TCP, socket.TCP_NODELAY))
            if has_timeouts and has_no_delay and not os.get_blocking(descriptor):
                found.append((descriptor, inode))
    return found


def _still_open(sockets: list[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """Stands in for an epoll set. Gloo waits to write where the buffer is full."""
    for descriptor, inode in sockets:
        with suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                room = select.poll()
                room.register(descriptor, select.POLLOUT)
                yield descriptor, 0 if room.poll(0) else select.EPOLLOUT, inode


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
        looks -= 1 if call[:1] == ["running"] else _LOOKS // 10  # Gives up sooner if it sleeps.
        time.sleep(_LOOK_SECONDS)
    return None
