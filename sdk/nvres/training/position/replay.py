"""Brings a loader back to any batch, from what `BatchReader` has recorded.

It opens the epoch with the random state of that time, passes over the finished batches, and checks
that the last of them is what it was. If not, the loader carries something from one epoch to the
next, and all epochs are read again, where that takes little time.
"""

import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from nvres.generators import Generators, States, set_state
from nvres.log import log
from nvres.rank.runtime import Runtime
from nvres.torch_private.training_state import end_workers, has_workers_left
from nvres.training.position import loaders
from nvres.training.state.values import Records

END = object()
_MAX_SECONDS_READING_AGAIN = 60


class _LastBatch(NamedTuple):
    epoch: int
    taken: int
    digest: int
    states: States
    """The generators that drew for this batch, as they were before it was fetched."""


class DataRecords(Records):
    """How the loader has been read. Checkpoints store these records.

    data/E/opening            how epoch E began: the random state, the epochs that the script had
                              set if it sets them, and whether persistent workers were running
    data/E/end                how many batches were taken from it, and whether those were all
    data/E/N                  the random state for fetching its batch N, if a step drew before
    data/first, data/last     the first batch's digest and a `_LastBatch`, for checking a replay
    data/seed, data/workers   what the workers were seeded from, and their recent random state
    data/chosen               whether the script calls `set_epoch` itself
    data/new, data/renewed    the loader's generators as built; whether each epoch has a new loader
    """

    prefix = "data/"

    def last(self) -> _LastBatch | None:
        return _LastBatch(*fields) if (fields := self.get("last")) else None

    def epochs(self) -> list[int]:
        return [int(name.split("/")[0]) for name in self.names() if name.endswith("/opening")]


@dataclass
class _LoaderHistory:
    """What this process knows of a loader, which may outlive a restart."""

    owner: Hashable
    generation: int
    as_new: loaders.LoaderState
    workers: loaders.WorkerStates | None = None
    was_read_out: bool = False
    epochs: list[int | None] | None = None
    """The epochs that `Resume` last set on the loader's components."""


_histories = WeakIdKeyDictionary()


class EpochOpener:
    """Opens an epoch of the current loader as it was first opened, at its start or further on."""

    history: _LoaderHistory

    def __init__(
        self, records: DataRecords, generators: Generators, owner: Hashable, runtime: Runtime
    ) -> None:
        self._records, self._generators = records, generators
        self._owner, self._runtime = owner, runtime
        self.loader: Any = None
        self.opens_at_once = False
        self.rounds_skipped = 0
        """How many batches of this epoch each worker was spared."""

    def use(self, loader: Any) -> None:
        """Switches to this loader, and resets it if it has outlived a restart."""
        self.loader, generation = loader, self._runtime.generation
        is_followed = hasattr(loader, "__weakref__")
        history: _LoaderHistory | None = _histories.get(loader) if is_followed else None
        if history is None or history.owner != self._owner:
            history = _LoaderHistory(self._owner, generation, loaders.LoaderState(loader))
        elif history.generation != generation:
            history.generation = generation
            if self._records.last() is None:
                epochs = loaders.epochs_of(loader)
                history.as_new.put_back(loader)
                loaders.put_epochs_back(loader, epochs)
            else:
                loaders.end_all_workers(loader)
        if is_followed:
            _histories[loader] = history
        self.history = history

    def open(
        self, epoch: int, unread: int = 0, workers_states: list[States] | None = None
    ) -> Iterator[Any]:
        """The epoch's batches, leaving out the first `unread` without loading them."""
        loader, history = self.loader, self.history
        opening_states, chosen, had_workers = self._records.get(f"{epoch}/opening")
        if chosen is None:
            loaders.set_epoch(loader, epoch)
            history.epochs = loaders.epochs_of(loader)
        else:
            loaders.put_epochs_back(loader, chosen)
        self._generators.restore(opening_states)
        changes: dict[str, Any] = {}
        starts_workers = loaders.uses_workers(loader) and not has_workers_left(loader)
        if starts_workers:
            history.workers = loaders.WorkerStates(loader, workers_states)
            changes |= history.workers.changes
        elif loaders.uses_workers(loader) and history.workers:
            history.workers.begin_epoch(last_was_read_out=history.was_read_out)
        # New workers must act as the persistent ones did, which were seeded in an earlier epoch.
        stands_in = had_workers and starts_workers
        if stands_in and (seed := self._records.get("seed")):
            set_state(changes.setdefault("generator", torch.Generator()), seed)
        if (unread or stands_in) and loaders.can_skip_unread(loader):
            last = self._records.last()
            states = last.states if last and not loader.num_workers else {}
            # The sampler must not refer to the loader, or only gc could free it.
            then = partial(self._generators.restore, states)
            sampler = loaders.SkippingSampler(loader.batch_sampler, unread, then, stands_in)
            changes["batch_sampler"] = sampler
        history.was_read_out = False
        self.rounds_skipped = unread // loader.num_workers if history.workers else 0
        return loaders.open_loader(loader, changes, at_once=self.opens_at_once)

    def come_back(self, epoch: int, taken: int, *, reads_out: bool = False) -> Iterator[Any]:
        """The epoch's batches after those `taken`. The generators are left as they are now."""
        loader, states, before = (
            self.loader,
            self._generators.states(),
            loaders.LoaderState(self.loader),
        )
        # Workers that the script started itself, by looking at a batch, can't be started anew.
        has_workers = loaders.uses_workers(loader) and has_workers_left(loader)
        are_foreign = has_workers and not self.history.workers
        batches = self._read_all_again(epoch, taken) if are_foreign else None
        if batches is None:
            batches, is_same = self._skip_to(epoch, taken)
            if not is_same and self._records.get("first") is not None:
                self.history.as_new.put_back(loader)
                if again := self._read_all_again(epoch, taken):
                    batches, is_same = again, True
                else:
                    before.put_back(loader)
                    batches, _ = self._skip_to(epoch, taken)
            if not is_same:
                log.warning(
                    "the loader did not give batch %d of epoch %d again, so this rank's batches "
                    "now differ from an undisturbed run's; seed whatever it draws from",
                    *(taken - 1, epoch),
                )
        if reads_out:
            self._end_as_before(batches, epoch, taken)
        self._generators.restore(states)
        return batches

    def _skip_to(self, epoch: int, taken: int) -> tuple[Iterator[Any], bool]:
        """Also returns whether the last batch that was passed over is what it was."""
        loader, unread, states = self.loader, 0, None
        known = self._records.get("workers")
        if self.history.workers:
            end_workers(loader)
        if known and known[0] == epoch and len(known[2]) == getattr(loader, "num_workers", 0):
            unread, states = known[1] * loader.num_workers, known[2]
        elif loaders.can_skip_unread(loader):
            unread = (taken - 1) // (loader.num_workers or 1) * (loader.num_workers or 1)
        batches = self.open(epoch, unread, states)
        for number in range(unread, taken):
            batch = self._fetch_again(batches, epoch, number if number > unread else 0)
        last = self._records.last()
        return batches, last is None or last.digest == loaders.batch_digest(batch)

    def _read_all_again(self, epoch: int, taken: int) -> Iterator[Any] | None:
        """Returns None if that does not lead to the same batch either, or takes too long."""
        records, deadline = self._records, time.monotonic() + _MAX_SECONDS_READING_AGAIN
        first = records.get("first")
        if first is None or not set(range(epoch)) <= set(records.epochs()):
            return None
        for each in range(epoch + 1):
            batches = self.open(each)
            count = taken if each == epoch else records.get(f"{each}/end")[0]
            for number in range(count):
                batch = self._fetch_again(batches, each, number)
                differs = (each, number) == (0, 0) and loaders.batch_digest(batch) != first
                if differs or time.monotonic() > deadline:
                    return None
            if each < epoch:
                self._end_as_before(batches, each, count)
        last = records.last()
        return batches if last and last.digest == loaders.batch_digest(batch) else None

    def _end_as_before(self, batches: Iterator[Any], epoch: int, taken: int) -> None:
        if self._records.get(f"{epoch}/end") == (taken, True):
            self.history.was_read_out = self._fetch_again(batches, epoch, taken) is END

    def _fetch_again(self, batches: Iterator[Any], epoch: int, number: int) -> Any:
        self._generators.restore(self._records.get(f"{epoch}/{number}") or {})
        self._runtime.progress.copied += 1  # However long a replay takes, it is no hang.
        return next(batches, END)
