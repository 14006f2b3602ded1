"""The timings of a host's ranks as a few arrays, which the collector takes in many at a time.

Nothing is lost but the digits of the sections' times beyond a 32-bit float, as in scoring.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated

import msgpack
import msgspec
from msgspec import Meta

from nvres.wire import limits
from nvres.wire.base import Count, Name, Record
from nvres.wire.telemetry import SectionKind, Step, Timings

BATCH_FIELDS = {
    "sections": "H",  # This and the next are places in `Labels`.
    "traits": "H",
    "steps": "H",
    "dropped": "q",
    "cpu_wait_share": "d",
    "age": "d",
}
STEP_FIELDS = {
    "index": "q",
    "number": "q",  # Or -1.
    "wall": "d",
    "work": "d",
    "loss": "d",
    "gc_seconds": "d",
    "gpu_wall": "d",
    "seconds": "H",  # This and the next count its values in `PackedTimings.seconds`.
    "gpu_seconds": "h",  # Or -1.
}
ABSENT = -(2.0**127)
"""Stands for None among floats. NaN can't, since a loss may be that."""
_BATCH = struct.Struct("<" + "".join(BATCH_FIELDS.values()))
_STEP = struct.Struct("<" + "".join(STEP_FIELDS.values()))
_LARGEST = 2.0**126

Sections = Annotated[tuple[tuple[Name, SectionKind], ...], Meta(max_length=limits.SECTIONS)]
Traits = tuple[Name | None, Count | None, bool]
"""The `group`, `layers` and `prefetches` of a batch."""
Labels = tuple[tuple[Sections, ...], tuple[Traits, ...]]


class PackedTimings(Record, frozen=True, array_like=True):
    """Batches of timings, in order. Decoding checks nothing in them: their reader must."""

    labels: bytes
    """`Labels` in msgpack. Most hosts send the same, so a reader parses few."""
    batches: bytes
    steps: bytes
    """Rows of `BATCH_FIELDS`, and of `STEP_FIELDS`."""
    seconds: bytes
    """Each step's `seconds` and then its `gpu_seconds`, as 32-bit floats."""

    @property
    def size(self) -> int:
        return len(self.labels) + len(self.batches) + len(self.steps) + len(self.seconds)


def pack(batches: Sequence[Timings]) -> PackedTimings:
    sections: dict[Sections, int] = {}
    traits: dict[Traits, int] = {}
    heads, steps = [], []
    times: list[float | None] = []
    for batch in batches:
        heads.append(
            _BATCH.pack(
                sections.setdefault(batch.sections, len(sections)),
                traits.setdefault((batch.group, batch.layers, batch.prefetches), len(traits)),
                len(batch.steps),
                batch.dropped,
                ABSENT if batch.cpu_wait_share is None else batch.cpu_wait_share,
                batch.age,
            )
        )
        for step in batch.steps:
            steps.append(_pack_step(step))
            times += step.seconds
            times += step.gpu_seconds or ()
    labels = msgpack.packb([list(sections), list(traits)])
    return PackedTimings(labels, b"".join(heads), b"".join(steps), _pack_times(times))


def unpack(packed: PackedTimings) -> list[Timings]:
    """Raises ValueError if they are damaged."""
    sections, traits = parse_labels(packed.labels)
    try:
        # Any further digits would be made up.
        times = (_given(time, 7) for (time,) in struct.iter_unpack("<f", packed.seconds))
        steps = (
            Step(
                index,
                tuple(islice(times, on_cpu)),
                _given(wall),
                None if number < 0 else number,
                _given(work),
                _given(loss),
                None if on_gpu < 0 else tuple(islice(times, on_gpu)),
                _given(gc),
                _given(gpu_wall),
            )
            for index, number, wall, work, loss, gc, gpu_wall, on_cpu, on_gpu in _STEP.iter_unpack(
                packed.steps
            )
        )
        batches = []
        for names, trait, count, dropped, share, age in _BATCH.iter_unpack(packed.batches):
            group, layers, prefetches = traits[trait]
            own = tuple(islice(steps, count))
            batches.append(
                Timings(
                    sections[names], own, group, _given(share), dropped, age, layers, prefetches
                )
            )
        return msgspec.convert(msgspec.to_builtins(batches), list[Timings])
    except (struct.error, IndexError, msgspec.ValidationError) as error:
        raise ValueError(f"damaged timings: {error}") from None


def by_rank(ranks: Sequence[int], packed: PackedTimings) -> list[tuple[int, Timings]]:
    """The batch of each rank but -1, or nothing if they are damaged."""
    with suppress(ValueError):
        return [pair for pair in zip(ranks, unpack(packed), strict=True) if pair[0] >= 0]
    return []


def parse_labels(labels: bytes) -> Labels:
    """Raises ValueError if they are damaged."""
    try:
        parsed: Labels = msgspec.convert(msgpack.unpackb(labels), Labels)
    except (TypeError, ValueError, OverflowError, msgspec.ValidationError) as error:
        raise ValueError(f"damaged timings: {error!r}") from None
    return parsed


def _pack_step(step: Step) -> bytes:
    return _STEP.pack(
        step.index,
        -1 if step.number is None else step.number,
        ABSENT if step.wall is None else step.wall,
        ABSENT if step.work is None else step.work,
        ABSENT if step.loss is None else step.loss,
        ABSENT if step.gc_seconds is None else step.gc_seconds,
        ABSENT if step.gpu_wall is None else step.gpu_wall,
        len(step.seconds),
        -1 if step.gpu_seconds is None else len(step.gpu_seconds),
    )


def _pack_times(times: list[float | None]) -> bytes:
    try:
        return struct.pack(f"<{len(times)}f", *times)
    except (struct.error, OverflowError):  # Some are None, or too large.
        fitting = (ABSENT if t is None else min(max(t, -_LARGEST), _LARGEST) for t in times)
        return struct.pack(f"<{len(times)}f", *fitting)


def _given(value: float, digits: int | None = None) -> float | None:
    if value == ABSENT:
        return None
    return value if digits is None else float(f"{value:.{digits}g}")
