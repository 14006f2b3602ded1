"""Timings as CSV: one row for each step, rank and section."""

from nvres_collector.timings_csv.reader import read_timings
from nvres_collector.timings_csv.writer import Row, rows_of, write_timings

__all__ = ["Row", "read_timings", "rows_of", "write_timings"]
