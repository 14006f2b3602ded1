"""Follows the DataLoaders that a trainer trains on, and brings new ones back to the same batch.

A trainer fetches ahead. So a batch that it had fetched and not trained on is fetched again with the
random state of that time.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from nvres.generators import Generators, States
from nvres.rank.runtime import Runtime
from nvres.training.position.reader import BatchReader
from nvres.training.position.replay import END
from nvres.training.state.values import LoopState

_KEPT_RECORDS = ("last", "workers", "seed", "chosen", "new", "renewed")


class Position(NamedTuple):
    epoch: int
    """How many times the loader had been opened before."""
    taken: int
    records: LoopState
    """The reader's, as of the last batch that was taken."""
    ahead: list[States]
    """The random state before the fetch of each later batch."""
    generators: States
    """The loader's own."""


class FollowedLoader:
    """It changes neither the batches nor the random numbers that the trainer gets."""

    def __init__(self, runtime: Runtime, most_ahead: int = 1) -> None:
        self.fetched = 0
        """In this epoch."""
        self.is_opening = False
        """The loader is being opened from here, and so is not to be handed to `open` again."""
        self._state: LoopState = {}
        self._generators = Generators()
        self._reader = BatchReader(
            self._state, self._generators, object(), runtime, opens_at_once=True
        )
        self._reader.is_behind = False
        self._epoch = -1
        self._recent: deque[tuple[LoopState, States]] = deque(maxlen=most_ahead)
        """From just before each of the latest fetches."""
        self._resume_at: Position | None = None

    def position(self, taken: int) -> Position:
        """After so many of this epoch's batches were trained on."""
        count = min(max(self.fetched - taken, 0), len(self._recent))
        ahead = list(self._recent)[len(self._recent) - count :]
        records = ahead[0][0] if ahead else self._records()
        states = self._generators.states() if self._generators.added else {}
        own = {name: states[name] for name in self._generators.added}
        return Position(self._epoch, self.fetched - count, records, [s for _, s in ahead], own)

    def resume_at(self, position: Position) -> None:
        """The loader's next opening goes on from there."""
        self._resume_at = position

    def open(self, loader: Any) -> Iterator[Any]:
        position, self._resume_at, self.is_opening = self._resume_at, None, True
        self._recent.clear()
        try:
            return self._come_back(loader, position) if position else self._begin_epoch(loader)
        finally:
            self.is_opening = False

    def _begin_epoch(self, loader: Any) -> Iterator[Any]:
        self._epoch, self.fetched = self._epoch + 1, 0
        self._adopt(loader, in_mid_epoch=False)
        return self._counted(self._reader.read(self._epoch, 0))

    def _come_back(self, loader: Any, position: Position) -> Iterator[Any]:
        self._epoch, self.fetched = position.epoch, position.taken
        self._state.update(position.records)
        if last := self._reader.records.last():
            # A stream is read again up to that batch, which is the one that is checked.
            self._reader.records.put(f"{last.epoch}/{last.taken - 1}", last.states)
        self._adopt(loader, in_mid_epoch=True)
        self._generators.restore(position.generators)
        now, again = self._generators.states(), []
        batches = self._counted(self._reader.read(self._epoch, position.taken))
        for states in position.ahead:
            self._generators.restore(states)
            if (batch := next(batches, END)) is not END:
                again.append(batch)
        self._generators.restore(now)
        return chain(again, batches)

    def _adopt(self, loader: Any, *, in_mid_epoch: bool) -> None:
        self._reader.adopt(loader, in_mid_epoch=in_mid_epoch)
        self._reader.records.put("chosen", True)  # Calling `set_epoch` is left to the trainer.

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            before = self._records(), self._generators.states()
            if (batch := next(batches, END)) is END:
                return
            self._recent.append(before)
            self.fetched += 1
            yield batch
            del batch

    def _records(self) -> LoopState:
        """Only those for this epoch's last batch, since they are written at every step."""
        names = (*_KEPT_RECORDS, f"{self._epoch}/opening")
        keys = (self._reader.records.prefix + name for name in names)
        return {key: self._state[key] for key in keys if key in self._state}


Chooser = Callable[[Any], Callable[[Any], Iterator[Any]] | None]
_choosers: list[Chooser] = []


@contextmanager
def following(choose: Chooser) -> Iterator[None]:
    """`choose` gets each DataLoader as it is opened, and may return what opens it instead."""
    _hook_loaders()
    _choosers.append(choose)
    try:
        yield
    finally:
        _choosers.remove(choose)


@functools.cache
def _hook_loaders() -> None:
    plain = DataLoader.__iter__

    @functools.wraps(plain)
    def open_loader(loader: Any) -> Any:
        instead = _choosers[-1](loader) if _choosers else None
        return (instead or plain)(loader)

    DataLoader.__iter__ = open_loader  # type: ignore[method-assign]
