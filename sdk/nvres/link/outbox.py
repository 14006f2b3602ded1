"""Keeps events until the collector has acknowledged them."""

from collections import deque

from nvres.wire.codec import Packet, ToCollector


class Outbox:
    def __init__(self) -> None:
        self.order = 0
        """The serial of the newest order received."""
        self._unacked: deque[ToCollector] = deque()
        self._acked = 0
        self._transmitted = 0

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
        return Packet(message, sequence, self._acked, self._acked + len(self._unacked), self.order)

    def wrap_as_question(self, message: ToCollector) -> Packet:
        """A collector acknowledges any packet whose sender seems to have an event outstanding."""
        return Packet(message, 0, self._acked, self._acked + len(self._unacked) + 1, self.order)

    def is_news(self, serial: int) -> bool:
        """Note an order's serial, and say whether it replaces the one before."""
        news = serial > self.order
        self.order = max(self.order, serial)
        return news
