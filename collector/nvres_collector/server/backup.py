"""A job's own collector also keeps its decisions in memory that its starter holds on to.

The next collector can then carry on exactly, even if the home is full or gone.
"""

import os
import struct
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from nvres_collector.control.actions import Action, SaveState
from nvres_collector.control.state import JobState

_HEADER = struct.Struct("QQ")
"""Where in the file the last whole copy begins, and its length."""


class Backup:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._states: dict[str, msgspec.Raw] = {}

    def read(self) -> list[JobState]:
        with suppress(OSError, msgspec.DecodeError):
            offset, length = self._last_copy()
            copy = os.pread(self._descriptor, length, offset)
            states = msgspec.msgpack.decode(copy, type=list[JobState])
            self._note(states)
            return states
        return []

    def apply(self, actions: Iterable[Action]) -> None:
        if not (states := [action.state for action in actions if isinstance(action, SaveState)]):
            return
        self._note(states)
        copy = msgspec.msgpack.encode(list(self._states.values()))
        with suppress(OSError):
            # Beside the last copy, which stays whole if this process is killed half way.
            offset, length = self._last_copy()
            offset = _HEADER.size if _HEADER.size + len(copy) <= offset else offset + length
            if os.pwrite(self._descriptor, copy, offset) == len(copy):
                os.pwrite(self._descriptor, _HEADER.pack(offset, len(copy)), 0)

    def _note(self, states: list[JobState]) -> None:
        for state in states:
            if state.phase == "ended" and not state.abandoned:
                self._states.pop(state.run, None)
            else:
                self._states[state.run] = msgspec.Raw(msgspec.msgpack.encode(state))

    def _last_copy(self) -> tuple[int, int]:
        header = os.pread(self._descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        offset, length = _HEADER.unpack(header)
        return max(offset, _HEADER.size), length
