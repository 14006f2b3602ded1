"""A connection to an agent's snapshots, on this host or on another."""

import time
from collections.abc import Iterable, Iterator

import zmq

from nvres.wire import codec
from nvres.wire import snapshots as wire
from nvres.wire.keys import Keys
from nvres.wire.snapshots import Answer, Request
from nvres.wire.sockets import ClientSocket, Context

_IN_FLIGHT = 16


class SnapshotClient:
    """For one thread at a time. It raises OSError, and connects anew at the next request."""

    def __init__(self, url: str, keys: Keys, patience: float) -> None:
        """`patience` is how many seconds each answer may take."""
        self.url, self._keys, self._patience = url, keys, patience
        self._connection: tuple[Context, ClientSocket] | None = None

    def ask(self, request: Request) -> Answer:
        [answer] = self.ask_all([request])
        return answer

    def ask_all(self, requests: Iterable[Request]) -> Iterator[Answer]:
        """The answers in their order, with several requests under way."""
        channel, unanswered = self._channel(), 0
        try:
            for request in requests:
                frame = wire.pack(wire.Envelope(request))
                while not channel.send(frame):
                    self._wait(channel, zmq.POLLOUT)
                if (unanswered := unanswered + 1) == _IN_FLIGHT:
                    unanswered -= 1
                    yield self._receive(channel)
            for _ in range(unanswered):
                yield self._receive(channel)
        except BaseException:
            self.close()  # A late answer would be taken for the next request's.
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection[1].close()
            connection[0].term()

    def _channel(self) -> ClientSocket:
        if self._connection is None:
            context: Context = zmq.Context()
            self._connection = context, ClientSocket(context, self.url, self._keys)
        self._connection[1].news()  # What came between two requests is of no concern.
        return self._connection[1]

    def _receive(self, channel: ClientSocket) -> Answer:
        self._wait(channel, zmq.POLLIN)
        answer = codec.parse(channel.socket.recv(), Answer)
        if answer.problem:
            raise OSError(answer.problem)
        return answer

    def _wait(self, channel: ClientSocket, event: int) -> None:
        deadline = time.monotonic() + self._patience
        while not channel.socket.poll(100, event):
            if "closed" in channel.news() and event == zmq.POLLIN:
                raise ConnectionError("the agent is gone")
            if channel.key_is_wrong:
                raise PermissionError("the agent does not accept this key")
            if time.monotonic() > deadline:
                raise TimeoutError("the agent does not answer")
