"""The launcher's loop: it makes the collector's newest order true, and reports what happens."""

from collections import deque
from multiprocessing.connection import wait
from signal import Signals

from msgspec.structs import replace

from nvres.agent.node_party import NodeParty
from nvres.launch import signals
from nvres.launch.alone import outcome_alone
from nvres.launch.crew import Crew
from nvres.launch.keeper import Keeper
from nvres.launch.keeper.messages import Forward
from nvres.launch.meeting import Meeting
from nvres.launch.options import Options
from nvres.launch.ports import MasterPort
from nvres.link.connection import Link
from nvres.link.locator import Locator
from nvres.log import log
from nvres.wire import limits
from nvres.wire.codec import FromCollector
from nvres.wire.nodes import Leaving, NodeHello, NodeOrder, Outcome, PortOffer
from nvres.wire.session import Notice
from nvres.wire.text import clip, plain

_TICK_SECONDS = 0.5
_FAREWELL_SECONDS = 2.0


class Node(NodeParty):
    def __init__(
        self, options: Options, hello: NodeHello, meeting: Meeting, keeper: Keeper, crew: Crew
    ) -> None:
        self._options, self._keeper, self._crew = options, keeper, crew
        super().__init__(hello, Locator(meeting.job_key, meeting.collector))
        self._meeting = meeting
        self._inbox = signals.Inbox([*options.stopping, *signals.FORWARDED])
        self._link = Link(self)
        self._order = NodeOrder(serial=0)
        self._outcome: Outcome | None = None
        self._leaving: Leaving | None = None
        self._port = MasterPort()
        self._offered_for: int | None = None
        self._notice = ""
        self._unprinted: deque[str] = deque()

    def receive(self, message: FromCollector) -> None:
        if isinstance(message, NodeOrder):
            self._order = message
            self._inbox.wake()
        elif isinstance(message, Notice):
            self._unprinted.append(message.text)
            self._inbox.wake()

    def complain(self, problem: str, lasting: bool) -> None:
        log.debug("%s", problem)  # The ranks warn, and the outcome says if it came to matter.

    def run(self) -> Outcome:
        """Returns when no worker is left."""
        self._link.start()
        while True:
            # Signals go first: a worker that the same signal has ended did not fail.
            for number in self._inbox.take():
                self._heed(number)
            for exited in self._crew.exits():
                if exited.code is None:
                    self._give_up(exited.summary)
                self._link.post(exited)
            order = self._order  # Read first, since the last order follows the last notice.
            while self._unprinted:
                log.warning("%s", plain(self._unprinted.popleft()))
            if self._outcome is None:
                self._steer(order)
            if self._outcome and not (self._crew.running and self._keeper.alive):
                if self._leaving:
                    self._link.post(replace(self._leaving, done=True))
                self._link.close(_FAREWELL_SECONDS if self._link.connected else 0)
                return self._outcome
            wait([self._inbox.fileno(), self._keeper.fileno()], _TICK_SECONDS)

    def _heed(self, number: Signals) -> None:
        if number not in self._options.stopping:
            self._keeper.ask(Forward(number))
        elif self._outcome is None:
            self._leave(f"nvres-run was stopped by {number.name}", number)
        elif number is Signals.SIGINT:
            self._crew.end_all(grace=0)

    def _give_up(self, problem: str) -> None:
        """This host is in no state to run new workers."""
        if self._outcome is None:
            self._leave(problem)
        else:
            log.warning("%s", problem)

    def _steer(self, order: NodeOrder) -> None:
        if not self._keeper.alive:
            self._leave("nvres-run lost the parent process of its workers")
        elif outcome := order.outcome or self._outcome_alone(order):
            self._outcome = outcome
            self._crew.end_all_but((), self._options.shutdown_timeout)
        else:
            try:
                self._obey(order)
            except OSError as error:
                self._leave(f"nvres-run cannot start workers: {error}")

    def _obey(self, order: NodeOrder) -> None:
        if order.notice != self._notice:
            self._notice = order.notice
            if order.notice:
                log.warning("%s", plain(order.notice))
        self._crew.end_all_but(order.workers, order.grace)
        for exited in self._crew.write_off(order.ending):
            self._link.post(exited)
        if order.offer_port is not None and self._offered_for != order.serial:
            self._offered_for = order.serial
            self._link.post(PortOffer(order.offer_port, self._port.for_launch(order.offer_port)))
        if self._keeper.ready:
            self._crew.start(order.workers)

    def _leave(self, reason: str, signal: Signals | None = None) -> None:
        self._outcome = Outcome(False, reason)
        self._leaving = Leaving(clip(reason, limits.LINE_CHARS), fault=signal is None)
        self._link.post(self._leaving)
        self._crew.end_all(self._options.shutdown_timeout, signal or Signals.SIGTERM)

    def _outcome_alone(self, order: NodeOrder) -> Outcome | None:
        link, meeting = self._link, self._meeting
        if link.connected:
            return None
        silence = link.seconds_alone()
        if not link.welcome and silence > _TICK_SECONDS and meeting.came_too_late():
            log.warning("the job ended before this node could join it")
            return Outcome(True)
        problem = link.problem
        if meeting.round is None and not link.welcome:
            problem += ". If an earlier job closed this rendezvous, choose another --rdzv-id"
        return outcome_alone(
            host=self._hello.host,
            workers=order.workers,
            exits=self._crew.exited,
            silence=float("inf") if link.hopeless else silence,
            patience=self._options.node_timeout,
            problem=problem,
        )
