"""Holds the objects' state while the script's code runs, and copies only what that could change.

- Memory that no other tensor uses stays where it is, since nothing can reach it.
- Optimizer state and gradients that live on are shared with the holder, and torch copies such a
  tensor only when something writes to it.
- The rest is copied to the host. That goes for parameters that live on, since `DDP(model)` writes
  to all of them, and a copy on write would move them away from under a CUDA graph.
"""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

from nvres.torch_private.training_state import (
    copy_on_write,
    count_sharers,
    is_unwritten,
    local,
)
from nvres.training.state.objects import Objects
from nvres.training.state.values import GRADIENTS, ObjectState, is_dense, size_in_bytes

_Place = tuple[str, dict[str, Tensor], str]
"""An object's name, its tensors, and the path of one of them."""


class HeldState:
    """Looks after `states`, whose tensors it replaces in place. It keeps no object alive."""

    def __init__(self, states: dict[str, ObjectState], objects: Objects) -> None:
        self._states, self._to_host = states, objects.to_host
        optimizers = (name for name, obj in objects.all.items() if isinstance(obj, Optimizer))
        self._movable = {GRADIENTS, *optimizers}
        """The objects whose tensors a load replaces, so that nothing counts on their addresses."""
        self._originals: list[tuple[Tensor, Tensor]] = []
        """Each copy on write, with the tensor that it was made of."""
        self._replace_by_aliases()
        for _, tensors, path in self._places():
            if not _has_own_memory(local(tensors[path])):
                tensors[path] = self._to_host(tensors[path])

    @classmethod
    def of(cls, objects: Objects) -> "HeldState":
        """The objects' state as it is now, safe from changes to them."""
        held = cls({name: objects.weights(name) for name in objects.all}, objects)
        held.secure()
        return held

    @property
    def size(self) -> int:
        return size_in_bytes(tensors[path] for _, tensors, path in self._places())

    def secure(self) -> None:
        """Makes the state safe from writes to every tensor that is still alive."""
        self._replace_by_aliases()
        ours = Counter(
            local(tensors[path]).untyped_storage() for _, tensors, path in self._places()
        )
        shared = {storage for storage, count in ours.items() if count_sharers(storage) != count}
        for name, tensors, path in self._places():
            tensor = local(tensors[path])
            if tensor.untyped_storage() not in shared:
                continue
            if name in self._movable and (copy := copy_on_write(tensor)) is not None:
                self._originals.append((tensor, tensor.detach()))
                tensor.data = copy
            else:
                tensors[path] = self._to_host(tensors[path])

    def move_to_host(self) -> None:
        """Like `release`, this leaves the state to be secured again."""
        self.release()
        for _, tensors, path in self._places():
            if not local(tensors[path]).is_cpu:
                tensors[path] = self._to_host(tensors[path])

    def release(self) -> dict[str, ObjectState]:
        """Gives the state for loading. It is not safe from writes until it is secured again."""
        # While both live, merely taking the address of either would make the copy.
        while self._originals:
            copy, original = self._originals.pop()
            if is_unwritten(original, copy):
                copy.data = original
        return self._states

    def _places(self) -> Iterator[_Place]:
        for name, state in self._states.items():
            yield from ((name, state.tensors, path) for path in state.tensors)

    def _replace_by_aliases(self) -> None:
        """An object may hold the very tensor that it has loaded, which counts as one sharer."""
        self.release()
        for _, tensors, path in self._places():
            tensors[path] = tensors[path].detach()


def _has_own_memory(tensor: Tensor) -> bool:
    """False unless it is a plain tensor in memory that no array, file or other process shares."""
    if not is_dense(tensor):
        return False
    return tensor.untyped_storage().resizable() and not (tensor.is_cpu and tensor.is_shared())
