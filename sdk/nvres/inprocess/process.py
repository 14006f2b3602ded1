"""What a Wrapper changes about its process while it is called, and changes back."""

import gc
import os
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from nvres import descriptors, device
from nvres.generators import Generators, States
from nvres.inprocess import checks
from nvres.inprocess.abort import abort_communicators
from nvres.inprocess.exception import RestartError
from nvres.inprocess.gate import GATE
from nvres.inprocess.kept_models import guarding_kept_models
from nvres.inprocess.leaving import NeedsNewProcess
from nvres.inprocess.observers import AFTER_CALL, BEFORE_RERUN
from nvres.link.connection import Link
from nvres.log import warn_once
from nvres.rank import identity
from nvres.rank.runtime import get_runtime
from nvres.torch_private import gloo, group_restart, groups, nccl, nccl_environment
from nvres.torch_private.dynamo import may_have_cuda_graphs
from nvres.torch_private.startup import import_what_optimizers_will
from nvres.wire.address import Address
from nvres.wire.restarts import Placement, Timeouts

_left_by_last_call: "weakref.WeakSet[object]" = weakref.WeakSet()
_in_call = False
_random_start: States = {}


@contextmanager
def prepared_process(collector: Address | None, timeouts: Timeouts) -> Iterator[None]:
    global _in_call
    if _in_call:
        raise RuntimeError("a Wrapper cannot be called from within a wrapped function")
    _require_no_group()
    runtime = get_runtime()
    runtime.identity = runtime.identity or identity.identify(last_resort=identity.may_stand_alone())
    if runtime.identity is None:
        raise ValueError(
            "Wrapper runs before any process group, so in a multiprocessing child it needs "
            "RANK and WORLD_SIZE; set them in os.environ before calling it"
        )
    with ExitStack() as stack:
        stack.enter_context(runtime.interrupt.installed())
        stack.enter_context(_linked(collector, timeouts))
        stack.enter_context(guarding_kept_models())
        stack.enter_context(_frozen_heap())
        stack.enter_context(_noting_random_start())
        if group_restart.is_possible():
            stack.callback(nccl_environment.prepare_environment())
            stack.enter_context(nccl.shutdowns_only_if(_all_is_well))
        stack.callback(GATE.reset)
        if runtime.identity.local_rank == 0 and not gloo.waits_are_shown():
            warn_once("gloo", gloo.UNSEEN)
        stack.callback(gloo.let_go)
        stack.callback(group_restart.release_groups)
        stack.callback(gc.collect)
        os.environ.setdefault("LOCAL_RANK", str(runtime.identity.local_rank))
        master_port = os.environ.get("MASTER_PORT", "")
        if master_port.isdecimal() and descriptors.listens_on(int(master_port)):
            runtime.reports.declare(hosts_store=True)
        _in_call = True
        try:
            yield
        finally:
            _in_call = False
            if (group := groups.default_group()) is not None:
                _left_by_last_call.add(group)
            for callback in list(AFTER_CALL):
                callback()


def take_place(placement: Placement, before: Placement | None) -> None:
    spare = placement.active_rank is None
    os.environ["RANK"] = str(placement.rank if spare else placement.active_rank)
    os.environ["WORLD_SIZE"] = str(placement.world_size if spare else placement.active_world_size)
    identity.claim_rank()
    get_runtime().renumber(placement)
    # Compiled code may have the rank and size built in, and a CUDA graph the old communicator.
    if before and (_compiles_graphs() or _as_seen(before) != _as_seen(placement)):
        torch.compiler.reset()


def release_graphs() -> None:
    if _compiles_graphs():
        torch.compiler.reset()
    gc.collect()


def _compiles_graphs() -> bool:
    return may_have_cuda_graphs() and bool(device.initialized())


def _all_is_well() -> bool:
    """False in `finally: destroy_process_group()` on a rank that has raised and not yet said so."""
    if get_runtime().interrupt.aborting or sys.exc_info()[1] is not None:
        return False
    GATE.wait()
    return True


def _as_seen(placement: Placement) -> tuple[int | None, int]:
    return placement.active_rank, placement.active_world_size


def clear_torch() -> None:
    """After an abort, on the main thread."""
    try:
        abort_communicators()  # Again, for a group that was still being created.
    except Exception as error:
        checks.fail_process("abort", error)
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


def declare_how_it_restarts() -> None:
    get_runtime().reports.declare(needs_new_process=not groups.IN_PLACE.is_on)


def leave_unless_cleared() -> None:
    """What torch may still remember of the last run must not get into the next."""
    declare_how_it_restarts()
    if not groups.IN_PLACE.is_on:
        raise NeedsNewProcess


def keep_random_start() -> None:
    """Have each rerun begin with the random state of the first, and so build the same things."""
    if _restore_random_start not in BEFORE_RERUN:
        BEFORE_RERUN.append(_restore_random_start)


def _restore_random_start() -> None:
    generators = Generators()
    generators.rewind_gpu()  # It may have come into use only inside the function.
    generators.restore(_random_start)


@contextmanager
def _noting_random_start() -> Iterator[None]:
    _random_start.update(Generators().states())
    try:
        yield
    finally:
        _random_start.clear()
        with suppress(ValueError):
            BEFORE_RERUN.remove(_restore_random_start)


def _require_no_group() -> None:
    group = groups.default_group()
    if group is not None and group in _left_by_last_call:
        group_restart.forget_groups()
    elif group is not None:
        raise ValueError(
            "a process group exists already; call init_process_group inside the wrapped function"
        )


@contextmanager
def _linked(collector: Address | None, timeouts: Timeouts) -> Iterator[None]:
    runtime = get_runtime()
    borrowed = runtime.link is not None or identity.Ticket.find() is not None
    if not runtime.connect(collector=collector) or runtime.link is None:
        raise RuntimeError("a Wrapper must be called by the rank itself, not by its child process")
    usual, runtime.pulse_seconds = runtime.pulse_seconds, timeouts.heartbeat_interval
    runtime.is_needed, code = True, 1
    try:
        _await_collector(runtime.link, timeouts.barrier)
        yield
        code = 0
    except SystemExit as leaving:
        code = int(leaving.code not in (None, 0))
        raise
    finally:
        runtime.pulse_seconds, runtime.is_needed = usual, False
        if not borrowed:
            runtime.disconnect(code)


def _await_collector(link: Link, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while link.welcome is None:
        if link.hopeless or time.monotonic() > deadline:
            raise RestartError(f"Wrapper needs a collector: {link.problem}")
        time.sleep(0.005)


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """A collection takes 0.2 s with torch loaded, and next to nothing once that is frozen."""
    import_what_optimizers_will()
    hook, ours = sys.excepthook, gc.get_freeze_count() == 0
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        sys.excepthook = hook
        if ours:
            gc.unfreeze()
