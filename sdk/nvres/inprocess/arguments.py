"""Checks on what users pass to hooks and policies, so that a mistake shows before a fault does."""

import math
import operator
from datetime import timedelta

Duration = timedelta | float


def seconds(name: str, value: Duration) -> float:
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(amount, bool) or not isinstance(amount, int | float):
        raise TypeError(f"{name} must be a timedelta or a number of seconds, not {value!r}")
    if not 0 < amount < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}")
    return float(amount)


def count(name: str, value: int, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def optional_count(name: str, value: int | None, least: int = 0) -> int | None:
    return None if value is None else count(name, value, least)
