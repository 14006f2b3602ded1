"""The parts of modules, tensors, scalers and loaders that Resume needs to keep a step's state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from nvres.torch_private.fallback import Feature, nothing

_BULK = Feature("handling tensors in bulk", instead="Resume handles them one by one")
_VERSIONS = Feature("reading tensors' versions", instead="Resume takes each to have changed")
_SHARING = Feature(
    "telling who shares a tensor's memory", instead="A restart copies the whole state to the host"
)
_SCALER = Feature(
    "resetting a GradScaler", instead="One that outlives a restart may raise an error"
)
_WORKERS = Feature(
    "restarting a loader's persistent workers",
    instead="After a restart their random numbers may differ, which Resume then says",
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


@_SHARING.or_else(nothing)
def count_sharers(storage: torch.UntypedStorage) -> int | None:
    """How many tensors use this memory, in Python or in C++."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` itself counts too.


@_SHARING.or_else(nothing)
def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A copy that shares the tensor's memory until either is written to, or gives its address."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # Its allocator does not support that, as with pinned memory.
        return None


@_SHARING.or_else(lambda tensor, copy: False)
def is_unwritten(tensor: Tensor, copy: Tensor) -> bool:
    """Whether a tensor still shares its memory with its `copy_on_write`."""
    address_of = torch._C._data_address  # type: ignore[attr-defined]
    return int(address_of(tensor)) == int(address_of(copy))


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


@contextmanager
def replaced(loader: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while, even forbidden ones. An iterator made meanwhile keeps them."""
    before = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(before)


@_WORKERS.or_else(lambda around: nothing)
def wrap_start_of_workers(
    around: Callable[[Any], AbstractContextManager[None]],
) -> Callable[[], None]:
    """Has every DataLoader start its persistent workers inside `around`. Returns the undo."""
    kind: Any = DataLoader
    start = kind._get_iterator

    def wrapped(loader: Any) -> Any:
        with around(loader) if loader.persistent_workers else nullcontext():
            return start(loader)

    def undo() -> None:
        nonlocal around
        around = nullcontext
        if kind._get_iterator is wrapped:  # Else another library has wrapped it since.
            kind._get_iterator = start

    kind._get_iterator = wrapped
    return undo


@_WORKERS.or_else(lambda loader: False)
def has_workers_left(loader: DataLoader[Any]) -> bool:
    """Whether persistent workers are there from an earlier epoch."""
    return loader._iterator is not None


@_WORKERS.or_else(nothing)
def end_workers(loader: Any) -> None:
    """Ends the persistent workers, so that the next epoch starts new ones."""
    iterator, loader._iterator = loader._iterator, None
    if iterator is not None:
        iterator._shutdown_workers()
