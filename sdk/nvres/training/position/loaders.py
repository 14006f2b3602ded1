"""Opens a script's loader at its start or further on, and follows its workers' random state."""

import copy
import os
import secrets
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from xxhash import xxh3_64_intdigest

from nvres.generators import (
    Generators,
    States,
    generators_in,
    is_generator,
    parts_of,
    set_state,
    state_of,
)
from nvres.torch_private.training_state import end_workers, replaced, wrap_start_of_workers
from nvres.training.state.fingerprint import digest_of

_SAMPLED_NUMBERS = 1024
_MAX_ITEMS = 100_000
_Seed = tuple[str, bytes]
"""A description of a loader, and the random state that it drew its seed from."""
_listening: "weakref.WeakValueDictionary[str, WorkerStates]" = weakref.WeakValueDictionary()


def open_loader(
    loader: Iterable[Any], changes: dict[str, Any], *, at_once: bool = False
) -> Iterator[Any]:
    """Iterates over a loader. `changes` are DataLoader attributes that hold for this pass alone.

    A stock loader draws its seed when it is opened: `at_once`, or else with the first fetch.
    """
    if isinstance(loader, DataLoader) and vars(loader).get("num_workers"):
        changes.setdefault("worker_init_fn", _WorkerInit(loader.worker_init_fn))
    if not at_once:
        return _open_lazily(loader, changes)
    with replaced(loader, **changes):
        return iter(loader)


def is_stock(loader: Any) -> bool:
    return getattr(type(loader), "__iter__", None) is DataLoader.__iter__


def _open_lazily(loader: Any, changes: dict[str, Any]) -> Iterator[Any]:
    if not changes:
        yield from loader
        return
    with replaced(loader, **changes):
        batches = iter(loader)
        first = list(islice(batches, 1))  # A subclass may start its workers only now.
    if first:
        yield first.pop()
        yield from batches


def uses_workers(loader: Any) -> bool:
    return type(loader) is DataLoader and loader.num_workers > 0


def can_skip_unread(loader: Any) -> bool:
    return (
        type(loader) is DataLoader
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, IterableDataset)
    )


@dataclass
class SkippingSampler:
    """A batch sampler that leaves out the first batches, in the first epoch that it is read."""

    batches: Iterable[list[Any]]
    count: int
    then: Callable[[], None] = lambda: None
    is_lazy: bool = False
    """Set to imitate a DataLoader whose workers exist: it calls `iter` once, and not twice."""

    def __iter__(self) -> Iterator[list[Any]]:
        return self._rest(self.batches if self.is_lazy else iter(self.batches))

    def __len__(self) -> int:
        return length_of(self.batches) or 0

    def _rest(self, batches: Iterable[list[Any]]) -> Iterator[list[Any]]:
        count, self.count, batches = self.count, 0, iter(batches)
        if count:
            next(islice(batches, count - 1, None), None)
            self.then()
        yield from batches


def samplers_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]


def set_epoch(loader: Any, epoch: int) -> None:
    for part in _with_epochs(loader):
        part.set_epoch(epoch)


def epochs_of(loader: Any) -> list[int | None]:
    """The epoch of each of the loader's components that has `set_epoch`, where that can be seen."""
    values = (getattr(part, "__dict__", {}).get("epoch") for part in _with_epochs(loader))
    return [value if type(value) is int else None for value in values]


def put_epochs_back(loader: Any, epochs: list[int | None]) -> None:
    for part, epoch in zip(_with_epochs(loader), epochs, strict=False):
        if epoch is not None:
            part.epoch = epoch


def _with_epochs(loader: Any) -> list[Any]:
    dataset, batch_sampler = (getattr(loader, name, None) for name in ("dataset", "batch_sampler"))
    parts: list[Any] = [loader, dataset, *samplers_of(loader), batch_sampler]
    return [part for part in parts if hasattr(part, "set_epoch")]


def end_all_workers(loader: Any) -> None:
    """Ends the workers of the loader and of any DataLoader that it wraps, as accelerate's does."""
    for _, part in list(parts_of(loader, "")):
        if issubclass(type(part), DataLoader):
            end_workers(part)


class LoaderState:
    """A copy of the generators, counters and short lists in a loader and its parts."""

    def __init__(self, loader: Any) -> None:
        self.generators: dict[str, bytes] = {}
        self._attributes: dict[str, dict[str, Any]] = {}
        for path, part in parts_of(loader, "loader"):
            if is_generator(part):
                self.generators[path] = state_of(part)
            elif _may_keep_count(part):
                values = getattr(part, "__dict__", {}).items()
                self._attributes[path] = {k: copy.copy(v) for k, v in values if _is_plain(v)}

    def put_back(self, loader: Any) -> None:
        end_all_workers(loader)
        for path, part in list(parts_of(loader, "loader")):
            if path in self.generators and is_generator(part):
                set_state(part, self.generators[path])
            for name, value in self._attributes.get(path, {}).items():
                if not _is_same(vars(part).get(name), value):
                    vars(part)[name] = copy.copy(value)


def batch_digest(batch: Any) -> int:
    """A digest of some of a batch's numbers, which is enough to tell it from another batch."""
    is_dense = type(batch) is Tensor and batch.layout is torch.strided and not batch.is_nested
    if is_dense and batch.is_cpu and batch.is_contiguous():
        return digest_of(batch.detach().view(-1)[:: 1 + batch.numel() // _SAMPLED_NUMBERS])
    if type(batch) is np.ndarray and not batch.dtype.hasobject:
        return xxh3_64_intdigest(batch.flat[:: 1 + batch.size // _SAMPLED_NUMBERS].tobytes())
    if isinstance(batch, int | float | str | bytes):
        return xxh3_64_intdigest(ascii(batch).encode())
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    return hash(tuple(map(batch_digest, batch[:64]))) if isinstance(batch, list | tuple) else 0


def length_of(loader: Iterable[Any]) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:
        return None


class OtherLoaders:
    """Keeps a validation loader with persistent workers from shifting the random numbers.

    Such a loader draws a seed from torch's generator only the first time that it is read. After a
    restart it is new, and would draw again. So it gets the seed that it drew before.
    """

    def __init__(self, seeds: list[_Seed], is_resumes_own: Callable[[Any], bool]) -> None:
        self._awaited, self._is_resumes_own = seeds, is_resumes_own
        self._started = weakref.WeakKeyDictionary[Any, _Seed]()
        self._unwrap: Callable[[], object] = lambda: None

    def open(self) -> None:
        self._unwrap = wrap_start_of_workers(self._starting)

    def close(self) -> None:
        self._unwrap()

    def seeds(self) -> list[_Seed]:
        """Leaves out a loader that is made anew for each evaluation, since it is freed by now."""
        return [*self._started.values(), *self._awaited]

    @contextmanager
    def _starting(self, loader: Any) -> Iterator[None]:
        """Wraps the start of any loader's persistent workers."""
        if loader.generator is not None or self._is_resumes_own(loader):
            yield
            return
        kind = f"{type(loader.dataset).__name__} {length_of(loader)} {loader.num_workers}"
        known = next((each for each in self._awaited if each[0] == kind), None)
        self._started[loader] = known or (kind, state_of(torch.default_generator))
        changes: dict[str, Any] = {}
        if known:
            self._awaited.remove(known)
            set_state(changes.setdefault("generator", torch.Generator()), known[1])
        with replaced(loader, **changes):
            yield

    def end_workers(self) -> None:
        """Ends the workers, so that a loader that outlives a restart behaves like a new one."""
        for loader in list(self._started):
            end_workers(loader)


def _may_keep_count(part: Any) -> bool:
    """Whether it is a user-defined data set or sampler. Nothing else is safe to put back."""
    is_read = hasattr(type(part), "__iter__") or hasattr(type(part), "__getitem__")
    return is_read and not (type(part).__module__.startswith("torch.") or isinstance(part, Module))


def _is_plain(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size <= _MAX_ITEMS and value.dtype.kind in "iu"
    if type(value) is list:
        return len(value) <= _MAX_ITEMS
    return type(value) in (int, float, bool)


def _is_same(now: Any, then: Any) -> bool:
    if type(now) is not type(then):
        return False
    if type(then) is list:
        return list(map(id, now)) == list(map(id, then))
    return bool(np.array_equal(now, then))


class WorkerStates:
    """Follows the random state of a DataLoader's workers, so that new ones can go on from it.

    A worker sends its state along with each batch. Unpickling takes it off again, so whoever reads
    the loader gets the bare batch.
    """

    def __init__(self, loader: DataLoader[Any], states: list[States] | None) -> None:
        """The workers begin with `states`, or else as torch seeds them."""
        self._token, count = secrets.token_hex(8), loader.num_workers
        _listening[self._token] = self
        self._kept = (loader.prefetch_factor or 0) + 3
        self._arrived = [{0: states[n] if states else {}} for n in range(count)]
        """For each worker, its random state by the number of batches that it had made."""
        self._before_epoch: list[int] | None = [0] * count
        self.changes = {
            "collate_fn": _Collate(loader.collate_fn, self._token),
            "worker_init_fn": _WorkerInit(loader.worker_init_fn, states),
        }

    def begin_epoch(self, *, last_was_read_out: bool) -> None:
        """If the last epoch was cut short, the workers may still be making batches for it."""
        self._before_epoch = [max(each) for each in self._arrived] if last_was_read_out else None

    def states_after(self, rounds: int) -> list[States] | None:
        """Each worker's state once it had made `rounds` batches of this epoch."""
        if self._before_epoch is None:
            return None
        pairs = zip(self._arrived, self._before_epoch, strict=True)
        found = [arrived.get(before + rounds) for arrived, before in pairs]
        return None if None in found else [each for each in found if each is not None]

    def note(self, worker: int, made: int, states: States) -> None:
        self._arrived[worker][made] = states
        self._arrived[worker].pop(made - self._kept, None)


@dataclass
class _WorkerInit:
    wrapped: Callable[[int], None] | None
    states: list[States] | None = None

    def __call__(self, worker: int) -> None:
        _outlive_sigterm()
        if self.wrapped:
            self.wrapped(worker)
        if self.states:
            _generators_of_worker().restore(self.states[worker])


@dataclass
class _Collate:
    wrapped: Callable[[Any], Any]
    token: str
    made: int = 0
    generators: Generators | None = None

    def __call__(self, samples: Any) -> Any:
        batch, worker = self.wrapped(samples), get_worker_info()
        assert worker is not None
        self.generators = self.generators or _generators_of_worker()
        self.made += 1
        return _BatchWithState((self.token, worker.id, self.made, self.generators.states(), batch))


@dataclass
class _BatchWithState:
    contents: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self.contents


def _unpack(token: str, worker: int, made: int, states: States, batch: Any) -> Any:
    if workers := _listening.get(token):
        workers.note(worker, made, states)
    return batch


def _generators_of_worker() -> Generators:
    generators = Generators()
    generators.added = generators_in(getattr(get_worker_info(), "dataset", None), "dataset")
    return generators


def _outlive_sigterm() -> None:
    """Has a loader's worker ignore SIGTERM from anyone but its parent.

    Schedulers signal every process of a job, and a worker's death would raise in its rank before
    that could save.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_parent, name="nvres-term", daemon=True).start()
