import time

import click

from nvres.wire.errors import NvresError
from nvres.wire.operator import GetStacks, Stacks
from nvres.wire.text import name_ranks
from nvres.wire.views import StackGroup
from nvres_tui.client import Client
from nvres_tui.commands import options
from nvres_tui.commands.output import indented, print_json, print_lines
from nvres_tui.live_jobs import pick_job

_POLL_SECONDS = 0.1


@click.command()
@options.job_argument
@options.json_option
@click.option(
    "--wait",
    type=options.seconds,
    default=5,
    metavar="SECONDS",
    help="How long to wait for ranks that do not answer (5).",
)
def stacks(job: str | None, as_json: bool, wait: float) -> None:
    """Print every rank's stack, identical ones grouped."""
    live = pick_job(job)
    name, run = live.summary.job, live.summary.run
    if live.is_over:
        raise NvresError(f"{name} has ended; `nvres events {run} --details` has its tracebacks")
    deadline = time.monotonic() + wait
    with Client(live.address) as client:
        groups = client.ask(GetStacks(run, refresh=True), Stacks).groups
        while any(group.text is None for group in groups) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            groups = client.ask(GetStacks(run), Stacks).groups
    if not groups:
        raise NvresError(f"no rank of {name} is running yet; try again in a moment")
    if as_json:
        print_json({"schema": 1, "job": name, "run": run, "stacks": groups})
    else:
        print_lines([line for group in groups for line in _lines(group)][:-1])


def _lines(group: StackGroup) -> list[str]:
    ranks = name_ranks(group.ranks, most_runs=64)
    if group.text is None:
        return [f"{ranks}: no answer (stopped, unreachable, or holding the GIL)", ""]
    return [f"{ranks}:", *indented(group.text, 2), ""]
