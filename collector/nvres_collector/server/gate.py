"""The collector's socket. It lets in the two keys, and says which one sent each message."""

import socket
from collections.abc import Iterator, Sequence

import zmq
from zmq.utils import z85

from nvres.wire import limits
from nvres.wire.errors import UsageError
from nvres.wire.keys import Keys

_CONTROL, _VIEWER = "control", "viewer"
_QUEUED_MESSAGES = 64
_MORE, _NO_WAIT = int(zmq.SNDMORE | zmq.NOBLOCK), int(zmq.NOBLOCK)


class Gate:
    def __init__(self, listener: socket.socket, keys: Keys) -> None:
        if keys.server is None or keys.control is None:
            raise UsageError("a collector needs the secret; NVRES_KEY holds a view-only key")
        self.wrong_keys = 0
        self._roles = {keys.control.public: _CONTROL, keys.viewer.public: _VIEWER}
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        # CURVE alone lets in anyone who knows the server's public key, so this comes first.
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._router = router = self._context.socket(zmq.ROUTER)
        router.curve_server = True
        router.curve_secretkey = keys.server.private
        router.zap_domain = b"nvres"
        router.maxmsgsize = limits.MESSAGE_BYTES
        router.rcvhwm = router.sndhwm = _QUEUED_MESSAGES
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 60
        router.ipv6 = listener.family == socket.AF_INET6
        host, port = listener.getsockname()[:2]
        listener.setblocking(False)
        router.use_fd = listener.detach()
        router.bind(f"tcp://[{host}]:{port}" if router.ipv6 else f"tcp://{host}:{port}")
        self._poller = zmq.Poller()
        self._poller.register(router, zmq.POLLIN)
        self._poller.register(self._zap, zmq.POLLIN)

    def wake_on(self, other: socket.socket) -> None:
        """Makes `receive` return early while that socket is readable."""
        self._poller.register(other, zmq.POLLIN)

    def receive(self, seconds: float, most: int) -> Iterator[tuple[bytes, bytes, bool]]:
        """Peer, frame and whether it may control. Peers take turns, so none can starve another."""
        if self._zap in dict(self._poller.poll(int(seconds * 1000) + 1)):
            self._authorise(most)
        receive = self._router.recv
        for _ in range(most):
            try:
                peer = receive(_NO_WAIT)
            except zmq.Again:
                return
            frame = receive(copy=False)
            content = frame.bytes
            while frame.more:
                frame, content = receive(copy=False), b""
            yield peer, content, frame.get("User-Id") == _CONTROL

    def send(self, peers: Sequence[bytes], frame: bytes) -> None:
        """A peer that is gone or does not read loses the message, and is told again later."""
        send = self._router.send
        for peer in peers:
            send(peer, _MORE)
            send(frame, _NO_WAIT)

    def close(self) -> None:
        self._context.destroy(linger=200)

    def _authorise(self, most: int) -> None:
        for _ in range(most):
            try:
                version, request, *rest = self._zap.recv_multipart(_NO_WAIT)
            except zmq.Again:
                return
            role = self._roles.get(z85.encode(rest[-1]), "")
            self.wrong_keys += not role
            status = b"200" if role else b"400"
            self._zap.send_multipart([version, request, status, b"", role.encode(), b""])
