"""What several ranks of a host have said alike, as one message.

Merging loses nothing that the collector uses: `split` gives each rank's packet back. The collector
takes a merged message whole where it can, and else splits it.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import astuple, replace

from nvres.wire import codec, packed_timings
from nvres.wire.base import Count, Record, Seconds
from nvres.wire.codec import Packet
from nvres.wire.packed_timings import PackedTimings
from nvres.wire.restarts import GateClosed, Placement, RankStatus
from nvres.wire.telemetry import Pulse, StepRange

ID_BYTES = 16
MOST_RANKS = 64
_Counts = Annotated[tuple[Count, ...], Meta(max_length=MOST_RANKS)]


class MergedPulses(Record, frozen=True, array_like=True, tag=0):
    """Pulses of one generation. The fields before `pulses` are all that routine needs of them."""

    generation: Count
    term: Count
    order: Count
    """Of the oldest order that any of the ranks has."""
    wants_ack: bool
    step: Count | None
    steps: StepRange | None
    """This and `step` are the furthest."""
    first_step: Seconds | None
    """The longest. None until all have taken theirs."""
    still: Seconds
    """The shortest."""
    idle: Seconds
    """The longest."""
    protected: bool
    atomic: bool
    """This and `protected` hold if they do for any rank."""
    copied: _Counts
    """Each rank's. Empty if none has copied anything."""
    pulses: bytes
    """Each rank's, without its timings, in msgpack."""
    timings: PackedTimings | None
    timed: _Counts | None
    """The places of the ranks that sent timings. None if all did."""
    orders: Annotated[tuple[tuple[Count, Count], ...], Meta(max_length=MOST_RANKS)] = ()
    """Each rank's term and order, if they differ."""


class MergedEvents(Record, frozen=True, array_like=True, tag=1):
    """The same answer to an order. Of the times that the ranks took, it has the longest."""

    body: RankStatus | GateClosed
    sequences: _Counts
    acked: _Counts
    placements: Annotated[tuple[Placement | None, ...], Meta(max_length=MOST_RANKS)]


Merged = MergedPulses | MergedEvents


class _Row(Pulse, frozen=True, array_like=True, tag=False, omit_defaults=False):
    """A pulse without its fields' names."""


class _Rows(Record, frozen=True, array_like=True):
    rows: Annotated[tuple[_Row, ...], Meta(max_length=MOST_RANKS)]


class HostPulses:
    """Merged pulses that are decoded only if one of them is asked for, on whichever thread."""

    def __init__(self, senders: Sequence[bytes], merged: MergedPulses) -> None:
        self.senders, self.merged = senders, merged

    def of(self, sender: bytes | None) -> Pulse | None:
        return self._by_sender.get(sender)

    @cached_property
    def _by_sender(self) -> dict[bytes | None, Pulse]:
        """Pulses may be lost, so damaged ones are."""
        try:
            rows = codec.parse(self.merged.pulses, _Rows).rows
        except codec.WireError:
            return {}
        return dict(zip(self.senders, rows, strict=False))


def likeness(packet: Packet) -> Hashable | None:
    """Equal for packets that can be merged. None for one that has to go as it is."""
    body = packet.body
    if type(body) is Pulse and not packet.sequence:
        return body.generation, body.steps and (body.steps.generation, body.steps.first)
    if type(body) is GateClosed and packet.sequence:
        return body
    if type(body) is RankStatus and packet.sequence:
        return replace(body, placement=None, abort_seconds=0, checks_seconds=0)
    return None


def merge(packets: Sequence[Packet]) -> Merged:
    """They are of different ranks, and of one `likeness`."""
    return _merge_events(packets) if packets[0].sequence else _merge_pulses(packets)


def split(senders: Sequence[bytes], merged: Merged) -> list[tuple[bytes, Packet]]:
    if isinstance(merged, MergedPulses):
        return _split_pulses(senders, merged)
    body, packets = merged.body, []
    columns = zip(senders, merged.sequences, merged.acked, merged.placements, strict=False)
    for sender, sequence, acked, placement in columns:
        own = replace(body, placement=placement) if isinstance(body, RankStatus) else body
        packets.append((sender, Packet(own, sequence, acked, sequence)))
    return packets


def ids_in(senders: bytes) -> list[bytes]:
    return [senders[at : at + ID_BYTES] for at in range(0, len(senders), ID_BYTES)]


def pack_pulses(pulses: Sequence[Pulse]) -> bytes:
    rows = tuple(_Row(*astuple(replace(pulse, timings=None))) for pulse in pulses)
    return codec.pack(_Rows(rows))


def _merge_pulses(packets: Sequence[Packet]) -> MergedPulses:
    pulses = [packet.body for packet in packets if isinstance(packet.body, Pulse)]
    orders = tuple((packet.term, packet.order) for packet in packets)
    term, order = min(orders)
    ranges = [pulse.steps for pulse in pulses if pulse.steps]
    first_steps = [pulse.first_step for pulse in pulses if pulse.first_step is not None]
    copied = tuple(pulse.copied for pulse in pulses)
    timed = {place: pulse.timings for place, pulse in enumerate(pulses) if pulse.timings}
    return MergedPulses(
        generation=pulses[0].generation,
        term=term,
        order=order,
        wants_ack=any(packet.sent > packet.acked for packet in packets),
        step=max((pulse.step for pulse in pulses if pulse.step is not None), default=None),
        steps=max(ranges, key=lambda steps: steps.last or 0, default=None),
        first_step=max(first_steps) if len(first_steps) == len(pulses) else None,
        still=min(pulse.still for pulse in pulses),
        idle=max(pulse.idle for pulse in pulses),
        protected=any(pulse.protected for pulse in pulses),
        atomic=any(pulse.atomic for pulse in pulses),
        copied=copied if any(copied) else (),
        pulses=pack_pulses(pulses),
        timings=packed_timings.pack(list(timed.values())) if timed else None,
        timed=None if len(timed) == len(pulses) else tuple(timed),
        orders=orders if len(set(orders)) > 1 else (),
    )


def _merge_events(packets: Sequence[Packet]) -> MergedEvents:
    bodies: list[Any] = [packet.body for packet in packets]
    body, placements = bodies[0], (None,) * len(packets)
    if isinstance(body, RankStatus):
        placements = tuple(status.placement for status in bodies)
        abort = max(status.abort_seconds for status in bodies)
        checks = max(status.checks_seconds for status in bodies)
        body = replace(body, placement=None, abort_seconds=abort, checks_seconds=checks)
    sequences = tuple(packet.sequence for packet in packets)
    return MergedEvents(body, sequences, tuple(packet.acked for packet in packets), placements)


def _split_pulses(senders: Sequence[bytes], merged: MergedPulses) -> list[tuple[bytes, Packet]]:
    pulses, timings, packets = HostPulses(senders, merged), {}, []
    if merged.timings:
        places = range(len(senders)) if merged.timed is None else merged.timed
        with suppress(ValueError):
            timings = dict(zip(places, packed_timings.unpack(merged.timings), strict=True))
    orders = dict(enumerate(merged.orders))
    for place, sender in enumerate(senders):
        if row := pulses.of(sender):
            pulse = replace(Pulse(*astuple(row)), timings=timings.get(place))
            term, order = orders.get(place, (merged.term, merged.order))
            packets.append((sender, Packet(pulse, 0, 0, int(merged.wants_ack), order, term)))
    return packets
