"""Keeps our functions out of `torch.compile`, at no cost to eager code and with no graph break."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from nvres.torch_private.fallback import Feature

HIDING = Feature(
    "hiding from torch.compile",
    instead="Compiled code may take longer to compile, and be timed less exactly",
)

_F = TypeVar("_F", bound=Callable[..., Any])
_to_exempt: dict[CodeType, bool] = {}


def traced_as(stand_in: Callable[..., Any]) -> Callable[[_F], _F]:
    """Where compiled code calls the function, Dynamo traces `stand_in`.

    Never for a function that users may decorate: `functools.wraps` would copy the mark, and
    Dynamo would then skip their decorator too.
    """

    def mark(function: _F) -> _F:
        function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]
        return function

    return mark


def never_compiled(*, nor_callees: bool) -> Callable[[_F], _F]:
    """Exempts a function, since Dynamo also compiles what is called eagerly between graphs."""

    def mark(function: _F) -> _F:
        _to_exempt[function.__code__] = nor_callees
        exempt_if_loaded()
        return function

    return mark


def exempt_if_loaded() -> None:
    """Carries out `never_compiled`, which has to wait for the script to import torch."""
    if not hasattr(sys.modules.get("torch"), "compile"):
        return
    with HIDING.guard():
        frames = sys.modules["torch._C"]._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        for code, nor_callees in list(_to_exempt.items()):
            strategy = frames._FrameExecStrategy(skip, skip if nor_callees else default)
            frames.set_code_exec_strategy(code, strategy)
    _to_exempt.clear()


def treat_as_stock(module_call: Callable[..., Any], replaced: Callable[..., Any]) -> None:
    """Has Dynamo skip our `Module.__call__`, as it skips only the one that it saw on import."""
    variables: Any = sys.modules.get("torch._dynamo.variables.nn_module")
    with HIDING.guard():
        if variables and variables.unpatched_nn_module_call is replaced:
            variables.unpatched_nn_module_call = module_call


def compiles_autograd() -> bool:
    autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(autograd and autograd.compiled_autograd_enabled)


def may_have_cuda_graphs() -> bool:
    return "torch._inductor.cudagraph_trees" in sys.modules
