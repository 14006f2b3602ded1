"""The loop of `nvres exec`. The collector decides on restarts, and this carries them out."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from signal import SIG_IGN, Signals, getsignal

from msgspec.structs import replace

from nvres.agent import signals
from nvres.launch import outcomes
from nvres.launch.exec.command import Command, has_loaded_torch, why_out_of_reach
from nvres.link import exec_socket
from nvres.link.connection import Link
from nvres.link.exec_socket import Call, ExecSettings
from nvres.link.locator import Locator
from nvres.log import log, warn_once
from nvres.rank import identity
from nvres.wire import discovery
from nvres.wire.codec import FromCollector
from nvres.wire.errors import NvresError
from nvres.wire.nodes import CommandStatus, Leaving, NodeHello, NodeOrder, NodePulse
from nvres.wire.session import JobRef, Notice
from nvres.wire.text import plain, plain_lines

_TICK_SECONDS = 0.25
_SECONDS_FOR_VERDICT = 5.0
"""From the command's exit until the collector has said what follows. It usually has already."""
_NO_SPARES = (
    "--evict-stragglers does nothing here: this command chooses its own hosts, so the job has no "
    "spares; launch each node and a spare with torchrun, accelerate or nvres-run"
)
_SEVERAL_JOBS = (
    "its command runs several jobs, and running it again would repeat the others; "
    "put `nvres exec` before each of them instead"
)


class ExecLoop:
    def __init__(self, words: list[str], settings: ExecSettings) -> None:
        """Raises OSError if the command cannot be run."""
        self._settings = settings
        # The command inherits what is ignored, as under nohup or after a script's `&`.
        wanted = (*signals.STOPPING, *signals.FORWARDED, Signals.SIGCHLD)
        self._signals = signals.SignalQueue(n for n in wanted if getsignal(n) is not SIG_IGN)
        self._listener = exec_socket.listen(settings.id)
        self._job: JobLink | None = None
        self._status = CommandStatus()
        self._jobs_begun = 0
        """In this run of the command."""
        self._is_stopped = self._was_called = self._saw_torch = False
        self._started_at = self._look_at = time.monotonic()
        self._exited_at: float | None = None
        self._command = Command(words)
        self._command.start(settings)

    def run(self) -> int:
        """Returns the command's last exit code."""
        while True:
            self._take_signals()
            self._command.reap()
            self._take_calls()
            if self._command.code is not None and self._exited_at is None:
                self._exited_at = time.monotonic()
                self._tell(replace(self._status, code=self._command.code))
            if self._job and self._job.wants_rerun(self._status):
                self._rerun(self._job)
            if self._is_done():
                break
            self._look_for_unwatched()
            wait([self._signals.fileno(), self._listener], _TICK_SECONDS)
        self._command.await_output()
        if self._job:
            self._job.close()
        elif self._saw_torch and not self._was_called:
            _say_unwatched("none of its processes created a process group")
        assert self._command.code is not None
        return self._command.code

    def _take_signals(self) -> None:
        for number in self._signals.take():
            if number in signals.STOPPING and self._job and not self._is_stopped:
                self._job.link.post(Leaving(f"nvres exec was stopped by {number.name}"))
            self._is_stopped |= number in signals.STOPPING
            if number is not Signals.SIGCHLD:
                self._command.pass_on(number)

    def _take_calls(self) -> None:
        with suppress(BlockingIOError):
            while True:
                with self._listener.accept()[0] as caller:
                    self._answer(caller)

    def _answer(self, caller: socket.socket) -> None:
        if (call := exec_socket.read_call(caller)) is None:
            return
        self._was_called = True
        if call.problem:
            _say_unwatched(call.problem)
        if call.job and self._settings.evict_stragglers:
            warn_once("evict", _NO_SPARES)
        is_ending = self._job and self._job.is_ending_old_ranks(self._status)
        if is_ending or not (call.job or call.is_launcher):
            return
        self._jobs_begun += 1
        if self._jobs_begun > 1:
            self._tell(replace(self._status, why_no_rerun=_SEVERAL_JOBS))
        if call.job is None or (self._job and self._jobs_begun == 1):
            return  # nvres-run has a link of its own, and a job that has restarted keeps ours.
        if self._job:
            self._job.close()
        self._status, self._job = replace(self._status, generation=0), None
        with suppress(NvresError):  # The rank will meet the same trouble, and tell the user.
            self._job = JobLink(self._settings.id, call.job, call, self._signals.wake)
            self._tell(self._status)

    def _tell(self, status: CommandStatus) -> None:
        self._status = status
        if self._job:
            self._job.link.post(status)

    def _rerun(self, job: "JobLink") -> None:
        generation = job.order.rerun
        self._command.end_all(job.order.grace)
        self._take_calls()
        self._take_signals()
        self._status = replace(self._status, generation=generation)
        if not self._is_stopped:
            attempt = self._settings.attempt + 1
            self._settings = replace(self._settings, attempt=attempt, job_key=job.key)
            try:
                self._command.start(self._settings)
            except OSError as error:
                log.error("cannot run the command again: %s", plain(str(error)))
        self._jobs_begun, self._exited_at = 0, None
        self._tell(CommandStatus(generation))

    def _is_done(self) -> bool:
        if self._exited_at is None or self._job is None or self._job.order.outcome:
            return self._exited_at is not None
        if self._job.order.awaits_ranks and not self._is_stopped:
            return self._job.link.seconds_alone() > 2 * _SECONDS_FOR_VERDICT
        return time.monotonic() - self._exited_at > _SECONDS_FOR_VERDICT

    def _look_for_unwatched(self) -> None:
        """A Python that never ran our hook cannot say so itself."""
        if self._was_called or (now := time.monotonic()) < self._look_at:
            return
        self._look_at = now + min((now - self._started_at) / 10, 30)
        for process in filter(has_loaded_torch, self._command.processes()):
            self._saw_torch = True
            if problem := why_out_of_reach(process):
                _say_unwatched(problem)


class JobLink:
    """Starts the collector of the job that rank 0 has named, and stays connected to it."""

    pulse_seconds = 1.0

    def __init__(self, id: str, job: JobRef, call: Call, wake: Callable[[], None]) -> None:
        os.environ.update(call.variables)
        self.key, self.order, self._wake = job.key, NodeOrder(serial=0), wake
        self._hello = NodeHello(job=job, host=identity.host_name(), node=id, runs_command=True)
        self._locator = Locator(job.key, discovery.chosen(), call.host, call.single_node)
        self._locator.find()
        # That may be an earlier job's, and about to exit. Rank 0 then starts one, so we must not.
        self._locator.host = None
        self.link = Link(self)
        self.link.start()

    def wants_rerun(self, status: CommandStatus) -> bool:
        return self.order.awaits_ranks and self.order.rerun > status.generation

    def is_ending_old_ranks(self, status: CommandStatus) -> bool:
        """A script without `set -e` may go on to its next job meanwhile, which is ended too."""
        return self.order.awaits_ranks and self.order.generation > status.generation

    def close(self) -> None:
        self.link.close()
        if (outcome := self.order.outcome) and not outcome.ok:
            outcomes.say(outcome)

    # What the link asks of its owner, on the link's thread.

    def introduce(self) -> tuple[NodeHello, Locator]:
        return self._hello, self._locator

    def pulse(self) -> NodePulse:
        return NodePulse()

    def receive(self, message: FromCollector) -> None:
        if isinstance(message, Notice):
            log.warning("%s", plain_lines(message.text))
        elif isinstance(message, NodeOrder):
            if message.notice != self.order.notice:
                log.warning("%s", plain_lines(message.notice))
            self.order, self._locator.revives = message, message.outcome is None
            self._wake()

    def complain(self, problem: str, lasting: bool) -> None:
        log.debug("%s", problem)  # The ranks warn.


def _say_unwatched(problem: str) -> None:
    warn_once("unwatched", f"the command runs without nvres: {plain(problem)}")
