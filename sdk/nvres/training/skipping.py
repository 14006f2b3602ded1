"""Lets the GPU skip an update whose vote fails, so that the CPU need not wait for the result.

A fused optimizer does nothing where `found_inf` is set, which is how GradScaler skips its updates.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from nvres.torch_private.model_state import count_step_hooks, norms, versions
from nvres.training.parts import is_dtensor, parameters_of

_OUR_HOOKS = 2


class Skipping:
    """It is sound only while the optimizer is all that changes parameters, so it watches that."""

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self._optimizer: Any = optimizer
        self._parameters = parameters
        self._versions = versions(parameters)
        self._norms: Tensor | None = None
        self._is_proven = self._is_ruled_out = self.is_on = False
        self._scalers_flag: Tensor | None = None

    @classmethod
    def of(cls, objects: dict[str, Any], parameters: list[Tensor]) -> "Skipping | None":
        optimizers = [thing for thing in objects.values() if isinstance(thing, Optimizer)]
        if len(optimizers) != 1 or type(optimizer := optimizers[0]) not in (Adam, AdamW, SGD):
            return None
        # A model with no part in the optimizer, such as a moving average, is updated by hand.
        trained = set(parameters_of(optimizer))
        models = [
            parameters_of(thing) for thing in objects.values() if isinstance(thing, nn.Module)
        ]
        if any(model and trained.isdisjoint(model) for model in models):
            return None
        if any(map(is_dtensor, parameters)) or len({each.device for each in parameters}) != 1:
            return None
        fused = all(group.get("fused") for group in optimizer.param_groups)
        return cls(optimizer, parameters) if fused and not parameters[0].is_cpu else None

    @property
    def is_possible(self) -> bool:
        if self._is_ruled_out or not self._is_proven:
            return False
        fused = all(group.get("fused") for group in self._optimizer.param_groups)
        return fused and count_step_hooks(self._optimizer) == _OUR_HOOKS

    def begin(self, passes: Tensor) -> None:
        flag = (~passes).float().squeeze()
        theirs = self._scalers_flag = getattr(self._optimizer, "found_inf", None)
        self.is_on = True
        self._optimizer.found_inf = flag if theirs is None else flag.maximum(theirs.to(flag))

    def end(self) -> None:
        if self.is_on:
            self.is_on = False
            self._optimizer.found_inf = self._scalers_flag
            if self._scalers_flag is None:
                del self._optimizer.found_inf

    def note_update(self) -> None:
        self._versions = versions(self._parameters)
        if not (self._is_proven or self._is_ruled_out):
            self._norms = norms(self._parameters)

    def finds_other_changes(self) -> bool:
        """Since the last update. Versions miss `.data`, so the first step's values are compared."""
        before, self._versions = self._versions, versions(self._parameters)
        changed = before != self._versions
        if self._norms is not None:
            changed |= not torch.equal(self._norms, norms(self._parameters))
            self._norms, self._is_proven = None, True
        self._is_ruled_out |= changed
        return changed
