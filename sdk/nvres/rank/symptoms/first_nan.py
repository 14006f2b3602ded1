"""Notices the first NaN or infinity on this rank, before an all-reduce mixes it with its peers'.

Each backward pass has its loss looked at, and a few gradients as autograd hands them over. What is
wrong there is only a suspicion, since a GradScaler or the script may skip the update. It is
confirmed when the weights go bad, and dropped when the gradients have been cleared.
"""

import cmath
import math
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from nvres.rank.symptoms.callers import caller
from nvres.rank.symptoms.readback import Readback, readable
from nvres.torch_private import dynamo, replicas
from nvres.wire.locations import Location
from nvres.wire.numerics import BadNumbers, Where

_WATCHED = 4
_SMALL = 1 << 22
"""Parameters with more numbers are watched only if all have."""
_MOST_INPUTS = 4
_MOST_SUSPICIONS = 100
"""Later ones are sent only once confirmed, so that a job which skips often fills no journal."""
_SECONDS_FOR_PEERS = 3.0

Numbers = list[float]


class Suspicion:
    """Decides, from what each pass found, what the collector is to know."""

    def __init__(self, send: Callable[[BadNumbers], None]) -> None:
        self.report: BadNumbers | None = None
        self._send = send
        self._is_sent = False
        self._count = 0
        self._old_at = math.inf

    def after_pass(self, found: BadNumbers | None, keeps_bad_gradients: bool) -> None:
        if found and found.where == "weights":
            self.report = self.report or found
            self.confirm()
            return
        if self.report and not (found if self.report.is_applied else keeps_bad_gradients):
            if self._is_sent:
                self._send(BadNumbers(self.report.generation))
            self.report, self._is_sent = None, False
        if found and self.report is None:
            self.report, self._count = found, self._count + 1
            if self._count <= _MOST_SUSPICIONS:
                self._publish(found)

    def confirm(self) -> None:
        if self.report and not self.report.is_applied:
            self.report = replace(self.report, is_applied=True)
            self._old_at = monotonic() + _SECONDS_FOR_PEERS
            self._publish(self.report)

    def age(self) -> None:
        if self.report and self.report.is_applied and monotonic() >= self._old_at:
            self.report, self._old_at = replace(self.report, is_old=True), math.inf
            self._publish(self.report)

    def _publish(self, report: BadNumbers) -> None:
        self._is_sent = True
        self._send(report)


class _Place(NamedTuple):
    """Finds a parameter again. A weak reference to the tensor would break `swap_tensors`."""

    optimizer: "weakref.ref[Any]"
    group: int
    position: int

    def get(self) -> Any:
        try:
            return self.optimizer().param_groups[self.group]["params"][self.position]  # type: ignore[union-attr]
        except (AttributeError, LookupError):
            return None


class NanWatch:
    """Is told of torch's calls in one generation. `blank` gives a report of the present step."""

    def __init__(
        self,
        readback: Readback,
        blank: Callable[[], BadNumbers],
        send: Callable[[BadNumbers], None],
    ) -> None:
        self._readback, self._blank = readback, blank
        self._suspicion = Suspicion(send)
        self._optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._watched: list[_Place] | None = None
        self._handles: list[Any] = []
        self._gradients: list[Tensor] | None = None
        """The sums of this pass's watched gradients, unless finite. None between passes."""
        self._inputs: list[Tensor] = []
        self._input_line: Location | None = None

    def add_optimizer(self, optimizer: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = self._watched = None

    def add_wrapper(self, wrapper: nn.Module) -> None:
        self._wrappers.add(wrapper)

    def forward(self, arguments: tuple[Any, ...]) -> None:
        """An input that is part of a graph is left out, since holding it would hold its model."""
        self._inputs = inputs = []
        for argument in arguments:
            for each in (argument,) if type(argument) is Tensor else _members(argument):
                if type(each) is Tensor and each.is_leaf and each.dtype.is_floating_point:
                    inputs.append(each)
        self._input_line = caller() if inputs else None

    def backward(self, root: Any) -> Callable[[bool], None] | None:
        """Returns what to call when the pass has ended."""
        inputs, self._inputs = self._inputs, []
        if self._watched is None:
            self._choose()
        if self._handles and not replicas.may_hook_gradients():
            self.unhook()
        if self._suspicion.report is None and _is_known_finite(root):
            if not self._handles:
                return None
            self._gradients = []
            return partial(self._after_good_loss, root, inputs)
        loss = readable(root)
        if loss is None or not (loss.is_cpu or self._readback.may_launch()):
            return None
        kept = []
        if self._suspicion.report or not loss.is_cpu:
            kept = _totals([getattr(each, "grad", None) for each in self._watched_parameters()])
        self._gradients = []
        return partial(self._after_backward, loss, inputs, kept)

    @property
    def has_open_questions(self) -> bool:
        return bool(self._suspicion.report or self._readback.in_flight)

    def follow_up(self) -> None:
        """Between backward passes, since the job may not live to see another."""
        self._readback.read()
        self._suspicion.age()
        report = self._suspicion.report
        if report and not report.is_applied and self._readback.may_launch():
            self._readback.fetch([_totals(self._parameters())], self._weights_read)

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _choose(self) -> None:
        """A NaN flows back to every earlier layer, so the first parameter sees the most."""
        self.unhook()
        places = [
            _Place(weakref.ref(optimizer), number, position)
            for optimizer in self._optimizers
            for number, group in enumerate(getattr(optimizer, "param_groups", ()))
            for position, each in enumerate(group["params"])
            if each.requires_grad and readable(each) is not None
        ]
        places = [each for each in places if each.get().numel() <= _SMALL] or places
        spread = {round(n * (len(places) - 1) / (_WATCHED - 1)) for n in range(_WATCHED)}
        self._watched = [places[n] for n in sorted(spread)] if places else []
        # A rank that is alone infects nobody, and its next loss tells of a bad gradient.
        if replicas.world_size() > 1:
            hook = torch.utils.hooks.unserializable_hook(partial(self._see_gradient))
            plain = (each for each in self._watched_parameters() if type(each) is nn.Parameter)
            self._handles = [each.register_hook(hook) for each in plain]

    def _watched_parameters(self) -> list[Any]:
        return [each.get() for each in self._watched or ()]

    def _parameters(self) -> list[Any]:
        held = [p for each in self._optimizers for g in each.param_groups for p in g["params"]]
        return held or [p for wrapper in self._wrappers for p in wrapper.parameters()]

    @dynamo.never_compiled(nor_callees=True)
    def _see_gradient(self, gradient: Tensor | None) -> None:
        if self._gradients is not None and type(gradient) is Tensor and not gradient.is_sparse:
            try:
                total = _total(gradient.detach() if gradient.requires_grad else gradient)
                if not _is_known_finite(total):
                    self._gradients.append(total)
            except RuntimeError:
                pass  # Torch can't sum this kind, and an error here would end the user's pass.

    def _after_good_loss(self, loss: Tensor, inputs: list[Tensor], returned: bool) -> None:
        if self._gradients:
            self._after_backward(loss.detach(), inputs, [], returned)
        self._gradients = None

    def _after_backward(
        self, loss: Tensor, inputs: list[Tensor], kept: list[Tensor], returned: bool
    ) -> None:
        gradients, self._gradients = self._gradients or [], None
        total = _total(loss) if loss.dim() else loss
        if not (gradients or self._suspicion.report) and _is_known_finite(total):
            return
        # A GPU's answer comes too late to look any closer, so all is asked of it at once.
        weights = self._parameters() if loss.is_cpu else self._watched_parameters()
        weights = [each for each in weights if readable(each) is not None]
        peaks = [x.amax() for each in inputs[:_MOST_INPUTS] if (x := readable(each)) is not None]
        blank = self._blank()
        is_stage = blank.tick is None and (blank.is_stage or loss.numel() > 1)
        report = replace(blank, location=caller(), is_stage=is_stage)
        judge = partial(self._judge, report, self._input_line, list(map(id, weights)))
        self._readback.fetch([_totals(weights), peaks, [total], gradients, kept], judge)

    def _judge(
        self, report: BadNumbers, input_line: Location | None, ids: list[int], *read: Numbers
    ) -> None:
        weights, peaks, loss, gradients, kept = read
        found = None
        if not _are_finite(weights):
            found = _found(report, "weights", weights)
            if self._suspicion.report is None and self._only_embeddings(ids, weights):
                found = replace(found, tick=None)
        elif not _are_finite(loss + gradients):
            if bad := [peak for peak in peaks if not peak < math.inf]:  # Masks hold -inf.
                found = replace(_found(report, "input", bad), location=input_line)
            elif not _are_finite(loss):
                found = _found(report, "loss", loss)
            else:
                found = _found(report, "gradient", gradients)
        self._suspicion.after_pass(found, not _are_finite(kept))

    def _only_embeddings(self, ids: list[int], weights: Numbers) -> bool:
        """All ranks may have a bad row, and this one be merely the first to look it up."""
        modules = (module for wrapper in self._wrappers for module in wrapper.modules())
        tables = {id(m.weight) for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        return all(key in tables or math.isfinite(n) for key, n in zip(ids, weights, strict=True))

    def _weights_read(self, weights: Numbers) -> None:
        if not _are_finite(weights):
            self._suspicion.confirm()


def _found(report: BadNumbers, where: Where, numbers: Numbers) -> BadNumbers:
    return replace(report, where=where, is_nan=any(map(math.isnan, numbers)))


def _are_finite(numbers: Numbers) -> bool:
    return all(map(math.isfinite, numbers))


def _is_known_finite(scalar: Any) -> bool:
    """Only a CPU can say at once, which spares its healthy steps all the rest."""
    return (
        type(scalar) is Tensor
        and scalar.is_cpu
        and not scalar.ndim
        and cmath.isfinite(scalar.item())
    )


def _total(tensor: Tensor) -> Tensor:
    """Finite if all its numbers are. Half precision would overflow."""
    return tensor.sum() if tensor.element_size() >= 4 else tensor.sum(dtype=torch.float32)


def _totals(tensors: list[Any]) -> list[Tensor]:
    return [_total(found) for each in tensors if (found := readable(each)) is not None]


def _members(batch: Any) -> Iterable[Any]:
    if isinstance(batch, dict):
        return batch.values()
    return batch[:_MOST_INPUTS] if isinstance(batch, list | tuple) else ()
