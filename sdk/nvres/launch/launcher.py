"""One node's `nvres-run`, from its arguments to its exit code.

The launcher decides nothing. It tells the agent of signals and exits, and starts the workers that
the agent asks for. It also keeps the agent's state, so that it can replace a lost agent, or
stop the job from that state if no agent answers.
"""

import argparse
import secrets
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait

from torch.distributed.run import get_args_parser
from torch.distributed.run import run as torchrun

from nvres.agent import signals
from nvres.agent.supervisor import (
    AgentUpdate,
    LauncherEvent,
    LauncherSignalled,
    SendSignal,
    Warn,
    WorkerSupervisor,
)
from nvres.launch import error_file
from nvres.launch.fork_server import ForkServer, PreloadRequest
from nvres.launch.options import Options, parse, script_arguments
from nvres.link import locator, relay
from nvres.log import log
from nvres.rank import identity
from nvres.torch_private.fallback import Feature
from nvres.wire import limits
from nvres.wire.errors import NvresError
from nvres.wire.keys import lend_keys
from nvres.wire.nodes import Launcher, NodeHello, Outcome, Worker
from nvres.wire.processes import ProcessHandle
from nvres.wire.text import clip, plain_lines

SUPERVISING = Feature(
    "nvres-run's supervision", instead="It runs as torchrun, with no monitoring or fast restarts"
)
with SUPERVISING.guard():  # These import torchelastic's inner parts.
    from nvres.launch.rendezvous import Rendezvous, join_rendezvous
    from nvres.launch.workers import WorkerGroup, check_devices, node_environment
    from nvres.torch_private import elastic

    elastic.check()

_SECONDS_FOR_LATECOMERS = 3.0
"""torchelastic's waiting nodes look at the store once a second."""
_TICK_SECONDS = 0.5
_PIPE_SECONDS = 5
_MOST_AGENT_CRASHES = 5
_SECONDS_TO_FORGET_CRASHES = 60.0
_SECONDS_TO_HANDLE_STOP = (2.0, 5.0)
"""For the agent that gets a stop signal, and then for its replacement, which has to start first."""


def launch(words: Sequence[str], server: ForkServer) -> int:
    """Like torchrun, 2 for what its parser refuses and 1 for every other failure."""
    try:
        given = parse(words)
        is_plain = identity.is_disabled() or not SUPERVISING.is_on
        outcome = _plain_torchrun(given) if is_plain else _run(_checked(given), server)
    except SystemExit as parser_exit:
        return int(parser_exit.code or 0)
    except NvresError as error:
        outcome = Outcome(False, str(error))
    finally:
        server.close()
    if not outcome.ok:
        _report(outcome)
    return 0 if outcome.ok else 1


def _plain_torchrun(given: argparse.Namespace) -> Outcome:
    given.training_script_args = script_arguments(given)
    if given.master_port is None:
        given.master_port = get_args_parser().get_default("master_port")
    torchrun(given)
    return Outcome(True)


def _checked(given: argparse.Namespace) -> Options:
    try:
        options = Options.of(given)
        check_devices(options)
        options.program.check()
    except (ValueError, AssertionError, RuntimeError, OSError) as error:
        raise NvresError(f"cannot run with these options: {error}; see --help") from None
    return options


def _run(options: Options, server: ForkServer) -> Outcome:
    signals.exit_on(options.stopping)
    common = node_environment(options) | lend_keys()
    server.send(PreloadRequest(common, options.program, options.preload, options.stopping))
    rendezvous = join_rendezvous(options)
    hello = _hello(options, rendezvous)
    common |= rendezvous.elastic_agent.start_watchdog()
    common |= {"NVRES_COLLECTOR": str(rendezvous.collector), "NVRES_JOB": hello.job.name}
    workers = WorkerGroup(options, server, hello, common)
    queue = signals.SignalQueue([*options.stopping, *signals.FORWARDED])
    agent = AgentProcess(hello, rendezvous, options)
    if rendezvous.is_first:
        log.warning("watch this job with: nvres-top")
    outcome = rendezvous.elastic_agent.run_around(lambda: _serve(agent, workers, server, queue))
    workers.close()
    if rendezvous.is_first and _others_may_come(options):
        time.sleep(max(0.0, rendezvous.ended_at + _SECONDS_FOR_LATECOMERS - time.monotonic()))
    return outcome


def _serve(
    agent: "AgentProcess", workers: "WorkerGroup", server: ForkServer, queue: signals.SignalQueue
) -> Outcome:
    while agent.outcome is None:
        failures = [event for worker in agent.read() for event in workers.start(worker)]
        events = workers.events()
        # Signals go first: a worker that the same signal has ended did not fail.
        agent.tell([*map(LauncherSignalled, queue.take()), *failures, *events])
        agent.keep_running(is_training=bool(workers.running))
        if agent.outcome is None:
            sources = [queue.fileno(), *agent.descriptors(), *server.descriptors()]
            wait(sources, _TICK_SECONDS)
    return agent.outcome


class AgentProcess:
    """The launcher's end of its agent. It starts a new agent when one dies or freezes."""

    def __init__(self, hello: NodeHello, rendezvous: "Rendezvous", options: Options) -> None:
        assert hello.launcher is not None
        self.outcome: Outcome | None = None
        """Set when the agent has finished."""
        # Each agent inherits this socket, so workers can connect to it at any time.
        self._listener = socket.socket(socket.AF_UNIX)
        relay.listen_for_ranks(self._listener, hello)
        self._settings = relay.AgentSettings(
            hello,
            rendezvous.collector,
            self._listener.fileno(),
            collector_backup=locator.backups.get(hello.job.key),
            rendezvous_store=rendezvous.store_if_late,
        )
        self._saved = AgentUpdate(WorkerSupervisor(hello.host, hello.launcher, options.stopping))
        self._unhandled: list[LauncherEvent] = []
        """The events that the saved state does not yet include."""
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Connection | None = None
        self._has_answered = False
        self._told_at = self._start_at = 0.0
        self._asked_at: float | None = None
        """When the oldest unanswered message was sent."""
        self._stop_told_at: float | None = None
        self._crashes = self._missed_stops = 0
        self._start()

    def descriptors(self) -> list[int]:
        return [self._pipe.fileno()] if self._pipe else []

    def read(self) -> list[Worker]:
        """The workers that the agent wants started."""
        workers: list[Worker] = []
        try:
            while self._pipe and self._pipe.poll():
                self._saved = self._pipe.recv()
                del self._unhandled[: self._saved.events_handled]
                workers += self._saved.start
                self._asked_at, self._has_answered = None, True
                if time.monotonic() > self._start_at + _SECONDS_TO_FORGET_CRASHES:
                    self._crashes = 0
        except (EOFError, OSError):
            self._discard(seconds_to_exit=1)
        return workers

    def tell(self, events: list[LauncherEvent]) -> None:
        """An empty list goes now and then too, so that each side knows that the other works."""
        self._unhandled += events
        if events or time.monotonic() - self._told_at >= _TICK_SECONDS:
            self._send(events)

    def keep_running(self, *, is_training: bool) -> None:
        now = time.monotonic()
        if self._pipe and self._pipe.poll():
            return  # The answer is there, however long this process was held up.
        if not self._is_given_up:
            self._check_stop(now)
        if self._is_given_up:
            self._stop_without_agent(now)
            return
        if self._process and self._asked_at is not None:
            # The imports of a new agent may take any time on a slow file system.
            silence = now - self._asked_at if self._has_answered else 1.0
            if relay.is_frozen(ProcessHandle(self._process.pid, None), silence):
                self._discard()
        if self._process or self.outcome:
            return
        if self._crashes >= _MOST_AGENT_CRASHES and not is_training:
            self.outcome = Outcome(False, "nvres-run cannot keep its agent running")
        elif now >= self._start_at:
            self._start()

    @property
    def _is_given_up(self) -> bool:
        return self._missed_stops == len(_SECONDS_TO_HANDLE_STOP)

    def _check_stop(self, now: float) -> None:
        """Workers have little time to save, so a stop signal cannot wait for a hung agent."""
        stopping = map(LauncherSignalled, self._saved.supervisor.stopping)
        if self.outcome or not any(event in self._unhandled for event in stopping):
            self._stop_told_at, self._missed_stops = None, 0
        elif self._stop_told_at is None:
            self._stop_told_at = now
        elif now - self._stop_told_at >= _SECONDS_TO_HANDLE_STOP[self._missed_stops]:
            self._stop_told_at = self._start_at = now
            self._missed_stops += 1
            if self._process:
                self._discard()
            if self._is_given_up:
                log.warning("no agent answers, so nvres-run ends its workers itself")

    def _stop_without_agent(self, now: float) -> None:
        """The collector hears nothing of this, and finds the node lost."""
        supervisor = self._saved.supervisor
        while self._unhandled:
            supervisor.handle(self._unhandled.pop(0), now)
        for action in supervisor.advance(now):
            if isinstance(action, SendSignal):
                signals.send(action)
            elif isinstance(action, Warn):
                log.warning("%s", action.text)
        if supervisor.is_done:
            self.outcome = supervisor.outcome

    def _start(self) -> None:
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                # An agent that freezes in the middle of a message must not hold up the launcher.
                for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                    ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _PIPE_SECONDS, 0))
                settings = replace(self._settings, launcher_pipe=theirs.fileno())
                self._process = relay.start_agent(settings)
                self._pipe, self._has_answered = Connection(ours.detach()), False
        except OSError as error:
            self._note_crash(str(error))
        self._send(self._saved)
        self._send(self._unhandled)

    def _send(self, message: AgentUpdate | list[LauncherEvent]) -> None:
        self._told_at = time.monotonic()
        self._asked_at = self._asked_at or self._told_at
        try:
            if self._pipe:
                self._pipe.send(message)
        except BlockingIOError:
            self._discard()
        except OSError:
            pass  # It has exited, and `read` has yet to get its last updates.

    def _discard(self, seconds_to_exit: float = 0) -> None:
        assert self._process and self._pipe
        try:
            code = self._process.wait(seconds_to_exit)
        except subprocess.TimeoutExpired:
            # It is killed first, or it would take the closed pipe for the launcher's death.
            self._process.kill()
            code = -signal.SIGKILL
        self._pipe.close()
        self._process = self._pipe = None
        if code == 0 and self._saved.supervisor.is_done:
            self.outcome = self._saved.supervisor.outcome
        elif code >= 0:
            self._note_crash(f"exit code {code}")
        elif not self._is_given_up:
            log.warning("this node's agent was killed or frozen, so a new one takes its place")

    def _note_crash(self, problem: str) -> None:
        log.warning("this node's agent failed (%s)", problem)
        self._start_at = time.monotonic() + min(0.1 * 2**self._crashes, 30)
        self._crashes = min(self._crashes + 1, 10)


def _hello(options: Options, rendezvous: "Rendezvous") -> NodeHello:
    config, joined = options.elastic, rendezvous.round
    return NodeHello(
        job=identity.job_ref(rendezvous.job_key, None, options.program.job_name),
        host=identity.host_name(),
        node=secrets.token_hex(10),
        launcher=Launcher(
            workers=config.nproc_per_node,
            min_nodes=config.min_nodes,
            max_nodes=config.max_nodes,
            address=rendezvous.address,
            role=clip(config.role, limits.NAME_CHARS),
            max_restarts=config.max_restarts,
            hang_timeout=options.hang_timeout,
            node_timeout=options.node_timeout,
            shutdown_timeout=options.shutdown_timeout,
            first_rank=joined.rank if joined else None,
            first_size=joined.size if joined else None,
        ),
    )


def _others_may_come(options: Options) -> bool:
    config = options.elastic
    return config.rdzv_backend != "static" and not config.rdzv_endpoint.endswith(":0")


def _report(outcome: Outcome) -> None:
    error_file.record(outcome.summary, outcome.traceback)
    with suppress(OSError):  # The terminal may be what has gone.
        print(plain_lines(f"nvres: {outcome.summary}"), file=sys.stderr)
        if outcome.traceback:
            print(plain_lines(outcome.traceback.rstrip()), file=sys.stderr)
