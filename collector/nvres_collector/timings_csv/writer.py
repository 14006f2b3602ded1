"""Turns a recording into rows, and writes them as CSV."""

import csv
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TextIO

from nvres.wire.telemetry import SectionKind, Step
from nvres_collector.analysis.scorer import Batch
from nvres_collector.timings_csv.cells import escape_name


class Row(NamedTuple):
    step: int
    rank: int
    section: str
    seconds: float
    group: str | None = None
    kind: SectionKind = "work"


def rows_of(batches: Iterable[Batch]) -> Iterator[Row]:
    """Steps count on through restarts, and no step, rank and section comes twice."""
    generation, first, end = None, 0, 0
    latest: dict[tuple[int, str], int] = {}
    on_gpu: set[int] = set()
    for its_generation, rank, timings in batches:
        if its_generation != generation:
            generation, first, latest, on_gpu = its_generation, end, {}, set()
        for step in timings.steps:
            if step.gpu_seconds is not None:
                on_gpu.add(rank)
            elif rank in on_gpu:
                continue  # Its CPU time would pass for a quick step.
            end = max(end, first + step.index + 1)
            for (section, kind), seconds in zip(timings.sections, _seconds(step), strict=False):
                if seconds is not None and step.index > latest.get((rank, section), -1):
                    latest[rank, section] = step.index
                    yield Row(first + step.index, rank, section, seconds, timings.group, kind)


def _seconds(step: Step) -> Iterable[float | None]:
    """Prefers each section's GPU time to its CPU time."""
    if step.gpu_seconds is None:
        return step.seconds
    return (c if g is None else g for g, c in zip(step.gpu_seconds, step.seconds, strict=False))


def write_timings(rows: Iterable[Row], stream: TextIO) -> None:
    # Names are always quoted: a spreadsheet that splits at semicolons would find a cell in "a;=b".
    stream.write(",".join(Row._fields) + "\n")
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    escaped = lru_cache(1024)(escape_name)
    writer.writerows(
        (step, rank, escaped(section), seconds, "" if group is None else escaped(group), kind)
        for step, rank, section, seconds, group, kind in rows
    )
