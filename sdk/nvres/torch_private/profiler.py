"""Runs torch's profiler in a process whose script knows nothing of it, and may start its own.

`torch.profiler.profile` would not do. It records `record_function` scopes and asynchronous
collectives, and one of those that ends after the profiler has stopped writes to freed memory. It
also waits for the GPU when it stops, which never returns once a peer has died. That wait is in its
Python: Kineto itself waits only in `toggle_collection_dynamic`, which is not used here.

CUPTI stays loaded afterwards, unless the user sets TEARDOWN_CUPTI=1. Kineto's teardown is not safe
enough to choose for them: it runs inside whichever CUDA call comes next, and has crashed with CUDA
graphs and with a profiler that starts soon afterwards.
"""

import gc
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler

from nvres.torch_private import training_calls
from nvres.torch_private.dynamo import never_compiled
from nvres.torch_private.fallback import patched

_SCOPES = ("FUNCTION", "BACKWARD_FUNCTION", "TORCHSCRIPT_FUNCTION")
_NSIGHT = "NSYS_PROFILING_SESSION_ID"


class Session:
    """One use of the profiler. It belongs to the thread that makes it, which must end it too."""

    def __init__(self, *, on_gpu: bool, has_graphs: bool) -> None:
        """This takes seconds on a GPU. Nothing is recorded before `start`."""
        self._has_graphs, self._is_started = has_graphs, False
        self._scopes = {getattr(torch._C._profiler.RecordScope, name) for name in _SCOPES}
        has_cupti = torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities()
        device = "cuda" if on_gpu and has_cupti else None
        settings = autograd_profiler.profile(use_kineto=True, use_device=device)
        self._arguments = settings.config(), settings.kineto_activities
        torch.autograd._prepare_profiler(*self._arguments)

    def start(self) -> None:
        enable: Any = torch.autograd._enable_profiler
        enable(*self._arguments, self._scopes)
        self._is_started = True
        autograd_profiler._run_on_profiler_start()  # For compiled code to name its kernels.

    def stop(self) -> Callable[[str], None]:
        """Returns a function that writes the trace to a path. Both hold the GIL throughout."""
        if not self._is_started:
            self.start()  # Torch has no other way to end a profiler that is prepared.
        if self._has_graphs and os.environ.get("TEARDOWN_CUPTI") == "1":
            os.environ["TEARDOWN_CUPTI"] = "0"  # As torch does: a teardown crashes CUDA graphs.
        autograd_profiler._run_on_profiler_stop()
        return torch.autograd._disable_profiler().save

    def mute(self) -> None:
        """Where `stop` would crash: in a forked child, or after another profiler has taken over."""
        torch.autograd._enable_record_function(False)


def can_switch_here() -> bool:
    """Autograd puts its thread's state back after each node, the profiler's included."""
    return not training_calls.in_backward()


def is_script_profiling() -> bool:
    """Call it on the training thread. `watch_script` sees a schedule that is only waiting."""
    if _NSIGHT in os.environ or torch.autograd._profiler_enabled():
        return True
    if autograd_profiler._is_profiler_enabled:  # On another thread.
        return True
    kind = autograd_profiler.profile
    profilers = (vars(each) for each in gc.get_referrers(kind) if type(each) is kind)
    return any(each.get("entered") and each.get("kineto_results") is None for each in profilers)


def watch_script(before_use: Callable[[], None]) -> Callable[[], None]:
    """Calls back before the script starts a profiler or steps a schedule. Returns the undo."""
    legacy = sys.modules.get("torch.autograd.profiler_legacy")
    uses = [
        (torch.profiler.profile, "step"),
        (autograd_profiler.profile, "_prepare_trace"),
        (autograd_profiler.profile, "_start_trace"),
        (autograd_profiler.emit_nvtx, "__enter__"),
        (autograd_profiler.emit_itt, "__enter__"),
        *([(legacy.profile, "__enter__")] if legacy else []),
    ]
    hook = _BeforeUse(before_use)
    with ExitStack() as stack:
        for owner, name in uses:
            hooked = training_calls.hooked(getattr(owner, name), hook)
            stack.enter_context(patched(owner, name, hooked))
        return stack.pop_all().close


class _BeforeUse:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    @never_compiled(nor_callees=True)
    def before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if getattr(args[0], "enabled", True) and not _has_run_out(args[0]):
            self._callback()

    def after(self, token: Any, returned: bool) -> None:
        pass


def _has_run_out(profiler: Any) -> bool:
    """Scripts often leave a profiler round their whole loop, for a few steps at its start."""
    schedule = getattr(profiler, "schedule", None)
    if not (inspect.isfunction(schedule) and schedule.__module__ == "torch.profiler.profiler"):
        return False
    try:
        plan = inspect.getclosurevars(schedule).nonlocals
        cycle = plan["wait"] + plan["warmup"] + plan["active"]
        return bool(
            plan["repeat"] and profiler.step_num >= plan["skip_first"] + plan["repeat"] * cycle
        )
    except (AttributeError, KeyError):  # It has no schedule, and records all along.
        return False
