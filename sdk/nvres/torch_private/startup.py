"""Makes workers start quickly: preloads torch for forking, connects early, and finds their CPUs."""

import functools
import importlib
import inspect
import socket
import sys
import time
from typing import Any

from nvres.torch_private.fallback import Feature, expect

PRELOADING = Feature("preloading torch", instead="Starts and restarts take longer")
WARM_START = Feature("the warm start", instead="Each worker starts as a new interpreter")
EARLY_CONNECTION = Feature("connecting early to the store", instead="A start may take 0.5 s longer")
BINDING = Feature("--numa-binding", instead="Workers may run on any CPU")

_HOLDERS = ("logger", "reducer")
"""The attributes through which a DDP wrapper holds its reducer."""
_PATIENCE_SECONDS = 2.0
_FIRST_PAUSE_SECONDS = 0.004


def import_what_optimizers_will() -> None:
    """Torch imports Dynamo, which takes seconds, only when the first optimizer is made."""
    with PRELOADING.guard():
        importlib.import_module("torch._dynamo")


def import_what_training_will() -> None:
    for name in ("torch", "torch.distributed.checkpoint", "torch.distributed.fsdp"):
        importlib.import_module(name)
    import_what_optimizers_will()


def free_reducers_before_groups() -> bool:
    """Keeps a DDP wrapper that outlives `destroy_process_group()` from deadlocking as it is freed.

    Its reducer would drop the last reference to the group, and join gloo's threads while holding
    the GIL, which they may be waiting for. Dropping the wrapper's own reference releases the GIL.
    Without preloading this seldom shows, because torch's late imports happen to keep the group.

    Returns False if it cannot, and workers must therefore not be forked.
    """
    wrapper: Any = sys.modules["torch.nn.parallel"].DistributedDataParallel
    with WARM_START.guard():
        if not set(_HOLDERS) <= set(wrapper._ddp_init_helper.__code__.co_names):
            raise AttributeError(f"DistributedDataParallel has no {' or '.join(_HOLDERS)}")
        if getattr(wrapper, "__del__", _free_reducer) is not _free_reducer:
            raise TypeError("DistributedDataParallel has a finalizer of its own")
        wrapper.__del__ = _free_reducer
    return WARM_START.is_on


def _free_reducer(wrapper: object) -> None:
    for holder in _HOLDERS:
        wrapper.__dict__.pop(holder, None)


@EARLY_CONNECTION.guard()
def await_listener_before_connecting() -> None:
    """Saves the half second that torch sleeps when a rank is at the store before rank 0 is.

    It serves `env://` and `tcp://`. After a short wait, torch's own retries and errors take over.
    """
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    if module is None:
        return
    create = module._create_c10d_store
    expect(create, "hostname", "port", "rank")

    @functools.wraps(create)
    def create_once_served(hostname: str, port: int, rank: int, *more: Any, **named: Any) -> Any:
        if rank != 0:
            _await_listener(hostname, port)
        return create(hostname, port, rank, *more, **named)

    module._create_c10d_store = create_once_served


def _await_listener(host: str, port: int) -> None:
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _PATIENCE_SECONDS:
        try:
            socket.create_connection((host, port), _PATIENCE_SECONDS).close()
        except ConnectionRefusedError:
            time.sleep(max(_FIRST_PAUSE_SECONDS, waited / 8))
            continue
        except (OSError, OverflowError, ValueError):
            pass
        return


def cpus_near_gpu(index: int, numa_options: Any) -> frozenset[int] | None:
    """The CPUs that torchrun's --numa-binding gives a worker. None if torch cannot say."""
    with BINDING.guard():
        from torch.numa.binding import _get_logical_cpus_to_bind_to as find  # From torch 2.9.

        signature = inspect.signature(find)
        name = "gpu_index" if "gpu_index" in signature.parameters else "device_index"  # From 2.14.
        call = signature.bind(**{name: index}, numa_options=numa_options)
    # Not guarded, since it fails for torchrun too where there is no GPU.
    return frozenset(find(*call.args, **call.kwargs)) if BINDING.is_on else None
