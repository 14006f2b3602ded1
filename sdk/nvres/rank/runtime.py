"""`Runtime`: this process as a rank. It owns the rank's parts and joins them to the link."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from nvres.health.checks import HealthMonitor
from nvres.link.connection import Link
from nvres.link.exec_socket import Call, call_exec
from nvres.link.locator import Locator
from nvres.link.output import capture_under_exec
from nvres.log import log, warn_once
from nvres.rank import faults, identity
from nvres.rank.gate import Gate
from nvres.rank.identity import Identity, Joining, Ticket
from nvres.rank.interrupt import Interrupt
from nvres.rank.profiling import Profiling
from nvres.rank.progress import Progress
from nvres.rank.protocol import RankProtocol
from nvres.rank.reports import Reports
from nvres.rank.symptoms.monitor import SymptomMonitor
from nvres.rank.timing.recorder import Recorder
from nvres.rank.versions import loaded_versions
from nvres.torch_private import groups, nccl
from nvres.torch_private.dynamo import exempt_if_loaded
from nvres.wire import discovery, limits
from nvres.wire.address import Address
from nvres.wire.codec import FromCollector, FromRank
from nvres.wire.errors import UsageError
from nvres.wire.processes import birth_of
from nvres.wire.profiles import DisturbedSteps, ProfileOrder, TraceWanted
from nvres.wire.restarts import (
    Fault,
    Goodbye,
    Hello,
    Order,
    Placement,
    Saved,
)
from nvres.wire.session import Findings, Notice, Welcome
from nvres.wire.telemetry import GpuReading, Pulse, StackWanted
from nvres.wire.text import clip, plain_lines
from nvres.wire.views import Finding

_WELCOME_SECONDS = 10.0
_FLUSH_SECONDS = 0.5
_M = TypeVar("_M", bound=FromCollector)


class Runtime:
    """Public entry points fetch the process's one with `get_runtime()`, and hand its parts on.

    Making one starts nothing. No method blocks its caller, except that `disconnect` may take a
    second.
    """

    def __init__(self) -> None:
        self.recorder = Recorder(self._start_at_first_timing)
        self.progress = Progress(self.recorder)
        self.interrupt = Interrupt()
        self.gate = Gate()
        self.reports = Reports(self.post)
        self._profiling = Profiling(self.recorder, self.interrupt, self.offer, self._flush)
        self.before_rerun: list[Callable[[], None]] = [
            partial(self._profiling.interrupt_with, "is being restarted; try again when it runs")
        ]
        """Called on the main thread once the function is out and its communicators are aborted."""
        self.after_freeing: list[Callable[[], None]] = []
        """Called once the last run's objects are freed, and also before a finalize hook."""
        self.after_call: list[Callable[[], None]] = [
            partial(self._profiling.interrupt_with, "has left its wrapped function")
        ]
        """Called when a call of a Wrapper ends, however it does."""
        self.keeps_random_start = False
        """Each rerun begins with the first run's random state, to build the same things."""
        self.identity: Identity | None = None
        self.joining: Joining | None = None
        self.exit_call: faults.ExitCall | None = None
        self.pulse_seconds = 1.0
        self.needs_collector = False
        """A Wrapper depends on the collector, and raises its own error if there is none."""
        self._subscribers: dict[type, list[Callable[[Any], None]]] = {}
        self._lock = threading.Lock()
        self._job_name: str | None = None
        self._monitoring_stopped = self._forked_from_rank = self._announced = False
        self._parent_links: list[Link] = []
        self._forget_link()

    def _forget_link(self) -> None:
        self.link: Link | None = None
        self.protocol = RankProtocol()
        self._protocol_lock = threading.RLock()
        self.findings: tuple[Finding, ...] = ()
        """The job's current findings. The collector sends them to the active rank 0 only."""
        self.reports.reset()
        self._health_monitor: HealthMonitor | None = None
        self._symptoms = SymptomMonitor(self.recorder, self.progress, self.offer)
        self._stack_sent = False
        self._was_welcomed, self._has_waited = threading.Event(), False

    # Starting and stopping.

    def start_monitoring(self, job: str | None = None) -> bool:
        """Like `connect`, but a failure is only a warning, since monitoring never harms the job."""
        if self._monitoring_stopped:
            self._monitoring_stopped = False
            self.recorder.reset()
        exempt_if_loaded()
        try:
            return self.connect(job)
        except (OSError, RuntimeError) as error:
            warn_once("start", f"cannot start monitoring: {error}. Training goes on.")
            return False

    def stop_monitoring(self) -> None:
        self._monitoring_stopped = True
        self.recorder.flush()
        self.disconnect()
        self.recorder.reset()

    def connect(self, job: str | None = None, collector: Address | None = None) -> bool:
        """Start the link if there is none. False if nvres is disabled, or this is no rank."""
        if identity.is_disabled() or self._forked_from_rank or identity.is_helper_process():
            return False
        with self._lock:
            self._job_name = job or self._job_name
            if self.link is None:
                identity.claim_rank(self.joining)
                nccl.ask_for_progress()
                ticket = Ticket.find()
                shared = ticket.step_numbers if ticket else None
                self.recorder.step_numbers.share(shared, self.generation)
                self._collector, self._versions = collector, loaded_versions()
                self.link = Link(self)
                if ticket is None:
                    capture_under_exec()
                self.link.start()
                atexit.register(self._at_exit)
                # A forked multiprocessing child runs no atexit handler.
                multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        self._await_generation()
        return True

    def _await_generation(self) -> None:
        """Only the collector can say in which generation a rank of `nvres exec` or Ray is.

        And a fault that comes before the collector knows of the job would restart nothing.
        """
        if not (self._was_welcomed.is_set() or self._has_waited):
            with suppress(UsageError):  # The link tells the user.
                who = identity.identify(self.joining, last_resort=False)
                if who and who.starter:
                    self._has_waited = True
                    if not self._was_welcomed.wait(_WELCOME_SECONDS) and who.rank == 0:
                        log.warning("no collector has answered yet. Training goes on.")

    def disconnect(self, code: int = 0, *, is_exiting: bool = False) -> None:
        if self.needs_collector:
            return  # A goodbye from inside a wrapped function would count as a death.
        self._profiling.interrupt_with("has ended" if is_exiting else "has called nvres.shutdown()")
        with self._lock:
            if link := self.link:
                atexit.unregister(self._at_exit)
                if self._health_monitor:
                    self._health_monitor.stop()
                self._symptoms.stop()
                link.pulse_now()
                link.post(Goodbye(code, self.progress.departure(), is_exiting))
                link.close()
                self._forget_link()

    def after_fork(self) -> None:
        """In a forked child, let go of all that is the parent's."""
        self._forked_from_rank |= groups.default_group() is not None
        if self.link:
            self.link.disown()
            # The link's sockets belong to the parent, so it must never be finalised here.
            self._parent_links.append(self.link)
        self._lock = threading.Lock()
        self._profiling.after_fork()
        self.identity = self.joining = self.exit_call = None
        self.progress.follow_this_thread()
        self._forget_link()
        self.recorder.after_fork()

    def _start_at_first_timing(self) -> bool:
        # A section reopens no closed link. A Wrapper may open another, so recording goes on.
        was_closed = self._monitoring_stopped or (self.link is None and self.identity is not None)
        return was_closed or self.start_monitoring()

    def _at_exit(self) -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        call = self.exit_call
        if error is None and call and call.completions == self.recorder.completions:
            self.progress.exit_line = call.line
            self.leave(call.code, call.error)
        else:
            self.leave(0 if error is None else 1, error)

    def leave(self, code: int, error: BaseException | None = None) -> None:
        """This rank's part is over, and `error` is why if it failed."""
        if error is not None and self.protocol.status.stage != "left":
            if faults.is_collective_error(error):
                self.post(self.progress.last_stack(error))
            self.report_fault(faults.describe(error, self.progress.generation, ends="rank"))
        self.needs_collector = False
        self.disconnect(code, is_exiting=True)

    # Talking to the collector, from any thread.

    def post(self, event: FromRank) -> None:
        """Deliver an event once and in order."""
        if link := self.link:
            link.post(event)

    def offer(self, message: FromRank) -> None:
        """Send a message that may be lost."""
        if link := self.link:
            link.offer(message)

    def _flush(self) -> None:
        if link := self.link:
            link.pulse_now(wait=_FLUSH_SECONDS)

    def subscribe(self, kind: type[_M], callback: Callable[[_M], None]) -> Callable[[], None]:
        """Have the link's thread pass on these messages. Returns a function that unsubscribes."""
        self._subscribers.setdefault(kind, []).append(callback)
        return lambda: self._subscribers[kind].remove(callback)

    def report_fault(self, fault: Fault) -> None:
        if link := self.link:
            if not fault.secondary:
                link.pulse_now()  # The collector should have the steps that led up to the fault.
            link.post(fault)

    def report_cut_short(self, summary: str) -> None:
        """The process is about to exit as if it had finished. That is no news if we ended it."""
        if not self.is_being_ended:
            self.report_fault(Fault(self.generation, "died", summary, ends="rank"))

    @property
    def is_being_ended(self) -> bool:
        """The job has gone on to another generation, or is stopping."""
        order = self.protocol.order
        return order is not None and (order.generation > self.generation or order.action == "stop")

    @property
    def generation(self) -> int:
        """Unlike `progress.generation`, this is right even before the link has started."""
        ticket = Ticket.find()
        return max(self.progress.generation, ticket.generation if ticket else 0)

    def renumber(self, placement: Placement) -> None:
        """Note the rank that this process will give if its link is started again."""
        if self.identity:
            self.identity = replace(
                self.identity, rank=placement.rank, world_size=placement.world_size
            )

    @contextmanager
    def updating_protocol(self) -> Iterator[RankProtocol]:
        """Three threads change the protocol. This sends its messages in the right order."""
        with self._protocol_lock:
            yield self.protocol
            while self.protocol.outgoing:
                message = self.protocol.outgoing.pop(0)
                if isinstance(message, Fault):
                    self.report_fault(message)
                else:
                    self.post(message)

    @property
    def save_wanted(self) -> bool:
        return self.protocol.is_save_wanted(self.progress.generation)

    def report_saved(self, problem: str = "") -> None:
        """The checkpoint is complete on this rank, which should now wait to be restarted."""
        self.post(Saved(self.progress.generation, clip(problem, limits.LINE_CHARS)))

    # What the link asks of its owner, on the link's thread.

    def introduce(self) -> tuple[Hello, Locator] | None:
        # A script that has timed something and still has no process group runs by itself.
        alone = self.recorder.completions > 0 and identity.may_stand_alone()
        who = self.identity = self.identity or identity.identify(self.joining, last_resort=alone)
        if who is None:
            return None
        ticket = Ticket.find()
        self.progress.generation = ticket.generation if ticket else 0
        fixed = discovery.chosen() or self._collector
        self._hello = Hello(
            job=identity.job_ref(who.job_key, self._job_name, sys.argv[0] if sys.argv else ""),
            host=identity.host_name(),
            node=ticket.node if ticket else identity.node_id(),
            incarnation=ticket.incarnation if ticket else identity.new_incarnation(),
            initial_rank=who.rank,
            world_size=who.world_size,
            pid=os.getpid(),
            born=birth_of(os.getpid()) or 0,
            launched=ticket is not None,
            starter=who.starter,
            versions=self._versions,
        )
        self._health_monitor = HealthMonitor(self.reports.health, self._set_gpu)
        self._health_monitor.start()
        self._symptoms.start()
        starts = who.rank == 0 and ticket is None
        host = who.master if starts else None
        if host and who.starter and who.starter.kind == "exec":
            call_exec(Call(job=self._hello.job, host=host, single_node=who.single_node))
        self._locator = Locator(who.job_key, fixed, host, who.single_node, revives=ticket is None)
        return self._hello, self._locator

    def pulse(self) -> Pulse:
        try:
            self._profiling.check()
            self._symptoms.take_steps()
            pulse = self.progress.pulse()
        except Exception as error:  # It reads torch's private state. Silence would look like death.
            warn_once("pulse", f"cannot read this rank's progress ({error!r})")
            return Pulse(self.progress.generation)
        # Send the stack once for each stall, so that the collector has it if it finds a hang.
        stuck = pulse.still >= 2 * self.pulse_seconds and pulse.idle >= self.pulse_seconds
        if stuck and not self._stack_sent:
            self.offer(self.progress.stack())
        self._stack_sent = stuck
        return pulse

    def receive(self, message: FromCollector) -> None:
        match message:
            case Welcome():
                self._welcomed(message)
            case Order():
                with self.updating_protocol() as protocol:
                    protocol.receive(message)
                self._locator.revives &= message.action not in ("leave", "stop")
            case Notice():
                log.warning("%s", plain_lines(message.text))
            case Findings():
                self.findings = message.findings
            case StackWanted():
                self.offer(self.progress.stack(with_evidence=message.with_evidence))
            case ProfileOrder() | DisturbedSteps() | TraceWanted():
                self._profiling.receive(message, self.progress.generation)
        for callback in list(self._subscribers.get(type(message), ())):
            try:
                callback(message)
            except Exception as error:
                warn_once("subscriber", f"cannot act on {type(message).__name__} ({error!r})")

    def complain(self, problem: str, lasting: bool) -> None:
        """One rank warns for the job, or one on each host if no collector was ever reached."""
        who, was_connected = self.identity, bool(self.link and self.link.welcome)
        warns = who is None or (who.rank if was_connected else who.local_rank) == 0
        if warns and (was_connected or not self.needs_collector):
            warn_once("collector", f"{problem}. Training goes on.")
        else:
            log.debug("%s", problem)

    def _welcomed(self, welcome: Welcome) -> None:
        if self._hello.starter and not self._was_welcomed.is_set():
            if welcome.generation:
                self.progress.generation = welcome.generation
                self.recorder.step_numbers.begin_generation(welcome.generation)
            self.reports.inherit_checkpoint(welcome.checkpoint)
        self._was_welcomed.set()
        # This may be a new collector, which knows nothing of this rank yet.
        with self.updating_protocol() as protocol:
            protocol.welcomed()
        self.reports.repeat()
        self._stack_sent = False
        if self._hello.initial_rank == 0 and not self._hello.launched and not self._announced:
            self._announced = True
            if not welcome.generation:
                log.warning("watch this job with: nvres-top")

    def _set_gpu(self, reading: GpuReading | None) -> None:
        self.progress.gpu = reading


_runtime = Runtime()
os.register_at_fork(after_in_child=_runtime.after_fork)


def get_runtime() -> Runtime:
    """This process's Runtime. Only public entry points call this."""
    return _runtime
