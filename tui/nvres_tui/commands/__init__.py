"""The subcommands, and the arguments that several of them share.

They import Textual and numpy only once they need them, since both are slow to load.
"""

import math

import click

job_argument = click.argument("job", required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def positive_seconds(text: str) -> float:
    """Stands in for click's FloatRange, which lets NaN through."""
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text} is not a positive number of seconds")
    return float(text)
