"""What the launcher was asked to do, checked and with its defaults filled in."""

import argparse
import os
import re
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from signal import Signals

from torch.distributed.elastic.utils import macros
from torch.distributed.launcher.api import LaunchConfig
from torch.distributed.run import config_from_args, determine_local_world_size

from nvres.launch.worker.program import Kind, Program
from nvres.log import log
from nvres.wire import discovery, limits
from nvres.wire.address import Address

_TORCHRUN_PORT = 29500
_LOCAL_RANK_SPELLINGS = ("--local-rank", "--local_rank")


@dataclass(frozen=True)
class Options:
    elastic: LaunchConfig
    program: Program
    preload: tuple[str, ...] | None
    """None for cold starts."""
    stopping: tuple[Signals, ...]
    shutdown_timeout: float
    hang_timeout: float | None
    node_timeout: float
    collector: Address | None
    """From NVRES_COLLECTOR."""

    @classmethod
    def of(cls, given: argparse.Namespace) -> "Options":
        """Raises what torchrun's own checks do: ValueError, AssertionError and the like."""
        _check_counts(given)
        _choose_rendezvous(given)
        _limit_threads(given)
        elastic = config_from_args(given)[0]
        elastic.run_id = elastic.run_id or str(uuid.uuid4().int)
        if elastic.max_nodes * elastic.nproc_per_node > limits.RANKS:
            raise ValueError(f"nvres runs at most {limits.RANKS} ranks; lower --nnodes")
        program = _program(given)
        warm = not given.no_warm_start and program.kind != "executable"
        preload = tuple(name.strip() for name in given.preload.split(",") if name.strip())
        if (grace := given.shutdown_timeout) is None:
            grace = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30"))
        return cls(
            elastic=elastic,
            program=program,
            preload=preload if warm and program.python == sys.executable else None,
            stopping=tuple(_signal(name) for name in given.signals_to_handle.split(",")),
            shutdown_timeout=max(0, grace),
            hang_timeout=given.hang_timeout,
            node_timeout=given.node_timeout,
            collector=discovery.chosen(),
        )


def script_arguments(given: argparse.Namespace) -> list[str]:
    """With torchelastic's macro standing for the local rank."""
    if not (flag := given.pass_local_rank):
        return list(given.training_script_args)
    with suppress(OSError):
        source = Path(given.training_script).read_text(errors="replace")
        if len(known := [name for name in _LOCAL_RANK_SPELLINGS if name in source]) == 1:
            flag = known[0]
    return [f"{flag}={macros.local_rank}", *given.training_script_args]


def _check_counts(given: argparse.Namespace) -> None:
    bounds = re.fullmatch(r"\s*(\d+)(?::(\d+))?\s*", given.nnodes)
    if not bounds or not 0 < int(bounds[1]) <= int(bounds[2] or bounds[1]):
        raise ValueError(f"--nnodes {given.nnodes} is not N or MIN:MAX, with 0 < MIN <= MAX")
    if given.max_restarts < 0 or given.monitor_interval <= 0:
        raise ValueError("--max-restarts must be 0 or more, and --monitor-interval above 0")


def _choose_rendezvous(given: argparse.Namespace) -> None:
    unplaced = given.rdzv_backend == "static" and not given.rdzv_endpoint
    alone = unplaced and given.master_port is None and given.nnodes.split(":")[-1] == "1"
    if given.standalone or alone:
        given.rdzv_backend, given.rdzv_endpoint = "c10d", "localhost:0"
        given.rdzv_id = str(uuid.uuid4())
    if given.master_port is None:
        given.master_port = _TORCHRUN_PORT
    if given.rdzv_backend in ("etcd", "etcd-v2") and not find_spec("etcd"):
        raise ValueError(f"--rdzv-backend {given.rdzv_backend} needs `pip install python-etcd`")


def _limit_threads(given: argparse.Namespace) -> None:
    """As torchrun does, without its banner."""
    workers = determine_local_world_size(given.nproc_per_node)
    if not 1 <= workers <= limits.WORKERS_PER_NODE:
        raise ValueError(f"--nproc-per-node must be from 1 to {limits.WORKERS_PER_NODE}")
    given.nproc_per_node = str(workers)
    if workers > 1 and "OMP_NUM_THREADS" not in os.environ:
        log.info("setting OMP_NUM_THREADS=1 for each worker")
        os.environ["OMP_NUM_THREADS"] = "1"


def _program(given: argparse.Namespace) -> Program:
    kind: Kind = "executable" if given.no_python else "module" if given.module else "script"
    target, arguments = given.training_script, tuple(script_arguments(given))
    if given.run_path:
        return Program("script", target, arguments, not given.no_watch)
    python = os.environ.get("PYTHON_EXEC", sys.executable)
    if kind != "executable" and python != sys.executable and not _has_nvres(python):
        log.warning("PYTHON_EXEC=%s cannot import nvres, so workers are not timed", python)
        module = ("-m",) if kind == "module" else ()
        return Program("executable", python, ("-u", *module, target, *arguments))
    return Program(kind, target, arguments, not given.no_watch, python)


def _has_nvres(python: str) -> bool:
    probe = [python, "-c", "import nvres.launch.worker.program"]
    return subprocess.run(probe, capture_output=True, stdin=subprocess.DEVNULL).returncode == 0


def _signal(name: str) -> Signals:
    number = Signals.__members__.get(name.strip())
    if number is None or number in (Signals.SIGKILL, Signals.SIGSTOP, Signals.SIGCHLD):
        raise ValueError(f"--signals-to-handle cannot take {name!r}; name signals like SIGUSR1")
    return number
