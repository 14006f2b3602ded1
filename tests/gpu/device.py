"""For a rank's script: the device that the scenarios run on, a CUDA card or the stand-in."""

import functools
import os
from unittest.mock import Mock

import torch

from tests.gpu import ON_STAND_IN

if ON_STAND_IN:
    from tests.gpu import stand_in as gpu
    from tests.gpu.stand_in import work_for
    from tests.gpu.stand_in.collectives import BACKEND
    from tests.gpu.stand_in.tensors import NAME

    gpu.install()
else:
    gpu, BACKEND, NAME = torch.cuda, "nccl", "cuda"

    def work_for(seconds):
        torch.cuda._sleep(int(seconds * _cycles_per_second()))


Graph = gpu.CUDAGraph
__all__ = ["BACKEND", "Graph", "gpu", "hang", "own_device", "running_ahead", "work_for"]


def own_device(*, make_current=True):
    """Call it before the process group is made."""
    local_rank, count = int(os.environ["LOCAL_RANK"]), gpu.device_count()
    if int(os.environ["WORLD_SIZE"]) > count:
        # NCCL lets ranks share a card only if it takes them for different hosts.
        os.environ.update(
            NCCL_HOSTID=f"rank-{local_rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )
    device = torch.device(NAME, local_rank % count)
    if make_current:
        gpu.set_device(device.index)
        work_for(0)
    return device


def running_ahead(parallel):
    """On CUDA, DDP waits for the device in its first ten steps, only to log their times."""
    parallel.kept_logger, parallel.logger = parallel.logger, Mock()
    return parallel


def hang():
    """A kernel that outlasts any test."""
    work_for(3600)


@functools.cache
def _cycles_per_second():
    """The best of several short kernels, since other processes take turns on the card."""
    cycles, times = 1_000_000, []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(cycles)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return cycles / min(times)
