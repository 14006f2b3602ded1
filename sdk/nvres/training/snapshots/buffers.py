"""A rank's buffers. They last through restarts in place, since pinning memory takes seconds."""

import errno
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

import torch

from nvres import device
from nvres.link.snapshot_client import SnapshotClient
from nvres.wire import cgroups
from nvres.wire import snapshots as wire
from nvres.wire.background import BackgroundCall
from nvres.wire.discovery import memory_file
from nvres.wire.snapshots import Answer, Handle, Held, Label, Request, Writer

_ALLOCATED_AT_ONCE = 64 << 20
_SECONDS_BETWEEN_HOLDS = 1.0


class Buffer:
    """It is closed with its last reference, so that a copy under way can still end."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.handle = descriptor, Handle.of(descriptor)
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.is_busy = False
        """A GPU may be writing to it."""
        self.views: tuple[object, list[torch.Tensor]] = None, []
        """A placement of tensors, and where each lies in `memory`."""
        self._unpin: Callable[[], object] = lambda: None
        weakref.finalize(self, os.close, descriptor).atexit = False

    @property
    def label(self) -> Label | None:
        return header.label if (header := wire.read_header(self.descriptor)) else None

    @property
    def is_discarded(self) -> bool:
        return wire.is_discarded(self.descriptor)

    def map(self, size: int, gpu: int | None) -> None:
        """Takes the memory bit by bit, so that other ranks' doing the same can't exhaust it."""
        for start in range(wire.allocated_bytes(self.descriptor), size, _ALLOCATED_AT_ONCE):
            more = min(size - start, _ALLOCATED_AT_ONCE)
            if cgroups.spare_memory() < more or self.is_discarded:
                raise OSError(errno.ENOMEM, "memory is short")
            os.posix_fallocate(self.descriptor, start, more)
        os.ftruncate(self.descriptor, size)
        mapping = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory = torch.frombuffer(mapping, dtype=torch.uint8)
        if gpu is not None and (unpin := device.pin(gpu, self.memory.data_ptr(), size)):
            self._unpin = at_end = weakref.finalize(self, lambda _mapped: unpin(), mapping)
            at_end.atexit = False

    def discard(self) -> None:
        """Frees its memory now. If it is busy, call this again when it no longer is."""
        wire.discard(self.descriptor)
        if not self.is_busy:
            self._unpin()


class BufferPool:
    """Keeps the agent told of the buffers, and lets them go when the host is short of memory."""

    def __init__(self, writer: Writer, agent: SnapshotClient) -> None:
        self.writer, self.listen_on = writer, ""
        self.answer: Answer | None = None
        """The agent's last. None while it does not answer."""
        self.was_emptied = False
        self.is_idle = False
        """Its training's loop has ended."""
        self._agent = agent
        self._buffers: list[Buffer] = []
        # There are two locks, so that an agent that is slow to answer holds up no step.
        self._changing, self._asking = threading.RLock(), threading.RLock()
        self._closed = threading.Event()
        self._watch: BackgroundCall[None] | None = None

    def ask(self, request: Request) -> Answer:
        with self._asking:
            try:
                return self._agent.ask(request)
            except ConnectionError:
                return self._agent.ask(request)  # A new agent takes a dead one's place at once.

    def hold(self) -> None:
        with self._asking:
            buffers = self._buffers
            try:
                answer = self.ask(wire.Hold(self.writer, tuple(each.handle for each in buffers)))
                if self.listen_on and not answer.port:
                    self.ask(wire.Listen(self.listen_on))
            except OSError:
                self.answer = None
                return
            self.answer = answer
            if answer.is_outdated:
                self._buffers = []

    def start_watching(self) -> None:
        self.hold()
        self._watch = self._watch or BackgroundCall(self._keep_watch, "snapshots")

    def adopt(self, held: Iterable[Held]) -> None:
        """Takes over what an earlier process of this rank has left."""
        left = (each for each in held if each.writer.rank == self.writer.rank and not each.is_copy)
        handles = {each.handle.inode: each.handle for each in left}
        with self._changing:
            new = handles.keys() - {each.handle.inode for each in self._buffers}
            self._buffers = [*self._buffers, *(Buffer(handles[inode].open()) for inode in new)]

    def renumber(self, writer: Writer) -> None:
        with self._asking, self._changing:
            self._buffers = self._buffers if writer.rank == self.writer.rank else []
            self.writer, self.is_idle = writer, False

    def erase_all_but(self, labels: Collection[Label]) -> None:
        for buffer in self._buffers:
            if buffer.label not in labels:
                wire.erase_header(buffer.descriptor)

    def take(self, size: int, keep: Collection[Label], most: int, gpu: int | None) -> Buffer:
        """An erased buffer of at least this size, other than those with the labels in `keep`."""
        with self._changing:
            before = set(self._buffers)
            if any(each.is_discarded for each in before):
                self.empty()
                raise OSError(errno.ENOMEM, "the agent has found memory short")
            kept = [each for each in self._buffers if each.is_busy or each.label in keep]
            free = [e for e in self._buffers if not (e in kept or 0 < len(e.memory) < size)]
            free = free[: max(1, most - len(kept))] or [Buffer(memory_file())]
            wire.erase_header((buffer := free[0]).descriptor)
            self._buffers = [*free, *kept]
            for dropped in before.difference(self._buffers):
                dropped.discard()
        if buffer not in before:
            self.hold()
        if not len(buffer.memory):
            buffer.map(size + size // 64, gpu)
        return buffer

    def empty(self) -> None:
        with self._changing:
            buffers, self._buffers = self._buffers, []
        for buffer in buffers:
            buffer.discard()
            self.was_emptied = True

    def forget(self, *, only_copies: bool = False) -> None:
        """Has the agent drop all that it holds of this training, other hosts' copies too."""
        if not only_copies:
            self.empty()
        if self.answer:
            with suppress(OSError):
                self.ask(wire.Drop(self.writer.training, only_copies))

    def close(self) -> None:
        with self._asking:
            self._closed.set()
            self.forget()
            self._agent.close()

    def _keep_watch(self) -> None:
        """The agent watches the memory too, but only this process can free what it has pinned."""
        waited, pause = 0.0, 0.0
        while not self._closed.wait(pause):
            spare = cgroups.spare_memory()
            if spare < 0 or any(each.is_discarded for each in self._buffers):
                self.empty()
                waited = _SECONDS_BETWEEN_HOLDS  # The agent is to measure the room at this peak.
            if (waited := waited + pause) >= _SECONDS_BETWEEN_HOLDS:
                waited = 0
                with self._asking:
                    if not self._closed.is_set():
                        self.hold()
            pause = cgroups.seconds_to_fill(spare) if self._buffers else _SECONDS_BETWEEN_HOLDS


_pools: dict[str, BufferPool] = {}


def pool_for(writer: Writer, agent: SnapshotClient) -> BufferPool:
    """The trainings that have been and gone in this generation give their memory up."""
    for other in _pools.values():
        is_earlier = other.writer.generation == writer.generation and other.is_idle
        if is_earlier and other.writer.training != writer.training:
            other.forget()
    pool = _pools.setdefault(writer.training, BufferPool(writer, agent))
    pool.renumber(writer)
    return pool


def close_pools() -> None:
    """No restart will go back to any of this process's trainings."""
    while _pools:
        _pools.popitem()[1].close()
