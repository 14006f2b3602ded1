"""The variables that torchrun gives its workers, and those that let nvres follow NCCL."""

import os

from nvres.launch.options import Options
from nvres.launch.rendezvous import endpoint_host, is_local_name
from nvres.rank.identity import CHECKPOINT_VARIABLE
from nvres.torch_private import nccl
from nvres.wire.nodes import Worker


def of_node(options: Options) -> dict[str, str]:
    """The same for all workers on this node, and known before the rendezvous."""
    config = options.elastic
    threads = os.environ.get("OMP_NUM_THREADS")
    return ({"OMP_NUM_THREADS": threads} if threads else {}) | {
        "ROLE_NAME": config.role,
        "LOCAL_WORLD_SIZE": str(config.nproc_per_node),
        "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
        "TORCHELASTIC_RUN_ID": config.run_id,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(number.name for number in options.stopping),
        # Rank 0 hosts a new store for each launch, which so holds no stale keys.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        **nccl.missing_variables(),
    }


def of_worker(options: Options, worker: Worker) -> dict[str, str]:
    variables = {
        "RANK": worker.rank,
        "ROLE_RANK": worker.role_rank,
        "LOCAL_RANK": local_rank_of(worker),
        "GROUP_RANK": worker.group_rank,
        "WORLD_SIZE": worker.world_size,
        "ROLE_WORLD_SIZE": worker.role_world_size,
        "GROUP_WORLD_SIZE": worker.group_world_size,
        "MASTER_ADDR": _master_address(options, worker),
        "MASTER_PORT": worker.master_port,
        "TORCHELASTIC_RESTART_COUNT": worker.restart_count,
    }
    if worker.checkpoint:
        variables[CHECKPOINT_VARIABLE] = worker.checkpoint
    if worker.slots:
        # Scripts count on consecutive local ranks, so the GPUs that are left out are hidden.
        variables["LOCAL_WORLD_SIZE"] = len(worker.slots)
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(_device, worker.slots))
    if _is_virtual(options):
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": _device(worker.local_rank)}
    return {name: str(value) for name, value in variables.items()}


def local_rank_of(worker: Worker) -> int:
    """The local rank that the worker's program sees."""
    if not worker.slots:
        return worker.local_rank
    return sum(slot < worker.local_rank for slot in worker.slots)


def check(options: Options) -> None:
    if _is_virtual(options) and not _device(options.elastic.nproc_per_node - 1):
        raise ValueError("CUDA_VISIBLE_DEVICES has fewer GPUs than --nproc-per-node")


def _master_address(options: Options, worker: Worker) -> str:
    """The first node of a static job may call itself localhost. The others know its name."""
    if is_local_name(worker.master_addr) and options.elastic.rdzv_backend == "static":
        return endpoint_host(options.elastic)
    return worker.master_addr


def _is_virtual(options: Options) -> bool:
    return getattr(options.elastic, "virtual_local_rank", False)


def _device(slot: int) -> str:
    """The GPU of a local rank, as CUDA_VISIBLE_DEVICES names it. Empty if there is none."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return str(slot)
    return "".join(visible.split(",")[slot : slot + 1]).strip()
