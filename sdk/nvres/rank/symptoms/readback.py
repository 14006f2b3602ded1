"""Reads a few numbers from tensors, without ever waiting for a GPU."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nvres import device

_MOST_IN_FLIGHT = 256
_PLAIN = (Tensor, nn.Parameter)

Deliver = Callable[..., None]


class _Fetch(NamedTuple):
    groups: list[list[Any]]
    """None stands for each number that is in `copy`."""
    deliver: Deliver
    copy: Tensor | None = None
    event: Any = None
    place: int | None = None


class Readback:
    """Delivers in the order of asking, on the thread that calls `fetch` or `read`."""

    def __init__(self) -> None:
        self.in_flight: deque[_Fetch] = deque()

    def may_launch(self) -> bool:
        """A kernel that is launched during a capture would become part of the user's graph."""
        gpu = device.initialized()
        if gpu and gpu.is_current_stream_capturing():
            return False
        self.read()
        return len(self.in_flight) < _MOST_IN_FLIGHT

    def fetch(self, groups: Sequence[Sequence[Tensor]], deliver: Deliver) -> None:
        """Calls `deliver` with a list of numbers for each group of scalars."""
        known = [[each.item() if each.is_cpu else None for each in group] for group in groups]
        if remote := [each for group in groups for each in group if not each.is_cpu]:
            gpu, place = device.initialized(), remote[0].device
            together = torch.stack([each.to(place) for each in remote])
            copy, event = together.to("cpu", non_blocking=True), gpu.Event()
            event.record(gpu.current_stream(place.index))
            self.in_flight.append(_Fetch(known, deliver, copy, event, place.index))
        else:
            self.in_flight.append(_Fetch(known, deliver))
            self.read()

    def read(self) -> None:
        while self.in_flight and _has_arrived(self.in_flight[0]):
            groups, deliver, copy, *_ = self.in_flight.popleft()
            copied = iter(() if copy is None else copy.tolist())
            deliver(*([next(copied) if n is None else n for n in group] for group in groups))


def _has_arrived(fetch: _Fetch) -> bool:
    if fetch.event is None:
        return True
    if (gpu := device.initialized()) is None or gpu.is_current_stream_capturing():
        return False
    with gpu.device(fetch.place):  # A query creates a context on the current device.
        return bool(fetch.event.query())


def readable(tensor: Any) -> Tensor | None:
    """This rank's part of a tensor, if that is dense floats whose memory is there."""
    if type(tensor) not in _PLAIN:
        if not hasattr(tensor, "to_local"):
            return None
        with torch.no_grad():
            return readable(tensor.to_local())
    if (
        (tensor.is_cpu or tensor.device.type == device.accelerator_type())
        and tensor.is_floating_point()
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.numel()
        and tensor.untyped_storage().nbytes()  # Sharding frees the memory of a tensor in use.
    ):
        found: Tensor = tensor.detach() if tensor.requires_grad else tensor
        return found
    return None
