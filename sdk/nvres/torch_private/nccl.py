"""NCCL's communicators: how far the device has got with them, and their abort.

It imports no torch, because the link's thread reads the progress in any process.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from nvres.torch_private import groups
from nvres.torch_private.fallback import Feature, nothing, patched
from nvres.wire.background import BackgroundCall

FOLLOWING = Feature(
    "following the GPU's collectives", instead="A hang may name all ranks", needs=groups.READING
)

# Each variable has two names, of which torch prefers the first and warns of the second.
TIMING = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")
BUFFER_SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
TRACKING_DEFAULTS = {TIMING: "1", BUFFER_SIZE: "2000"}

_TIMING_SPARES_CAPTURE = (2, 9)
"""In older releases, the watchdog queries start events and so breaks a CUDA graph's capture."""


class GroupProgress(NamedTuple):
    """The number of a group's last collective to reach each stage. None means unknown."""

    queued: int
    started: int | None
    completed: int | None

    @property
    def is_pending(self) -> bool:
        return self.completed != self.queued

    @property
    def may_wait(self) -> bool:
        """Whether the device is inside one of the collectives, or might be."""
        return self.is_pending and (self.started is None or self.started != self.completed)


_put_off: dict[Any, Callable[[], None]] = {}
"""Groups that the script has destroyed, each with the call that will shut it down."""


def accelerator_type() -> str:
    """The type of device that torch was built for, or a plug-in added. Initialises nothing."""
    accelerators = sys.modules.get("torch.accelerator")
    found = getattr(accelerators, "current_accelerator", lambda: None)()
    return found.type if found else "cuda"


# With this feature off nothing is aborted, so a restart needs new processes.
@groups.READING.or_else(nothing)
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
    found = map(backend_of, [*groups.names(), *list(_put_off)])
    return list({id(backend): backend for backend in found if backend is not None}.values())


def abort_all(seconds: float) -> None:
    """Aborts from any thread. Raises TimeoutError after `seconds`, else the first abort's error.

    The groups stay registered, for the training thread to destroy.
    """
    # One abort may wait for another's kernels, so none may queue behind another. An NCCL group
    # call would not help: it binds one thread, and torch aborts each back end on a new one.
    deadline = time.monotonic() + seconds
    aborts = [BackgroundCall(backend.abort, "nccl-abort") for backend in backends()]
    if stuck := sum(not abort.wait(deadline - time.monotonic()) for abort in aborts):
        raise TimeoutError(f"{stuck} of {len(aborts)} NCCL groups did not abort in {seconds:g} s")
    for abort in aborts:
        abort.result()


@contextmanager
def shutdowns_only_if(is_safe: Callable[[], bool]) -> Iterator[None]:
    """Makes `destroy_process_group()` put off the shutdown of an NCCL group unless `is_safe()`.

    A shutdown waits for kernels that may never end, and holds the lock that an abort needs.
    """
    kind = sys.modules["torch.distributed"].ProcessGroup
    shutdown = kind.shutdown

    def shut_down_or_put_off(group: Any, *more: Any, **named: Any) -> None:
        if backend_of(group) is None or is_safe():
            shutdown(group, *more, **named)
        else:
            _put_off[group] = partial(shutdown, group, *more, **named)

    with patched(kind, "shutdown", shut_down_or_put_off):
        try:
            yield
        finally:
            finish_shutdowns()


def finish_shutdowns() -> None:
    """Runs the shutdowns that were put off. Call once their groups are aborted or idle."""
    while _put_off:
        _, shutdown = _put_off.popitem()
        shutdown()


def counts() -> dict[str, int | None]:
    """How many collectives have been queued on the device, by group name."""
    named = groups.names().items()
    return {name: groups.count_of(it) for it, name in named if backend_of(it) is not None}


def progress() -> dict[str, GroupProgress]:
    """Gives each group's progress as torch's watchdog last saw it, with no call to the device."""
    found = {name: (group, backend_of(group)) for group, name in groups.names().items()}
    found = {name: pair for name, pair in found.items() if pair[1] is not None}
    return _tracked(found) if found else {}


def _untracked(found: dict[str, tuple[Any, Any]]) -> dict[str, GroupProgress]:
    return {name: _progress(groups.count_of(group), None) for name, (group, _) in found.items()}


@FOLLOWING.or_else(_untracked)
def _tracked(found: dict[str, tuple[Any, Any]]) -> dict[str, GroupProgress]:
    dump = sys.modules["torch._C._distributed_c10d"]._dump_nccl_trace_json
    tracked = json.loads(dump(False, False)).get("pg_status", {})
    return {
        name: _progress(groups.count_of(group), _status_of(backend, tracked))
        for name, (group, backend) in found.items()
    }


def _status_of(backend: Any, tracked: dict[str, dict[str, str]]) -> dict[str, str] | None:
    """After a peer's death, the watchdog counts as completed what the device still waits in."""
    status = tracked.get(str(backend.uid))
    return status if status and backend.get_error().name == "SUCCESS" else None


def _progress(queued: int | None, status: dict[str, str] | None) -> GroupProgress:
    if queued == 0:
        return GroupProgress(0, 0, 0)
    if queued is None or status is None:
        return GroupProgress(queued or 0, None, None)
    enqueued, started, completed = (
        int(status[f"last_{stage}_collective"]) for stage in ("enqueued", "started", "completed")
    )
    completed = max(completed, 0)
    if completed == enqueued:
        # Those that a CUDA graph captured are counted as queued, and are never tracked.
        return GroupProgress(queued, queued, queued)
    # Starts are tracked only on request, and sends and receives are numbered apart.
    if started < 0 or started > enqueued or enqueued > queued:
        return GroupProgress(enqueued, None, completed)
    return GroupProgress(enqueued, max(started, completed), completed)


def ask_for_progress() -> None:
    """Has torch's watchdog track which collectives the device has started and completed.

    Call before any group is created, because torch reads the variables only then.
    """
    os.environ.update(missing_variables())


def missing_variables() -> dict[str, str]:
    """The defaults for which the user has set no value, under either name."""
    unset = [names for names in TRACKING_DEFAULTS if not any(name in os.environ for name in names)]
    if TIMING in unset and _torch_version() < _TIMING_SPARES_CAPTURE:
        unset.remove(TIMING)
    return {names[0]: TRACKING_DEFAULTS[names] for names in unset}


def _torch_version() -> tuple[int, ...]:
    """Empty if torch is not installed."""
    text = getattr(sys.modules.get("torch"), "__version__", None)
    if text is None:
        from importlib import metadata  # Slow to import, and seldom needed.

        try:
            text = metadata.version("torch")
        except metadata.PackageNotFoundError:
            return ()
    return tuple(map(int, re.findall(r"\d+", str(text))[:2]))
