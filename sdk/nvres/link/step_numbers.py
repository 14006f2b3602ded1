"""Keeps a generation's first and last step number in memory that outlives the process.

A pulse may be a second old. So `nvres-run` gives each worker a little shared memory, and reads
from it how far the worker got, even after SIGKILL. Any other rank makes that memory itself, and
its agent opens it.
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

    def share(self, path: str | None, generation: int) -> None:
        """Switch to the launcher's memory, unless it is out of reach, as from a container."""
        if isinstance(self._memory, bytearray):
            own = SharedStepNumbers.create() if path is None else None
            with suppress(OSError, ValueError):
                if _NAME in str((memory := Path(own.path if own else path or "")).readlink()):
                    with memory.open("r+b") as file:
                        self._memory = mmap.mmap(file.fileno(), _LAYOUT.size)
            if own:
                own.close()  # The mapping keeps a descriptor of its own.
            self.begin_generation(generation)

    def after_fork(self) -> None:
        self._memory = bytearray(self._memory)


class SharedStepNumbers:
    """The launcher's or the agent's side of one rank's memory."""

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        self.path = "" if descriptor is None else f"/proc/{os.getpid()}/fd/{descriptor}"
        """The path by which a worker opens the memory. Empty if the system has no memfd."""

    @classmethod
    def create(cls) -> "SharedStepNumbers":
        with suppress(OSError, AttributeError):  # Some builds of Python lack memfd_create.
            descriptor = os.memfd_create(_NAME)
            os.write(descriptor, _LAYOUT.pack(_NONE, _NONE, _NONE))
            return cls(descriptor)
        return cls(None)

    @classmethod
    def of_process(cls, pid: int) -> "SharedStepNumbers":
        """The memory that a rank has made for itself."""
        with suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if str(link.readlink()).startswith(f"/memfd:{_NAME}"):
                        return cls(os.open(link, os.O_RDONLY))
        return cls(None)

    def close(self) -> StepRange | None:
        """Return the steps that the rank reached, or None if it never opened the memory."""
        if self._descriptor is None:
            return None
        left = os.pread(self._descriptor, _LAYOUT.size, 0)
        os.close(self._descriptor)
        return _unpack(left)


def _unpack(memory: bytes) -> StepRange | None:
    generation, first, last = _LAYOUT.unpack(memory)
    if generation == _NONE:
        return None
    return StepRange(generation) if first == _NONE else StepRange(generation, first, last)
