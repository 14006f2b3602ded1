"""The background thread that owns the socket. Ranks, sentinels and launchers each have one."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import zmq
from msgspec.structs import replace

from nvres import descriptors
from nvres.link.locator import Locator
from nvres.link.outbox import Outbox
from nvres.log import log
from nvres.wire import codec
from nvres.wire.address import Address, Unresolved
from nvres.wire.codec import FromCollector, Packet, ToCollector
from nvres.wire.dial import Dial
from nvres.wire.errors import NvresError
from nvres.wire.keys import job_keys
from nvres.wire.nodes import NodeHello, NodeOrder
from nvres.wire.restarts import Hello, Order
from nvres.wire.session import Ack, HelloWanted, Refused, Welcome

_RETRY_SECONDS = 0.1
_HELLO_SECONDS = 1.0
_PATIENCE_SECONDS = 15.0
_LOOK_UP_SECONDS = 1.0
_QUIET_SECONDS = 10.0
"""A collector that has said nothing for this long is asked for an answer."""
_ANSWER_SECONDS = 20.0
"""A host that vanishes closes no connection, so one that brings no answer is made anew."""


class LinkOwner(Protocol):
    """The rank or agent that a link belongs to. Its methods are called on the link's thread."""

    pulse_seconds: float

    def introduce(self) -> tuple[Hello | NodeHello, Locator] | None:
        """Asked until the process knows who it is."""

    def pulse(self) -> ToCollector: ...

    def receive(self, message: FromCollector) -> None:
        """Every welcome, each order that is newer than the last, and all other answers."""

    def complain(self, problem: str, lasting: bool) -> None:
        """`lasting` problems, such as a wrong key, need the user."""


class Link:
    def __init__(self, owner: LinkOwner) -> None:
        self.welcome: Welcome | None = None
        """The last one, kept while disconnected."""
        self.connected = False
        self.problem = "no collector has answered yet"
        self.hopeless = False
        """Waiting will not mend `problem`."""
        self.dial: Dial | None = None
        self.while_alone: Callable[[], None] | None = None
        """Called about once a second while there is no collector."""
        self._owner = owner
        self._outbox = Outbox()
        self._posted: deque[tuple[ToCollector | None, bool]] = deque()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._open = False
        self._pace = 0.0
        self._pulse_at = self._hello_at = self._search_at = self._look_up_at = 0.0
        self._heard_at = 0.0
        self._asked_at: float | None = None
        """Since when an answer is due."""
        self._alone_since = time.monotonic()
        self._close_by: float | None = None
        self._thread = threading.Thread(target=self._run, name="nvres-link", daemon=True)

    def __del__(self, close: object = os.close) -> None:
        close(self._wakeup)  # type: ignore[operator]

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
        """Ahead of what is posted next."""
        self._posted.append((None, False))
        os.eventfd_write(self._wakeup, 1)
        deadline = time.monotonic() + wait
        while self._posted and self.connected and time.monotonic() < deadline:
            time.sleep(0.0002)

    def pulse_within(self, seconds: float) -> None:
        self._pulse_at = min(self._pulse_at, time.monotonic() + max(seconds, self._pace))
        os.eventfd_write(self._wakeup, 1)

    def seconds_alone(self) -> float:
        return 0.0 if self.connected else time.monotonic() - self._alone_since

    def close(self, seconds: float = 1.0) -> None:
        """Spend at most this long on delivering what was posted."""
        self._close_by = time.monotonic() + seconds
        os.eventfd_write(self._wakeup, 1)
        self._thread.join(seconds + 0.2)

    def disown(self) -> None:
        """In a forked child: let go of the connection, which would else outlive the parent."""
        if self.dial and self.dial.descriptor is not None:
            descriptors.let_go(self.dial.descriptor, self.dial.address.port)

    def _run(self) -> None:
        context: zmq.Context[zmq.Socket[bytes]] | None = None
        try:
            while (introduction := self._owner.introduce()) is None:
                if self._close_by is not None:
                    return
                self._sleep(2 * _RETRY_SECONDS)
            self._hello, self._locator = introduction
            self._keys = job_keys()
            self._alone_since = time.monotonic()
            context = zmq.Context()
            self._serve(context)
        except Exception as error:
            log.debug("the link failed", exc_info=True)
            self._trouble(str(error) if isinstance(error, NvresError) else repr(error))
        finally:
            self.connected = False
            if self.dial:
                self.dial.close()
            if context:
                context.destroy(linger=0)

    def _serve(self, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        while not self._done():
            now = time.monotonic()
            if not self.connected:
                self._seek(context, now)
            self._transmit(now)
            wait = self._pulse_at - time.monotonic() if self.connected else _RETRY_SECONDS
            if self._close_by is not None:
                wait = min(wait, 0.02)
            self._listen(max(wait, 0))
            if self.connected and self.dial and self._is_unanswered():
                self._lose(f"the collector at {self.dial.address} does not answer")

    def _is_unanswered(self) -> bool:
        if self._asked_at is None or time.monotonic() - self._asked_at < _ANSWER_SECONDS:
            return False
        return not (self.dial and self.dial.socket.poll(0))  # This thread may have been held up.

    def _done(self) -> bool:
        if self._close_by is None:
            return False
        if self.connected:
            self._pulse_at = 0  # A pulse is what gets an acknowledgement.
        delivered = not self._outbox and not self._posted
        return delivered or self.hopeless or time.monotonic() >= self._close_by

    def _seek(self, context: "zmq.Context[zmq.Socket[bytes]]", now: float) -> None:
        self._asked_at = self._asked_at or now
        if now >= self._search_at:
            self._search_at = now + max(_RETRY_SECONDS, min(1.0, (now - self._alone_since) / 4))
            self._redial(context)
            if watchdog := self.while_alone:
                watchdog()
        if self._open and now >= self._hello_at:
            self._hello_at = now + _HELLO_SECONDS
            run = self.welcome.run if self.welcome else self._hello.run
            self._send(self._outbox.wrap(replace(self._hello, run=run)))
        if now - self._alone_since > _PATIENCE_SECONDS and not self.hopeless:
            self._owner.complain(self.problem, False)

    def _redial(self, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        try:
            address = self._locator.find(self.dial, self.welcome, self.seconds_alone())
            if address is None:
                self.problem = self._locator.why_not_found()
            elif (dial := self.dial) is None or dial.address != address:
                self._switch_to(Dial(context, address, self._keys))
                self.problem = (
                    f"no collector answers at {address}; start one there with "
                    "`nvres collector`, or correct NVRES_COLLECTOR"
                )
            elif (is_unanswered := self._is_unanswered()) or dial.descriptor is None:
                numeric = self._look_up_again(dial)
                if is_unanswered or numeric != dial.numeric:
                    self._switch_to(Dial(context, address, self._keys, numeric))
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

    def _switch_to(self, dial: Dial) -> None:
        old, self.dial, self._open, self._asked_at = self.dial, dial, False, None
        if old:
            old.close()

    def _transmit(self, now: float) -> None:
        while self._posted:
            message, reliable = self._posted[0]
            if message and reliable:
                self._outbox.add(message)
            elif self.connected:
                self._send(self._outbox.wrap(message or self._owner.pulse()))
            self._posted.popleft()
        if self.connected:
            for packet in self._outbox.due():
                self._send(packet)
            if now >= self._pulse_at:
                self._pulse(now)

    def _pulse(self, now: float) -> None:
        self._pulse_at = now + min(max(self._owner.pulse_seconds, self._pace), _QUIET_SECONDS)
        if now - self._heard_at < _QUIET_SECONDS:
            self._send(self._outbox.wrap(self._owner.pulse()))
        else:
            self._send(self._outbox.wrap_as_question(self._owner.pulse()))
            self._asked_at = self._asked_at or time.monotonic()

    def _send(self, packet: Packet) -> None:
        if self.dial:
            self.dial.send(codec.encode(packet))

    def _sleep(self, seconds: float) -> None:
        waiter = select.poll()
        waiter.register(self._wakeup, select.POLLIN)
        if waiter.poll(seconds * 1000):
            os.eventfd_read(self._wakeup)

    def _listen(self, seconds: float) -> None:
        if (dial := self.dial) is None:
            self._sleep(seconds)
            return
        sources: list[Any] = [dial.socket, dial.monitor, self._wakeup]
        polled = zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], int(seconds * 1000) + 1)
        ready: list[Any] = [source for source, _ in polled]
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
        if dial.socket in ready:
            self._heard_at, self._asked_at = time.monotonic(), None
            with suppress(zmq.Again):
                while True:
                    self._read(dial.socket.recv(zmq.NOBLOCK))
        if dial.monitor in ready:
            self._follow(dial)

    def _follow(self, dial: Dial) -> None:
        for news in dial.news():
            if news == "open":
                self._open, self._hello_at = True, 0
            elif news == "closed":
                self._open = False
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
                self._outbox.acknowledge(message.seen)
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
                self._outbox.rewind()
                self._owner.receive(message)
            case Order() | NodeOrder() if not self._outbox.is_news(message):
                pass
            case _:
                self._owner.receive(message)

    def _trouble(self, problem: str) -> None:
        self.problem, self.hopeless = problem, True
        self._owner.complain(problem, True)
