"""Keeps a journal under its cap: the older the timings and snapshots, the fewer are kept.

A block stays while its age, in blocks, is under `reach` times the largest power of two that
divides its number. So the last `reach` blocks are whole, then every second is left, then every
fourth, and so on back to block 0. The first and the newest always stay, and so does every event.
"""

from collections.abc import Iterator

from nvres_collector.journal.layout import Series
from nvres_collector.journal.writer import Writer

_SERIES: tuple[Series, ...] = ("snapshots", "timings")
_FILL = 0.85
_SHRINK = 0.7
_LEAST_REACH = 1 / 1024
_ROWS_AT_ONCE = 512
_DELETES_AT_ONCE = 16


def is_kept(block: int, newest: int, reach: float) -> bool:
    return block in (0, newest) or newest - block < reach * (block & -block)


def thin(writer: Writer, cap: int) -> bool:
    """Whether there is room afterwards."""
    if writer.used_bytes() <= cap:
        return True
    rows = {series: list(_rows(writer, series)) for series in _SERIES}
    reach = {series: float(rows[series][-1][1]) for series in _SERIES if rows[series]}
    while reach and writer.used_bytes() > cap * _FILL:
        series = max(reach, key=lambda name: sum(size for _, _, size in rows[name]))
        reach[series] *= _SHRINK
        rows[series] = _drop(writer, series, rows[series], reach[series])
        if reach[series] < _LEAST_REACH:
            del reach[series]
    return writer.used_bytes() <= cap


def _rows(writer: Writer, series: Series) -> Iterator[tuple[int, int, int]]:
    query = f"SELECT id, block, length(body) FROM {series} WHERE id > ? ORDER BY id LIMIT ?"
    last = 0
    while True:
        with writer.transaction() as connection:
            page = connection.execute(query, (last, _ROWS_AT_ONCE)).fetchall()
        if not page:
            return
        yield from page
        last = page[-1][0]


def _drop(
    writer: Writer, series: Series, rows: list[tuple[int, int, int]], reach: float
) -> list[tuple[int, int, int]]:
    newest = rows[-1][1]
    doomed = [row[:1] for row in rows if not is_kept(row[1], newest, reach)]
    for start in range(0, len(doomed), _DELETES_AT_ONCE):
        with writer.transaction() as connection:
            some = doomed[start : start + _DELETES_AT_ONCE]
            connection.executemany(f"DELETE FROM {series} WHERE id = ?", some)
    return [row for row in rows if is_kept(row[1], newest, reach)]
