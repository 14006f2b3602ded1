"""A rank's buffers. They last through restarts in place, since pinning memory takes seconds."""

import errno
import mmap
import os
import threading
import weakref
from collections.abc import Collection, Iterable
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


class Buffer:
    """It is closed with its last reference, so that a copy under way can still end."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.is_busy = False
        self.views: tuple[object, list[torch.Tensor]] = None, []
        """A placement of tensors, and where each lies in `memory`."""
        weakref.finalize(self, os.close, descriptor).atexit = False

    @property
    def label(self) -> Label | None:
        return header.label if (header := wire.read_header(self.descriptor)) else None

    def map(self, size: int, gpu: int | None) -> None:
        """Takes the memory bit by bit, so that other ranks' doing the same can't exhaust it."""
        for start in range(512 * os.fstat(self.descriptor).st_blocks, size, _ALLOCATED_AT_ONCE):
            if cgroups.spare_memory() < (more := min(size - start, _ALLOCATED_AT_ONCE)):
                raise OSError(errno.ENOMEM, "memory is short")
            os.posix_fallocate(self.descriptor, start, more)
        os.ftruncate(self.descriptor, size)
        mapping = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory = torch.frombuffer(mapping, dtype=torch.uint8)
        if gpu is not None and (unpin := device.pin(gpu, self.memory.data_ptr(), size)):
            weakref.finalize(self, lambda _mapped: unpin(), mapping).atexit = False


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
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._watch: BackgroundCall[None] | None = None

    def ask(self, request: Request) -> Answer:
        with self._lock:
            return self._agent.ask(request)

    def hold(self) -> None:
        with self._lock:
            handles = tuple(Handle.of(buffer.descriptor) for buffer in self._buffers)
            try:
                answer = self.ask(wire.Hold(self.writer, handles))
                if self.listen_on and not answer.port:
                    self.ask(wire.Listen(self.listen_on))
            except OSError:
                self.answer = None
                return
            self.answer, self._buffers = answer, [] if answer.is_outdated else self._buffers

    def start_watching(self) -> None:
        if self._watch is None:
            self.hold()
            self._watch = BackgroundCall(self._keep_watch, "snapshots")

    def adopt(self, held: Iterable[Held]) -> None:
        """Takes over what an earlier process of this rank has left."""
        with self._lock:
            inodes = {Handle.of(buffer.descriptor).inode for buffer in self._buffers}
            for each in held:
                is_ours = each.writer.rank == self.writer.rank and not each.is_copy
                if is_ours and each.handle.inode not in inodes:
                    inodes.add(each.handle.inode)
                    self._buffers.append(Buffer(each.handle.open()))

    def renumber(self, writer: Writer) -> None:
        with self._lock:
            self._buffers = self._buffers if writer.rank == self.writer.rank else []
            self.writer, self.is_idle = writer, False

    def erase_all_but(self, labels: Collection[Label]) -> None:
        for buffer in self._buffers:
            if buffer.label not in labels:
                wire.erase_header(buffer.descriptor)

    def take(self, size: int, keep: Collection[Label], most: int, gpu: int | None) -> Buffer:
        """An erased buffer of at least this size, other than those with the labels in `keep`."""
        with self._lock:
            kept = [each for each in self._buffers if each.is_busy or each.label in keep]
            free = [each for each in self._buffers if each not in kept]
            free = [each for each in free if not 0 < len(each.memory) < size]
            free = free[: max(1, most - len(kept))] or [Buffer(memory_file())]
            wire.erase_header((buffer := free[0]).descriptor)
            before, self._buffers = set(self._buffers), [*free, *kept]
            if before != set(self._buffers):
                self.hold()
        del before
        if not len(buffer.memory):
            buffer.map(size + size // 64, gpu)
        return buffer

    def empty(self) -> None:
        with self._lock:
            if self._buffers:
                self._buffers, self.was_emptied = [], True
                self.hold()

    def forget(self) -> None:
        """Has the agent drop all that it holds of this training, other hosts' copies too."""
        self.empty()
        with suppress(OSError):
            if self.answer:
                self.ask(wire.Forget(self.writer.training, self.writer.generation, is_over=True))

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self.forget()
            self._agent.close()

    def _keep_watch(self) -> None:
        waited, pause = 0.0, 0.0
        while not self._closed.wait(pause):
            if (spare := cgroups.spare_memory()) < 0:
                self._buffers, self.was_emptied = [], self.was_emptied or bool(self._buffers)
            if (waited := waited + pause) >= 1 or spare < 0:
                waited = 0
                with self._lock:
                    if not self._closed.is_set():
                        self.hold()
            pause = cgroups.seconds_to_fill(spare) if self._buffers else 1.0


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
