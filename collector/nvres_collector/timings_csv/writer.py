"""Writes a CSV of timings."""

import csv
from collections.abc import Iterable
from functools import lru_cache
from typing import TextIO

from nvres_collector.timings_csv.names import guard
from nvres_collector.timings_csv.rows import Row


def write_timings(rows: Iterable[Row], stream: TextIO) -> None:
    # Names are always quoted: a spreadsheet that splits at semicolons would find a cell in "a;=b".
    stream.write(",".join(Row._fields) + "\n")
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    guarded = lru_cache(1024)(guard)
    writer.writerows(
        (step, rank, guarded(section), seconds, "" if group is None else guarded(group), kind)
        for step, rank, section, seconds, group, kind in rows
    )
