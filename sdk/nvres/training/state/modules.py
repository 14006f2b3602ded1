"""What a step may change in a module besides its parameters. Each rank has its own of these."""

import operator
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from nvres.generators import is_generator
from nvres.torch_private.training_state import buffer_table
from nvres.training.state.fingerprint import digest_of
from nvres.training.state.values import MAX_COPY_BYTES

_SIMPLE = (bool, int, float)


class Buffers:
    """All buffers, persistent or not, and modules' extra state, as one object for `Resume`.

    A small tensor attribute of a user-defined module counts as a buffer, even if not registered.
    """

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = dict(_named(modules))
        self._with_extra_state = {
            path: module
            for path, module in self._modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        self._slots = {
            f"{path}.{name}": (module, name)
            for path, module in self._modules.items()
            for name, value in vars(module).items()
            if _is_user_defined(module) and type(value) is Tensor and not value.requires_grad
            if value.layout is torch.strided and value.nbytes <= MAX_COPY_BYTES
        }
        self._tables: list[dict[str, Tensor | None]] = []
        self._count = 0
        self._registered_late: set[str] = set()
        self.rescan()
        self._originals = self._current()

    def __contains__(self, path: str) -> bool:
        return path in self._slots

    def rescan(self) -> None:
        """Finds buffers that a forward pass has registered.

        `state_dict` calls this only when their number changes, which is cheap but misses a swap.
        """
        self._tables = list(map(buffer_table, self._modules.values()))
        for (path, module), table in zip(self._modules.items(), self._tables, strict=True):
            self._slots |= {f"{path}.{name}": (module, name) for name in table}
        self._count = sum(map(len, self._tables))

    def state_dict(self) -> dict[str, Any]:
        if sum(map(len, self._tables)) != self._count:
            self.rescan()
        state = {path: getattr(owner, name, None) for path, (owner, name) in self._slots.items()}
        extra = self._with_extra_state.items()
        return state | {f"{path}.": module.get_extra_state() for path, module in extra}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state may hold more or fewer buffers than the modules do."""
        for path, value in state.items():
            owner_path, _, name = path.rpartition(".")
            if (owner := self._modules.get(owner_path)) is None:
                continue
            if not name:
                owner.set_extra_state(value)
                continue
            if not hasattr(owner, name):
                owner.register_buffer(name, None, persistent=False)
                self._registered_late.add(path)
            self._slots[path] = owner, name
            self._load(path, value)

    def make_persistent(self, name: str, keys: Iterable[str]) -> None:
        """Makes late buffers persistent if the module's saved state has them among its `keys`."""
        for path in self._registered_late.intersection(f"{name}.{key}" for key in keys):
            owner, buffer = self._slots[path]
            owner.register_buffer(buffer, getattr(owner, buffer))

    def digests(self) -> dict[str, tuple[tuple[int, ...], int]]:
        """The shape and digest of each buffer."""
        return {path: (tuple(b.shape), digest_of(b)) for path, b in self._current().items()}

    def running_statistics(self) -> set[str]:
        """The paths of batch norm's statistics, which no weight depends on during training."""
        return {path for path, slot in self._slots.items() if hasattr(slot[0], "running_mean")}

    def _load(self, path: str, value: Any) -> None:
        owner, name = self._slots[path]
        now: Any = getattr(owner, name)
        if not (isinstance(value, Tensor) and isinstance(now, Tensor)):
            setattr(owner, name, value.clone() if isinstance(value, Tensor) else value)
        elif _fits(value, now) and id(now) == id(self._originals.get(path)):
            now.detach().copy_(value)  # The script may hold a reference to this tensor.
        else:
            # A tensor that a step put here may be a view of something else, such as its data.
            setattr(owner, name, value.to(now.device, copy=True))

    def _current(self) -> dict[str, Tensor]:
        found = ((path, getattr(*slot, None)) for path, slot in self._slots.items())
        return {path: value for path, value in found if isinstance(value, Tensor)}


class Attributes:
    """Flags and counters: `training`, `requires_grad`, and numbers that modules hold."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        slots: dict[str, tuple[Any, str]] = {}
        for path, module in _named(modules):
            names = [name for name, value in vars(module).items() if type(value) in _SIMPLE]
            if not _is_user_defined(module):
                # The last of these tells DDP whether the next forward pass broadcasts the buffers.
                names = [n for n in names if n in ("training", "p", "require_forward_param_sync")]
            slots |= {f"{path}.{name}": (module, name) for name in names}
            for name, parameter in module.named_parameters(recurse=False):
                slots[f"{path}.{name}.requires_grad"] = parameter, "requires_grad"
        self._paths = list(slots)
        self._owners = [owner for owner, _ in slots.values()]
        self._names = [name for _, name in slots.values()]
        self._first = self._last = self._values()
        self._changes: dict[str, Any] = {}

    def changes(self) -> dict[str, Any]:
        """The attributes that training has ever changed. The rest stay as the script sets them."""
        is_same = all(map(operator.is_, self._raw(), self._last))
        if not is_same and (values := self._values()) != self._last:
            changed = zip(self._paths, self._last, values, strict=True)
            self._changes |= {p: new for p, old, new in changed if new not in (old, None)}
            self._last = values
        return self._changes

    def restore(self, changes: dict[str, Any]) -> None:
        for path, owner, name in zip(self._paths, self._owners, self._names, strict=True):
            if path in changes:
                setattr(owner, name, changes[path])
        self._changes, self._last = dict(changes), self._values()

    def reset(self) -> None:
        """Undoes training's changes, for modules that outlive a restart."""
        both = zip(self._paths, self._first, self._values(), strict=True)
        self.restore({path: first for path, first, now in both if now not in (first, None)})

    def _values(self) -> list[Any]:
        return [value if type(value) in _SIMPLE else None for value in self._raw()]

    def _raw(self) -> list[Any]:
        return list(map(getattr, self._owners, self._names, repeat(None)))


def generators_of(modules: dict[str, nn.Module]) -> dict[str, Any]:
    return {
        f"{path}.{name}": value
        for path, module in _named(modules)
        for name, value in vars(module).items()
        if is_generator(value)
    }


def _named(modules: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    for name, module in modules.items():
        yield from module.named_modules(prefix=name)


def _is_user_defined(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.")


def _fits(value: Tensor, buffer: Tensor) -> bool:
    return (value.shape, value.dtype) == (buffer.shape, buffer.dtype) and buffer.is_contiguous()
