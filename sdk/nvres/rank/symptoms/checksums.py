"""Takes checksums of parameters that several ranks should have alike, for the collector.

Ranks may disagree on the step, if one skips an update. So samples go by *ticks*: backward passes
whose gradients are averaged, which no rank can take alone, and updates that came without one.
A sample is taken just before the update, when even SAM and ZeRO have equal weights.
"""

import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import Tensor

from nvres.rank.symptoms.callers import NextCall, caller
from nvres.rank.symptoms.readback import Readback, readable
from nvres.torch_private import replicas
from nvres.torch_private.replicas import Named, world_size
from nvres.wire import limits
from nvres.wire.locations import Location
from nvres.wire.numerics import MODELS, PARTS, SAMPLES, Call, Replica, Sample
from nvres.wire.text import clip

_SHORTEST_STRIDE, _LONGEST_STRIDE = 4, 256
_LANDMARKS = 4
_PATIENCE = {"bypass": 16, "no_sync": 64, None: 64}
"""The ticks for which a script that does without DDP's averaging may yet average the weights."""
_SEARCH_AT = (2, 6, 12)
"""The updates without averaging after which to look for the call. The first may still compile."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_sampled(tick: int) -> bool:
    """Often at first, so that a short job has samples too."""
    stride = 1 << max(tick.bit_length() - 5, 0)
    return tick % min(max(stride, _SHORTEST_STRIDE), _LONGEST_STRIDE) == 0


class Model:
    """One set of parameters that peers have too. `owner` is its DDP wrapper, or its optimizer."""

    def __init__(self, owner: Any, name: str, size: int, read: Callable[[Any], Named]) -> None:
        self.owner = weakref.ref(owner)
        self.name, self.size, self._read = name, size, read
        self.is_compared = size > 1
        self.tick = self.updates = self.loaded = 0
        self.is_due = False
        self.unsynced: Literal["bypass", "no_sync"] | None = None
        self.doubted_at: int | None = None
        """The tick from which something else than DDP may be what keeps the replicas equal."""
        self.lines: dict[Call, Location] = {}
        self.samples: list[Sample] = []
        self.parts: tuple[str, ...] = ()

    def parameters(self) -> Named:
        return [] if (owner := self.owner()) is None else self._read(owner)

    def note_line(self, call: Call) -> None:
        if line := caller():
            self.lines[call] = line

    def keep(self, sample: Sample) -> None:
        """Ranks that exchange nothing drift apart in time, and share only the older landmarks."""
        every, recent = [*self.samples, sample], SAMPLES - _LANDMARKS
        landmarks = [each for each in every[:-recent] if each.tick.bit_count() == 1]
        self.samples = landmarks[-_LANDMARKS:] + every[-recent:]

    def report(self) -> Replica | None:
        if not (self.is_compared and self.samples):
            return None
        if self.doubted_at is not None and self.tick - self.doubted_at < _PATIENCE[self.unsynced]:
            return None
        samples, lines = tuple(self.samples), dict(self.lines)
        return Replica(self.name, self.size, samples, self.parts, self.unsynced, lines)


class Wrapped(Model):
    """A model under DDP."""

    def __init__(self, wrapper: Any, name: str, size: int) -> None:
        super().__init__(wrapper, name, size, replicas.averaged_parameters)
        self.will_sync = self.ran_without_sync = self.has_new_gradients = False
        self.syncs = self.local_updates = self.updated_at = 0
        self.syncs_at_step: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        """For each optimizer, `syncs` at its last step. None if it has other parameters."""
        self.largest = max((each.numel() for _, each in self.parameters()), default=0)

    def forward(self, will_sync: bool) -> None:
        self.will_sync |= will_sync
        self.ran_without_sync |= not will_sync

    def is_updated_by(self, optimizer: Any) -> bool:
        own = {id(each) for _, each in self.parameters()}
        return any(id(each) in own for group in optimizer.param_groups for each in group["params"])


class Checksummer:
    """Is told of torch's calls in one generation. `send` gets all that there is to report."""

    def __init__(
        self,
        readback: Readback,
        step: Callable[[], int],
        send: Callable[[tuple[Replica, ...]], None],
        watch_collectives: Callable[[], None],
    ) -> None:
        self._readback, self._step, self._send = readback, step, send
        self._watch_collectives = watch_collectives
        self._wrapped: dict[int, Wrapped] = {}
        """By the wrapper's id."""
        self._sharded: weakref.WeakKeyDictionary[Any, Model | None] = weakref.WeakKeyDictionary()
        self._names: Counter[int] = Counter()
        self._has_synced = False

    def common_tick(self) -> int | None:
        """Numbers the exchange that this pass is for, if the job is data-parallel and no more."""
        ticks = [
            model.tick
            for model in self._wrapped.values()
            if model.is_compared and model.size == world_size()
        ]
        return sum(ticks) + (not self._has_synced) if ticks else None

    def wrap(self, wrapper: Any) -> Wrapped:
        ranks = torch.distributed.get_process_group_ranks(wrapper.process_group)
        name = self._name(tuple(ranks), replicas.averaged_parameters(wrapper))
        model = Wrapped(wrapper, name, len(ranks))
        alive = {key: each for key, each in self._wrapped.items() if each.owner() is not None}
        self._wrapped = alive | {id(wrapper): model}
        return model

    def find(self, wrapper: Any) -> Wrapped | None:
        model = self._wrapped.get(id(wrapper))
        return model if model and model.owner() is wrapper else None

    def backward(self) -> None:
        self._has_synced = False
        for model in self._wrapped.values():
            model.has_new_gradients = True
            if model.will_sync:
                model.will_sync = model.ran_without_sync = False
                model.syncs += 1
                self._has_synced = True
                self._advance(model)

    def update(self, optimizer: Any) -> None:
        """Before an optimizer's step."""
        for model in self._wrapped.values():
            if model.is_compared:
                self._update_wrapped(model, optimizer)
        if not self._wrapped:
            self._update_sharded(optimizer)

    def no_sync(self, wrapper: Any) -> None:
        if (model := self.find(wrapper)) and model.unsynced is None:
            model.note_line("no_sync")

    def load(self, module: Any) -> None:
        loaded = set(map(id, module.parameters()))
        for model in self._models():
            if any(id(each) in loaded for _, each in model.parameters()):
                model.loaded = model.tick
                model.note_line("load")

    def clip(self) -> None:
        for model in self._wrapped.values():
            if model.is_due:
                model.note_line("clip")

    def exchange(self, tensor: Tensor) -> None:
        """A collective of a parameter, or of many in one vector, is taken for local SGD's."""
        for model in self._wrapped.values():
            if model.is_compared and model.doubted_at is not None:
                count = tensor.numel()
                if count == model.largest or (count > model.largest and tensor.dim() == 1):
                    self._give_up(model)

    def _name(self, ranks: tuple[int, ...], parameters: Named) -> str:
        key = zlib.crc32(repr((ranks, [(name, p.shape) for name, p in parameters])).encode())
        self._names[key] += 1
        return f"{min(ranks)}-{key:x}-{self._names[key]}"

    def _models(self) -> list[Model]:
        every = (*self._wrapped.values(), *self._sharded.values())
        return [model for model in every if model and model.is_compared]

    def _update_wrapped(self, model: Wrapped, optimizer: Any) -> None:
        if (before := model.syncs_at_step.get(optimizer, -1)) == -1:
            before = model.syncs_at_step[optimizer] = 0 if model.is_updated_by(optimizer) else None
        if before is None:
            return
        model.syncs_at_step[optimizer] = model.syncs
        if before == model.syncs and model.has_new_gradients:
            self._update_locally(model)
        model.has_new_gradients = model.ran_without_sync = False
        if model.is_due:
            self._sample(model, optimizer)
        if model.updated_at != model.tick:
            model.updated_at = model.tick
            model.updates += 1

    def _update_locally(self, model: Wrapped) -> None:
        model.unsynced = model.unsynced or ("no_sync" if model.ran_without_sync else "bypass")
        model.local_updates += 1
        self._doubt(model)
        self._advance(model)
        wrapper = model.owner()
        is_wanted = model.unsynced == "bypass" and "bypass" not in model.lines
        if is_wanted and wrapper is not None and model.local_updates in _SEARCH_AT:
            NextCall(wrapper.module, partial(model.lines.__setitem__, "bypass")).start()

    def _update_sharded(self, optimizer: Any) -> None:
        if optimizer not in self._sharded:
            ranks, shards = replicas.replicated_shards(optimizer)
            self._sharded[optimizer] = (
                Model(optimizer, self._name(ranks, shards), len(ranks), _shards) if ranks else None
            )
        if (model := self._sharded[optimizer]) and model.is_compared:
            model.tick += 1
            if is_sampled(model.tick):
                self._sample(model, optimizer)
            model.updates += 1

    def _advance(self, model: Wrapped) -> None:
        if model.is_due:  # There was no update, so the weights are still those of the last tick.
            self._sample(model, None)
        model.tick += 1
        model.is_due = model.is_compared and is_sampled(model.tick)
        if model.is_due and (wrapper := model.owner()) is not None:
            if not replicas.keeps_in_step(wrapper):
                self._give_up(model)
            elif replicas.has_comm_hook(wrapper):
                self._doubt(model)

    def _doubt(self, model: Wrapped) -> None:
        if model.doubted_at is None:
            model.doubted_at = model.tick
            self._watch_collectives()

    def _give_up(self, model: Model) -> None:
        model.is_compared = model.is_due = False
        self._report()

    def _sample(self, model: Model, optimizer: Any) -> None:
        model.is_due = False
        if not (self._readback.may_launch() and (named := model.parameters())):
            return
        each = -(-len(named) // PARTS)
        parts = [named[first : first + each] for first in range(0, len(named), each)]
        model.parts = tuple(map(_span, parts))
        skipped = max(model.tick - 1 - model.updates, 0)
        sample = Sample(model.tick, self._step(), (), skipped=skipped, loaded=model.loaded)
        gradient = []
        if optimizer is not None:
            model.note_line("step")
            sample = replace(sample, rate=_rate(optimizer))
            gradient = _sums([named[-1][1].grad])
        sums = [_sums([tensor for _, tensor in part]) for part in parts]
        self._readback.fetch([gradient, *sums], partial(self._sampled, model, sample))

    def _sampled(self, model: Model, sample: Sample, gradient: list[int], *sums: list[int]) -> None:
        digest = _digest(gradient) if gradient else None
        model.keep(replace(sample, sums=tuple(map(_digest, sums)), gradient=digest))
        self._report()

    def _report(self) -> None:
        self._send(tuple(filter(None, (model.report() for model in self._models())))[-MODELS:])


def _shards(optimizer: Any) -> Named:
    return replicas.replicated_shards(optimizer)[1]


def _sums(tensors: list[Any]) -> list[Tensor]:
    """Sums of their bits. Integers that wrap round add up alike in any order, and need no copy."""
    found = (tensor for each in tensors if (tensor := readable(each)) is not None)
    bits = (each.view(_INTEGERS[each.element_size()]) for each in found)
    return [each.sum(dtype=each.dtype) for each in bits]


def _digest(sums: list[int]) -> int:
    return zlib.crc32(repr(sums).encode())


def _rate(optimizer: Any) -> float | None:
    rate = optimizer.param_groups[0].get("lr")
    return float(rate) if rate is not None and getattr(rate, "is_cpu", True) else None


def _span(part: Named) -> str:
    first, last = part[0][0], part[-1][0]
    return clip(first if first == last else f"{first} to {last}", limits.NAME_CHARS)
