"""Keeps an aborted collective's garbage out of a model that outlives the function, on a GPU.

Each of its updates waits at the gate. A model that is made anew for each run is left to run ahead.
"""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nvres import device
from nvres.inprocess.gate import GATE
from nvres.log import warn_once
from nvres.rank.runtime import get_runtime

RESUMED: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
"""The optimizers that a `Resume` looks after."""


@contextmanager
def guarding_kept_models() -> Iterator[None]:
    """Enter it before the heap is frozen."""
    if torch.accelerator.current_accelerator() is None:
        yield
        return
    # By id, since tensors don't compare as keys do.
    kept = weakref.WeakValueDictionary(
        {id(each): each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter)}
    )
    first_run: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def before_update(optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer in RESUMED or not device.initialized():
            return
        samples = [each for group in optimizer.param_groups for each in group["params"][:1]]
        generation = get_runtime().progress.generation
        is_kept = any(id(each) in kept for each in samples)
        if not is_kept and first_run.setdefault(optimizer, generation) != generation:
            is_kept = True
            warn_once(
                "kept optimizer",
                "an optimizer that was made inside the wrapped function has outlived a restart, so "
                "it and its model may hold the garbage of an aborted collective; load both from a "
                "checkpoint, make them before the call, or pass them to Resume",
            )
        if is_kept:
            GATE.wait_for_collectives()

    with register_optimizer_step_pre_hook(before_update):
        yield
