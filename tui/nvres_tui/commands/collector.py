import click

from nvres.wire.address import Address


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
