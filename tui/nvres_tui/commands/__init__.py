"""The subcommands, and the arguments that several of them share.

They import Textual and numpy only once they need them, since both are slow to load.
"""

import math
import re
from collections.abc import Callable

import click

from nvres.wire import limits

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
job_argument = click.argument("job", required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def positive_seconds(text: str) -> float:
    """Stands in for click's FloatRange, which lets NaN through."""
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text} is not a positive number of seconds")
    return float(text)


def rank_list(most: int) -> Callable[[str], tuple[int, ...]]:
    """An option's type that reads ranks as nvres prints them, such as "0-3, 7"."""

    def ranks(text: str) -> tuple[int, ...]:
        found: dict[int, None] = {}
        for word in text.split(","):
            match = _RANGE.fullmatch(word.strip())
            if not match or (first := int(match[1])) > (last := int(match[2] or match[1])):
                raise ValueError(f"{text!r} is not a list of ranks, such as 5 or 0-3,7")
            if last >= limits.RANKS:
                raise ValueError(f"{last} is above the highest rank, {limits.RANKS - 1}")
            found |= dict.fromkeys(range(first, last + 1))
            if len(found) > most:
                raise ValueError(f"name at most {most} ranks at once")
        return tuple(found)

    return ranks
