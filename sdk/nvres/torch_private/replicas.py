"""Which parameters torch keeps equal on several ranks, and the calls that can part them."""

import sys
from typing import Any

import torch
from torch import Tensor

from nvres.torch_private import dynamo, groups
from nvres.torch_private.fallback import Feature
from nvres.torch_private.training_calls import GRADIENT_WAITS, Hook, hooked

COMPARING = Feature("comparing replicas", instead="Replicas that drift apart are not noticed")

Named = list[tuple[str, Tensor]]


def world_size() -> int:
    return 1 if (group := groups.default_group()) is None else int(group.size())


@GRADIENT_WAITS.or_else(bool)
def may_hook_gradients() -> bool:
    """Compiled autograd would trace a tensor's hook into its graph."""
    return not dynamo.compiles_autograd()


def hook_wrappers(hook: Hook, method: str) -> None:
    """Dynamo treats a DDP wrapper by the file of its `forward`, so hook `_pre_forward`."""
    _hook(torch.nn.parallel.DistributedDataParallel, method, hook)


def hook_new_optimizers(hook: Hook) -> None:
    _hook(torch.optim.Optimizer, "__init__", hook)


def hook_loading(hook: Hook) -> None:
    _hook(torch.nn.Module, "load_state_dict", hook)


def hook_clipping(hook: Hook) -> None:
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        _hook(torch.nn.utils, name, hook)
        setattr(torch.nn.utils.clip_grad, name, getattr(torch.nn.utils, name))  # For pickle.


def _hook(owner: object, name: str, hook: Hook) -> None:
    setattr(owner, name, hooked(getattr(owner, name), hook))


@COMPARING.or_else(lambda wrapper: [])
def averaged_parameters(wrapper: Any) -> Named:
    ignored = wrapper.parameters_to_ignore
    named = wrapper.module.named_parameters()
    return [(name, each) for name, each in named if each.requires_grad and name not in ignored]


@COMPARING.or_else(lambda wrapper: False)
def keeps_in_step(wrapper: Any) -> bool:
    """False under `join()` and local SGD, and where a compiled graph does the averaging."""
    is_local = any(type(state).__name__ == "PostLocalSGDState" for _, state in wrapper._comm_hooks)
    return not (is_local or wrapper._join_config.enable or wrapper._use_python_reducer)


@COMPARING.or_else(lambda wrapper: True)
def has_comm_hook(wrapper: Any) -> bool:
    return bool(wrapper._comm_hooks)


@COMPARING.or_else(lambda optimizer: ((), []))
def replicated_shards(optimizer: Any) -> tuple[tuple[int, ...], Named]:
    """Under HSDP: the ranks that have the same shards as this one, and those shards."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    every: list[Any] = [each for group in optimizer.param_groups for each in group["params"]]
    found = [
        (f"parameter {number}", each)
        for number, each in enumerate(every)
        if isinstance(each, kind) and _is_hybrid(each.placements)
    ]
    if not found:
        return (), []
    mesh = found[0][1].device_mesh
    ranks = tuple(torch.distributed.get_process_group_ranks(mesh.get_group(0)))
    return ranks, [(name, each) for name, each in found if each.device_mesh == mesh]


def _is_hybrid(placements: tuple[Any, ...]) -> bool:
    return placements[0].is_replicate() and any(each.is_shard() for each in placements)
