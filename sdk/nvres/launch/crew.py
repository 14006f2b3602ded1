"""This node's workers: it makes the processes match the list in an order."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from signal import Signals

import msgspec
from torch.distributed.elastic.utils import macros

from nvres.launch import environment
from nvres.launch.keeper import Keeper
from nvres.launch.keeper.messages import End, Ended, Start
from nvres.launch.logs import Attempt
from nvres.launch.options import Options
from nvres.launch.worker import last_words
from nvres.log import log
from nvres.rank.identity import Ticket
from nvres.rank.step_numbers import SharedStepNumbers
from nvres.torch_private.startup import cpus_near_gpu
from nvres.wire import limits
from nvres.wire.nodes import Exited, NodeHello, Worker
from nvres.wire.text import clip


class Crew:
    def __init__(
        self, options: Options, keeper: Keeper, hello: NodeHello, common: dict[str, str]
    ) -> None:
        """`common` is the part of the environment that all workers share."""
        self.running: dict[int, Worker] = {}
        self.exited: dict[int, Exited] = {}
        self._options, self._keeper, self._hello, self._common = options, keeper, hello, common
        self._ending: set[int] = set()
        self._error_files: dict[int, str] = {}
        self._step_numbers: dict[int, SharedStepNumbers] = {}
        self._attempt: tuple[int, Attempt] | None = None
        self._closing: list[threading.Thread] = []

    def start(self, workers: Iterable[Worker]) -> None:
        """Each incarnation is started at most once."""
        taken = {worker.local_rank for worker in self.running.values()}
        for worker in workers:
            # Whoever had this local rank has its GPU's memory until it has exited.
            if worker.local_rank not in taken and worker.incarnation not in self.exited:
                self._keeper.ask(self._describe(worker))
                self.running[worker.incarnation] = worker

    def end_all_but(self, wanted: Iterable[Worker], grace: float) -> None:
        for incarnation in self.running.keys() - {w.incarnation for w in wanted} - self._ending:
            self._ending.add(incarnation)
            self._keeper.ask(End(incarnation, Signals.SIGTERM, grace))

    def end_all(self, grace: float, signal: Signals = Signals.SIGTERM) -> None:
        """Also sets a new deadline for those that are being ended already."""
        for incarnation in self.running:
            self._keeper.ask(End(incarnation, signal, grace))

    def write_off(self, incarnations: Iterable[int]) -> list[Exited]:
        """Those that were never started now never will be."""
        unknown = [n for n in incarnations if n not in self.running and n not in self.exited]
        self.exited |= {incarnation: Exited(incarnation) for incarnation in unknown}
        return [self.exited[incarnation] for incarnation in unknown]

    def exits(self) -> list[Exited]:
        """Those since the last call."""
        return [self._note(ended) for ended in self._keeper.exits()]

    def close(self) -> None:
        self._close_attempt()
        for thread in self._closing:
            thread.join()

    def _note(self, ended: Ended) -> Exited:
        worker = self.running.pop(ended.incarnation)
        self._ending.discard(ended.incarnation)
        summary, traceback, secondary = last_words.read(self._error_files.pop(ended.incarnation))
        log.info("rank %d exited with %s", worker.rank, ended.problem or ended.code)
        exited = self.exited[ended.incarnation] = Exited(
            incarnation=ended.incarnation,
            code=ended.code,
            summary=clip(ended.problem or summary, limits.LINE_CHARS),
            traceback=clip(traceback, limits.TEXT_CHARS),
            secondary=secondary,
            steps=self._step_numbers.pop(ended.incarnation).close(),
        )
        return exited

    def _describe(self, worker: Worker) -> Start:
        log.info("starting rank %d of %d", worker.rank, worker.world_size)
        attempt, local = self._attempt_of(worker), worker.local_rank
        numbers = self._step_numbers[worker.incarnation] = SharedStepNumbers()
        hello = self._hello
        ticket = Ticket(
            hello.job.key, hello.node, worker.incarnation, worker.generation, numbers.path
        )
        variables = attempt.environments[local] | environment.of_worker(self._options, worker)
        error_file = self._error_files[worker.incarnation] = variables.get(
            last_words.ERROR_FILE, ""
        )
        last_words.forget(error_file)
        program = self._options.program
        arguments = macros.substitute(
            list(program.arguments), str(environment.local_rank_of(worker))
        )
        return Start(
            incarnation=worker.incarnation,
            program=replace(program, arguments=tuple(arguments)),
            environment=variables | ticket.environment(),
            stdout=attempt.files.stdouts[local],
            stderr=attempt.files.stderrs[local],
            cpus=self._cpus(local),
        )

    def _attempt_of(self, worker: Worker) -> Attempt:
        if self._attempt is None or self._attempt[0] != worker.restart_count:
            self._close_attempt()
            first_rank = max(0, worker.rank - worker.local_rank)
            environments = {}
            for local in range(self._options.elastic.nproc_per_node):
                sibling = msgspec.structs.replace(worker, local_rank=local, rank=first_rank + local)
                environments[local] = self._common | environment.of_worker(self._options, sibling)
            self._attempt = worker.restart_count, Attempt(self._options.elastic, environments)
        return self._attempt[1]

    def _close_attempt(self) -> None:
        self._closing = [thread for thread in self._closing if thread.is_alive()]
        if self._attempt:
            self._closing.append(self._attempt[1].close())
            self._attempt = None

    def _cpus(self, local_rank: int) -> frozenset[int] | None:
        numa = getattr(self._options.elastic, "numa_options", None)
        try:
            return cpus_near_gpu(local_rank, numa) if numa else None
        except Exception as error:
            if not getattr(numa, "should_fall_back_if_binding_fails", False):
                raise OSError(f"--numa-binding failed: {error}") from error
            log.info("no NUMA binding for local rank %d: %s", local_rank, error)
            return None
