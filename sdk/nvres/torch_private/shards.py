"""Where a DTensor's shard lies in the whole, and the gradients that FSDP2 has yet to shard."""

import sys
from typing import Any

from torch import Tensor, nn

from nvres.torch_private.fallback import Feature, nothing

_OFFSETS = Feature(
    "locating a DTensor's shard", instead="A snapshot serves only a world of the same size"
)
_UNREDUCED = Feature(
    "finding FSDP2's unreduced gradients",
    instead="If they accumulate over passes of Resume's loop, a restart in between drops them",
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


def fsdp_modules(module: nn.Module) -> list[nn.Module]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [each for each in module.modules() if isinstance(each, kind)]


@_UNREDUCED.or_else(lambda module: False)
def has_unreduced_gradients(module: Any) -> bool:
    """After `set_requires_gradient_sync(False)`, gradients add up where no parameter shows them."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    for group in groups:
        pending = [group._partial_reduce_output]
        for each in group.fsdp_params:
            unsharded = vars(each).get("_unsharded_param")
            pending += each.unsharded_accumulated_grad, getattr(unsharded, "grad", None)
        if any(each is not None for each in pending):
            return True
    return False
