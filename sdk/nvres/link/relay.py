"""Both ends of the local socket through which a host's ranks report by way of its agent.

The agent merges what its ranks say alike, and keeps nothing. Each rank's outbox sees to delivery
from end to end, so losing the agent loses no event. The socket is in the abstract namespace, so it
needs no folder, and it demands the same key as the collector's.
"""

import errno
import hashlib
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from nvres.link.batcher import Batcher
from nvres.link.locator import start_detached_helper
from nvres.log import warn_once
from nvres.wire import batches
from nvres.wire.address import Address
from nvres.wire.failover import StoreSpec
from nvres.wire.keys import Keys
from nvres.wire.nodes import NodeHello
from nvres.wire.processes import ProcessHandle
from nvres.wire.sockets import ClientSocket, Context, Endpoint, ServerSocket

_Process = TypeVar("_Process")
_PING = b""
_STATUS_PREFIX = b"\0"
"""No frame from a collector begins like this, since there is no wire version 0."""
_CAN_WAIT = b"\0"
"""A rank puts this before a routine pulse, and before an answer to an order."""
_PING_SECONDS = 1.1
"""A little more than a pulse's usual interval, so that pings go along with pulses."""
_LEAST_PING_SECONDS = 0.2
_ANSWER_SECONDS = 0.5
"""A rank bypasses an agent that takes longer to answer."""
_FROZEN_SECONDS = 30.0
_LONGEST_WAIT_TO_START = 60.0


@dataclass(frozen=True)
class AgentSettings:
    """The agent's one argument. The numbers are descriptors that it inherits."""

    hello: NodeHello
    collector: Address
    listener: int
    launcher_pipe: int | None = None
    collector_backup: int | None = None
    rendezvous_store: Address | None = None
    """Given on a node that came late. If this store is gone, so is the job."""
    store: StoreSpec | None = None
    """Given if the collector can move."""
    successor_port: int = 0


def start_agent(settings: AgentSettings, start: Callable[..., _Process]) -> _Process:
    """`start` is one of the locator's two ways to start a helper."""
    inherited = (settings.listener, settings.launcher_pipe, settings.collector_backup)
    return start(
        "nvres.agent",
        msgspec.json.encode(settings).decode(),
        keep=[descriptor for descriptor in inherited if descriptor is not None],
    )


def is_frozen(agent: ProcessHandle, seconds_unanswered: float) -> bool:
    """Whether to kill an agent and start another. A busy host may merely make it slow."""
    if seconds_unanswered < _ANSWER_SECONDS:
        return False
    return seconds_unanswered >= _FROZEN_SECONDS or agent.is_stopped


def listen_for_ranks(listener: socket.socket, hello: NodeHello) -> None:
    """Only one process can, so the socket is also the lock that allows one agent for a node."""
    listener.bind(f"\0{_socket_name(hello)}")
    listener.listen(socket.SOMAXCONN)


def snapshot_socket_name(node: str, run: str) -> str:
    """Where the agent of a hello with these fields holds snapshots."""
    return f"{_name_of(node, run)}/snapshots"


def _socket_name(hello: NodeHello) -> str:
    return _name_of(hello.node, hello.run)


def _name_of(node: str, run: str) -> str:
    return "nvres/" + hashlib.sha256(f"{os.getuid()}/{node}/{run}".encode()).hexdigest()


@dataclass(frozen=True)
class _AgentStatus:
    """The answer to a ping."""

    process: ProcessHandle
    collector: Endpoint | None
    """None while the agent has no connection to it."""


class Relay:
    """The agent's end. The agent's link calls it, and carries its batches."""

    def __init__(self, listener: socket.socket, keys: Keys) -> None:
        assert keys.control is not None
        roles = {keys.control.public: "rank"}
        self.server = ServerSocket(listener, keys, roles, batches.MOST_FRAME_BYTES)
        self._status = _AgentStatus(ProcessHandle.of(os.getpid()), None)
        self._told: set[bytes] = set()
        """The ranks that have the present status."""
        self.batcher = Batcher()

    def set_collector(self, collector: Endpoint | None) -> None:
        if collector != self._status.collector:
            self._status = _AgentStatus(self._status.process, collector)
            told, self._told = self._told, set()
            for rank in told:
                self._send_status(rank)

    def read_ranks(self) -> None:
        for _ in range(batches.MOST_FRAMES):
            if (received := self.server.receive()) is None:
                break
            rank, frame, _role = received
            if frame == _PING:
                self._told.add(rank)
                self._send_status(rank)
            else:
                can_wait, frame = frame.startswith(_CAN_WAIT), frame.removeprefix(_CAN_WAIT)
                self.batcher.add(rank, frame, time.monotonic(), can_wait=can_wait)

    def _send_status(self, rank: bytes) -> None:
        self.server.send(rank, _STATUS_PREFIX + msgspec.json.encode(self._status))


class AgentClient:
    """A rank's end. Where no launcher does, it also starts the agent and replaces a lost one."""

    def __init__(
        self, context: Context, keys: Keys, link_id: bytes, hello: NodeHello, collector: Address
    ) -> None:
        """`hello` is the agent's. It names no run under a launcher."""
        self.collector: Endpoint | None = None
        """The collector, for as long as the agent answers and is connected to it."""
        self._hello, self._address = hello, collector
        self._is_launched = not hello.run
        self._process: ProcessHandle | None = None
        self._listener: socket.socket | None = None
        self._has_answered = False
        self._asked_at: float | None = None
        self._pinged_at = self._start_at = 0.0
        self._wait_to_start = 1.0
        self._start(time.monotonic())
        self.channel = ClientSocket(context, f"ipc://@{_socket_name(hello)}", keys, link_id)

    def is_expected(self, seconds_waited: float) -> bool:
        """Whether a new rank should wait for the agent instead of dialling the collector."""
        has_news = self._has_answered or self.channel.is_absent
        return not has_news and seconds_waited < _ANSWER_SECONDS

    def check(self, now: float, *, may_start: bool) -> None:
        if self._asked_at is not None and now - self._asked_at >= _ANSWER_SECONDS:
            self._note_silence(now - self._asked_at)
        if self.channel.is_open and now - self._pinged_at >= _LEAST_PING_SECONDS:
            self._pinged_at, self._asked_at = now, self._asked_at or now
            self.channel.send(_PING)
        if self.channel.is_absent and may_start:
            self._start(now)

    def seconds_to_check(self, now: float) -> float:
        if self._asked_at is not None:
            return max(self._asked_at + _ANSWER_SECONDS - now, _LEAST_PING_SECONDS)
        return self._pinged_at + _PING_SECONDS - now if self.channel.is_open else _PING_SECONDS

    def send(self, frame: bytes, *, can_wait: bool) -> None:
        self.channel.send(_CAN_WAIT + frame if can_wait else frame)

    def received(self) -> Iterator[bytes]:
        """The collector's frames."""
        for frame in self.channel.received():
            if not frame.startswith(_STATUS_PREFIX):
                yield frame
                continue
            status = msgspec.json.decode(frame[1:], type=_AgentStatus)
            self._process, self._asked_at, self._has_answered = status.process, None, True
            self._wait_to_start, self._start_at = 1.0, 0.0
            # A rank that was given another address for the collector keeps to that one.
            found = status.collector
            is_ours = found and (found.address == self._address or found.first_host)
            self.collector = found if is_ours else None

    def follow_news(self, now: float) -> None:
        for news in self.channel.news():
            if news == "connected":
                self._pinged_at, self._asked_at = 0.0, now
            elif news == "closed":
                self.collector, self._asked_at, self._has_answered = None, None, False

    def disown(self) -> None:
        """In a forked child. Its copy of the listener would keep the next agent from starting."""
        if self._listener:
            self._listener.close()

    def _note_silence(self, seconds: float) -> None:
        if self.channel.socket.poll(0):
            return  # It is this thread that was held up.
        self.collector = None
        if not self._has_answered:
            seconds = _ANSWER_SECONDS  # Its imports may take any time on a slow file system.
        if self._process and not self._is_launched and is_frozen(self._process, seconds):
            self._process.send_signal(signal.SIGKILL)

    def _start(self, now: float) -> None:
        if self._is_launched or now < self._start_at:
            return
        try:
            with socket.socket(socket.AF_UNIX) as self._listener:
                listen_for_ranks(self._listener, self._hello)
                # An agent that cannot run at all must not keep the host busy with attempts.
                self._start_at = now + self._wait_to_start
                self._wait_to_start = min(2 * self._wait_to_start, _LONGEST_WAIT_TO_START)
                settings = AgentSettings(self._hello, self._address, self._listener.fileno())
                self._process = start_agent(settings, start_detached_helper)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                warn_once("agent", f"no agent ({error}), so only timeouts will notice a death")
