"""The collector's socket. It lets in the two keys, and turns connections into peers.

A peer is one process. A command has a connection to itself, while the ranks of a host share their
agent's. Nothing outside this file knows the difference.
"""

import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence

import zmq

from nvres.wire import batches, limits
from nvres.wire.codec import WireError
from nvres.wire.errors import UsageError
from nvres.wire.keys import Keys
from nvres.wire.merged import Merged, ids_in
from nvres.wire.sockets import ServerSocket

_CONTROL, _VIEWER = "control", "viewer"
_MOST_UNREAD = 8
"""For each connection. However small, a message holds on to some 18 KB. The rest wait in TCP."""


class PeerSocket:
    def __init__(self, listener: socket.socket, keys: Keys) -> None:
        if keys.server is None or keys.control is None:
            raise UsageError("a collector needs the secret; NVRES_KEY holds a view-only key")
        self.keys = keys
        roles = {keys.control.public: _CONTROL, keys.viewer.public: _VIEWER}
        self._server = ServerSocket(
            listener, keys, roles, limits.MESSAGE_BYTES, most_unread=_MOST_UNREAD
        )
        self._poller = zmq.Poller()
        self._poller.register(self._server.socket, zmq.POLLIN)
        self._poller.register(self._server.zap, zmq.POLLIN)
        self._routes: dict[bytes, bytes] = {}
        """For each peer that sends batches, the connection on which it was last heard."""
        self._last_merged: dict[bytes, bytes] = {}
        """By connection, senders whose routes are known to lead there."""
        self._unsent: dict[bytes, list[tuple[list[bytes], bytes]]] = defaultdict(list)
        """By connection."""

    @property
    def wrong_keys(self) -> int:
        return self._server.wrong_keys

    def wake_on(self, other: socket.socket) -> None:
        """Makes `receive` return early while that socket is readable."""
        self._poller.register(other, zmq.POLLIN)

    def receive(self, seconds: float, most: int) -> Iterator[tuple[bytes, bytes | Merged, bool]]:
        """Yields entries of batches, each with whether it may control, until `most` are read."""
        if self._server.zap in dict(self._poller.poll(int(seconds * 1000) + 1)):
            self._server.authorise(most)
        if len(self._routes) > 2 * limits.PROCESSES:
            self._routes.clear()  # Most are of processes long gone. The others' pulses add theirs.
            self._last_merged.clear()
        while most > 0 and (received := self._server.receive()):
            connection, frame, role = received
            batch, may_control = self._unpack(frame), role == _CONTROL
            most -= len(batch) or 1
            if not batch:
                yield connection, frame, may_control
            for peers, inner in batch:
                if not may_control:  # A view-only key speaks for nobody but its own connection.
                    peers = connection
                elif type(inner) is bytes:
                    self._note_route(peers, connection)
                elif self._last_merged.get(connection) != peers:
                    for peer in ids_in(peers):
                        self._note_route(peer, connection)
                    self._last_merged[connection] = peers
                yield peers, inner, may_control

    def send(self, peers: Sequence[bytes], frame: bytes) -> None:
        """Follow it with `flush`. A peer that is gone or does not read is told again later."""
        for peer in peers:
            if (connection := self._routes.get(peer)) is None:
                self._server.send(peer, frame)
            elif (unsent := self._unsent[connection]) and unsent[-1][1] is frame:
                unsent[-1][0].append(peer)
            else:
                unsent.append(([peer], frame))

    def flush(self) -> None:
        """Sends each host all that its processes are due, as one message."""
        for connection, deliveries in self._unsent.items():
            self._server.send(connection, batches.pack_deliveries(deliveries))
        self._unsent.clear()

    def close(self) -> None:
        self._server.close()

    def _note_route(self, peer: bytes, connection: bytes) -> None:
        if (old := self._routes.get(peer, b"")) != connection:
            self._routes[peer] = connection
            self._last_merged.pop(old, None)

    @staticmethod
    def _unpack(frame: bytes) -> batches.Batch:
        """Empty for a single message, and for a damaged batch, which is then refused as one."""
        try:
            return batches.unpack_batch(frame) if frame.startswith(batches.PREFIX) else ()
        except WireError:
            return ()
