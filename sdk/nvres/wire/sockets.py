"""Both ends of an encrypted and authenticated ZeroMQ connection."""

import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from socket import AF_INET6, AF_UNIX
from socket import socket as Listener
from typing import Literal, TypeAlias

import zmq
from zmq.utils import z85

from nvres.wire import limits
from nvres.wire.address import Address
from nvres.wire.keys import Keys

Context: TypeAlias = "zmq.Context[zmq.Socket[bytes]]"
News = Literal["connected", "open", "rejected", "closed", "absent"]

_NEWS: dict[int, News] = {
    zmq.EVENT_CONNECTED: "connected",
    zmq.EVENT_HANDSHAKE_SUCCEEDED: "open",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "rejected",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "rejected",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "rejected",
    zmq.EVENT_DISCONNECTED: "closed",
    zmq.EVENT_CONNECT_RETRIED: "absent",
}
_QUEUED_MESSAGES = 64
_MORE, _NO_WAIT = int(zmq.SNDMORE | zmq.NOBLOCK), int(zmq.NOBLOCK)


@dataclass(frozen=True)
class Endpoint:
    """Where a collector is."""

    address: Address
    numeric: Address
    """What `address` resolved to."""
    first_host: str = ""
    """That of the job's first collector, if this is a later one."""


class ClientSocket:
    """Connects, and reconnects, in the background. Only the thread that made it may use it.

    ZeroMQ's heartbeats stay off, because libzmq aborts a process that has a full queue when they
    time out.
    """

    def __init__(self, context: Context, url: str, keys: Keys, routing_id: bytes = b"") -> None:
        self.is_open = False
        self.is_absent = False
        """The last attempt to connect failed."""
        self.descriptor: int | None = None
        """The descriptor of the connection, while there is one."""
        self._rejections = 0
        self.socket = socket = context.socket(zmq.DEALER)
        socket.curve_serverkey = keys.server_public
        socket.curve_publickey = keys.client.public
        socket.curve_secretkey = keys.client.private
        if routing_id:
            socket.routing_id = routing_id
        socket.linger = 0
        socket.immediate = True
        socket.ipv6 = "[" in url
        socket.maxmsgsize = limits.ANSWER_BYTES
        socket.sndhwm = 256
        socket.reconnect_ivl_max = 1_000
        socket.connect_timeout = 5_000
        self.monitor = socket.get_monitor_socket(sum(_NEWS))
        socket.connect(url)

    def news(self) -> list[News]:
        """What has happened since the last call."""
        happened = []
        while self.monitor.poll(0):
            # pyzmq's parser for these imports asyncio, which would delay each agent's start.
            event, value = struct.unpack("=HI", self.monitor.recv_multipart()[0])
            happened.append(news := _NEWS[event])
            if news in ("connected", "closed"):
                self.descriptor = value if news == "connected" else None
            if news in ("connected", "absent"):
                self.is_absent = news == "absent"
            if news in ("open", "closed"):
                self.is_open = news == "open"
            if news == "open":
                self._rejections = 0
            elif news == "rejected":
                # After an outright refusal, ZeroMQ makes no second attempt.
                self._rejections += 2 if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH else 1
        return happened

    @property
    def key_is_wrong(self) -> bool:
        """One failed handshake may be a server that died in the middle of it."""
        return self._rejections >= 2

    def send(self, frame: bytes) -> bool:
        try:
            self.socket.send(frame, _NO_WAIT)
        except zmq.Again:
            return False
        return True

    def received(self) -> Iterator[bytes]:
        """The frames that are waiting."""
        with suppress(zmq.Again):
            while True:
                yield self.socket.recv(_NO_WAIT)

    def close(self) -> None:
        self.descriptor, self.is_open = None, False
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close()


class Dial(ClientSocket):
    """A connection to a collector. It keeps to one numeric address."""

    def __init__(
        self, context: Context, address: Address, keys: Keys, numeric: Address | None = None
    ) -> None:
        self.address = address
        self.numeric = numeric or address.resolved()
        super().__init__(context, f"tcp://{self.numeric}", keys)

    def wrong_key_advice(self) -> str:
        return (
            f"{self.address} does not accept this key, or is no nvres collector; "
            "set NVRES_KEY to what `nvres key` prints on the collector's host"
        )


class ServerSocket:
    """Takes over a listening socket, and admits only the keys in `roles`, which names them."""

    def __init__(
        self,
        listener: Listener,
        keys: Keys,
        roles: Mapping[bytes, str],
        most_bytes: int,
        threads: int = 1,
        most_unread: int = _QUEUED_MESSAGES,
    ) -> None:
        assert keys.server is not None
        self.wrong_keys = 0
        self._roles = roles
        self._context: Context = zmq.Context(threads)
        # CURVE alone lets in anyone who knows the server's public key, so this comes first.
        self.zap = self._context.socket(zmq.REP)
        self.zap.bind("inproc://zeromq.zap.01")
        self.socket = router = self._context.socket(zmq.ROUTER)
        router.curve_server = True
        router.curve_secretkey = keys.server.private
        router.zap_domain = b"nvres"
        router.maxmsgsize = most_bytes
        router.rcvhwm, router.sndhwm = most_unread, _QUEUED_MESSAGES
        name = listener.getsockname()
        if listener.family == AF_UNIX:
            url = f"ipc://@{name[1:].decode()}"
            router.router_handover = True  # A rank that reconnects keeps its routing id.
        else:
            url = f"tcp://{Address(*name[:2])}"
            router.tcp_keepalive, router.tcp_keepalive_idle = 1, 60
            router.ipv6 = listener.family == AF_INET6
        listener.setblocking(False)
        router.use_fd = listener.detach()
        router.bind(url)

    def authorise(self, most: int) -> None:
        """Answers the handshakes that are waiting. Call it when `zap` is readable."""
        with suppress(zmq.Again):
            for _ in range(most):
                version, request, *rest = self.zap.recv_multipart(_NO_WAIT)
                role = self._roles.get(z85.encode(rest[-1]), "")
                self.wrong_keys += not role
                status = b"200" if role else b"400"
                self.zap.send_multipart([version, request, status, b"", role.encode(), b""])

    def receive(self) -> tuple[bytes, bytes, str] | None:
        """A connection, its frame and its role. Connections take turns, so none can starve."""
        try:
            connection = self.socket.recv(_NO_WAIT)
        except zmq.Again:
            return None
        part = self.socket.recv(copy=False)
        frame = part.bytes
        while part.more:
            part, frame = self.socket.recv(copy=False), b""
        return connection, frame, str(part.get("User-Id"))

    def send(self, connection: bytes, frame: bytes) -> None:
        """A connection that is gone or is not being read loses the frame."""
        self.socket.send(connection, _MORE)
        self.socket.send(frame, _NO_WAIT)

    def close(self) -> None:
        self._context.destroy(linger=200)
