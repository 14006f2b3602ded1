"""Keeps each rank's snapshots with two peers as well, on other hosts where there are any.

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

from nvres.inprocess import stores
from nvres.inprocess.gate import PeerIsOut
from nvres.log import warn_once
from nvres.rank import identity
from nvres.rank.runtime import get_runtime
from nvres.training.peers import Peers
from nvres.training.progress import Age
from nvres.training.snapshots import Snapshot
from nvres.training.votes import MOST_AHEAD

_COPIES = 2
_KEPT = 2 * (MOST_AHEAD + 3)
_KEPT_IF_LARGE = 6
"""Enough for ranks that are a step apart. With those, no CPU runs ahead of its GPU."""
_CONNECT_SECONDS = 3.0
_MOST_TIMEOUTS = 2
_LENGTH = struct.Struct("!Q")
_GREETING = struct.Struct("!16sI")

History = dict[int, list[Snapshot]]
"""By the rank whose they are, the oldest first."""


def keepers(hosts: Sequence[str]) -> list[list[int]]:
    """For each rank, those that keep its snapshots."""
    size, most = len(hosts), max(Counter(hosts).values())
    ring = sorted(range(size), key=hosts.__getitem__)
    first = most if most < size else 1
    offsets = {(first + n) % size for n in range(_COPIES)} - {0}
    found = {rank: sorted(ring[(n + o) % size] for o in offsets) for n, rank in enumerate(ring)}
    return [found[rank] for rank in range(size)]


class Mirror:
    def __init__(self, rank: int, history: History) -> None:
        """`history` is what the last run left of the state that this one begins with."""
        self.rank = rank
        self._kept = {owner: deque(each, _KEPT) for owner, each in history.items()}
        self._sent: Snapshot | None = None
        self._outboxes: dict[socket.socket, bytearray] = {}
        self._sources: list[_Source] = []
        self._timeouts = 0
        _open.add(self)

    def connect(self, peers: Peers) -> None:
        """Every rank calls it."""
        link = get_runtime().link
        assert link and get_runtime().link.dial
        collector, token = link.dial, secrets.token_bytes(16)
        listener, address = stores.open_port(collector)
        with listener:
            hosts, addresses, tokens = zip(
                *peers.gather((identity.host_name(), address, token)), strict=True
            )
            reached = []
            for keeper in keepers(hosts)[self.rank]:
                try:
                    target = stores.locate_store(addresses[keeper], collector)
                    link = socket.create_connection((target.host, target.port), _CONNECT_SECONDS)
                    link.sendall(_GREETING.pack(tokens[keeper], self.rank))
                except OSError as error:
                    warn_once(
                        "mirror",
                        f"rank {self.rank} can't reach rank {keeper} ({error}), so if it is "
                        "killed, training may have to go back to the checkpoint",
                    )
                    continue
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.setblocking(False)
                self._outboxes[link] = bytearray()
                reached.append(keeper)
            self._accept(listener, token, sum(self.rank in each for each in peers.gather(reached)))

    def send(self, snapshot: Snapshot) -> None:
        """Only what has changed goes out. It never blocks."""
        last = self._sent.pieces if self._sent else {}
        changed = {key: piece for key, piece in snapshot.pieces.items() if piece != last.get(key)}
        gone = [key for key in last if key not in snapshot.pieces]
        data = pickle.dumps((tuple(snapshot.age), changed, gone, *snapshot[2:]), 5)
        self._sent = snapshot
        self._keep(self.rank, snapshot)
        for outbox in self._outboxes.values():
            outbox += _LENGTH.pack(len(data)) + data
        self._exchange()

    def wait(self, age: Age | None, patience: float = math.inf) -> None:
        """Until all is sent, and those whose snapshots this rank keeps have reached `age`.

        A loop whose ranks are not in step, as under DDP's `join`, is soon no longer waited for.
        """
        is_bounded = patience < math.inf
        deadline = time.monotonic() + (0 if is_bounded and self._has_given_up else patience)
        while True:
            late = [each for each in self._sources if age and not each.has_reached(age)]
            if any(source.has_ended for source in late):
                raise PeerIsOut
            unsent = [link for link, outbox in self._outboxes.items() if outbox]
            if not (late or unsent) or (left := deadline - time.monotonic()) <= 0:
                break
            poller = select.poll()
            for source in self._sources:
                if not source.has_ended:
                    poller.register(source.link, select.POLLIN)
            for link in unsent:
                poller.register(link, select.POLLOUT)
            poller.poll(1000 * left if is_bounded else None)
            self._exchange()
        self._timeouts = self._timeouts + 1 if late or unsent else 0

    def pairs(self) -> list[tuple[Snapshot, Snapshot]]:
        """The newest of each source, beside this rank's own of the same age."""
        own = {snapshot.age: snapshot for snapshot in self._kept.get(self.rank, ())}
        newest = (source.last for source in self._sources if source.last)
        return [(own[theirs.age], theirs) for theirs in newest if theirs.age in own]

    def close(self) -> History:
        self._exchange()
        self._close_links()
        return {owner: list(each) for owner, each in self._kept.items()}

    @property
    def _has_given_up(self) -> bool:
        return self._timeouts >= _MOST_TIMEOUTS

    def _accept(self, listener: socket.socket, token: bytes, count: int) -> None:
        """They have all connected by now. Anybody else who has is turned away."""
        listener.settimeout(_CONNECT_SECONDS)
        while len(self._sources) < count:
            link, greeting = listener.accept()[0], b""
            link.settimeout(_CONNECT_SECONDS)
            with suppress(OSError):
                greeting = link.recv(_GREETING.size, socket.MSG_WAITALL)
            if len(greeting) == _GREETING.size and secrets.compare_digest(greeting[:16], token):
                self._sources.append(_Source(_GREETING.unpack(greeting)[1], link))
            else:
                link.close()

    def _exchange(self) -> None:
        # An interrupt could lose a message that has been read, and the next says only what changed.
        was_deferred, get_runtime().interrupt.is_deferred = (
            get_runtime().interrupt.is_deferred,
            True,
        )
        try:
            self._send_and_receive()
        finally:
            get_runtime().interrupt.is_deferred = was_deferred

    def _send_and_receive(self) -> None:
        for link, outbox in self._outboxes.items():
            try:
                del outbox[: link.send(outbox) if outbox else 0]
            except BlockingIOError:
                pass
            except OSError:
                outbox.clear()  # That peer is gone, which its own fault will say.
        for source in self._sources:
            for snapshot in source.receive():
                self._keep(source.rank, snapshot)

    def _keep(self, owner: int, snapshot: Snapshot) -> None:
        kept = self._kept.setdefault(owner, deque(maxlen=_KEPT))
        if kept and kept[-1].age.update and snapshot.age.update:
            kept.pop()  # Only a step's last update can stand in for its end.
        kept.append(snapshot)
        while len(kept) > _KEPT_IF_LARGE and snapshot.is_large:
            kept.popleft()

    def _close_links(self) -> None:
        for link in [*self._outboxes, *(source.link for source in self._sources)]:
            link.close()
        self._outboxes, self._sources = {}, []


class _Source:
    """A peer whose snapshots this rank keeps."""

    def __init__(self, rank: int, link: socket.socket) -> None:
        self.rank, self.link = rank, link
        self.last: Snapshot | None = None
        self.has_ended = False
        self._inbox = bytearray()
        link.setblocking(False)

    def has_reached(self, age: Age) -> bool:
        return self.last is not None and self.last.age >= age

    def receive(self) -> list[Snapshot]:
        inbox, snapshots, size = self._inbox, [], 1 << 16
        try:
            while not self.has_ended:
                inbox += (data := self.link.recv(size))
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
            age, changed, gone, *rest = pickle.loads(inbox[_LENGTH.size : end])
            pieces = (self.last.pieces if self.last else {}) | changed
            for key in gone:
                pieces.pop(key, None)
            self.last = Snapshot(Age(*age), pieces, *rest)
            snapshots.append(self.last)
            del inbox[:end]
        return snapshots


def _after_fork() -> None:
    """A loader's worker would keep a killed rank's connections open."""
    for mirror in _open:
        mirror._close_links()


_open: "weakref.WeakSet[Mirror]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
