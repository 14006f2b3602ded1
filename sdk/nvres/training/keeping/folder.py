"""The files of one training under --keep-progress. They last only as long as the job's run.

    generation-G/rank-R.N      rank R's own state at its latest steps, rewritten at each
    generation-G/step-S/       the trainer's checkpoint, which a survivor commits by one rename

A rank's own state, such as its random numbers, is written at every step because a rank that is
killed can't be asked for it. Those writes are small, and wait for no disk.
"""

import os
import pickle
import re
import shutil
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nvres.generators import States

NAME = "nvres-progress"
_HEADER = struct.Struct("!II")
_WRITERS_STATE = "nvres-rank-state"
_BEFORE_UPDATE = 2
_STALLED_SECONDS = 30.0
_STEP = re.compile(r"generation-(\d+)/step-(\d+)")


class RankState(NamedTuple):
    """What only this rank has, at the end of a step."""

    updates: int
    """Counts this generation's updates. A trainer's own number may go up by more than one."""
    world_size: int
    random: States
    buffers: bytes
    loaders: list[Any]
    other_loaders: list[Any]
    is_early: bool = False
    """It was taken after the forward pass, and before any rank could make the update."""
    is_guess: bool = False
    """It is another rank's, or it is early and steps are not known to end as they stood then."""


class Kept(NamedTuple):
    generation: int
    step: int


class ProgressFolder:
    def __init__(self, path: Path, generation: int, rank: int) -> None:
        self.path, self.generation, self._rank = path, generation, rank
        self._descriptors: dict[int, int] = {}

    def path_of(self, kept: Kept) -> Path:
        return self.path / f"generation-{kept.generation}" / f"step-{kept.step}"

    def checkpoints(self) -> set[Kept]:
        names = (str(path.relative_to(self.path)) for path in self.path.glob("*/step-*"))
        found = filter(None, map(_STEP.fullmatch, names))
        return {Kept(int(match[1]), int(match[2])) for match in found}

    def write_own(self, state: RankState) -> None:
        """Ranks are at most a step apart, so two steps' ends and one early state are enough."""
        slot = _BEFORE_UPDATE if state.is_early else state.updates % 2
        if slot not in self._descriptors:
            (path := self._slot(self.generation, slot)).parent.mkdir(parents=True, exist_ok=True)
            self._descriptors[slot] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        os.pwrite(self._descriptors[slot], _pack(state), 0)

    def read_states(self, kept: Kept) -> tuple[RankState | None, RankState | None]:
        """This rank's state at that checkpoint if it left one, and that of the rank that wrote."""
        writers = _read(self.path_of(kept) / _WRITERS_STATE)
        own = (_read(self._slot(kept.generation, slot)) for slot in range(_BEFORE_UPDATE + 1))
        fitting = (state for state in own if state and writers and state.updates == writers.updates)
        return next(fitting, None), writers

    def commit(self, step: int, own: RankState, write: Callable[[Path], None]) -> Path | None:
        """Returns the path if this rank wrote it, and None if another has. One writes at a time."""
        kept = Kept(self.generation, step)
        final = self.path_of(kept)
        partial = final.with_name(f"writing-{step}")
        while not any(other >= kept for other in self.checkpoints()):
            try:
                partial.mkdir(parents=True)
            except FileExistsError:
                _await_writer(partial)
                continue
            try:
                if final.exists():
                    break
                write(partial)
                (partial / _WRITERS_STATE).write_bytes(_pack(own))
                partial.rename(final)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            self._remove_older_than(kept)
            return final
        return None

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def remove(self) -> None:
        """With the folders above it that are ours, once they are empty."""
        shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            for folder in self.path.parents[:2]:
                folder.rmdir()

    def _remove_older_than(self, kept: Kept) -> None:
        for older in (each for each in self.checkpoints() if each < kept):
            shutil.rmtree(self.path_of(older), ignore_errors=True)
        for generation in range(kept.generation):
            shutil.rmtree(self.path / f"generation-{generation}", ignore_errors=True)

    def _slot(self, generation: int, slot: int) -> Path:
        return self.path / f"generation-{generation}" / f"rank-{self._rank}.{slot}"


def _await_writer(partial: Path) -> None:
    size, grew_at = -1, time.monotonic()
    while partial.exists():
        with suppress(OSError):
            if (now := sum(file.stat().st_size for file in partial.iterdir())) != size:
                size, grew_at = now, time.monotonic()
        if time.monotonic() - grew_at > _STALLED_SECONDS:
            raise TimeoutError(f"the rank that began to write {partial} has stopped")
        time.sleep(0.02)


def _pack(state: RankState) -> bytes:
    data = pickle.dumps(state, 5)
    return _HEADER.pack(len(data), zlib.crc32(data)) + data


def _read(path: Path) -> RankState | None:
    """None if it is missing or torn."""
    with suppress(OSError, struct.error):
        size, checksum = _HEADER.unpack_from(contents := path.read_bytes())
        data = contents[_HEADER.size : _HEADER.size + size]
        if size and zlib.crc32(data) == checksum:
            state: RankState = pickle.loads(data)
            return state
    return None
