"""`nvres demo`, `collector` and `key`: what a user needs to get started."""

import sys

import click

from nvres.wire.address import Address
from nvres.wire.discovery import home
from nvres.wire.keys import load_keys
from nvres_tui.commands import positive_seconds


@click.command()
@click.option("--headless", is_flag=True, help="Print what happens instead of the dashboard.")
@click.option("--seconds", type=positive_seconds, metavar="N", help="Stop after this long.")
@click.option(
    "--simulate",
    type=int,
    metavar="N",
    help="Send N simulated ranks through the real collector.",
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"]),
    default="auto",
    help="With auto, GPUs if each rank can have its own. With gpu, ranks share them if need be.",
)
@click.option(
    "--backend", metavar="NAME", help="Of torch.distributed, instead of the device's own."
)
def demo(
    headless: bool, seconds: float | None, simulate: int | None, device: str, backend: str | None
) -> int:
    """Start a real DDP job with a slow rank, and the dashboard on it."""
    from nvres_tui.demo import run_demo

    if simulate is not None and (device != "auto" or backend):
        raise click.UsageError("simulated ranks have no --device or --backend")
    home()  # A bad setting is reported before anything is said to start.
    return run_demo(headless or not sys.stdout.isatty(), seconds, simulate, device, backend)


@click.command()
@click.option(
    "--bind", required=True, metavar="HOST:PORT", help="Where jobs and operators connect."
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here, with no key.")
def collector(bind: str, metrics: str | None) -> None:
    """Run a standalone collector, for any number of jobs."""
    address = Address.parse(bind, "--bind")
    metrics_address = None if metrics is None else Address.parse(metrics, "--metrics")
    from nvres_collector.server import serve

    serve(address, metrics_address)


@click.command()
@click.option("--view-only", is_flag=True, help="A key that can watch, and not restart.")
def key(view_only: bool) -> None:
    """Print a key, for NVRES_KEY on hosts that share no home."""
    keys = load_keys()
    click.echo(keys.view_only_text if view_only else keys.text)
