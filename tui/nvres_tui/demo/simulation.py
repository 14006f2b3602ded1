"""Thousands of simulated ranks in one process, connected to a real collector.

`python -m nvres_tui.demo.simulation RANKS` runs them against NVRES_COLLECTOR until SIGTERM.
"""

import argparse
import gc
import itertools
import os
import secrets
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import zmq

from nvres.wire import batches, codec
from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.keys import load_keys
from nvres.wire.session import JobRef
from nvres_tui.demo.simulated_hosts import SimulatedHost
from nvres_tui.demo.simulated_ranks import Cluster, reserve_descriptors

_SLICES = 20
"""Hosts take turns within each second. As in a real job, the ranks of one pulse together."""
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
"""Plain integers, since arithmetic on enumerations would take most of the time here."""
_CONNECTIONS_AT_ONCE = 256
_HANDSHAKES_AT_ONCE, _HANDSHAKE_MILLISECONDS = 512, 1_000
_decode = lru_cache(maxsize=64)(codec.decode_answer)
"""Most hosts get the same."""


@dataclass(frozen=True)
class _Connection:
    socket: "zmq.Socket[bytes]"
    hosts: list[SimulatedHost]
    """Only one, unless there are too few descriptors."""


class SimulatedJob:
    """One thread serves all hosts, or those of the ranks in `part`."""

    def __init__(
        self,
        address: Address,
        cluster: Cluster,
        name: str = "simulation",
        *,
        key: str = "",
        part: range | None = None,
    ) -> None:
        """Processes that each have a part of one job give the same `key`."""
        ranks, job = part or range(cluster.size), JobRef(key or secrets.token_hex(10), name, True)
        count, keys, numeric = reserve_descriptors(len(ranks)), load_keys(), address.resolved()
        self.hosts = [
            SimulatedHost(job, list(own), cluster)
            for _, own in itertools.groupby(ranks, cluster.host)
        ]
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, count + 16)
        # zmq's own poller takes time in proportion to all sockets, and epoll to those with news.
        self._epoll = select.epoll()
        self._connections: dict[int, _Connection] = {}
        """By the descriptors of their sockets."""
        handshaking: deque[zmq.Socket[bytes]] = deque()
        for first in range(count):
            socket = self._context.socket(zmq.DEALER)
            socket.curve_serverkey = keys.server_public
            socket.curve_publickey = keys.client.public
            socket.curve_secretkey = keys.client.private
            socket.ipv6 = ":" in numeric.host
            socket.reconnect_ivl_max = 5_000
            socket.immediate = count > _HANDSHAKES_AT_ONCE  # It is writable once connected.
            socket.connect(f"tcp://{numeric}")
            # ZeroMQ accepts slowly once it is busy, so no host speaks until most are connected.
            handshaking.append(socket)
            if len(handshaking) > _HANDSHAKES_AT_ONCE:
                handshaking.popleft().poll(_HANDSHAKE_MILLISECONDS, zmq.POLLOUT)
            self._epoll.register(socket.fileno(), select.EPOLLIN)
            self._connections[socket.fileno()] = _Connection(socket, self.hosts[first::count])
        for socket in handshaking:
            socket.poll(_HANDSHAKE_MILLISECONDS, zmq.POLLOUT)
        connections = list(self._connections.values())
        self._turns = itertools.cycle(connections[n::_SLICES] for n in range(_SLICES))
        self._turn_at = time.monotonic()

    def __enter__(self) -> "SimulatedJob":
        return self

    def __exit__(self, *_: object) -> None:
        self._epoll.close()
        self._context.destroy(linger=0)

    def run(self, until: Callable[[], bool]) -> None:
        """Serve the ranks until the condition holds, or the last of them has left."""
        while self._connections and not until():
            wait = max(0, self._turn_at - time.monotonic())
            for descriptor, _ in self._epoll.poll(wait, _CONNECTIONS_AT_ONCE):
                self._exchange(self._connections[descriptor], [])
            if (now := time.monotonic()) >= self._turn_at:
                self._turn_at = max(self._turn_at, now - 1) + 1 / _SLICES
                for connection in next(self._turns):
                    if hosts := connection.hosts:
                        self._exchange(connection, [e for host in hosts for e in host.tick(now)])

    def finish(self) -> None:
        """Have the job end well. `run` then returns once the collector knows."""
        now = time.monotonic()
        for connection in list(self._connections.values()):
            hosts = connection.hosts
            self._exchange(connection, [e for host in hosts for e in host.merge(host.finish(now))])

    def _exchange(self, connection: _Connection, entries: list[batches.Entry]) -> None:
        socket = connection.socket
        while True:
            for batch in batches.pack_within_limits(entries):
                with suppress(zmq.Again):
                    socket.send(batch, _NOBLOCK)
            # Sending may swallow the descriptor's signal, so always look afterwards.
            if not int(socket.get(_EVENTS)) & _POLLIN:
                break
            entries = self._deliver(connection, socket.recv())
            connection.hosts[:] = [host for host in connection.hosts if host.ranks]
        if not connection.hosts:
            self._epoll.unregister(descriptor := socket.fileno())
            del self._connections[descriptor]
            socket.close(linger=0)

    def _deliver(self, connection: _Connection, frame: bytes) -> list[batches.Entry]:
        """Returns the answers."""
        deliveries: batches.Deliveries
        if frame.startswith(batches.PREFIX):
            deliveries = batches.unpack_deliveries(frame)
        else:  # It refuses the connection.
            deliveries = [(list(host.ranks), frame) for host in connection.hosts]
        messages = [(receivers, _decode(inner)) for receivers, inner in deliveries]
        now, answers = time.monotonic(), []
        for host in connection.hosts:
            answers += host.merge([p for each in messages for p in host.receive(*each, now)])
        return answers


def _main() -> None:
    parser = argparse.ArgumentParser(description="Send simulated ranks to NVRES_COLLECTOR.")
    parser.add_argument("ranks", type=int)
    parser.add_argument("--step-seconds", type=float, default=0.5, help="with no straggler")
    given = parser.parse_args()
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    address = Address.parse(os.environ.get("NVRES_COLLECTOR", ""), "NVRES_COLLECTOR")
    cluster = Cluster(given.ranks, given.step_seconds)
    with SimulatedJob(address, cluster, os.environ.get("NVRES_JOB", "simulation")) as job:
        gc.freeze()  # A pass over so many ranks would stop their pulses.
        job.run(until=lambda: bool(signals))
        job.finish()
        deadline = time.monotonic() + cluster.seconds_to_finish
        job.run(until=lambda: time.monotonic() > deadline)


if __name__ == "__main__":
    try:
        _main()
    except NvresError as error:
        sys.exit(f"nvres: {error}")
