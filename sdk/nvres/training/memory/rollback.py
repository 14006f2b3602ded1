"""Remembers enough at each step's end to put the objects back there after an abort.

A GPU may be some steps behind the CPU, so each boundary that it may stop at has a savepoint.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from torch import Tensor

from nvres.log import warn_once
from nvres.torch_private.training_state import copy_all, local
from nvres.training.state.fingerprint import Fingerprint
from nvres.training.state.gradients import Leftover
from nvres.training.state.objects import Objects
from nvres.training.state.values import (
    BUFFERS,
    GRADIENTS,
    GROUPS,
    MAX_COPY_BYTES,
    LoopState,
    ObjectState,
    Position,
    StateVersion,
    TrainingState,
    is_dense,
    is_replicated,
    parameters_of,
    size_in_bytes,
)

_SMALL_MODEL_BYTES = 4 << 20
_FORM, _IS_SPARSE = attrgetter("shape", "dtype"), attrgetter("is_sparse")
_FIRST_CHECKS = 2
_STEPS_BETWEEN_CHECKS = 100


class StateLost(Exception):
    """Memory cannot supply a consistent state. The message says why."""


@dataclass(frozen=True)
class Point:
    """A rank's own state at a boundary or before an update, and a fingerprint of the rest."""

    version: StateVersion
    position: Position
    loop_state: LoopState
    others: dict[str, ObjectState]
    """The state of all objects but modules and optimizers."""
    fingerprint: Fingerprint
    gradients: int | None = None
    """A digest of gradients that are not copied, while it is unknown whether they count."""


@dataclass
class _Savepoint:
    point: Point
    votes: int
    """The savepoint is valid once this many commit votes have passed."""
    leftover: Leftover | None
    """None if the gradients are copied."""
    dicts: list[tuple[dict[str, Any], dict[str, Any]]]
    """The optimizers' groups and states, each with a shallow copy."""
    states: list[list[tuple[Tensor, Any]]]
    tensors: list[Tensor]
    copies: list[Tensor]
    """Copies of `tensors`, followed by copies of the tensors in `point`."""
    update_began: bool = False


class Rollback:
    """Keeps the savepoints of recent step boundaries, and rolls the objects back to one.

    The weights, which are parameters and optimizer state, are large and seldom change before the
    update. So they are only fingerprinted, unless `undo` is on. All else is copied. Weights are
    numbered: 2n is parameter n, and 2n + 1 is its state in the optimizers.
    """

    def __init__(self, objects: Objects, undo: bool | None, changed_early: set[int]) -> None:
        self.objects, parameters = objects, objects.parameters
        self.undoes = size_in_bytes(parameters) <= _SMALL_MODEL_BYTES if undo is None else undo
        self.changed_early = changed_early
        """The weights that a step was seen to change before its update. They are copied too."""
        self.sees_updates = True
        self.is_small = True
        """Whether savepoints are small enough to keep several."""
        self._may_copy_early = undo is None and not self.undoes
        numbers = {id(parameter): 2 * n for n, parameter in enumerate(parameters)}
        self._weights_of = {
            name: [numbers[id(p)] + (name not in objects.modules) for p in parameters_of(obj)]
            for name, obj in objects.stateful.items()
            if is_replicated(obj)
        }
        self._others = {n: t for n, t in objects.all.items() if n not in self._weights_of}
        del self._others[GRADIENTS]
        self._savepoints: list[_Savepoint] = []
        self._steps_seen = self._last_step = 0

    @property
    def is_checking(self) -> bool:
        """Whether this step gets the slow checks, which wait for the GPU."""
        steps = self._steps_seen
        return steps < _FIRST_CHECKS or (steps + 1) % _STEPS_BETWEEN_CHECKS == 0

    def observe(self, version: StateVersion, position: Position, loop_state: LoopState) -> Point:
        """Reads the state, copying no tensor. Before an update it reuses the last fingerprint."""
        if self.is_checking:
            self.objects.buffers.rescan()
        others = {name: ObjectState.of(obj) for name, obj in self._others.items()}
        last = self._savepoints[-1].point.fingerprint if self._savepoints else None
        if version.update and last:
            return Point(version, position, loop_state, others, last)
        gradients = self.objects.gradients
        # Gradients accumulate at a savepoint only if a checkpoint has restored them.
        is_copied = self.undoes or gradients.are_accumulating
        is_copied |= self._may_copy_early and gradients.outlast_updates
        state = gradients.state_dict() if is_copied else gradients.outline()
        others[GRADIENTS] = ObjectState.of_state(state)
        is_open = gradients.may_count and not (is_copied or gradients.outlast_updates)
        digest = gradients.digest() if is_open and self.is_checking else None
        fingerprint = Fingerprint(self._weights(), last)
        return Point(version, position, loop_state, others, fingerprint, digest)

    def digests(self, fingerprint: Fingerprint) -> dict[str, int]:
        """A digest of each module and optimizer."""
        return {name: fingerprint.digest(numbers) for name, numbers in self._weights_of.items()}

    def add_savepoint(self, point: Point, votes: int = 0, passed: int = 0) -> None:
        """Copies the point. So far `votes` commit votes are cast, and `passed` have passed."""
        kept, spare, optimizers = self._savepoints, [], self.objects.optimizers
        self._steps_seen += bool(kept) and kept[-1].point.version.step != point.version.step
        while kept and (kept[1].votes if kept[1:] else votes) <= passed:
            spare, self._last_step = kept[0].copies, kept.pop(0).point.version.step
        dicts = [group for optimizer in optimizers for group in optimizer.param_groups]
        tensors: list[Tensor] = []
        parameters = self.objects.parameters
        for number in range(2 * len(parameters)) if self.undoes else sorted(self.changed_early):
            parameter = parameters[number // 2]
            if number % 2:
                dicts += [each.state[parameter] for each in optimizers if parameter in each.state]
            else:
                tensors.append(parameter)
        tensors += [v for live in dicts for v in live.values() if isinstance(v, Tensor)]
        own = [tensor for state in point.others.values() for tensor in state.tensors.values()]
        copies = _copies_of([*map(local, tensors), *own], spare)
        if copies is not spare:
            self.is_small = size_in_bytes(copies) <= MAX_COPY_BYTES
        rest = iter(copies[len(tensors) :])
        others = {name: state.mapped(lambda _: next(rest)) for name, state in point.others.items()}
        kept.append(
            _Savepoint(
                replace(point, others=others),
                votes,
                None if others[GRADIENTS].tensors else self.objects.gradients.leftover,
                [(live, dict(live)) for live in dicts],
                [list(optimizer.state.items()) for optimizer in optimizers],
                tensors,
                copies,
            )
        )

    def update_begins(self) -> None:
        saved = self._savepoints[-1]
        saved.update_began = True
        if self._may_copy_early and self.is_checking:
            self.changed_early |= self._changed_since(saved)
            self._warn_of_early_changes()

    def step_after(self, passed: int) -> int:
        """How many steps the device has completed, if that many votes have passed."""
        saved = self._savepoint_after(passed)
        return saved.point.version.step if saved else self._last_step

    def is_last(self, passed: int) -> bool:
        """Whether the device has reached the newest savepoint."""
        return bool(self._savepoints) and self._savepoints[-1].votes <= passed

    def roll_back(self, passed: int = 0) -> tuple[StateVersion, TrainingState]:
        """Returns the state at the last savepoint that the device reached. It copies no tensor."""
        if (saved := self._savepoint_after(passed)) is None:
            raise StateLost("the fault came while the state was being noted")
        point, objects = saved.point, self.objects
        others, step = dict(point.others), point.position.step
        usage = saved.leftover and objects.gradients.usage_of(saved.leftover, is_cut_short=True)
        if usage == "intact":
            others[GRADIENTS] = ObjectState.of(objects.gradients)
        self._rewind(saved)
        changed = self._changed_since(saved)
        if not (self.undoes or self.sees_updates):
            raise StateLost("a CUDA graph makes the updates; pass undo=True to Resume")
        if changed:
            name = next(self._owners_of(changed), "an optimizer")
            by = "its update" if saved.update_began else "a write outside any optimizer"
            advice = "" if self.undoes else "; undo=True would take that back"
            raise StateLost(f"step {step} had changed {name} by {by}, and had not ended{advice}")
        # A peer's gradients would stand in for a lost rank's, and under no_sync they differ.
        if usage == "used" or (usage == "intact" and objects.gradients.outlast_updates):
            raise StateLost(
                f"step {step} adds to gradients that an earlier update left; "
                "undo=True would take that back"
            )
        for name in (BUFFERS, GROUPS):
            others[name].load_into(objects.all[name])
        states = {name: others.get(name) or objects.weights(name) for name in objects.all}
        return point.version, TrainingState(point.position, states, point.loop_state)

    def digests_by_address(self, passed: int) -> dict[int, int]:
        """The digests of the weights after `roll_back`, with no further pass over them."""
        saved = self._savepoint_after(passed)
        assert saved is not None
        return {
            value.data_ptr(): saved.point.fingerprint.digest([number])
            for number, values in enumerate(self._weights())
            for value in values
            if is_dense(value)
        }

    def _weights(self) -> list[list[Any]]:
        states = [optimizer.state for optimizer in self.objects.optimizers]
        weights: list[list[Any]] = []
        for parameter in self.objects.parameters:
            weights += [parameter], [v for s in states for v in s.get(parameter, {}).values()]
        return weights

    def _changed_since(self, saved: _Savepoint) -> set[int]:
        return Fingerprint(self._weights()).differences(saved.point.fingerprint)

    def _owners_of(self, weights: set[int]) -> Iterator[str]:
        return (name for name, own in self._weights_of.items() if weights.intersection(own))

    def _savepoint_after(self, passed: int) -> _Savepoint | None:
        return next((saved for saved in self._savepoints[::-1] if saved.votes <= passed), None)

    def _rewind(self, saved: _Savepoint) -> None:
        for live, items in saved.dicts:
            live.clear()
            live.update(items)
        for optimizer, states in zip(self.objects.optimizers, saved.states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(states)
        copy_all([local(tensor) for tensor in saved.tensors], saved.copies[: len(saved.tensors)])

    def _warn_of_early_changes(self) -> None:
        early, weights = self.changed_early, self._weights()
        names = self._owners_of(early)
        tensors = [v for number in early for v in weights[number] if isinstance(v, Tensor)]
        if (size := size_in_bytes(tensors)) > MAX_COPY_BYTES:
            warn_once(
                "early changes",
                f"a step changes {' and '.join(names)} before its last update, so Resume keeps a "
                f"copy of {size >> 20} MiB; with undo=False a restart would use the checkpoint",
            )


def _copies_of(sources: list[Tensor], spare: list[Tensor]) -> list[Tensor]:
    """Copies the sources, reusing the `spare` tensors of an expired savepoint if they fit."""
    are_plain = set(map(type, spare)) <= {Tensor} and not any(map(_IS_SPARSE, spare))
    if are_plain and list(map(_FORM, spare)) == list(map(_FORM, sources)):
        copy_all(spare, sources)
        return spare
    return [source.detach().clone() for source in sources]
