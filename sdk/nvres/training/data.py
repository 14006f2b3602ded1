"""Opens an epoch of a loader at any batch, in an order that depends only on a seed."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nvres.training.progress import derive_seed, seed_generators
from nvres.training.sigterm import outlive_sigterm


def open_epoch(loader: Iterable[Any], epoch: int, skip: int, seed: int) -> Iterator[Any]:
    """The first batch is fetched before this returns, since samplers shuffle only then."""
    seed_generators(seed)
    _prepare(loader, epoch, seed)
    # One batch early, so that the first one used is fetched as it would be in mid-epoch.
    unread = skip - 1 if skip > 1 and _can_skip_unread(loader) else 0
    if isinstance(loader, DataLoader) and unread:
        assert loader.batch_sampler is not None
        loader = with_batches(loader, _After(loader.batch_sampler, unread))
    batches = iter(loader)
    if skip:
        next(islice(batches, skip - unread - 1, None), None)
        return batches
    return _prepend(list(islice(batches, 1)), batches)


def with_batches(loader: DataLoader[Any], batch_sampler: Iterable[list[Any]]) -> DataLoader[Any]:
    """A loader like this one, but for which samples go in each batch."""
    return DataLoader(
        loader.dataset,
        batch_sampler=batch_sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=loader.generator,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
    )


def length_of(loader: Iterable[Any]) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:
        return None


def _can_skip_unread(loader: Iterable[Any]) -> bool:
    return (
        type(loader) is DataLoader
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, IterableDataset)
    )


def _prepare(loader: Any, epoch: int, seed: int) -> None:
    batch_sampler: Any = getattr(loader, "batch_sampler", None)
    samplers: list[Any] = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    parts: list[Any] = [loader, getattr(loader, "dataset", None), *samplers, batch_sampler]
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
    for sampler in samplers:
        if hasattr(sampler, "generator"):
            sampler.generator = torch.Generator().manual_seed(derive_seed(seed, "order"))
    if isinstance(loader, DataLoader):
        loader.generator = torch.Generator().manual_seed(derive_seed(seed, "workers"))
        if loader.num_workers and not isinstance(loader.worker_init_fn, _WorkerInit):
            loader.worker_init_fn = _WorkerInit(loader.worker_init_fn)


def _prepend(first: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    if first:
        yield first.pop()
        yield from rest


@dataclass
class _After:
    batches: Iterable[list[Any]]
    skip: int

    def __iter__(self) -> Iterator[list[Any]]:
        return islice(self.batches, self.skip, None)


@dataclass
class _WorkerInit:
    scripts_own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        outlive_sigterm()
        if self.scripts_own:
            self.scripts_own(worker)
