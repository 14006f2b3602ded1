"""Reduces a whole run's timings to the means of a few blocks of consecutive steps.

Steps that follow each other are alike, so their scatter understates the noise of their mean. Blocks
of many steps are nearly independent, and theirs does not. The timings are read twice and never
held: once to lay the blocks out, and once to add up each rank's sections in them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from nvres.wire import limits
from nvres.wire.packed_timings import ABSENT
from nvres.wire.telemetry import SectionKind
from nvres_collector.analysis.intake import LONGEST
from nvres_collector.analysis.statistics import Floats, Ints, places_among
from nvres_collector.analysis.unpacking import Report, unpack_all

OUTSIDE = "(outside sections)"
PAUSE = 2
"""What a step takes beyond so many times the median is a pause, as for a checkpoint."""
LEAST_STEPS = 12

_MOST_BLOCKS, _LEAST_STEPS_IN_BLOCK = 10, 2
_WARM_UP_SHARE, _MOST_WARM_UP = 1 / 6, 50
_BYTES_AT_ONCE = 1 << 20
_INDEX_BITS = 43

Read = Callable[[], Iterable[tuple[int, Report]]]
"""Gives a run's timings from their start, each with its generation."""


class Unmeasurable(Exception):
    """Says what the run lacks, in words that follow its name."""


@dataclass(frozen=True)
class RunBlocks:
    """Seconds a step. Each array's last axis has the blocks, and NaN is unknown."""

    steps: int
    """How many are left after the warm-up."""
    on_gpu: bool
    step: Floats
    with_pauses: Floats
    ranks: Ints
    kinds: dict[str, SectionKind]
    sections: dict[str, Floats]
    """By rank and block. One that never ran the section has NaN."""


@dataclass(frozen=True)
class _Rows:
    """One for each step of each rank."""

    key: Ints
    """Sorts by the clock, the generation and the step's index."""
    rank: Ints
    wall: Floats
    seconds: Floats
    section: Ints
    """The number of the section that each of `seconds` is of."""


def measure(read: Read, *, by_sections: bool = False) -> RunBlocks:
    """`by_sections` takes a step to be the longest sum of a rank's sections, as a CSV file must."""
    kinds: dict[str, SectionKind] = {OUTSIDE: "work"}
    keys, seconds, ranks = _steps(_rows(read, kinds, by_sections), by_sections)
    if not len(keys):
        lack = "marks no steps; call nvres.step()" if len(kinds) > 1 else "has no timings"
        raise Unmeasurable(lack)
    # A GPU's step that lacks its times has only the CPU's, which may be steps ahead.
    is_on_gpu = keys >= 0
    on_gpu = 2 * int(is_on_gpu.sum()) >= int((~is_on_gpu).sum())
    keys, seconds = keys[is_on_gpu == on_gpu], seconds[is_on_gpu == on_gpu]
    place, count = places_among(keys >> _INDEX_BITS)
    is_warm = place >= np.minimum(np.ceil(count * _WARM_UP_SHARE), _MOST_WARM_UP)
    if len(keys) < LEAST_STEPS or is_warm.sum() < LEAST_STEPS * (1 - _WARM_UP_SHARE):
        raise Unmeasurable(f"has too few steps: {len(keys)}, and it takes {LEAST_STEPS} in a row")
    keys, seconds = keys[is_warm], seconds[is_warm]
    blocks = min(_MOST_BLOCKS, len(keys) // _LEAST_STEPS_IN_BLOCK)
    block = np.arange(len(keys)) * blocks // len(keys)
    longest, sizes = PAUSE * float(np.median(seconds)), np.bincount(block)
    by_section = _sections(_rows(read, kinds, by_sections), keys, block, ranks, len(kinds), longest)
    named = zip(kinds, by_section, strict=False)  # A live run may have got another meanwhile.
    sections = {name: times for name, times in named if not np.isnan(times).all()}
    return RunBlocks(
        steps=len(keys),
        on_gpu=on_gpu,
        step=np.bincount(block, np.minimum(seconds, longest)) / sizes,
        with_pauses=np.bincount(block, seconds) / sizes,
        ranks=ranks,
        kinds=kinds,
        sections=sections,
    )


def _rows(read: Read, kinds: dict[str, SectionKind], by_sections: bool) -> Iterator[_Rows]:
    """Adds the sections that it meets to `kinds`, whose order numbers them."""
    ordinals: dict[int, int] = {}
    for generation, reports in _chunks(read()):
        new = unpack_all(reports)
        for sections in new.all_sections:
            kinds.update(each for each in sections if each[0] not in kinds)
        numbers = {name: number for number, name in enumerate(kinds)}
        table = np.zeros((len(new.all_sections), limits.SECTIONS), np.intp)
        for row, sections in zip(table, new.all_sections, strict=True):
            row[: len(sections)] = [numbers[name] for name, _ in sections]
        new.keep_steps((new.steps["wall"] != ABSENT) & (new.steps["index"] >> _INDEX_BITS == 0))
        if not len(steps := new.steps):
            continue
        on_gpu = steps["gpu_seconds"] == steps["seconds"]
        seconds = new.seconds(on_gpu)
        seconds = np.where((seconds >= 0) & (seconds <= LONGEST), seconds, 0)
        timed = seconds.sum(1)
        wall = np.where(steps["gpu_wall"] == ABSENT, steps["wall"], steps["gpu_wall"])
        wall = timed if by_sections else wall
        is_sound = (wall > 0) & (wall <= LONGEST)
        ordinal = ordinals.setdefault(generation, len(ordinals))
        key = steps["index"] + (ordinal << _INDEX_BITS) + np.where(on_gpu, 0, -(1 << 62))
        section = table[new.sections[new.batch_of], : seconds.shape[1]]
        yield _Rows(
            key[is_sound],
            new.ranks[new.batch_of][is_sound],
            wall[is_sound],
            np.column_stack([np.maximum(wall - timed, 0), seconds])[is_sound],
            np.column_stack([np.zeros(len(steps), np.intp), section])[is_sound],
        )


def _chunks(timings: Iterable[tuple[int, Report]]) -> Iterator[tuple[int, list[Report]]]:
    for generation, entries in groupby(timings, lambda entry: entry[0]):
        reports, size = [], 0
        for _, report in entries:
            reports.append(report)
            if (size := size + report[1].size) > _BYTES_AT_ONCE:
                yield generation, reports
                reports, size = [], 0
        if reports:
            yield generation, reports


def _steps(chunks: Iterable[_Rows], by_sections: bool) -> tuple[Ints, Floats, Ints]:
    """Each step's key and length, in order, and all ranks."""
    ranks: set[int] = set()
    parts: list[tuple[Ints, Floats]] = [(np.zeros(0, np.intp), np.zeros((3, 0)))]
    for rows in chunks:
        ranks.update(np.unique(rows.rank).tolist())
        parts.append(_merged(rows.key, np.stack([np.ones(len(rows.key)), rows.wall, rows.wall])))
    keys, (count, total, longest) = _merged(*map(np.hstack, zip(*parts, strict=True)))
    # Ranks wait for each other, so their walls differ only by when each looked at its clock.
    return keys, longest if by_sections else total / count, np.array(sorted(ranks), np.intp)


def _merged(keys: Ints, figures: Floats) -> tuple[Ints, Floats]:
    """`figures` has a count, a sum and a maximum for each key."""
    distinct, places = np.unique(keys, return_inverse=True)
    merged = np.zeros((3, len(distinct)))
    for merge, into, values in zip((np.add, np.add, np.maximum), merged, figures, strict=True):
        merge.at(into, places, values)
    return distinct, merged


def _sections(
    chunks: Iterable[_Rows], keys: Ints, block: Ints, ranks: Ints, sections: int, longest: float
) -> Floats:
    """By section, rank and block."""
    shape = len(ranks), int(block[-1]) + 1
    counts = np.zeros(shape[0] * shape[1])
    sums = np.zeros(sections * len(counts))
    for rows in chunks:
        step = np.searchsorted(keys, rows.key).clip(max=len(keys) - 1)
        rank = np.searchsorted(ranks, rows.rank).clip(max=len(ranks) - 1)
        counts_in = (keys[step] == rows.key) & (ranks[rank] == rows.rank)
        cell = rank * shape[1] + block[step]
        np.add.at(counts, cell[counts_in], 1)
        adds = counts_in[:, None] & (rows.section < sections)
        cells = rows.section * len(counts) + cell[:, None]
        np.add.at(sums, cells[adds], np.minimum(rows.seconds[adds], longest))
    means = sums.reshape(sections, *shape) / np.where(counts, counts, np.nan).reshape(shape)
    means[~(means > 0).any(-1)] = np.nan
    return means
