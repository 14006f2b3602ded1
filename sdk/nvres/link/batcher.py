"""Holds a host's frames back briefly, so that what its ranks say alike goes as one message."""

import math
from contextlib import suppress

from nvres.wire import batches, codec
from nvres.wire.codec import Packet
from nvres.wire.restarts import GateClosed, RankStatus
from nvres.wire.telemetry import Pulse

_PULSE_SECONDS = 0.02
"""How long a routine pulse waits for those of the host's other ranks, which are due with it."""
_ANSWER_SECONDS_PER_RANK, _MOST_ANSWER_SECONDS = 5e-6, 0.5
"""An answer waits for the host's others about as long as the collector takes to read a job's."""
_ABSENT_SECONDS = 12.0
"""No rank's pulses are this far apart."""


def is_answer(packet: Packet) -> bool:
    """Whether a restart needs the same of every rank, and so gains nothing by this one alone."""
    body = packet.body
    return type(body) is GateClosed or (type(body) is RankStatus and body.stage == "ready")


class Batcher:
    def __init__(self) -> None:
        self._frames: list[tuple[bytes, bytes | Packet]] = []
        self._send_at = self._answers_at = math.inf
        self._rounds: dict[bytes, object] = {}
        """What each rank's last answer was to."""
        self._heard: dict[bytes, float] = {}
        """When each rank last sent something that could wait."""
        self._world_size = 0

    @property
    def send_at(self) -> float:
        return min(self._send_at, self._answers_at)

    def add(self, sender: bytes, frame: bytes, now: float, *, can_wait: bool) -> None:
        """A frame that cannot wait takes the earlier ones along, so the order is kept."""
        packet = None
        if can_wait:
            with suppress(codec.WireError):  # The collector tells its sender what is wrong.
                packet = codec.decode_packet(frame)
        self._frames.append((sender, packet or frame))
        if packet and is_answer(packet):
            self._note_answer(sender, packet, now)
        elif packet:
            self._send_at = min(self._send_at, now + _PULSE_SECONDS)
            if type(packet.body) is Pulse:
                self._heard[sender] = now
        else:
            self._send_at = -math.inf

    def take(self, now: float) -> list[bytes]:
        """The batches that are due."""
        if now < self.send_at:
            return []
        frames, self._frames = self._frames, []
        self._send_at = self._answers_at = math.inf
        self._heard = {rank: at for rank, at in self._heard.items() if now - at < _ABSENT_SECONDS}
        return list(batches.pack_within_limits(batches.merge_alike(frames)))

    def _note_answer(self, sender: bytes, packet: Packet, now: float) -> None:
        body = packet.body
        assert isinstance(body, RankStatus | GateClosed)
        if isinstance(body, RankStatus) and body.placement:
            self._world_size = body.placement.world_size
        round_ = body.generation, body.roster if isinstance(body, RankStatus) else "gate"
        self._heard[sender], self._rounds[sender] = now, round_
        patience = min(self._world_size * _ANSWER_SECONDS_PER_RANK, _MOST_ANSWER_SECONDS)
        if all(self._rounds.get(rank) == round_ for rank in self._heard):
            self._rounds, patience = {}, 0
        self._answers_at = min(self._answers_at, now + patience)
