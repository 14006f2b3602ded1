import sys

import click

from nvres_tui.commands import options


@click.command()
@click.option("--headless", is_flag=True, help="Print what happens instead of the dashboard.")
@click.option("--seconds", type=options.seconds, metavar="N", help="Stop after this long.")
@click.option(
    "--simulate",
    type=int,
    metavar="N",
    help="Send N simulated ranks through the real collector.",
)
def demo(headless: bool, seconds: float | None, simulate: int | None) -> int:
    """Start a real DDP job with a slow rank, and the dashboard on it."""
    from nvres_tui.demo import run_demo

    return run_demo(headless or not sys.stdout.isatty(), seconds, simulate)
