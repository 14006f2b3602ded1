"""This process as a rank: its link, and everything that is said on its behalf."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from nvres.agent.sentinel import ensure_sentinel
from nvres.health.checks import HealthMonitor
from nvres.link.connection import Link
from nvres.link.locator import Locator
from nvres.log import log, warn_once
from nvres.rank import faults, identity
from nvres.rank.activity import Activity
from nvres.rank.identity import Identity, Ticket
from nvres.torch_private import groups, nccl
from nvres.wire import discovery, limits
from nvres.wire.address import Address
from nvres.wire.codec import FromCollector, FromRank
from nvres.wire.processes import birth_of
from nvres.wire.restarts import (
    Capabilities,
    Fault,
    GateClosed,
    Goodbye,
    Hello,
    LastCheckpoint,
    Order,
    Placement,
    RankStatus,
    Resumed,
    Saved,
)
from nvres.wire.session import Findings, Notice, Welcome
from nvres.wire.telemetry import GpuReading, Health, Pulse, StackWanted, StepRange
from nvres.wire.text import clip, plain
from nvres.wire.views import Finding

_M = TypeVar("_M", bound=FromCollector)


def is_disabled() -> bool:
    return os.environ.get("NVRES_DISABLE", "").lower() not in ("", "0", "false", "no")


class Session:
    """One for each process. Nothing here blocks its caller, except `stop` for a second."""

    def __init__(self) -> None:
        self.activity = Activity()
        self.pulse_seconds = 1.0
        self.is_needed = False
        """A Wrapper depends on the collector, and will say so itself if there is none."""
        self._subscribers: dict[type, list[Callable[[Any], None]]] = {}
        self._forked_from_rank = False
        self._lock = threading.Lock()
        self._job_name: str | None = None
        self._announced = False
        self._checkpoint: str | None = None
        self._forget_link()
        self.identity: Identity | None = None
        os.register_at_fork(after_in_child=self._after_fork)

    def _forget_link(self) -> None:
        self.link: Link | None = None
        self._standing_lock = threading.Lock()
        self.order: Order | None = None
        self.standing = RankStatus()
        self.findings: tuple[Finding, ...] = ()
        """The job's, as of the last one to come or go. Only the active rank 0 hears of them."""
        self._traits = Capabilities()
        self._gate: GateClosed | None = None
        self._resumed: Resumed | None = None
        self._health: dict[str, Health] = {}
        self._monitor: HealthMonitor | None = None
        self._stack_sent = False

    def start(self, job: str | None = None, collector: Address | None = None) -> bool:
        """Start the link if there is none. False if this process is to say nothing."""
        if is_disabled() or self._forked_from_rank or identity.is_helper_process():
            return False
        with self._lock:
            self._job_name = job or self._job_name
            if self.link is None:
                identity.claim_rank()
                nccl.ask_for_progress()
                if ticket := Ticket.find():
                    self.activity.numbers.share(ticket.step_numbers, ticket.generation)
                self._collector = collector
                self.link = Link(self)
                self.link.start()
                atexit.register(self._at_exit)
                # A forked multiprocessing child runs no atexit handler.
                multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        return True

    def stop(self, code: int = 0) -> None:
        if self.is_needed:
            return  # A goodbye from inside a wrapped function would count as a death.
        with self._lock:
            if link := self.link:
                atexit.unregister(self._at_exit)
                if self._monitor:
                    self._monitor.stop()
                link.pulse_now()
                link.post(Goodbye(code))
                link.close()
                self._forget_link()

    def post(self, event: FromRank) -> None:
        if link := self.link:
            link.post(event)

    def offer(self, message: FromRank) -> None:
        if link := self.link:
            link.offer(message)

    def subscribe(self, kind: type[_M], callback: Callable[[_M], None]) -> Callable[[], None]:
        """Have the link's thread pass on these messages. Returns what ends the subscription."""
        self._subscribers.setdefault(kind, []).append(callback)
        return lambda: self._subscribers[kind].remove(callback)

    def report_fault(self, fault: Fault) -> None:
        if link := self.link:
            if not fault.secondary:
                link.pulse_now()  # The last steps before it.
            link.post(fault)

    def report_gate(self, closed: GateClosed) -> None:
        self._gate = closed
        self.post(closed)

    def report_resumed(self, step: int, source: str, reached: int | None, reason: str) -> None:
        """For the active rank 0, once in each generation, when the state has been restored.

        The collector says in the job's output what was lost and why, so the caller need not.
        """
        reason = clip(reason, limits.LINE_CHARS)
        self._resumed = Resumed(self.generation, step, source, reached, reason)
        self.post(self._resumed)

    @property
    def generation(self) -> int:
        """Also before the link's thread has found out who this process is."""
        ticket = Ticket.find()
        return max(self.activity.generation, ticket.generation if ticket else 0)

    def steps_completed(self) -> StepRange | None:
        """After an abort. Steps that were only queued for a GPU are left out."""
        steps, gate = self.activity.numbers.read(), self._gate
        if steps and steps.last and gate and gate.generation == steps.generation:
            last = steps.last if gate.step is None else min(steps.last, gate.step)
            return StepRange(steps.generation, steps.first, last)
        return steps

    @property
    def last_checkpoint(self) -> str:
        """The newest that a trainer has saved in this run of the job. Empty if there is none."""
        if self._checkpoint is None:
            return os.environ.get(identity.CHECKPOINT_VARIABLE, "")
        return self._checkpoint

    def report_checkpoint(self, path: str) -> None:
        if path != self.last_checkpoint:
            self._checkpoint = path
            self.post(LastCheckpoint(clip(path, limits.TEXT_CHARS)))

    def report_health(self, result: Health) -> None:
        if self._health.get(result.check) != result:
            self._health[result.check] = result
            self.post(result)

    def stand(self, standing: RankStatus, *, tell: bool = True) -> None:
        with self._standing_lock:
            self.standing = standing
            if tell:
                self.post(standing)

    def declare(
        self,
        *,
        hosts_store: bool = False,
        saves_on_request: bool = False,
        reports_resume: bool = False,
        needs_new_process: bool = False,
    ) -> None:
        known = self._traits
        traits = Capabilities(
            known.hosts_store or hosts_store,
            known.saves_on_request or saves_on_request,
            known.reports_resume or reports_resume,
            known.needs_new_process or needs_new_process,
        )
        if traits != known:
            self._traits = traits
            self.post(traits)

    @property
    def saves_on_request(self) -> bool:
        return self._traits.saves_on_request

    @property
    def save_wanted(self) -> bool:
        """An operator's restart waits for a checkpoint. Ranks learn this at different moments."""
        order = self.order
        return order is not None and order.save and order.generation == self.activity.generation

    def report_saved(self, problem: str = "") -> None:
        """The checkpoint is complete on this rank, which should now wait to be restarted."""
        self.post(Saved(self.activity.generation, clip(problem, limits.LINE_CHARS)))

    def renumber(self, placement: Placement) -> None:
        """Who this process will be if its link is started again."""
        if self.identity:
            self.identity = replace(
                self.identity, rank=placement.rank, world_size=placement.world_size
            )

    def introduce(self) -> tuple[Hello, Locator] | None:
        source = self.activity.timings
        alone = source is not None and source.marks > 0 and identity.may_stand_alone()
        who = self.identity = self.identity or identity.identify(last_resort=alone)
        if who is None:
            return None
        ticket = Ticket.find()
        self.activity.generation = ticket.generation if ticket else 0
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
        )
        self._monitor = HealthMonitor(self.report_health, self._set_gpu)
        self._monitor.start()
        starts = who.rank == 0 and ticket is None
        host = who.master if starts else None
        self._locator = Locator(who.job_key, fixed, host, who.single_node, revives=ticket is None)
        return self._hello, self._locator

    def pulse(self) -> Pulse:
        try:
            pulse = self.activity.pulse()
        except Exception as error:  # It reads torch's private state. Silence would be worse.
            warn_once("pulse", f"cannot read this rank's progress ({error!r})")
            return Pulse(self.activity.generation)
        # A stack goes ahead of the finding, once for each standstill.
        stuck = pulse.still >= 2 * self.pulse_seconds and pulse.idle >= self.pulse_seconds
        if stuck and not self._stack_sent:
            self.offer(self.activity.stack())
        self._stack_sent = stuck
        return pulse

    def receive(self, message: FromCollector) -> None:
        match message:
            case Welcome():
                self._welcomed(message)
            case Order():
                self.order = message
                self._locator.revives &= message.action not in ("leave", "stop")
            case Notice():
                log.warning("%s", plain(message.text))
            case Findings():
                self.findings = message.findings
            case StackWanted():
                self.offer(self.activity.stack())
        for callback in list(self._subscribers.get(type(message), ())):
            try:
                callback(message)
            except Exception as error:
                warn_once("subscriber", f"cannot act on {type(message).__name__} ({error!r})")

    def complain(self, problem: str, lasting: bool) -> None:
        who, was_connected = self.identity, bool(self.link and self.link.welcome)
        speaks = who is None or (who.rank if was_connected else who.local_rank) == 0
        if speaks and (was_connected or not self.is_needed):
            warn_once("collector", f"{problem}. Training goes on.")
        else:
            log.debug("%s", problem)

    def _welcomed(self, welcome: Welcome) -> None:
        # It may be a new collector, which has yet to hear all this.
        with self._standing_lock:
            self.post(self.standing)
        self.post(self._traits)
        if closed := self._gate:
            self.post(closed)
        if resumed := self._resumed:
            self.post(resumed)
        for result in list(self._health.values()):
            self.post(result)
        self._stack_sent = False
        if Ticket.find() is None and self.link and self.link.dial:
            ensure_sentinel(self._hello, welcome.run, self.link.dial.address)
            if self._hello.initial_rank == 0 and not self._announced:
                self._announced = True
                log.warning("watch this job with: nvres-top")

    def _set_gpu(self, reading: GpuReading | None) -> None:
        self.activity.gpu = reading

    def _at_exit(self) -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error is not None and self.standing.stage != "left":
            self.report_fault(faults.describe(error, self.activity.generation, ends="rank"))
        self.is_needed = False
        self.stop(0 if error is None else 1)

    def _after_fork(self) -> None:
        self._forked_from_rank |= groups.default_group() is not None
        if self.link:
            self.link.disown()
            # Its sockets belong to the parent, so they must never be finalised here.
            _inherited.append(self.link)
        self._lock = threading.Lock()
        self.identity = None
        self.activity.after_fork()
        self._forget_link()


_inherited: list[Link] = []
SESSION = Session()
