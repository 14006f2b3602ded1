"""`Link`: the background thread that connects a rank or an agent to the collector.

A rank's link goes through its host's agent whenever that works, and else dials the collector.
An agent's link always dials, and carries its ranks' frames too.
"""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import zmq
from msgspec.structs import replace

from nvres import descriptors
from nvres.link import job_urls
from nvres.link.batcher import is_answer
from nvres.link.locator import Locator
from nvres.link.outbox import Outbox
from nvres.link.relay import AgentClient, Relay
from nvres.log import log
from nvres.wire import batches, codec
from nvres.wire.address import Address, Unresolved
from nvres.wire.codec import FromCollector, Packet, ToCollector
from nvres.wire.errors import NvresError
from nvres.wire.keys import job_keys
from nvres.wire.nodes import NodeHello, NodeOrder
from nvres.wire.restarts import Hello, Order
from nvres.wire.session import Ack, HelloWanted, Notice, NoticeSeen, Refused, Welcome
from nvres.wire.sockets import Context, Dial, Endpoint

_RETRY_SECONDS = 0.1
_HELLO_SECONDS = 1.0
_HELLOS_PER_SECOND = 5_000
"""A large job's ranks wait longer to repeat their hellos, or a collector would never catch up."""
_PATIENCE_SECONDS = 15.0
_LOOK_UP_SECONDS = 1.0
_STRETCH = 1.01
"""Pulses measure stalls. With this, jitter does not leave n of them just short of n intervals."""
_OVERLAP_SECONDS = 0.5
"""A rank that moves to its agent keeps its own connection this long, for what is on its way."""
_QUIET_SECONDS = 10.0
"""A collector that has said nothing for this long is asked for an answer."""
_ANSWER_SECONDS = 20.0
"""A host that vanishes closes no connection, so one that brings no answer is made anew."""


class LinkOwner(Protocol):
    """The rank or agent that a link belongs to. Its methods are called on the link's thread."""

    pulse_seconds: float

    def introduce(self) -> tuple[Hello | NodeHello, Locator] | None:
        """The link asks again for as long as this returns None."""

    def pulse(self) -> ToCollector | None:
        """None skips a pulse."""

    def receive(self, message: FromCollector) -> None:
        """Gets every welcome, each order that is newer than the last, and all other answers."""

    def complain(self, problem: str, lasting: bool) -> None:
        """A `lasting` problem, such as a wrong key, needs the user."""


class Link:
    def __init__(self, owner: LinkOwner, relay: Relay | None = None) -> None:
        self.welcome: Welcome | None = None
        """The last welcome, which is kept while disconnected."""
        self.collector: Endpoint | None = None
        self.connected = False
        """The collector knows this process. A change of route does not interrupt this."""
        self.problem = "no collector has answered yet"
        self.hopeless = False
        """Waiting will not solve `problem`."""
        self.while_alone: Callable[[], None] | None = None
        """Called about once a second while there is no collector."""
        self.quiet_seconds = _QUIET_SECONDS
        self.outbox = Outbox()
        self._owner, self._relay = owner, relay
        self._id = batches.new_link_id()
        self._dial: Dial | None = None
        self._agent: AgentClient | None = None
        self._via_agent = False
        self._posted: deque[tuple[ToCollector | None, bool]] = deque()
        """Messages from other threads, each with whether it must arrive. None means a pulse."""
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._pace = 0.0
        self._pulse_at = self._hello_at = self._search_at = self._look_up_at = 0.0
        self._heard_at = self._hang_up_at = self._routine_pulse_at = 0.0
        self._asked_at: float | None = None
        """Since when the collector has owed an answer."""
        self._alone_since = time.monotonic()
        self._close_by: float | None = None
        self._has_moved = False
        self._thread = threading.Thread(target=self._run, name="nvres-link", daemon=True)

    def __del__(self, close: object = os.close) -> None:
        close(self._wakeup)  # type: ignore[operator]

    # For any thread.

    def start(self) -> None:
        self._thread.start()

    def post(self, event: ToCollector) -> None:
        """Deliver an event once and in order, however long that takes. Never blocks."""
        self._posted.append((event, True))
        os.eventfd_write(self._wakeup, 1)

    def offer(self, message: ToCollector) -> None:
        """Send a message if there is a connection, else drop it. Never blocks."""
        self._posted.append((message, False))
        os.eventfd_write(self._wakeup, 1)

    def pulse_now(self, wait: float = 0) -> None:
        """Send a pulse ahead of whatever is posted next."""
        self._posted.append((None, False))
        os.eventfd_write(self._wakeup, 1)
        deadline = time.monotonic() + wait
        while self._posted and self.connected and time.monotonic() < deadline:
            time.sleep(0.0002)

    def pulse_within(self, seconds: float) -> None:
        """The pulse counts as routine, so the agent merges it with those of the other ranks."""
        due = min(self._pulse_at, time.monotonic() + max(seconds, self._pace))
        self._pulse_at = self._routine_pulse_at = due
        os.eventfd_write(self._wakeup, 1)

    def seconds_alone(self) -> float:
        return 0.0 if self.connected else time.monotonic() - self._alone_since

    def seconds_unanswered(self) -> float:
        asked_at = self._asked_at
        return time.monotonic() - asked_at if self.connected and asked_at else self.seconds_alone()

    def follow_locator(self) -> None:
        """The collector has moved, and the locator has its new address."""
        self._has_moved = True
        os.eventfd_write(self._wakeup, 1)

    def close(self, seconds: float = 1.0) -> None:
        """Spend at most this long on delivering what was posted."""
        self._close_by = time.monotonic() + seconds
        os.eventfd_write(self._wakeup, 1)
        self._thread.join(seconds + 0.2)

    def disown(self) -> None:
        """In a forked child: let go of the connection, which would else outlive the parent."""
        if self._dial and self._dial.descriptor is not None:
            descriptors.drop_connection(self._dial.descriptor, self._dial.address.port)
        if self._agent:
            self._agent.disown()

    # The link's own thread.

    def _run(self) -> None:
        context: Context | None = None
        try:
            while (introduction := self._owner.introduce()) is None:
                if self._close_by is not None:
                    return
                self._sleep(2 * _RETRY_SECONDS)
            self._hello, self._locator = introduction
            self._keys = job_keys()
            self._notify = job_urls.for_hello(self._hello)
            self._alone_since = time.monotonic()
            self._context = context = zmq.Context()
            self._serve()
        except Exception as error:
            log.debug("the link failed", exc_info=True)
            self._trouble(str(error) if isinstance(error, NvresError) else repr(error))
        finally:
            self.connected = False
            self._replace_dial(None)
            if self._agent:
                self._agent.channel.close()
            if context:
                context.destroy(linger=0)

    def _serve(self) -> None:
        while not self._done():
            now = time.monotonic()
            if self._has_moved:
                self._has_moved = self.connected = self.hopeless = False
                self._alone_since = self._search_at = now
                self._replace_dial(None)
            self._choose_route(now)
            if not self.connected:
                self._seek(now)
            self._transmit(now)
            if self._relay:
                self._forward(self._relay)
            self._listen(self._seconds_to_wait(time.monotonic()))
            if self.connected and self.collector and self._is_unanswered():
                self._lose(f"the collector at {self.collector.address} does not answer")

    def _done(self) -> bool:
        if self._close_by is None:
            return False
        if self.connected:
            self._pulse_at = 0  # A pulse is what gets an acknowledgement.
        delivered = not self.outbox and not self._posted
        return delivered or self.hopeless or time.monotonic() >= self._close_by

    def _seconds_to_wait(self, now: float) -> float:
        waits = [self._pulse_at - now if self.connected and self._is_open else _RETRY_SECONDS]
        if self._agent:
            waits.append(self._agent.seconds_to_check(now))
        if self._relay:
            waits.append(self._relay.batcher.send_at - now)
        if self._close_by is not None:
            waits.append(0.02)
        return max(min(waits), 0)

    def _sleep(self, seconds: float) -> None:
        waiter = select.poll()
        waiter.register(self._wakeup, select.POLLIN)
        if waiter.poll(seconds * 1000):
            os.eventfd_read(self._wakeup)

    # Choosing between the agent and a connection of our own.

    @property
    def _is_open(self) -> bool:
        return self._via_agent or bool(self._dial and self._dial.is_open)

    def _choose_route(self, now: float) -> None:
        agent = self._agent = self._agent or self._find_agent()
        if agent is None:
            return
        agent.check(now, may_start=self.connected and self._close_by is None)
        if agent.collector:
            self.collector, self._locator.first_host = agent.collector, agent.collector.first_host
            if not self._via_agent:
                self._via_agent, self._hang_up_at = True, now + _OVERLAP_SECONDS
                self._start_over()
            elif self._dial and now >= self._hang_up_at:
                self._replace_dial(None)
        elif self._via_agent and (last := self.collector):
            self._via_agent = False
            if self._dial is None:
                self._replace_dial(Dial(self._context, last.address, self._keys, last.numeric))
            self._asked_at = now
            self._start_over()

    def _find_agent(self) -> AgentClient | None:
        """A launcher's agent is there before its ranks. Any other belongs to one run."""
        hello = self._hello
        if not isinstance(hello, Hello) or self._close_by is not None:
            return None
        if hello.launched and self._locator.fixed:
            run, address = "", self._locator.fixed
        elif not hello.launched and self.welcome and self.collector:
            run, address = self.welcome.run, self.collector.address
        else:
            return None
        of_agent = NodeHello(job=hello.job, host=hello.host, node=hello.node, run=run)
        return AgentClient(self._context, self._keys, self._id, of_agent, address)

    def _start_over(self) -> None:
        """On a new route. The pulse shows the collector the way, and fetches any missed order."""
        self._hello_at = self._pulse_at = 0
        self.outbox.rewind()

    # Finding the collector.

    def _seek(self, now: float) -> None:
        self._asked_at = self._asked_at or now
        awaits_agent = self._agent and self._agent.is_expected(now - self._alone_since)
        if now >= self._search_at and (self._dial or not awaits_agent):
            self._search_at = now + max(_RETRY_SECONDS, min(1.0, (now - self._alone_since) / 4))
            if not self._via_agent:
                self._redial()
            if watchdog := self.while_alone:
                watchdog()
        if self._is_open and now >= self._hello_at:
            size = self._hello.world_size if isinstance(self._hello, Hello) else 0
            self._hello_at = now + max(_HELLO_SECONDS, size / _HELLOS_PER_SECOND)
            run = self.welcome.run if self.welcome else self._hello.run
            self._send(self.outbox.wrap(replace(self._hello, run=run, notify=self._notify)))
        if now - self._alone_since > _PATIENCE_SECONDS and not self.hopeless:
            self._owner.complain(self.problem, False)

    def _redial(self) -> None:
        try:
            address = self._locator.find(self._dial, self.welcome, self.seconds_alone())
            if address is None:
                self.problem = self._locator.why_not_found()
            elif (dial := self._dial) is None or dial.address != address:
                self._replace_dial(Dial(self._context, address, self._keys))
                self.problem = (
                    f"no collector answers at {address}; start one there with "
                    "`nvres collector`, or correct NVRES_COLLECTOR"
                )
            elif (is_unanswered := self._is_unanswered()) or dial.descriptor is None:
                numeric = self._look_up_again(dial)
                if is_unanswered or numeric != dial.numeric:
                    self._replace_dial(Dial(self._context, address, self._keys, numeric))
        except Unresolved as error:
            self.problem = str(error)
        except NvresError as error:
            self._trouble(str(error))

    def _look_up_again(self, dial: Dial) -> Address:
        """A collector may come back under its name with another address, as a pod does."""
        if time.monotonic() >= self._look_up_at:
            self._look_up_at = time.monotonic() + _LOOK_UP_SECONDS
            with suppress(Unresolved):
                return dial.address.resolved()
        return dial.numeric

    def _replace_dial(self, dial: Dial | None) -> None:
        old, self._dial, self._asked_at = self._dial, dial, None
        if dial:
            self.collector = Endpoint(dial.address, dial.numeric, self._locator.first_host)
        if old:
            old.close()

    def _is_unanswered(self) -> bool:
        if self._asked_at is None or time.monotonic() - self._asked_at < _ANSWER_SECONDS:
            return False
        # The answer may be waiting, if this thread was held up.
        route = self._agent.channel if self._agent and self._via_agent else self._dial
        return not (route and route.socket.poll(0))

    # Sending.

    def _transmit(self, now: float) -> None:
        if self.connected and not self._is_open:
            return  # The new route is about to open, or the link will count as lost.
        while self._posted:
            message, reliable = self._posted[0]
            if message and reliable:
                self.outbox.add(message)
            elif self.connected and (message := message or self._owner.pulse()):
                self._send(self.outbox.wrap(message))
            self._posted.popleft()
        if self.connected:
            for packet in self.outbox.due():
                self._send(packet, can_wait=is_answer(packet))
            if now >= self._pulse_at:
                self._pulse(now)

    def _pulse(self, now: float) -> None:
        is_routine = self._pulse_at == self._routine_pulse_at != 0
        interval = min(max(self._owner.pulse_seconds, self._pace), _QUIET_SECONDS) * _STRETCH
        # A host's processes share this clock, so they pulse together and can share a message.
        self._pulse_at = self._routine_pulse_at = (now // interval + 1) * interval
        if (pulse := self._owner.pulse()) is None:
            return
        if now - self._heard_at < self.quiet_seconds:
            self._send(self.outbox.wrap(pulse), can_wait=is_routine)
        else:
            self._send(self.outbox.wrap_as_question(pulse), can_wait=is_routine)
            self._asked_at = self._asked_at or time.monotonic()

    def _send(self, packet: Packet, *, can_wait: bool = False) -> None:
        frame = codec.encode(packet)
        if self._agent and self._via_agent:
            self._agent.send(frame, can_wait=can_wait)
        elif self._relay:
            self._relay.batcher.add(self._id, frame, time.monotonic(), can_wait=can_wait)
        elif self._dial:
            self._dial.send(batches.pack([(self._id, frame)]))

    def _forward(self, relay: Relay) -> None:
        relay.set_collector(self.collector if self.connected else None)
        for batch in relay.batcher.take(time.monotonic()):
            if self._dial:
                self._dial.send(batch)

    # Receiving.

    def _listen(self, seconds: float) -> None:
        handlers: dict[Any, Callable[[], object]] = {}
        handlers[self._wakeup] = partial(os.eventfd_read, self._wakeup)
        if agent := self._agent:
            handlers[agent.channel.socket] = partial(self._read_agent, agent)
            handlers[agent.channel.monitor] = lambda: agent.follow_news(time.monotonic())
        if dial := self._dial:
            handlers[dial.socket] = partial(self._read_dial, dial)
            handlers[dial.monitor] = partial(self._follow_news, dial)
        if relay := self._relay:
            handlers[relay.server.zap] = partial(relay.server.authorise, batches.MOST_FRAMES)
            handlers[relay.server.socket] = relay.read_ranks
        sources = [(source, zmq.POLLIN) for source in handlers]
        for source, _ in zmq.zmq_poll(sources, int(seconds * 1000) + 1):
            handlers[source]()

    def _read_agent(self, agent: AgentClient) -> None:
        for frame in agent.received():
            self._read(frame)

    def _read_dial(self, dial: Dial) -> None:
        for frame in dial.received():
            if not frame.startswith(batches.PREFIX):
                self._read(frame)  # The collector refuses the whole connection, and says why.
                continue
            for receivers, inner in batches.unpack_deliveries(frame):
                for receiver in receivers:
                    if receiver == self._id:
                        self._read(inner)
                    elif self._relay:
                        self._relay.server.send(receiver, inner)

    def _follow_news(self, dial: Dial) -> None:
        happened = dial.news()
        if self._via_agent:
            return
        for news in happened:
            if news == "open":
                self._start_over()
            elif news in ("closed", "absent"):
                self._lose(f"lost the collector at {dial.address}")
        if dial.key_is_wrong:
            self.problem = dial.wrong_key_advice()
            if self._locator.is_sure:
                self._trouble(self.problem)

    def _lose(self, problem: str) -> None:
        if self.connected:
            self._alone_since, self.problem, self.connected = time.monotonic(), problem, False
            if self._close_by is None:
                self._owner.complain(problem, False)

    def _read(self, frame: bytes) -> None:
        self._heard_at, self._asked_at = time.monotonic(), None
        try:
            message = codec.decode_answer(frame)
        except codec.Unreadable as error:
            log.debug("passed over a newer collector's message: %s", error)
            return
        except codec.WireError as error:
            self._trouble(str(error))
            return
        match message:
            case Ack():
                self.outbox.acknowledge(message.seen)
                self._pace = message.pace
            case HelloWanted() if self.connected:
                self._alone_since, self.connected = time.monotonic(), False
            case Refused(retry=True):
                self.problem = message.reason
                self._hello_at = time.monotonic() + _RETRY_SECONDS
            case Refused():
                self._trouble(f"the collector refused this process: {message.reason}")
            case Welcome():
                self.welcome, self.connected, self.hopeless = message, True, False
                self._pulse_at = 0
                self.outbox.rewind()
                self._owner.receive(message)
            case Order() | NodeOrder() if not self.outbox.is_news(message):
                pass
            case Notice():
                if not self.outbox.is_repeat(message):
                    self._owner.receive(message)
                self.offer(NoticeSeen(message))
            case _:
                self._owner.receive(message)

    def _trouble(self, problem: str) -> None:
        self.problem, self.hopeless = problem, True
        self._owner.complain(problem, True)
