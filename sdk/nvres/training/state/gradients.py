"""Tells whether the gradients that a step leaves behind count in a later update.

Most loops zero them before the next backward pass, and then a boundary is whole without them.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import TensorWeakRef

from nvres import device
from nvres.torch_private.shards import fsdp_modules, has_unreduced_gradients
from nvres.torch_private.training_state import local, version_of
from nvres.training.state.fingerprint import Fingerprint
from nvres.training.state.values import fill, parameters_of

MAX_STEPS_PUT_OFF = 64
"""How long a save waits for an update, since one that a CUDA graph replays is never seen."""
_WATCHED_STEPS = 8
"""For this many steps, a hook on every parameter checks what its gradient is added to."""

Usage = Literal["dropped", "intact", "used"]


@dataclass
class Leftover:
    """The gradients at one boundary, and what has become of them since."""

    unsettled: dict[int, tuple[TensorWeakRef, object]] = field(default_factory=dict)
    """The gradients not yet dropped or used, with their versions, by parameter number."""
    was_used: bool = False


class Gradients:
    """The gradients, as an object for `Resume`. Their values are kept only if they may count."""

    def __init__(
        self, parameters: list[Tensor], optimizers: list[Optimizer], modules: Iterable[Module]
    ) -> None:
        self.leftover = Leftover()
        self.are_accumulating = False
        """Whether the last step left gradients and made no update."""
        self.are_unreduced = False
        """Whether they accumulate inside FSDP2, from where they can't be saved."""
        self.sees_updates = bool(optimizers)
        self._parameters, self._optimizers = parameters, optimizers
        self._modules = list(modules)
        self._sharded = [each for module in self._modules for each in fsdp_modules(module)]
        self._group_counts: list[int] = []
        self._find_owners()
        self._left: list[int] = []
        self._has_updated = False
        # The parameters whose leftover gradients the loop was seen to drop, zero or add to.
        self._seen_dropped: set[int] = set()
        self._seen_zeroed: set[int] = set()
        self._seen_used: set[int] = set()
        self._watched_steps = 0
        self._step_hooks: list[Any] = []
        self._gradient_hooks: dict[int, Any] = {}

    @property
    def may_count(self) -> bool:
        is_known = self._seen_dropped.issuperset(self._left) and not self._seen_used
        return bool(self._left) and (self.are_accumulating or not is_known)

    @property
    def outlast_updates(self) -> bool:
        """Whether the loop has been seen to add to gradients that an update left."""
        return bool(self._seen_used)

    def open(self) -> None:
        hook = torch.compiler.disable(self._before_update)
        self._step_hooks = [each.register_step_pre_hook(hook) for each in self._optimizers]

    def close(self) -> None:
        while self._step_hooks:
            self._step_hooks.pop().remove()
        self._hook([])

    def note_boundary(self, *, ends_step: bool) -> None:
        if self._group_counts != [len(each.param_groups) for each in self._optimizers]:
            self._find_owners()
        parameters = self._parameters
        left = [number for number in self._counted if parameters[number].grad is not None]
        if not (ends_step or self._has_updated) and left == self._left:
            return
        if self.usage_of(self.leftover) == "intact":
            self.leftover.was_used = self.may_count  # They count unless they are stale.
        self.leftover.unsettled.clear()
        if ends_step or self._has_updated or not left:
            self.are_accumulating = bool(left) and self.sees_updates and not self._has_updated
            self.are_unreduced = any(map(has_unreduced_gradients, self._sharded))
            self.are_accumulating |= self.are_unreduced
        self._left, self._has_updated = left, False
        self._watch(left)

    def usage_of(self, leftover: Leftover, *, is_cut_short: bool = False) -> Usage:
        for number, (reference, version) in list(leftover.unsettled.items()):
            gradient = self._parameters[number].grad
            if gradient is None or gradient is not reference():
                # A new tensor may hold the old values: `grad = grad + more`, or DDP's new bucket.
                is_open = is_cut_short and gradient is not None and number not in self._seen_dropped
                self._settle(number, is_used=self.are_accumulating or is_open)
            elif version_of(gradient) != version:
                self._settle(number, is_used=self.are_accumulating or not self._is_zero(number))
        return "used" if leftover.was_used else "intact" if leftover.unsettled else "dropped"

    def state_dict(self) -> dict[str, Any]:
        return self.outline() | {"values": self._current() if self.may_count else {}}

    def digest(self) -> int:
        return Fingerprint([self._current().values()]).digest([0])

    def outline(self) -> dict[str, Any]:
        """The state without values. `left` has each gradient's number of sparse dimensions."""
        left = {number: each.sparse_dim() for number, each in self._current().items()}
        known = {"parameters": len(self._parameters), "are_accumulating": self.are_accumulating}
        return known | {"left": left, "seen_used": sorted(self._seen_used), "values": {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A gradient without values comes back as zeros, since optimizers skip one of None."""
        self.drop()
        if state["parameters"] != len(self._parameters):
            return  # Only some of the checkpoint's objects are being loaded.
        for number, sparse_dimensions in state["left"].items():
            parameter, value = self._parameters[number], state["values"].get(number)
            gradient = torch.empty_like(parameter)
            if value is not None and value.shape == local(gradient).shape:
                fill(local(gradient), value)
            else:
                gradient.zero_()
            parameter.grad = (
                gradient.to_sparse(sparse_dimensions) if sparse_dimensions else gradient
            )
        self.are_accumulating = state["are_accumulating"]
        self._seen_used.update(state["seen_used"])
        self._left = list(state["left"])
        self._watch(self._left)

    def drop(self) -> None:
        """Clears the gradients, since parameters that outlive a restart hold the aborted step's."""
        self.leftover.was_used |= self.may_count
        self.leftover.unsettled.clear()
        self._left = []
        for parameter in self._parameters:
            parameter.grad = None

    def _find_owners(self) -> None:
        numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}

        def numbers_of(obj: Any) -> set[int]:
            return {numbers[id(each)] for each in parameters_of(obj) if id(each) in numbers}

        self._group_counts = [len(each.param_groups) for each in self._optimizers]
        self._owned = {id(optimizer): numbers_of(optimizer) for optimizer in self._optimizers}
        owned = set[int]().union(*self._owned.values())
        # Where an optimizer has only a model's head, the other gradients pile up and harm nothing.
        by_hand = [each for each in map(numbers_of, self._modules) if each.isdisjoint(owned)]
        self._counted = sorted(owned.union(*by_hand))

    def _current(self) -> dict[int, Tensor]:
        found = ((number, self._parameters[number].grad) for number in self._left)
        return {number: local(gradient) for number, gradient in found if gradient is not None}

    def _watch(self, left: list[int]) -> None:
        self._watched_steps += bool(left) and not self.are_accumulating
        if self.are_accumulating or not (self._is_learning or self.may_count):
            # A loop treats all of an optimizer's gradients alike, so watching a few is enough.
            firsts = {min(own.intersection(left), default=-1) for own in self._owned.values()}
            left = sorted({*left[:: max(1, len(left) // 3)], *firsts} - {-1})
        if left and not self.are_accumulating:
            self._hook(left)
        found = ((number, self._parameters[number].grad) for number in left)
        self.leftover = Leftover(
            {n: (TensorWeakRef(each), version_of(each)) for n, each in found if each is not None}
        )

    @property
    def _is_learning(self) -> bool:
        return self._watched_steps <= _WATCHED_STEPS

    def _hook(self, numbers: list[int]) -> None:
        hooks = self._gradient_hooks
        for number in hooks.keys() - numbers:
            hooks.pop(number).remove()
        for number in numbers - hooks.keys():
            if (parameter := self._parameters[number]).requires_grad:
                hooks[number] = parameter.register_hook(functools.partial(self._before_use, number))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_use(self, number: int, _: Tensor | None = None) -> None:
        """Called before a backward pass adds to this parameter's gradient, or an update uses it."""
        if number in self.leftover.unsettled:
            is_there = self._parameters[number].grad is not None
            is_used = self.are_accumulating or (is_there and not self._is_zero(number))
            self._settle(number, is_used=is_used)

    def _is_zero(self, number: int) -> bool:
        """Reading a gradient waits for the GPU, so one that was always zeroed is assumed to be."""
        was_always_zeroed = number in self._seen_zeroed and number not in self._seen_used
        if (was_always_zeroed and not self._is_learning) or not _holds_any(
            self._parameters[number].grad
        ):
            self._seen_zeroed.add(number)
            return True
        return False

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        self._has_updated = True
        for number in self._owned[id(optimizer)] & self.leftover.unsettled.keys():
            if self._parameters[number].grad is self.leftover.unsettled[number][0]():
                self._before_use(number)
        self.usage_of(self.leftover)

    def _settle(self, number: int, *, is_used: bool) -> None:
        del self.leftover.unsettled[number]
        self.leftover.was_used |= is_used
        if not self.are_accumulating:
            (self._seen_used if is_used else self._seen_dropped).add(number)


def _holds_any(gradient: Any) -> bool:
    if (gpu := device.initialized()) and gpu.is_current_stream_capturing():
        return False  # Reading it would end the capture of a CUDA graph.
    return bool((gradient.coalesce().values() if gradient.is_sparse else local(gradient)).any())
