"""Works out which rank of which job this process is, from its environment or process group."""

import hashlib
import multiprocessing
import os
import secrets
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from nvres.link.exec_socket import ExecSettings
from nvres.torch_private import groups
from nvres.wire import limits
from nvres.wire.address import Address
from nvres.wire.errors import UsageError
from nvres.wire.restarts import Starter
from nvres.wire.session import JobRef
from nvres.wire.text import clip

_OWNER = "NVRES_RANK_OWNER"
TICKET_VARIABLE = "NVRES_WORKER"
CHECKPOINT_VARIABLE = "NVRES_LAST_CHECKPOINT"


@dataclass(frozen=True)
class Ticket:
    """What `nvres-run` tells a worker, through the environment."""

    job_key: str
    node: str
    incarnation: int
    generation: int
    step_numbers: str = ""
    """The path of the shared memory in which the worker keeps its step numbers."""

    def environment(self) -> dict[str, str]:
        return {TICKET_VARIABLE: "/".join(map(str, astuple(self)))}

    @classmethod
    def find(cls) -> "Ticket | None":
        if not (text := os.environ.get(TICKET_VARIABLE)):
            return None
        job_key, node, incarnation, generation, *path = text.split("/")
        return cls(job_key, node, int(incarnation), int(generation), "/".join(path))


@dataclass(frozen=True)
class Identity:
    job_key: str
    rank: int
    world_size: int
    local_rank: int
    master: str
    """Rank 0's host, as other hosts reach it."""
    single_node: bool
    starter: Starter | None = None


@dataclass(frozen=True)
class Joining:
    """The arguments with which the script has begun to create its default process group."""

    rank: int
    world_size: int
    master: tuple[str, str] | None = None
    """The host and the port of a `tcp://` address."""
    ray: Starter | None = None


def is_disabled() -> bool:
    return _is_set("NVRES_DISABLE")


def _is_set(switch: str) -> bool:
    return os.environ.get(switch, "").lower() not in ("", "0", "false", "no")


def claim_rank(joining: Joining | None = None) -> None:
    """Mark the environment, so that no child takes its inherited RANK for its own."""
    if not _inherits_rank():
        rank = joining.rank if joining else os.environ.get("RANK", "")
        os.environ[_OWNER] = f"{os.getpid()}:{rank}"


def is_helper_process() -> bool:
    """Whether this is a DataLoader worker, or any other child of a rank."""
    data = sys.modules.get("torch.utils.data")
    in_loader = hasattr(data, "get_worker_info") and data and data.get_worker_info() is not None
    return bool(in_loader) or _inherits_rank()


def may_stand_alone() -> bool:
    """False in a multiprocessing child, where Slurm's variables describe the parent."""
    return multiprocessing.parent_process() is None


def identify(joining: Joining | None = None, *, last_resort: bool) -> Identity | None:
    """None if only a process group could tell, and there is none yet.

    With `last_resort`, Slurm's numbering is taken in that case, or else rank 0 of 1.
    """
    env = os.environ
    master, port = env.get("MASTER_ADDR"), env.get("MASTER_PORT")
    if joining:
        rank, size = joining.rank, joining.world_size
        master, port = joining.master or (master, port)
    elif "RANK" in env and "WORLD_SIZE" in env:
        rank, size = _numbers(env, "RANK", "WORLD_SIZE")
    elif (group := groups.default_group()) is not None:
        rank, size = group.rank(), group.size()
        if not master and (served := groups.default_store_address()):
            master, port = served[0], str(served[1])
    elif not last_resort:
        return None
    elif "SLURM_PROCID" in env and "SLURM_STEP_NUM_TASKS" in env:
        rank, size = _numbers(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    else:
        rank, size = 0, 1
    local_master = bool(master and Address(master, 0).is_loopback)
    siblings_only = not master and not may_stand_alone()
    one_node = env.get("LOCAL_WORLD_SIZE") == str(size) or _is_on_one_slurm_node(size, master)
    given_key, starter = _from_starter(joining)
    return Identity(
        job_key=given_key or _job_key(size, master, port, local_master),
        rank=rank,
        world_size=size,
        local_rank=_optional(env.get("LOCAL_RANK") or env.get("SLURM_LOCALID"), rank),
        master=master or socket.gethostname(),
        single_node=size == 1 or local_master or siblings_only or one_node,
        starter=starter,
    )


def _from_starter(joining: Joining | None) -> tuple[str, Starter | None]:
    """The job's key, if whoever started this rank has chosen one, and who that was."""
    if ticket := Ticket.find():
        return ticket.job_key, None
    if joining and joining.ray:
        return digest(joining.ray.id), joining.ray
    if (given := ExecSettings.find()) is None:
        return "", None
    starter = Starter("exec", given.id, str(given.attempt), given.max_restarts, given.hang_timeout)
    return given.job_key, starter


def job_ref(key: str, name: str | None, script: str, *, shares_logs: bool = False) -> JobRef:
    slurm_name = os.environ.get("SLURM_JOB_NAME")
    fallback = Path(script).stem if script and not script.startswith("-") else "python"
    name = name or os.environ.get("NVRES_JOB") or slurm_name or fallback
    given = ExecSettings.find()
    shares_logs = shares_logs or _is_set("NVRES_SHARE_LOGS") or bool(given and given.share_logs)
    return JobRef(key, clip(name, limits.NAME_CHARS), shares_logs=shares_logs)


def host_name() -> str:
    return clip(socket.gethostname(), limits.NAME_CHARS)


def node_id() -> str:
    """An id that is the same for processes that can signal each other and share a network."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("pid", "net")]
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return digest(*parts)


def new_incarnation() -> int:
    return secrets.randbits(52)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _job_key(size: int, master: str | None, port: str | None, local_master: bool) -> str:
    """A key that all ranks of a job work out alike, and that differs from any other job's."""
    env, host = os.environ, socket.gethostname()
    if size == 1:
        return digest(host, os.getpid())
    if master and port:
        run = env.get("TORCHELASTIC_RUN_ID")
        return digest(_slurm_scope(size, local_master), run, host if local_master else master, port)
    if (slurm := _slurm_job()) and may_stand_alone() and not _is_part_of_named_job(size):
        return digest(slurm, env.get("SLURM_STEP_ID"))
    if shared := env.get("NVRES_COLLECTOR"):
        return digest(shared, env.get("NVRES_JOB"), size, Path(sys.argv[0]).name)
    return digest(host, os.getppid())


def _slurm_job() -> str | None:
    """Each part of a heterogeneous job has an id of its own, and knows the first part's."""
    return os.environ.get("SLURM_JOB_ID_HET_GROUP_0") or os.environ.get("SLURM_JOB_ID")


def _slurm_scope(size: int, local_master: bool) -> object:
    """What tells apart two jobs under Slurm that name the same master.

    Slurm's job id serves only if that job holds all ranks, since several may make up one world.
    """
    if not (slurm := _slurm_job()):
        return None
    if _step_size() == size or (local_master and not may_stand_alone()):
        return slurm
    network = None
    if local_master:  # Containers on one host may each have their own localhost.
        with suppress(OSError):
            network = str(Path("/proc/self/ns/net").readlink())
    return os.environ.get("SLURM_CLUSTER_NAME"), network


def _step_size() -> int:
    """How many ranks srun started. 0 if that is unknown, as when its tasks are torchrun."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return 0
    return _optional(os.environ.get("SLURM_STEP_NUM_TASKS"), 0)


def _is_part_of_named_job(size: int) -> bool:
    """Whether srun started only some of the ranks, and the user says where all of them meet."""
    is_named = os.environ.get("NVRES_COLLECTOR") and os.environ.get("NVRES_JOB")
    return bool(is_named) and 0 < _step_size() < size


def _is_on_one_slurm_node(size: int, master: str | None) -> bool:
    if os.environ.get("SLURM_JOB_NUM_NODES") != "1" or "SLURM_HET_SIZE" in os.environ:
        return False
    return _step_size() == size if master else not _is_part_of_named_job(size)


def _inherits_rank() -> bool:
    pid, _, rank = os.environ.get(_OWNER, "").partition(":")
    return bool(rank) and pid != str(os.getpid())


def _numbers(env: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _optional(env[rank_name], -1), _optional(env[size_name], -1)
    if not 0 <= rank < size <= limits.RANKS:
        raise UsageError(
            f"{rank_name}={env[rank_name]!r} and {size_name}={env[size_name]!r} make no sense; "
            f"set them so that 0 <= rank < world size <= {limits.RANKS}"
        )
    return rank, size


def _optional(text: str | None, default: int) -> int:
    return int(text) if text and text.strip().isdecimal() else default
