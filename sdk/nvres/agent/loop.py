"""The agent's loop. It tells a `Supervisor` what happens, and does what that decides."""

import fcntl
import math
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from signal import SIGKILL, SIGTERM

from msgspec.structs import replace

from nvres.agent import signals
from nvres.agent.collector_host import CollectorHost
from nvres.agent.output import HostOutput
from nvres.agent.snapshots import SnapshotServer
from nvres.agent.succession import Following, Succession
from nvres.agent.supervisor import (
    Action,
    AgentUpdate,
    Event,
    LauncherKilled,
    OfferPort,
    Outage,
    RankSupervisor,
    SchedulerSignalled,
    SendSignal,
    StartWorker,
    StoreNews,
    Supervisor,
    Warn,
    WorkerSupervisor,
)
from nvres.link import locator
from nvres.link.connection import Link
from nvres.link.locator import Locator
from nvres.link.relay import AgentSettings, Relay, snapshot_socket_name
from nvres.link.step_numbers import SharedStepNumbers
from nvres.log import log
from nvres.wire import cgroups, limits, stacks
from nvres.wire.address import Address, reserved_port
from nvres.wire.background import BackgroundCall
from nvres.wire.codec import FromCollector
from nvres.wire.failover import Pin, PinSeen, own_interval
from nvres.wire.keys import job_keys
from nvres.wire.logs import Output, OutputLost, OutputWanted
from nvres.wire.nodes import (
    Exited,
    Leaving,
    NodeHello,
    NodeOrder,
    NodePulse,
    OutsideStack,
    OutsideStacksWanted,
    PortOffer,
    Watch,
)
from nvres.wire.preflight import HostChecked, LinkTested
from nvres.wire.processes import ProcessHandle, is_running
from nvres.wire.session import Notice
from nvres.wire.shared_stores import open_store
from nvres.wire.telemetry import Stack
from nvres.wire.text import clip, plain_lines

_TICK_SECONDS = 0.2
_URGENT_TICK_SECONDS = 0.05
_FAREWELL_SECONDS = 2.0
_LAUNCHER_SILENCE_SECONDS = 5.0
_OOM_SAMPLES = 30
"""One a second. A process with much memory takes long to die."""
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8


class Agent:
    pulse_seconds = 1.0

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._signals = signals.SignalQueue([*signals.STOPPING, *signals.FORWARDED])
        self._link = Link(self, Relay(socket.socket(fileno=settings.listener), job_keys()))
        self._locator = Locator(settings.hello.job.key, settings.collector, revives=False)
        self._received: deque[NodeOrder | Notice | Pin | OutputWanted] = deque()
        self._exits = ExitWatcher()
        self._output = HostOutput(None if settings.launcher_pipe is None else os.getppid())
        self._port = MasterPort()
        name = snapshot_socket_name(settings.hello.node, settings.hello.run)
        self._snapshots = SnapshotServer(name, job_keys())
        self._oom_kills = OomKills()
        self._supervisor: Supervisor = RankSupervisor(time.monotonic())
        self._launcher: Connection | None = None
        self._launcher_heard_at = time.monotonic()
        self._host: CollectorHost | None = None
        self._succession: Succession | None = None
        self._pins_seen: list[PinSeen] = []
        if settings.launcher_pipe is not None:
            self._join_launcher(Connection(settings.launcher_pipe))

    def _join_launcher(self, pipe: Connection) -> None:
        saved: AgentUpdate = pipe.recv()
        self._launcher, self._supervisor, self._link.welcome = pipe, saved.supervisor, saved.welcome
        saved.supervisor.resume()
        self._signals.add(saved.supervisor.stopping)
        self._locator.revives = True
        if (backup := self._settings.collector_backup) is not None:
            locator.backups[self._locator.job_key] = backup
        if (spec := self._settings.store) and (hello := self._settings.hello).launcher:
            store = open_store(spec, job_keys())
            self._host = CollectorHost(self._settings, self._link, self._locator, store)
            self._succession = Succession(hello, saved.following, store, BackgroundCall, self._host)
            self._link.quiet_seconds = own_interval(hello.launcher)
            self._host.follow(saved.following.claim)

    def run(self) -> None:
        self._link.outbox.take_over(time.monotonic(), self._supervisor.order)
        self._link.start()
        BackgroundCall(self._snapshots.run, "snapshots")
        while True:
            self._turn()
            if self._supervisor.is_done:
                break
            sources = [self._signals.fileno(), *self._exits.descriptors()]
            sources += [self._launcher.fileno()] if self._launcher else []
            is_seeking = self._succession and self._link.seconds_unanswered() > _TICK_SECONDS
            is_urgent = self._supervisor.terminations or is_seeking
            wait(sources, _URGENT_TICK_SECONDS if is_urgent else _TICK_SECONDS)
        self._link.close(max(0.0, _FAREWELL_SECONDS - self._link.seconds_alone()))
        if self._host:
            self._host.close()

    def _turn(self) -> None:
        supervisor, now = self._supervisor, time.monotonic()
        from_launcher = self._read_launcher(now)
        # The fork server reports these signals too, but that may come after the launcher's own.
        for number in signals.from_scheduler(self._signals.take()):
            supervisor.handle(SchedulerSignalled(number), now)
        for event in from_launcher or ():
            supervisor.handle(event, now)
        while self._received:
            if isinstance(message := self._received.popleft(), Notice):
                self._perform(Warn(message.text))
            elif isinstance(message, Pin):
                self._pin(message)
            elif isinstance(message, OutputWanted):
                piece = self._output.piece(message.request, supervisor.order)
                self._link.offer(Output(message, piece))
            else:
                supervisor.handle(message, now)
        if self._succession:
            self._seek_successor(self._succession, now)
        self._output.follow(supervisor.processes)
        # A launcher knows more of an exit than we can see, but it may be suspended.
        watched = supervisor.overdue(now) if self._launcher else supervisor.processes
        for exited in self._exits.find(watched):
            supervisor.handle(exited, now)
        supervisor.holds_snapshots = not self._snapshots.store.is_empty
        actions = supervisor.advance(now, self._outage())
        self._tell_of_lost_output(now, actions)
        for action in actions:
            self._perform(action)
        if actions or self._pins_seen or from_launcher is not None or supervisor.is_done:
            self._update_launcher(len(from_launcher or ()), actions)
        while self._pins_seen:  # Only now would the next agent keep the promise.
            self._link.offer(self._pins_seen.pop(0))

    def _tell_of_lost_output(self, now: float, actions: list[Action]) -> None:
        """Before any exit is reported, since that may end the job."""
        is_last = self._supervisor.is_done or any(isinstance(each, Exited) for each in actions)
        if loss := self._output.loss(now, is_last=is_last):
            log.warning("%s", loss)
            self._link.post(OutputLost(clip(loss, limits.LINE_CHARS)))

    def _pin(self, pin: Pin) -> None:
        if not self._succession or self._succession.accept(pin):
            self._pins_seen.append(PinSeen(self._settings.hello.node, pin))

    def _seek_successor(self, succession: Succession, now: float) -> None:
        link, supervisor = self._link, self._supervisor
        assert isinstance(supervisor, WorkerSupervisor)
        may_claim = bool(link.welcome) and not (link.hopeless or supervisor.outcome)
        unanswered = link.seconds_unanswered() if link.connected else math.inf
        succession.advance(now, unanswered, may_claim=may_claim)
        if link.welcome and (heartbeat := succession.heartbeat):
            supervisor.handle(StoreNews(heartbeat, succession.is_given_up), now)

    def _perform(self, action: Action) -> None:
        match action:
            case SendSignal():
                signals.send(action)
            case OfferPort(launch):
                self._link.post(PortOffer(launch, self._port.for_launch(launch)))
            case Warn(text):
                log.warning("%s", plain_lines(text))
            case Exited():
                if action.code in (None, -SIGKILL):
                    action = replace(action, oom_kills=self._oom_kills.lately())
                self._link.post(self._output.with_last_lines(action, self._supervisor.order))
            case Leaving() | HostChecked() | LinkTested():
                self._link.post(action)

    def _read_launcher(self, now: float) -> list[Event] | None:
        """None if it has sent nothing. It sends an empty list to see whether we answer."""
        events: list[Event] | None = None
        try:
            while self._launcher and self._launcher.poll():
                events = [*(events or ()), *self._launcher.recv()]
                self._launcher_heard_at = now
        except (EOFError, OSError):
            self._launcher, self._locator.revives = None, False
            return [*(events or ()), LauncherKilled()]
        return events

    def _update_launcher(self, events_handled: int, actions: list[Action]) -> None:
        if self._launcher and isinstance(self._supervisor, WorkerSupervisor):
            start = tuple(action.worker for action in actions if isinstance(action, StartWorker))
            following = self._succession.following if self._succession else Following()
            update = AgentUpdate(
                self._supervisor, self._link.welcome, events_handled, start, following
            )
            with suppress(OSError):  # The next turn notices that it is gone.
                self._launcher.send(update)

    def _outage(self) -> Outage | None:
        link, launcher = self._link, self._settings.hello.launcher
        is_cut_off = self._succession and self._succession.job_goes_on and not link.hopeless
        if link.connected or (is_cut_off and link.welcome):
            return None
        problem, has_ended = link.problem, False
        if launcher and launcher.first_rank is None and not link.welcome:
            problem += ". If an earlier job closed this rendezvous, choose another --rdzv-id"
            has_ended = link.seconds_alone() > 0.5 and self._has_job_ended()
        seconds = float("inf") if link.hopeless else link.seconds_alone()
        lacks_store = self._succession is not None and self._succession.heartbeat is None
        return Outage(seconds, problem, has_ended, self._succession is not None, lacks_store)

    def _has_job_ended(self) -> bool:
        """For a node that came late. etcd outlives a job, so there it may be a new one's node."""
        if self._succession and self._settings.store and self._settings.store.kind == "home":
            return bool(self._succession.heartbeat and self._succession.heartbeat.has_ended)
        store = self._settings.rendezvous_store
        return store is not None and _is_gone(store)

    # What the link asks of its owner, on the link's thread.

    def introduce(self) -> tuple[NodeHello, Locator]:
        return self._settings.hello, self._locator

    def pulse(self) -> NodePulse | None:
        """A node whose launcher is frozen can start no worker, so it should count as silent."""
        self._oom_kills.sample()
        is_silent = time.monotonic() - self._launcher_heard_at > _LAUNCHER_SILENCE_SECONDS
        return None if self._launcher and is_silent else NodePulse()

    def receive(self, message: FromCollector) -> None:
        if isinstance(message, NodeOrder | Notice | Pin | OutputWanted):
            self._received.append(message)
            self._signals.wake()
        elif isinstance(message, OutsideStacksWanted):
            BackgroundCall(partial(self._read_stacks, message), "stacks")

    def _read_stacks(self, wanted: OutsideStacksWanted) -> None:
        for incarnation, pid in wanted.processes:
            if incarnation not in self._supervisor.processes:
                continue
            try:
                frames = stacks.read_from_outside(pid)
                doing = stacks.standstill_of(frames, "running" if is_running(pid) else "blocked")
                stack = Stack(stacks.format_stack(frames), doing)
                self._link.offer(OutsideStack(incarnation, stack))
            except OSError as error:
                problem = clip(f"its stack cannot be read: {error}", limits.LINE_CHARS)
                self._link.offer(OutsideStack(incarnation, problem=problem))

    def complain(self, problem: str, lasting: bool) -> None:
        log.debug("%s", problem)  # The ranks warn, and the outcome says if it came to matter.


class ExitWatcher:
    """Notices the exits of processes that are not our children."""

    def __init__(self) -> None:
        self._pidfds: dict[int, int] = {}
        """By incarnation. Where the kernel or Python is too old for them, ticks have to do."""
        self._steps: dict[int, SharedStepNumbers] = {}

    def descriptors(self) -> list[int]:
        """Each becomes readable when its process exits."""
        return list(self._pidfds.values())

    def find(self, processes: Mapping[int, Watch]) -> list[Exited]:
        for incarnation in self._pidfds.keys() - processes.keys():
            os.close(self._pidfds.pop(incarnation))
        for incarnation in self._steps.keys() - processes.keys():
            self._steps.pop(incarnation).close()
        exits = []
        for incarnation, watch in processes.items():
            if incarnation not in self._steps:
                self._steps[incarnation] = SharedStepNumbers.of_process(watch.pid)
            if incarnation not in self._pidfds:
                with suppress(OSError, AttributeError):
                    self._pidfds[incarnation] = os.pidfd_open(watch.pid)
            if not (process := ProcessHandle(watch.pid, watch.born)).is_alive:
                code = process.exit_code
                code = self._code(incarnation) if code is None else code
                exits.append(Exited(incarnation, code, steps=self._steps.pop(incarnation).close()))
        # A launcher answers a death with SIGTERM to the others, and the first to be told is blamed.
        return sorted(exits, key=lambda exited: exited.code == -SIGTERM)

    def _code(self, incarnation: int) -> int | None:
        """From Linux 6.15, a pidfd has the exit code even after the parent has reaped it."""
        with suppress(OSError, KeyError):
            request = struct.pack("Q56x", _PIDFD_INFO_EXIT)
            info = fcntl.ioctl(self._pidfds[incarnation], _PIDFD_GET_INFO, request)
            known, status = struct.unpack("Q52xi", info)
            if known & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
        return None


class OomKills:
    """Follows how many processes of this cgroup the kernel has killed for memory."""

    def __init__(self) -> None:
        self._counts = deque([cgroups.oom_kills()], maxlen=_OOM_SAMPLES)

    def sample(self) -> None:
        self._counts.append(cgroups.oom_kills())

    def lately(self) -> int | None:
        before, now = self._counts[0], cgroups.oom_kills()
        return None if before is None or now is None else max(now - before, 0)


class MasterPort:
    """Reserves a fresh MASTER_PORT for each launch."""

    def __init__(self) -> None:
        self._reservation = ExitStack()
        self._launch: int | None = None
        self._port = 0

    def for_launch(self, launch: int) -> int:
        if launch != self._launch:
            # The last port is let go only afterwards, so that the new one differs from it.
            with self._reservation.pop_all():
                self._port = self._reservation.enter_context(reserved_port())
            self._launch = launch
        return self._port


def _is_gone(store: Address) -> bool:
    try:
        socket.create_connection((store.host, store.port), timeout=1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
