"""Carries the frames of several processes over one connection, merging those that are alike.

Each process picks a random id for its link. The collector knows it by that id on whichever
connection its frames arrive, so a rank can move between its agent and a connection of its own
without a new hello.
"""

import secrets
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Annotated

import msgspec

from nvres.wire import codec, limits, merged
from nvres.wire.codec import Packet
from nvres.wire.merged import ID_BYTES, Merged

Entry = tuple[bytes, bytes | Merged]
"""A frame with the id of its sender, or a merged message with those of its senders in a row."""
Batch = Sequence[Entry]
"""Goes to the collector."""
Deliveries = Sequence[tuple[Sequence[bytes], bytes]]
"""Comes from the collector. Each frame comes once, with the ids of all its receivers."""

PREFIX = bytes([codec.VERSION, 0xC1])
"""msgpack never uses 0xC1, so no single message begins like this."""
MOST_FRAMES = 256
_ENTRY_BYTES = 32
"""What an id and msgpack's headers add to a frame, at most."""
MOST_FRAME_BYTES = limits.MESSAGE_BYTES - 4 * _ENTRY_BYTES
"""A frame of this size still fits in a batch."""
_Ids = Annotated[bytes, msgspec.Meta(min_length=ID_BYTES, max_length=ID_BYTES * merged.MOST_RANKS)]


class _Batch(msgspec.Struct, array_like=True, gc=False):
    entries: Annotated[
        tuple[tuple[_Ids, bytes | Merged], ...], msgspec.Meta(max_length=MOST_FRAMES)
    ]


class _Deliveries(msgspec.Struct, array_like=True, gc=False):
    entries: tuple[tuple[tuple[bytes, ...], bytes], ...]


def new_link_id() -> bytes:
    """It is text, because ZeroMQ reserves routing ids that begin with a zero byte."""
    return secrets.token_urlsafe(ID_BYTES)[:ID_BYTES].encode()


def pack(entries: Batch) -> bytes:
    return PREFIX + codec.pack([entries])


def pack_deliveries(entries: Deliveries) -> bytes:
    return PREFIX + codec.pack_plain([entries])


def merge_alike(frames: Iterable[tuple[bytes, bytes | Packet]]) -> Iterator[Entry]:
    """Each sender's order is kept. A frame that is given as bytes goes as it is."""
    entries: list[dict[bytes, Packet] | tuple[bytes, bytes]] = []
    newest: dict[Hashable, int] = {}
    """The place of the last entry of each likeness."""
    last: dict[bytes, int] = {}
    for sender, frame in frames:
        if isinstance(frame, bytes) or (likeness := merged.likeness(frame)) is None:
            last[sender] = len(entries)
            entries.append((sender, frame if isinstance(frame, bytes) else codec.encode(frame)))
            continue
        place = newest.get(likeness, -1)
        if place <= last.get(sender, -1) or len(entries[place]) == merged.MOST_RANKS:
            place = newest[likeness] = len(entries)
            entries.append({})
        alike, last[sender] = entries[place], place
        assert isinstance(alike, dict)
        alike[sender] = frame
    for entry in entries:
        yield from _merge(sorted(entry.items())) if isinstance(entry, dict) else [entry]


def _merge(alike: list[tuple[bytes, Packet]]) -> Iterator[Entry]:
    senders, packets = zip(*alike, strict=True)
    entry = b"".join(senders), merged.merge(packets)
    if isinstance(entry[1], merged.MergedEvents) or _size(entry) <= MOST_FRAME_BYTES:
        yield entry
    else:
        yield from ((sender, codec.encode(packet)) for sender, packet in alike)


def pack_within_limits(entries: Iterable[Entry]) -> Iterator[bytes]:
    """As few batches as the collector's limits allow."""
    entries = list(entries)
    if 0 < len(entries) <= MOST_FRAMES and len(whole := pack(entries)) <= limits.MESSAGE_BYTES:
        yield whole
        return
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        more = _size(entry)
        if batch and (size + more > MOST_FRAME_BYTES or len(batch) == MOST_FRAMES):
            yield pack(batch)
            batch, size = [], 0
        batch.append(entry)
        size += more + _ENTRY_BYTES
    if batch:
        yield pack(batch)


def _size(entry: Entry) -> int:
    return len(entry[1] if isinstance(entry[1], bytes) else codec.pack(entry))


def unpack_batch(frame: bytes) -> Batch:
    return codec.parse(frame[len(PREFIX) :], _Batch).entries


def unpack_deliveries(frame: bytes) -> Deliveries:
    return codec.parse(frame[len(PREFIX) :], _Deliveries).entries
