"""Small collectives on the CPU, which also work for a process that has no group."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nvres.rank.interrupt import Interrupt
from nvres.torch_private import gloo_setup, groups
from nvres.wire.background import BackgroundCall

_T = TypeVar("_T")
_RELAY_TAG = 0x6E76
"""Keeps these messages apart from the script's own, if the group is the script's."""


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the tensor's bytes, since gloo and numpy lack some dtypes."""
    return tensor.view(-1).view(torch.uint8)


class Peers:
    """Every rank makes one at the same point. A second thread must ask for its `own_group`."""

    def __init__(
        self, interrupt: Interrupt, *, own_group: bool = False, device: torch.device | None = None
    ) -> None:
        """With a `device`, a job that has no gloo group gets none, and each call waits for that."""
        world = groups.default_group()
        self.rank: int = world.rank() if world else 0
        self.size: int = world.size() if world else 1
        self.group: Any = None
        self._device = torch.device("cpu")
        if self.size == 1:
            return
        if "cpu:gloo" in dist.get_backend_config():
            self.group = dist.new_group(backend="gloo") if own_group else world
        elif device is not None:
            self.group, self._device = world, device
        else:
            self.group = gloo_setup.new_group(lambda: interrupt.aborting)

    def gather(self, mine: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        values = [mine] * self.size
        if self.group:
            dist.all_gather_object(values, mine, group=self.group)
        return values

    def first(self, mine: _T | None) -> _T | None:
        """The lowest rank's value that is not empty, on every rank."""
        return next(filter(None, self.gather(mine)), None)

    def broadcast(self, value: _T, source: int = 0) -> _T:
        """The source's value, on every rank."""
        box = [value]
        if self.group:
            dist.broadcast_object_list(box, source, group=self.group, device=self._device)
        return box[0]

    def relay(self, tensor: torch.Tensor, source: int | None, targets: Sequence[int]) -> None:
        """Fills the tensor from `source`, if there is one, and then sends it to each target."""
        if source is not None:
            self.receive({source: tensor})
        for target in targets:
            self._exchange(self.group.send, {target: tensor})

    def receive(self, tensors: Mapping[int, torch.Tensor]) -> None:
        """Fills each tensor from the rank that it is listed under, all at the same time."""
        self._exchange(self.group.recv, tensors)

    def _exchange(self, begin: Callable[..., Any], tensors: Mapping[int, torch.Tensor]) -> None:
        def transfer() -> None:
            raw = {rank: as_bytes(tensor) for rank, tensor in tensors.items() if tensor.numel()}
            for work in [begin([data], rank, _RELAY_TAG) for rank, data in raw.items()]:
                work.wait()

        # Gloo never wakes a rank whose peer dies in the middle of a tensor.
        with groups.uncounted(self.group):
            BackgroundCall(transfer, "transfer").result()

    def maximum(self, *numbers: int) -> list[int]:
        if not self.group:
            return list(numbers)
        tensor = torch.tensor(numbers, device=self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def count(self) -> int:
        """How many ranks have come here. On a GPU, an aborted collective gives any number."""
        tensor = torch.ones(1, dtype=torch.int64, device=self._device)
        if self.group:
            dist.all_reduce(tensor, group=self.group)
        return int(tensor)

    def barrier(self) -> None:
        self.maximum(0)
