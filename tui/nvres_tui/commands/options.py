"""Arguments and options that several commands share."""

import math

import click

job_argument = click.argument("job", required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def seconds(text: str) -> float:
    """click's own range lets NaN through."""
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text} is not a positive number of seconds")
    return float(text)
