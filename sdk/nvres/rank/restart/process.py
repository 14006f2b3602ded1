"""What a Wrapper changes about its process for a call, and clears and checks between two runs."""

import ctypes
import gc
import os
import sys
import time
import traceback
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

import psutil
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nvres import descriptors, device
from nvres.health.checks import check_all
from nvres.link.connection import Link
from nvres.log import warn_once
from nvres.rank import identity
from nvres.rank.errors import HealthCheckError, RestartError
from nvres.rank.faults import summarize
from nvres.rank.reports import Reports
from nvres.rank.restart.aborter import abort_communicators
from nvres.rank.runtime import Runtime
from nvres.torch_private import gloo, group_restart, groups, nccl, nccl_environment
from nvres.torch_private.dynamo import may_have_cuda_graphs
from nvres.torch_private.startup import import_what_optimizers_will
from nvres.wire.address import Address
from nvres.wire.restarts import Placement, Timeouts
from nvres.wire.telemetry import Health

_SMALL_PROCESS_BYTES = 512 << 20
_MOST_GROWTH = 1.05

_left_by_last_call: "weakref.WeakSet[object]" = weakref.WeakSet()
"""Default process groups that a finished call left in torch, and that the next may replace."""


@contextmanager
def prepared_process(
    runtime: Runtime, collector: Address | None, timeouts: Timeouts
) -> Iterator[None]:
    if runtime.needs_collector:
        raise RuntimeError("a Wrapper cannot be called from within a wrapped function")
    _require_no_group()
    runtime.identity = runtime.identity or identity.identify(last_resort=identity.may_stand_alone())
    if runtime.identity is None:
        raise ValueError(
            "Wrapper runs before any process group, so in a multiprocessing child it needs "
            "RANK and WORLD_SIZE; set them in os.environ before calling it"
        )
    with ExitStack() as stack:
        stack.enter_context(runtime.interrupt.installed())
        stack.enter_context(_linked(runtime, collector, timeouts))
        stack.enter_context(_guarding_kept_models(runtime))  # A frozen heap cannot be searched.
        stack.enter_context(_frozen_heap())
        if group_restart.is_possible():
            stack.callback(nccl_environment.prepare_environment())
            stack.enter_context(nccl.shutdowns_only_if(lambda: _may_shut_down(runtime)))
        stack.callback(runtime.gate.reset)
        if runtime.identity.local_rank == 0 and not gloo.waits_are_shown():
            warn_once("gloo", gloo.UNSEEN)
        stack.callback(gloo.close_cut_connections)
        stack.callback(group_restart.release_groups)
        stack.callback(gc.collect)
        os.environ.setdefault("LOCAL_RANK", str(runtime.identity.local_rank))
        master_port = os.environ.get("MASTER_PORT", "")
        if master_port.isdecimal() and descriptors.listens_on(int(master_port)):
            runtime.reports.declare(hosts_store=True)
        try:
            yield
        finally:
            if (group := groups.default_group()) is not None:
                _left_by_last_call.add(group)
            for callback in list(runtime.after_call):
                callback()


def _require_no_group() -> None:
    group = groups.default_group()
    if group is not None and group in _left_by_last_call:
        group_restart.forget_groups()
    elif group is not None:
        raise ValueError(
            "a process group exists already; call init_process_group inside the wrapped function"
        )


@contextmanager
def _linked(runtime: Runtime, collector: Address | None, timeouts: Timeouts) -> Iterator[None]:
    outlives_call = runtime.link is not None or identity.Ticket.find() is not None
    if not runtime.connect(collector=collector) or runtime.link is None:
        raise RuntimeError("a Wrapper must be called by the rank itself, not by its child process")
    usual, runtime.pulse_seconds = runtime.pulse_seconds, timeouts.heartbeat_interval
    runtime.needs_collector, code = True, 1
    try:
        _await_collector(runtime.link, timeouts.barrier)
        yield
        code = 0
    except SystemExit as leaving:
        code = int(leaving.code not in (None, 0))
        raise
    finally:
        runtime.pulse_seconds, runtime.needs_collector = usual, False
        if not outlives_call:
            runtime.disconnect(code)


def _await_collector(link: Link, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while link.welcome is None:
        if link.hopeless or time.monotonic() > deadline:
            raise RestartError(f"Wrapper needs a collector: {link.problem}")
        time.sleep(0.005)


@contextmanager
def _guarding_kept_models(runtime: Runtime) -> Iterator[None]:
    """Keeps an aborted collective's garbage out of a model that outlives the function, on a GPU.

    Each of its updates waits at the gate. A model that is made anew for each run may run ahead.
    """
    if torch.accelerator.current_accelerator() is None:
        yield
        return
    # The keys are ids, since == on tensors compares their elements.
    kept = weakref.WeakValueDictionary(
        {id(each): each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter)}
    )
    first_run: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
    gate = runtime.gate

    def before_update(optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer in gate.resumed or not device.initialized():
            return
        samples = [each for group in optimizer.param_groups for each in group["params"][:1]]
        generation = runtime.progress.generation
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
            gate.wait_for_collectives()

    with register_optimizer_step_pre_hook(before_update):
        yield


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """A garbage collection takes 0.2 s with torch loaded, but it skips frozen objects."""
    import_what_optimizers_will()
    hook, froze_first = sys.excepthook, gc.get_freeze_count() == 0
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        sys.excepthook = hook
        if froze_first:
            gc.unfreeze()


def _may_shut_down(runtime: Runtime) -> bool:
    """False in `finally: destroy_process_group()` on a rank that has raised and not yet said so."""
    if runtime.interrupt.aborting or sys.exc_info()[1] is not None:
        return False
    runtime.gate.wait()
    return True


# Between two runs, so that nothing of one gets into the next.


def clear_torch(reports: Reports) -> None:
    """The main thread calls this after an abort."""
    try:
        abort_communicators()  # Again, for a group that was still being created.
    except Exception as error:
        fail_abort(reports, error)
    group_restart.forget_groups()
    nccl.finish_shutdowns()


def collect_garbage() -> None:
    """The next run needs the memory, the threads and the sockets of the last."""
    gc.collect()
    group_restart.detach_surviving_wrappers()
    group_restart.release_groups()
    if gpu := device.initialized():
        with suppress(RuntimeError):  # A sticky error is for the health check to report.
            gpu.empty_cache()  # NCCL allocates outside torch's cache.


class HeapTrimmer:
    """glibc keeps tensors of up to 32 MiB in its heap. What survives a run is scattered all over
    that, and the next run's tensors do not fit all the gaps, so each restart adds some pages.
    """

    def __init__(self) -> None:
        self._first: int | None = None

    def after_run(self) -> None:
        """Gives free pages back once the process has grown. The next step pays for that."""
        resident = psutil.Process().memory_info().rss
        self._first = self._first or resident
        if resident > max(_MOST_GROWTH * self._first, _SMALL_PROCESS_BYTES):
            with suppress(AttributeError):  # Other C libraries lack it.
                ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def drop_frames(error: BaseException | None) -> None:
    """Even a cleared frame holds its closure. An error that this one interrupted has frames too."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__


def release_graphs() -> None:
    if _compiles_graphs():
        torch.compiler.reset()
    gc.collect()


def renumber(placement: Placement, before: Placement | None) -> None:
    spare = placement.active_rank is None
    os.environ["RANK"] = str(placement.rank if spare else placement.active_rank)
    os.environ["WORLD_SIZE"] = str(placement.world_size if spare else placement.active_world_size)
    identity.claim_rank()
    # Compiled code may have the rank and size built in, and a CUDA graph the old communicator.
    if before and (_compiles_graphs() or _rank_and_size(before) != _rank_and_size(placement)):
        torch.compiler.reset()


def _compiles_graphs() -> bool:
    return may_have_cuda_graphs() and bool(device.initialized())


def _rank_and_size(placement: Placement) -> tuple[int | None, int]:
    return placement.active_rank, placement.active_world_size


def check_hardware(reports: Reports) -> None:
    results = check_all()
    for result in results:
        reports.health(result)
    if broken := next((r for r in results if r.status == "fail" and r.broken), None):
        raise HealthCheckError(f"the {broken.check} check failed: {broken.detail}")


def fail_abort(reports: Reports, error: Exception) -> NoReturn:
    """Ends this rank. If its hardware is broken, that is named as the cause instead."""
    check_hardware(reports)
    reports.health(Health("abort", "fail", summarize(error), "process"))
    raise HealthCheckError(f"the abort failed: {summarize(error)}") from error
