"""The objects that a `Resume` keeps, and what they were like before any training."""

import operator
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nvres.generators import States, is_generator, set_state, state_of
from nvres.rank.progress import Progress
from nvres.torch_private.training_state import buffer_table, local, unwrapped
from nvres.training.state.fingerprint import digest_of
from nvres.training.state.gradients import Gradients
from nvres.training.state.values import (
    BUFFERS,
    GRADIENTS,
    GROUPS,
    MAX_COPY_BYTES,
    Layout,
    ObjectState,
    is_dense,
    is_replicated,
    non_finite_in,
    parameters_of,
    size_in_bytes,
    to_host,
)
from nvres.training.state.zero import ZeroShard, is_zero
from nvres.wire.errors import NvresError

_SIMPLE = (bool, int, float)

_Members = dict[str, list[list[int]]]
"""For each optimizer, the numbers of the parameters in each group that the loop has added."""

_NonFinite = tuple[str, str, str]
"""An object's name, a path in its state, and "NaN" or "infinity"."""


class Objects:
    """The script's objects, sorted by kind, and the three that `Resume` adds to them in `all`."""

    as_built: "AsBuilt"
    """Set by `StateRecovery`, since objects that outlive a restart are no longer as built."""

    def __init__(
        self, given: dict[str, Any], per_rank: tuple[str, ...], progress: Progress
    ) -> None:
        zeros = {name: ZeroShard(name, obj) for name, obj in given.items() if is_zero(obj)}
        given, per_rank = given | zeros, tuple(dict.fromkeys([*per_rank, *zeros]))
        self.per_rank, self.to_host = per_rank, partial(to_host, progress)
        self.wrapped = {name: m for name, m in given.items() if isinstance(m, nn.Module)}
        self.modules = {name: unwrapped(module) for name, module in self.wrapped.items()}
        self.generators = {name: obj for name, obj in given.items() if is_generator(obj)}
        self.stateful = {n: t for n, t in given.items() if n not in self.generators} | self.modules
        self.generators |= _generators_of(self.modules)
        optimizers = {n: obj for n, obj in self.stateful.items() if isinstance(obj, Optimizer)}
        self.optimizers = list(optimizers.values())
        owners = [*self.modules.values(), *self.optimizers]
        self.parameters = list(dict.fromkeys(p for obj in owners for p in parameters_of(obj)))
        if any(map(nn.parameter.is_lazy, self.parameters)):
            raise NvresError("a lazy module has no weights to keep yet; call it once before Resume")
        self.groups = AddedGroups(optimizers, self.parameters)
        self.stepping = [each for each in map(_stepping, self.optimizers) if each is not None]
        """The optimizers that take step hooks, through which updates are seen."""
        self.buffers = Buffers(self.modules)
        self.gradients = Gradients(self.parameters, self.stepping, self.modules.values())
        ours = {BUFFERS: self.buffers, GRADIENTS: self.gradients}
        self.all = {GROUPS: self.groups} | self.stateful | ours
        self._known_modules: dict[str, tuple[list[int], ObjectState]] = {}

    def weights(self, name: str) -> ObjectState:
        """An object's state, without the tensors that `buffers` covers."""
        state = ObjectState.of(self.all[name])
        tensors = {p: t for p, t in state.tensors.items() if f"{name}.{p}" not in self.buffers}
        return replace(state, tensors=tensors)

    def live_states(self, names: Iterable[str]) -> dict[str, ObjectState]:
        """Like `weights`, but a module whose state is just its parameters is asked only once.

        Under FSDP2 asking is slow, and it reshards, which changes the next step's collectives.
        """
        self.buffers.rescan_if_grown()
        addresses = [local(each).data_ptr() for each in self.parameters if is_dense(local(each))]
        key, states = [len(self.buffers), *addresses], {}
        for name in names:
            known_for, state = self._known_modules.get(name, (None, None))
            if state is None or known_for != key:
                state = self.weights(name)
                if name in self.modules and self._is_only_parameters(name, state, set(addresses)):
                    self._known_modules[name] = key, state
            states[name] = state
        return states

    def _is_only_parameters(self, name: str, state: ObjectState, addresses: set[int]) -> bool:
        """Buffers and extra state aside, which `buffers` covers."""
        shards = list(map(local, state.tensors.values()))
        is_live = all(is_dense(each) and each.data_ptr() in addresses for each in shards)
        others = state.skeleton.keys() - state.tensors.keys()
        return is_live and all(
            f"{name}.{path}" in self.buffers or path.endswith("_extra_state") for path in others
        )

    def layout(self, name: str, state: ObjectState) -> Layout:
        """The layout to compare. Buffers and optimizer groups may grow, so they count as built."""
        built = self.as_built.layouts.get(name, state.layout)
        if name not in self.modules:
            return built
        is_buffer = {p: f"{name}.{p}" in self.buffers for p in built | state.layout}
        layout = {path: shape for path, shape in state.layout.items() if not is_buffer[path]}
        return layout | {path: shape for path, shape in built.items() if is_buffer[path]}

    def load(self, states: dict[str, ObjectState]) -> None:
        self.gradients.drop()
        names = [name for name in self.all if name in states]
        # Buffers load first to get their shapes, and again last because a module's state may have
        # brought another rank's.
        for name in [BUFFERS, *names] if BUFFERS in states else names:
            obj, state = self.all[name], states[name]
            if name in self.modules:
                self.buffers.make_persistent(name, state.skeleton)
                state = replace(state, tensors=ObjectState.of(obj).tensors | state.tensors)
            state.load_into(obj)


class AddedGroups:
    """The parameter groups that a loop adds to its optimizers, as when it unfreezes layers.

    `Resume` loads this object first, so that the optimizers' states fit.
    """

    def __init__(self, optimizers: dict[str, Optimizer], parameters: list[Tensor]) -> None:
        self._optimizers, self._parameters = optimizers, parameters
        self._numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        self.built = {name: len(each.param_groups) for name, each in optimizers.items()}
        """How many groups each optimizer was built with."""

    def state_dict(self) -> _Members:
        return {
            name: [[self._numbers.get(id(each), -1) for each in group["params"]] for group in added]
            for name, optimizer in self._optimizers.items()
            if (added := optimizer.param_groups[self.built[name] :])
        }

    def load_state_dict(self, state: _Members) -> None:
        for name, optimizer in self._optimizers.items():
            added, groups = state.get(name, []), optimizer.param_groups
            del groups[self.built[name] + len(added) :]
            for numbers in added[len(groups) - self.built[name] :]:
                if -1 in numbers:
                    raise NvresError(
                        f"{name} had gained parameters that no module given to Resume was built "
                        "with; make them before the loop"
                    )
                optimizer.add_param_group({"params": [self._parameters[n] for n in numbers]})


@dataclass(frozen=True)
class AsBuilt:
    """What the objects were like before training, when a mask may already hold infinity."""

    layouts: dict[str, Layout]
    buffers: dict[str, tuple[tuple[int, ...], int]]
    non_finite_values: frozenset[_NonFinite]
    group_counts: dict[str, int]
    small: dict[str, ObjectState]
    """A copy of the small objects, to reset those that outlive a restart."""
    generators: States

    @classmethod
    def of(
        cls, objects: Objects, states: dict[str, ObjectState], first: "AsBuilt | None"
    ) -> "AsBuilt":
        """For objects that were built again after a restart, `first` is from the first run."""
        weights = {
            (name, path, "NaN")  # Weights that are yet to be loaded may hold anything.
            for name, module in objects.modules.items()
            for path, _ in module.named_parameters(remove_duplicate=False)
        }
        layouts = {name: states[name].layout for name in objects.stateful}
        found = frozenset(_non_finite_values(states)) - weights
        buffers = objects.buffers.digests()
        if first:
            return replace(first, layouts=layouts, buffers=buffers, non_finite_values=found)
        small = {
            name: state.mapped(objects.to_host)
            for name, state in states.items()
            if name != GRADIENTS and not is_replicated(objects.all[name]) and not state.is_sharded
            if size_in_bytes(state.tensors.values()) <= MAX_COPY_BYTES
        }
        rngs = {name: state_of(each) for name, each in objects.generators.items()}
        return cls(layouts, buffers, found, objects.groups.built, small, rngs)

    def put_back(self, objects: Objects, but: Set[str]) -> None:
        for name in self.small.keys() - but:
            self.small[name].mapped(torch.clone).load_into(objects.all[name])
        for name in self.generators.keys() & objects.generators.keys():
            set_state(objects.generators[name], self.generators[name])

    def non_finite(self, states: dict[str, ObjectState]) -> str | None:
        """Describes the first NaN or infinity that the objects were not built with."""
        saved = {f"{name}.{path}" for name, layout in self.layouts.items() for path in layout}
        for name, path, kind in _non_finite_values(states):
            may_be_mask = name == BUFFERS and path not in saved and kind == "infinity"
            if not may_be_mask and (name, path, kind) not in self.non_finite_values:
                return f"{path if name == BUFFERS else f'{name}.{path}'} holds {kind}"
        return None


def _stepping(optimizer: Any) -> Optimizer | None:
    """Finds the optimizer that takes step hooks. A wrapper such as accelerate's may take none."""
    if isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
        return _stepping(inner)
    try:
        optimizer.register_step_pre_hook(print).remove()
    except AttributeError:
        return None
    found: Optimizer = optimizer
    return found


def _non_finite_values(states: dict[str, ObjectState]) -> Iterator[_NonFinite]:
    """Skips gradients, which GradScaler lets overflow."""
    for name, state in states.items():
        for path, tensor in () if name == GRADIENTS else state.tensors.items():
            yield from ((name, path, kind) for kind in non_finite_in(tensor))
        groups = state.skeleton.get("param_groups") if isinstance(state.skeleton, dict) else None
        for number, group in enumerate(groups if isinstance(groups, list) else ()):
            if isinstance(rate := group.get("lr"), float):
                yield from ((name, f"param_groups.{number}.lr", k) for k in non_finite_in(rate))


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

    def __len__(self) -> int:
        return len(self._slots)

    def rescan_if_grown(self) -> None:
        """This is cheap, but misses a swap."""
        if sum(map(len, self._tables)) != self._count:
            self.rescan()

    def rescan(self) -> None:
        """Finds buffers that a forward pass has registered."""
        self._tables = list(map(buffer_table, self._modules.values()))
        for (path, module), table in zip(self._modules.items(), self._tables, strict=True):
            self._slots |= {f"{path}.{name}": (module, name) for name in table}
        self._count = sum(map(len, self._tables))

    def state_dict(self) -> dict[str, Any]:
        self.rescan_if_grown()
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


def _generators_of(modules: dict[str, nn.Module]) -> dict[str, Any]:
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
