"""The agent's decisions. Orders, exits, signals and the time go in, and actions come out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from signal import Signals

from msgspec.structs import replace

from nvres.agent.succession import Following
from nvres.wire import limits
from nvres.wire.failover import Heartbeat
from nvres.wire.nodes import Exited, Launcher, Leaving, NodeOrder, Outcome, Watch, Worker
from nvres.wire.preflight import HostChecked, LinkTested, Probe
from nvres.wire.session import Welcome
from nvres.wire.termination import Termination
from nvres.wire.text import clip, name_ranks

ORPHANED_GRACE_SECONDS = 5.0
"""From TERM to KILL, for the workers of a launcher that was killed."""
_OVERDUE_SECONDS = 5.0
_UNKILLABLE_SECONDS = 20.0
_BROADCAST_SECONDS = 1.0
_IDLE_SECONDS = 10.0
_HOLDING_SECONDS = 1800.0
_SECONDS_TO_REPORT_SUCCESS = 3.0
_LEAST_SECONDS_TO_FIND_COLLECTOR = 10.0
_CUT_OFF = "this node is cut off, and the job has gone on without it; it waits to become a spare"


# Events. Besides these, there are the collector's `NodeOrder`, a process's `Exited`, and the
# answers of --preflight's probes.


@dataclass(frozen=True)
class ForkServerReady:
    pass


@dataclass(frozen=True)
class WorkerStarted:
    incarnation: int
    pid: int
    born: int


@dataclass(frozen=True)
class LauncherSignalled:
    signal: Signals


@dataclass(frozen=True)
class LauncherFailed:
    """The launcher can run no further worker on this host."""

    reason: str


@dataclass(frozen=True)
class LauncherKilled:
    pass


@dataclass(frozen=True)
class SchedulerSignalled:
    """Slurm has sent this signal to every process of the step, so the workers have it already."""

    signal: Signals


@dataclass(frozen=True)
class StoreNews:
    """What the job's store shows to a node that has no answer from the collector."""

    heartbeat: Heartbeat
    is_given_up: bool


@dataclass(frozen=True)
class Outage:
    """The agent has no collector."""

    seconds: float
    problem: str
    job_has_ended: bool = False
    """This node came late, and the others have left."""
    may_move: bool = False
    """Another node may be about to start a collector."""
    may_be_replaced: bool = False
    """The job's store is out of reach too, so the job may have gone on without this node."""


# Actions. Besides these, `Exited`, `Leaving` and those answers are to be sent to the collector.


@dataclass(frozen=True)
class StartWorker:
    worker: Worker


@dataclass(frozen=True)
class SendSignal:
    process: Watch
    signal: Signals
    to_group: bool = False


@dataclass(frozen=True)
class OfferPort:
    launch: int


@dataclass(frozen=True)
class ProbeChanged:
    """The launcher is to hear of the order's new probe at once."""


@dataclass(frozen=True)
class Warn:
    text: str


ProbeAnswer = HostChecked | LinkTested
LauncherEvent = (
    ForkServerReady
    | WorkerStarted
    | Exited
    | LauncherSignalled
    | LauncherFailed
    | SchedulerSignalled
    | ProbeAnswer
)
Event = NodeOrder | LauncherEvent | LauncherKilled | StoreNews
Action = StartWorker | SendSignal | OfferPort | ProbeChanged | Warn | Exited | Leaving | ProbeAnswer


class Supervisor(ABC):
    """`handle` takes what has happened, and `advance` returns what to do about it."""

    def __init__(self) -> None:
        self.order = NodeOrder(serial=0)
        self.processes: dict[int, Watch] = {}
        """The living processes, by incarnation."""
        self.terminations: dict[int, Termination] = {}
        self.is_done = self.holds_snapshots = False
        self._gone: set[int] = set()
        self._actions: list[Action] = []

    @abstractmethod
    def handle(self, event: Event, now: float) -> None: ...

    def advance(self, now: float, outage: Outage | None = None) -> list[Action]:
        self._decide(now, outage)
        actions, self._actions = self._actions, []
        return actions

    def overdue(self, now: float) -> dict[int, Watch]:
        """The processes that were killed a while ago, and whose exit nobody has reported."""
        return {
            incarnation: self.processes[incarnation]
            for incarnation, termination in self.terminations.items()
            if termination.seconds_since_kill(now) > _OVERDUE_SECONDS
        }

    @abstractmethod
    def _decide(self, now: float, outage: Outage | None) -> None: ...

    def _send_signals_due(self, now: float, *, to_group: bool) -> None:
        for incarnation, termination in self.terminations.items():
            if process := self.processes.get(incarnation):
                due = termination.signals_due(now)
                self._actions += [SendSignal(process, number, to_group) for number in due]

    def _report_exit(self, exited: Exited) -> None:
        self.processes.pop(exited.incarnation, None)
        self.terminations.pop(exited.incarnation, None)
        self._gone.add(exited.incarnation)
        self._actions.append(exited)


class RankSupervisor(Supervisor):
    """For ranks that something other than `nvres-run` started. The order lists their processes."""

    def __init__(self, now: float) -> None:
        super().__init__()
        self._needed_at = now
        self._exits: dict[int, Exited] = {}

    def handle(self, event: Event, now: float) -> None:
        if isinstance(event, Exited):
            self._exits[event.incarnation] = event
            self._report_exit(event)
        elif isinstance(event, NodeOrder):
            listed, self.order = {watch.incarnation for watch in self.order.watch}, event
            for watch in event.watch:
                if watch.incarnation in self._exits.keys() - listed:
                    # A new collector may have heard of the exit before it knew the process.
                    self._actions.append(self._exits[watch.incarnation])
                elif watch.incarnation not in self._gone:
                    self.processes[watch.incarnation] = watch
                    if watch.end:
                        termination = Termination(now + event.grace)
                        self.terminations.setdefault(watch.incarnation, termination)

    def _decide(self, now: float, outage: Outage | None) -> None:
        self._send_signals_due(now, to_group=False)
        if self.processes:
            self._needed_at = now
            return
        # The ranks of the next generation may need the snapshots, and take minutes to start.
        idle, alone = (
            (_HOLDING_SECONDS, _IDLE_SECONDS) if self.holds_snapshots else (_IDLE_SECONDS, 0)
        )
        is_left_alone = self._gone and outage and outage.seconds >= alone
        if self.order.outcome or is_left_alone or now > self._needed_at + idle:
            self.is_done = True


class WorkerSupervisor(Supervisor):
    """Under `nvres-run`. It makes the node's workers match the list in the order.

    The launcher keeps a copy of this object, from which a new agent carries on.
    """

    def __init__(self, host: str, launcher: Launcher, stopping: tuple[Signals, ...]) -> None:
        super().__init__()
        self.stopping = stopping
        """The signals that stop the job. The launcher's other signals are passed on."""
        self.outcome: Outcome | None = None
        """Once this is set, the workers are being ended and no other is started."""
        self._host, self._launcher = host, launcher
        self._running: dict[int, Worker] = {}
        self._exits: dict[int, Exited] = {}
        """In their order, until an order shows that the collector has heard of them."""
        self._leaving: Leaving | None = None
        self.probe: Probe | None = None
        """What the launcher should be running for --preflight."""
        self._answers: list[ProbeAnswer] = []
        self._can_start = False
        self._offered_for: NodeOrder | None = None
        self._notice = ""
        self._broadcast_at: dict[Signals, float] = {}

    def resume(self) -> None:
        """In a new agent. The last one may have died before its reports arrived."""
        self._actions += [*([self._leaving] if self._leaving else []), *self._exits.values()]
        self._actions += self._answers
        self._offered_for, self.is_done = None, False

    def handle(self, event: Event, now: float) -> None:
        match event:
            case NodeOrder():
                self.order = event
                listed = {*event.ending, *(worker.incarnation for worker in event.workers)}
                self._exits = {n: exited for n, exited in self._exits.items() if n in listed}
                self._kill(self._running.keys() - listed, now)
            case StoreNews():
                self._follow_store(event, now)
            case ForkServerReady():
                self._can_start = True
            case WorkerStarted(incarnation, pid, born):
                self.processes[incarnation] = Watch(incarnation, pid, born)
            case Exited() if event.incarnation in self._running:
                self._report_exit(event)
            case HostChecked() | LinkTested():
                self._answers.append(event)
                self._actions.append(event)
            case SchedulerSignalled():
                self._broadcast_at[event.signal] = now
            case LauncherSignalled():
                self._pass_on(event.signal, now)
            case LauncherFailed():
                self._fail(event.reason, now)
            case LauncherKilled():
                self._leave("nvres-run was killed", now + ORPHANED_GRACE_SECONDS)
                for unstarted in self._running.keys() - self.processes.keys():
                    self._report_exit(Exited(unstarted))

    def _decide(self, now: float, outage: Outage | None) -> None:
        if self.outcome is None:
            self.outcome = self.order.outcome or (self._conclude_alone(outage) if outage else None)
            if self.outcome:
                if outage and outage.may_be_replaced and not self.order.outcome:
                    self._kill(self._running, now)
                self._end_all_but((), now + self._launcher.shutdown_timeout)
            else:
                self._obey(self.order, now)
        if (probe := None if self.outcome else self.order.probe) != self.probe:
            self.probe, self._answers = probe, []
            self._actions.append(ProbeChanged())
        self._send_signals_due(now, to_group=True)
        # A second signal could interrupt the save that the scheduler's has begun.
        had = {n for n, at in self._broadcast_at.items() if now - at < _BROADCAST_SECONDS}
        self._actions = [
            a for a in self._actions if not (isinstance(a, SendSignal) and a.signal in had)
        ]
        self._give_up_on_unkillable(now)
        if self.outcome and not self._running and not self.is_done:
            self.is_done = True
            if self._leaving:
                self._actions.append(replace(self._leaving, done=True))

    def _obey(self, order: NodeOrder, now: float) -> None:
        if order.notice and order.notice != self._notice:
            self._actions.append(Warn(order.notice))
        self._notice = order.notice
        self._end_all_but(order.workers, now + order.grace)
        for incarnation in order.ending:
            if incarnation not in self._running and incarnation not in self._gone:
                self._report_exit(Exited(incarnation))  # It was never started, and never will be.
        if order.offer_port is not None and order is not self._offered_for:
            self._offered_for = order
            self._actions.append(OfferPort(order.offer_port))
        # Whoever had a local rank holds its GPU's memory until it has exited.
        taken = {worker.local_rank for worker in self._running.values()}
        for worker in order.workers if self._can_start else ():
            if worker.local_rank not in taken and worker.incarnation not in self._gone:
                self._running[worker.incarnation] = worker
                self._actions.append(StartWorker(worker))

    def _follow_store(self, news: StoreNews, now: float) -> None:
        # A heartbeat on a full disk may be from before the node was taken back.
        if news.is_given_up and news.heartbeat.order > (self.order.term, self.order.serial):
            self.order = replace(self.order, workers=(), ending=(), notice=_CUT_OFF)
            self._kill(self._running, now)
        if news.heartbeat.has_ended and not self.order.outcome:
            self.order = replace(self.order, outcome=news.heartbeat.outcome)

    def _kill(self, given_up: Iterable[int], now: float) -> None:
        """Others have their ranks by now, so they get no time to save over those ranks' work."""
        for incarnation in given_up:
            self.terminations.setdefault(incarnation, Termination(now, begun=True)).kill_at = now

    def _end_all_but(self, wanted: tuple[Worker, ...], kill_at: float) -> None:
        for incarnation in self._running.keys() - {worker.incarnation for worker in wanted}:
            self.terminations.setdefault(incarnation, Termination(kill_at))

    def _report_exit(self, exited: Exited) -> None:
        self._running.pop(exited.incarnation, None)
        self._exits[exited.incarnation] = exited
        super()._report_exit(exited)

    def _pass_on(self, number: Signals, now: float) -> None:
        if number not in self.stopping:
            self._actions += [SendSignal(each, number) for each in self.processes.values()]
        elif self.outcome is None:
            reason = f"nvres-run was stopped by {number.name}"
            kill_at = now + self._launcher.shutdown_timeout
            self._leave(reason, kill_at, number, fault=False)
        elif number is Signals.SIGINT:  # A second Ctrl-C does not wait.
            for termination in self.terminations.values():
                termination.kill_at = now

    def _fail(self, reason: str, now: float) -> None:
        if self.outcome is None:
            self._leave(reason, now + self._launcher.shutdown_timeout)
        elif reason != self.outcome.summary:
            self._actions.append(Warn(reason))

    def _leave(
        self, reason: str, kill_at: float, signal: Signals = Signals.SIGTERM, *, fault: bool = True
    ) -> None:
        """Takes the node out of the job. Workers that are being ended get the new deadline too."""
        self.outcome = Outcome(False, reason)
        self._leaving = Leaving(clip(reason, limits.LINE_CHARS), fault)
        self._actions.append(self._leaving)
        for incarnation in self._running:
            termination = self.terminations.setdefault(incarnation, Termination(kill_at, signal))
            termination.kill_at = kill_at

    def _give_up_on_unkillable(self, now: float) -> None:
        for incarnation, termination in list(self.terminations.items()):
            if termination.seconds_since_kill(now) > _UNKILLABLE_SECONDS:
                pid = self.processes[incarnation].pid
                problem = f"worker process {pid} is stuck in the kernel and survives SIGKILL"
                self._fail(problem, now)
                self._report_exit(Exited(incarnation, summary=problem))

    def _conclude_alone(self, outage: Outage) -> Outcome | None:
        """None while training goes on, or while the collector may yet return."""
        patience = self._launcher.node_timeout
        if outage.job_has_ended:
            self._actions.append(Warn("the job ended before this node could join it"))
            return Outcome(True)
        ranks = {worker.incarnation: worker.rank for worker in self.order.workers}
        if not ranks:
            waited = outage.seconds >= max(patience, _LEAST_SECONDS_TO_FIND_COLLECTOR)
            return Outcome(False, outage.problem) if waited else None
        ended = [exited for exited in self._exits.values() if exited.incarnation in ranks]
        failed = [exited for exited in ended if exited.code != 0]
        if not failed:
            waited = outage.seconds >= min(patience, _SECONDS_TO_REPORT_SUCCESS)
            return Outcome(True) if waited and len(ended) == len(ranks) else None
        if outage.seconds < max(patience, outage.may_move * _LEAST_SECONDS_TO_FIND_COLLECTOR):
            return None
        first = min(failed, key=lambda exited: exited.secondary)
        alike = [ranks[e.incarnation] for e in failed if e.in_words() == first.in_words()]
        return Outcome(
            False,
            f"{name_ranks(alike)} on {self._host}: {first.in_words()}\n"
            f"The job stopped because a restart needs the collector: {outage.problem}.",
            first.traceback,
        )


@dataclass(frozen=True)
class AgentUpdate:
    """What an agent sends its launcher after each turn.

    The workers to start come in one piece with the state that counts them as started, so none is
    started twice or left out, whenever the agent dies.
    """

    supervisor: WorkerSupervisor
    welcome: Welcome | None = None
    """With it, a new agent rejoins the same run, and can start a dead collector again."""
    events_handled: int = 0
    start: tuple[Worker, ...] = ()
    following: Following = Following()  # noqa: RUF009
