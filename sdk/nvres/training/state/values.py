"""The values that make up a training state, in a form that can be copied, sent and saved."""

import copy
import ctypes
import functools
import hashlib
import math
import mmap
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nvres import device
from nvres.rank.progress import Progress
from nvres.torch_private.shards import empty_on_mesh_of
from nvres.torch_private.training_state import forget_unfinished_step, local, plain_tensors
from nvres.training.state.fingerprint import Fingerprint

Layout = dict[str, str]
"""The shapes and sizes, as text, that must match for one object to load another's state."""
LoopState = dict[str, bytes]
"""A rank's random states, module flags and position in its loops and data, each serialized."""

# The names of the objects that `Resume` adds to the script's. Checkpoints store them.
BUFFERS = "nvres/buffers"
GRADIENTS = "nvres/gradients"
GROUPS = "nvres/groups"
# In a LoopState, the names of random states begin with this.
GENERATOR = "generator/"

# A skeleton has (_TENSOR, path, device type) in place of each tensor. Checkpoints store this.
_TENSOR = "nvres.tensor"
_IMMUTABLE = (int, float, bool, str, bytes, type(None))

_HUGE_PAGES_FROM_BYTES = 4 << 20
MAX_COPY_BYTES = 32 << 20
"""The most that counts as cheap to copy."""


@dataclass(frozen=True)
class Position:
    seed: int | None = None
    """Set only in a run that began with checkpoint format 1, which seeds each step from it."""
    step: int = 0
    """Steps completed, which is also the number of the next one."""
    epoch: int = 0
    batches: int = 0
    """Batches that all ranks together have taken from this epoch, so it suits any world size."""


class StateVersion(NamedTuple):
    """Names a point of training alike on all ranks. Later points compare as greater."""

    generation: int
    loop: int
    """How many times a loop has begun or an epoch has ended, in that generation."""
    step: int
    update: int = 0
    """0 at a boundary, and else the number of the update that is about to begin in this step."""


def derive_seed(*parts: int | str) -> int:
    """A seed of 32 bits, which is all that numpy and torch's CPU generator use."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big")


@dataclass(frozen=True)
class ObjectState:
    """One object's `state_dict()`, split into its tensors and a skeleton of everything else."""

    skeleton: Any
    tensors: dict[str, Tensor]
    layout: Layout

    @classmethod
    def of(cls, obj: Any) -> "ObjectState":
        """The result shares its tensors with the object."""
        state = cls.of_state(obj.state_dict())
        return replace(state, layout=_layout(obj, state.tensors)) if is_replicated(obj) else state

    @classmethod
    def of_state(cls, state: Any) -> "ObjectState":
        tensors: dict[str, Tensor] = {}
        return cls(_split(state, "", tensors), tensors, {})

    @property
    def is_sharded(self) -> bool:
        return any(map(is_dtensor, self.tensors.values()))

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> "ObjectState":
        return replace(self, tensors={path: convert(t) for path, t in self.tensors.items()})

    def on_mesh_of(self, obj: Any) -> "ObjectState":
        """Moves kept shards to the object's device mesh, since the old mesh's groups are gone.

        A shard that is on the right device already shares its memory with the result.
        """
        if not self.is_sharded:
            return self
        blank, tensors = blanks_for(obj, ObjectState.of(obj)), dict(self.tensors)
        old: Any
        for path, old in self.tensors.items():
            if is_dtensor(old):
                tensors[path] = blank(path, old.shape, old.dtype, old.placements)
                fill(local(tensors[path]), local(old))
        return replace(self, tensors=tensors)

    def state_dict(self) -> Any:
        return _join(self.skeleton, lambda path, _: self.tensors[path])

    def load_into(self, obj: Any) -> None:
        """The object may keep these tensors as its own."""
        if isinstance(obj, Optimizer):
            # Frees the device's memory before the new state needs it.
            obj.state.clear()
            # GradScaler sets these during an update, which an abort may have cut short.
            for name in ("grad_scale", "found_inf"):
                vars(obj).pop(name, None)
        elif isinstance(obj, torch.amp.GradScaler):
            forget_unfinished_step(obj)
        copies_itself = isinstance(obj, nn.Module)
        home = functools.cache(lambda: _gpu_of(obj))

        def fetch(path: str, kind: str) -> Tensor:
            tensor = self.tensors[path]
            # An optimizer follows its parameters, which may be on several devices.
            is_home = copies_itself or (isinstance(obj, Optimizer) and not tensor.is_cpu)
            moves = kind == device.accelerator_type() and not is_home
            return tensor.to(home()) if moves else tensor

        obj.load_state_dict(_join(self.skeleton, fetch))


@dataclass(frozen=True)
class TrainingState:
    """Everything that a rank needs to go on from a step boundary."""

    position: Position
    objects: dict[str, ObjectState]
    loop_state: LoopState = field(default_factory=dict)


class Records:
    """Reads and writes the pickled values of a `LoopState` whose names begin with `prefix`.

    Checkpoints store them, so a value must hold no instance of a class of nvres's.
    """

    prefix = ""

    def __init__(self, loop_state: LoopState) -> None:
        self.loop_state = loop_state

    def get(self, name: str) -> Any:
        data = self.loop_state.get(self.prefix + name)
        return None if data is None else pickle.loads(data)

    def put(self, name: str, value: Any) -> None:
        self.loop_state[self.prefix + name] = pickle.dumps(value, 5)

    def remove(self, *names: str) -> None:
        for name in names:
            self.loop_state.pop(self.prefix + name, None)

    def names(self) -> list[str]:
        return [n.removeprefix(self.prefix) for n in self.loop_state if n.startswith(self.prefix)]


def is_dtensor(tensor: Tensor) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return isinstance(tensor, kind)


def is_dense(value: Any) -> bool:
    """Whether it is a tensor with numbers of its own at one address."""
    is_plain = type(value) in (Tensor, nn.Parameter)
    return is_plain and value.layout is torch.strided and not value.is_meta


def to_host(progress: Progress, tensor: Tensor) -> Tensor:
    """Copies a tensor to the host. That counts as progress, or a large model would seem to hang."""
    dense = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    copied = dense.to("cpu", copy=True, memory_format=torch.contiguous_format)
    progress.copied += copied.numel() * copied.element_size()
    return copied


def about_to_fill(tensor: Tensor) -> Tensor:
    """Asks for huge pages for a new tensor. Faults on small ones take longer than the filling."""
    shard = local(tensor)
    if shard.is_cpu and is_dense(shard) and shard.nbytes >= _HUGE_PAGES_FROM_BYTES:
        skipped = -shard.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(shard.data_ptr() + skipped), shard.nbytes - skipped
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def fill(blank: Tensor, value: Tensor) -> None:
    """Gives a new tensor the value's own memory if that is of the same form, and else a copy."""
    if is_dense(blank) and is_dense(value) and _form(blank) == _form(value):
        blank.data = value
    else:
        blank.copy_(value)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def size_in_bytes(tensors: Iterable[Tensor]) -> int:
    """Counts only this rank's shard of a DTensor."""
    return sum(local(tensor).numel() * tensor.element_size() for tensor in tensors)


def _gpu_of(obj: Any) -> torch.device:
    """The device for the object's state. The current device may be another rank's."""
    kind, index = device.accelerator_type(), device.index_for(parameters_of(obj))
    if index is not None:
        return torch.device(kind, index)
    return torch.device(kind if torch.accelerator.is_available() else "cpu")


def is_replicated(obj: Any) -> bool:
    """Whether data parallelism keeps the object equal on all ranks."""
    return isinstance(obj, nn.Module | Optimizer)


def parameters_of(obj: Any) -> list[Tensor]:
    if isinstance(obj, Optimizer):
        return [parameter for group in obj.param_groups for parameter in group["params"]]
    return list(obj.parameters()) if isinstance(obj, nn.Module) else []


def digest_of_weights(obj: Any) -> int:
    """A digest of a module's parameters or an optimizer's state, leaving out DTensors."""
    values: list[Any] = [each for each in parameters_of(obj) if not is_dtensor(each)]
    if isinstance(obj, Optimizer):
        values = [obj.state.get(parameter) for parameter in values]
    return Fingerprint([values]).digest([0])


def blanks_for(obj: Any, now: ObjectState) -> Callable[..., Tensor]:
    """Makes empty tensors to load into, sharded the way the object now is.

    `placements` are for an optimizer's DTensor that has another shape than its parameter.
    """
    parameters = parameters_of(obj) if isinstance(obj, Optimizer) else []
    # A new optimizer has no state yet. What it will have is sharded like its parameters.
    by_prefix = {f"state.{index}": parameter for index, parameter in enumerate(parameters)}

    def blank(path: str, shape: torch.Size, dtype: torch.dtype, placements: Any = ()) -> Tensor:
        like = now.tensors.get(path, by_prefix.get(path.rpartition(".")[0]))
        if like is not None and is_dtensor(like) and like.shape == shape:
            return torch.empty_like(like, dtype=dtype)
        if like is not None and is_dtensor(like) and placements:
            return empty_on_mesh_of(like, shape, dtype, placements)
        return torch.empty(shape, dtype=dtype, device="cpu")

    return blank


def layout_difference(saved: Layout, now: Layout) -> str | None:
    """Describes the first difference between two layouts."""
    for key in saved | now:
        if saved.get(key) != now.get(key):
            return f"{key} is {saved.get(key, 'absent')} there and {now.get(key, 'absent')} here"
    return None


def _layout(obj: Any, tensors: dict[str, Tensor]) -> Layout:
    if isinstance(obj, nn.Module):
        return {path: _shape(tensor) for path, tensor in tensors.items()}
    sizes = [len(group["params"]) for group in obj.param_groups]
    shapes = {f"parameter {n}": _shape(p) for n, p in enumerate(parameters_of(obj))}
    return {"its class": type(obj).__name__, "the size of its groups": str(sizes), **shapes}


def _shape(tensor: Tensor) -> str:
    return str(list(tensor.shape))


def _split(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        # Detaching a DTensor takes as long as all else that a snapshot does with it.
        tensors[path] = value if is_dtensor(value) and not value.requires_grad else value.detach()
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


def non_finite_in(value: Tensor | float) -> set[str]:
    """Which of "NaN" and "infinity" this rank's shard of the value holds. NaN hides infinity."""
    if isinstance(value, Tensor):
        numbers = [number for plain in plain_tensors(value) for number in _extremes(plain)]
    else:
        numbers = [value]
    return {"NaN" if math.isnan(n) else "infinity" for n in numbers if not math.isfinite(n)}


def _extremes(tensor: Tensor) -> list[float]:
    """The minimum and maximum, which are NaN if any number is. `isfinite` would need memory."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not (tensor.is_floating_point() and tensor.numel()):
        return []
    tensor = tensor.detach()
    return list(map(float, torch.aminmax(tensor.float() if tensor.element_size() == 1 else tensor)))
