"""The CPUs that torchrun's --numa-binding gives a worker."""

from typing import Any


def cpus_near_gpu(index: int, numa_options: Any) -> frozenset[int]:
    from torch.numa.binding import _get_logical_cpus_to_bind_to  # From torch 2.9, as is the flag.

    return frozenset(_get_logical_cpus_to_bind_to(gpu_index=index, numa_options=numa_options))
