"""Batches and the step function's outputs, in whatever containers they come."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from nvres.wire.errors import NvresError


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
    """The length of its first tensor."""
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
