"""Remembers enough at each step's end to put the objects back there after an abort."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nvres.torch_private.model_state import copy_all, local, saved_buffers, versions
from nvres.training.parts import Part, State, is_replicated, parameters_of, to_host
from nvres.training.progress import Progress

_SMALL_MODEL_BYTES = 4 << 20


class Boundary:
    """Parameters and optimizer state are large and change only in an update, so they are copied
    only with `undo`. All else may change at any time, and is copied at every boundary.
    """

    def __init__(self, objects: dict[str, Any], undo: bool | None) -> None:
        self._objects = objects
        things = objects.values()
        self._optimizers = [thing for thing in things if isinstance(thing, Optimizer)]
        self._slots = [
            slot
            for thing in things
            if isinstance(thing, nn.Module)
            for slot in saved_buffers(thing)
        ]
        self.parameters = list(dict.fromkeys(p for thing in things for p in parameters_of(thing)))
        small = sum(p.numel() * p.element_size() for p in self.parameters) <= _SMALL_MODEL_BYTES
        self.undoes = small if undo is None else undo
        self.progress: Progress | None = None
        self._whole = False
        self._copied: list[Tensor] = []
        self._copies: list[Tensor] = []

    def mark(self, progress: Progress) -> None:
        self._whole = False
        self._others = {
            name: Part.of(thing).mapped(torch.clone)
            for name, thing in self._objects.items()
            if not is_replicated(thing)
        }
        self._buffers = [getattr(owner, name) for owner, name in self._slots]
        dicts = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if self.undoes:
            self._states = [list(optimizer.state.items()) for optimizer in self._optimizers]
            dicts += [state for states in self._states for _, state in states]
        self._dicts = [(live, dict(live)) for live in dicts]
        values = self._buffers + [value for live in dicts for value in live.values()]
        tensors = [value for value in values if isinstance(value, Tensor)]
        self._copy(tensors + self.parameters if self.undoes else tensors)
        self._versions = 0 if self.undoes else versions(self.parameters)
        self.progress, self._whole = progress, True

    def update_begins(self) -> None:
        if not self.undoes:
            self._whole = False

    def salvage(self) -> State | None:
        """The state at the last mark, in host memory. None if an update has overwritten it."""
        if not self._whole or self.progress is None:
            return None
        if not self.undoes and versions(self.parameters) != self._versions:
            return None
        self._rewind()
        parts = {
            name: (self._others.get(name) or Part.of(thing)).mapped(to_host)
            for name, thing in self._objects.items()
        }
        return State(self.progress, parts)

    def _copy(self, tensors: list[Tensor]) -> None:
        sources = [local(tensor) for tensor in tensors]
        if list(map(id, tensors)) == list(map(id, self._copied)) and all(
            copy.shape == source.shape for copy, source in zip(self._copies, sources, strict=True)
        ):
            copy_all(self._copies, sources)
        else:
            self._copies = [source.detach().clone() for source in sources]
            self._copied = tensors

    def _rewind(self) -> None:
        for (owner, name), buffer in zip(self._slots, self._buffers, strict=True):
            setattr(owner, name, buffer)
        for live, saved in self._dicts:
            live.clear()
            live.update(saved)
        if self.undoes:
            for optimizer, states in zip(self._optimizers, self._states, strict=True):
                optimizer.state.clear()
                optimizer.state.update(states)
        copy_all([local(tensor) for tensor in self._copied], self._copies)
