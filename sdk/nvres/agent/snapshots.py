"""Holds the buffers of this host's ranks so that they outlive them, and copies from other hosts."""

import os
import socket
import time
from collections import deque
from itertools import chain

import zmq
from msgspec.structs import replace

from nvres.log import log
from nvres.wire import cgroups, codec
from nvres.wire import snapshots as wire
from nvres.wire.address import Address
from nvres.wire.discovery import memory_file
from nvres.wire.errors import NvresError
from nvres.wire.keys import Keys
from nvres.wire.snapshots import Answer, Handle, Held, Label, Writer
from nvres.wire.sockets import ServerSocket

_PEAK_SECONDS = 3600.0
"""For this long, snapshots leave room for a peak of the job's memory to come again."""
_DECRYPTING_THREADS = 8


class SnapshotStore:
    def __init__(self) -> None:
        self._buffers: dict[int, int] = {}
        """Descriptors by inode."""
        self._inodes: dict[tuple[Writer, bool], list[int]] = {}
        """By writer and whether they are copies. A replacement may take a writer's buffer over."""
        self._forgotten_before: dict[str, int] = {}
        self._lows: deque[tuple[float, int]] = deque()
        """When the room was measured and what it was, for each that no later one is below."""

    @property
    def is_empty(self) -> bool:
        return not self._buffers

    def hold(self, request: wire.Hold) -> Answer:
        writer = request.writer
        if writer.generation < self._forgotten_before.get(writer.training, 0):
            return Answer(is_outdated=True)
        for handle in request.buffers:
            if handle.inode not in self._buffers:
                self._buffers[handle.inode] = handle.open()
        self._inodes[writer, False] = [handle.inode for handle in request.buffers]
        self._close_unlisted()
        self.check_memory()
        return Answer(room=max(0, self._lows[0][1]))

    def held(self, training: str) -> Answer:
        held = (
            Held(Handle.of(buffer), writer, is_copy, wire.read_header(buffer))
            for (writer, is_copy), inodes in self._inodes.items()
            for buffer in map(self._buffers.__getitem__, inodes)
            if writer.training == training
        )
        return Answer(held=tuple(held))

    def forget(self, request: wire.Forget) -> None:
        if not request.but:
            self._forgotten_before[request.training] = request.generation
        for (writer, _), inodes in self._inodes.items():
            if writer.training == request.training and writer.generation < request.generation:
                inodes[:] = [inode for inode in inodes if self._label(inode) in request.but]
        self._close_unlisted()

    def drop(self, request: wire.Drop) -> None:
        for (writer, is_copy), inodes in self._inodes.items():
            if writer.training == request.training and (is_copy or not request.only_copies):
                inodes.clear()
        self._close_unlisted()

    def begin_copy(self, request: wire.BeginCopy) -> Answer:
        inodes = self._inodes.setdefault((request.writer, True), [])
        free = [each for each in inodes if not request.keep or self._label(each) != request.keep]
        if request.size - (self._allocated(free[0]) if free else 0) > cgroups.spare_memory():
            return Answer(problem="its host is short of memory")
        if not free:
            free.append(os.fstat(buffer := memory_file()).st_ino)
            self._buffers[free[0]] = buffer
            inodes += free
        wire.erase_header(self._buffers[free[0]])
        return Answer(inode=free[0])

    def write(self, request: wire.Write) -> None:
        os.pwrite(self._find(request.inode), request.data, request.offset)

    def read(self, request: wire.Read) -> Answer:
        size = min(request.size, wire.CHUNK_BYTES)
        return Answer(data=os.pread(self._find(request.inode), size, request.offset))

    def check_memory(self) -> float:
        """Lets go of everything if memory is short. Returns the seconds until the next check."""
        now, spare, lows = time.monotonic(), cgroups.spare_memory(), self._lows
        room = spare + sum(map(self._allocated, self._buffers))
        while lows and lows[-1][1] >= room:
            lows.pop()
        lows.append((now, room))
        while lows[0][0] < now - _PEAK_SECONDS:
            lows.popleft()
        if spare < 0:
            for buffer in self._buffers.values():
                wire.discard(buffer)
            self._inodes.clear()
            self._close_unlisted()
        return cgroups.seconds_to_fill(spare)

    def _close_unlisted(self) -> None:
        self._inodes = {owner: inodes for owner, inodes in self._inodes.items() if inodes}
        for inode in self._buffers.keys() - chain.from_iterable(self._inodes.values()):
            os.close(self._buffers.pop(inode))

    def _find(self, inode: int) -> int:
        if inode not in self._buffers:
            raise FileNotFoundError("the agent has let that snapshot go")
        return self._buffers[inode]

    def _label(self, inode: int) -> Label | None:
        return header.label if (header := wire.read_header(self._buffers[inode])) else None

    def _allocated(self, inode: int) -> int:
        return wire.allocated_bytes(self._buffers[inode])


class SnapshotServer:
    """Serves a store on a thread of its own, to those who have the job's secret."""

    def __init__(self, name: str, keys: Keys) -> None:
        """`name` is that of the socket for this host's ranks."""
        self.store = SnapshotStore()
        self._name, self._keys = name, keys
        self._servers: list[ServerSocket] = []
        self._port = 0

    def run(self) -> None:
        try:
            self._serve(self._listen_on_host())
        except Exception:
            log.exception("the agent can hold no more snapshots")

    def _listen_on_host(self) -> ServerSocket:
        listener = socket.socket(socket.AF_UNIX)
        while not listener.getsockname():
            try:
                listener.bind(f"\0{self._name}")
            except OSError:
                time.sleep(0.1)  # The last agent is slow to die, having much memory to free.
        listener.listen(socket.SOMAXCONN)
        return self._add_server(listener, threads=1)

    def _add_server(self, listener: socket.socket, threads: int) -> ServerSocket:
        assert self._keys.control
        roles = {self._keys.control.public: "rank"}
        self._servers.append(ServerSocket(listener, self._keys, roles, wire.MESSAGE_BYTES, threads))
        return self._servers[-1]

    def _serve(self, local: ServerSocket) -> None:
        check_at = 0.0
        while True:
            if not self.store.is_empty and time.monotonic() >= check_at:
                check_at = time.monotonic() + self.store.check_memory()
            wait = -1 if self.store.is_empty else max(0, int(1000 * (check_at - time.monotonic())))
            sockets = [each for server in self._servers for each in (server.zap, server.socket)]
            zmq.zmq_poll([(each, zmq.POLLIN) for each in sockets], wait)
            for server in list(self._servers):
                server.authorise(64)
                if received := server.receive():
                    server.send(received[0], wire.pack(self._answer(received[1], server is local)))

    def _answer(self, frame: bytes, is_local: bool) -> Answer:
        try:
            request = codec.parse(frame, wire.Envelope).request
            if not (is_local or isinstance(request, wire.BeginCopy | wire.Write | wire.Read)):
                return Answer(problem="only the agent's own host may ask that")
            return replace(self._obey(request) or Answer(), port=self._port)
        except (OSError, NvresError) as error:
            return Answer(problem=str(error))

    def _obey(self, request: wire.Request) -> Answer | None:
        match request:
            case wire.Hold():
                return self.store.hold(request)
            case wire.List():
                return self.store.held(request.training)
            case wire.BeginCopy():
                return self.store.begin_copy(request)
            case wire.Read():
                return self.store.read(request)
            case wire.Write():
                self.store.write(request)
            case wire.Forget():
                self.store.forget(request)
            case wire.Drop():
                self.store.drop(request)
            case wire.Listen() if not self._port:
                listener = Address(request.host, 0).listen()
                self._port = listener.getsockname()[1]
                self._add_server(listener, _DECRYPTING_THREADS)
        return None
