"""A job's own collector also keeps its decisions in memory that its starter holds on to.

The next collector can then carry on exactly, even if the home is full or gone.
"""

import io
import os
import struct
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import msgpack
import msgspec

from nvres_collector.control.state import Action, JobState, SaveState, StateEncoder

_HEADER = struct.Struct("QQ")
"""Where in the file the log begins, and its length. The log holds pairs of a run and an entry."""


class Backup:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._encoders: dict[str, StateEncoder] = defaultdict(StateEncoder)
        self._entries: dict[str, list[bytes]] = defaultdict(list)
        self._can_append = False

    def read(self) -> list[JobState]:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            offset, length = self._extent()
            log = io.BytesIO(os.pread(self._descriptor, length, offset))
            for run, entry in msgpack.Unpacker(log, max_buffer_size=0):
                self._entries[run].append(entry)
            return [JobState.restore(entries) for entries in self._entries.values()]
        self._entries.clear()
        return []

    def apply(self, actions: Iterable[Action]) -> None:
        if not (saves := [action for action in actions if isinstance(action, SaveState)]):
            return
        new = []
        appends, self._can_append = self._can_append, False  # An error may leave the file behind.
        for save in saves:
            run = save.state.run
            if save.state.has_ended and not save.state.lifecycle.before_silence:
                appends &= self._entries.pop(run, None) is None
                self._encoders.pop(run, None)
                continue
            entry, is_whole = self._encoders[run].encode(save)
            if is_whole:
                self._entries[run], appends = [], False
            self._entries[run].append(entry)
            new.append((run, entry))
        with suppress(OSError):
            self._write(new, appends)

    def _write(self, new: list[tuple[str, bytes]], appends: bool) -> None:
        """Leaves the log as it is until the header changes, in case this process is killed."""
        if not appends:
            new = [(run, entry) for run, entries in self._entries.items() for entry in entries]
        data = b"".join(map(msgpack.packb, new))
        start, length = self._extent()
        fits_before = not appends and _HEADER.size + len(data) <= start
        offset = _HEADER.size if fits_before else start + length
        if os.pwrite(self._descriptor, data, offset) == len(data):
            extent = (start, length + len(data)) if appends else (offset, len(data))
            os.pwrite(self._descriptor, _HEADER.pack(*extent), 0)
            self._can_append = True

    def _extent(self) -> tuple[int, int]:
        header = os.pread(self._descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        offset, length = _HEADER.unpack(header)
        return max(offset, _HEADER.size), length
