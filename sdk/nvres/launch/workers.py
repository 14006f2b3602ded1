"""This node's workers as torchrun would start them: environment, log files and last errors."""

import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template
from typing import Any

import msgspec
from torch.distributed.elastic.multiprocessing.tail_log import TailLog
from torch.distributed.elastic.utils import macros
from torch.distributed.launcher.api import LaunchConfig

from nvres.agent.supervisor import LauncherEvent, LauncherFailed
from nvres.launch import error_file
from nvres.launch.fork_server import ForkRequest, ForkServer, open_log
from nvres.launch.options import Options
from nvres.launch.rendezvous import endpoint_host, is_local_name
from nvres.link.output import DELIVERY_SECONDS, Capture, Label, warn_no_capture
from nvres.link.step_numbers import SharedStepNumbers
from nvres.log import log
from nvres.rank.identity import CHECKPOINT_VARIABLE, Ticket
from nvres.torch_private import nccl
from nvres.torch_private.startup import cpus_near_gpu
from nvres.wire import limits
from nvres.wire.nodes import Exited, NodeHello, Worker


@dataclass(frozen=True)
class _RunningWorker:
    rank: int
    error_file: str
    step_numbers: SharedStepNumbers


class WorkerGroup:
    """Starts the workers that the agent asks for, and returns the events that it needs to know."""

    def __init__(
        self, options: Options, server: ForkServer, hello: NodeHello, common: dict[str, str]
    ) -> None:
        """`common` is the part of the environment that all workers share."""
        self.running: dict[int, _RunningWorker] = {}
        self._options, self._server, self._hello, self._common = options, server, hello, common
        self._logs: tuple[int, _LogFiles] | None = None
        """With the restart count that they are for."""
        self._closing: list[threading.Thread] = []
        self._captures: dict[int, Capture] = {}
        """By incarnation. The agent finds their rings among this process's descriptors."""
        self._ended: deque[Capture] = deque()
        self._has_copier_run = False

    def start(self, worker: Worker) -> list[LauncherEvent]:
        log.info("starting rank %d of %d", worker.rank, worker.world_size)
        try:
            request = self._fork_request(worker)
        except OSError as error:
            failure = LauncherFailed(f"nvres-run cannot start workers: {error}")
            return [failure, Exited(worker.incarnation)]
        captured = self._capture(worker, request) if self._options.logs else ()
        self._server.send(replace(request, captured=captured))
        for descriptor in captured:
            os.close(descriptor)
        return []

    def events(self) -> list[LauncherEvent]:
        """What has happened since the last call."""
        events = self._server.events()
        for capture in (*self._captures.values(), *self._ended):
            capture.tend()
        if not self._server.is_alive:
            reported = {event.incarnation for event in events if isinstance(event, Exited)}
            events += [Exited(incarnation) for incarnation in self.running.keys() - reported]
        return [self._explain(event) if isinstance(event, Exited) else event for event in events]

    def close(self) -> None:
        self._close_logs()
        for thread in self._closing:
            thread.join()

    def _explain(self, exited: Exited) -> Exited:
        worker = self.running.pop(exited.incarnation)
        log.info("rank %d exited with %s", worker.rank, exited.code)
        if capture := self._captures.pop(exited.incarnation, None):
            self._ended.append(capture)
            if len(self._ended) > limits.ENDED_OUTPUTS * self._options.elastic.nproc_per_node:
                self._ended.popleft().release()
        return msgspec.structs.replace(
            error_file.read(worker.error_file),
            incarnation=exited.incarnation,
            code=exited.code,
            steps=worker.step_numbers.close(),
        )

    def _fork_request(self, worker: Worker) -> ForkRequest:
        hello, program, local = self._hello, self._options.program, worker.local_rank
        logs, cpus, numbers = self._logs_of(worker), self._cpus(local), SharedStepNumbers.create()
        ticket = Ticket(
            hello.job.key, hello.node, worker.incarnation, worker.generation, numbers.path
        )
        variables = logs.environments[local] | worker_environment(self._options, worker)
        errors = variables.get(error_file.VARIABLE, "")
        error_file.set_aside(errors)
        self.running[worker.incarnation] = _RunningWorker(worker.rank, errors, numbers)
        arguments = macros.substitute(list(program.arguments), str(_local_rank_of(worker)))
        return ForkRequest(
            incarnation=worker.incarnation,
            program=replace(program, arguments=tuple(arguments)),
            environment=variables | ticket.environment(),
            stdout=logs.files.stdouts[local],
            stderr=logs.files.stderrs[local],
            cpus=cpus,
        )

    def _capture(self, worker: Worker, request: ForkRequest) -> tuple[int, ...]:
        """Returns the descriptors for the worker, or none if it is to do without a copier."""
        try:
            with ExitStack() as opened:
                destinations = []
                for ours, path in enumerate((request.stdout, request.stderr), 1):
                    destinations.append(open_log(path) if path else os.dup(ours))
                    opened.callback(os.close, destinations[-1])
                label = Label(time.time(), worker.rank, worker.incarnation)
                capture = Capture(destinations, label)
            if not self._has_copier_run:  # Once only, or each restart would wait for it.
                capture.await_start()
        except OSError as error:
            warn_no_capture(error)
            return ()
        self._captures[worker.incarnation], self._has_copier_run = capture, True
        return capture.descriptors

    def _logs_of(self, worker: Worker) -> "_LogFiles":
        if self._logs is None or self._logs[0] != worker.restart_count:
            self._close_logs()
            first_rank = max(0, worker.rank - worker.local_rank)
            environments = {}
            for local in range(self._options.elastic.nproc_per_node):
                sibling = msgspec.structs.replace(worker, local_rank=local, rank=first_rank + local)
                environments[local] = self._common | worker_environment(self._options, sibling)
            self._logs = worker.restart_count, _LogFiles(self._options.elastic, environments)
        return self._logs[1]

    def _close_logs(self) -> None:
        self._closing = [thread for thread in self._closing if thread.is_alive()]
        if self._logs:
            self._closing.append(self._logs[1].close(after=list(self._ended)))
            self._logs = None

    def _cpus(self, local_rank: int) -> frozenset[int] | None:
        numa = getattr(self._options.elastic, "numa_options", None)
        try:
            return cpus_near_gpu(local_rank, numa) if numa else None
        except Exception as error:
            if not getattr(numa, "should_fall_back_if_binding_fails", False):
                raise OSError(f"--numa-binding failed: {error}") from error
            log.info("no NUMA binding for local rank %d: %s", local_rank, error)
            return None


class _LogFiles:
    """--redirects and --tee for one launch of a node's workers, and for their replacements."""

    def __init__(self, config: LaunchConfig, environments: dict[int, dict[str, str]]) -> None:
        """`environments` are by local rank. The log specs add to them."""
        assert config.logs_specs is not None
        self.environments = environments
        self.files = files = config.logs_specs.reify(environments)
        self._role = config.role
        self._prefixes = _prefixes(config, environments)
        self._open = ExitStack()
        for stream, tee in (("stdout", files.tee_stdouts), ("stderr", files.tee_stderrs)):
            self._follow(tee, getattr(sys, stream))
            if wanted := getattr(config, f"duplicate_{stream}_filters", None):
                self._duplicate(tee, getattr(files, f"filtered_{stream}"), wanted)

    def close(self, after: Sequence[Capture]) -> threading.Thread:
        """Returns the thread that copies the last lines, so that no restart waits for it."""

        def finish() -> None:
            deadline = time.monotonic() + DELIVERY_SECONDS
            for capture in after:
                if capture.copier.returncode is None:
                    capture.ring.await_copier(deadline)
            self._open.close()

        (closing := threading.Thread(target=finish, name="nvres-logs")).start()
        return closing

    def _duplicate(self, files: dict[int, str], path: str, wanted: Sequence[str]) -> None:
        copy = self._open.enter_context(Path(path).open("w", 1, errors="replace"))  # noqa: SIM115
        self._follow(files, copy, log_line_filter=lambda line: any(w in line for w in wanted))

    def _follow(self, files: dict[int, str], destination: Any, **more: Any) -> None:
        tail = TailLog(self._role, files, destination, self._prefixes, **more)
        self._open.callback(tail.start().stop)


def _prefixes(
    config: LaunchConfig, environments: Mapping[int, Mapping[str, str]]
) -> dict[int, str] | None:
    if not config.log_line_prefix_template:
        return None
    template = Template(config.log_line_prefix_template)
    of_node = {"role_name": config.role, "hostname": socket.gethostname()}
    return {
        local: template.safe_substitute(of_node, rank=env["RANK"], local_rank=local)
        for local, env in environments.items()
    }


def node_environment(options: Options) -> dict[str, str]:
    """torchrun's variables that all workers share, and those that let nvres follow NCCL."""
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


def worker_environment(options: Options, worker: Worker) -> dict[str, str]:
    variables = {
        "RANK": worker.rank,
        "ROLE_RANK": worker.role_rank,
        "LOCAL_RANK": _local_rank_of(worker),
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


def _local_rank_of(worker: Worker) -> int:
    """The local rank that the worker's program sees."""
    if not worker.slots:
        return worker.local_rank
    return sum(slot < worker.local_rank for slot in worker.slots)


def check_devices(options: Options) -> None:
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
