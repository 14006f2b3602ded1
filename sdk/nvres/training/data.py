"""Reads a loader just as a plain loop would, and notes enough to come back to any batch.

To come back, it opens the epoch with the random state of that time, passes over the finished
batches, and checks that the last of them is what it was. If not, the loader carries something from
one epoch to the next, and all epochs are read again, where that takes little time.
"""

import pickle
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from nvres.generators import Generators, States, generators_in, parts_of, set_state, state_of
from nvres.log import log
from nvres.rank.runtime import get_runtime
from nvres.torch_private.loaders import end_workers, has_workers_left
from nvres.training import loaders
from nvres.training.loaders import Condition, Skipping, glimpse
from nvres.training.parts import Notes
from nvres.training.workers import Workers

_MOST_FETCHES_NOTED = 256
_MOST_EPOCHS_READ_AGAIN = 64
_MOST_BATCHES_READ_AGAIN = 10_000
_MOST_SECONDS_READING_AGAIN = 60
_END = object()


class _Opening(NamedTuple):
    states: States
    chosen: list[int | None] | None
    """What the script has set the epochs of the loader's parts to, if it sets them itself."""
    had_workers: bool


class _Last(NamedTuple):
    """The last batch that was taken."""

    epoch: int
    taken: int
    glimpse: int
    states: States
    """From before it was fetched, of the generators that drew for it."""


@dataclass
class _Known:
    """What this process knows of a loader. One that is made outside the function outlives it."""

    owner: Hashable
    generation: int
    as_new: Condition
    workers: Workers | None = None
    was_read_out: bool = False
    epochs: list[int | None] | None = None
    """What `Resume` last set its parts to."""


_known = WeakIdKeyDictionary()


class Reader:
    """For one `Resume` in one generation. All that it has to remember is in `notes`.

    data/E/opening, data/E/end   how epoch E began, and how many batches were taken from it
    data/E/N                     random state for fetching its batch N, where a step drew between
    data/first, data/last        for checking
    data/seed, data/workers      what the workers were seeded from, and their state of late
    data/chosen                  whether the script calls `set_epoch` itself
    data/new, data/renewed       the loader's generators as built; whether each epoch has its own
    """

    def __init__(self, notes: Notes, generators: Generators, owner: Hashable) -> None:
        self._notes, self._generators, self._owner = notes, generators, owner
        self._loader: Any = None
        self._rounds_skipped = 0
        self._after_fetch: States = {}
        self._fetch_notes = [name for name in notes if _is_fetch_note(name)]

    def adopt(self, loader: Any, *, in_mid_epoch: bool) -> bool:
        """Before each `read`. Returns whether the notes are of this loader, or its twin."""
        if loader is self._loader:
            return True
        is_first, self._loader = self._loader is None, loader
        self._known = known = self._know(loader)
        added = {n: g for n, g in self._generators.added.items() if not n.startswith("loader")}
        self._generators.added = added | generators_in(loader, "loader")
        as_new = known.as_new.generators
        is_twin = self._get("new") == as_new and not self._get("renewed")
        if is_first and (in_mid_epoch or is_twin):
            return True
        was_used = self._get("last") is not None
        self.forget()
        self._put("new", as_new)
        self._put("renewed", was_used)
        return False

    def close(self) -> None:
        """A loader that only the garbage collector frees takes seconds to end each worker."""
        self._loader = None

    def reads(self, loader: Any) -> bool:
        return any(part is loader for _, part in parts_of(self._loader, ""))

    def forget(self) -> None:
        for name in [name for name in self._notes if name.startswith("data/")]:
            del self._notes[name]
        self._fetch_notes.clear()

    def forget_all_but_the_order(self) -> None:
        """The world has another size, so that the batches are other ones."""
        for name in ("first", "last", "workers"):
            self._notes.pop(f"data/{name}", None)

    def read(self, epoch: int, taken: int, *, is_behind: bool) -> Iterator[Any]:
        """The rest of the epoch. `is_behind` if the loader has not been read up to here."""
        chosen = self._epochs_chosen()
        if taken and self._get(f"{epoch}/opening"):
            batches = self._come_back(epoch, taken)
        else:
            last = self._get("last")
            if is_behind and last and last.epoch == epoch - 1:
                self._come_back(last.epoch, last.taken, reads_out=True)
            self._note_opening(epoch, chosen)
            batches = self._open(epoch)
            for _ in range(taken):
                next(batches, None)
        return self._noting(batches, epoch, taken)

    def _epochs_chosen(self) -> list[int | None] | None:
        """Once a script has called `set_epoch` with a number of its own, that is left to it."""
        now = loaders.epochs_of(self._loader)
        left = self._known.epochs
        if any((epoch or 0) > 0 for epoch in now) if left is None else now != left:
            self._put("chosen", True)
        return now if self._get("chosen") else None

    def _noting(self, batches: Iterator[Any], epoch: int, taken: int) -> Iterator[Any]:
        while True:
            before = self._generators.states()
            batch = next(batches, _END)
            after = self._generators.states()
            drew = {name: old for name, old in before.items() if old != after.get(name)}
            moved = {name: old for name, old in drew.items() if old != self._after_fetch.get(name)}
            self._after_fetch = self._after_fetch | {name: after[name] for name in drew}
            if moved and taken:
                self._note_fetch(f"{epoch}/{taken}", moved)
            if batch is _END:
                self._known.was_read_out = True
                self._put(f"{epoch}/end", (taken, True))
                return
            self._note_workers(epoch, taken)
            taken += 1
            self._put("last", _Last(epoch, taken, digest := glimpse(batch), drew))
            if (epoch, taken) == (0, 1):
                self._put("first", digest)
            yield batch
            del batch  # The script may have freed it by the next fetch.

    def _note_opening(self, epoch: int, chosen: list[int | None] | None) -> None:
        loader, last = self._loader, self._get("last")
        if last and not self._get(f"{last.epoch}/end"):
            self._put(f"{last.epoch}/end", (last.taken, False))
        read = sum((self._get(f"{each}/end") or [0])[0] for each in self._epochs_noted())
        if epoch >= _MOST_EPOCHS_READ_AGAIN or read > _MOST_BATCHES_READ_AGAIN:
            self._notes.pop("data/first", None)
        if self._get("first") is None:
            old = tuple(f"data/{each}/" for each in self._epochs_noted())
            for name in [name for name in self._notes if name.startswith(old)]:
                del self._notes[name]
        had_workers = _has_workers(loader) and has_workers_left(loader)
        if _has_workers(loader) and not had_workers:
            self._put("seed", state_of(loader.generator or torch.default_generator))
        self._put(f"{epoch}/opening", _Opening(self._generators.states(), chosen, had_workers))

    def _note_fetch(self, name: str, states: States) -> None:
        self._put(name, states)
        self._fetch_notes.append(f"data/{name}")
        if len(self._fetch_notes) > _MOST_FETCHES_NOTED:
            self._notes.pop(self._fetch_notes.pop(0), None)

    def _note_workers(self, epoch: int, number: int) -> None:
        """As they were before the round of batches that this one begins."""
        loader, workers = self._loader, self._known.workers
        if workers and number % loader.num_workers == 0:
            rounds = number // loader.num_workers
            if loaders.can_skip_unread(loader) or not rounds:
                states = workers.states_after(rounds - self._rounds_skipped)
                self._put("workers", states and (epoch, rounds, states))

    def _open(
        self, epoch: int, unread: int = 0, workers_states: list[States] | None = None
    ) -> Iterator[Any]:
        loader, known, opening = self._loader, self._known, self._get(f"{epoch}/opening")
        if opening.chosen is None:
            loaders.set_epoch(loader, epoch)
            known.epochs = loaders.epochs_of(loader)
        else:
            loaders.put_epochs_back(loader, opening.chosen)
        self._generators.restore(opening.states)
        changes: dict[str, Any] = {}
        stands_in = opening.had_workers and _has_workers(loader) and not has_workers_left(loader)
        if _has_workers(loader) and has_workers_left(loader):
            if known.workers:
                known.workers.begin_epoch(last_was_read_out=known.was_read_out)
        elif _has_workers(loader):
            known.workers = Workers(loader, workers_states)
            changes |= known.workers.changes
        if stands_in and (seed := self._get("seed")):
            # For persistent workers, which were seeded in an earlier epoch and not in this one.
            set_state(changes.setdefault("generator", torch.Generator()), seed)
        if (unread or stands_in) and loaders.can_skip_unread(loader):
            last = self._get("last")
            states = last.states if last and not loader.num_workers else {}
            then = partial(self._generators.restore, states)  # It must not refer to the loader.
            changes["batch_sampler"] = Skipping(loader.batch_sampler, unread, then, stands_in)
        known.was_read_out = False
        self._rounds_skipped = unread // loader.num_workers if known.workers else 0
        return loaders.started(loader, **changes)

    def _come_back(self, epoch: int, taken: int, *, reads_out: bool = False) -> Iterator[Any]:
        """Leaves the generators as they are now."""
        loader, states, condition = self._loader, self._generators.states(), Condition(self._loader)
        # Workers that the script started itself, with a look at a batch, can't be started anew.
        are_foreign = _has_workers(loader) and has_workers_left(loader) and not self._known.workers
        batches = self._read_all_again(epoch, taken) if are_foreign else None
        if batches is None:
            batches, is_same = self._skip_to(epoch, taken)
            if not is_same and self._get("first") is not None:
                self._known.as_new.put_back(loader)
                if again := self._read_all_again(epoch, taken):
                    batches, is_same = again, True
                else:
                    condition.put_back(loader)
                    batches, _ = self._skip_to(epoch, taken)
            if not is_same:
                log.warning(
                    "the loader did not give batch %d of epoch %d again, so this rank's batches "
                    "now differ from an undisturbed run's; seed whatever it draws from",
                    *(taken - 1, epoch),
                )
        if reads_out:
            self._end_as_before(batches, epoch, taken)
        self._after_fetch = {}
        self._generators.restore(states)
        return batches

    def _skip_to(self, epoch: int, taken: int) -> tuple[Iterator[Any], bool]:
        loader, unread, states = self._loader, 0, None
        noted = self._get("workers")
        if self._known.workers:
            end_workers(loader)
        if noted and noted[0] == epoch and len(noted[2]) == getattr(loader, "num_workers", 0):
            unread, states = noted[1] * loader.num_workers, noted[2]
        elif loaders.can_skip_unread(loader):
            unread = (taken - 1) // (loader.num_workers or 1) * (loader.num_workers or 1)
        batches = self._open(epoch, unread, states)
        for number in range(unread, taken):
            batch = self._fetch_again(batches, epoch, number if number > unread else 0)
        last = self._get("last")
        return batches, last is None or last.glimpse == glimpse(batch)

    def _read_all_again(self, epoch: int, taken: int) -> Iterator[Any] | None:
        """None if that does not lead to the same batch either, or takes too long."""
        first, deadline = self._get("first"), time.monotonic() + _MOST_SECONDS_READING_AGAIN
        if first is None or not set(range(epoch)) <= set(self._epochs_noted()):
            return None
        for each in range(epoch + 1):
            batches = self._open(each)
            count = taken if each == epoch else self._get(f"{each}/end")[0]
            for number in range(count):
                batch = self._fetch_again(batches, each, number)
                is_astray = (each, number) == (0, 0) and glimpse(batch) != first
                if is_astray or time.monotonic() > deadline:
                    return None
            if each < epoch:
                self._end_as_before(batches, each, count)
        return batches if glimpse(batch) == self._get("last").glimpse else None

    def _end_as_before(self, batches: Iterator[Any], epoch: int, taken: int) -> None:
        if self._get(f"{epoch}/end") == (taken, True):
            self._known.was_read_out = self._fetch_again(batches, epoch, taken) is _END

    def _fetch_again(self, batches: Iterator[Any], epoch: int, number: int) -> Any:
        self._generators.restore(self._get(f"{epoch}/{number}") or {})
        get_runtime().progress.copied += 1  # However long this goes on, it is no hang.
        return next(batches, _END)

    def _know(self, loader: Any) -> _Known:
        is_followed = hasattr(loader, "__weakref__")
        known: _Known | None = _known.get(loader) if is_followed else None
        if known is None or known.owner != self._owner:
            known = _Known(self._owner, get_runtime().generation, Condition(loader))
        elif known.generation != get_runtime().generation:
            known.generation = get_runtime().generation
            if self._get("last") is None:
                epochs = loaders.epochs_of(loader)
                known.as_new.put_back(loader)
                loaders.put_epochs_back(loader, epochs)
            else:
                loaders.end_all_workers(loader)
        if is_followed:
            _known[loader] = known
        return known

    def _epochs_noted(self) -> list[int]:
        names = (name.split("/") for name in self._notes if name.endswith("/opening"))
        return [int(name[1]) for name in names]

    def _get(self, name: str) -> Any:
        data = self._notes.get(f"data/{name}")
        value = data and pickle.loads(data)
        kind = {"last": _Last, "opening": _Opening}.get(name.rpartition("/")[2])
        return kind(*value) if kind and value else value

    def _put(self, name: str, value: Any) -> None:
        """Checkpoints store notes, so they name no class of ours."""
        plain = tuple(value) if isinstance(value, tuple) else value
        self._notes[f"data/{name}"] = pickle.dumps(plain, 5)


def _has_workers(loader: Any) -> bool:
    return type(loader) is DataLoader and loader.num_workers > 0


def _is_fetch_note(name: str) -> bool:
    return name.startswith("data/") and name.rpartition("/")[2].isdecimal()
