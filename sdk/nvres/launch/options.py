"""The command line: torchrun's own parser, the few flags that nvres adds, and their checks."""

import argparse
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from signal import Signals
from typing import NoReturn

from torch.distributed.argparse_util import check_env, env
from torch.distributed.elastic.utils import macros
from torch.distributed.launcher.api import LaunchConfig
from torch.distributed.run import config_from_args, determine_local_world_size, get_args_parser

from nvres.agent import signals
from nvres.launch import flags
from nvres.launch.program import Kind, Program
from nvres.link import job_urls
from nvres.link.exec_socket import ExecSettings
from nvres.log import log
from nvres.wire import alert_urls, discovery, limits
from nvres.wire.address import Address
from nvres.wire.errors import NvresError, UsageError

_TORCHRUN_PORT = 29500
_LOCAL_RANK_SPELLINGS = ("--local-rank", "--local_rank")


def parse(words: Sequence[str]) -> argparse.Namespace:
    try:
        parser = _parser()
    except ValueError as error:
        raise NvresError(f"a PET_ variable for a switch must be 0 or 1: {error}") from None
    under_exec = ExecSettings.find()
    given = _parse_up_to_script(parser, [*(under_exec.flags if under_exec else ()), *words])
    if given.pass_local_rank and given.no_python:
        parser.error("--pass-local-rank is for Python scripts; with --no-python, read LOCAL_RANK")
    if alert_urls.is_url(given.training_script):
        parser.error(alert_urls.ONE_TO_A_FLAG)
    try:
        given.notify = job_urls.accept(given.notify)
    except UsageError as error:
        parser.exit(2, f"nvres: {error}\n")
    return given


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = get_args_parser()
    parser.prog = "nvres-run"
    parser.usage = "%(prog)s [OPTIONS] training_script [ARGUMENTS]"
    parser.description = "torchrun, with monitoring and fast restarts."
    ours = parser.add_argument_group("added by nvres")
    flags.add_version(ours)
    add = partial(flags.add, ours)
    for name, meaning in flags.SWITCHES.items():
        add(name, action=check_env, help=meaning)
    for name, details in flags.OPTIONS.items():
        add(name, action=env, **details)
    flags.add_notify(parser, ours)
    add("pass-local-rank", action=_Spelling, help=flags.PASS_LOCAL_RANK)
    if "PET_MASTER_PORT" not in os.environ:
        parser.set_defaults(master_port=None)  # Older torch has 29500, where jobs would collide.
    # Older torch has neither of these.
    if parser.get_default("signals_to_handle") is None:
        names = ",".join(number.name for number in signals.STOPPING)
        add("signals-to-handle", action=env, default=names, help=flags.SIGNALS_TO_HANDLE)
    if "--shutdown-timeout" not in parser.format_help():
        add("shutdown-timeout", action=env, type=int, help=flags.SHUTDOWN_TIMEOUT)
    return parser


def _parse_up_to_script(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """argparse would also read the script's arguments, and refuse `--m` or swallow `--`."""

    def refuse(message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)

    complain, parser.error = parser.error, refuse  # type: ignore[method-assign]
    try:
        for end, word in enumerate(words, 1):
            if not word.startswith("-"):
                try:
                    given = parser.parse_args(words[:end])
                except argparse.ArgumentError:
                    continue  # That word was a flag's value, or there is an error to report.
                given.training_script_args = words[end:]
                return given
    finally:
        parser.error = complain  # type: ignore[method-assign]
    return parser.parse_args(words)


class _Spelling(argparse.Action):
    """A switch whose value is the argument for the script, spelled as the switch was."""

    def __init__(self, option_strings: Sequence[str], dest: str, help: str) -> None:
        default = "--local-rank" if int(os.environ.get(f"PET_{dest.upper()}", "0")) else None
        super().__init__(option_strings, dest, nargs=0, default=default, help=help)

    def __call__(
        self, parser: object, given: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        setattr(given, self.dest, "--local_rank" if "_" in (flag or "") else "--local-rank")


@dataclass(frozen=True)
class Options:
    """What the launcher was asked to do, checked and with its defaults filled in."""

    elastic: LaunchConfig
    program: Program
    preload: tuple[str, ...] | None
    """Modules to import besides torch. None if each worker is to be a new interpreter."""
    stopping: tuple[Signals, ...]
    shutdown_timeout: float
    hang_timeout: float | None
    node_timeout: float
    collector: Address | None
    """From NVRES_COLLECTOR."""
    evict_stragglers: bool = False
    logs: bool = True
    share_logs: bool = False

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
            evict_stragglers=bool(given.evict_stragglers),
            logs=not given.no_logs,
            share_logs=bool(given.share_logs),
        )


def script_arguments(given: argparse.Namespace) -> list[str]:
    """torchelastic's macro stands for the local rank in them."""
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
    """Sets OMP_NUM_THREADS as torchrun does, without its banner."""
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
    watch, keep_progress = not given.no_watch, given.keep_progress
    if given.run_path:
        return Program("script", target, arguments, watch, keep_progress)
    python = os.environ.get("PYTHON_EXEC", sys.executable)
    if kind != "executable" and python != sys.executable and not _has_nvres(python):
        log.warning("PYTHON_EXEC=%s cannot import nvres, so workers are not timed", python)
        module = ("-m",) if kind == "module" else ()
        return Program("executable", python, ("-u", *module, target, *arguments))
    return Program(kind, target, arguments, watch, keep_progress, python)


def _has_nvres(python: str) -> bool:
    probe = [python, "-c", "import nvres.launch.program"]
    return subprocess.run(probe, capture_output=True, stdin=subprocess.DEVNULL).returncode == 0


def _signal(name: str) -> Signals:
    number = Signals.__members__.get(name.strip())
    if number is None or number in (Signals.SIGKILL, Signals.SIGSTOP, Signals.SIGCHLD):
        raise ValueError(f"--signals-to-handle cannot take {name!r}; name signals like SIGUSR1")
    return number
