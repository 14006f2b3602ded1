"""Keeps each rank's own state with two peers as well, on other hosts where there are any.

It uses plain sockets and no thread. What a rank has sent then lies in the kernel, where it arrives
even if the rank is killed at its next line, and a peer can wait for it with a time limit.
"""

import math
import os
import pickle
import secrets
import select
import socket
import struct
import time
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress

from nvres.log import warn_once
from nvres.rank import identity
from nvres.rank.errors import PeerIsOut
from nvres.rank.restart import stores
from nvres.rank.runtime import Runtime
from nvres.training.memory.commit_votes import MAX_VOTES_AHEAD
from nvres.training.memory.own_state import OwnState
from nvres.training.peers import Peers
from nvres.training.state.values import StateVersion

_COPIES = 2
_KEPT = 2 * (MAX_VOTES_AHEAD + 3)
_KEPT_IF_LARGE = 6
"""Enough for ranks that are a step apart. With large own states, no CPU runs ahead of its GPU."""
_CONNECT_SECONDS = 3.0
_MAX_TIMEOUTS = 2
_LENGTH = struct.Struct("!Q")
_GREETING = struct.Struct("!16sI")

History = dict[int, list[OwnState]]
"""The own states of each rank, the oldest first."""


def backup_ranks(hosts: Sequence[str]) -> list[list[int]]:
    """For each rank, the ranks that back it up."""
    size, most = len(hosts), max(Counter(hosts).values())
    ring = sorted(range(size), key=hosts.__getitem__)
    first = most if most < size else 1
    offsets = {(first + n) % size for n in range(_COPIES)} - {0}
    found = {rank: sorted(ring[(n + o) % size] for o in offsets) for n, rank in enumerate(ring)}
    return [found[rank] for rank in range(size)]


class PeerBackups:
    def __init__(self, rank: int, history: History, runtime: Runtime) -> None:
        """`history` has the own states at the recovered version that this process already holds."""
        self.rank, self._runtime = rank, runtime
        self._kept = {owner: deque(each, _KEPT) for owner, each in history.items()}
        self._sent: OwnState | None = None
        self._outboxes: dict[socket.socket, bytearray] = {}
        self._sources: list[_Source] = []
        self._timeouts = 0
        _open.add(self)

    def connect(self, peers: Peers) -> None:
        """Opens this rank's connections to its peers. Every rank calls it."""
        link = self._runtime.link
        assert link and link.collector
        collector, token = link.collector, secrets.token_bytes(16)
        listener, address = stores.open_port(collector)
        with listener:
            hosts, addresses, tokens = zip(
                *peers.gather((identity.host_name(), address, token)), strict=True
            )
            reached = []
            for backup in backup_ranks(hosts)[self.rank]:
                try:
                    target = stores.locate_store(addresses[backup], collector)
                    sock = socket.create_connection((target.host, target.port), _CONNECT_SECONDS)
                    sock.sendall(_GREETING.pack(tokens[backup], self.rank))
                except OSError as error:
                    warn_once(
                        "backups",
                        f"rank {self.rank} can't reach rank {backup} ({error}), so if it is "
                        "killed, training may have to go back to the checkpoint",
                    )
                    continue
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setblocking(False)
                self._outboxes[sock] = bytearray()
                reached.append(backup)
            self._accept(listener, token, sum(self.rank in each for each in peers.gather(reached)))

    def send(self, own_state: OwnState) -> None:
        """Sends the pieces that have changed, without blocking."""
        last = self._sent.pieces if self._sent else {}
        changed = {key: piece for key, piece in own_state.pieces.items() if piece != last.get(key)}
        gone = [key for key in last if key not in own_state.pieces]
        data = pickle.dumps((tuple(own_state.version), changed, gone, *own_state[2:]), 5)
        self._sent = own_state
        self._keep(self.rank, own_state)
        for outbox in self._outboxes.values():
            outbox += _LENGTH.pack(len(data)) + data
        self._exchange()

    def wait(self, version: StateVersion | None, timeout: float = math.inf) -> None:
        """Waits until all is sent, and the peers that this rank backs up have reached `version`.

        If ranks are not in step, as under DDP's `join`, it soon stops waiting for them.
        """
        is_bounded = timeout < math.inf
        has_given_up = is_bounded and self._timeouts >= _MAX_TIMEOUTS
        deadline = time.monotonic() + (0 if has_given_up else timeout)
        while True:
            late = [each for each in self._sources if version and not each.has_reached(version)]
            if any(source.has_ended for source in late):
                raise PeerIsOut
            unsent = [sock for sock, outbox in self._outboxes.items() if outbox]
            if not (late or unsent) or (left := deadline - time.monotonic()) <= 0:
                break
            poller = select.poll()
            for source in self._sources:
                if not source.has_ended:
                    poller.register(source.sock, select.POLLIN)
            for sock in unsent:
                poller.register(sock, select.POLLOUT)
            poller.poll(1000 * left if is_bounded else None)
            self._exchange()
        self._timeouts = self._timeouts + 1 if late or unsent else 0

    def pairs(self) -> list[tuple[OwnState, OwnState]]:
        """Each peer's newest own state, paired with this rank's own of the same version."""
        own = {own_state.version: own_state for own_state in self._kept.get(self.rank, ())}
        newest = (source.last for source in self._sources if source.last)
        return [(own[theirs.version], theirs) for theirs in newest if theirs.version in own]

    def close(self) -> History:
        self._exchange()
        self._close_connections()
        return {owner: list(each) for owner, each in self._kept.items()}

    def _accept(self, listener: socket.socket, token: bytes, count: int) -> None:
        """Accepts the peers, which have all connected by now. Any other caller is turned away."""
        listener.settimeout(_CONNECT_SECONDS)
        while len(self._sources) < count:
            sock, greeting = listener.accept()[0], b""
            sock.settimeout(_CONNECT_SECONDS)
            with suppress(OSError):
                greeting = sock.recv(_GREETING.size, socket.MSG_WAITALL)
            if len(greeting) == _GREETING.size and secrets.compare_digest(greeting[:16], token):
                self._sources.append(_Source(_GREETING.unpack(greeting)[1], sock))
            else:
                sock.close()

    def _exchange(self) -> None:
        # An interrupt could lose a message, and each later one carries only the changes.
        interrupt = self._runtime.interrupt
        was_deferred, interrupt.is_deferred = interrupt.is_deferred, True
        try:
            self._send_and_receive()
        finally:
            interrupt.is_deferred = was_deferred

    def _send_and_receive(self) -> None:
        for sock, outbox in self._outboxes.items():
            try:
                del outbox[: sock.send(outbox) if outbox else 0]
            except BlockingIOError:
                pass
            except OSError:
                outbox.clear()  # That peer is gone, and its fault is reported elsewhere.
        for source in self._sources:
            for own_state in source.receive():
                self._keep(source.rank, own_state)

    def _keep(self, owner: int, own_state: OwnState) -> None:
        kept = self._kept.setdefault(owner, deque(maxlen=_KEPT))
        if kept and kept[-1].version.update and own_state.version.update:
            kept.pop()  # Only a step's last update can stand in for its end.
        kept.append(own_state)
        while len(kept) > _KEPT_IF_LARGE and own_state.is_large:
            kept.popleft()

    def _close_connections(self) -> None:
        for sock in [*self._outboxes, *(source.sock for source in self._sources)]:
            sock.close()
        self._outboxes, self._sources = {}, []


class _Source:
    """A peer whose own states this rank keeps."""

    def __init__(self, rank: int, sock: socket.socket) -> None:
        self.rank, self.sock = rank, sock
        self.last: OwnState | None = None
        self.has_ended = False
        self._inbox = bytearray()
        sock.setblocking(False)

    def has_reached(self, version: StateVersion) -> bool:
        return self.last is not None and self.last.version >= version

    def receive(self) -> list[OwnState]:
        inbox, own_states, size = self._inbox, [], 1 << 16
        try:
            while not self.has_ended:
                inbox += (data := self.sock.recv(size))
                self.has_ended = not data
                if len(data) < size:
                    break
        except BlockingIOError:
            pass
        except OSError:
            self.has_ended = True
        while len(inbox) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(inbox)[0]
            if len(inbox) < end:
                break
            version, changed, gone, *rest = pickle.loads(inbox[_LENGTH.size : end])
            pieces = (self.last.pieces if self.last else {}) | changed
            for key in gone:
                pieces.pop(key, None)
            self.last = OwnState(StateVersion(*version), pieces, *rest)
            own_states.append(self.last)
            del inbox[:end]
        return own_states


def _after_fork() -> None:
    """A forked loader worker would otherwise keep a killed rank's connections open."""
    for backups in _open:
        backups._close_connections()


_open: "weakref.WeakSet[PeerBackups]" = weakref.WeakSet()

os.register_at_fork(after_in_child=_after_fork)
