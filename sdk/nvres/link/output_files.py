"""Keeps what a script may do with its output when that is a file, though a pipe now leads there.

A pipe has no position and can't be synced, and Python's streams remember that they had one. So
those calls wait for the copier, and then go to the file.
"""

import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any


class FilesBehindPipes:
    def __init__(self, await_copier: Callable[[], None]) -> None:
        self._await_copier = await_copier
        self._files: dict[tuple[int, int], int] = {}
        """By the identity of the pipe, since a script may duplicate or replace its descriptors."""

    def add(self, descriptor: int, pipe: int) -> None:
        """Call it before `pipe` takes the place of `descriptor`."""
        with suppress(OSError):
            os.lseek(descriptor, 0, os.SEEK_CUR)
            if _identity(pipe) not in self._files:
                self._files[_identity(pipe)] = os.dup(descriptor)

    def install(self) -> None:
        if not self._files:
            return
        for name in ("fsync", "fdatasync", "lseek", "ftruncate"):
            setattr(os, name, self._redirected(getattr(os, name)))
        for raw in _raw_streams():
            # The objects stay, since the script and its log handlers may hold them.
            vars(raw).update(
                seek=functools.partial(_seek, raw.fileno()),
                tell=functools.partial(_seek, raw.fileno(), 0, os.SEEK_CUR),
                truncate=functools.partial(_truncate, raw.fileno()),
            )

    def _redirected(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def redirected(fd: Any, *arguments: Any) -> Any:
            with suppress(OSError, TypeError, AttributeError, KeyError):
                fd = self._files[_identity(fd if isinstance(fd, int) else fd.fileno())]
                self._await_copier()
            return call(fd, *arguments)

        return redirected


def _seek(descriptor: int, offset: int, whence: int = os.SEEK_SET) -> int:
    return os.lseek(descriptor, offset, whence)


def _truncate(descriptor: int, size: int | None = None) -> int:
    size = _seek(descriptor, 0, os.SEEK_CUR) if size is None else size
    os.ftruncate(descriptor, size)
    return size


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _raw_streams() -> Iterator[io.FileIO]:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(ValueError):  # It is closed or detached.
            buffer = getattr(stream, "buffer", stream)
            raw = getattr(buffer, "raw", buffer)
            if isinstance(raw, io.FileIO) and raw.fileno() in (1, 2):
                yield raw
