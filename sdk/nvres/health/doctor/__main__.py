import sys
from collections import Counter
from collections.abc import Iterator

import click

from nvres.health.doctor import Result, closing_line, gpus, host


def run_checks() -> Iterator[Result]:
    driver, cards = gpus.check_driver()
    reports = gpus.read_gpus(cards)
    yield from host.check_torch(has_gpus=bool(reports))
    yield driver
    yield from gpus.check_gpus(cards, reports)
    if host.has_cuda():
        yield from gpus.check_speed([report.reading for report in reports if report.reading])
    yield from host.check_infiniband()
    yield host.check_home()
    key, keys = host.check_key()
    yield key
    yield host.check_descriptors()
    yield from host.check_collectors(keys)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Check this machine: torch, NCCL, gloo, the driver, each GPU, InfiniBand, the key, the
    descriptor limit and the way to the collector.

    With several idle GPUs, it runs a short matrix product on each and names an outlier.
    Exits 1 if a check fails; a warning, or having no GPU, is no failure.
    """
    counts: Counter[str] = Counter()
    for result in run_checks():
        counts[result.status] += 1
        click.echo(result.render())
    click.echo(f"\n{closing_line(counts)}")
    sys.exit(1 if counts["fail"] else 0)


if __name__ == "__main__":
    main(prog_name="nvres doctor")
