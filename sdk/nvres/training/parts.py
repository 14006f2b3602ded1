"""An object's state as tensors and a skeleton, which can be copied, sent and saved apart."""

import copy
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nvres import device
from nvres.rank.runtime import get_runtime
from nvres.torch_private.model_state import forget_unfinished_step, local
from nvres.training.fingerprint import Fingerprint
from nvres.training.progress import Progress

Layout = dict[str, str]
"""What must be equal for one object to take another's state, in words."""
Notes = dict[str, bytes]
"""What a rank remembers besides its objects: random states, and how far it has read its data."""

# The names of the objects that `Resume` adds to the script's. Checkpoints store them.
BUFFERS = "nvres/buffers"
GRADIENTS = "nvres/gradients"
GROUPS = "nvres/groups"

# A tensor's place in a skeleton is (_TENSOR, path, device type). Checkpoints store this.
_TENSOR = "nvres.tensor"
_IMMUTABLE = (int, float, bool, str, bytes, type(None))


@dataclass(frozen=True)
class Part:
    skeleton: Any
    tensors: dict[str, Tensor]
    layout: Layout

    @classmethod
    def of(cls, thing: Any) -> "Part":
        """Its tensors are the object's own, not copies."""
        part = cls.of_state(thing.state_dict())
        return replace(part, layout=_layout(thing, part.tensors)) if is_replicated(thing) else part

    @classmethod
    def of_state(cls, state: Any) -> "Part":
        tensors: dict[str, Tensor] = {}
        return cls(_split(state, "", tensors), tensors, {})

    @property
    def is_sharded(self) -> bool:
        return any(map(is_dtensor, self.tensors.values()))

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> "Part":
        return replace(self, tensors={path: convert(t) for path, t in self.tensors.items()})

    def on_mesh_of(self, thing: Any) -> "Part":
        """Shards that were kept name the device mesh of the last run, whose groups are gone."""
        if not self.is_sharded:
            return self
        blank, tensors = blanks_for(thing, Part.of(thing)), dict(self.tensors)
        for path, old in self.tensors.items():
            if is_dtensor(old):
                tensors[path] = blank(path, old.shape, old.dtype)
                local(tensors[path]).copy_(local(old))
        return replace(self, tensors=tensors)

    def state_dict(self) -> Any:
        return _join(self.skeleton, lambda path, _: self.tensors[path])

    def load_into(self, thing: Any) -> None:
        """The object may keep these tensors as its own."""
        if isinstance(thing, Optimizer):
            # Frees the device's memory before the new state needs it.
            thing.state.clear()
            # GradScaler sets these round an update, which an abort may have cut short.
            for name in ("grad_scale", "found_inf"):
                vars(thing).pop(name, None)
        elif isinstance(thing, torch.amp.GradScaler):
            forget_unfinished_step(thing)
        copies_itself = isinstance(thing, nn.Module)
        home = functools.cache(lambda: _gpu_of(thing))

        def fetch(path: str, kind: str) -> Tensor:
            tensor = self.tensors[path]
            moves = kind == device.accelerator_type() and tensor.is_cpu and not copies_itself
            return tensor.to(home()) if moves else tensor

        thing.load_state_dict(_join(self.skeleton, fetch))


@dataclass(frozen=True)
class State:
    """Everything at a step boundary."""

    progress: Progress
    parts: dict[str, Part]
    notes: Notes = field(default_factory=dict)


def is_dtensor(tensor: Tensor) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return isinstance(tensor, kind)


def to_host(tensor: Tensor) -> Tensor:
    """Counts as progress, since a large model's copy takes longer than the limits on hangs."""
    dense = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    copied = dense.to("cpu", copy=True, memory_format=torch.contiguous_format)
    get_runtime().progress.copied += copied.numel() * copied.element_size()
    return copied


def _gpu_of(thing: Any) -> torch.device:
    """Where its state belongs. The current device may be another rank's."""
    kind, index = device.accelerator_type(), device.index_for(parameters_of(thing))
    if index is not None:
        return torch.device(kind, index)
    return torch.device(kind if torch.accelerator.is_available() else "cpu")


def is_replicated(thing: Any) -> bool:
    """Whether data parallelism keeps it equal on all ranks. Anything else may be a rank's own."""
    return isinstance(thing, nn.Module | Optimizer)


def parameters_of(thing: Any) -> list[Tensor]:
    if isinstance(thing, Optimizer):
        return [parameter for group in thing.param_groups for parameter in group["params"]]
    return list(thing.parameters()) if isinstance(thing, nn.Module) else []


def digest_of_weights(thing: Any) -> int:
    """Of a module's parameters or an optimizer's state, where all ranks may hold the same."""
    values: list[Any] = [each for each in parameters_of(thing) if not is_dtensor(each)]
    if isinstance(thing, Optimizer):
        values = [thing.state.get(parameter) for parameter in values]
    return Fingerprint([values]).digest([0])


def blanks_for(thing: Any, now: Part) -> Callable[[str, torch.Size, torch.dtype], Tensor]:
    """Makes empty tensors to load into, sharded the way the object now is."""
    parameters = parameters_of(thing) if isinstance(thing, Optimizer) else []
    # A new optimizer has no state yet. What it will have is sharded like its parameters.
    by_prefix = {f"state.{index}": parameter for index, parameter in enumerate(parameters)}

    def blank(path: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        like = now.tensors.get(path, by_prefix.get(path.rpartition(".")[0]))
        if like is not None and is_dtensor(like) and like.shape == shape:
            return torch.empty_like(like, dtype=dtype)
        return torch.empty(shape, dtype=dtype, device="cpu")

    return blank


def difference(saved: Layout, now: Layout) -> str | None:
    """The first one, in words."""
    for key in saved | now:
        if saved.get(key) != now.get(key):
            return f"{key} is {saved.get(key, 'absent')} there and {now.get(key, 'absent')} here"
    return None


def _layout(thing: Any, tensors: dict[str, Tensor]) -> Layout:
    if isinstance(thing, nn.Module):
        return {path: _shape(tensor) for path, tensor in tensors.items()}
    sizes = [len(group["params"]) for group in thing.param_groups]
    shapes = {f"parameter {n}": _shape(p) for n, p in enumerate(parameters_of(thing))}
    return {"its class": type(thing).__name__, "the size of its groups": str(sizes), **shapes}


def _shape(tensor: Tensor) -> str:
    return str(list(tensor.shape))


def _split(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = value.detach()
        return (_TENSOR, path, value.device.type)
    prefix = f"{path}." if path else ""
    if isinstance(value, dict):
        # A shallow copy keeps the type, and the versions that modules attach.
        skeleton = copy.copy(value)
        for key, item in value.items():
            skeleton[key] = _split(item, f"{prefix}{key}", tensors)
        return skeleton
    if type(value) in (list, tuple):
        return type(value)(_split(item, f"{prefix}{n}", tensors) for n, item in enumerate(value))
    return copy.deepcopy(value)


def _join(skeleton: Any, fetch: Callable[[str, str], Tensor]) -> Any:
    if isinstance(skeleton, dict):
        value = copy.copy(skeleton)
        for key, item in skeleton.items():
            value[key] = _join(item, fetch)
        return value
    if type(skeleton) not in (list, tuple):
        return copy.deepcopy(skeleton)
    if len(skeleton) == 3 and isinstance(skeleton[0], str) and skeleton[0] == _TENSOR:
        return fetch(*skeleton[1:])
    return type(skeleton)(_join(item, fetch) for item in skeleton)
