"""Carries the frames of several processes over one connection, without decoding them.

Each process picks a random id for its link. The collector knows it by that id on whichever
connection its frames arrive, so a rank can move between its agent and a connection of its own
without a new hello.
"""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import msgpack
import msgspec

from nvres.wire import codec, limits

Batch = Sequence[tuple[bytes, bytes]]
"""Goes to the collector. Each frame comes with the id of its sender."""
Deliveries = Sequence[tuple[Sequence[bytes], bytes]]
"""Comes from the collector. Each frame comes once, with the ids of all its receivers."""

PREFIX = bytes([codec.VERSION, 0xC1])
"""msgpack never uses 0xC1, so no single message begins like this."""
MOST_FRAMES = 256
_ID_BYTES = 16
_ENTRY_BYTES = 32
"""What an id and msgpack's headers add to a frame, at most."""
MOST_FRAME_BYTES = limits.MESSAGE_BYTES - 4 * _ENTRY_BYTES
"""A frame of this size still fits in a batch."""
_Id = Annotated[bytes, msgspec.Meta(min_length=_ID_BYTES, max_length=_ID_BYTES)]


class _Batch(msgspec.Struct, array_like=True, gc=False):
    entries: Annotated[tuple[tuple[_Id, bytes], ...], msgspec.Meta(max_length=MOST_FRAMES)]


class _Deliveries(msgspec.Struct, array_like=True, gc=False):
    entries: tuple[tuple[tuple[bytes, ...], bytes], ...]


def new_link_id() -> bytes:
    """It is text, because ZeroMQ reserves routing ids that begin with a zero byte."""
    return secrets.token_urlsafe(_ID_BYTES)[:_ID_BYTES].encode()


def pack(entries: Batch | Deliveries) -> bytes:
    body: bytes = msgpack.packb([entries])
    return PREFIX + body


def pack_within_limits(entries: Iterable[tuple[bytes, bytes]]) -> Iterator[bytes]:
    """As few batches as the collector's limits allow."""
    batch: list[tuple[bytes, bytes]] = []
    size = 0
    for sender, frame in entries:
        if batch and (size + len(frame) > MOST_FRAME_BYTES or len(batch) == MOST_FRAMES):
            yield pack(batch)
            batch, size = [], 0
        batch.append((sender, frame))
        size += len(frame) + _ENTRY_BYTES
    if batch:
        yield pack(batch)


def unpack_batch(frame: bytes) -> Batch:
    return codec.parse(frame[len(PREFIX) :], _Batch).entries


def unpack_deliveries(frame: bytes) -> Deliveries:
    return codec.parse(frame[len(PREFIX) :], _Deliveries).entries
