"""Where torch loads data, computes, steps and waits, and how a hook gets around those calls.

Nothing is attached to a model or an optimizer, so they pickle, copy and script as before. Global
module hooks would slow every layer down and be traced into compiled graphs.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from nvres.torch_private import dynamo
from nvres.torch_private.fallback import Feature, nothing

RECOMPUTATION = Feature(
    "telling recomputation from forward passes", instead="Recomputed activations count as forward"
)
GRADIENT_WAITS = Feature(
    "timing the wait for gradients", instead="It counts as backward, which may hide a slow rank"
)

Function = Callable[..., Any]

COLLECTIVES = (
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
)
TRANSFERS = ("recv", "send")
PIPELINE_STAGES = "torch.distributed.pipelining.stage"
WAITING_METHODS: dict[str, dict[str, tuple[str, ...]]] = {
    "torch.nn.parallel.distributed": {"DistributedDataParallel": ("_pre_forward",)},
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": {
        "FSDPParamGroup": ("unshard", "wait_for_unshard", "post_backward")
    },
    "torch.distributed.optim.zero_redundancy_optimizer": {
        "ZeroRedundancyOptimizer": ("_sync_params",)
    },
}
"""By module and class. FSDP's last wait, like DDP's, comes after the end of backward's work."""
_DECORATORS = ("/optim/optimizer.py", "/distributed/c10d_logger.py")


class Hook(Protocol):
    def before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns what `after` is to get, or None to have it left out."""

    def after(self, token: Any, returned: bool) -> None: ...


def hooked(function: Function, hook: Hook) -> Function:
    @functools.wraps(function)
    @dynamo.never_compiled(nor_callees=False)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (token := hook.before(args, kwargs)) is None:
            return function(*args, **kwargs)
        returned = False
        try:
            result = function(*args, **kwargs)
            returned = True
        finally:
            hook.after(token, returned)
        return result

    return watched


def hook_data_loading(hook: Hook) -> None:
    loading = torch.utils.data.dataloader
    _hook_attribute(loading.DataLoader, "__iter__", hook)
    _hook_attribute(loading._BaseDataLoaderIter, "__next__", hook)


def hook_modules(hook: Hook, stack: Any, forward: object) -> None:
    """Layers that are called while `forward` is the innermost section of `stack` skip the hook."""
    module: Any = torch.nn.Module
    replaced = module.__call__
    outermost = hooked(replaced, hook)
    if not _is_stock(replaced):
        module.__call__ = outermost  # Another tool's, or a later torch's, must see every call.
        return

    @functools.wraps(replaced)
    @dynamo.never_compiled(nor_callees=False)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or stack.top[0] is forward:
            # All that `replaced` does: a further frame would cost each layer more than the check.
            if self._compiled_call_impl is not None:
                return self._compiled_call_impl(*args, **kwargs)
            return self._call_impl(*args, **kwargs)
        return outermost(self, *args, **kwargs)

    module.__call__ = call
    dynamo.treat_as_stock(call, replaced)


def _is_stock(module_call: Function) -> bool:
    code = getattr(module_call, "__code__", None)
    return code is not None and code.co_names == ("_compiled_call_impl", "_call_impl")


def hook_backward(hook: Hook) -> None:
    """Hooks `backward()` and `grad()`. The hook's first argument holds the roots."""
    _hook_attribute(torch.autograd, "_engine_run_backward", hook)


@RECOMPUTATION.or_else(bool)
def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


@GRADIENT_WAITS.or_else(nothing)
def at_end_of_work(args: tuple[Any, ...], kwargs: dict[str, Any], callback: Function) -> Any:
    """Calls back when this backward pass is computed, before DDP or FSDP wait for its gradients.

    They wait in callbacks of their own, which are queued later. Returns a handle, or None.
    """
    root = getattr(args[0][0], "grad_fn", None) if args and args[0] else None
    if root is None or not kwargs.get("accumulate_grad") or dynamo.compiles_autograd():
        return None
    return root.register_prehook(functools.partial(_queue, callback))


@dynamo.never_compiled(nor_callees=True)
def _queue(callback: Function, gradients: object) -> None:
    with GRADIENT_WAITS.guard():
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def hook_optimizers(hook: Hook) -> None:
    """Torch's own step hooks are traced away when the step is compiled, and miss exceptions."""
    base: Any = torch.optim.Optimizer
    decorate = base.profile_hook_step
    if not _hook_inside(decorate(lambda: None), hook):
        raise LookupError("torch's decorator of optimizers' steps has changed")
    for step in {vars(optimizer).get("step") for optimizer in _subclasses(base)}:
        if getattr(step, "hooked", False):
            _hook_inside(step, hook)
    base.profile_hook_step = staticmethod(lambda step: decorate(hooked(step, hook)))


def hook_collectives(hook: Hook, names: tuple[str, ...] = COLLECTIVES) -> None:
    found = [_hook_inside(getattr(torch.distributed, name, None), hook) for name in names]
    if not any(found):
        raise LookupError("torch's decorator of collectives has changed")


def hook_group_creation(hook: Hook) -> None:
    if not _hook_inside(torch.distributed.init_process_group, hook):
        raise LookupError("torch's decorator of init_process_group has changed")


def hook_work(hook: Hook) -> None:
    """`isend`, `irecv` and asynchronous collectives return at once, and their `Work` waits."""
    _hook_attribute(torch.distributed.Work, "wait", hook)


def hook_functional_waits(hook: Hook) -> None:
    """DTensor's collectives all wait in one operator, which compiled graphs call too.

    The hook goes inside it, where Dynamo and export do not look.
    """
    packet = torch.ops._c10d_functional.wait_tensor
    for operator in (packet, packet.default):
        operator._op = _Kernel(operator._op, hook)


class _Kernel(functools.partial[Any]):
    """An operator has the hash of what it calls, and is a key of torch's tables already."""

    _hash: int

    def __new__(cls, kernel: Function, hook: Hook) -> "_Kernel":
        self = super().__new__(cls, hooked(kernel, hook))
        self._hash = hash(kernel)
        functools.update_wrapper(self, kernel)
        return self

    def __hash__(self) -> int:
        return self._hash


def hook_pipeline_stages(hook: Hook) -> None:
    """The hook's first argument is a stage that is about to run a micro-batch."""
    _hook_attribute(sys.modules[PIPELINE_STAGES]._PipelineStageBase, "forward_one_chunk", hook)


def hook_waiting_methods(module: str, hook: Hook) -> None:
    for owner, names in WAITING_METHODS[module].items():
        for name in names:
            _hook_attribute(getattr(sys.modules[module], owner), name, hook)


def hook_new_meshes(hook: Hook) -> None:
    _hook_attribute(torch.distributed.device_mesh.DeviceMesh, "__init__", hook)


def _hook_attribute(owner: object, name: str, hook: Hook) -> None:
    setattr(owner, name, hooked(getattr(owner, name), hook))


def _hook_inside(decorated: Any, hook: Hook) -> bool:
    """Hooks what torch's decorator calls, so that references taken earlier see it too."""
    while decorated is not None:
        code = getattr(decorated, "__code__", None)
        if code and "func" in code.co_freevars and code.co_filename.endswith(_DECORATORS):
            cell = decorated.__closure__[code.co_freevars.index("func")]
            cell.cell_contents = hooked(cell.cell_contents, hook)
            return True
        decorated = getattr(decorated, "__wrapped__", None)
    return False


def _subclasses(base: Any) -> Iterator[type]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
