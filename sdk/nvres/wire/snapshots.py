"""What a rank asks of an agent that holds snapshots, and the header at the start of each.

A snapshot lies in a *buffer*: a nameless file in memory, which the kernel frees with the last
process that has it open. An agent reads only the header.
"""

import mmap
import os
import struct
import zlib
from typing import NamedTuple

import msgpack
import msgspec

from nvres.wire import codec
from nvres.wire.base import Count, Message, Name, Rank, Record, Size

HEADER_BYTES = 4096
CHUNK_BYTES = 1 << 20
MESSAGE_BYTES = CHUNK_BYTES + HEADER_BYTES
_PREFIX = struct.Struct("!II")
"""The header's length and its checksum."""
_DISCARDED = b"\1"


class Label(NamedTuple):
    """The same in all ranks' snapshots of one step. Later ones compare as greater."""

    generation: int
    step: int


class Header(Record, frozen=True):
    """It is written last and erased first, so a buffer that has one is complete."""

    label: Label
    rank: Rank
    world_size: Size
    unique_end: Count
    """What lies between here and the manifest is on another host too, and left out of a copy."""
    every: Count
    """The steps between snapshots."""
    manifest_at: Count = 0
    manifest_bytes: Count = 0
    manifest_checksum: int = 0
    digests: tuple[int, ...] = ()
    """Of each part of the state that other ranks may hold alike."""
    is_copy: bool = False

    def packed(self) -> bytes:
        data = pack(self)
        return _PREFIX.pack(len(data), zlib.crc32(data)) + data


def read_header(buffer: int) -> Header | None:
    """None if it is missing or damaged."""
    block = os.pread(buffer, HEADER_BYTES, 0).ljust(HEADER_BYTES, b"\0")
    size, checksum = _PREFIX.unpack_from(block)
    data = block[_PREFIX.size : _PREFIX.size + size]
    return codec.parse(data, Header) if size and zlib.crc32(data) == checksum else None


def erase_header(buffer: int) -> None:
    os.pwrite(buffer, bytes(_PREFIX.size), 0)


def allocated_bytes(buffer: int) -> int:
    return 512 * os.fstat(buffer).st_blocks


def discard(buffer: int) -> None:
    """Frees its memory at once, whoever else has it open or mapped. It then reads as zeros.

    The mark comes first, so a writer that finds none afterwards has summed up what it wrote.
    """
    os.pwrite(buffer, _DISCARDED, HEADER_BYTES - 1)
    erase_header(buffer)
    if os.fstat(buffer).st_size > mmap.PAGESIZE:
        with mmap.mmap(buffer, 0) as mapping:
            mapping.madvise(mmap.MADV_REMOVE, mmap.PAGESIZE)


def is_discarded(buffer: int) -> bool:
    return os.pread(buffer, 1, HEADER_BYTES - 1) == _DISCARDED


class Handle(Record, frozen=True):
    """By this, another process of the same user and host can open a buffer."""

    pid: Count
    descriptor: Count
    inode: int

    @classmethod
    def of(cls, buffer: int) -> "Handle":
        return cls(os.getpid(), buffer, os.fstat(buffer).st_ino)

    def open(self) -> int:
        buffer = os.open(f"/proc/{self.pid}/fd/{self.descriptor}", os.O_RDWR)
        if os.fstat(buffer).st_ino != self.inode:
            os.close(buffer)
            raise FileNotFoundError("its process has let the buffer go")
        return buffer


class Writer(Record, frozen=True):
    """A rank in one generation of one training. A script may run several trainings."""

    training: Name
    generation: Count
    rank: Rank


class Held(Record, frozen=True):
    handle: Handle
    writer: Writer
    is_copy: bool
    header: Header | None


# Only the agent's own host may ask these.


class Hold(Message, frozen=True):
    """These are all of the writer's buffers. It repeats this, so that a new agent learns it."""

    writer: Writer
    buffers: tuple[Handle, ...]


class List(Message, frozen=True):
    training: Name


class Listen(Message, frozen=True):
    """Opens a port for other hosts, if there is none yet."""

    host: Name


class Forget(Message, frozen=True):
    """Drops the buffers of a training's earlier generations, but for those with these labels."""

    training: Name
    generation: Count
    but: tuple[Label, ...] = ()


class Drop(Message, frozen=True):
    """Drops a training's buffers of every generation."""

    training: Name
    only_copies: bool = False


# Any host may ask these.


class BeginCopy(Message, frozen=True):
    """Asks for a buffer to copy a snapshot into, other than the one with the label `keep`."""

    writer: Writer
    size: Count
    keep: Label | None


class Write(Message, frozen=True):
    inode: int
    offset: Count
    data: bytes


class Read(Message, frozen=True):
    inode: int
    offset: Count
    size: Count


Request = Hold | List | Listen | Forget | Drop | BeginCopy | Write | Read


class Envelope(Record, frozen=True):
    request: Request


class Answer(Record, frozen=True):
    problem: str = ""
    held: tuple[Held, ...] = ()
    port: Count = 0
    room: Count = 0
    """The memory that the job has lately left unused on the agent's host, snapshots aside."""
    is_outdated: bool = False
    """A later generation has begun, so the writer should let its buffers go."""
    inode: int = 0
    data: bytes = b""


def pack(record: Record) -> bytes:
    data: bytes = msgpack.packb(msgspec.to_builtins(record, builtin_types=(bytes,)))
    return data
