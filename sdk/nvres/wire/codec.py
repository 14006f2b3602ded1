"""Messages to bytes and back: one version byte, then msgpack.

msgpack turns bytes into plain values, and msgspec checks that those fit a known message.

A message is one ZeroMQ frame between a DEALER and the collector's ROUTER. To the collector it is a
`Packet`, as an array, and from it a map whose `type` names a class. Unknown fields and unknown
types are passed over, and another version is refused. `batches` packs several into one frame.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import msgpack
import msgspec
from msgspec.structs import replace

from nvres.wire import (
    failover,
    fault_cost,
    logs,
    memory,
    nodes,
    numerics,
    operator,
    preflight,
    profiles,
    restarts,
    session,
    stalls,
    straggler,
    telemetry,
)
from nvres.wire.base import Count, Record
from nvres.wire.errors import NvresError

VERSION = 2

FromRank = (
    restarts.Hello
    | restarts.RankStatus
    | restarts.Numbering
    | restarts.Capabilities
    | restarts.Resumed
    | restarts.Saved
    | restarts.ProgressKept
    | restarts.LastCheckpoint
    | restarts.GateClosed
    | restarts.Fault
    | restarts.Goodbye
    | telemetry.Pulse
    | telemetry.Health
    | telemetry.Stack
    | stalls.Stalls
    | memory.MemoryGrowth
    | fault_cost.FaultCost
    | numerics.Checksums
    | numerics.BadNumbers
    | straggler.DetectorSummary
    | profiles.FromRank
)
FromNode = (
    nodes.NodeHello
    | nodes.NodePulse
    | nodes.PortOffer
    | nodes.CommandStatus
    | nodes.Exited
    | nodes.Leaving
    | nodes.OutsideStack
    | logs.Output
    | logs.OutputLost
    | failover.PinSeen
    | preflight.HostChecked
    | preflight.LinkTested
)
FromOperator = (
    operator.ListJobs
    | operator.GetSnapshot
    | operator.GetFrame
    | operator.GetEvents
    | operator.GetStacks
    | operator.RestartRequest
    | profiles.Request
    | logs.Request
)
ToCollector = FromRank | FromNode | FromOperator | session.NoticeSeen
FromCollector = (
    session.Welcome
    | session.Ack
    | session.HelloWanted
    | session.Refused
    | session.Notice
    | session.Findings
    | restarts.Order
    | nodes.NodeOrder
    | nodes.OutsideStacksWanted
    | failover.Pin
    | telemetry.StackWanted
    | straggler.DetectorScores
    | operator.Jobs
    | operator.SnapshotAnswer
    | operator.FrameAnswer
    | operator.Events
    | operator.Stacks
    | operator.Verdict
    | profiles.FromCollector
    | logs.FromCollector
)


class Packet(Record, frozen=True, array_like=True):
    """A message to the collector, with what makes delivery reliable in both directions."""

    body: ToCollector
    sequence: Count = 0
    """An event's place in its sender's outbox; 0 for a message that may be lost."""
    acked: Count = 0
    """The last event that the sender knows to have arrived."""
    sent: Count = 0
    """The last event that the sender has queued."""
    order: Count = 0
    term: Count = 0
    """The serial and the term of the newest order that the sender has."""


class _Envelope(Record, frozen=True, array_like=True):
    """A packet, whatever its body holds."""

    body: Any
    sequence: Count = 0


class _Answer(Record, frozen=True, array_like=True):
    """msgspec compiles a struct's schema once, but a bare union's for every message."""

    body: FromCollector


class WireError(NvresError):
    pass


class Unreadable(WireError):
    """Of the right version, so damaged or from a newer nvres. It is safe to pass over."""


_T = TypeVar("_T")
_HEADER = bytes([VERSION])
_BINARY = (bytes,)
"""msgpack has a type for these, so msgspec must not turn them into base64."""


def encode(message: Packet | FromCollector) -> bytes:
    return _HEADER + pack(message)


def encode_snapshot(answer: operator.SnapshotAnswer, between_ranks: Callable[[], None]) -> bytes:
    """`encode` would hold the GIL for all of a large job's ranks at once."""

    def convert(value: object) -> Any:
        between_ranks()
        return msgspec.to_builtins(value, builtin_types=_BINARY)

    outline = convert(replace(answer, snapshot=replace(answer.snapshot, ranks=())))
    outline["snapshot"]["ranks"] = answer.snapshot.ranks
    body: bytes = msgpack.packb(outline, default=convert)
    return _HEADER + body


def pack(value: object) -> bytes:
    """Msgpack without a version byte, which `parse` reads."""
    return pack_plain(msgspec.to_builtins(value, builtin_types=_BINARY))


def pack_plain(value: object) -> bytes:
    """The buffer grows. In a large heap, the usual 256 KB take longer to find than to fill."""
    body: bytes = msgpack.packb(value, buf_size=512)
    return body


def decode_packet(frame: bytes) -> Packet:
    return _check(_unpack(frame), Packet)


def decode_answer(frame: bytes) -> FromCollector:
    return _check([_unpack(frame)], _Answer).body


def sequence_of(frame: bytes) -> int:
    """The number of a packet whose body is unreadable, so that later events are not held up."""
    try:
        return _check(_unpack(frame), _Envelope).sequence
    except WireError:
        return 0


def parse(body: bytes | memoryview, kind: type[_T]) -> _T:
    return _check(_load(body), kind)


def _unpack(frame: bytes) -> object:
    if frame[:1] != _HEADER:
        found = frame[0] if frame else "none"
        raise WireError(
            f"wire version {found} is not supported by the receiver, which speaks {VERSION}; "
            "install the same nvres on both sides"
        )
    return _load(frame[1:])


def _load(body: bytes | memoryview) -> object:
    try:
        return msgpack.unpackb(body, use_list=False, strict_map_key=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise Unreadable(f"malformed message: {repr(error)[:200]}") from None


def _check(values: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(values, kind, builtin_types=_BINARY)
    except msgspec.ValidationError as error:
        raise Unreadable(f"malformed message: {str(error)[:200]}") from None
