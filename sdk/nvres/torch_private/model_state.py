"""The parts of modules, tensors and scalers that keeping a step's state needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nvres.torch_private.fallback import Feature, nothing

_BULK = Feature("handling tensors in bulk", instead="Resume handles them one by one")
_VERSIONS = Feature("reading tensors' versions", instead="Resume takes each to have changed")
_SCALER = Feature(
    "resetting a GradScaler", instead="One that outlives a restart may raise an error"
)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DDP and `torch.compile`, whose names don't depend on either."""
    if isinstance(module, DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


@Feature(
    "listing a module's empty buffers", instead="Resume keeps one only once it has a value"
).or_else(lambda module: dict(module.named_buffers(recurse=False)))
def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dict of buffers, which includes those that are None and later ones."""
    return module._buffers


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, with no autograd or dispatch in the way."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def plain_tensors(tensor: Any) -> list[Tensor]:
    """The dense tensors that hold its numbers, also if it is sharded, quantized or sparse."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [
            plain for each in inner if isinstance(each, Tensor) for plain in plain_tensors(each)
        ]
    if tensor.is_sparse:
        return [tensor.coalesce().indices(), tensor.coalesce().values()]
    if tensor.layout is not torch.strided:
        return [tensor.to_dense()]
    return [] if tensor.is_meta or nn.parameter.is_lazy(tensor) else [tensor]


@_VERSIONS.or_else(lambda tensor: object())
def version_of(tensor: Tensor) -> object:
    """Changes when the tensor is changed in place, except through `.data` or numpy."""
    return tensor._version


def identities(tensors: Sequence[Tensor]) -> list[tuple[int, object]]:
    """The id and version of each, which change when a tensor is replaced or modified."""
    return [(id(tensor), version_of(tensor)) for tensor in tensors]


@torch.no_grad()
def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@_BULK.or_else(_copy_each)
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies in as few kernels as the tensors' types allow."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)


@torch.no_grad()
def _norm_of_each(tensors: list[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(each, dtype=torch.float64) for each in tensors])


@_BULK.or_else(_norm_of_each)
def norms(tensors: list[Tensor]) -> Tensor:
    """The norm of each tensor, in double precision, since less would hide a small change."""
    with torch.no_grad():
        return torch.stack(torch._foreach_norm(tensors, dtype=torch.float64))


@Feature(
    "counting an optimizer's hooks", instead="Resume waits for the GPU before each update"
).or_else(nothing)
def count_step_hooks(optimizer: torch.optim.Optimizer) -> int | None:
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)


@_SCALER.or_else(nothing)
def forget_unfinished_step(scaler: torch.amp.GradScaler) -> None:
    """`load_state_dict` leaves it remembering that it has unscaled the gradients."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()
