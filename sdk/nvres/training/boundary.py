"""Remembers enough at each step's end to put the objects back there after an abort.

A GPU may be some steps behind the CPU, so there is a mark for each boundary that it may stop at.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nvres.torch_private.model_state import copy_all, local, saved_buffers, versions
from nvres.training.parts import Part, State, is_replicated, parameters_of, to_host
from nvres.training.progress import Progress

_SMALL_MODEL_BYTES = 4 << 20
_LIGHT_MARK_BYTES = 32 << 20


@dataclass
class _Mark:
    progress: Progress
    votes: int
    """It counts once this many have passed."""
    others: dict[str, Part]
    buffers: list[Any]
    dicts: list[tuple[dict[str, Any], dict[str, Any]]]
    states: list[list[tuple[Tensor, Any]]]
    tensors: list[Tensor]
    copies: list[Tensor]
    versions: int
    overwritten_after: int | None = None
    """The vote that lets the next change of the parameters through; 0 if it needed none."""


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
        self.undoes = _bytes_of(self.parameters) <= _SMALL_MODEL_BYTES if undo is None else undo
        self.sees_updates = True
        self.is_light = False
        """Whether several marks take little memory."""
        self._marks: list[_Mark] = []
        self._last_step = 0

    def mark(self, progress: Progress, votes: int = 0, passed: int = 0) -> None:
        """`votes` have been cast by now, and `passed` are known to have."""
        marks, spare = self._marks, None
        while marks and (marks[1].votes if marks[1:] else votes) <= passed:
            spare = marks.pop(0)
            self._last_step = spare.progress.step
        others = {
            name: Part.of(thing).mapped(torch.clone)
            for name, thing in self._objects.items()
            if not is_replicated(thing)
        }
        buffers = [getattr(owner, name) for owner, name in self._slots]
        dicts = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        states = [list(optimizer.state.items()) for optimizer in self._optimizers]
        if self.undoes:
            dicts += [state for each in states for _, state in each]
        values = buffers + [value for live in dicts for value in live.values()]
        tensors = [value for value in values if isinstance(value, Tensor)]
        tensors += self.parameters if self.undoes else []
        copies = _copies_of(tensors, spare)
        if spare is None or copies is not spare.copies:
            cloned = [tensor for part in others.values() for tensor in part.tensors.values()]
            self.is_light = _bytes_of(copies + cloned) <= _LIGHT_MARK_BYTES
        saved = [(live, dict(live)) for live in dicts]
        version = 0 if self.undoes else versions(self.parameters)
        marks.append(
            _Mark(progress, votes, others, buffers, saved, states, tensors, copies, version)
        )

    def update_begins(self, vote: int = 0) -> None:
        """The device makes it only if that vote passes. With none, it is made in any case."""
        for mark in () if self.undoes else self._marks:
            if vote == 0 or mark.overwritten_after is None:
                mark.overwritten_after = vote

    def step_after(self, passed: int) -> int:
        """How many steps the device has completed, if that many votes have passed."""
        mark = self._mark_after(passed)
        return mark.progress.step if mark else self._last_step

    def salvage(self, passed: int = 0) -> State | None:
        """The state at the device's last mark, in host memory. None if it is overwritten."""
        mark = self._mark_after(passed)
        if mark is None or not (self.undoes or self._is_untouched(mark, passed)):
            return None
        self._rewind(mark)
        parts = {
            name: (mark.others.get(name) or Part.of(thing)).mapped(to_host)
            for name, thing in self._objects.items()
        }
        return State(mark.progress, parts)

    def _mark_after(self, passed: int) -> _Mark | None:
        return next((mark for mark in self._marks[::-1] if mark.votes <= passed), None)

    def _is_untouched(self, mark: _Mark, passed: int) -> bool:
        if not self.sees_updates:
            return False
        if mark.overwritten_after is not None:
            return mark.overwritten_after > passed
        return versions(self.parameters) == mark.versions

    def _rewind(self, mark: _Mark) -> None:
        for (owner, name), buffer in zip(self._slots, mark.buffers, strict=True):
            setattr(owner, name, buffer)
        for live, saved in mark.dicts:
            live.clear()
            live.update(saved)
        for optimizer, states in zip(self._optimizers, mark.states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(states)
        copy_all([local(tensor) for tensor in mark.tensors], mark.copies)


def _copies_of(tensors: list[Tensor], spare: _Mark | None) -> list[Tensor]:
    """In the memory of a mark that is needed no more, if they fit."""
    sources = [local(tensor) for tensor in tensors]
    if (
        spare
        and list(map(id, tensors)) == list(map(id, spare.tensors))
        and all(copy.shape == new.shape for copy, new in zip(spare.copies, sources, strict=True))
    ):
        copy_all(spare.copies, sources)
        return spare.copies
    return [source.detach().clone() for source in sources]


def _bytes_of(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
