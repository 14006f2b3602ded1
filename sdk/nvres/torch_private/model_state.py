"""The parts of modules and tensors that keeping a step's state needs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DDP and `torch.compile`, whose names don't depend on either."""
    if isinstance(module, DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def saved_buffers(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """The owner and name of each buffer that belongs in a state dict."""
    return [
        (owner, name)
        for owner in module.modules()
        for name in owner._buffers
        if name not in owner._non_persistent_buffers_set
    ]


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, with no autograd or dispatch in the way."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def versions(tensors: Sequence[Tensor]) -> int:
    """Grows when any of them is changed in place, except through `.data`."""
    return sum(tensor._version for tensor in tensors)


def identities(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Like `versions`, and it also shows one that another has replaced."""
    return [(id(tensor), tensor._version) for tensor in tensors]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In as few kernels as their types allow."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)


def norms(tensors: list[Tensor]) -> Tensor:
    """One for each, in as few kernels. Half precision would hide a small change."""
    with torch.no_grad():
        wide = any(tensor.dtype is torch.float64 for tensor in tensors)
        return torch.stack(
            torch._foreach_norm(tensors, dtype=torch.float64 if wide else torch.float32)
        )


def count_step_hooks(optimizer: torch.optim.Optimizer) -> int:
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
