"""Array helpers. NaN is unknown, and the last axis has one column for each rank."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.intp]
Flags = NDArray[np.bool_]

MAD_TO_SD = 1.4826


def unknown(*shape: int) -> Floats:
    return np.full(shape, np.nan, np.float32)


def zeroed(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0, values)


def pick(ordered: Floats, places: Ints) -> Floats:
    """The value at a given place in each row. It keeps the last axis."""
    rows = ordered.reshape(-1, ordered.shape[-1])
    within = np.minimum(np.maximum(places.ravel(), 0), rows.shape[1] - 1)
    picked: Floats = rows[np.arange(len(rows)), within].reshape(places.shape)
    return picked


def median(values: Floats, axis: int = -1, *, low: bool = False) -> Floats:
    """Of the known values. `low` takes the lower of two middle ones, so a pair gives its best."""
    last = values.swapaxes(axis, -1) if values.ndim == 2 else np.moveaxis(values, axis, -1)
    if not last.shape[-1]:
        return unknown(*last.shape[:-1])
    ordered = last.copy()
    ordered.sort()
    count = (ordered == ordered).sum(-1, keepdims=True)
    lower = pick(ordered, (count - 1) // 2)
    return (lower if low else (lower + pick(ordered, count // 2)) / 2)[..., 0]


def mean(values: Floats, axis: int = 0) -> Floats:
    """Of the known values."""
    known = values == values
    average: Floats = np.where(known, values, 0).sum(axis) / known.sum(axis, dtype=np.float32)
    return average


def usual(values: Floats) -> Floats:
    """The mean down the first axis without the largest value, which may be a spike."""
    count = (values == values).sum(0, dtype=np.float32)
    filled = zeroed(values)
    spike = np.where(count > 2, np.fmax.reduce(values, 0, initial=-np.inf), 0)
    average: Floats = (filled.sum(0, dtype=np.float64) - spike) / np.where(
        count > 2, count - 1, count
    )
    return average


def spread_out(columns: Ints, most: int) -> Ints:
    """At most so many of the columns, evenly spaced."""
    return columns[:: -(-len(columns) // most) or 1]


def shifted(window: Floats, new: Floats, length: int) -> Floats:
    """The window with new rows at its end, and no longer than `length`."""
    return np.concatenate([window[max(0, len(window) + len(new) - length) :], new[-length:]])


def moved(values: NDArray[Any], origins: Ints, fill: float = np.nan) -> NDArray[Any]:
    """Column n is the old column `origins[n]`, or blank where that is -1."""
    blank = np.full((*values.shape[:-1], 1), fill, values.dtype)
    return np.concatenate([values, blank], -1).take(origins, -1)


def known(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
