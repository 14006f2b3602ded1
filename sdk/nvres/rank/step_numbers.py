"""Keeps a generation's first and last step number in memory that outlives the process.

A pulse may be a second old. So `nvres-run` gives each worker a little shared memory, and reads
from it how far the worker got, even after SIGKILL.
"""

import mmap
import os
import struct
from contextlib import suppress
from pathlib import Path

from nvres.wire.telemetry import StepRange

_LAYOUT = struct.Struct("qqq")
"""The generation, the first number and the last."""
_NONE = -1
_NAME = "nvres-steps"


class StepNumbers:
    """The rank's side of the memory. Only the training thread writes to it."""

    def __init__(self) -> None:
        self._memory: bytearray | mmap.mmap = bytearray(_LAYOUT.size)
        self.begin_generation(0)

    def begin_generation(self, generation: int) -> None:
        self._generation, self._first = generation, _NONE
        _LAYOUT.pack_into(self._memory, 0, generation, _NONE, _NONE)

    def note(self, number: int) -> None:
        if self._first == _NONE:
            self._first = number
        _LAYOUT.pack_into(self._memory, 0, self._generation, self._first, number)

    def read(self) -> StepRange | None:
        return _unpack(bytes(self._memory))

    def share(self, path: str, generation: int) -> None:
        """Switch to the launcher's memory, unless it is out of reach, as from a container."""
        if isinstance(self._memory, bytearray):
            with suppress(OSError, ValueError):
                if _NAME in str(Path(path).readlink()):
                    with Path(path).open("r+b") as file:
                        self._memory = mmap.mmap(file.fileno(), _LAYOUT.size)
            self.begin_generation(generation)

    def after_fork(self) -> None:
        self._memory = bytearray(self._memory)


class SharedStepNumbers:
    """The launcher's side of one worker's memory."""

    def __init__(self) -> None:
        self.path = ""
        """The path by which the worker opens the memory. Empty if the system has no memfd."""
        with suppress(OSError, AttributeError):  # Some builds of Python lack memfd_create.
            self._descriptor = os.memfd_create(_NAME)
            os.write(self._descriptor, _LAYOUT.pack(_NONE, _NONE, _NONE))
            self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def close(self) -> StepRange | None:
        """Return the steps that the worker reached, or None if it never opened the memory."""
        if not self.path:
            return None
        left = os.pread(self._descriptor, _LAYOUT.size, 0)
        os.close(self._descriptor)
        return _unpack(left)


def _unpack(memory: bytes) -> StepRange | None:
    generation, first, last = _LAYOUT.unpack(memory)
    if generation == _NONE:
        return None
    return StepRange(generation) if first == _NONE else StepRange(generation, first, last)
