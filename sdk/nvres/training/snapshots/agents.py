"""The agents that hold one training's snapshots: where each is, and what it holds."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from nvres.link.relay import snapshot_socket_name
from nvres.link.snapshot_client import SnapshotClient
from nvres.log import warn_once
from nvres.rank import identity
from nvres.rank.restart import stores
from nvres.rank.runtime import Runtime
from nvres.training.peers import Peers
from nvres.training.snapshots.buffers import BufferPool, close_pools, pool_for
from nvres.wire import snapshots as wire
from nvres.wire.errors import UsageError
from nvres.wire.keys import job_keys
from nvres.wire.restarts import StoreAddress
from nvres.wire.snapshots import Held, Writer
from nvres.wire.sockets import Endpoint

EVERY, MEMORY = "NVRES_SNAPSHOT_EVERY", "NVRES_SNAPSHOT_MEMORY"
_SAME_NAME = (
    "no snapshots are taken of this training, which a restart could take for an earlier one; "
    "give each Resume its own folder, or other names for its objects"
)
_LOCAL_SECONDS, _REMOTE_SECONDS = 5.0, 10.0


class Settings(NamedTuple):
    every: int | None = None
    """None leaves it to the budget of time, and 0 turns snapshots off."""
    memory: float = 0.5
    """The share that they may take of the memory that the job leaves free."""

    @classmethod
    def from_environment(cls) -> "Settings":
        every, memory = os.environ.get(EVERY, "").strip(), os.environ.get(MEMORY, "").strip()
        if every and not (every.isdecimal() and len(every) < 10):
            raise UsageError(f"{EVERY} takes a number of steps, or 0 for never, not {every!r}")
        with suppress(ValueError):
            if 0 < (share := float(memory or cls().memory)) <= 1:
                return cls(int(every) if every else None, share)
        raise UsageError(f"{MEMORY} takes a share above 0 and up to 1, such as 0.5, not {memory!r}")


class Training(NamedTuple):
    name: str
    is_repeat: bool = False
    """An earlier one had that name, as the folds of one script do. A restart may skip either."""


class TrainingNames:
    """A training is known across restarts by its command line, folder and objects' names."""

    def __init__(self) -> None:
        self._calls, self._has_call_ended = 0, False
        self._begun: dict[object, tuple[int, int]] = {}
        """The Wrapper's call in which each was first begun, and the last generation."""

    def name_of_next(self, folder: object, objects: object, generation: int) -> Training:
        if self._has_call_ended:
            self._has_call_ended = False
            close_pools()
        call, last = self._begun.get(objects, (self._calls, None))
        if folder is None:
            self._begun[objects] = call, generation
        is_repeat = folder is None and (call != self._calls or last == generation)
        return Training(identity.digest(sys.argv, folder, objects), is_repeat)

    def end_call(self, runtime: Runtime, *, has_failed: bool) -> None:
        """A Wrapper's call has ended. Its snapshots stay while another process may come."""
        self._calls += 1
        self._has_call_ended = True
        if not (has_failed or _has_launcher(runtime)):
            close_pools()


def _has_launcher(runtime: Runtime) -> bool:
    """Whether something can start all ranks again, as the next generation of this run."""
    return bool(identity.Ticket.find() or (runtime.identity and runtime.identity.starter))


class _Member(NamedTuple):
    training: Training
    host: str
    node: str
    settings: Settings


@dataclass
class Agents:
    writer: Writer
    settings: Settings
    """Rank 0's."""
    nodes: list[str]
    """Each rank's agent."""
    hosts: list[str]
    """What each rank may be lost with: its host, or its node if all are on one host."""
    held: list[tuple[str, Held]]
    """The complete snapshots of earlier generations, each with its node."""
    pool: BufferPool
    _addresses: dict[str, StoreAddress]
    _collector: Endpoint | None

    @classmethod
    def find(cls, training: Training, peers: Peers, runtime: Runtime) -> "Agents | None":
        """Every rank calls it. None if no restart could use a snapshot."""
        ticket, link = identity.Ticket.find(), runtime.link
        can_restart = runtime.interrupt.armed or _has_launcher(runtime)
        node, mine = ticket.node if ticket else identity.node_id(), None
        if link and can_restart and (ticket or link.welcome):
            mine = _Member(training, identity.host_name(), node, Settings.from_environment())
        if len(members := list(filter(None, peers.gather(mine)))) < peers.size:
            return None
        assert link
        run = link.welcome.run if link.welcome and not ticket else ""
        url = f"ipc://@{snapshot_socket_name(node, run)}"
        writer = Writer(members[0].training.name, runtime.generation, peers.rank)
        settings = members[0].settings
        nodes, hosts = [each.node for each in members], [each.host for each in members]
        pool = pool_for(writer, SnapshotClient(url, job_keys(), _LOCAL_SECONDS))
        if any(member.training.is_repeat for member in members):
            pool.forget()
            if peers.rank == 0 and settings.every != 0:
                warn_once("trainings", _SAME_NAME)
            return None
        collector = _await_collector(runtime) if len(set(nodes)) > 1 else None
        address, held = _ask_own_agent(pool, collector) if settings.every != 0 else (None, [])
        is_first = nodes.index(node) == peers.rank
        answers = peers.gather((node, address, held if is_first else []))
        return cls(
            writer,
            settings,
            nodes,
            hosts if len(set(hosts)) > 1 else nodes,
            [(node, each) for node, _, held in answers for each in held],
            pool,
            {node: address for node, address, _ in answers if address},
            collector,
        )

    @property
    def own_node(self) -> str:
        return self.nodes[self.writer.rank]

    def connect(self, node: str, port: int = 0) -> SnapshotClient:
        """To another node's agent. One that has been replaced has a new `port`."""
        if not (self._collector and (address := self._addresses.get(node))):
            raise ConnectionError("its agent has opened no port")
        found = stores.locate_store(
            StoreAddress(address.host, port or address.port), self._collector
        )
        return SnapshotClient(f"tcp://{found}", job_keys(), _REMOTE_SECONDS)


def _ask_own_agent(
    pool: BufferPool, collector: Endpoint | None
) -> tuple[StoreAddress | None, list[Held]]:
    """Where other hosts reach it, and what it holds. This rank takes its old buffers over."""
    address, held, writer = None, [], pool.writer
    with suppress(OSError):  # The writer says so if there is no agent.
        if writer.generation:
            pool.hold()  # The agent may be a new one.
            held = list(pool.ask(wire.List(writer.training)).held)
            pool.adopt(held)
        if collector:
            pool.listen_on, host = stores.hosts_for_port(collector)
            address = StoreAddress(host, pool.ask(wire.Listen(pool.listen_on)).port)
    earlier = (each for each in held if each.header and each.header.label[0] < writer.generation)
    return address, list({each.handle.inode: each for each in earlier}.values())


def _await_collector(runtime: Runtime) -> Endpoint | None:
    """The route to it shows which of this host's addresses the others can reach."""
    assert runtime.link
    deadline = time.monotonic() + _LOCAL_SECONDS
    while runtime.link.collector is None and time.monotonic() < deadline:
        time.sleep(0.01)
    return runtime.link.collector
