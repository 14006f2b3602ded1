"""Deals samples out to the ranks, and takes means over them, counting each exactly once."""

import copy
import json
import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from nvres.training.state.values import derive_seed
from nvres.wire.errors import NvresError

_SAMPLES = ""

Sums = dict[str, Any]
"""Each metric's sum over some samples, and under the empty name how many they are."""


class Shard:
    """A batch sampler that deals each sample to exactly one rank.

    DistributedSampler pads with repeats, which skews means. Here a rank with nothing left gets no
    batch. With `fill`, since DDP needs every rank to take part, it gets one that `counts` as empty.
    Only batch norm notices that batch.
    """

    def __init__(
        self, loader: DataLoader[Any], rank: int, size: int, seed: int, fill: bool
    ) -> None:
        order: Any = loader.sampler
        if type(order) is DistributedSampler:
            order = DistributedSampler(loader.dataset, 1, 0, order.shuffle, order.seed)
        self._order, self._rank, self._size, self._seed, self._fill = order, rank, size, seed, fill
        self._each = loader.batch_size or 1
        self._all = self._each * size
        self._samples = len(order) - (len(order) % self._all if loader.drop_last else 0)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def counts(self, number: int) -> tuple[int, int]:
        """The samples in this rank's batch of that number, and in all ranks' together."""
        together = min(self._all, self._samples - number * self._all)
        return len(range(self._rank, together, self._size)), together

    def __len__(self) -> int:
        return len(range(0 if self._fill else self._rank, self._samples, self._all))

    def __iter__(self) -> Iterator[list[Any]]:
        if hasattr(self._order, "set_epoch"):
            self._order.set_epoch(self._epoch)
        if hasattr(self._order, "generator"):
            seed = derive_seed(self._seed, self._epoch)
            self._order.generator = torch.Generator().manual_seed(seed)
        samples, first = islice(self._order, self._samples), None
        while together := list(islice(samples, self._all)):
            first = first or together[: self._each]
            if mine := together[self._rank :: self._size]:
                yield mine
            elif self._fill:
                yield first


def sharded(
    loader: Iterable[Any], rank: int, size: int, seed: int, *, fill: bool
) -> tuple[Iterable[Any], Shard | None]:
    """Streams, and loaders that batch in their own way, are left for their maker to shard."""
    if (
        type(loader) is not DataLoader
        or isinstance(loader.dataset, IterableDataset)
        or loader.batch_size is None
        or _shards_itself(loader.sampler)
    ):
        return loader, None
    shard = Shard(loader, rank, size, seed, fill)
    return _with_batches(loader, shard), shard


def _shards_itself(sampler: Any) -> bool:
    return type(sampler) is not DistributedSampler and hasattr(sampler, "num_replicas")


def _with_batches(loader: DataLoader[Any], batch_sampler: Iterable[list[Any]]) -> DataLoader[Any]:
    """A copy of the loader with another batch sampler."""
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


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=True)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch.to(device) if hasattr(batch, "to") else batch


def size_of(batch: Any) -> int | None:
    """The length of the batch's first tensor."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.dim() else None
    items = batch.values() if isinstance(batch, Mapping) else batch
    if isinstance(batch, Mapping | list | tuple):
        return next((size for size in map(size_of, items) if size is not None), None)
    return None


def checked_outputs(result: Any) -> dict[str, Any]:
    outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(outputs.get("loss"), Tensor):
        raise NvresError(
            'step must return the loss as a tensor, or a dict with it under "loss", '
            f"not {type(result).__name__ if 'loss' in outputs else sorted(outputs)}"
        )
    for name, value in outputs.items():
        if not (
            value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)
        ):
            raise NvresError(f"step's {name!r} is not one number; return its mean over the batch")
    return outputs


def sums_of(outputs: Mapping[str, Any], samples: int, device: torch.device) -> Sums:
    """Returns tensors on the device, so that nothing waits for it."""
    return {
        name: torch.as_tensor(value).detach().to(device, torch.float64).reshape(()) * samples
        for name, value in sorted({_SAMPLES: 1, **outputs}.items())
    }


def add(total: Sums, more: Sums) -> None:
    for name, value in more.items():
        total[name] = total.get(name, 0.0) + value


def means_of(sums: Sums, where: str) -> dict[str, float]:
    samples = sums.get(_SAMPLES)
    if not samples:
        raise NvresError(f"there were no samples {where}; check the loader")
    means = {name: value / samples for name, value in sums.items() if name != _SAMPLES}
    if not math.isfinite(means["loss"]):
        raise NvresError(
            f"the loss is {means['loss']} {where}, so the run stops; "
            "check the data and the learning rate"
        )
    return means


class EpochMetrics:
    """The epoch's sums so far and the finished epochs' means, as state for `Resume`."""

    def __init__(self) -> None:
        self.sums: Sums = {}
        # The history is kept as text, which costs nothing to copy at each step.
        self._history = "[]"

    @property
    def history(self) -> list[dict[str, float]]:
        return list(json.loads(self._history))

    def end_epoch(self, row: dict[str, float]) -> None:
        self._history, self.sums = json.dumps([*self.history, row]), {}

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self._history = state["sums"], state["history"]
