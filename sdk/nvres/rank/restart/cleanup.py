"""What is cleared and checked between two runs, so that nothing of one gets into the next."""

import gc
import os
import traceback
from contextlib import suppress
from typing import NoReturn

import torch

from nvres import device
from nvres.health.checks import check_all
from nvres.rank import identity
from nvres.rank.errors import HealthCheckError
from nvres.rank.faults import summarize
from nvres.rank.reports import Reports
from nvres.rank.restart.aborter import abort_communicators
from nvres.torch_private import group_restart, nccl
from nvres.torch_private.dynamo import may_have_cuda_graphs
from nvres.wire.restarts import Placement
from nvres.wire.telemetry import Health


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
