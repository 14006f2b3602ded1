"""NCCL's communicators: how far the device has got with them, and their abort.

It imports no torch, because the link's thread reads the progress in any process.
"""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from nvres.torch_private import groups


class Progress(NamedTuple):
    """The numbers of a group's last collectives to have got so far. None is unknown."""

    queued: int
    started: int | None
    completed: int | None


def accelerator_type() -> str:
    """What torch was built for, or has had plugged in. Initialises nothing."""
    accelerators = sys.modules.get("torch.accelerator")
    found = getattr(accelerators, "current_accelerator", lambda: None)()
    return found.type if found else "cuda"


def backend_of(group: Any) -> Any:
    """None unless the group's collectives run on the device, after their calls have returned."""
    try:
        backend = group._get_backend(sys.modules["torch"].device(accelerator_type()))
    except RuntimeError:
        return None  # It serves no tensors of the device.
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
    # By name, since "nccl2" and "nccl-lazy" share no class with "nccl".
    return backend if "ccl" in backend.name().lower() else None


def backends() -> list[Any]:
    found = map(backend_of, groups.names())
    return list({id(backend): backend for backend in found if backend is not None}.values())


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
    kind = sys.modules["torch.distributed"].ProcessGroup
    shutdown = kind.shutdown

    def abort_then_shut_down(group: Any) -> None:
        if is_aborting():
            abort_all(seconds)
        shutdown(group)

    with patch.object(kind, "shutdown", abort_then_shut_down):
        yield


def progress() -> dict[str, Progress]:
    """By group name, as torch's watchdog last saw it. This makes no call to the device."""
    found = {name: (group, backend_of(group)) for group, name in groups.names().items()}
    found = {name: pair for name, pair in found.items() if pair[1] is not None}
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_nccl_trace_json", None)
    tracked = json.loads(dump(False, False)).get("pg_status", {}) if found and dump else {}
    return {
        name: _progress(groups.count_of(group) or 0, tracked.get(str(getattr(backend, "uid", ""))))
        for name, (group, backend) in found.items()
    }


def _progress(queued: int, status: dict[str, str] | None) -> Progress:
    if status is None:
        return Progress(queued, None, None) if queued else Progress(0, 0, 0)
    enqueued, started, completed = (
        int(status[f"last_{stage}_collective"]) for stage in ("enqueued", "started", "completed")
    )
    completed = max(completed, 0)
    if completed == enqueued:
        # Those that a CUDA graph captured are counted as queued, and are never tracked.
        return Progress(queued, queued, queued)
    # Starts are tracked only on request, and sends and receives are numbered apart.
    if started < 0 or started > enqueued or enqueued > queued:
        return Progress(enqueued, None, completed)
    return Progress(enqueued, max(started, completed), completed)
