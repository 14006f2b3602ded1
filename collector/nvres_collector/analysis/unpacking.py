"""Reads the packed timings of many hosts at once, and leaves out those that are damaged."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvres.wire import limits
from nvres.wire.packed_timings import (
    ABSENT,
    BATCH_FIELDS,
    STEP_FIELDS,
    PackedTimings,
    Sections,
    parse_labels,
)
from nvres_collector.analysis.statistics import Flags, Floats, Ints

Report = tuple[Sequence[int], PackedTimings]
"""The rank of each batch, or -1, and the batches."""

BATCH = np.dtype([(name, "<" + code) for name, code in BATCH_FIELDS.items()])
STEP = np.dtype([(name, "<" + code) for name, code in STEP_FIELDS.items()])
_TIME = np.dtype("<f")
_MOST_COUNT = 2**53


@dataclass
class Unpacked:
    """Batches and their steps, each in the order of their arrival."""

    damaged: int
    """How many reports were left out."""
    all_sections: list[Sections]
    ranks: Ints
    """By batch, as are the next three."""
    batches: NDArray[np.void]
    sections: Ints
    """A place in `all_sections`."""
    traits: NDArray[np.object_]
    steps: NDArray[np.void]
    batch_of: Ints
    """By step, as is the next."""
    first_time: Ints
    times: Floats

    def keep_steps(self, kept: Flags) -> None:
        if not kept.all():
            self.steps, self.batch_of = self.steps[kept], self.batch_of[kept]
            self.first_time = self.first_time[kept]

    def seconds(self, on_gpu: Flags) -> Floats:
        """By step and by place in its own sections. A GPU's time stands in for the CPU's."""
        width = self.steps["seconds"][:, None].astype(np.intp)
        places = np.arange(width.max(initial=0))
        at = self.first_time[:, None] + places
        seconds = self.times.take(at, mode="clip")
        if on_gpu.any():
            gpu = self.times.take(at + width, mode="clip")
            np.copyto(seconds, gpu, where=on_gpu[:, None] & (gpu != ABSENT))
        seconds[places >= width] = ABSENT
        return seconds


def unpack_all(reports: Sequence[Report]) -> Unpacked:
    labels = {}
    for body in dict.fromkeys(packed.labels for _, packed in reports):
        with suppress(ValueError):
            labels[body] = parse_labels(body)
    whole = [
        (ranks, packed)
        for ranks, packed in reports
        if len(packed.batches) == len(ranks) * BATCH.itemsize
        and not len(packed.steps) % STEP.itemsize
        and packed.labels in labels
    ]
    packs = [packed for _, packed in whole]
    batches, report_of_batch = _joined([packed.batches for packed in packs], BATCH)
    steps, report_of_step = _joined([packed.steps for packed in packs], STEP)
    times_in_step = steps["seconds"].astype(np.intp) + np.maximum(steps["gpu_seconds"], 0)

    numbers = {body: number for number, body in enumerate(labels)}
    label = np.array([numbers[packed.labels] for packed in packs], np.intp)[report_of_batch]
    all_sections, sections = _look_up(
        [each[0] for each in labels.values()], label, batches["sections"]
    )
    all_traits, traits = _look_up([each[1] for each in labels.values()], label, batches["traits"])

    count = len(packs)
    is_sound: Flags = (
        np.bincount(report_of_batch, batches["steps"], count)
        == np.bincount(report_of_step, None, count)
    ) & (
        np.bincount(report_of_step, times_in_step, count) * _TIME.itemsize
        == [len(packed.seconds) for packed in packs]
    )
    is_sound[report_of_batch[(sections < 0) | (traits < 0) | _is_no_count(batches["dropped"])]] = (
        False
    )
    is_sound[
        report_of_step[_is_no_count(steps["index"]) | (steps["seconds"] > limits.SECTIONS)]
    ] = False
    if not is_sound.all():
        rest = unpack_all(list(compress(whole, is_sound)))
        rest.damaged = len(reports) - int(is_sound.sum())
        return rest

    ranks = np.fromiter(chain.from_iterable(ranks for ranks, _ in whole), np.intp, len(batches))
    unpacked = Unpacked(
        damaged=len(reports) - count,
        all_sections=all_sections,
        ranks=ranks,
        batches=batches,
        sections=sections,
        traits=np.fromiter(all_traits, object)[traits],
        steps=steps,
        batch_of=np.repeat(np.arange(len(batches)), batches["steps"]),
        first_time=np.cumsum(times_in_step) - times_in_step,
        times=np.frombuffer(b"".join([packed.seconds for packed in packs]), _TIME),
    )
    if not (wanted := ranks >= 0).all():
        unpacked.keep_steps(wanted[unpacked.batch_of])
        unpacked.batch_of = (np.cumsum(wanted) - 1)[unpacked.batch_of]
        unpacked.ranks, unpacked.batches = ranks[wanted], batches[wanted]
        unpacked.sections, unpacked.traits = sections[wanted], unpacked.traits[wanted]
    return unpacked


def _joined(parts: list[bytes], row: np.dtype[np.void]) -> tuple[NDArray[np.void], Ints]:
    """All rows, and the part that each is from."""
    sizes = np.fromiter(map(len, parts), np.intp, len(parts)) // row.itemsize
    return np.frombuffer(b"".join(parts), row), np.repeat(np.arange(len(parts)), sizes)


def _look_up(tables: Sequence[Sequence[Any]], table: Ints, place: Ints) -> tuple[list[Any], Ints]:
    """All tables' entries in one list, and where each place in a table is in that, or -1."""
    sizes = np.array([len(each) for each in tables], np.intp)
    found = np.where(place < sizes[table], (np.cumsum(sizes) - sizes)[table] + place, -1)
    return list(chain.from_iterable(tables)), found


def _is_no_count(numbers: Ints) -> Flags:
    return (numbers < 0) | (numbers > _MOST_COUNT)
