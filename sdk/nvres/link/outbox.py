"""Keeps events until the collector has acknowledged them."""

from collections import deque

from nvres.wire import limits
from nvres.wire.codec import Packet, ToCollector
from nvres.wire.nodes import NodeOrder
from nvres.wire.restarts import Order
from nvres.wire.session import Notice


class Outbox:
    def __init__(self) -> None:
        self.term = self.order = 0
        """The term and the serial of the newest order received."""
        self._unacked: deque[ToCollector] = deque()
        self._acked = 0
        self._transmitted = 0
        self._notices: deque[Notice] = deque(maxlen=limits.NOTICES)

    def take_over(self, now: float, order: NodeOrder) -> None:
        """For an agent, which speaks for the same node as any agent before it.

        Counting from the host's clock puts its events after theirs, whichever of those arrived.
        """
        self._acked = self._transmitted = int(now * 1_000_000)
        self.is_news(order)

    def __len__(self) -> int:
        return len(self._unacked)

    def add(self, event: ToCollector) -> None:
        self._unacked.append(event)

    def acknowledge(self, seen: int) -> None:
        if seen == self._acked:
            self.rewind()  # A pulse has overtaken the next event, so that was lost.
        while self._unacked and self._acked < seen:
            self._unacked.popleft()
            self._acked += 1
        self._transmitted = max(self._transmitted, self._acked)

    def rewind(self) -> None:
        self._transmitted = self._acked

    def due(self) -> list[Packet]:
        """The events to transmit now."""
        first, self._transmitted = self._transmitted, self._acked + len(self._unacked)
        return [
            self.wrap(self._unacked[index - self._acked], index + 1)
            for index in range(first, self._transmitted)
        ]

    def wrap(self, message: ToCollector, sequence: int = 0) -> Packet:
        sent = self._acked + len(self._unacked)
        return Packet(message, sequence, self._acked, sent, self.order, self.term)

    def wrap_as_question(self, message: ToCollector) -> Packet:
        """A collector acknowledges any packet whose sender seems to have an event outstanding."""
        sent = self._acked + len(self._unacked) + 1
        return Packet(message, 0, self._acked, sent, self.order, self.term)

    def is_news(self, order: Order | NodeOrder) -> bool:
        """Notes an order, and says whether it replaces the one before."""
        if news := (order.term, order.serial) > (self.term, self.order):
            self.term, self.order = order.term, order.serial
        return news

    def is_repeat(self, notice: Notice) -> bool:
        """Notes a notice, and says whether it has come before."""
        if not (repeat := notice in self._notices):
            self._notices.append(notice)
        return repeat
