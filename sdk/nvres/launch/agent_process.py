"""The launcher's end of its agent.

It keeps a copy of the agent's state, so that it can replace an agent that dies or freezes, or stop
the job from that state if no agent answers.
"""

import signal
import socket
import struct
import subprocess
import time
from dataclasses import replace
from multiprocessing.connection import Connection

from nvres.agent import signals
from nvres.agent.supervisor import (
    AgentUpdate,
    LauncherEvent,
    LauncherSignalled,
    SendSignal,
    Warn,
    WorkerSupervisor,
)
from nvres.launch.options import Options
from nvres.launch.rendezvous import Rendezvous
from nvres.link import locator, relay
from nvres.log import log
from nvres.wire.nodes import NodeHello, Outcome, Worker
from nvres.wire.preflight import Probe
from nvres.wire.processes import ProcessHandle

TICK_SECONDS = 0.5
_PIPE_SECONDS = 5
_MOST_AGENT_CRASHES = 5
_SECONDS_TO_FORGET_CRASHES = 60.0
_SECONDS_TO_HANDLE_STOP = (2.0, 5.0)
"""For the agent that gets a stop signal, and then for its replacement, which has to start first."""


class AgentProcess:
    def __init__(self, hello: NodeHello, rendezvous: Rendezvous, options: Options) -> None:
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
            store=rendezvous.job_store,
            successor_port=options.collector.port if options.collector else 0,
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

    @property
    def probe(self) -> Probe | None:
        """What the agent wants run for --preflight, as of the last `read`."""
        return self._saved.supervisor.probe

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
        if events or time.monotonic() - self._told_at >= TICK_SECONDS:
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
                self._process = relay.start_agent(settings, locator.start_helper)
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
