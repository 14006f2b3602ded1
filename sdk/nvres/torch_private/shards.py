"""Where a DTensor's shard lies in the whole, by the protocol that torch's checkpoints use."""

import sys
from typing import Any

from torch import Tensor

from nvres.torch_private.fallback import Feature, nothing

_OFFSETS = Feature(
    "locating a DTensor's shard", instead="A snapshot serves only a world of the same size"
)


@_OFFSETS.or_else(nothing)
def offsets_of(tensor: Any) -> tuple[int, ...] | None:
    """None unless the shard is one block of the whole."""
    if any(each.is_partial() for each in tensor.placements):
        return None
    [chunk] = tensor.__create_chunk_list__()
    is_block = tuple(chunk.sizes) == tuple(tensor._local_tensor.shape)
    return tuple(chunk.offsets) if is_block else None


def empty_on_mesh_of(like: Any, shape: tuple[int, ...], dtype: Any, placements: Any) -> Tensor:
    empty = sys.modules["torch.distributed.tensor"].empty
    made: Tensor = empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
    return made
