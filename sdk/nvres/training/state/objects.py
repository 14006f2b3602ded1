"""The objects that a `Resume` keeps, and what they were like before any training."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nvres.generators import States, is_generator, set_state, state_of
from nvres.rank.progress import Progress
from nvres.torch_private.training_state import unwrapped
from nvres.training.state.gradients import Gradients
from nvres.training.state.modules import Buffers, generators_of
from nvres.training.state.values import (
    BUFFERS,
    GRADIENTS,
    GROUPS,
    MAX_COPY_BYTES,
    Layout,
    ObjectState,
    is_replicated,
    non_finite_in,
    parameters_of,
    size_in_bytes,
    to_host,
)
from nvres.wire.errors import NvresError

_Members = dict[str, list[list[int]]]
"""For each optimizer, the numbers of the parameters in each group that the loop has added."""

_NonFinite = tuple[str, str, str]
"""An object's name, a path in its state, and "NaN" or "infinity"."""


class Objects:
    """The script's objects, sorted by kind, and the three that `Resume` adds to them in `all`."""

    as_built: "AsBuilt"
    """Set by `Recovery`, since objects that outlive a restart are no longer as built."""

    def __init__(
        self, given: dict[str, Any], per_rank: tuple[str, ...], progress: Progress
    ) -> None:
        self.per_rank, self.to_host = per_rank, partial(to_host, progress)
        self.wrapped = {name: m for name, m in given.items() if isinstance(m, nn.Module)}
        self.modules = {name: unwrapped(module) for name, module in self.wrapped.items()}
        self.generators = {name: obj for name, obj in given.items() if is_generator(obj)}
        self.stateful = {n: t for n, t in given.items() if n not in self.generators} | self.modules
        self.generators |= generators_of(self.modules)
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

    def weights(self, name: str) -> ObjectState:
        """An object's state, without the tensors that `buffers` covers."""
        state = ObjectState.of(self.all[name])
        tensors = {p: t for p, t in state.tensors.items() if f"{name}.{p}" not in self.buffers}
        return replace(state, tensors=tensors)

    def layout(self, name: str, state: ObjectState) -> Layout:
        """The layout to compare. Buffers and optimizer groups may grow, so they count as built."""
        built = self.as_built.layouts.get(name, state.layout)
        if name not in self.modules:
            return built
        is_buffer = {p: f"{name}.{p}" in self.buffers for p in built | state.layout}
        layout = {path: shape for path, shape in state.layout.items() if not is_buffer[path]}
        return layout | {path: shape for path, shape in built.items() if is_buffer[path]}

    def copy(self) -> dict[str, ObjectState]:
        """Copies the state of all objects to host memory."""
        return {name: self.weights(name).mapped(self.to_host) for name in self.all}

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
