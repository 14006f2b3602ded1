"""Messages to bytes and back: one version byte, then msgpack that must fit a known type."""

from typing import Any, TypeVar

import msgspec

from nvres.wire import nodes, operator, restarts, session, straggler, telemetry
from nvres.wire.base import Count, Record
from nvres.wire.errors import NvresError

VERSION = 2

FromRank = (
    restarts.Hello
    | restarts.RankStatus
    | restarts.Capabilities
    | restarts.Resumed
    | restarts.Saved
    | restarts.LastCheckpoint
    | restarts.GateClosed
    | restarts.Fault
    | restarts.Goodbye
    | telemetry.Pulse
    | telemetry.Health
    | telemetry.Stack
    | straggler.DetectorSummary
)
FromNode = nodes.NodeHello | nodes.NodePulse | nodes.PortOffer | nodes.Exited | nodes.Leaving
FromOperator = (
    operator.ListJobs
    | operator.GetSnapshot
    | operator.GetFrame
    | operator.GetEvents
    | operator.GetStacks
    | operator.RestartRequest
)
ToCollector = FromRank | FromNode | FromOperator
FromCollector = (
    session.Welcome
    | session.Ack
    | session.HelloWanted
    | session.Refused
    | session.Notice
    | session.Findings
    | restarts.Order
    | nodes.NodeOrder
    | telemetry.StackWanted
    | straggler.DetectorScores
    | operator.Jobs
    | operator.SnapshotAnswer
    | operator.FrameAnswer
    | operator.Events
    | operator.Stacks
    | operator.Verdict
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
    """The serial of the newest order that the sender has."""


class _Envelope(Record, frozen=True, array_like=True):
    body: msgspec.Raw
    sequence: Count = 0


class WireError(NvresError):
    pass


class Unreadable(WireError):
    """Of the right version, so damaged or from a newer nvres. It is safe to pass over."""


_T = TypeVar("_T")
_HEADER = bytes([VERSION])
_packets = msgspec.msgpack.Decoder(Packet)
_envelopes = msgspec.msgpack.Decoder(_Envelope)
_answers: "msgspec.msgpack.Decoder[Any]" = msgspec.msgpack.Decoder(FromCollector)


def encode(message: Packet | FromCollector) -> bytes:
    return _HEADER + msgspec.msgpack.encode(message)


def decode_packet(frame: bytes) -> Packet:
    return _decode(frame, _packets)


def sequence_of(frame: bytes) -> int:
    """Of a packet whose body is unreadable, so that the events after it are not held up."""
    try:
        return _decode(frame, _envelopes).sequence
    except WireError:
        return 0


def decode_answer(frame: bytes) -> FromCollector:
    answer: FromCollector = _decode(frame, _answers)
    return answer


def _decode(frame: bytes, decoder: "msgspec.msgpack.Decoder[_T]") -> _T:
    if frame[:1] != _HEADER:
        found = frame[0] if frame else "none"
        raise WireError(
            f"wire version {found} is not supported by the receiver, which speaks {VERSION}; "
            "install the same nvres on both sides"
        )
    try:
        return decoder.decode(frame[1:])
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise Unreadable(f"malformed message: {str(error)[:200]}") from None
