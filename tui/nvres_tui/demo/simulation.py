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
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import zmq

from nvres.wire import batches, codec
from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.keys import load_keys
from nvres.wire.restarts import Hello
from nvres.wire.session import JobRef
from nvres_tui.demo.simulated_ranks import Cluster, SimulatedRank, reserve_descriptors

_SECONDS_TO_FINISH = 5.0
_SLICES = 20
"""Hosts take turns within each second. As in a real job, the ranks of one pulse together."""
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
"""Plain integers, since arithmetic on enumerations would take most of the time here."""


@dataclass(frozen=True)
class _Host:
    socket: "zmq.Socket[bytes]"
    ranks: dict[bytes, SimulatedRank]
    """By the ids of their links."""


class SimulatedJob:
    """One thread serves all ranks. Those of a host share a connection, as through an agent."""

    def __init__(self, address: Address, cluster: Cluster, name: str = "simulation") -> None:
        reserve_descriptors(cluster.size)
        keys, numeric = load_keys(), address.resolved()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, cluster.size + 16)
        # zmq's own poller takes time in proportion to all sockets, and epoll to those with news.
        self._epoll = select.epoll()
        self._hosts: dict[int, _Host] = {}
        """By the descriptors of their sockets."""
        job = JobRef(secrets.token_hex(10), name, simulated=True)
        for host_name, ranks in itertools.groupby(range(cluster.size), cluster.host):
            socket = self._context.socket(zmq.DEALER)
            socket.curve_serverkey = keys.server_public
            socket.curve_publickey = keys.client.public
            socket.curve_secretkey = keys.client.private
            socket.ipv6 = ":" in numeric.host
            socket.reconnect_ivl_max = 5_000
            socket.connect(f"tcp://{numeric}")
            self._epoll.register(socket.fileno(), select.EPOLLIN)
            host = self._hosts[socket.fileno()] = _Host(socket, {})
            for rank in ranks:
                hello = Hello(
                    job=job,
                    host=host_name,
                    node=host_name,
                    incarnation=secrets.randbits(52),
                    initial_rank=rank,
                    world_size=cluster.size,
                    pid=os.getpid(),
                )
                host.ranks[batches.new_link_id()] = SimulatedRank(hello, cluster)
        hosts = list(self._hosts.values())
        self._turns = itertools.cycle(hosts[n::_SLICES] for n in range(_SLICES))
        self._turn_at = time.monotonic()

    def __enter__(self) -> "SimulatedJob":
        return self

    def __exit__(self, *_: object) -> None:
        self._epoll.close()
        self._context.destroy(linger=0)

    def run(self, until: Callable[[], bool]) -> None:
        """Serve the ranks until the condition holds, or the last of them has left."""
        while self._hosts and not until():
            for descriptor, _ in self._epoll.poll(max(0, self._turn_at - time.monotonic())):
                self._exchange(self._hosts[descriptor], {})
            if (now := time.monotonic()) >= self._turn_at:
                self._turn_at = max(self._turn_at, now - 1) + 1 / _SLICES
                for host in next(self._turns):
                    if ranks := host.ranks.items():
                        self._exchange(host, {key: rank.tick(now) for key, rank in ranks})

    def finish(self) -> None:
        """Have the job end well. `run` then returns once the collector knows."""
        now = time.monotonic()
        for host in list(self._hosts.values()):
            self._exchange(host, {key: list(rank.finish(now)) for key, rank in host.ranks.items()})

    def _exchange(self, host: _Host, packets: dict[bytes, list[codec.Packet]]) -> None:
        while True:
            frames = ((key, codec.encode(packet)) for key in packets for packet in packets[key])
            for batch in batches.pack_within_limits(frames):
                with suppress(zmq.Again):
                    host.socket.send(batch, _NOBLOCK)
            # Sending may swallow the descriptor's signal, so always look afterwards.
            if not int(host.socket.get(_EVENTS)) & _POLLIN:
                break
            packets = self._deliver(host, host.socket.recv())
        for link_id in [link_id for link_id, rank in host.ranks.items() if rank.is_gone]:
            del host.ranks[link_id]
        if not host.ranks:
            self._epoll.unregister(descriptor := host.socket.fileno())
            del self._hosts[descriptor]
            host.socket.close(linger=0)

    @staticmethod
    def _deliver(host: _Host, frame: bytes) -> dict[bytes, list[codec.Packet]]:
        """Returns the ranks' answers."""
        if not frame.startswith(batches.PREFIX):
            deliveries: batches.Deliveries = [(list(host.ranks), frame)]  # It refuses the host.
        else:
            deliveries = batches.unpack_deliveries(frame)
        answers: dict[bytes, list[codec.Packet]] = defaultdict(list)
        for receivers, inner in deliveries:
            message, now = codec.decode_answer(inner), time.monotonic()
            for link_id in receivers:
                if rank := host.ranks.get(link_id):
                    answers[link_id] += rank.receive(message, now)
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
        job.run(until=lambda: bool(signals))
        job.finish()
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        job.run(until=lambda: time.monotonic() > deadline)


if __name__ == "__main__":
    try:
        _main()
    except NvresError as error:
        sys.exit(f"nvres: {error}")
