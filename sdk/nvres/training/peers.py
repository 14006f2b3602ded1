"""Small collectives on the CPU, which also work for a process that has no group."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")


def default_group() -> Any:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


class Peers:
    """Every rank makes one at the same point. `apart` is for use beside the training thread."""

    def __init__(self, *, apart: bool = False) -> None:
        world = default_group()
        self.rank: int = world.rank() if world else 0
        self.size: int = world.size() if world else 1
        self.group: Any = None
        if self.size > 1:
            shared = not apart and "cpu:gloo" in dist.get_backend_config()
            self.group = world if shared else dist.new_group(backend="gloo")

    def gather(self, mine: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        values = [mine] * self.size
        if self.group:
            dist.all_gather_object(values, mine, group=self.group)
        return values

    def share(self, value: _T, source: int = 0) -> _T:
        """The source's value, on every rank."""
        box = [value]
        if self.group:
            dist.broadcast_object_list(box, source, group=self.group)
        return box[0]

    def share_tensor(self, tensor: torch.Tensor, source: int) -> None:
        """In place. It travels as bytes, since gloo lacks some types."""
        if self.group and tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), source, group=self.group)

    def highest(self, *numbers: int) -> list[int]:
        if not self.group:
            return list(numbers)
        tensor = torch.tensor(numbers, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()
