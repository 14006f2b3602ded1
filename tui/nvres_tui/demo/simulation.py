"""Thousands of simulated ranks in one process, connected to a real collector.

`python -m nvres_tui.demo.simulation RANKS` runs them against NVRES_COLLECTOR until SIGTERM.
"""

import argparse
import itertools
import os
import secrets
import select
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import zmq

from nvres.wire import codec
from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.keys import load_keys
from nvres.wire.restarts import Hello
from nvres.wire.session import JobRef
from nvres_tui.demo.simulated_ranks import Cluster, SimulatedRank, reserve_descriptors

_SECONDS_TO_FINISH = 5.0
_SLICES = 20
"""Ranks take turns within each second, as their pulses would be spread in a real job."""
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
"""Plain integers, since arithmetic on enumerations would take most of the time here."""


class SimulatedJob:
    """One thread serves all ranks. Each has its own encrypted connection."""

    def __init__(self, address: Address, cluster: Cluster, name: str = "simulation") -> None:
        reserve_descriptors(cluster.size)
        keys, numeric = load_keys(), address.resolved()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, cluster.size + 16)
        # zmq's own poller takes time in proportion to all sockets, and epoll to those with news.
        self._epoll = select.epoll()
        self._ranks: dict[int, tuple[SimulatedRank, zmq.Socket[bytes]]] = {}
        job = JobRef(secrets.token_hex(10), name, simulated=True)
        for rank in range(cluster.size):
            hello = Hello(
                job=job,
                host=cluster.host(rank),
                node=cluster.host(rank),
                incarnation=secrets.randbits(52),
                initial_rank=rank,
                world_size=cluster.size,
                pid=os.getpid(),
            )
            socket = self._context.socket(zmq.DEALER)
            socket.curve_serverkey = keys.server_public
            socket.curve_publickey = keys.client.public
            socket.curve_secretkey = keys.client.private
            socket.ipv6 = ":" in numeric.host
            socket.reconnect_ivl_max = 5_000
            socket.connect(f"tcp://{numeric}")
            self._epoll.register(socket.fileno(), select.EPOLLIN)
            self._ranks[socket.fileno()] = SimulatedRank(hello, cluster), socket
        descriptors = list(self._ranks)
        self._turns = itertools.cycle(descriptors[n::_SLICES] for n in range(_SLICES))
        self._turn_at = time.monotonic()

    def __enter__(self) -> "SimulatedJob":
        return self

    def __exit__(self, *_: object) -> None:
        self._epoll.close()
        self._context.destroy(linger=0)

    def run(self, until: Callable[[], bool]) -> None:
        """Serve the ranks until the condition holds, or the last of them has left."""
        while self._ranks and not until():
            for descriptor, _ in self._epoll.poll(max(0, self._turn_at - time.monotonic())):
                self._exchange(descriptor, ())
            if (now := time.monotonic()) >= self._turn_at:
                self._turn_at = max(self._turn_at, now - 1) + 1 / _SLICES
                for descriptor in next(self._turns):
                    if descriptor in self._ranks:
                        self._exchange(descriptor, self._ranks[descriptor][0].tick(now))

    def finish(self) -> None:
        """Have the job end well. `run` then returns once the collector knows."""
        for descriptor, (rank, _) in list(self._ranks.items()):
            self._exchange(descriptor, rank.finish(time.monotonic()))

    def _exchange(self, descriptor: int, packets: Iterable[codec.Packet]) -> None:
        rank, socket = self._ranks[descriptor]
        while True:
            for packet in packets:
                with suppress(zmq.Again):
                    socket.send(codec.encode(packet), _NOBLOCK)
            # Sending may swallow the descriptor's signal, so always look afterwards.
            if not int(socket.get(_EVENTS)) & _POLLIN:
                break
            packets = rank.receive(codec.decode_answer(socket.recv()), time.monotonic())
        if rank.is_gone:
            self._epoll.unregister(descriptor)
            del self._ranks[descriptor]
            socket.close(linger=0)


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
        job.run(until=lambda: bool(signals))
        job.finish()
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        job.run(until=lambda: time.monotonic() > deadline)


if __name__ == "__main__":
    try:
        _main()
    except NvresError as error:
        sys.exit(f"nvres: {error}")
