"""Aborts NCCL's communicators, which frees whoever waits for a collective."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from nvres.torch_private.nccl_environment import prepare_environment

__all__ = ["abort_all", "abort_before_shutdown", "prepare_environment"]


def abort_all(seconds: float) -> None:
    """From any thread. Raises TimeoutError if that takes longer, else the first abort's error.

    The groups stay registered, for the training thread to destroy.
    """
    errors: list[Exception] = []

    def abort(backend: Any) -> None:
        try:
            backend.abort()
        except Exception as error:
            errors.append(error)

    # One abort may wait for another's kernels, so none may queue behind another. An NCCL group
    # call would not help: it binds one thread, and torch aborts each back end on a new one.
    threads = [
        threading.Thread(target=abort, args=(backend,), name="nvres-nccl-abort", daemon=True)
        for backend in backends()
    ]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    if stuck := sum(thread.is_alive() for thread in threads):
        raise TimeoutError(f"{stuck} of {len(threads)} NCCL groups did not abort in {seconds:g} s")
    if errors:
        raise errors[0]


@contextmanager
def abort_before_shutdown(is_aborting: Callable[[], bool], seconds: float = 60.0) -> Iterator[None]:
    """Makes `finally: destroy_process_group()` safe during a restart.

    A shutdown waits for kernels that will never end, and holds the lock that an abort needs.
    """
    if not dist.is_nccl_available():
        yield
        return
    shutdown = dist.ProcessGroup.shutdown

    def abort_then_shut_down(group: dist.ProcessGroup) -> None:
        if is_aborting():
            abort_all(seconds)
        shutdown(group)

    with patch.object(dist.ProcessGroup, "shutdown", abort_then_shut_down):
        yield


def backends() -> list[Any]:
    """The NCCL back ends of all registered groups."""
    if not dist.is_nccl_available():
        return []
    found = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        try:
            backend = group._get_backend(torch.device("cuda"))
        except RuntimeError:
            continue  # It serves no CUDA tensors.
        backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
        if isinstance(backend, dist.ProcessGroupNCCL):
            found[id(backend)] = backend
    return list(found.values())
