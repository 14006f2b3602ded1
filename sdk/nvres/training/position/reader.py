"""Reads a loader just as a plain loop would, and records enough to come back to any batch."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from nvres.generators import Generators, States, generators_in, parts_of, state_of
from nvres.rank.runtime import Runtime
from nvres.torch_private.training_state import has_workers_left
from nvres.training.position import loaders
from nvres.training.position.replay import END, DataRecords, EpochOpener
from nvres.training.state.values import LoopState

_MAX_FETCHES_RECORDED = 256
_MAX_EPOCHS_READ_AGAIN = 64
_MAX_BATCHES_READ_AGAIN = 10_000


class BatchReader:
    """Serves one `Resume` or trainer, named by `owner`, between two restarts."""

    def __init__(
        self,
        loop_state: LoopState,
        generators: Generators,
        owner: Hashable,
        runtime: Runtime,
        *,
        opens_at_once: bool = False,
    ) -> None:
        """`opens_at_once` is for a trainer, which may draw between opening a loader and reading."""
        self.records = DataRecords(loop_state)
        self.is_behind = True
        """True until the first `read`, when the loader has yet to be read up to the position."""
        self._generators = generators
        self._opener = EpochOpener(self.records, generators, owner, runtime)
        self._opener.opens_at_once = opens_at_once
        self._after_fetch: States = {}
        self._fetches = [n for n in self.records.names() if n.rpartition("/")[2].isdecimal()]

    def adopt(self, loader: Any, *, in_mid_epoch: bool) -> bool:
        """Precedes each `read`. Returns whether the records are of this loader, or one like it."""
        opener, records = self._opener, self.records
        if loader is opener.loader:
            return True
        is_first = opener.loader is None
        opener.use(loader)
        added = {n: g for n, g in self._generators.added.items() if not n.startswith("loader")}
        self._generators.added = added | generators_in(loader, "loader")
        as_new = opener.history.as_new.generators
        is_alike = records.get("new") == as_new and not records.get("renewed")
        if is_first and (in_mid_epoch or is_alike):
            return True
        was_used = records.last() is not None
        records.remove(*records.names())
        self._fetches.clear()
        records.put("new", as_new)
        records.put("renewed", was_used)
        return False

    def release(self) -> None:
        """Drops the loader. If the garbage collector frees it, each worker takes seconds to end."""
        self._opener.loader = None

    def reads(self, loader: Any) -> bool:
        return any(part is loader for _, part in parts_of(self._opener.loader, ""))

    def read(self, epoch: int, taken: int) -> Iterator[Any]:
        """The rest of the epoch, after the batches that were `taken`."""
        was_behind, self.is_behind = self.is_behind, False
        chosen = self._epochs_chosen()
        if taken and self.records.get(f"{epoch}/opening"):
            batches = self._opener.come_back(epoch, taken)
            self._after_fetch = {}
        else:
            last = self.records.last()
            if was_behind and last and last.epoch == epoch - 1:
                self._opener.come_back(last.epoch, last.taken, reads_out=True)
                self._after_fetch = {}
            self._record_opening(epoch, chosen)
            batches = self._opener.open(epoch)
            for _ in range(taken):
                next(batches, None)
        self._note_if_read_out(taken)
        return self._recording(batches, epoch, taken)

    def _note_if_read_out(self, taken: int) -> None:
        """Lightning stops at a loader's length, and never asks it for a further batch."""
        loader = self._opener.loader
        if loaders.uses_workers(loader) and loaders.can_skip_unread(loader):
            self._opener.history.was_read_out = taken == loaders.length_of(loader)

    def _epochs_chosen(self) -> list[int | None] | None:
        """Once a script has called `set_epoch` with a number of its own, that is left to it."""
        now, left = loaders.epochs_of(self._opener.loader), self._opener.history.epochs
        if any((epoch or 0) > 0 for epoch in now) if left is None else now != left:
            self.records.put("chosen", True)
        return now if self.records.get("chosen") else None

    def _recording(self, batches: Iterator[Any], epoch: int, taken: int) -> Iterator[Any]:
        while True:
            before = self._generators.states()
            batch = next(batches, END)
            after = self._generators.states()
            drew = {name: old for name, old in before.items() if old != after.get(name)}
            # A replay skips the steps, so it needs the generators that a step drew from as well.
            moved = {name: old for name, old in drew.items() if old != self._after_fetch.get(name)}
            self._after_fetch = self._after_fetch | {name: after[name] for name in drew}
            if moved and taken:
                self._record_fetch(f"{epoch}/{taken}", moved)
            if batch is END:
                self._opener.history.was_read_out = True
                self.records.put(f"{epoch}/end", (taken, True))
                return
            self._record_workers(epoch, taken)
            taken += 1
            self._note_if_read_out(taken)
            self.records.put("last", (epoch, taken, digest := loaders.batch_digest(batch), drew))
            if (epoch, taken) == (0, 1):
                self.records.put("first", digest)
            yield batch
            del batch  # A plain loop would not hold this batch during the next fetch.

    def _record_opening(self, epoch: int, chosen: list[int | None] | None) -> None:
        loader, records = self._opener.loader, self.records
        if (last := records.last()) and not records.get(f"{last.epoch}/end"):
            records.put(f"{last.epoch}/end", (last.taken, False))
        read = sum((records.get(f"{each}/end") or [0])[0] for each in records.epochs())
        if epoch >= _MAX_EPOCHS_READ_AGAIN or read > _MAX_BATCHES_READ_AGAIN:
            records.remove("first")
        if records.get("first") is None:
            old = tuple(f"{each}/" for each in records.epochs())
            records.remove(*(name for name in records.names() if name.startswith(old)))
        had_workers = loaders.uses_workers(loader) and has_workers_left(loader)
        if loaders.uses_workers(loader) and not had_workers:
            records.put("seed", state_of(loader.generator or torch.default_generator))
        records.put(f"{epoch}/opening", (self._generators.states(), chosen, had_workers))

    def _record_fetch(self, name: str, states: States) -> None:
        self.records.put(name, states)
        self._fetches.append(name)
        if len(self._fetches) > _MAX_FETCHES_RECORDED:
            self.records.remove(self._fetches.pop(0))

    def _record_workers(self, epoch: int, number: int) -> None:
        """Records the workers' states from before the round that batch `number` begins."""
        loader, workers = self._opener.loader, self._opener.history.workers
        if workers and number % loader.num_workers == 0:
            rounds = number // loader.num_workers
            if loaders.can_skip_unread(loader) or not rounds:
                states = workers.states_after(rounds - self._opener.rounds_skipped)
                self.records.put("workers", states and (epoch, rounds, states))
