"""Looks at and shuts down sockets that C++ code in this process owns.

It calls libc, because a Python socket object may change the blocking mode of what it wraps.
"""

import ctypes
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress

_libc = ctypes.PyDLL(None)


def sockets() -> Iterator[tuple[int, int]]:
    """Gives the descriptor and inode of each socket in this process."""
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):
            status = os.fstat(int(name))
            if stat.S_ISSOCK(status.st_mode):
                yield int(name), status.st_ino


def connections_to(port: int) -> set[tuple[int, int]]:
    """Returns the descriptor and inode of each socket that is connected to this port."""
    return {found for found in sockets() if _port(_libc.getpeername, found[0]) == port}


def listens_on(port: int) -> bool:
    bound = (fd for fd, _ in sockets() if _port(_libc.getsockname, fd) == port)
    return any(any(option(fd, socket.SOL_SOCKET, socket.SO_ACCEPTCONN)) for fd in bound)


def option(descriptor: int, level: int, name: int) -> bytes:
    """Reads a socket option. It is all zeros if it is not set, or if there is no such option."""
    value, size = ctypes.create_string_buffer(16), ctypes.c_uint(16)
    _libc.getsockopt(descriptor, level, name, value, ctypes.byref(size))
    return value.raw


def shut_down(descriptor: int, inode: int, how: int) -> None:
    """Does nothing if the descriptor has since been closed or reused."""
    with suppress(OSError), ExitStack() as stack:
        copy = os.dup(descriptor)
        stack.callback(os.close, copy)
        if os.fstat(copy).st_ino == inode:
            _libc.shutdown(copy, how)


def drop_connection(descriptor: int, port: int) -> None:
    """Closes a connection to `port` but keeps its descriptor taken, since C++ will close that.

    Does nothing if the descriptor has since been reused.
    """
    if _port(_libc.getpeername, descriptor) == port:
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, descriptor, inheritable=False)
        os.close(null)


def _port(ask: "ctypes._NamedFuncPointer", descriptor: int) -> int | None:
    address, size = (ctypes.c_ushort * 64)(), ctypes.c_uint(128)
    if ask(descriptor, address, ctypes.byref(size)) != 0:
        return None
    return socket.ntohs(address[1]) if address[0] in (socket.AF_INET, socket.AF_INET6) else None
