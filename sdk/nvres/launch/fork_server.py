"""The fork server: the parent of all workers on a node.

It imports torch once and forks workers from itself. It adopts every orphan, and so sees to it that
nothing is left running. It is the launcher's child and not the agent's, because the kernel kills
the workers along with it, and losing the agent must not cost them.
"""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection, wait
from pathlib import Path
from signal import Signals

import psutil

from nvres.agent import signals
from nvres.agent.supervisor import (
    ORPHANED_GRACE_SECONDS,
    ForkServerReady,
    LauncherEvent,
    LauncherFailed,
    SchedulerSignalled,
    WorkerStarted,
)
from nvres.launch import error_file, preload
from nvres.launch.program import Program
from nvres.link.output import write_to
from nvres.rank.identity import TICKET_VARIABLE
from nvres.wire.errors import NvresError
from nvres.wire.keys import job_keys
from nvres.wire.nodes import Exited
from nvres.wire.processes import birth_of
from nvres.wire.termination import Termination

_SECONDS_FOR_THE_AGENT = ORPHANED_GRACE_SECONDS + 2
"""Workers that outlive a killed launcher by this long have no agent either, and are ended here."""
_SETTLE_SECONDS = 0.5
"""A worker's helpers get this long to end by themselves after it, and to clean up as they go."""
_LEFTOVERS_GRACE_SECONDS = 2.0
_UNKILLABLE_SECONDS = 8.0
_SCAN_SECONDS = 0.2
_CANNOT_EXECUTE = 127


@dataclass(frozen=True)
class PreloadRequest:
    """The launcher's first request. `environment` is what all workers have in common."""

    environment: dict[str, str]
    program: Program
    modules: tuple[str, ...] | None
    stopping: tuple[Signals, ...]


@dataclass(frozen=True)
class ForkRequest:
    incarnation: int
    program: Program
    environment: dict[str, str]
    stdout: str = ""
    stderr: str = ""
    cpus: frozenset[int] | None = None
    captured: tuple[int, ...] = ()
    """Descriptors that take the place of 1 and 2. The server gets copies of them."""


@dataclass(frozen=True)
class CloseRequest:
    """Tells the launcher's own exit from its being killed."""


def start_fork_server() -> "ForkServer | Program":
    """Returns a `ForkServer` in the launcher, and in each preloaded worker what it is to run."""
    ours, theirs = Pipe()
    die_with_launcher = signals.dying_with_this_process()
    sys.stdout.flush()
    if pid := os.fork():
        theirs.close()
        return ForkServer(pid, ours)
    ours.close()
    try:
        if program := _serve(theirs, die_with_launcher):
            return program
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class ForkServer:
    """The launcher's end."""

    def __init__(self, pid: int, pipe: Connection) -> None:
        self.is_alive = True
        self._is_ready = False
        self._pid, self._pipe = pid, pipe
        self._workers: dict[int, int] = {}
        """Process ids by incarnation."""

    def descriptors(self) -> list[int]:
        return [self._pipe.fileno()] if self.is_alive else []

    def send(self, request: PreloadRequest | ForkRequest | CloseRequest) -> None:
        with suppress(OSError):  # `events` notices the server's death.
            self._pipe.send(request)
            for descriptor in request.captured if isinstance(request, ForkRequest) else ():
                reduction.send_handle(self._pipe, descriptor, self._pid)

    def events(self) -> list[LauncherEvent]:
        """What has happened since the last call. Never blocks."""
        events: list[LauncherEvent] = []
        try:
            while self.is_alive and self._pipe.poll():
                events.append(event := self._pipe.recv())
                self._is_ready = True
                if isinstance(event, WorkerStarted):
                    self._workers[event.incarnation] = event.pid
                elif isinstance(event, Exited):
                    self._workers.pop(event.incarnation, None)
        except (EOFError, OSError):
            self.is_alive = False
            events.append(LauncherFailed("nvres-run lost the parent process of its workers"))
            # The kernel has killed the workers along with it, but not their children.
            for pid in self._workers.values():
                with suppress(OSError):
                    os.killpg(pid, Signals.SIGKILL)
        return events

    def close(self) -> None:
        """Returns when nothing that the server started is left."""
        if self._is_ready:
            self.send(CloseRequest())
        else:
            os.kill(self._pid, Signals.SIGKILL)
        self._pipe.close()
        os.waitpid(self._pid, 0)


def _serve(pipe: Connection, die_with_launcher: Callable[[], None]) -> Program | None:
    """Returns in each preloaded worker with its program, and here when the launcher is gone."""
    os.setsid()
    die_with_launcher()
    signals.prctl(signals.SET_NAME, b"nvres-fork", 0, 0, 0)
    signals.prctl(signals.SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Signals are the launcher's to act on. Handlers, unlike SIG_IGN, don't pass on to workers.
    queue = signals.SignalQueue([Signals.SIGCHLD, *signals.STOPPING, *signals.FORWARDED])
    try:
        first: PreloadRequest = pipe.recv()
    except EOFError:
        return None
    queue.add(first.stopping)
    os.environ.update(first.environment)
    with suppress(NvresError):
        job_keys()  # Forked workers inherit them, whatever becomes of the home.
    is_preloaded = first.modules is not None and preload.preload(first.program, first.modules)
    # From here on there is cleaning up to do.
    signals.prctl(signals.SET_PARENT_DEATH_SIGNAL, 0, 0, 0, 0)
    die_with_server = signals.dying_with_this_process()
    if (request := _ForkLoop(pipe, queue).run()) is None:
        return None
    pipe.close()
    queue.close()
    signals.stop_ignoring(first.stopping)
    return _become_worker(request, die_with_server, is_preloaded)


class _ForkLoop:
    """It has one thread, so that it can fork."""

    def __init__(self, pipe: Connection, queue: signals.SignalQueue) -> None:
        self._pipe, self._queue = pipe, queue
        self._workers: dict[int, ForkRequest] = {}
        """By process id."""
        self._leftovers = _Leftovers()
        self._close_at: float | None = None
        """Set when the launcher is gone. After it, workers count as leftovers too."""

    def run(self) -> ForkRequest | None:
        """Returns in each new child too."""
        self._tell(ForkServerReady())
        while True:
            for number in signals.from_scheduler(self._queue.take()):
                self._tell(SchedulerSignalled(number))
            if (request := self._read()) and self._fork(request):
                return request
            has_children = self._reap()
            if self._workers and self._close_at and time.monotonic() >= self._close_at:
                self._workers.clear()
                self._leftovers.expect()
            self._leftovers.sweep({pid: r.environment for pid, r in self._workers.items()})
            is_sweeping = has_children and self._leftovers.is_pending
            if self._close_at and not self._workers and not is_sweeping:
                return None
            sources = [self._queue.fileno(), *([] if self._close_at else [self._pipe.fileno()])]
            wait(sources, 0.05 if self._leftovers.is_pending else 1)

    def _read(self) -> ForkRequest | None:
        try:
            if self._close_at is None and self._pipe.poll():
                if isinstance(request := self._pipe.recv(), ForkRequest):
                    ours = tuple(reduction.recv_handle(self._pipe) for _ in request.captured)
                    return replace(request, captured=ours)
                self._close_at = time.monotonic()
        except (EOFError, OSError):
            self._close_at = time.monotonic() + _SECONDS_FOR_THE_AGENT
        return None

    def _fork(self, request: ForkRequest) -> bool:
        """True in the child, whose signals stay blocked until it has a worker's handlers."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if (pid := os.fork()) == 0:
                return True
            self._workers[pid] = request
            self._tell(WorkerStarted(request.incarnation, pid, birth_of(pid) or 0))
        except OSError as error:
            self._tell(LauncherFailed(f"cannot fork a worker: {error.strerror}"))
            self._tell(Exited(request.incarnation))
        for descriptor in request.captured:
            os.close(descriptor)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        return False

    def _reap(self) -> bool:
        """Says whether any child is left, be it a worker or an adopted one."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if worker := self._workers.pop(pid, None):
                if status != 0:
                    # Its forked children, such as a DataLoader's, hold on to its GPU memory.
                    with suppress(OSError):
                        os.killpg(pid, Signals.SIGTERM)
                self._leftovers.expect()
                self._tell(Exited(worker.incarnation, os.waitstatus_to_exitcode(status)))

    def _tell(self, event: LauncherEvent) -> None:
        with suppress(OSError):
            self._pipe.send(event)


def _become_worker(
    request: ForkRequest, die_with_server: Callable[[], None], is_preloaded: bool
) -> Program:
    """Returns only in a preloaded worker. Any other runs a new interpreter."""
    os.setsid()
    die_with_server()
    os.environ.update(request.environment)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        _redirect(1, request.stdout)
        _redirect(2, request.stderr)
        if request.captured:
            write_to(request.captured)
        if request.cpus:
            os.sched_setaffinity(0, request.cpus)
        if not is_preloaded:
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            command = request.program.command()
            os.execvp(command[0], command)
    except OSError as error:
        problem = f"cannot start {request.program.target}: {error}"
        print(f"nvres: {problem}", file=sys.stderr, flush=True)
        error_file.record(problem)
        os._exit(_CANNOT_EXECUTE)
    signals.prctl(signals.SET_NAME, os.fsencode(Path(sys.executable).name), 0, 0, 0)
    preload.reseed()
    return request.program


def open_log(path: str) -> int:
    """A replacement carries on with the log of the worker that it replaces."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def _redirect(descriptor: int, path: str) -> None:
    if path:
        os.dup2(opened := open_log(path), descriptor)
        os.close(opened)


class _Leftovers:
    """Ends what workers leave behind: their children, and daemons that left their session."""

    def __init__(self) -> None:
        self._scan_at: float | None = None
        self._ending: dict[psutil.Process, Termination] = {}

    @property
    def is_pending(self) -> bool:
        return self._scan_at is not None

    def expect(self) -> None:
        """Call this when a worker has exited."""
        self._scan_at = time.monotonic() + _SETTLE_SECONDS

    def sweep(self, workers: Mapping[int, Mapping[str, str]]) -> None:
        """`workers` has the environment of each living worker, by process id."""
        now = time.monotonic()
        if self._scan_at is None or now < self._scan_at:
            return
        self._scan_at = None
        self._ending = {
            process: self._ending.get(process) or Termination(now + _LEFTOVERS_GRACE_SECONDS)
            for process in self._find(workers)
        }
        for process, termination in self._ending.items():
            with suppress(psutil.Error):
                for number in termination.signals_due(now):
                    process.send_signal(number)
            if termination.seconds_since_kill(now) < _UNKILLABLE_SECONDS:
                self._scan_at = now + _SCAN_SECONDS

    def _find(self, workers: Mapping[int, Mapping[str, str]]) -> list[psutil.Process]:
        found = []
        for child in psutil.Process().children():
            with suppress(psutil.Error, OSError):
                if child in self._ending or not _may_belong_to(workers, child):
                    found += [child, *child.children(recursive=True)]
        return found


def _may_belong_to(workers: Mapping[int, Mapping[str, str]], process: psutil.Process) -> bool:
    if process.pid in workers or os.getsid(process.pid) in workers:
        return True
    if ticket := process.environ().get(TICKET_VARIABLE):
        return any(ticket == environment.get(TICKET_VARIABLE) for environment in workers.values())
    # Whose it is cannot be told, so it stays for as long as a worker that is older.
    born = birth_of(process.pid) or 0
    return any((birth_of(pid) or 0) <= born for pid in workers)
